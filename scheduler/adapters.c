// A sequence runs only while its adapter is in one of the device's slots. An adapter stays there
// after its last sequence, until the slot is the one longest unused and another is wanted. A slot
// may change hands while a step in flight reads it, since the device takes its work in order.
//
// A sequence that finds no slot is *deferred*. Its tenant's other sequences pass it if they have no
// adapter, or have one in a slot and had arrived by then. So a backlog runs in large batches, and
// yet the slots drain. The tenant that has fewest slots for its weight gets the next that is free,
// and otherwise may take one, and have its sequences preempted:
//
//   by share  from tenants that would still have as many for their weights, so it is not reversed;
//   by turn   if it has none, once it has waited and the slot has been used for a turn.
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "scheduler/state.h"

enum {
    // A GPU computes about so many rows of a prompt in the time that an adapter takes to copy.
    LOAD_ROWS = 256,
    MOST_LOADS = 4, // For one step, which waits for them.
    SLOT_TURN_STEPS = 256,
    // A turn is longer by the steps that could hold so many times the rows that its end may waste.
    WASTE_FACTOR = 16,
    NO_SLOT = 0,
};

static int32_t find_slot(const Scheduler *scheduler, uint64_t adapter) {
    int32_t slot = scheduler->limits.adapters;
    while (slot > NO_SLOT && scheduler->adapters.slots[slot].adapter != adapter) {
        slot--;
    }
    return slot;
}

static int32_t find_free_slot(const Scheduler *scheduler) {
    const AdapterSlot *slots = scheduler->adapters.slots;
    int32_t oldest = 1;
    for (int32_t slot = 2; slot <= scheduler->limits.adapters; slot++) {
        oldest = slots[slot].kept_in < slots[oldest].kept_in ? slot : oldest;
    }
    return slots[oldest].kept_in < scheduler->adapters.round ? oldest : NO_SLOT;
}

static void keep(Scheduler *scheduler, Sequence *sequence, int32_t slot) {
    sequence->adapter_slot = slot;
    scheduler->adapters.slots[slot].kept_in = scheduler->adapters.round;
}

static void load(Scheduler *scheduler, Sequence *sequence, int32_t slot) {
    scheduler->adapters.slots[slot] =
        (AdapterSlot){sequence->adapter, .given_at = scheduler->plans_made};
    scheduler->adapters.loads_left--;
    keep(scheduler, sequence, slot);
    fair_share_charge(sequence, LOAD_ROWS, 0);
}

static bool may_pass(const Sequence *sequence) {
    const TenantAdapters *own = &sequence->tenant->adapters;
    const HeapNode *first = heap_first(&own->deferred);
    return first == NULL || sequence->rank.tie < (double)own->passing_ends ||
           heap_node_precedes(&sequence->rank, first);
}

bool adapters_is_ready(const Scheduler *scheduler, const Sequence *sequence) {
    return sequence->adapter == 0 ||
           (may_pass(sequence) && find_slot(scheduler, sequence->adapter) != NO_SLOT);
}

static void defer(Scheduler *scheduler, Sequence *sequence) {
    TenantAdapters *own = &sequence->tenant->adapters;
    if (own->deferred.count == 0) {
        own->passing_ends = scheduler->arrivals;
        own->deferred_at = scheduler->plans_made;
    }
    scheduler_park(scheduler, sequence);
    heap_insert(&own->deferred, &sequence->rank);
}

bool adapters_take_slot(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->adapter == 0) {
        return true;
    }
    if (adapters_is_ready(scheduler, sequence)) {
        keep(scheduler, sequence, find_slot(scheduler, sequence->adapter));
        return true;
    }
    int32_t slot = find_free_slot(scheduler);
    if (may_pass(sequence) && slot != NO_SLOT && scheduler->adapters.loads_left > 0) {
        load(scheduler, sequence, slot);
        return true;
    }
    defer(scheduler, sequence);
    return false;
}

static void hold(Scheduler *scheduler, Sequence *sequence, int32_t slot) {
    keep(scheduler, sequence, slot);
    ARRAY_APPEND(&scheduler->adapters.holders, sequence);
}

// Lets all the tenant's deferred sequences try again.
static void recall(Scheduler *scheduler, SchedulerTenant *tenant) {
    Sequence *sequence;
    while ((sequence = scheduler_first(&tenant->adapters.deferred)) != NULL) {
        heap_remove(&tenant->adapters.deferred, &sequence->rank);
        scheduler_release(scheduler, sequence);
    }
}

void adapters_recall_all(Scheduler *scheduler) {
    SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        recall(scheduler, tenant);
    }
}

// A slot is held by the sequences that run with it, and by any that its tenant may start next.
static void list_holders(Scheduler *scheduler) {
    scheduler->adapters.holders.count = 0;
    for (int32_t i = 0; i < scheduler->limits.slots; i++) {
        Sequence *sequence = scheduler->slots[i];
        if (sequence != NULL && sequence->state == SEQUENCE_RUNNING && sequence->adapter != 0) {
            hold(scheduler, sequence, sequence->adapter_slot);
        }
    }
    SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        const Sequence *deferred = scheduler_first(&tenant->adapters.deferred);
        if (deferred != NULL && find_slot(scheduler, deferred->adapter) != NO_SLOT) {
            recall(scheduler, tenant);
        }
        Sequence *next = scheduler_first(&tenant->waiting);
        if (next != NULL && next->adapter != 0 && adapters_is_ready(scheduler, next) &&
            fair_share_is_within_limits(scheduler, tenant)) {
            hold(scheduler, next, find_slot(scheduler, next->adapter));
        }
    }
}

static void count_held(Scheduler *scheduler) {
    const SequenceList *holders = &scheduler->adapters.holders;
    SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        tenant->adapters.held = tenant->adapters.last_counted = 0;
    }
    for (int32_t slot = 1; slot <= scheduler->limits.adapters; slot++) {
        for (size_t i = 0; i < holders->count; i++) {
            TenantAdapters *own = &holders->items[i]->tenant->adapters;
            if (holders->items[i]->adapter_slot == slot && own->last_counted != slot) {
                own->last_counted = slot;
                own->held++;
            }
        }
    }
}

static double share_with(const SchedulerTenant *tenant, int32_t more) {
    return (tenant->adapters.held + more) / tenant->policy.weight;
}

static bool is_needier(const SchedulerTenant *one, const SchedulerTenant *other) {
    return share_with(one, 0) != share_with(other, 0)
               ? share_with(one, 0) < share_with(other, 0)
               : one->adapters.deferred_at < other->adapters.deferred_at;
}

// Of those that have a deferred sequence, or NULL.
static SchedulerTenant *find_neediest(Scheduler *scheduler) {
    SchedulerTenant *neediest = NULL;
    SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        if (tenant->adapters.deferred.count == 0) {
            continue;
        }
        if (neediest == NULL) {
            count_held(scheduler);
        }
        neediest = neediest == NULL || is_needier(tenant, neediest) ? tenant : neediest;
    }
    return neediest;
}

// The rows that might be computed again if the tenant took the slot, or -1 if it may not.
static int64_t cost_of_taking(const Scheduler *scheduler, const SchedulerTenant *taker,
                              int32_t slot) {
    const SequenceList *holders = &scheduler->adapters.holders;
    bool by_share = true;
    double turns = 1;
    int64_t waste = 0;
    for (size_t i = 0; i < holders->count; i++) {
        const Sequence *holder = holders->items[i];
        if (holder->adapter_slot == slot) {
            bool is_running = holder->state == SEQUENCE_RUNNING;
            by_share &= share_with(taker, 1) <= share_with(holder->tenant, -1) &&
                        !(is_running && preemption_is_in_turn(scheduler, holder));
            turns = MAX(turns, 1 / (share_with(holder->tenant, 0) * taker->policy.weight));
            waste += is_running ? sequence_extent(holder) : 0;
        }
    }
    uint64_t since = MAX(scheduler->adapters.slots[slot].given_at, taker->adapters.deferred_at);
    double turn = turns * SLOT_TURN_STEPS + (double)waste * WASTE_FACTOR / scheduler->limits.rows;
    bool by_turn = taker->adapters.held == 0 && (double)(scheduler->plans_made - since) >= turn;
    return by_share || by_turn ? waste : -1;
}

// Empties the cheapest slot that the tenant may take, if there is one.
static int32_t claim_slot(Scheduler *scheduler, const SchedulerTenant *taker) {
    int32_t cheapest = NO_SLOT;
    int64_t least = INT64_MAX;
    for (int32_t slot = 1; slot <= scheduler->limits.adapters; slot++) {
        int64_t cost = cost_of_taking(scheduler, taker, slot);
        if (cost >= 0 && cost < least) {
            cheapest = slot;
            least = cost;
        }
    }
    SequenceList *holders = &scheduler->adapters.holders;
    for (size_t i = holders->count; i-- > 0;) {
        Sequence *holder = holders->items[i];
        if (holder->adapter_slot != cheapest) {
            continue;
        }
        holders->items[i] = holders->items[--holders->count];
        if (holder->state == SEQUENCE_RUNNING) {
            scheduler->victims[0] = holder;
            preemption_take_one(scheduler, 1, taker);
        }
    }
    return cheapest;
}

// Whether a copy might hold up a light tenant for the sake of another.
static bool would_delay_streams(const Scheduler *scheduler) {
    int32_t busy_count = 0;
    bool any_light = false;
    const SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        busy_count += fair_share_sequence_count(tenant) > 0;
        any_light |= tenant->running > 0 && fair_share_is_light(scheduler, tenant);
    }
    return (any_light && busy_count > 1) || scheduler->company == COMPANY_LIGHT;
}

void adapters_begin_step(Scheduler *scheduler) {
    if (scheduler->limits.adapters == 0) {
        return;
    }
    scheduler->adapters.round++;
    scheduler->adapters.loads_left = would_delay_streams(scheduler) ? 1 : MOST_LOADS;
    list_holders(scheduler);
    SchedulerTenant *tenant;
    while (scheduler->adapters.loads_left > 0 && (tenant = find_neediest(scheduler)) != NULL) {
        Sequence *first = scheduler_first(&tenant->adapters.deferred);
        int32_t slot = find_slot(scheduler, first->adapter);
        if (slot == NO_SLOT) {
            slot = find_free_slot(scheduler);
            slot = slot != NO_SLOT ? slot : claim_slot(scheduler, tenant);
            if (slot == NO_SLOT) {
                return;
            }
            load(scheduler, first, slot);
        }
        recall(scheduler, tenant);
        hold(scheduler, first, slot);
    }
}
