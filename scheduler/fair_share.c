// Each tenant has a counter of the service that it has had, over its weight, and the lowest is
// served first. The counter is kept as a lead over the least-served tenant that is being kept
// waiting. A lead is never negative, so a tenant that asks for less than its share saves nothing.
//
// With a small weight, one short request is a long lead. So a tenant that asks for little has a
// head start: a step's rows of service, which is too little to change anyone's share over time.
#include <math.h>

#include "config/base/numbers.h"
#include "scheduler/state.h"

enum {
    PROMPT_TOKEN_COST = 1,
    OUTPUT_TOKEN_COST = 2,
    // A light tenant has sequences for no more than a quarter of the slots.
    LIGHT_SLOTS_DIVISOR = 4,
};

int32_t fair_share_sequence_count(const SchedulerTenant *tenant) {
    return (int32_t)tenant->waiting.count + tenant->parked + tenant->running +
           tenant->leaving.sequences;
}

bool fair_share_is_light(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    return fair_share_sequence_count(tenant) <=
           DIVIDE_UP(scheduler->limits.slots, LIGHT_SLOTS_DIVISOR);
}

bool fair_share_is_modest(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    const Sequence *first = scheduler_first(&tenant->waiting);
    bool is_new = first != NULL && first->rank.tie >= (double)tenant->backlog_ends;
    return (tenant->running == 0 && is_new) || fair_share_is_light(scheduler, tenant);
}

static double head_start(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    return scheduler->limits.rows / tenant->policy.weight;
}

bool fair_share_is_ahead(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    return tenant->lead > head_start(scheduler, tenant);
}

double fair_share_standing(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    return fair_share_is_modest(scheduler, tenant)
               ? MAX(tenant->lead - head_start(scheduler, tenant), 0)
               : tenant->lead;
}

void fair_share_notice(Scheduler *scheduler, SchedulerTenant *tenant) {
    heap_update(&scheduler->idle, &tenant->in_idle, false);
    if (!tenant->is_present) {
        tenant->is_present = true;
        TAILQ_INSERT_TAIL(&scheduler->present, tenant, in_present);
    }
}

static int32_t most_slots(const SchedulerLimits *limits, const SchedulerPolicy *policy) {
    if (!limits->has_state || policy->max_blocks == limits->block_count) {
        return INT32_MAX;
    }
    // A share of the pool is that share of the slots of state too.
    int64_t share = DIVIDE_UP((int64_t)limits->slots * policy->max_blocks, limits->block_count);
    return MAX((int32_t)share, 1);
}

bool fair_share_has_kv_left(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    if (tenant->policy.max_blocks == scheduler->limits.block_count) {
        return true;
    }
    // A limit that was lowered after a sequence was accepted must not strand it.
    int32_t held = pool_account_held(tenant->account);
    const Sequence *first = scheduler_first(&tenant->waiting);
    return (held == 0 && !tenant->holds_elsewhere) ||
           held + scheduler_blocks_wanted(scheduler, first) <= tenant->max_held;
}

bool fair_share_is_within_limits(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    const SchedulerLimits *limits = &scheduler->limits;
    const SchedulerPolicy *policy = &tenant->policy;
    int32_t running = tenant->running + tenant->leaving.sequences;
    if (running >= most_slots(limits, policy) ||
        (policy->max_running > 0 && running + tenant->running_elsewhere >= policy->max_running)) {
        return false;
    }
    return policy->max_blocks == limits->block_count ||
           (!tenant->gives_way && fair_share_has_kv_left(scheduler, tenant));
}

bool fair_share_could_start(const Scheduler *scheduler) {
    const SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        if (tenant->waiting.count > 0 && fair_share_is_within_limits(scheduler, tenant)) {
            return true;
        }
    }
    return false;
}

// What fits passes what does not. Only a tenant that has much running and is ahead holds back, so
// that the pool drains for a large sequence, which then has less to preempt.
static bool may_start(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    if (scheduler->is_held_back) {
        return false;
    }
    return !scheduler->has_refused ||
           (!tenant->is_refused &&
            (fair_share_is_modest(scheduler, tenant) || !fair_share_is_ahead(scheduler, tenant)));
}

Sequence *fair_share_next_prompt(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    Sequence *started = scheduler_first(&tenant->prefilling);
    Sequence *waiting = may_start(scheduler, tenant) ? scheduler_first(&tenant->waiting) : NULL;
    if (waiting == NULL || (started != NULL && started->rank.key <= waiting->rank.key)) {
        return started;
    }
    return fair_share_is_within_limits(scheduler, tenant) ? waiting : started;
}

// Sequences that room has been made for go first. Among equals, modest tenants come before the
// others, in the order that their sequences arrived.
static void line_up(Scheduler *scheduler, SchedulerTenant *tenant) {
    const Sequence *next = fair_share_next_prompt(scheduler, tenant);
    if (next != NULL) {
        tenant->in_line.key =
            next->claim > 0 ? -1 / (double)next->claim : fair_share_standing(scheduler, tenant);
        tenant->in_line.tie = fair_share_is_modest(scheduler, tenant)
                                  ? next->rank.tie - (double)scheduler->arrivals
                                  : fair_share_sequence_count(tenant);
        heap_insert(&scheduler->line, &tenant->in_line);
    }
}

static void set_aside(Scheduler *scheduler, SchedulerTenant *tenant) {
    tenant->in_idle.key = -tenant->light_until;
    heap_update(&scheduler->idle, &tenant->in_idle, true);
    if (tenant->lead == 0) {
        tenant->is_present = false;
        TAILQ_REMOVE(&scheduler->present, tenant, in_present);
    }
}

static bool has_light_tenant_just_left(const Scheduler *scheduler, double now) {
    const HeapNode *latest = heap_first(&scheduler->idle);
    return latest != NULL && -latest->key > now;
}

bool fair_share_begin_step(Scheduler *scheduler, double now) {
    heap_clear(&scheduler->line);
    scheduler->has_refused = false;
    scheduler->busy_weight = 0;
    int32_t busy_count = 0;
    bool any_light = false;
    SchedulerTenant *next;
    for (SchedulerTenant *tenant = TAILQ_FIRST(&scheduler->present); tenant; tenant = next) {
        next = TAILQ_NEXT(tenant, in_present);
        tenant->lead = MAX(tenant->lead - scheduler->baseline, 0);
        if (fair_share_sequence_count(tenant) == 0) {
            set_aside(scheduler, tenant);
            continue;
        }
        tenant->is_refused = false;
        bool is_light = fair_share_is_light(scheduler, tenant);
        tenant->light_until = is_light ? now + LIGHT_MEMORY_SECONDS : now;
        any_light |= is_light;
        busy_count++;
        scheduler->busy_weight += tenant->policy.weight;
        line_up(scheduler, tenant);
    }
    scheduler->baseline = INFINITY; // Unless someone is kept waiting, nobody owes anything.
    return (any_light && busy_count > 1) || has_light_tenant_just_left(scheduler, now);
}

SchedulerTenant *fair_share_first(const Scheduler *scheduler) {
    HeapNode *first = heap_first(&scheduler->line);
    return first != NULL ? HEAP_OWNER(first, SchedulerTenant, in_line) : NULL;
}

void fair_share_charge(const Sequence *sequence, int32_t prompt_tokens, int32_t output_tokens) {
    int32_t cost = prompt_tokens * PROMPT_TOKEN_COST + output_tokens * OUTPUT_TOKEN_COST;
    sequence->tenant->lead += cost / sequence->tenant->policy.weight;
}

void scheduler_charge(const Sequence *sequence, int32_t rows) {
    fair_share_charge(sequence, rows, 0);
}

void fair_share_end_turn(Scheduler *scheduler, SchedulerTenant *tenant) {
    heap_remove(&scheduler->line, &tenant->in_line);
    line_up(scheduler, tenant);
}

void fair_share_keep_waiting(Scheduler *scheduler, const SchedulerTenant *tenant) {
    scheduler->baseline = MIN(scheduler->baseline, MAX(tenant->in_line.key, 0));
}

void fair_share_refuse(Scheduler *scheduler, SchedulerTenant *tenant) {
    fair_share_keep_waiting(scheduler, tenant);
    scheduler->has_refused = tenant->is_refused = true;
    fair_share_end_turn(scheduler, tenant);
}
