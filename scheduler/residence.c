// Whose weights are on the device. The KV pool has all that they leave of the budget.
//
// Memory is found for one at a time: a load, or the model that has waited longest for
// it. The pool shrinks first, down to a floor. Then idle models leave, the longest unused
// first, and then a busy one, once its *turn* is over. A turn is several times as long as the model
// took to come in and make up for what it had lost, which bounds the waste. So the rule neither
// thrashes nor starves.
#include <math.h>

#include "config/base/numbers.h"
#include "scheduler/queues.h"

// In its turn, a model with nothing to do stays this long, since a client that has just had a reply
// often sends its next request at once.
#define GRACE_SECONDS 0.1

enum {
    TURN_FACTOR = 4,
    MOST_TURN_SECONDS = 60,
    MOST_TURN_RATIO = 8,  // Of one model's turn to another's, whatever their weights.
    FLOOR_DIVISOR = 16,   // Of the budget.
    RETREAT_DIVISOR = 32, // Of the budget, when weights have found no room.
    RETREAT_SECONDS = 60,
};

// Those that memory is to be found for.
typedef struct {
    ModelQueue *queue; // NULL for the load.
    size_t bytes;      // For weights that are not on the device yet.
    size_t floor;      // Of the pool.
} Demand;

void residence_begin_turn(ModelQueue *queue, int32_t slabs, double now) {
    queue->turn_began = now;
    queue->caught_up_at = INFINITY;
    queue->turn_slabs = slabs;
}

void residence_note_step(ModelQueue *queue, double now) {
    queue->used_at = now;
    if (isinf(queue->caught_up_at) && !preemption_is_catching_up(queue->scheduler)) {
        queue->caught_up_at = now;
        queue->turn_seconds = MIN(TURN_FACTOR * (now - queue->turn_began), MOST_TURN_SECONDS);
    }
}

double residence_turn_ends(const ModelQueue *queue, const ModelQueue *taker) {
    double seconds = MAX(queue->turn_seconds, LEAST_TURN_SECONDS);
    if (taker != NULL) {
        double ratio = MIN(MAX(queue->weight / taker->weight, 1), MOST_TURN_RATIO);
        seconds = MAX(seconds, taker->turn_seconds) * ratio;
    }
    return queue->caught_up_at + seconds;
}

// For memory that the end of its own sequences would not give it.
static bool is_waiting(const ModelQueue *queue) {
    const Scheduler *scheduler = queue->scheduler;
    if (queue->residence != RESIDENCE_ON_DEVICE) {
        return fair_share_could_start(scheduler);
    }
    return scheduler->waiting > 0 && scheduler->blocks_wanted > 0 &&
           (scheduler_running(scheduler) == 0 ||
            (scheduler->blocks_wanted > scheduler_pool_size(scheduler) &&
             scheduler_pool_size(scheduler) < scheduler->limits.block_count));
}

ModelQueue *residence_longest_waiting(const Dispatcher *dispatcher) {
    ModelQueue *longest = NULL;
    double since = INFINITY;
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        ModelQueue *queue = dispatcher->queues.items[i];
        longest = queue->waiting_since < since ? queue : longest;
        since = MIN(since, queue->waiting_since);
    }
    return longest;
}

// With slab 0, which is not in the arena's size.
static size_t weight_bytes(const Dispatcher *dispatcher) {
    size_t bytes = dispatcher->load.granted + dispatcher->slab_bytes;
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        const ModelQueue *queue = dispatcher->queues.items[i];
        bytes += queue->residence != RESIDENCE_ON_HOST ? queue->memory.weight_bytes : 0;
    }
    return bytes;
}

static size_t slabs_bytes(const Dispatcher *dispatcher, int32_t slabs) {
    return slabs * dispatcher->slab_bytes;
}

// A model that would have little KV even alone does not make others leave for the sake of more. One
// whose turn is with much of the pool keeps that.
static size_t pool_floor(const Dispatcher *dispatcher, const ModelQueue *arriving, double now) {
    int32_t promised = 0;
    size_t floor =
        MIN(dispatcher->budget / FLOOR_DIVISOR, slabs_bytes(dispatcher, dispatcher->most_slabs));
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        const ModelQueue *queue = dispatcher->queues.items[i];
        if (queue->most_slabs > 0 &&
            (queue == arriving || queue->residence == RESIDENCE_ON_DEVICE)) {
            floor = MIN(floor, slabs_bytes(dispatcher, DIVIDE_UP(queue->most_slabs, 2)));
        }
        if (queue->residence == RESIDENCE_ON_DEVICE && queue->weight > 0 &&
            residence_turn_ends(queue, arriving) > now) {
            promised = MAX(promised, queue->turn_slabs);
        }
    }
    return floor > 0 ? MAX(floor, slabs_bytes(dispatcher, MAX(promised, 1))) : 0;
}

static bool find_demand(const Dispatcher *dispatcher, double now, Demand *demand) {
    ModelQueue *queue = residence_longest_waiting(dispatcher);
    const Load *load = &dispatcher->load;
    // Once a load has begun, others may be waiting for it to end.
    if (load->asked > load->granted &&
        (queue == NULL || load->granted > 0 || load->since <= queue->waiting_since)) {
        *demand = (Demand){NULL, load->asked - load->granted, pool_floor(dispatcher, NULL, now)};
    } else if (queue == NULL) {
        return false;
    } else if (queue->residence == RESIDENCE_ON_HOST) {
        *demand = (Demand){queue, queue->memory.weight_bytes, pool_floor(dispatcher, queue, now)};
    } else {
        *demand = (Demand){queue, 0, slabs_bytes(dispatcher, kv_claims_slabs_needed(queue))};
    }
    return true;
}

static bool has_work(const ModelQueue *queue) {
    const Scheduler *scheduler = queue->scheduler;
    return scheduler_running(scheduler) > 0 ||
           (isinf(queue->waiting_since) && fair_share_could_start(scheduler));
}

static double may_leave_at(const ModelQueue *queue, const ModelQueue *taker) {
    double turn_ends = residence_turn_ends(queue, taker);
    return has_work(queue) ? turn_ends : MIN(turn_ends, queue->used_at + GRACE_SECONDS);
}

static bool leaves_before(const ModelQueue *queue, const ModelQueue *other) {
    if (has_work(queue) != has_work(other)) {
        return !has_work(queue);
    }
    return has_work(queue) ? queue->turn_began < other->turn_began
                           : queue->used_at < other->used_at;
}

// Lists in order those that may leave now. Returns whether there are others, or a load, that may
// not yet.
static bool list_leavers(Dispatcher *dispatcher, const ModelQueue *taker, double now,
                         QueueList *leavers) {
    bool must_wait = taker != NULL && dispatcher->load.granted > 0;
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        ModelQueue *queue = dispatcher->queues.items[i];
        if (queue == taker || queue->residence != RESIDENCE_ON_DEVICE ||
            queue->memory.weight_bytes == 0) {
            continue;
        }
        if (may_leave_at(queue, taker) > now) {
            dispatcher->due_at = MIN(dispatcher->due_at, may_leave_at(queue, taker));
            must_wait = true;
            continue;
        }
        ARRAY_APPEND(leavers, queue);
        size_t place = leavers->count - 1;
        for (; place > 0 && leaves_before(queue, leavers->items[place - 1]); place--) {
            leavers->items[place] = leavers->items[place - 1];
        }
        leavers->items[place] = queue;
    }
    return must_wait;
}

// Of the first that would free `lacking` bytes, the last goes: the smaller ones before it may then
// be able to stay. Returns false if there is no other model to wait for.
static bool dismiss(Dispatcher *dispatcher, const ModelQueue *taker, size_t lacking, double now) {
    AUTO_FREE QueueList leavers = {0};
    bool must_wait = list_leavers(dispatcher, taker, now, &leavers);
    ModelQueue *leaver = NULL;
    size_t freed = 0;
    for (size_t i = 0; i < leavers.count && freed < lacking; i++) {
        leaver = leavers.items[i];
        freed += leaver->memory.weight_bytes;
    }
    if (leaver == NULL || (freed < lacking && must_wait)) {
        return must_wait;
    }
    while (scheduler_running(leaver->scheduler) > 0) {
        kv_claims_preempt(leaver);
    }
    adapters_recall_all(leaver->scheduler); // Only waiting sequences bring it back.
    leaver->residence = RESIDENCE_LEAVING;
    leaver->waiting_since = INFINITY;
    dispatcher->due_at = now;
    return true;
}

static void begin_transfer(Dispatcher *dispatcher, TransferKind kind, ModelQueue *queue,
                           const Demand *demand) {
    dispatcher->subject = queue;
    dispatcher->transfer = (MemoryTransfer){
        .kind = kind,
        .owner = queue != NULL ? queue->owner : NULL,
        .slabs = dispatcher->moving.items,
        .slab_count = (int32_t)dispatcher->moving.count,
        .waiter = demand->queue != NULL ? demand->queue->owner : NULL,
        .is_for_load = demand->queue == NULL && demand->bytes > 0,
    };
}

// Preempts until the pools keep no more than `slabs`, once those that are leaving have left.
static void squeeze(Dispatcher *dispatcher, int32_t slabs) {
    while (true) {
        int32_t kept = 0;
        ModelQueue *giver = NULL;
        for (size_t i = 0; i < dispatcher->queues.count; i++) {
            ModelQueue *queue = dispatcher->queues.items[i];
            bool can_give = queue->most_slabs > 0 && scheduler_running(queue->scheduler) > 0;
            kept += kv_claims_slabs_kept(queue);
            giver = can_give && kv_claims_gives_before(queue, giver) ? queue : giver;
        }
        if (kept <= slabs || giver == NULL) {
            return;
        }
        kv_claims_preempt(giver);
    }
}

static void shrink_pool(Dispatcher *dispatcher, int32_t slabs, const Demand *demand) {
    squeeze(dispatcher, slabs);
    int32_t slab;
    while (arena_size(dispatcher->arena) > slabs &&
           (slab = arena_withdraw(dispatcher->arena)) > 0) {
        ARRAY_APPEND(&dispatcher->moving, slab);
    }
    dispatcher->is_shrinking = arena_size(dispatcher->arena) > slabs;
    if (dispatcher->moving.count > 0) {
        begin_transfer(dispatcher, TRANSFER_SHRINK, NULL, demand);
    }
}

static void grow_pool(Dispatcher *dispatcher, int32_t slabs, const Demand *demand) {
    for (int32_t size = arena_size(dispatcher->arena); size < slabs; size++) {
        bool is_reused = dispatcher->unbacked.count > 0;
        int32_t slab = is_reused ? dispatcher->unbacked.items[--dispatcher->unbacked.count]
                                 : ++dispatcher->last_slab;
        ARRAY_APPEND(&dispatcher->moving, slab);
    }
    begin_transfer(dispatcher, TRANSFER_GROW, NULL, demand);
}

// Returns whether the pool has the size that suits the demand.
static bool fit_pool(Dispatcher *dispatcher, const Demand *demand) {
    size_t taken = weight_bytes(dispatcher) + demand->bytes;
    size_t room = dispatcher->budget - MIN(taken, dispatcher->budget);
    room = demand->bytes == 0 ? MAX(room, demand->floor) : room;
    size_t fitting = dispatcher->slab_bytes > 0 ? room / dispatcher->slab_bytes : 0;
    int32_t slabs = (int32_t)MIN(fitting, (size_t)dispatcher->most_slabs);
    if (arena_size(dispatcher->arena) > slabs && demand->bytes > 0) {
        shrink_pool(dispatcher, slabs, demand);
        return false;
    }
    if (arena_size(dispatcher->arena) < slabs && demand->bytes == 0 &&
        dispatcher->queues.count > 0) {
        grow_pool(dispatcher, slabs, demand);
        return false;
    }
    return true;
}

static bool are_swapping(const Dispatcher *dispatcher) {
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        if (dispatcher->queues.items[i]->residence == RESIDENCE_ON_HOST) {
            return true;
        }
    }
    return false;
}

// Returns whether it has found the demand its memory.
static bool meet(Dispatcher *dispatcher, const Demand *demand, double now) {
    // Or those that have left for its sake would return before it had begun.
    if (demand->bytes == 0 && demand->floor > pool_floor(dispatcher, NULL, now) &&
        are_swapping(dispatcher)) {
        residence_begin_turn(demand->queue, kv_claims_slabs_needed(demand->queue), now);
    }
    size_t needed = weight_bytes(dispatcher) + demand->bytes + demand->floor;
    if ((needed > dispatcher->budget &&
         dismiss(dispatcher, demand->queue, needed - dispatcher->budget, now)) ||
        !fit_pool(dispatcher, demand)) {
        return false;
    }
    if (demand->queue == NULL) {
        dispatcher->load.granted += demand->bytes;
        dispatcher->due_at = now;
    } else if (demand->bytes > 0) {
        residence_begin_turn(demand->queue, 0, now);
        begin_transfer(dispatcher, TRANSFER_FETCH, demand->queue, demand);
    }
    return demand->queue != NULL && demand->bytes == 0;
}

// Returns whether one is on its way out, for good or to the host.
static bool see_off(Dispatcher *dispatcher, const Demand *demand) {
    bool is_leaving = false;
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        ModelQueue *queue = dispatcher->queues.items[i];
        bool is_still = queue->scheduler->plans_committed == queue->scheduler->plans_made &&
                        offload_is_still(queue->scheduler->pool);
        if (queue->is_retired && is_still) {
            begin_transfer(dispatcher, TRANSFER_FREE, queue, demand);
            dispatcher_forget(dispatcher, queue);
            return true;
        }
        if (queue->residence == RESIDENCE_LEAVING && is_still) {
            begin_transfer(dispatcher, TRANSFER_EVICT, queue, demand);
            return true;
        }
        is_leaving |= queue->is_retired || queue->residence == RESIDENCE_LEAVING;
    }
    return is_leaving;
}

// Pinning host memory takes seconds. So once any model is there, the others prepare to follow.
static void save_ahead(Dispatcher *dispatcher) {
    ModelQueue *unsaved = NULL;
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        ModelQueue *queue = dispatcher->queues.items[i];
        unsaved = !queue->is_saved && queue->memory.weight_bytes > 0 ? queue : unsaved;
    }
    if (unsaved != NULL && are_swapping(dispatcher)) {
        begin_transfer(dispatcher, TRANSFER_SAVE, unsaved, &(Demand){0});
    }
}

void residence_plan(Dispatcher *dispatcher, double now) {
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        ModelQueue *queue = dispatcher->queues.items[i];
        queue->waiting_since = is_waiting(queue) ? MIN(queue->waiting_since, now) : INFINITY;
    }
    if (dispatcher->transfer.kind != TRANSFER_NONE) {
        return;
    }
    dispatcher->is_shrinking = false;
    dispatcher->budget =
        now < dispatcher->retreats_until ? dispatcher->budget : dispatcher->full_budget;
    Demand demand = {0};
    bool has_demand = find_demand(dispatcher, now, &demand);
    if (see_off(dispatcher, &demand)) {
        return;
    }
    if (has_demand ? meet(dispatcher, &demand, now) : fit_pool(dispatcher, &demand)) {
        save_ahead(dispatcher);
    }
}

static void return_slabs(Dispatcher *dispatcher, int32_t backed) {
    for (int32_t i = (int32_t)dispatcher->moving.count - 1; i >= 0; i--) {
        if (i < backed) {
            arena_add(dispatcher->arena, dispatcher->moving.items[i]);
        } else {
            ARRAY_APPEND(&dispatcher->unbacked, dispatcher->moving.items[i]);
        }
    }
    dispatcher->moving.count = 0;
}

// Where the device had less than the budget says, another process has taken some, perhaps not for
// long.
void dispatcher_end_transfer(Dispatcher *dispatcher, bool has_failed, int32_t grown, double now) {
    ModelQueue *queue = dispatcher->subject;
    TransferKind kind = dispatcher->transfer.kind;
    dispatcher->transfer.kind = TRANSFER_NONE;
    return_slabs(dispatcher, grown);
    dispatcher->retreats_until = has_failed ? now + RETREAT_SECONDS : dispatcher->retreats_until;
    if (kind == TRANSFER_GROW && has_failed) {
        dispatcher->budget =
            weight_bytes(dispatcher) + slabs_bytes(dispatcher, arena_size(dispatcher->arena));
    } else if (kind == TRANSFER_FETCH && has_failed) {
        dispatcher->budget -= dispatcher->budget / RETREAT_DIVISOR;
    } else if (kind == TRANSFER_FETCH) {
        queue->residence = RESIDENCE_ON_DEVICE;
        queue->fetches++;
        queue->scheduler->blocks_wanted = 1; // It stays first in line until it has planned.
    } else if (kind == TRANSFER_EVICT || kind == TRANSFER_SAVE) {
        queue->is_saved = true;
        queue->residence =
            kind == TRANSFER_EVICT && !has_failed ? RESIDENCE_ON_HOST : RESIDENCE_ON_DEVICE;
    }
}
