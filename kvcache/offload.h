// What a pool copies to the host tier, and what it brings back.
//
// A *store* copies a cached block or snapshot to the host before it is evicted. It holds nothing on
// the device, so no sequence ever waits for one: if the original goes first, the copy is void.
//
// A *restore* fills a block, or a slot of state, that a sequence holds. The block enters the index
// at once, as *arriving*, so that others share it rather than ask for it again.
#pragma once

#include "kvcache/host_tier.h"
#include "kvcache/pool.h"

typedef enum {
    OFFLOAD_RESTORE,
    OFFLOAD_STORE,
    OFFLOAD_DIRECTIONS,
} OffloadDirection;

typedef struct {
    int32_t number; // Of a block, or of a slot of state.
    bool is_state;
    HostEntry *entry;
} HostCopy;

// The list lasts until the pool is next changed, and the entries until the batch has ended.
typedef struct {
    const HostCopy *copies;
    size_t count;
    // If so, it may start only when the device has done all that it has been given. Or else an
    // earlier batch has waited for what matters.
    bool follows_steps;
} OffloadBatch;

// From now on, the pool's matches take in what the tier has. That must outlast it, or be NULL.
void offload_attach(Pool *pool, HostTier *tier, size_t block_bytes, size_t state_bytes);
bool offload_is_attached(const Pool *pool);

// Adds to `table` a new block for a key that only the host has, and queues its restore.
void offload_recall_block(Pool *pool, PoolAccount *account, BlockTable *table, const BlockKey *key);
// Queues the restore of the state that follows the key's block.
void offload_recall_state(Pool *pool, const BlockKey *key, int32_t slot);
// Restores are made in order. These count them from the first.
uint64_t offload_restores_queued(const Pool *pool);
uint64_t offload_restores_made(const Pool *pool);

// There is one batch at a time in each direction. An empty one need not be ended.
OffloadBatch offload_begin(Pool *pool, OffloadDirection direction);
// Returns the bytes that it has copied.
size_t offload_end(Pool *pool, OffloadDirection direction);
// Whether no copy is under way or queued.
bool offload_is_still(const Pool *pool);
