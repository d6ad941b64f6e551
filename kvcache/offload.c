#include "kvcache/offload.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/numbers.h"
#include "kvcache/pool_state.h"

// Nothing of a batch counts until all of it has been copied. One of stores must keep up with the
// long steps that it waits behind.
#define RESTORE_BATCH_BYTES ((size_t)2 << 30)
#define STORE_BATCH_BYTES ((size_t)4 << 30)

void offload_attach(Pool *pool, HostTier *tier, size_t block_bytes, size_t state_bytes) {
    PoolOffload *offload = &pool->offload;
    *offload = (PoolOffload){tier, block_bytes, .state_bytes = state_bytes};
    TAILQ_INIT(&offload->blocks);
    TAILQ_INIT(&offload->states);
}

bool offload_is_attached(const Pool *pool) {
    return pool->offload.tier != NULL;
}

void offload_detach(Pool *pool) {
    INVARIANT(offload_is_still(pool));
    for (int direction = 0; direction < OFFLOAD_DIRECTIONS; direction++) {
        free(pool->offload.copies[direction].items);
    }
}

// A cache group changes a key's first byte.
static BlockKey key_of(const BlockKey *key, bool is_state) {
    BlockKey own = *key;
    own.bytes[1] ^= is_state;
    return own;
}

static HostEntry *find_entry(const Pool *pool, const BlockKey *key, bool is_state) {
    if (pool->offload.tier == NULL) {
        return NULL;
    }
    BlockKey own = key_of(key, is_state);
    return host_tier_find(pool->offload.tier, &own);
}

bool offload_has(const Pool *pool, const BlockKey *key, bool is_state) {
    return find_entry(pool, key, is_state) != NULL;
}

static size_t bytes_of(const Pool *pool, bool is_state) {
    return is_state ? pool->offload.state_bytes : pool->offload.block_bytes;
}

static OriginalList *list_of(Pool *pool, bool is_state) {
    return is_state ? &pool->offload.states : &pool->offload.blocks;
}

static Original *original_of(const Pool *pool, int32_t number, bool is_state) {
    return is_state ? &pool->snapshots.items[number].original : &pool->blocks[number].original;
}

static void unlist(Pool *pool, Original *original, bool is_state) {
    if (original->number > 0) {
        TAILQ_REMOVE(list_of(pool, is_state), original, in_unsaved);
        original->number = 0;
    }
}

// A snapshot has the key and the tenant of its block.
static const KvBlock *block_of(const Pool *pool, int32_t number, bool is_state) {
    return is_state ? pool->snapshots.items[number].block : &pool->blocks[number];
}

void offload_note_use(Pool *pool, int32_t number, bool is_state) {
    HostTier *tier = pool->offload.tier;
    if (tier == NULL) {
        return;
    }
    Original *original = original_of(pool, number, is_state);
    HostEntry *entry = find_entry(pool, &block_of(pool, number, is_state)->key, is_state);
    unlist(pool, original, is_state);
    if (entry != NULL) {
        host_tier_hold(tier, entry);
        host_tier_release(tier, entry);
    } else if (!original->is_storing) {
        original->number = number;
        original->used_at = tier->clock;
        TAILQ_INSERT_TAIL(list_of(pool, is_state), original, in_unsaved);
    }
}

// One that was idle before brings the others no nearer to their eviction.
void offload_note_idle(Pool *pool, int32_t number) {
    Original *original = &pool->blocks[number].original;
    if (pool->offload.tier != NULL && !original->has_been_idle) {
        original->has_been_idle = true;
        pool->offload.tier->clock += pool->offload.block_bytes;
    }
    offload_note_use(pool, number, false);
}

void offload_forget(Pool *pool, Original *original, bool is_state) {
    unlist(pool, original, is_state);
    *original = (Original){0};
}

static void queue_restore(Pool *pool, const BlockKey *key, int32_t number, bool is_state) {
    HostEntry *entry = find_entry(pool, key, is_state);
    INVARIANT(entry != NULL);
    host_tier_hold(pool->offload.tier, entry);
    ARRAY_APPEND(&pool->offload.copies[OFFLOAD_RESTORE], (HostCopy){number, is_state, entry});
}

void offload_recall_block(Pool *pool, PoolAccount *account, BlockTable *table,
                          const BlockKey *key) {
    INVARIANT(pool_reserve(pool, account, table, table->count + 1));
    int32_t number = table->blocks[table->count - 1];
    queue_restore(pool, key, number, false);
    pool_publish(pool, number, key);
    pool->blocks[number].is_arriving = true;
}

void offload_recall_state(Pool *pool, const BlockKey *key, int32_t slot) {
    queue_restore(pool, key, slot, true);
}

uint64_t offload_restores_queued(const Pool *pool) {
    return pool->offload.restores_made + pool->offload.copies[OFFLOAD_RESTORE].count;
}

uint64_t offload_restores_made(const Pool *pool) {
    return pool->offload.restores_made;
}

static OffloadBatch begin_restores(Pool *pool) {
    PoolOffload *offload = &pool->offload;
    const HostCopyList *queue = &offload->copies[OFFLOAD_RESTORE];
    OffloadBatch batch = {.copies = queue->items};
    for (size_t bytes = 0; batch.count < queue->count && bytes < RESTORE_BATCH_BYTES;) {
        bytes += bytes_of(pool, queue->items[batch.count++].is_state);
    }
    batch.follows_steps = offload->restores_made + batch.count > offload->restores_followed;
    if (batch.follows_steps) {
        offload->restores_followed = offload_restores_queued(pool);
    }
    return batch;
}

// Queues those that were last used `age` ago or more, the oldest first.
static void queue_stores(Pool *pool, bool is_state, size_t age) {
    HostTier *tier = pool->offload.tier;
    size_t bytes = bytes_of(pool, is_state);
    size_t room = STORE_BATCH_BYTES;
    Original *original;
    while ((original = TAILQ_FIRST(list_of(pool, is_state))) != NULL && room > 0 &&
           tier->clock - original->used_at >= age) {
        const KvBlock *block = block_of(pool, original->number, is_state);
        BlockKey key = key_of(&block->key, is_state);
        if (bytes <= (size_t)tier->limit * HOST_UNIT_BYTES) {
            HostEntry *entry = host_tier_reserve(tier, block->account->tenant, &key, bytes);
            if (entry == NULL) {
                return;
            }
            ARRAY_APPEND(&pool->offload.copies[OFFLOAD_STORE],
                         (HostCopy){original->number, is_state, entry});
            original->is_storing = true;
            room -= MIN(bytes, room);
        }
        unlist(pool, original, is_state);
    }
}

// A block is evicted once the pool has gone through what is available. It is stored half a tier's
// worth before that, so even a tier that is smaller than the pool adds to it. Under pressure little
// is available, and running sequences' blocks are stored as they fill, ready for a preemption.
// Snapshots have few slots, and are stored at once.
static OffloadBatch begin_stores(Pool *pool) {
    size_t lead = (size_t)pool->offload.tier->limit * HOST_UNIT_BYTES / 2;
    size_t available = MAX(pool_available(pool), 0) * pool->offload.block_bytes;
    queue_stores(pool, true, 0);
    queue_stores(pool, false, available - MIN(lead, available));
    const HostCopyList *stores = &pool->offload.copies[OFFLOAD_STORE];
    return (OffloadBatch){stores->items, stores->count, .follows_steps = true};
}

OffloadBatch offload_begin(Pool *pool, OffloadDirection direction) {
    if (pool->offload.tier == NULL) {
        return (OffloadBatch){0};
    }
    OffloadBatch batch = direction == OFFLOAD_STORE ? begin_stores(pool) : begin_restores(pool);
    pool->offload.under_way[direction] = batch.count;
    return batch;
}

size_t offload_end(Pool *pool, OffloadDirection direction) {
    PoolOffload *offload = &pool->offload;
    HostCopyList *copies = &offload->copies[direction];
    size_t count = offload->under_way[direction];
    size_t bytes = 0;
    for (const HostCopy *copy = copies->items; copy < copies->items + count; copy++) {
        Original *original = original_of(pool, copy->number, copy->is_state);
        if (direction == OFFLOAD_STORE && original->is_storing) {
            original->is_storing = false;
            host_tier_publish(offload->tier, copy->entry);
        } else if (direction == OFFLOAD_RESTORE && !copy->is_state) {
            pool->blocks[copy->number].is_arriving = false;
        }
        host_tier_release(offload->tier, copy->entry);
        bytes += bytes_of(pool, copy->is_state);
    }
    copies->count -= count;
    memmove(copies->items, copies->items + count, copies->count * sizeof *copies->items);
    offload->restores_made += direction == OFFLOAD_RESTORE ? count : 0;
    return bytes;
}

bool offload_is_still(const Pool *pool) {
    const HostCopyList *copies = pool->offload.copies;
    return copies[OFFLOAD_RESTORE].count + copies[OFFLOAD_STORE].count == 0;
}
