#include "kvcache/arena.h"

#include <stdlib.h>

#include "config/base/numbers.h"
#include "kvcache/pool_state.h"

KvArena *arena_create(void) {
    return memory_allocate(1, sizeof(KvArena));
}

void arena_free(KvArena *arena) {
    INVARIANT(LIST_EMPTY(&arena->pools));
    arena_clear_relocations(arena);
    free(arena->relocations.items);
    free(arena->free.items);
    free(arena);
}

void arena_join(KvArena *arena, Pool *pool, int32_t slab_blocks, void *owner) {
    INVARIANT(pool->free_count == pool->block_count);
    pool->lease = (PoolLease){
        .arena = arena,
        .owner = owner,
        .slab_blocks = slab_blocks,
        .places = memory_allocate((size_t)pool->block_count + 1, sizeof(BlockPlace)),
        .unplaced = pool->free,
    };
    pool->free = memory_allocate(pool->block_count, sizeof *pool->free);
    pool->free_count = pool->placed_count = 0;
    LIST_INSERT_HEAD(&arena->pools, pool, lease.in_arena);
}

void arena_leave(Pool *pool) {
    PoolLease *lease = &pool->lease;
    while (lease->slabs.count > 0) {
        ARRAY_APPEND(&lease->arena->free, lease->slabs.items[--lease->slabs.count]);
    }
    LIST_REMOVE(pool, lease.in_arena);
    free(lease->slabs.items);
    free(lease->unplaced);
    free(lease->places);
}

const BlockPlace *arena_places(const Pool *pool) {
    return pool->lease.places;
}

void arena_set_headroom(Pool *pool, int32_t blocks) {
    pool->lease.headroom = blocks;
}

int32_t arena_slabs_kept(const Pool *pool, int32_t more) {
    const PoolLease *lease = &pool->lease;
    int32_t blocks = MAX(pool_held(pool) + more, 0) + lease->headroom;
    return MIN(DIVIDE_UP(blocks, lease->slab_blocks), (int32_t)lease->slabs.count);
}

static int32_t blocks_in(const Pool *pool, size_t slabs) {
    return (int32_t)MIN(slabs * pool->lease.slab_blocks, (size_t)pool->block_count);
}

int32_t arena_reach(const Pool *pool) {
    int32_t slabs = pool->lease.arena->size;
    const Pool *other;
    LIST_FOREACH(other, &pool->lease.arena->pools, lease.in_arena) {
        slabs -= other != pool ? arena_slabs_kept(other, 0) : 0;
    }
    return blocks_in(pool, slabs);
}

int32_t arena_size(const KvArena *arena) {
    return arena->size;
}

void arena_add(KvArena *arena, int32_t slab) {
    ARRAY_APPEND(&arena->free, slab);
    arena->size++;
}

static void grow(Pool *pool, int32_t slab) {
    PoolLease *lease = &pool->lease;
    ARRAY_APPEND(&lease->slabs, slab);
    int32_t count = blocks_in(pool, lease->slabs.count) - pool->placed_count;
    pool->placed_count += count;
    const int32_t *numbers = lease->unplaced + (pool->block_count - pool->placed_count);
    for (int32_t i = 0; i < count; i++) {
        lease->places[numbers[i]] = (BlockPlace){slab, count - 1 - i};
        pool->free[pool->free_count++] = numbers[i];
    }
}

// The blocks of its last slab, which is the one that it gives up.
static int32_t last_blocks(const Pool *pool) {
    return pool->placed_count - blocks_in(pool, pool->lease.slabs.count - 1);
}

static void unplace(Pool *pool, int32_t number) {
    pool->lease.places[number] = (BlockPlace){0};
    pool->lease.unplaced[pool->block_count - pool->placed_count--] = number;
}

static void unplace_free_blocks(Pool *pool, int32_t slab) {
    int32_t kept = 0;
    for (int32_t i = 0; i < pool->free_count; i++) {
        if (pool->lease.places[pool->free[i]].slab == slab) {
            unplace(pool, pool->free[i]);
        } else {
            pool->free[kept++] = pool->free[i];
        }
    }
    pool->free_count = kept;
}

static int32_t shrink(Pool *pool) {
    PoolLease *lease = &pool->lease;
    int32_t count = last_blocks(pool);
    while (pool->free_count < count) {
        pool_evict(pool);
    }
    int32_t placed = pool->placed_count - count;
    int32_t slab = lease->slabs.items[--lease->slabs.count];
    unplace_free_blocks(pool, slab);
    if (pool->placed_count == placed) {
        return slab;
    }
    Relocation moves = {lease->owner, memory_allocate(count, sizeof(PlacePair)), 0};
    for (BlockPlace *place = lease->places; pool->placed_count > placed; place++) {
        if (place->slab == slab) {
            int32_t vacant = pool->free[--pool->free_count];
            moves.pairs[moves.count++] = (PlacePair){*place, lease->places[vacant]};
            *place = lease->places[vacant];
            unplace(pool, vacant);
        }
    }
    ARRAY_APPEND(&lease->arena->relocations, moves);
    return slab;
}

// As within a pool: first from the tenant that has most for its weight, and of one tenant's blocks,
// the longest idle. Both pools have idle blocks.
static bool evicts_before(const Pool *one, const Pool *other) {
    const PoolAccount *first = pool_richest(one);
    const PoolAccount *second = pool_richest(other);
    if (first->tenant == second->tenant) {
        return TAILQ_FIRST(&first->lru)->idle_since < TAILQ_FIRST(&second->lru)->idle_since;
    }
    return first->in_evictable.key / one->lease.slab_blocks <
           second->in_evictable.key / other->lease.slab_blocks;
}

// The pool that loses least by making room, or NULL if none can. It may be `taker`, by an eviction.
static Pool *choose_giver(const KvArena *arena, Pool *taker) {
    Pool *giver = taker != NULL && taker->idle_count > 0 ? taker : NULL;
    Pool *pool;
    LIST_FOREACH(pool, &arena->pools, lease.in_arena) {
        if (pool == taker || (size_t)arena_slabs_kept(pool, 0) == pool->lease.slabs.count) {
            continue;
        }
        if (pool->free_count >= last_blocks(pool)) {
            return pool;
        }
        giver = giver == NULL || evicts_before(pool, giver) ? pool : giver;
    }
    return giver;
}

static int32_t take_slab(KvArena *arena, Pool *taker) {
    if (arena->free.count > 0) {
        return arena->free.items[--arena->free.count];
    }
    Pool *giver = choose_giver(arena, taker);
    return giver != NULL && giver != taker ? shrink(giver) : 0;
}

void arena_supply(Pool *pool) {
    int32_t slab = take_slab(pool->lease.arena, pool);
    if (slab > 0) {
        grow(pool, slab);
    }
}

int32_t arena_withdraw(KvArena *arena) {
    int32_t slab = take_slab(arena, NULL);
    arena->size -= slab > 0;
    return slab;
}

size_t arena_relocations(const KvArena *arena, const Relocation **relocations) {
    *relocations = arena->relocations.items;
    return arena->relocations.count;
}

void arena_clear_relocations(KvArena *arena) {
    while (arena->relocations.count > 0) {
        free(arena->relocations.items[--arena->relocations.count].pairs);
    }
}
