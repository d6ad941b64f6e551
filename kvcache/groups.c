#include "kvcache/groups.h"

#include "config/base/numbers.h"
#include "kvcache/offload.h"

// The same tokens have another key in each group.
static BlockKey key_in(int32_t group, const BlockKey *key) {
    BlockKey own = *key;
    own.bytes[0] ^= (uint8_t)group;
    return own;
}

// The blocks that lie wholly before the window of the row at `position`.
static int32_t passed_at(const CacheGroups *groups, int32_t group, int32_t position) {
    int32_t window = groups->windows[group];
    return window > 0 ? MAX(position + 1 - window, 0) / groups->block_size : 0;
}

// How long the group's table should be, once it has passed so many blocks.
static int32_t table_length(const CacheGroups *groups, int32_t group, int32_t passed,
                            int32_t tokens) {
    int32_t all = DIVIDE_UP((int64_t)tokens, groups->block_size);
    int32_t window = groups->windows[group];
    int32_t ceiling = 1 + DIVIDE_UP(window - 1 + groups->lookahead, groups->block_size);
    return window > 0 ? MIN(all, passed + ceiling) : all;
}

int32_t groups_blocks_for(const CacheGroups *groups, int32_t tokens) {
    return groups_blocks_to_start(groups, 0, tokens);
}

int32_t groups_tokens_for(const CacheGroups *groups, int32_t blocks, int32_t most) {
    int32_t fits = 0;
    for (int32_t high = most; fits < high;) {
        int32_t middle = high - (high - fits) / 2;
        if (groups_blocks_for(groups, middle) <= blocks) {
            fits = middle;
        } else {
            high = middle - 1;
        }
    }
    return fits;
}

// Shortens the prefix to the first block that the group needs and lacks. No length in between
// would do, since each needs that block too.
static PrefixMatch match_group(const CacheGroups *groups, int32_t group, const Pool *pool,
                               const BlockKey *keys, int32_t count) {
    PrefixMatch match = {.count = count};
    int32_t first = passed_at(groups, group, count * groups->block_size);
    for (int32_t i = first; i < match.count; i++) {
        BlockKey key = key_in(group, &keys[i]);
        PrefixMatch one = pool_match(pool, &key, 1);
        match.held += one.held;
        match.absent += one.absent;
        match.count = one.count > 0 ? match.count : i;
    }
    return match;
}

PrefixMatch groups_match(const CacheGroups *groups, const Pool *pool, const BlockKey *keys,
                         int32_t count) {
    // A shorter prefix suits a full-attention group, but has its windows elsewhere.
    for (int32_t before = -1, round = 0; groups->windows[groups->count - 1] > 0 && count != before;
         round++) {
        before = count;
        for (int32_t group = 0; group < groups->count; group++) {
            if (round == 0 || groups->windows[group] > 0) {
                count = match_group(groups, group, pool, keys, count).count;
            }
        }
    }
    PrefixMatch match = {.count = count};
    for (int32_t group = 0; group < groups->count; group++) {
        PrefixMatch own = match_group(groups, group, pool, keys, match.count);
        match = (PrefixMatch){own.count, match.held + own.held, match.absent + own.absent};
    }
    return match;
}

int32_t groups_blocks_to_start(const CacheGroups *groups, int32_t shared, int32_t tokens) {
    int64_t blocks = 0;
    for (int32_t group = 0; group < groups->count; group++) {
        int32_t passed = passed_at(groups, group, shared * groups->block_size);
        blocks += table_length(groups, group, passed, tokens) - passed;
    }
    return (int32_t)MIN(blocks, INT32_MAX);
}

// Those that the pool has are held first, lest the others evict them.
int32_t groups_recall(const CacheGroups *groups, Pool *pool, PoolAccount *account,
                      const BlockKey *keys, int32_t count) {
    BlockTable held = {0};
    AUTO_FREE ARRAY_OF(BlockKey) lacking = {0};
    for (int32_t group = 0; group < groups->count; group++) {
        for (int32_t i = passed_at(groups, group, count * groups->block_size); i < count; i++) {
            BlockKey key = key_in(group, &keys[i]);
            if (pool_has(pool, &key)) {
                pool_share(pool, &held, &key, 1);
            } else {
                ARRAY_APPEND(&lacking, key);
            }
        }
    }
    for (size_t i = 0; i < lacking.count; i++) {
        offload_recall_block(pool, account, &held, &lacking.items[i]);
    }
    pool_release(pool, &held);
    return (int32_t)lacking.count;
}

void groups_share(const CacheGroups *groups, Pool *pool, GroupTables *tables, const BlockKey *keys,
                  int32_t count) {
    for (int32_t group = 0; group < groups->count; group++) {
        BlockTable *table = &tables->of[group];
        pool_pass(pool, table, passed_at(groups, group, count * groups->block_size));
        while (table->count < count) {
            BlockKey key = key_in(group, &keys[table->count]);
            pool_share(pool, table, &key, 1);
        }
    }
}

bool groups_have(const CacheGroups *groups, const Pool *pool, const BlockKey *key) {
    bool has_all = true;
    for (int32_t group = 0; group < groups->count && has_all; group++) {
        BlockKey own = key_in(group, key);
        has_all = pool_has(pool, &own);
    }
    return has_all;
}

// Each source is held until its own turn, so that no earlier copy is made over it.
void groups_copy(const CacheGroups *groups, Pool *pool, PoolAccount *account, GroupTables *tables,
                 const BlockKey *key, BlockPair *pairs) {
    GroupTables sources = {0};
    for (int32_t group = 0; group < groups->count; group++) {
        BlockKey own = key_in(group, key);
        pool_share(pool, &sources.of[group], &own, 1);
    }
    for (int32_t group = 0; group < groups->count; group++) {
        BlockTable *table = &tables->of[group];
        pairs[group].from = sources.of[group].blocks[0];
        pool_release(pool, &sources.of[group]);
        INVARIANT(pool_reserve(pool, account, table, table->count + 1));
        pairs[group].to = table->blocks[table->count - 1];
    }
}

void groups_publish(const CacheGroups *groups, Pool *pool, const GroupTables *tables, int32_t index,
                    const BlockKey *key) {
    for (int32_t group = 0; group < groups->count; group++) {
        BlockKey own = key_in(group, key);
        pool_publish(pool, tables->of[group].blocks[index], &own);
    }
}

int32_t groups_held(const CacheGroups *groups, const GroupTables *tables) {
    int32_t blocks = 0;
    for (int32_t group = 0; group < groups->count; group++) {
        blocks += tables->of[group].count - tables->of[group].passed;
    }
    return blocks;
}

int32_t groups_covered(const CacheGroups *groups, const GroupTables *tables) {
    int32_t blocks = tables->of[0].count;
    for (int32_t group = 1; group < groups->count; group++) {
        blocks = MIN(blocks, tables->of[group].count);
    }
    return blocks * groups->block_size;
}

int32_t groups_reach(const CacheGroups *groups, const GroupTables *tables, int32_t tokens) {
    for (int32_t group = 0; group < groups->count; group++) {
        int32_t length = table_length(groups, group, tables->of[group].passed, tokens);
        tokens = (int32_t)MIN(tokens, (int64_t)length * groups->block_size);
    }
    return tokens;
}

int32_t groups_lacking(const CacheGroups *groups, const GroupTables *tables, int32_t tokens) {
    int32_t blocks = 0;
    for (int32_t group = 0; group < groups->count; group++) {
        const BlockTable *table = &tables->of[group];
        blocks += MAX(table_length(groups, group, table->passed, tokens) - table->count, 0);
    }
    return blocks;
}

bool groups_reserve(const CacheGroups *groups, Pool *pool, PoolAccount *account,
                    GroupTables *tables, int32_t tokens) {
    if (groups_lacking(groups, tables, tokens) > pool_available(pool)) {
        return false;
    }
    for (int32_t group = 0; group < groups->count; group++) {
        BlockTable *table = &tables->of[group];
        INVARIANT(
            pool_reserve(pool, account, table, table_length(groups, group, table->passed, tokens)));
    }
    return true;
}

void groups_slide(const CacheGroups *groups, Pool *pool, GroupTables *tables, int32_t position) {
    for (int32_t group = 0; group < groups->count; group++) {
        pool_pass(pool, &tables->of[group], passed_at(groups, group, position));
    }
}

// All the groups' last blocks go idle first, so that eviction shortens a prefix evenly.
void groups_release(const CacheGroups *groups, Pool *pool, GroupTables *tables) {
    for (int32_t count = groups_covered(groups, tables) / groups->block_size; count >= 0; count--) {
        for (int32_t group = 0; group < groups->count; group++) {
            pool_truncate(pool, &tables->of[group], count);
        }
    }
    for (int32_t group = 0; group < groups->count; group++) {
        pool_release(pool, &tables->of[group]);
    }
}
