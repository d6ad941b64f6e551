// Each tenant has a counter of the service that it has had, over its weight, and the lowest is
// served first. The counter is kept as a lead over the least-served tenant that is being kept
// waiting. A lead is never negative, so a tenant that asks for less than its share saves nothing.
#include <math.h>

#include "config/base/numbers.h"
#include "scheduler/state.h"

enum {
    PROMPT_TOKEN_COST = 1,
    OUTPUT_TOKEN_COST = 2,
    // A light tenant has sequences for no more than a quarter of the slots.
    LIGHT_SLOTS_DIVISOR = 4,
    // Steps stay short for this long after it leaves: its next request would wait behind two.
    LIGHT_MEMORY_SECONDS = 5,
};

static int32_t sequence_count(const SchedulerTenant *tenant) {
    return (int32_t)tenant->waiting.count + tenant->running + tenant->leaving.sequences;
}

bool fair_share_is_light(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    return sequence_count(tenant) <= DIVIDE_UP(scheduler->limits.slots, LIGHT_SLOTS_DIVISOR);
}

void fair_share_notice(Scheduler *scheduler, SchedulerTenant *tenant) {
    heap_update(&scheduler->idle, &tenant->in_idle, false);
    if (!tenant->is_present) {
        tenant->is_present = true;
        TAILQ_INSERT_TAIL(&scheduler->present, tenant, in_present);
    }
}

static int32_t most_slots(const SchedulerLimits *limits, const SchedulerPolicy *policy) {
    int32_t most = policy->max_running > 0 ? policy->max_running : INT32_MAX;
    if (!limits->has_state || policy->max_blocks == limits->block_count) {
        return most;
    }
    // A share of the pool is that share of the slots of state too.
    int64_t share = DIVIDE_UP((int64_t)limits->slots * policy->max_blocks, limits->block_count);
    return MIN(most, MAX((int32_t)share, 1));
}

// Whether the tenant's own limits let it start its first waiting sequence.
static bool is_within_limits(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    const SchedulerLimits *limits = &scheduler->limits;
    const SchedulerPolicy *policy = &tenant->policy;
    if (tenant->running + tenant->leaving.sequences >= most_slots(limits, policy)) {
        return false;
    }
    if (policy->max_blocks == limits->block_count) {
        return true;
    }
    // A limit that was lowered after a sequence was accepted must not strand it.
    int32_t held = pool_account_held(tenant->account);
    const Sequence *first = scheduler_first(&tenant->waiting);
    return held == 0 || held + scheduler_blocks_wanted(scheduler, first) <= policy->max_blocks;
}

// If smaller sequences could always pass one that found no room, it might never run. Nor should a
// light tenant wait while the pool drains for it. So light tenants pass, until they have had as
// much service as it is asking for.
static bool may_pass_refused(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    return scheduler->refused == NULL ||
           (tenant != scheduler->refused && tenant->lead < scheduler->passing_lead &&
            fair_share_is_light(scheduler, tenant));
}

Sequence *fair_share_next_prompt(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    Sequence *started = scheduler_first(&tenant->prefilling);
    Sequence *waiting =
        may_pass_refused(scheduler, tenant) ? scheduler_first(&tenant->waiting) : NULL;
    if (waiting == NULL || (started != NULL && started->rank.key <= waiting->rank.key)) {
        return started;
    }
    return is_within_limits(scheduler, tenant) ? waiting : started;
}

static void line_up(Scheduler *scheduler, SchedulerTenant *tenant) {
    if (fair_share_next_prompt(scheduler, tenant) != NULL) {
        tenant->in_line.key = tenant->lead;
        tenant->in_line.tie = sequence_count(tenant);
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
    scheduler->refused = NULL;
    scheduler->busy_weight = 0;
    int32_t busy_count = 0;
    bool any_light = false;
    SchedulerTenant *next;
    for (SchedulerTenant *tenant = TAILQ_FIRST(&scheduler->present); tenant; tenant = next) {
        next = TAILQ_NEXT(tenant, in_present);
        tenant->lead = MAX(tenant->lead - scheduler->baseline, 0);
        if (sequence_count(tenant) == 0) {
            set_aside(scheduler, tenant);
            continue;
        }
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

void fair_share_end_turn(Scheduler *scheduler, SchedulerTenant *tenant) {
    heap_remove(&scheduler->line, &tenant->in_line);
    line_up(scheduler, tenant);
}

void fair_share_keep_waiting(Scheduler *scheduler, const SchedulerTenant *tenant) {
    scheduler->baseline = MIN(scheduler->baseline, tenant->in_line.key);
}

void fair_share_refuse(Scheduler *scheduler, const Sequence *sequence) {
    SchedulerTenant *tenant = sequence->tenant;
    fair_share_keep_waiting(scheduler, tenant);
    if (scheduler->refused == NULL) {
        scheduler->refused = tenant;
        scheduler->passing_lead = tenant->in_line.key + sequence->length / tenant->policy.weight;
        fair_share_end_turn(scheduler, tenant);
        return;
    }
    // After a second refusal nobody passes, so only prompts that have started stay in line.
    scheduler->passing_lead = 0;
    heap_clear(&scheduler->line);
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        if (tenant->prefilling.count > 0) {
            line_up(scheduler, tenant);
        }
    }
}
