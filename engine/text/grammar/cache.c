#include "engine/text/grammar/cache.h"

#include <gnutls/crypto.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "config/base/memory.h"
#include "engine/text/grammar/limits.h"

typedef struct {
    uint8_t bytes[32];
} Digest;

typedef struct CachedGrammar {
    Digest digest;
    Grammar *grammar;
    LIST_ENTRY(CachedGrammar) link;
} CachedGrammar;

// One tenant's grammars. The figures are as of the last trim.
typedef struct {
    LIST_HEAD(, CachedGrammar) entries; // From the last used.
    size_t idle_bytes;
    size_t bytes_in_use;
} TenantLru;

struct GrammarCache {
    TokenTrie *trie;
    pthread_mutex_t lock; // Guards the LRU lists. It is not held while compiling.
    ARRAY_OF(TenantLru *) lrus;
    size_t bytes_in_use; // As of the last trim.
};

GrammarCache *grammar_cache_create(TokenTrie *trie) {
    GrammarCache *cache = memory_allocate(1, sizeof *cache);
    *cache = (GrammarCache){.trie = trie, .lock = PTHREAD_MUTEX_INITIALIZER};
    return cache;
}

static void remove_entry(CachedGrammar *entry) {
    LIST_REMOVE(entry, link);
    grammar_release(entry->grammar);
    free(entry);
}

void grammar_cache_free(GrammarCache *cache) {
    for (size_t i = 0; i < cache->lrus.count; i++) {
        while (!LIST_EMPTY(&cache->lrus.items[i]->entries)) {
            remove_entry(LIST_FIRST(&cache->lrus.items[i]->entries));
        }
        free(cache->lrus.items[i]);
    }
    free(cache->lrus.items);
    token_trie_free(cache->trie);
    free(cache);
}

static TenantLru *find_lru(GrammarCache *cache, int32_t tenant) {
    while (cache->lrus.count <= (size_t)tenant) {
        ARRAY_APPEND(&cache->lrus, memory_allocate(1, sizeof(TenantLru)));
    }
    return cache->lrus.items[tenant];
}

// Drops the idle grammars that do not fit in so many bytes.
static void trim_lru(TenantLru *lru, size_t most_bytes) {
    lru->idle_bytes = lru->bytes_in_use = 0;
    size_t idle_count = 0;
    for (CachedGrammar *entry = LIST_FIRST(&lru->entries), *next; entry != NULL; entry = next) {
        next = LIST_NEXT(entry, link);
        size_t bytes = grammar_bytes(entry->grammar);
        if (grammar_is_shared(entry->grammar)) {
            lru->bytes_in_use += bytes;
        } else if (idle_count < GRAMMAR_MAX_CACHED && lru->idle_bytes + bytes <= most_bytes) {
            idle_count++;
            lru->idle_bytes += bytes;
        } else {
            remove_entry(entry);
        }
    }
}

static TenantLru *fullest_lru(const GrammarCache *cache) {
    TenantLru *fullest = cache->lrus.items[0];
    for (size_t i = 1; i < cache->lrus.count; i++) {
        TenantLru *lru = cache->lrus.items[i];
        fullest = lru->idle_bytes > fullest->idle_bytes ? lru : fullest;
    }
    return fullest;
}

static void trim(GrammarCache *cache) {
    size_t idle_bytes = cache->bytes_in_use = 0;
    for (size_t i = 0; i < cache->lrus.count; i++) {
        trim_lru(cache->lrus.items[i], GRAMMAR_MAX_CACHED_BYTES);
        idle_bytes += cache->lrus.items[i]->idle_bytes;
        cache->bytes_in_use += cache->lrus.items[i]->bytes_in_use;
    }
    while (idle_bytes > GRAMMAR_MAX_ALL_CACHED_BYTES) {
        TenantLru *lru = fullest_lru(cache);
        idle_bytes -= lru->idle_bytes;
        trim_lru(lru, lru->idle_bytes - 1);
        idle_bytes += lru->idle_bytes;
    }
}

static void on_idle(void *keeper) {
    GrammarCache *cache = keeper;
    pthread_mutex_lock(&cache->lock);
    trim(cache);
    pthread_mutex_unlock(&cache->lock);
}

// Beyond its own limit, a tenant may hold three times what is left free, so a newcomer finds room.
static bool is_full(const GrammarCache *cache, const TenantLru *lru) {
    return lru->bytes_in_use > GRAMMAR_MAX_BYTES_IN_USE ||
           cache->bytes_in_use + lru->bytes_in_use / 3 > GRAMMAR_MAX_ALL_BYTES_IN_USE;
}

// Shares the grammar with this digest. If there is none, stores `offered`, which may be NULL.
static Grammar *share(GrammarCache *cache, int32_t tenant, const Digest *digest, Grammar *offered,
                      bool *is_busy) {
    pthread_mutex_lock(&cache->lock);
    TenantLru *lru = find_lru(cache, tenant);
    CachedGrammar *entry = LIST_FIRST(&lru->entries);
    while (entry != NULL && memcmp(&entry->digest, digest, sizeof *digest) != 0) {
        entry = LIST_NEXT(entry, link);
    }
    if (entry != NULL) {
        LIST_REMOVE(entry, link);
    } else if (offered != NULL) {
        grammar_set_keeper(offered, on_idle, cache);
        entry = memory_allocate(1, sizeof *entry);
        *entry = (CachedGrammar){.digest = *digest, .grammar = grammar_share(offered)};
    }
    Grammar *grammar = NULL;
    if (entry != NULL) {
        LIST_INSERT_HEAD(&lru->entries, entry, link);
        grammar = grammar_share(entry->grammar);
    }
    trim(cache);
    *is_busy = is_full(cache, lru);
    pthread_mutex_unlock(&cache->lock);
    return grammar;
}

static Status digest_rule(const Rule *rule, Digest *digest, Error *error) {
    AUTO_FREE char *text = json_dumps(rule, JSON_COMPACT);
    if (text == NULL) {
        return error_set(error, STATUS_INVALID, "is not UTF-8");
    }
    size_t length = strlen(text);
    INVARIANT(gnutls_hash_fast(GNUTLS_DIG_SHA256, text, length, digest->bytes) == 0);
    if (length > GRAMMAR_MAX_RULE_BYTES) {
        return error_set(error, STATUS_INVALID, "is over %d bytes", GRAMMAR_MAX_RULE_BYTES);
    }
    return STATUS_OK;
}

Status grammar_cache_get(GrammarCache *cache, int32_t tenant, const Rule *rule, Grammar **grammar,
                         Error *error) {
    Digest digest;
    bool is_busy = false;
    TRY(digest_rule(rule, &digest, error));
    *grammar = share(cache, tenant, &digest, NULL, &is_busy);
    if (*grammar != NULL) {
        return STATUS_OK;
    }
    if (is_busy) {
        return error_set(error, STATUS_BUSY,
                         "too many schemas are in use: a tenant's may take %d MiB, and all %d MiB",
                         GRAMMAR_MAX_BYTES_IN_USE >> 20, GRAMMAR_MAX_ALL_BYTES_IN_USE >> 20);
    }
    Grammar *compiled = NULL;
    TRY(grammar_compile(cache->trie, rule, &compiled, error));
    *grammar = share(cache, tenant, &digest, compiled, &is_busy); // Another may have been first.
    grammar_release(compiled);
    return STATUS_OK;
}
