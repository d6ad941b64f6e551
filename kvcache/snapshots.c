// Most snapshots are never read, or once, by a conversation's next turn. A few, such as a system
// prompt's, are read all day. Those are *popular*, and up to half of an account's snapshots are
// safe from a stream of the others.
#include "kvcache/snapshots.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "kvcache/pool_state.h"

void snapshots_init(PoolSnapshots *snapshots, int32_t count) {
    snapshots->count = count;
    snapshots->items = memory_allocate((size_t)count + 1, sizeof *snapshots->items);
    TAILQ_INIT(&snapshots->free);
    for (int32_t number = 1; number <= count; number++) {
        TAILQ_INSERT_TAIL(&snapshots->free, &snapshots->items[number], in_list);
    }
}

void snapshots_free(PoolSnapshots *snapshots) {
    heap_free(&snapshots->evictable);
    free(snapshots->items);
}

static int32_t count_of(const PoolAccount *account) {
    return account->snapshots.held_count + account->snapshots.cached_count;
}

void snapshots_rank(Pool *pool, PoolAccount *account) {
    AccountSnapshots *own = &account->snapshots;
    own->in_evictable.key = -count_of(account) / account->weight;
    heap_update(&pool->snapshots.evictable, &own->in_evictable, own->cached_count > 0);
}

static SnapshotList *list_of(const Snapshot *snapshot) {
    AccountSnapshots *own = &snapshot->account->snapshots;
    return snapshot->demand >= SNAPSHOT_POPULAR_DEMAND ? &own->popular : &own->plain;
}

static void count_cached(Pool *pool, const Snapshot *snapshot, int32_t change) {
    AccountSnapshots *own = &snapshot->account->snapshots;
    own->cached_count += change;
    own->popular_count += list_of(snapshot) == &own->popular ? change : 0;
    snapshots_rank(pool, snapshot->account);
}

static void count_held(Pool *pool, PoolAccount *account, int32_t change) {
    account->snapshots.held_count += change;
    pool->snapshots.held_count += change;
    snapshots_rank(pool, account);
}

static void enter(Pool *pool, Snapshot *snapshot) {
    TAILQ_INSERT_TAIL(list_of(snapshot), snapshot, in_list);
    count_cached(pool, snapshot, 1);
}

static void leave(Pool *pool, Snapshot *snapshot) {
    TAILQ_REMOVE(list_of(snapshot), snapshot, in_list);
    count_cached(pool, snapshot, -1);
}

static void make_free(Pool *pool, Snapshot *snapshot) {
    *snapshot = (Snapshot){0};
    TAILQ_INSERT_HEAD(&pool->snapshots.free, snapshot, in_list);
}

void snapshots_evict(Pool *pool, Snapshot *snapshot) {
    leave(pool, snapshot);
    snapshot->block->snapshot = NULL;
    make_free(pool, snapshot);
}

// NULL if all that the account has cached are safe.
static Snapshot *least_wanted(const PoolAccount *account) {
    const AccountSnapshots *own = &account->snapshots;
    return TAILQ_FIRST(2 * own->popular_count > count_of(account) ? &own->popular : &own->plain);
}

static Snapshot *choose_victim(const Pool *pool, const PoolAccount *taker) {
    HeapNode *first = heap_first(&pool->snapshots.evictable);
    if (first == NULL) {
        return NULL;
    }
    const PoolAccount *richest = HEAP_OWNER(first, PoolAccount, snapshots.in_evictable);
    double most = count_of(richest) / richest->weight;
    // Two accounts that are level do not take turns at robbing each other.
    if ((count_of(taker) + 1) / taker->weight >= most && count_of(taker) > 0) {
        return least_wanted(taker);
    }
    Snapshot *victim = least_wanted(richest);
    return victim != NULL ? victim : TAILQ_FIRST(&richest->snapshots.popular);
}

int32_t snapshots_reserve(Pool *pool, PoolAccount *account) {
    if (TAILQ_EMPTY(&pool->snapshots.free)) {
        Snapshot *victim = choose_victim(pool, account);
        if (victim == NULL) {
            return 0;
        }
        snapshots_evict(pool, victim);
    }
    Snapshot *snapshot = TAILQ_FIRST(&pool->snapshots.free);
    TAILQ_REMOVE(&pool->snapshots.free, snapshot, in_list);
    snapshot->account = account;
    count_held(pool, account, 1);
    return (int32_t)(snapshot - pool->snapshots.items);
}

void snapshots_publish(Pool *pool, int32_t number, const BlockKey *key, bool was_missed) {
    Snapshot *snapshot = &pool->snapshots.items[number];
    count_held(pool, snapshot->account, -1);
    KvBlock *block = pool_find(pool, key);
    if (block == NULL || block->snapshot != NULL) {
        make_free(pool, snapshot);
        return;
    }
    block->snapshot = snapshot;
    snapshot->block = block;
    snapshot->demand = was_missed;
    enter(pool, snapshot);
}

PrefixMatch snapshots_match(const Pool *pool, const BlockKey *keys, int32_t count) {
    PrefixMatch match = {0};
    int32_t held = 0;
    const KvBlock *block;
    for (int32_t i = 0; i < count && (block = pool_find(pool, &keys[i])) != NULL; i++) {
        held += block->references > 0;
        if (block->snapshot != NULL) {
            match = (PrefixMatch){i + 1, held};
        }
    }
    return match;
}

int32_t snapshots_use(Pool *pool, const BlockKey *key) {
    Snapshot *snapshot = pool_find(pool, key)->snapshot;
    leave(pool, snapshot);
    snapshot->demand += snapshot->demand < SNAPSHOT_POPULAR_DEMAND;
    enter(pool, snapshot);
    return (int32_t)(snapshot - pool->snapshots.items);
}

int32_t snapshots_held(const Pool *pool) {
    return pool->snapshots.held_count;
}

int32_t snapshots_account_held(const PoolAccount *account) {
    return account->snapshots.held_count;
}
