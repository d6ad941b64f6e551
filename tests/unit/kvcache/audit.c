#include "tests/unit/kvcache/audit.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "kvcache/pool_state.h"
#include "kvcache/snapshots.h"

// Where the audit has come across a block.
typedef struct {
    int32_t in_tables;
    int32_t in_lists; // The free stack and the idle lists.
} Sightings;

static Status audit_table(const Pool *pool, const BlockTable *table, Sightings *seen,
                          Error *error) {
    for (int32_t i = table->passed; i < table->count; i++) {
        int32_t number = table->blocks[i];
        AUDIT(number >= 1 && number <= pool->block_count);
        AUDIT(pool->blocks[number].account == pool->blocks[table->blocks[table->passed]].account);
        seen[number].in_tables++;
    }
    return STATUS_OK;
}

static Status audit_account(const Pool *pool, const PoolAccount *account, Sightings *seen,
                            Error *error) {
    int32_t lru = 0;
    const KvBlock *block;
    TAILQ_FOREACH(block, &account->lru, in_lru) {
        AUDIT(block->account == account && block->published);
        seen[block - pool->blocks].in_lists++;
        lru++;
    }
    int32_t owned = 0;
    for (int32_t number = 1; number <= pool->block_count; number++) {
        owned += pool->blocks[number].account == account;
    }
    AUDIT(account->idle_count == lru && account->held_count == owned - lru);
    AUDIT(heap_contains(&pool->evictable, &account->in_evictable) == (lru > 0));
    AUDIT(lru == 0 || account->in_evictable.key == -owned / account->weight);
    return STATUS_OK;
}

static Status audit_blocks(const Pool *pool, const Sightings *seen, Error *error) {
    int32_t held = 0;
    int32_t published = 0;
    int32_t indexed = 0;
    for (int32_t number = 1; number <= pool->block_count; number++) {
        const KvBlock *block = &pool->blocks[number];
        bool is_placed = pool->lease.places == NULL || pool->lease.places[number].slab > 0;
        AUDIT(is_placed || block->account == NULL);
        AUDIT(block->references == seen[number].in_tables);
        AUDIT(seen[number].in_lists == (is_placed && block->references == 0));
        AUDIT((block->account != NULL) == (block->references > 0 || block->published));
        AUDIT(block->published ? pool_match(pool, &block->key, 1).count == 1
                               : block->references <= 1);
        AUDIT(block->snapshot == NULL || (block->published && block->snapshot->block == block));
        AUDIT(!block->is_arriving || block->references > 0);
        AUDIT(block->published || (block->original.number == 0 && !block->original.is_storing));
        held += block->references > 0;
        published += block->published;
        LIST_FOREACH(block, &pool->buckets[number - 1], in_bucket) {
            indexed++;
        }
    }
    AUDIT(pool_held(pool) == held && pool_available(pool) >= pool->free_count + pool->idle_count);
    AUDIT(indexed == published);
    return STATUS_OK;
}

static Status audit_pool(const Pool *pool, const BlockTable *const *tables, int32_t table_count,
                         Sightings *seen, Error *error) {
    for (int32_t i = 0; i < table_count; i++) {
        TRY(audit_table(pool, tables[i], seen, error));
    }
    const PoolAccount *account;
    SLIST_FOREACH(account, &pool->accounts, in_pool) {
        TRY(audit_account(pool, account, seen, error));
    }
    for (int32_t i = 0; i < pool->free_count; i++) {
        seen[pool->free[i]].in_lists++;
    }
    return audit_blocks(pool, seen, error);
}

Status pool_audit(const Pool *pool, const BlockTable *const *tables, int32_t table_count,
                  Error *error) {
    Sightings *seen = memory_allocate((size_t)pool->block_count + 1, sizeof *seen);
    Status status = audit_pool(pool, tables, table_count, seen, error);
    free(seen);
    return status;
}

// Counts the snapshot in `*length` and in `seen`.
static Status audit_cached(const Pool *pool, const PoolAccount *account, const Snapshot *snapshot,
                           bool is_popular, int32_t *seen, int32_t *length, Error *error) {
    AUDIT(snapshot->account == account && snapshot->block != NULL);
    AUDIT(snapshot->block->account == account && snapshot->block->snapshot == snapshot);
    AUDIT((snapshot->demand == SNAPSHOT_POPULAR_DEMAND) == is_popular && snapshot->worth >= 0);
    AUDIT(is_popular || snapshot->in_plain.key >= account->snapshots.age);
    seen[snapshot - pool->snapshots.items]++;
    ++*length;
    return STATUS_OK;
}

static Status audit_account_snapshots(const Pool *pool, const PoolAccount *account, int32_t *seen,
                                      Error *error) {
    const AccountSnapshots *own = &account->snapshots;
    int32_t cached = 0;
    const Snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &own->popular, in_list) {
        TRY(audit_cached(pool, account, snapshot, true, seen, &cached, error));
    }
    AUDIT(own->popular_count == cached);
    for (size_t i = 0; i < own->plain.count; i++) {
        snapshot = HEAP_OWNER(own->plain.nodes[i], Snapshot, in_plain);
        TRY(audit_cached(pool, account, snapshot, false, seen, &cached, error));
    }
    int32_t owned = 0;
    for (int32_t number = 1; number <= pool->snapshots.count; number++) {
        owned += pool->snapshots.items[number].account == account;
    }
    AUDIT(own->cached_count == cached && own->held_count == owned - cached);
    AUDIT(heap_contains(&pool->snapshots.evictable, &own->in_evictable) == (cached > 0));
    AUDIT(cached == 0 || own->in_evictable.key == -owned / account->weight);
    return STATUS_OK;
}

static Status audit_snapshots(const Pool *pool, const int32_t *held, int32_t held_count,
                              int32_t *seen, Error *error) {
    const PoolSnapshots *snapshots = &pool->snapshots;
    int32_t taken = 0; // By running sequences.
    for (int32_t i = 0; i < held_count; i++) {
        AUDIT(held[i] >= 1 && held[i] <= snapshots->count);
        AUDIT(snapshots->items[held[i]].block == NULL);
        taken += snapshots->items[held[i]].account == NULL;
        seen[held[i]]++;
    }
    AUDIT(snapshots->held_count == held_count - taken);
    const PoolAccount *account;
    SLIST_FOREACH(account, &pool->accounts, in_pool) {
        TRY(audit_account_snapshots(pool, account, seen, error));
    }
    const Snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &snapshots->free, in_list) {
        AUDIT(snapshot->account == NULL);
        seen[snapshot - snapshots->items]++;
    }
    for (int32_t number = 1; number <= snapshots->count; number++) {
        AUDIT(seen[number] == 1);
    }
    return STATUS_OK;
}

Status snapshots_audit(const Pool *pool, const int32_t *held, int32_t held_count, Error *error) {
    int32_t *seen = memory_allocate((size_t)pool->snapshots.count + 1, sizeof *seen);
    Status status = audit_snapshots(pool, held, held_count, seen, error);
    free(seen);
    return status;
}
