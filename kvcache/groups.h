// Cache groups: the layers of a model, sorted by how much of the past they read. Each group has its
// own block table in a sequence, and all draw their blocks from one pool.
//
// A full-attention group keeps every block. A sliding-window group lets go of a block once the
// window has passed it, and takes blocks only a step's rows ahead, so its cost has a ceiling. What
// it lets go stays in the prefix cache until it is evicted.
#pragma once

#include "kvcache/pool.h"

enum {
    GROUPS_MAX = 16,
};

typedef struct {
    int32_t count; // Only a model with a window has more than one, and its last has a window.
    int32_t windows[GROUPS_MAX]; // In tokens, or 0 for full attention.
    int32_t block_size;
    int32_t lookahead; // The most rows that a step has.
} CacheGroups;

// A sequence's blocks. Empty when zeroed, and again once released.
typedef struct {
    BlockTable of[GROUPS_MAX];
} GroupTables;

// The most blocks that a sequence of so many tokens holds at once.
int32_t groups_blocks_for(const CacheGroups *groups, int32_t tokens);
// The longest sequence that so many blocks can serve, up to `most`.
int32_t groups_tokens_for(const CacheGroups *groups, int32_t blocks, int32_t most);

// The longest prefix, of at most `count` blocks, that every group can go on from.
PrefixMatch groups_match(const CacheGroups *groups, const Pool *pool, const BlockKey *keys,
                         int32_t count);
// The blocks that a sequence of `tokens` holds when it starts from a prefix of `shared` blocks.
int32_t groups_blocks_to_start(const CacheGroups *groups, int32_t shared, int32_t tokens);
// Gives a block to each key of a prefix that has just matched, where only the host has it. Returns
// how many. The prefix must be shared before anything else takes a block.
int32_t groups_recall(const CacheGroups *groups, Pool *pool, PoolAccount *account,
                      const BlockKey *keys, int32_t count);
// Starts the empty tables from a prefix that has just matched.
void groups_share(const CacheGroups *groups, Pool *pool, GroupTables *tables, const BlockKey *keys,
                  int32_t count);
// Whether every group has a block of the pool's own with this key.
bool groups_have(const CacheGroups *groups, const Pool *pool, const BlockKey *key);
// Adds a block to each table, as a copy of the one with this key. A pair for each group says what
// to copy, in that order and before anything else writes to the pool.
void groups_copy(const CacheGroups *groups, Pool *pool, PoolAccount *account, GroupTables *tables,
                 const BlockKey *key, BlockPair *pairs);
// Enters the block at `index` of each table in the prefix cache.
void groups_publish(const CacheGroups *groups, Pool *pool, const GroupTables *tables, int32_t index,
                    const BlockKey *key);

int32_t groups_held(const CacheGroups *groups, const GroupTables *tables);
// The tokens that every table has a place for.
int32_t groups_covered(const CacheGroups *groups, const GroupTables *tables);
// Of so many tokens, those that groups_reserve would cover before the windows slide again.
int32_t groups_reach(const CacheGroups *groups, const GroupTables *tables, int32_t tokens);
// The blocks that the tables still need, for a sequence of so many tokens.
int32_t groups_lacking(const CacheGroups *groups, const GroupTables *tables, int32_t tokens);
// Gives them those, or changes nothing and returns false.
bool groups_reserve(const CacheGroups *groups, Pool *pool, PoolAccount *account,
                    GroupTables *tables, int32_t tokens);
// Lets go of the blocks that no row from `position` on can see.
void groups_slide(const CacheGroups *groups, Pool *pool, GroupTables *tables, int32_t position);
// No unfinished step may name the tables.
void groups_release(const CacheGroups *groups, Pool *pool, GroupTables *tables);
