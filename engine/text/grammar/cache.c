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

typedef struct Entry {
    Digest digest;
    Grammar *grammar;
    LIST_ENTRY(Entry) link;
} Entry;

typedef LIST_HEAD(, Entry) Shelf; // One tenant's, from the last used.

struct GrammarCache {
    Lexicon *lexicon;
    pthread_mutex_t lock; // Guards the shelves. It is not held while compiling.
    Shelf **shelves;
    size_t shelf_count;
    size_t shelf_capacity;
};

GrammarCache *grammar_cache_create(Lexicon *lexicon) {
    GrammarCache *cache = memory_allocate(1, sizeof *cache);
    *cache = (GrammarCache){.lexicon = lexicon, .lock = PTHREAD_MUTEX_INITIALIZER};
    return cache;
}

static void remove_entry(Entry *entry) {
    LIST_REMOVE(entry, link);
    grammar_release(entry->grammar);
    free(entry);
}

void grammar_cache_free(GrammarCache *cache) {
    for (size_t i = 0; i < cache->shelf_count; i++) {
        while (!LIST_EMPTY(cache->shelves[i])) {
            remove_entry(LIST_FIRST(cache->shelves[i]));
        }
        free(cache->shelves[i]);
    }
    free(cache->shelves);
    lexicon_free(cache->lexicon);
    free(cache);
}

static Shelf *find_shelf(GrammarCache *cache, int32_t tenant) {
    cache->shelves =
        memory_grow(cache->shelves, &cache->shelf_capacity, tenant + 1, sizeof *cache->shelves);
    while (cache->shelf_count <= (size_t)tenant) {
        cache->shelves[cache->shelf_count++] = memory_allocate(1, sizeof(Shelf));
    }
    return cache->shelves[tenant];
}

// Drops the idle grammars that do not fit, and returns the bytes of those in use.
static size_t trim(Shelf *shelf) {
    size_t in_use = 0;
    size_t idle = 0;
    size_t idle_count = 0;
    for (Entry *entry = LIST_FIRST(shelf), *next; entry != NULL; entry = next) {
        next = LIST_NEXT(entry, link);
        if (grammar_is_shared(entry->grammar)) {
            in_use += grammar_bytes(entry->grammar);
            continue;
        }
        idle += grammar_bytes(entry->grammar);
        if (++idle_count > GRAMMAR_MAX_CACHED || idle > GRAMMAR_MAX_CACHED_BYTES) {
            remove_entry(entry);
        }
    }
    return in_use;
}

// Shares the grammar with this digest. If there is none, stores `offered`, which may be NULL.
static Grammar *share(GrammarCache *cache, int32_t tenant, const Digest *digest, Grammar *offered,
                      size_t *bytes_in_use) {
    pthread_mutex_lock(&cache->lock);
    Shelf *shelf = find_shelf(cache, tenant);
    Entry *entry = LIST_FIRST(shelf);
    while (entry != NULL && memcmp(&entry->digest, digest, sizeof *digest) != 0) {
        entry = LIST_NEXT(entry, link);
    }
    if (entry != NULL) {
        LIST_REMOVE(entry, link);
    } else if (offered != NULL) {
        entry = memory_allocate(1, sizeof *entry);
        *entry = (Entry){.digest = *digest, .grammar = grammar_share(offered)};
    }
    Grammar *grammar = NULL;
    if (entry != NULL) {
        LIST_INSERT_HEAD(shelf, entry, link);
        grammar = grammar_share(entry->grammar);
    }
    *bytes_in_use = trim(shelf);
    pthread_mutex_unlock(&cache->lock);
    return grammar;
}

static Status digest_rule(const Rule *rule, Digest *digest, Error *error) {
    char *text = json_dumps(rule, JSON_COMPACT);
    if (text == NULL) {
        return error_set(error, STATUS_INVALID, "is not UTF-8");
    }
    size_t length = strlen(text);
    INVARIANT(gnutls_hash_fast(GNUTLS_DIG_SHA256, text, length, digest->bytes) == 0);
    free(text);
    if (length > GRAMMAR_MAX_RULE_BYTES) {
        return error_set(error, STATUS_INVALID, "is over %d bytes", GRAMMAR_MAX_RULE_BYTES);
    }
    return STATUS_OK;
}

Status grammar_cache_get(GrammarCache *cache, int32_t tenant, const Rule *rule, Grammar **grammar,
                         Error *error) {
    Digest digest;
    size_t bytes_in_use = 0;
    TRY(digest_rule(rule, &digest, error));
    *grammar = share(cache, tenant, &digest, NULL, &bytes_in_use);
    if (*grammar != NULL) {
        return STATUS_OK;
    }
    if (bytes_in_use > GRAMMAR_MAX_BYTES_IN_USE) {
        return error_set(error, STATUS_BUSY, "this tenant's schemas in use take over %d MiB",
                         GRAMMAR_MAX_BYTES_IN_USE >> 20);
    }
    Grammar *compiled = NULL;
    TRY(grammar_compile(cache->lexicon, rule, &compiled, error));
    *grammar =
        share(cache, tenant, &digest, compiled, &bytes_in_use); // Another may have been first.
    grammar_release(compiled);
    return STATUS_OK;
}
