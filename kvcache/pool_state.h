// The pool's books, which pool.c, arena.c and snapshots.c keep, and the tests audit.
#pragma once

#include <sys/queue.h>

#include "config/base/heap.h"
#include "config/base/memory.h"
#include "kvcache/arena.h"

enum {
    SNAPSHOT_POPULAR_DEMAND = 2,
};

typedef struct Snapshot {
    PoolAccount *account;          // NULL while it is free, or a running sequence's state.
    struct KvBlock *block;         // NULL unless it is cached.
    int32_t demand;                // Requests that have looked for it, until it is popular.
    int32_t worth;                 // Tokens that a request would compute without it.
    TAILQ_ENTRY(Snapshot) in_list; // While it is free or popular.
    HeapNode in_plain;
} Snapshot;

typedef TAILQ_HEAD(, Snapshot) SnapshotList;

typedef struct {
    int32_t held_count;
    int32_t cached_count;
    int32_t popular_count;
    Heap plain;            // By the age at which each has used up its worth.
    double age;            // That of the last to be evicted from `plain`.
    uint64_t entries;      // Into `plain`, so far.
    SnapshotList popular;  // In LRU order: the longest unused first.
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
    uint64_t idle_since;           // By its arena's count.
} KvBlock;

typedef LIST_HEAD(, KvBlock) Bucket;

struct PoolAccount {
    int32_t tenant;
    double weight;
    int32_t held_count;
    int32_t idle_count;
    TAILQ_HEAD(, KvBlock) lru; // The longest idle first.
    HeapNode in_evictable;     // While it has idle blocks.
    AccountSnapshots snapshots;
    SLIST_ENTRY(PoolAccount) in_pool;
};

// A pool's part of an arena. Zeroed, the pool has memory of its own for all its blocks.
typedef struct {
    KvArena *arena;
    void *owner;
    int32_t slab_blocks;
    int32_t headroom;
    ARRAY_OF(int32_t) slabs; // Only the last may have fewer blocks.
    BlockPlace *places;      // [block_count + 1], by number.
    int32_t *unplaced;       // A stack of the numbers that have no place.
    LIST_ENTRY(Pool) in_arena;
} PoolLease;

struct KvArena {
    int32_t size;
    ARRAY_OF(int32_t) free; // Slabs that no pool has.
    LIST_HEAD(, Pool) pools;
    ARRAY_OF(Relocation) relocations;
    uint64_t idled; // Blocks that have gone idle.
};

struct Pool {
    int32_t block_count;
    int32_t placed_count; // Those that have memory: the free, the held and the idle.
    PoolLease lease;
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

// The account that eviction starts with. Some block must be idle.
PoolAccount *pool_richest(const Pool *pool);
// Frees the next idle block.
void pool_evict(Pool *pool);

// The blocks that a pool would have with every slab that others do not keep.
int32_t arena_reach(const Pool *pool);
// Gives another slab to a pool that has no free block, unless it had better evict one of its own.
void arena_supply(Pool *pool);
void arena_leave(Pool *pool);

void snapshots_init(PoolSnapshots *snapshots, int32_t count);
void snapshots_free(PoolSnapshots *snapshots);
// Brings the account's place in the order of their eviction up to date.
void snapshots_rank(Pool *pool, PoolAccount *account);
void snapshots_evict(Pool *pool, Snapshot *snapshot);
