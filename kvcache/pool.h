// Hands out the blocks of the paged KV cache, as numbers: the memory behind them is the backend's.
//
// A block is free, held by one or more tables of one tenant, or idle: held by none, but still in
// the prefix index, until its tenant's LRU list evicts it. Block 0 is the null block, and is never
// handed out.
#pragma once

#include "config/base/status.h"
#include "kvcache/block_key.h"

typedef struct Pool Pool;
typedef struct PoolAccount PoolAccount; // One tenant's blocks.

// A sequence's blocks, in the order of its tokens. Empty when zeroed, and again once released.
typedef struct {
    int32_t *blocks;
    int32_t count;
    int32_t passed; // So many of the first are the null block: a window has passed them.
    size_t capacity;
} BlockTable;

typedef struct {
    int32_t count;  // Leading keys that the index has.
    int32_t held;   // Matches that are held already, and so take no more room.
    int32_t absent; // Matches that have yet to come from the host: see offload.h.
} PrefixMatch;

// Where a block's tokens or a slot's state are, and where they must go. The two may be the same.
typedef struct {
    int32_t from;
    int32_t to;
} BlockPair;

// The blocks are numbered from 1 to `block_count`. The slots of state are those of snapshots.h.
Pool *pool_create(int32_t block_count, int32_t state_slots);
void pool_free(Pool *pool);

// The account lasts as long as the pool.
PoolAccount *pool_open_account(Pool *pool, int32_t tenant);
// Eviction starts with the account that has most blocks for its weight, which is 1 until set.
void pool_set_weight(Pool *pool, PoolAccount *account, double weight);

// As many as can be reserved: free and idle blocks, and those that its arena could supply.
int32_t pool_available(const Pool *pool);
int32_t pool_held(const Pool *pool);
// What so many blocks are of the memory that the pool draws on.
double pool_fraction(const Pool *pool, int32_t blocks);
int32_t pool_account_held(const PoolAccount *account);
// The blocks that releasing all these tables would make available. It leaves the pool as it was.
int32_t pool_count_releasable(Pool *pool, const BlockTable *const *tables, int32_t table_count);

// It takes in the blocks that only the host has, which must be recalled before they are shared.
PrefixMatch pool_match(const Pool *pool, const BlockKey *keys, int32_t count);
// Whether a block of its own has the key.
bool pool_has(const Pool *pool, const BlockKey *key);
// Adds to `table` the blocks of `count` keys that have just matched.
void pool_share(Pool *pool, BlockTable *table, const BlockKey *keys, int32_t count);
// Lengthens `table` to `count` blocks, or changes nothing and returns false.
bool pool_reserve(Pool *pool, PoolAccount *account, BlockTable *table, int32_t count);
// Enters a held block in the index, unless it or the key is already there. The step that wrote what
// the key stands for must have finished.
void pool_publish(Pool *pool, int32_t number, const BlockKey *key);
// Takes `dropped` blocks out of the table after the first `kept`, and gives a pair for each that
// follows, whose `to` is the table's alone and in no index. A block in the index is copied, or
// leaves the index if nobody shares it and there is no room. Changes nothing and returns false if
// those that are shared are more than `room`, or than are available.
//
// No unfinished step may name the table.
bool pool_shift(Pool *pool, BlockTable *table, int32_t kept, int32_t dropped, int32_t room,
                BlockPair *pairs);
// Makes the table's first `count` blocks the null block, and lengthens it to those if need be.
void pool_pass(Pool *pool, BlockTable *table, int32_t count);
// Lets go of the table's blocks after the first `count`. No unfinished step may name them.
void pool_truncate(Pool *pool, BlockTable *table, int32_t count);
// No unfinished step may name the table.
void pool_release(Pool *pool, BlockTable *table);
