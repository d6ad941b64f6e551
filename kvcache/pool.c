#include "kvcache/pool.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kvcache/pool_state.h"

Pool *pool_create(int32_t block_count, int32_t state_slots) {
    Pool *pool = memory_allocate(1, sizeof *pool);
    pool->block_count = pool->placed_count = block_count;
    pool->blocks = memory_allocate((size_t)block_count + 1, sizeof *pool->blocks);
    pool->buckets = memory_allocate(block_count, sizeof *pool->buckets);
    pool->free = memory_allocate(block_count, sizeof *pool->free);
    for (int32_t number = block_count; number > 0; number--) {
        pool->free[pool->free_count++] = number;
    }
    snapshots_init(&pool->snapshots, state_slots);
    return pool;
}

void pool_free(Pool *pool) {
    offload_detach(pool);
    if (pool->lease.arena != NULL) {
        arena_leave(pool);
    }
    while (!SLIST_EMPTY(&pool->accounts)) {
        PoolAccount *account = SLIST_FIRST(&pool->accounts);
        SLIST_REMOVE_HEAD(&pool->accounts, in_pool);
        heap_free(&account->snapshots.plain);
        free(account);
    }
    snapshots_free(&pool->snapshots);
    heap_free(&pool->evictable);
    free(pool->free);
    free(pool->buckets);
    free(pool->blocks);
    free(pool);
}

PoolAccount *pool_open_account(Pool *pool, int32_t tenant) {
    PoolAccount *account = memory_allocate(1, sizeof *account);
    account->tenant = tenant;
    account->weight = 1;
    TAILQ_INIT(&account->lru);
    TAILQ_INIT(&account->snapshots.popular);
    SLIST_INSERT_HEAD(&pool->accounts, account, in_pool);
    return account;
}

// Brings the account's place in the order of eviction up to date.
static void rank_account(Pool *pool, PoolAccount *account) {
    account->in_evictable.key = -(account->held_count + account->idle_count) / account->weight;
    heap_update(&pool->evictable, &account->in_evictable, account->idle_count > 0);
}

void pool_set_weight(Pool *pool, PoolAccount *account, double weight) {
    account->weight = weight;
    rank_account(pool, account);
    snapshots_rank(pool, account);
}

int32_t pool_available(const Pool *pool) {
    return (pool->lease.arena != NULL ? arena_reach(pool) : pool->block_count) - pool_held(pool);
}

int32_t pool_held(const Pool *pool) {
    return pool->placed_count - pool->free_count - pool->idle_count;
}

double pool_fraction(const Pool *pool, int32_t blocks) {
    const PoolLease *lease = &pool->lease;
    double most =
        lease->arena != NULL ? (double)lease->arena->size * lease->slab_blocks : INT32_MAX;
    return blocks / MAX(MIN(most, pool->block_count), 1);
}

int32_t pool_account_held(const PoolAccount *account) {
    return account->held_count;
}

// Returns how many blocks it leaves with no reference.
static int32_t add_references(Pool *pool, const BlockTable *const *tables, int32_t table_count,
                              int32_t change) {
    int32_t unheld = 0;
    for (int32_t i = 0; i < table_count; i++) {
        for (int32_t j = tables[i]->passed; j < tables[i]->count; j++) {
            unheld += (pool->blocks[tables[i]->blocks[j]].references += change) == 0;
        }
    }
    return unheld;
}

int32_t pool_count_releasable(Pool *pool, const BlockTable *const *tables, int32_t table_count) {
    int32_t count = add_references(pool, tables, table_count, -1);
    add_references(pool, tables, table_count, 1);
    return count;
}

static Bucket *bucket_of(const Pool *pool, const BlockKey *key) {
    uint32_t bits;
    memcpy(&bits, key->bytes, sizeof bits);
    return &pool->buckets[bits % (uint32_t)pool->block_count];
}

KvBlock *pool_find(const Pool *pool, const BlockKey *key) {
    KvBlock *block = LIST_FIRST(bucket_of(pool, key));
    while (block != NULL && memcmp(&block->key, key, sizeof *key) != 0) {
        block = LIST_NEXT(block, in_bucket);
    }
    return block;
}

bool pool_extend_match(const Pool *pool, const BlockKey *key, const KvBlock *block,
                       PrefixMatch *match) {
    if (block == NULL && !offload_has(pool, key, false)) {
        return false;
    }
    match->count++;
    match->held += block != NULL && block->references > 0;
    match->absent += block == NULL || block->is_arriving;
    return true;
}

PrefixMatch pool_match(const Pool *pool, const BlockKey *keys, int32_t count) {
    PrefixMatch match = {0};
    for (int32_t i = 0; i < count; i++) {
        if (!pool_extend_match(pool, &keys[i], pool_find(pool, &keys[i]), &match)) {
            break;
        }
    }
    return match;
}

void pool_publish(Pool *pool, int32_t number, const BlockKey *key) {
    KvBlock *block = &pool->blocks[number];
    if (!block->published && pool_find(pool, key) == NULL) {
        block->published = true;
        block->key = *key;
        LIST_INSERT_HEAD(bucket_of(pool, key), block, in_bucket);
        offload_note_use(pool, number, false);
    }
}

static void withdraw(Pool *pool, KvBlock *block) {
    LIST_REMOVE(block, in_bucket);
    block->published = false;
    offload_forget(pool, &block->original, false);
    if (block->snapshot != NULL) {
        snapshots_evict(pool, block->snapshot);
    }
}

static void end_idleness(Pool *pool, KvBlock *block) {
    TAILQ_REMOVE(&block->account->lru, block, in_lru);
    block->account->idle_count--;
    pool->idle_count--;
}

static void hold(Pool *pool, BlockTable *table, KvBlock *block) {
    if (block->references++ == 0) {
        block->account->held_count++;
        rank_account(pool, block->account);
    }
    MEMORY_APPEND(table->blocks, table->count, table->capacity, (int32_t)(block - pool->blocks));
}

void pool_share(Pool *pool, BlockTable *table, const BlockKey *keys, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        KvBlock *block = pool_find(pool, &keys[i]);
        INVARIANT(block != NULL);
        if (block->references == 0) {
            end_idleness(pool, block);
        }
        hold(pool, table, block);
    }
}

bool pool_has(const Pool *pool, const BlockKey *key) {
    return pool_find(pool, key) != NULL;
}

PoolAccount *pool_richest(const Pool *pool) {
    return HEAP_OWNER(heap_first(&pool->evictable), PoolAccount, in_evictable);
}

void pool_evict(Pool *pool) {
    PoolAccount *account = pool_richest(pool);
    KvBlock *block = TAILQ_FIRST(&account->lru);
    end_idleness(pool, block);
    rank_account(pool, account);
    withdraw(pool, block);
    block->account = NULL;
    pool->free[pool->free_count++] = (int32_t)(block - pool->blocks);
}

static KvBlock *take_block(Pool *pool) {
    if (pool->free_count == 0 && pool->placed_count < pool->block_count) {
        arena_supply(pool);
    }
    if (pool->free_count == 0) {
        pool_evict(pool);
    }
    return &pool->blocks[pool->free[--pool->free_count]];
}

bool pool_reserve(Pool *pool, PoolAccount *account, BlockTable *table, int32_t count) {
    if (count - table->count > pool_available(pool)) {
        return false;
    }
    while (table->count < count) {
        KvBlock *block = take_block(pool);
        block->account = account;
        hold(pool, table, block);
    }
    return true;
}

static void let_go(Pool *pool, int32_t number) {
    KvBlock *block = &pool->blocks[number];
    PoolAccount *account = block->account;
    if (--block->references > 0) {
        return;
    }
    account->held_count--;
    if (block->published) {
        TAILQ_INSERT_TAIL(&account->lru, block, in_lru);
        block->idle_since = pool->lease.arena != NULL ? pool->lease.arena->idled++ : 0;
        account->idle_count++;
        pool->idle_count++;
        offload_note_idle(pool, number);
    } else {
        block->account = NULL;
        pool->free[pool->free_count++] = number;
    }
    rank_account(pool, account);
}

// Of the table's blocks from `first` on, leaves in the index only those that will be copied, and
// counts them. Gives -1, and changes nothing, if the shared ones cannot be.
static int32_t choose_copies(Pool *pool, const BlockTable *table, int32_t first, int32_t room) {
    int32_t copies = 0;
    for (int32_t i = first; i < table->count; i++) {
        copies += pool->blocks[table->blocks[i]].references > 1;
    }
    if (copies > room || copies > pool_available(pool)) {
        return -1;
    }
    for (int32_t i = first; i < table->count; i++) {
        KvBlock *block = &pool->blocks[table->blocks[i]];
        if (block->published && block->references == 1) {
            if (copies < pool_available(pool)) {
                copies++;
            } else {
                withdraw(pool, block);
            }
        }
    }
    return copies;
}

bool pool_shift(Pool *pool, BlockTable *table, int32_t kept, int32_t dropped, int32_t room,
                BlockPair *pairs) {
    int32_t first = kept + dropped;
    int32_t copies = choose_copies(pool, table, first, room);
    if (copies < 0) {
        return false;
    }
    // These are all taken before any block is let go, so that none is another pair's `from`.
    BlockTable fresh = {0};
    INVARIANT(pool_reserve(pool, pool->blocks[table->blocks[0]].account, &fresh, copies));
    for (int32_t i = table->count - 1; i >= kept; i--) {
        int32_t number = table->blocks[i];
        bool is_copied = i >= first && pool->blocks[number].published;
        if (i >= first) {
            pairs[i - first] =
                (BlockPair){number, is_copied ? fresh.blocks[--fresh.count] : number};
        }
        if (i < first || is_copied) {
            let_go(pool, number);
        }
    }
    free(fresh.blocks);
    table->count -= dropped;
    for (int32_t i = kept; i < table->count; i++) {
        table->blocks[i] = pairs[i - kept].to;
    }
    return true;
}

void pool_pass(Pool *pool, BlockTable *table, int32_t count) {
    for (; table->passed < count; table->passed++) {
        if (table->passed < table->count) {
            let_go(pool, table->blocks[table->passed]);
            table->blocks[table->passed] = 0;
        } else {
            MEMORY_APPEND(table->blocks, table->count, table->capacity, 0);
        }
    }
}

// The last block goes idle first, and so is evicted first: it is no use without the others.
void pool_truncate(Pool *pool, BlockTable *table, int32_t count) {
    while (table->count > MAX(count, table->passed)) {
        let_go(pool, table->blocks[--table->count]);
    }
}

void pool_release(Pool *pool, BlockTable *table) {
    pool_truncate(pool, table, 0);
    free(table->blocks);
    *table = (BlockTable){0};
}
