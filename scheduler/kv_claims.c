// A model that finds no room in the KV pool may have other models' sequences preempted, on two
// grounds:
//
//   share    It would still be within the share that its weight gives it. It takes from models that
//            are over theirs, so the claim is never reversed. It spares sequences in their turns.
//   overdue  It has waited longest for what other models hold, and for a turn's time. It takes any
//            amount, from models whose turns are over, and keeps that for a turn. So nothing
//            starves.
//
// A claim that cannot be met in full preempts nobody. While one is being met, no other model
// admits.
#include "config/base/numbers.h"
#include "scheduler/queues.h"

typedef struct {
    const ModelQueue *taker;
    bool is_overdue;
    double weight; // Of all that are using the pool.
    double now;
} KvClaim;

static bool uses_pool(const ModelQueue *queue) {
    return queue->memory.slab_blocks > 0 && queue->residence == RESIDENCE_ON_DEVICE;
}

int32_t kv_claims_slabs_kept(const ModelQueue *queue) {
    const Scheduler *scheduler = queue->scheduler;
    return queue->memory.slab_blocks > 0
               ? arena_slabs_kept(scheduler->pool, -scheduler->leaving.blocks)
               : 0;
}

static int32_t headroom(const Scheduler *scheduler) {
    return scheduler_running(scheduler) * scheduler->groups.count;
}

void kv_claims_preempt(ModelQueue *queue) {
    preemption_yield(queue->scheduler);
    arena_set_headroom(queue->scheduler->pool, headroom(queue->scheduler));
}

int32_t kv_claims_slabs_needed(const ModelQueue *queue) {
    const Scheduler *scheduler = queue->scheduler;
    int32_t wanted = scheduler->waiting > 0 ? scheduler->blocks_wanted : 0;
    if (!uses_pool(queue) ||
        (wanted == 0 && headroom(scheduler) <= pool_available(scheduler->pool))) {
        return 0;
    }
    int32_t blocks = pool_held(scheduler->pool) + MAX(wanted, headroom(scheduler));
    int32_t most = scheduler->limits.block_count;
    if (blocks > most && scheduler_pool_size(scheduler) == most) {
        return 0; // Only its own sequences are in the way.
    }
    return DIVIDE_UP(MIN(blocks, most), queue->memory.slab_blocks);
}

static int32_t share_of(const Dispatcher *dispatcher, const KvClaim *claim,
                        const ModelQueue *queue) {
    return MAX((int32_t)(arena_size(dispatcher->arena) * queue->weight / claim->weight), 1);
}

// The slabs that the claim may take from another model.
static int32_t slabs_exposed(const Dispatcher *dispatcher, const KvClaim *claim,
                             const ModelQueue *queue) {
    bool is_in_turn = residence_turn_ends(queue, claim->taker) > claim->now;
    if (scheduler_running(queue->scheduler) == 0 || (is_in_turn && claim->is_overdue)) {
        return 0;
    }
    int32_t safe = claim->is_overdue ? 0 : share_of(dispatcher, claim, queue);
    safe = is_in_turn ? MAX(safe, queue->turn_slabs) : safe;
    if (!claim->is_overdue) {
        int32_t blocks = preemption_blocks_in_turn(queue->scheduler);
        blocks += blocks > 0 ? headroom(queue->scheduler) : 0;
        safe = MAX(safe, DIVIDE_UP(blocks, MAX(queue->memory.slab_blocks, 1)));
    }
    return MAX(kv_claims_slabs_kept(queue) - safe, 0);
}

// Returns whether the room is there, or on its way.
static bool press(Dispatcher *dispatcher, const KvClaim *claim, int32_t slabs) {
    while (true) {
        int32_t room = arena_size(dispatcher->arena);
        int32_t exposed = 0;
        ModelQueue *giver = NULL;
        for (size_t i = 0; i < dispatcher->queues.count; i++) {
            ModelQueue *queue = dispatcher->queues.items[i];
            if (queue != claim->taker) {
                int32_t own = slabs_exposed(dispatcher, claim, queue);
                room -= kv_claims_slabs_kept(queue);
                exposed += own;
                giver = own > 0 && kv_claims_gives_before(queue, giver) ? queue : giver;
            }
        }
        if (room >= slabs || room + exposed < slabs) {
            return room >= slabs;
        }
        kv_claims_preempt(giver);
    }
}

bool kv_claims_gives_before(const ModelQueue *queue, const ModelQueue *other) {
    return other == NULL || kv_claims_slabs_kept(queue) * other->weight >
                                kv_claims_slabs_kept(other) * queue->weight;
}

static bool try_claim(Dispatcher *dispatcher, KvClaim claim, ModelQueue *queue, bool is_first) {
    int32_t slabs = kv_claims_slabs_needed(queue);
    if (slabs == 0) {
        return false;
    }
    claim.taker = queue;
    if (slabs <= share_of(dispatcher, &claim, queue) && press(dispatcher, &claim, slabs)) {
        return true;
    }
    claim.is_overdue = true;
    if (!is_first || claim.now < queue->waiting_since + LEAST_TURN_SECONDS ||
        !press(dispatcher, &claim, slabs)) {
        return false;
    }
    residence_begin_turn(queue, slabs, claim.now);
    return true;
}

void kv_claims_set_headrooms(Dispatcher *dispatcher) {
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        Scheduler *scheduler = dispatcher->queues.items[i]->scheduler;
        arena_set_headroom(scheduler->pool, headroom(scheduler));
    }
}

void kv_claims_press(Dispatcher *dispatcher, double now) {
    ModelQueue **queues = dispatcher->queues.items;
    KvClaim claim = {.now = now};
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        claim.weight += uses_pool(queues[i]) ? queues[i]->weight : 0;
    }
    ModelQueue *first = residence_longest_waiting(dispatcher);
    const ModelQueue *taker =
        first != NULL && try_claim(dispatcher, claim, first, true) ? first : NULL;
    for (size_t i = 0; i < dispatcher->queues.count && taker == NULL; i++) {
        taker = try_claim(dispatcher, claim, queues[i], false) ? queues[i] : NULL;
    }
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        queues[i]->scheduler->is_held_back =
            uses_pool(queues[i]) &&
            (dispatcher->is_shrinking || (taker != NULL && taker != queues[i]));
    }
}
