// The KV memory that the pools of several models share, as numbered *slabs* of one size. A slab
// holds a whole number of one model's blocks, and a pool takes slabs as it needs them.
//
// A block keeps its number, but not its place: a pool gives up a slab by moving the blocks that are
// there to its other slabs. So what one model does not hold, another can always have.
#pragma once

#include "kvcache/pool.h"

typedef struct KvArena KvArena;

// Slab 0 is never handed out, and has every model's null block.
typedef struct {
    int32_t slab;
    int32_t index;
} BlockPlace;

typedef struct {
    BlockPlace from;
    BlockPlace to;
} PlacePair;

// Copies that empty one slab. They do not overlap.
typedef struct {
    void *owner;
    PlacePair *pairs;
    int32_t count;
} Relocation;

// It has no slabs.
KvArena *arena_create(void);
void arena_free(KvArena *arena);

// From now until it is freed, a new pool has only the blocks of the slabs that it takes.
void arena_join(KvArena *arena, Pool *pool, int32_t slab_blocks, void *owner);
// By block number. NULL if the pool has not joined.
const BlockPlace *arena_places(const Pool *pool);
// Other pools leave it so many blocks beyond those that it holds.
void arena_set_headroom(Pool *pool, int32_t blocks);
// The slabs that it could not give up if it held `more` blocks more, which may be negative.
int32_t arena_slabs_kept(const Pool *pool, int32_t more);

int32_t arena_size(const KvArena *arena);
void arena_add(KvArena *arena, int32_t slab);
// Takes out a slab, evicting what it must. 0 if the pools keep them all.
int32_t arena_withdraw(KvArena *arena);

// Returns how many have come about since they were cleared. The device must make them in order,
// before it does anything else that has been decided since.
size_t arena_relocations(const KvArena *arena, const Relocation **relocations);
void arena_clear_relocations(KvArena *arena);
