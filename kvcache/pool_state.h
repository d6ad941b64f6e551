// The pool's books, which pool.c, arena.c, snapshots.c and offload.c keep, and the tests audit.
#pragma once

#include <sys/queue.h>

#include "config/base/heap.h"
#include "config/base/memory.h"
#include "kvcache/arena.h"
#include "kvcache/offload.h"

enum {
    SNAPSHOT_POPULAR_DEMAND = 2,
};

// A cached block or snapshot, as the source of a store.
typedef struct Original {
    int32_t number;  // 0 unless it is listed as one that the host lacks.
    bool is_storing; // The store under way is of what it holds.
    bool has_been_idle;
    uint64_t used_at; // By the host tier's clock.
    TAILQ_ENTRY(Original) in_unsaved;
} Original;

typedef TAILQ_HEAD(, Original) OriginalList;

typedef struct Snapshot {
    PoolAccount *account;          // NULL while it is free, or a running sequence's state.
    struct KvBlock *block;         // NULL unless it is cached.
    int32_t demand;                // Requests that have looked for it, until it is popular.
    int32_t worth;                 // Tokens that a request would compute without it.
    TAILQ_ENTRY(Snapshot) in_list; // While it is free or popular.
    HeapNode in_plain;
    Original original;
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
    bool is_arriving; // From the host.
    BlockKey key;
    Snapshot *snapshot;            // Only while it is published.
    LIST_ENTRY(KvBlock) in_bucket; // While it is published.
    TAILQ_ENTRY(KvBlock) in_lru;   // While it is idle.
    uint64_t idle_since;           // By its arena's count.
    Original original;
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

typedef ARRAY_OF(HostCopy) HostCopyList;

// Zeroed, the pool has no host tier.
typedef struct {
    HostTier *tier;
    size_t block_bytes;
    size_t state_bytes;
    OriginalList blocks; // That the host lacks. The longest unused first.
    OriginalList states;
    HostCopyList copies[OFFLOAD_DIRECTIONS];
    size_t under_way[OFFLOAD_DIRECTIONS]; // So many of the first.
    uint64_t restores_made;
    uint64_t restores_followed; // Those that were queued when a batch last followed the steps.
} PoolOffload;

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
    PoolOffload offload;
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
// Counts the key in `match`, unless neither tier has it. `block` is what pool_find gives for it.
bool pool_extend_match(const Pool *pool, const BlockKey *key, const KvBlock *block,
                       PrefixMatch *match);

// The account that eviction starts with. Some block must be idle.
PoolAccount *pool_richest(const Pool *pool);
// Frees the next idle block.
void pool_evict(Pool *pool);

// The blocks that a pool would have with every slab that others do not keep.
int32_t arena_reach(const Pool *pool);
// Gives another slab to a pool that has no free block, unless it had better evict one of its own.
void arena_supply(Pool *pool);
void arena_leave(Pool *pool);

void offload_detach(Pool *pool);
bool offload_has(const Pool *pool, const BlockKey *key, bool is_state);
// A cached block or snapshot has been used, and so is worth keeping on the host.
void offload_note_use(Pool *pool, int32_t number, bool is_state);
// That, for a block that has gone idle.
void offload_note_idle(Pool *pool, int32_t number);
// It is leaving the cache.
void offload_forget(Pool *pool, Original *original, bool is_state);

void snapshots_init(PoolSnapshots *snapshots, int32_t count);
void snapshots_free(PoolSnapshots *snapshots);
// Brings the account's place in the order of their eviction up to date.
void snapshots_rank(Pool *pool, PoolAccount *account);
void snapshots_evict(Pool *pool, Snapshot *snapshot);
