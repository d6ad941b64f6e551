// The host's tier of the prefix cache: copies of blocks and of states, under their keys. All models
// share it. Like a pool, it deals in numbers, and the memory behind them is the engine's.
//
// That memory is in *units* of one size, and an *entry* is a chain of as many as it needs. Eviction
// starts with the tenant that has most for its weight, and takes the entry longest unused.
#pragma once

#include <sys/queue.h>

#include "config/base/heap.h"
#include "config/base/memory.h"
#include "kvcache/block_key.h"

enum {
    HOST_UNIT_BYTES = 64 << 10,
};

typedef struct HostAccount HostAccount;

typedef struct HostEntry {
    BlockKey key;
    HostAccount *account;
    int32_t first_unit;
    int32_t unit_count;
    int32_t holders; // Copies that write or read it. It is not evicted while it has any.
    bool published;
    LIST_ENTRY(HostEntry) in_bucket; // While it is published.
    TAILQ_ENTRY(HostEntry) in_lru;   // While it has no holders.
} HostEntry;

struct HostAccount {
    double weight;
    int32_t unit_count;
    int32_t held_units;
    TAILQ_HEAD(, HostEntry) lru; // The longest unused first.
    HeapNode in_evictable;
};

typedef LIST_HEAD(, HostEntry) HostBucket;

// The counts are of units.
typedef struct {
    int32_t limit;
    int32_t backed; // So many of the first have memory.
    int32_t wanted; // What `backed` should grow to.
    int32_t used;
    int32_t held;
    int32_t touched; // So many of the first have ever been in an entry.
    int32_t first_free;
    int32_t *next; // By unit: the one after it in its entry, or among the free.
    HostBucket *buckets;
    uint32_t bucket_count;
    ARRAY_OF(HostAccount *) accounts; // By tenant.
    Heap evictable;
    uint64_t clock; // The bytes of all the blocks that have gone idle in the pools.
} HostTier;

HostTier *host_tier_create(int32_t limit);
// No entry may be held.
void host_tier_free(HostTier *tier);

// It is 1 until set.
void host_tier_set_weight(HostTier *tier, int32_t tenant, double weight);
// So many units have memory. With `is_final`, no more ever will.
void host_tier_grow(HostTier *tier, int32_t backed, bool is_final);

// NULL if the index lacks the key.
HostEntry *host_tier_find(const HostTier *tier, const BlockKey *key);
// Gives an entry to hold and fill. NULL if that must wait for growth, or for held ones.
HostEntry *host_tier_reserve(HostTier *tier, int32_t tenant, const BlockKey *key, size_t bytes);
// Enters a held entry in the index, unless its key is already there.
void host_tier_publish(HostTier *tier, HostEntry *entry);
void host_tier_hold(HostTier *tier, HostEntry *entry);
// With no holder left, it counts as just used, or is freed if it is not in the index.
void host_tier_release(HostTier *tier, HostEntry *entry);
