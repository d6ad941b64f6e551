// A tenant's weight is divided equally among the models in which it has sequences, and a model's
// weight is the sum of what its tenants bring. Device time is shared by the models' weights, and a
// model's steps by those parts, so a tenant gains nothing by spreading its requests.
//
// Its limits are on the sum over all models. So that its requests in one cannot keep those in
// another from ever starting, room within them is kept for the model where it has stalled longest.
#include "config/base/numbers.h"
#include "scheduler/queues.h"

// Of the device's time, for a model that has a light tenant. Its streams go on whatever the
// weights, as they do within a model.
#define LEAST_LIGHT_SHARE 0.125

static TenantTally *find_tally(Dispatcher *dispatcher, int32_t id) {
    while (dispatcher->tenants.count <= (size_t)id) {
        ARRAY_APPEND(&dispatcher->tenants,
                     (TenantTally){.share = {.weight = 1, .max_kv_share = 1}});
    }
    TenantTally *tally = &dispatcher->tenants.items[id];
    if (tally->round != dispatcher->round) {
        *tally = (TenantTally){tally->share, .round = dispatcher->round};
    }
    return tally;
}

static SchedulerPolicy policy_in(const Scheduler *scheduler, const TenantTally *tally) {
    double share = scheduler->limits.is_encoder ? 1 : MIN(tally->share.max_kv_share, 1);
    return (SchedulerPolicy){
        .weight = tally->share.weight / MAX(tally->models, 1),
        .max_running = tally->share.max_running,
        .max_blocks = (int32_t)(share * scheduler->limits.block_count),
    };
}

void dispatcher_set_share(Dispatcher *dispatcher, TenantShare share) {
    TenantTally *tally = find_tally(dispatcher, share.id);
    tally->share = share;
    if (dispatcher->host_tier != NULL) {
        host_tier_set_weight(dispatcher->host_tier, share.id, share.weight);
    }
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        Scheduler *scheduler = dispatcher->queues.items[i]->scheduler;
        SchedulerPolicy policy = policy_in(scheduler, tally);
        scheduler_set_policy(scheduler, share.id, &policy);
    }
}

static double kv_share(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    return scheduler_tenant_load(scheduler, tenant->id).kv_usage;
}

static void count_tenants(Dispatcher *dispatcher, const Scheduler *scheduler) {
    const SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        TenantTally *tally = find_tally(dispatcher, tenant->id);
        tally->models += fair_share_sequence_count(tenant) > 0;
        tally->running += tenant->running + tenant->leaving.sequences;
        tally->kv_share += kv_share(scheduler, tenant);
    }
}

static void watch_stall(const Scheduler *scheduler, SchedulerTenant *tenant, TenantTally *tally,
                        double now) {
    Stall *stall = &tenant->stall;
    if (tenant->running + tenant->leaving.sequences > 0 || tenant->waiting.count == 0) {
        *stall = (Stall){0};
        return;
    }
    *stall = stall->has_begun ? *stall : (Stall){true, .since = now};
    stall->has_lacked_share |= !fair_share_has_kv_left(scheduler, tenant);
    if ((stall->has_lacked_share || now >= stall->since + LEAST_TURN_SECONDS) &&
        (tally->stalled == NULL || stall->since < tally->stalled->stall.since)) {
        tally->stalled = tenant;
    }
}

static void set_policy(Scheduler *scheduler, SchedulerTenant *tenant, const TenantTally *tally) {
    SchedulerPolicy policy = policy_in(scheduler, tally);
    if (policy.weight != tenant->policy.weight || policy.max_blocks != tenant->policy.max_blocks ||
        policy.max_running != tenant->policy.max_running) {
        scheduler_set_policy(scheduler, tenant->id, &policy);
    }
    tenant->running_elsewhere = tally->running - tenant->running - tenant->leaving.sequences;
    if (policy.max_blocks < scheduler->limits.block_count) {
        double elsewhere = tally->kv_share - kv_share(scheduler, tenant);
        double blocks = (tally->share.max_kv_share - elsewhere) / pool_fraction(scheduler->pool, 1);
        tenant->max_held = (int32_t)MIN(MAX(blocks * (1 + 1e-9), 0), policy.max_blocks);
        tenant->holds_elsewhere = elsewhere > 0;
    }
}

static void give_way(Dispatcher *dispatcher, const Scheduler *scheduler) {
    SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        const SchedulerTenant *stalled = find_tally(dispatcher, tenant->id)->stalled;
        bool is_other = stalled != NULL && stalled != tenant;
        tenant->running_elsewhere += is_other;
        tenant->gives_way = is_other && stalled->stall.has_lacked_share;
    }
}

static void weigh(Dispatcher *dispatcher, ModelQueue *queue, double now) {
    Scheduler *scheduler = queue->scheduler;
    queue->weight = 0;
    SchedulerTenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->present, in_present) {
        TenantTally *tally = find_tally(dispatcher, tenant->id);
        set_policy(scheduler, tenant, tally);
        watch_stall(scheduler, tenant, tally, now);
        if (fair_share_sequence_count(tenant) > 0) {
            queue->weight += tenant->policy.weight;
            if (fair_share_is_light(scheduler, tenant)) {
                queue->light_until = now + LIGHT_MEMORY_SECONDS;
            }
        }
    }
}

void shares_spread(Dispatcher *dispatcher, double now) {
    ModelQueue **queues = dispatcher->queues.items;
    size_t count = dispatcher->queues.count;
    dispatcher->round++;
    for (size_t i = 0; i < count; i++) {
        count_tenants(dispatcher, queues[i]->scheduler);
    }
    int32_t light_count = 0;
    double weight = 0;
    for (size_t i = 0; i < count; i++) {
        weigh(dispatcher, queues[i], now);
        light_count += queues[i]->light_until > now;
        weight += queues[i]->residence == RESIDENCE_ON_DEVICE ? queues[i]->weight : 0;
    }
    for (size_t i = 0; i < count; i++) {
        ModelQueue *queue = queues[i];
        bool is_light = queue->light_until > now;
        double share = queue->weight > 0 && weight > 0 ? queue->weight / weight : 1;
        queue->time_share = MAX(share, is_light ? LEAST_LIGHT_SHARE : 0);
        queue->scheduler->company = light_count > is_light ? COMPANY_LIGHT
                                    : count > 1            ? COMPANY_OTHER_MODELS
                                                           : COMPANY_NONE;
        give_way(dispatcher, queue->scheduler);
    }
}
