// The pool's books, which pool.c and snapshots.c keep, and the tests audit.
#pragma once

#include <sys/queue.h>

#include "config/base/heap.h"
#include "kvcache/pool.h"

enum {
    SNAPSHOT_POPULAR_DEMAND = 2,
};

typedef struct Snapshot {
    PoolAccount *account;          // NULL while it is free.
    struct KvBlock *block;         // NULL unless it is cached.
    int32_t demand;                // Requests that have looked for it, until it is popular.
    TAILQ_ENTRY(Snapshot) in_list; // Unless it is held.
} Snapshot;

typedef TAILQ_HEAD(, Snapshot) SnapshotList;

typedef struct {
    int32_t held_count;
    int32_t cached_count;
    int32_t popular_count;
    SnapshotList plain;    // In LRU order: the longest unused first.
    SnapshotList popular;  // In LRU order.
    HeapNode in_evictable; // While it has any cached.
} AccountSnapshots;

typedef struct {
    int32_t count;
    Snapshot *items; // [count + 1], by number.
    SnapshotList free;
    int32_t held_count;
    Heap evictable; // The account that has most for its weight first.
} PoolSnapshots;

typedef struct KvBlock {
    PoolAccount *account; // NULL while it is free.
    int32_t references;
    bool published;
    BlockKey key;
    Snapshot *snapshot;            // Only while it is published.
    LIST_ENTRY(KvBlock) in_bucket; // While it is published.
    TAILQ_ENTRY(KvBlock) in_lru;   // While it is idle.
} KvBlock;

typedef LIST_HEAD(, KvBlock) Bucket;

struct PoolAccount {
    double weight;
    int32_t held_count;
    int32_t idle_count;
    TAILQ_HEAD(, KvBlock) lru; // The longest idle first.
    HeapNode in_evictable;     // While it has idle blocks.
    AccountSnapshots snapshots;
    SLIST_ENTRY(PoolAccount) in_pool;
};

struct Pool {
    int32_t block_count;
    KvBlock *blocks; // [block_count + 1], by number.
    Bucket *buckets; // [block_count]: the prefix index.
    int32_t *free;   // A stack of numbers.
    int32_t free_count;
    int32_t idle_count;
    Heap evictable; // The account that is furthest over its share first.
    PoolSnapshots snapshots;
    SLIST_HEAD(, PoolAccount) accounts;
};

// NULL if the index lacks the key.
KvBlock *pool_find(const Pool *pool, const BlockKey *key);

void snapshots_init(PoolSnapshots *snapshots, int32_t count);
void snapshots_free(PoolSnapshots *snapshots);
// Brings the account's place in the order of their eviction up to date.
void snapshots_rank(Pool *pool, PoolAccount *account);
void snapshots_evict(Pool *pool, Snapshot *snapshot);
