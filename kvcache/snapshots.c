// Most snapshots are never read, or once, by a conversation's next turn. A few, such as a system
// prompt's, are read all day. Those are *popular*, and up to half of an account's snapshots are
// safe from a stream of the others.
//
// The others are evicted by GreedyDual (Young, 1994): each lasts until evictions have used up its
// worth. LRU would lose every conversation that takes turns with a few too many others, for the
// sake of snapshots that spare only a reply's tokens.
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

static bool is_popular(const Snapshot *snapshot) {
    return snapshot->demand >= SNAPSHOT_POPULAR_DEMAND;
}

static void count_cached(Pool *pool, const Snapshot *snapshot, int32_t change) {
    AccountSnapshots *own = &snapshot->account->snapshots;
    own->cached_count += change;
    own->popular_count += is_popular(snapshot) ? change : 0;
    snapshots_rank(pool, snapshot->account);
}

static void count_held(Pool *pool, PoolAccount *account, int32_t change) {
    account->snapshots.held_count += change;
    pool->snapshots.held_count += change;
    snapshots_rank(pool, account);
}

static void enter(Pool *pool, Snapshot *snapshot) {
    AccountSnapshots *own = &snapshot->account->snapshots;
    if (is_popular(snapshot)) {
        TAILQ_INSERT_TAIL(&own->popular, snapshot, in_list);
    } else {
        snapshot->in_plain = (HeapNode){own->age + snapshot->worth, .tie = (double)own->entries++};
        heap_insert(&own->plain, &snapshot->in_plain);
    }
    count_cached(pool, snapshot, 1);
}

static void leave(Pool *pool, Snapshot *snapshot) {
    AccountSnapshots *own = &snapshot->account->snapshots;
    if (is_popular(snapshot)) {
        TAILQ_REMOVE(&own->popular, snapshot, in_list);
    } else {
        heap_remove(&own->plain, &snapshot->in_plain);
    }
    count_cached(pool, snapshot, -1);
}

static void make_free(Pool *pool, Snapshot *snapshot) {
    *snapshot = (Snapshot){0};
    TAILQ_INSERT_HEAD(&pool->snapshots.free, snapshot, in_list);
}

void snapshots_evict(Pool *pool, Snapshot *snapshot) {
    leave(pool, snapshot);
    offload_forget(pool, &snapshot->original, true);
    snapshot->block->snapshot = NULL;
    make_free(pool, snapshot);
}

// NULL if all that the account has cached are safe.
static Snapshot *least_wanted(const PoolAccount *account) {
    const AccountSnapshots *own = &account->snapshots;
    if (2 * own->popular_count > count_of(account)) {
        return TAILQ_FIRST(&own->popular);
    }
    return own->plain.count > 0 ? HEAP_OWNER(heap_first(&own->plain), Snapshot, in_plain) : NULL;
}

// The account that has most for its weight, of those that have any cached. NULL if none has.
static const PoolAccount *find_richest(const Pool *pool) {
    HeapNode *first = heap_first(&pool->snapshots.evictable);
    return first != NULL ? HEAP_OWNER(first, PoolAccount, snapshots.in_evictable) : NULL;
}

static Snapshot *first_to_go(const PoolAccount *account) {
    Snapshot *victim = least_wanted(account);
    return victim != NULL ? victim : TAILQ_FIRST(&account->snapshots.popular);
}

static Snapshot *choose_victim(const Pool *pool, const PoolAccount *taker, int32_t worth) {
    const PoolAccount *richest = find_richest(pool);
    if (richest == NULL) {
        return NULL;
    }
    // Two accounts that are level do not take turns at robbing each other.
    double most = count_of(richest) / richest->weight;
    if ((count_of(taker) + 1) / taker->weight < most || count_of(taker) == 0) {
        return first_to_go(richest);
    }
    Snapshot *own = least_wanted(taker);
    bool is_dearer =
        own != NULL && !is_popular(own) && own->in_plain.key > taker->snapshots.age + worth;
    return is_dearer ? NULL : own;
}

// A free slot, or else that of `victim`. NULL if there is neither.
static Snapshot *take(Pool *pool, Snapshot *victim) {
    if (TAILQ_EMPTY(&pool->snapshots.free) && victim != NULL) {
        AccountSnapshots *own = &victim->account->snapshots;
        own->age = is_popular(victim) ? own->age : victim->in_plain.key;
        snapshots_evict(pool, victim);
    }
    Snapshot *snapshot = TAILQ_FIRST(&pool->snapshots.free);
    if (snapshot != NULL) {
        TAILQ_REMOVE(&pool->snapshots.free, snapshot, in_list);
    }
    return snapshot;
}

int32_t snapshots_take_slot(Pool *pool) {
    const PoolAccount *richest = find_richest(pool);
    Snapshot *slot = take(pool, richest != NULL ? first_to_go(richest) : NULL);
    INVARIANT(slot != NULL);
    return (int32_t)(slot - pool->snapshots.items);
}

void snapshots_return_slot(Pool *pool, int32_t number) {
    make_free(pool, &pool->snapshots.items[number]);
}

int32_t snapshots_reserve(Pool *pool, PoolAccount *account, int32_t worth) {
    Snapshot *snapshot = take(pool, choose_victim(pool, account, worth));
    if (snapshot == NULL) {
        return 0;
    }
    snapshot->account = account;
    count_held(pool, account, 1);
    return (int32_t)(snapshot - pool->snapshots.items);
}

void snapshots_publish(Pool *pool, int32_t number, const BlockKey *key, int32_t worth,
                       bool was_missed) {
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
    snapshot->worth = worth;
    enter(pool, snapshot);
    offload_note_use(pool, number, true);
}

PrefixMatch snapshots_match(const Pool *pool, const BlockKey *keys, int32_t count) {
    PrefixMatch match = {0};
    PrefixMatch blocks = {0};
    for (int32_t i = 0; i < count; i++) {
        const KvBlock *block = pool_find(pool, &keys[i]);
        if (!pool_extend_match(pool, &keys[i], block, &blocks)) {
            break;
        }
        if (block != NULL && block->snapshot != NULL && blocks.absent == 0) {
            match = blocks;
        } else if (offload_has(pool, &keys[i], true)) {
            match = (PrefixMatch){blocks.count, blocks.held, blocks.absent + 1};
        }
    }
    return match;
}

int32_t snapshots_use(Pool *pool, const BlockKey *key) {
    Snapshot *snapshot = pool_find(pool, key)->snapshot;
    leave(pool, snapshot);
    snapshot->demand += snapshot->demand < SNAPSHOT_POPULAR_DEMAND;
    enter(pool, snapshot);
    int32_t number = (int32_t)(snapshot - pool->snapshots.items);
    offload_note_use(pool, number, true);
    return number;
}

int32_t snapshots_supersede(Pool *pool, int32_t number) {
    Snapshot *snapshot = &pool->snapshots.items[number];
    int32_t worth = is_popular(snapshot) ? 0 : snapshot->worth;
    leave(pool, snapshot);
    snapshot->worth -= worth;
    enter(pool, snapshot);
    return worth;
}

int32_t snapshots_held(const Pool *pool) {
    return pool->snapshots.held_count;
}

int32_t snapshots_account_held(const PoolAccount *account) {
    return account->snapshots.held_count;
}
