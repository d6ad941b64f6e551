#include "kvcache/host_tier.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/numbers.h"
#include "config/base/status.h"

enum {
    UNITS_PER_BUCKET = 4,
    // Memory is slow to come, so the tier asks for twice what it uses, but at most 4 GiB more.
    MOST_SPARE_UNITS = 1 << 16,
};

HostTier *host_tier_create(int32_t limit) {
    HostTier *tier = memory_allocate(1, sizeof *tier);
    tier->limit = limit;
    tier->next = memory_allocate(limit, sizeof *tier->next);
    tier->bucket_count = 1 + limit / UNITS_PER_BUCKET;
    tier->buckets = memory_allocate(tier->bucket_count, sizeof *tier->buckets);
    return tier;
}

static HostAccount *find_account(HostTier *tier, int32_t tenant) {
    while (tier->accounts.count <= (size_t)tenant) {
        HostAccount *account = memory_allocate(1, sizeof *account);
        account->weight = 1;
        TAILQ_INIT(&account->lru);
        ARRAY_APPEND(&tier->accounts, account);
    }
    return tier->accounts.items[tenant];
}

static void rank_account(HostTier *tier, HostAccount *account) {
    account->in_evictable.key = -account->unit_count / account->weight;
    heap_update(&tier->evictable, &account->in_evictable, !TAILQ_EMPTY(&account->lru));
}

void host_tier_set_weight(HostTier *tier, int32_t tenant, double weight) {
    HostAccount *account = find_account(tier, tenant);
    account->weight = weight;
    rank_account(tier, account);
}

void host_tier_grow(HostTier *tier, int32_t backed, bool is_final) {
    tier->backed = backed;
    tier->limit = is_final ? backed : tier->limit;
}

static HostBucket *bucket_of(const HostTier *tier, const BlockKey *key) {
    uint32_t bits;
    memcpy(&bits, key->bytes, sizeof bits);
    return &tier->buckets[bits % tier->bucket_count];
}

HostEntry *host_tier_find(const HostTier *tier, const BlockKey *key) {
    HostEntry *entry = LIST_FIRST(bucket_of(tier, key));
    while (entry != NULL && memcmp(&entry->key, key, sizeof *key) != 0) {
        entry = LIST_NEXT(entry, in_bucket);
    }
    return entry;
}

void host_tier_publish(HostTier *tier, HostEntry *entry) {
    if (host_tier_find(tier, &entry->key) == NULL) {
        entry->published = true;
        LIST_INSERT_HEAD(bucket_of(tier, &entry->key), entry, in_bucket);
    }
}

static void count_held(HostTier *tier, const HostEntry *entry, int32_t change) {
    tier->held += change * entry->unit_count;
    entry->account->held_units += change * entry->unit_count;
    rank_account(tier, entry->account);
}

void host_tier_hold(HostTier *tier, HostEntry *entry) {
    if (entry->holders++ == 0) {
        TAILQ_REMOVE(&entry->account->lru, entry, in_lru);
        count_held(tier, entry, 1);
    }
}

// The chain stays in its order, so units that lie side by side are handed out so again.
static void free_units(HostTier *tier, const HostEntry *entry) {
    int32_t last = entry->first_unit;
    for (int32_t i = 1; i < entry->unit_count; i++) {
        last = tier->next[last];
    }
    tier->next[last] = tier->first_free;
    tier->first_free = entry->first_unit;
    tier->used -= entry->unit_count;
    entry->account->unit_count -= entry->unit_count;
}

void host_tier_release(HostTier *tier, HostEntry *entry) {
    if (--entry->holders > 0) {
        return;
    }
    if (entry->published) {
        TAILQ_INSERT_TAIL(&entry->account->lru, entry, in_lru);
        count_held(tier, entry, -1);
    } else {
        free_units(tier, entry);
        count_held(tier, entry, -1);
        free(entry);
    }
}

static void evict(HostTier *tier, HostAccount *account) {
    HostEntry *entry = TAILQ_FIRST(&account->lru);
    host_tier_hold(tier, entry);
    LIST_REMOVE(entry, in_bucket);
    entry->published = false;
    host_tier_release(tier, entry);
}

void host_tier_free(HostTier *tier) {
    INVARIANT(tier->held == 0);
    for (size_t i = 0; i < tier->accounts.count; i++) {
        while (!TAILQ_EMPTY(&tier->accounts.items[i]->lru)) {
            evict(tier, tier->accounts.items[i]);
        }
        free(tier->accounts.items[i]);
    }
    heap_free(&tier->evictable);
    free(tier->accounts.items);
    free(tier->buckets);
    free(tier->next);
    free(tier);
}

// An account whose own entries are all held waits for them, rather than rob one that has less.
static bool make_room(HostTier *tier, const HostAccount *taker, int32_t units) {
    while (tier->used + units > tier->backed) {
        if (tier->backed < tier->limit || tier->held + units > tier->backed) {
            return false;
        }
        HostAccount *giver = HEAP_OWNER(heap_first(&tier->evictable), HostAccount, in_evictable);
        if (taker->unit_count / taker->weight > giver->unit_count / giver->weight) {
            return false;
        }
        evict(tier, giver);
    }
    return true;
}

static int32_t take_unit(HostTier *tier) {
    if (tier->used++ == tier->touched) {
        return tier->touched++;
    }
    int32_t unit = tier->first_free;
    tier->first_free = tier->next[unit];
    return unit;
}

HostEntry *host_tier_reserve(HostTier *tier, int32_t tenant, const BlockKey *key, size_t bytes) {
    HostAccount *account = find_account(tier, tenant);
    int32_t units = (int32_t)DIVIDE_UP(bytes, HOST_UNIT_BYTES);
    int32_t needed = tier->used + units;
    tier->wanted = MIN(MAX(tier->wanted, needed + MIN(needed, MOST_SPARE_UNITS)), tier->limit);
    if (!make_room(tier, account, units)) {
        return NULL;
    }
    HostEntry *entry = memory_allocate(1, sizeof *entry);
    *entry = (HostEntry){*key, account, .unit_count = units, .holders = 1};
    int32_t *link = &entry->first_unit;
    for (int32_t i = 0; i < units; i++) {
        *link = take_unit(tier);
        link = &tier->next[*link];
    }
    account->unit_count += units;
    count_held(tier, entry, 1);
    return entry;
}
