// Several models on one device: its time, its KV pool, and the room for their weights.
#include <criterion/criterion.h>
#include <math.h>

#include "config/base/numbers.h"
#include "scheduler/queues.h"
#include "tests/unit/scheduler/fleet.h"

// Times are those of 8 billion parameters, and of a tenth of that, on an H100.
static const ModelKind LARGE = {16, 12, 6e-3, .row_seconds = 24e-6};
static const ModelKind SMALL = {2, 24, 0.6e-3, .row_seconds = 2.4e-6};
static const ModelKind WINDOWED = {8, 8, 3e-3, 12e-6, .window = 24};
static const ModelKind EMBEDDER = {1, 0, 1e-3, 24e-6, .slots = 64, .rows = 8192};
static const ModelKind HUGE = {36, 12, 6e-3, .row_seconds = 24e-6}; // Two do not fit together.

static Fleet *fleet;

static void set_up(void) {
    fleet = fleet_create();
}

static void clean_up(void) {
    fleet_free(fleet);
}

TestSuite(models, .timeout = 240, .init = set_up, .fini = clean_up);

static void share(int32_t tenant, double weight, int32_t max_running, double max_kv_share) {
    dispatcher_set_share(fleet->dispatcher,
                         (TenantShare){tenant, weight, max_running, max_kv_share});
}

static void flood(FleetModel *model, int32_t tenant, int32_t count, int32_t prompt_count,
                  int32_t max_tokens) {
    while (count-- > 0) {
        fleet_submit(fleet, (CallOrder){model, tenant, prompt_count, max_tokens, .repeats = true});
    }
}

static ModelStats stats_of(const FleetModel *model) {
    return dispatcher_model_stats(model->queue);
}

static void expect_near(double found, double wanted, const char *what) {
    cr_expect(fabs(found / wanted - 1) < 0.05, "%s is %g, and should be %g", what, found, wanted);
}

static void expect_time_by_weights(const double *weights, int32_t count) {
    double seconds = 0;
    double weight = 0;
    for (int32_t i = 0; i < count; i++) {
        seconds += fleet->tenant_seconds[i];
        weight += weights[i];
    }
    for (int32_t i = 0; i < count; i++) {
        expect_near(fleet->tenant_seconds[i] / seconds, weights[i] / weight, "a tenant's time");
    }
}

Test(models, device_time_follows_the_weights_whatever_the_models_cost) {
    FleetModel *models[] = {fleet_load(fleet, LARGE), fleet_load(fleet, SMALL),
                            fleet_load(fleet, EMBEDDER)};
    const double weights[] = {1, 3, 2};
    fleet->audits = false;
    for (int32_t i = 0; i < 3; i++) {
        share(i, weights[i], 0, 1);
        flood(models[i], i, 32, 20, i < 2 ? 20 : 0);
    }
    fleet_run(fleet, 10);
    expect_time_by_weights(weights, 3);
    cr_expect_gt(models[1]->finished, 20 * models[0]->finished, "a small model's token is cheap");
    expect_near(stats_of(models[0]).device_seconds, models[0]->device_seconds, "the time counted");
}

Test(models, a_tenant_gains_no_time_by_using_more_models) {
    FleetModel *models[] = {fleet_load(fleet, LARGE), fleet_load(fleet, WINDOWED),
                            fleet_load(fleet, SMALL)};
    const double weights[] = {1, 1, 2};
    fleet->audits = false;
    share(2, weights[2], 0, 1);
    for (int32_t i = 0; i < 3; i++) {
        flood(models[i], 0, 24, 10, 10);
    }
    flood(models[0], 1, 24, 10, 10);
    flood(models[1], 2, 24, 10, 10);
    fleet_run(fleet, 20);
    expect_time_by_weights(weights, 3);
}

Test(models, time_spent_idle_earns_nothing) {
    FleetModel *early = fleet_load(fleet, LARGE);
    FleetModel *late = fleet_load(fleet, LARGE);
    flood(early, 0, 4, 20, 20);
    fleet_run(fleet, 10);
    double before = early->device_seconds;
    flood(late, 1, 4, 20, 20);
    fleet_run(fleet, 1);
    expect_near(early->device_seconds - before, 0.5, "the first one's time");
}

Test(models, a_new_model_starts_level_with_those_that_have_worked) {
    FleetModel *early = fleet_load(fleet, LARGE);
    fleet_finish(fleet, fleet_submit(fleet, (CallOrder){early, 0, 20, .max_tokens = 1000}));
    flood(fleet_load(fleet, LARGE), 1, 4, 20, 20);
    FleetCall *call = fleet_submit(fleet, (CallOrder){early, 0, 20, .max_tokens = 1});
    cr_expect_lt(fleet_finish(fleet, call), 0.03);
}

Test(models, a_stream_goes_on_however_small_its_weight) {
    FleetModel *chat = fleet_load(fleet, LARGE);
    FleetModel *other = fleet_load(fleet, SMALL);
    share(0, 0.001, 0, 1);
    fleet_finish(fleet, fleet_submit(fleet, (CallOrder){chat, 0, 20, .max_tokens = 1}));
    flood(other, 1, 32, 20, 20);
    FleetCall *call = fleet_submit(fleet, (CallOrder){chat, 0, 20, .max_tokens = 100});
    fleet_finish(fleet, call);
    cr_expect(call->first_token_at - call->arrived_at < 0.08 && call->longest_gap < 0.08);
    cr_expect_gt(other->device_seconds, 6 * chat->device_seconds);
}

// The embedder is as costly as the chat model, and a whole step of it would take 200 ms.
Test(models, a_flood_of_embeddings_does_not_stall_a_chat) {
    FleetModel *chat = fleet_load(fleet, LARGE);
    FleetModel *embedder = fleet_load(fleet, EMBEDDER);
    fleet->audits = false;
    flood(embedder, 0, 128, 512, 0);
    fleet_run(fleet, 1);
    for (int32_t i = 0; i < 10; i++) {
        FleetCall *call = fleet_submit(fleet, (CallOrder){chat, i % 2, 128, .max_tokens = 32});
        fleet_finish(fleet, call);
        cr_expect_lt(call->first_token_at - call->arrived_at, 0.25);
        cr_expect_lt(call->longest_gap, 0.08);
        fleet_run(fleet, 0.25);
    }
}

Test(models, a_quick_model_keeps_its_long_steps) {
    FleetModel *chat = fleet_load(fleet, LARGE);
    ModelKind quick = EMBEDDER;
    quick.row_seconds = 0.5e-6;
    FleetModel *embedder = fleet_load(fleet, quick);
    fleet->audits = false;
    flood(embedder, 0, 128, 512, 0);
    flood(chat, 1, 1, 20, 100);
    fleet_run(fleet, 1);
    SchedulerStats stats = stats_of(embedder).scheduler;
    cr_expect_gt(stats.rows / stats.steps, 7000);
}

Test(models, a_tenants_limits_are_over_all_its_models) {
    FleetModel *models[] = {fleet_load(fleet, LARGE), fleet_load(fleet, SMALL)};
    share(0, 1, 3, 1);
    share(1, 1, 0, 0.25);
    for (int32_t i = 0; i < 4; i++) {
        flood(models[i % 2], i / 2, 12, 100, 20);
    }
    while (fleet->now < 10) {
        fleet_step(fleet, INFINITY);
        SchedulerLoad loads[2] = {0};
        for (int32_t i = 0; i < 4; i++) {
            const Scheduler *scheduler = dispatcher_scheduler(models[i % 2]->queue);
            scheduler_add_load(&loads[i / 2], scheduler_tenant_load(scheduler, i / 2));
        }
        cr_assert(loads[0].running <= 3 && loads[1].kv_usage <= 0.2501);
    }
    cr_expect(models[0]->finished > 20 && models[1]->finished > 20);
}

Test(models, a_tenants_short_requests_leave_its_share_to_a_long_one_elsewhere) {
    FleetModel *models[] = {fleet_load(fleet, LARGE), fleet_load(fleet, SMALL)};
    FleetModel *embedder = fleet_load(fleet, EMBEDDER);
    share(0, 1, 0, 0.25);
    flood(embedder, 0, 2, 100, 0);
    for (int32_t i = 0; i < 8; i++) {
        flood(models[1], 0, 1, 40, 20 + i);
    }
    fleet_run(fleet, 0.1);
    cr_expect_eq(stats_of(embedder).scheduler.load.kv_usage, 0);
    FleetCall *call = fleet_submit(fleet, (CallOrder){models[0], 0, 500, .max_tokens = 4});
    cr_expect_lt(fleet_finish(fleet, call), 1);
}

Test(models, a_busy_model_takes_the_pool_that_an_idle_one_has_cached) {
    FleetModel *models[] = {fleet_load(fleet, LARGE), fleet_load(fleet, SMALL)};
    int32_t slabs = FLEET_SLABS - 1 - LARGE.weights - SMALL.weights;
    for (int32_t i = 0; i < 4; i++) {
        FleetModel *model = models[i % 2];
        int32_t tokens = slabs * model->kind.slab_blocks * FLEET_BLOCK_SIZE;
        fleet_finish(fleet,
                     fleet_submit(fleet, (CallOrder){model, 0, tokens - 1, .max_tokens = 1}));
    }
    cr_expect_eq(dispatcher_stats(fleet->dispatcher).preemptions, 0);
    cr_expect_eq(stats_of(models[0]).fetches + stats_of(models[1]).fetches, 0);
}

static int32_t cached_tokens(FleetModel *model, int32_t tenant, int32_t text) {
    FleetCall *call = fleet_submit(fleet, (CallOrder){model, tenant, 201, 1, .text = text});
    fleet_finish(fleet, call);
    return call->cached;
}

Test(models, the_cache_is_evicted_as_one_and_no_hit_crosses_a_model) {
    FleetModel *quiet = fleet_load(fleet, LARGE);
    FleetModel *busy = fleet_load(fleet, LARGE);
    cached_tokens(quiet, 0, 1);
    cr_expect_eq(cached_tokens(busy, 0, 1), 0);
    for (int32_t i = 0; i < 30; i++) {
        cached_tokens(busy, 1, 0);
    }
    cr_expect_eq(cached_tokens(quiet, 0, 1), 200, "another tenant's flood leaves it");
    for (int32_t i = 0; i < 30; i++) {
        cached_tokens(busy, 0, 0);
    }
    cr_expect_eq(cached_tokens(quiet, 0, 1), 0, "its own tenant's newer blocks do not");
}

Test(models, busy_models_hold_the_pool_by_their_weights) {
    FleetModel *first = fleet_load(fleet, LARGE);
    FleetModel *second = fleet_load(fleet, SMALL);
    share(1, 3, 0, 1);
    flood(first, 0, 32, 100, 200);
    fleet_run(fleet, 2);
    cr_expect_gt(stats_of(first).scheduler.load.kv_usage, 0.8);
    FleetCall *call = fleet_submit(fleet, (CallOrder){second, 1, 2000, .max_tokens = 1});
    cr_expect_lt(fleet_finish(fleet, call), 0.1, "a claim within its share is met at once");
    flood(second, 1, 32, 300, 200);
    fleet_run(fleet, 2);
    double usage[2] = {0};
    for (int32_t i = 0; i < 100; i++) {
        fleet_run(fleet, 0.05);
        usage[0] += stats_of(first).scheduler.load.kv_usage / 100;
        usage[1] += stats_of(second).scheduler.load.kv_usage / 100;
    }
    cr_expect(usage[0] > 0.18 && usage[1] > 0.6, "%g and %g", usage[0], usage[1]);
    cr_expect_gt(fleet->relocated_blocks, 0);
}

Test(models, the_longest_sequence_runs_however_busy_the_others_are) {
    FleetModel *model = fleet_load(fleet, LARGE);
    FleetModel *others[] = {fleet_load(fleet, WINDOWED), fleet_load(fleet, SMALL)};
    flood(model, 0, 2, 10, 50);
    flood(others[0], 1, 32, 50, 100);
    flood(others[1], 2, 32, 200, 100);
    fleet_run(fleet, 1);
    FleetCall *call =
        fleet_submit(fleet, (CallOrder){model, 3, fleet_longest(model) - 20, .max_tokens = 20});
    cr_expect_lt(fleet_finish(fleet, call), 15);
    int64_t finished = others[0]->finished;
    fleet_run(fleet, 5);
    cr_expect_gt(others[0]->finished, finished);
}

Test(models, weights_come_in_on_demand_and_only_what_must_goes) {
    FleetModel *embedder = fleet_load(fleet, EMBEDDER);
    FleetModel *models[] = {fleet_load(fleet, HUGE), fleet_load(fleet, HUGE)};
    for (int32_t i = 0; i < 6; i++) {
        FleetModel *model = models[i % 2];
        cr_assert_not(stats_of(model).is_on_device);
        cr_expect_lt(
            fleet_finish(fleet, fleet_submit(fleet, (CallOrder){model, 0, 101, 1, .text = 1})), 1);
        cr_expect_eq(fleet->calls.items[i]->cached, i < 2 ? 0 : 100, "its cache stays");
        fleet_run(fleet, 0.5);
    }
    cr_expect(stats_of(embedder).is_on_device && stats_of(embedder).fetches == 0);
}

Test(models, busy_models_that_do_not_fit_take_turns_by_their_weights) {
    FleetModel *models[] = {fleet_load(fleet, HUGE), fleet_load(fleet, HUGE)};
    const double weights[] = {1, 3};
    fleet->audits = false;
    for (int32_t i = 0; i < 2; i++) {
        share(i, weights[i], 0, 1);
        flood(models[i], i, 8, 40, 40);
    }
    double start = fleet->now;
    fleet_run(fleet, 500);
    expect_time_by_weights(weights, 2);
    cr_expect_gt(models[0]->device_seconds + models[1]->device_seconds, 0.8 * (fleet->now - start));
    for (size_t i = 0; i < fleet->calls.count; i++) {
        cr_assert_lt(fleet->calls.items[i]->longest_gap, 15);
    }
}

// Each has a moment with nothing to do after every reply.
Test(models, clients_that_wait_for_each_reply_do_not_make_it_thrash) {
    FleetModel *models[] = {fleet_load(fleet, HUGE), fleet_load(fleet, HUGE)};
    FleetCall *calls[2] = {0};
    for (double end = fleet->now + 60; fleet->now < end; fleet_run(fleet, 0.02)) {
        for (int32_t i = 0; i < 2; i++) {
            if (calls[i] == NULL || calls[i]->sequence == NULL) {
                calls[i] = fleet_submit(fleet, (CallOrder){models[i], 0, 10, .max_tokens = 4});
            }
        }
    }
    cr_expect_lt(stats_of(models[0]).fetches, 10);
    cr_expect(models[0]->finished > 300 && models[1]->finished > 300);
}

Test(models, a_failed_transfer_refuses_only_those_that_waited_for_it) {
    FleetModel *models[] = {fleet_load(fleet, HUGE), fleet_load(fleet, HUGE)};
    fleet->failures_due = 1;
    flood(models[1], 1, 1, 10, 500);
    FleetCall *refused = fleet_submit(fleet, (CallOrder){models[0], 0, 10, .max_tokens = 4});
    fleet_finish(fleet, refused);
    cr_expect(refused->output_count == 0 && fleet->refusals == 1 && models[1]->live == 1);
    FleetCall *next = fleet_submit(fleet, (CallOrder){models[0], 0, 10, .max_tokens = 4});
    fleet_finish(fleet, next);
    cr_expect_eq(next->output_count, 4);
}

Test(models, the_budget_returns_a_while_after_weights_have_found_no_room) {
    FleetModel *model = fleet_load(fleet, HUGE);
    fleet_retire(fleet, fleet_load(fleet, HUGE));
    fleet->failures_due = 1;
    int32_t sizes[3];
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        fleet_finish(fleet, fleet_submit(fleet, (CallOrder){model, 0, 10, .max_tokens = 4}));
        sizes[i] = arena_size(fleet->dispatcher->arena);
        fleet_run(fleet, 40);
    }
    cr_expect(fleet->refusals == 1 && sizes[1] < sizes[2]);
    cr_expect_eq(sizes[2], FLEET_SLABS - 1 - HUGE.weights);
}

Test(models, a_hundred_replacements_leave_a_stream_and_the_pool_as_they_were) {
    FleetModel *steady = fleet_load(fleet, SMALL);
    FleetModel *old = fleet_load(fleet, LARGE);
    int32_t slabs = arena_size(fleet->dispatcher->arena);
    fleet->audits = false;
    steady->kind.step_seconds = 0.02;
    flood(steady, 0, 2, 100, 300);
    for (int32_t i = 0; i < 100; i++) {
        FleetCall *call = fleet_submit(fleet, (CallOrder){old, 1, 101, 50, .text = 1});
        FleetModel *next = fleet_load(fleet, LARGE);
        fleet_finish(fleet, call);
        cr_assert(call->output_count == 50 && call->cached == 0);
        fleet_retire(fleet, old);
        fleet_run(fleet, 0.1);
        cr_assert_eq(arena_size(fleet->dispatcher->arena), slabs);
        old = next;
    }
    cr_expect_eq(dispatcher_stats(fleet->dispatcher).preemptions, 0);
    cr_expect_leq(fleet->dispatcher->last_slab, FLEET_SLABS);
}

Test(models, one_that_has_left_returns_for_a_call_that_awaits_an_adapters_slot) {
    FleetModel *first = fleet_load(fleet, HUGE);
    FleetCall *holder = fleet_submit(fleet, (CallOrder){first, 0, 10, 1500, .adapter = 1});
    FleetCall *deferred = fleet_submit(fleet, (CallOrder){first, 0, 10, 10, .adapter = 2});
    fleet_run(fleet, 0.1);
    flood(fleet_load(fleet, HUGE), 1, 1, 10, 100);
    while (first->is_on_device) {
        fleet_run(fleet, 0.01);
    }
    cr_assert(holder->sequence != NULL && deferred->output_count == 0);
    fleet_cancel(holder);
    fleet_finish(fleet, deferred);
    cr_expect_eq(deferred->output_count, 10);
}

static void disturb(FleetModel **models, int32_t count) {
    const ModelKind kinds[] = {LARGE, SMALL, WINDOWED, HUGE, {20, 4, 4e-3, 1e-5, .rows = 32}};
    int32_t index = fleet_random(fleet, 0, count - 1);
    if (models[index] == NULL || fleet_random(fleet, 0, 300) == 0) {
        FleetModel *old = models[index];
        models[index] = fleet_load(fleet, kinds[fleet_random(fleet, 0, COUNT_OF(kinds) - 1)]);
        if (old != NULL) {
            fleet_retire(fleet, old);
        }
    }
    FleetModel *model = models[index];
    int32_t longest = fleet_longest(model) / (fleet_random(fleet, 0, 40) == 0 ? 1 : 6);
    CallOrder order = {model, .tenant = fleet_random(fleet, 0, FLEET_TENANTS - 1)};
    longest = MIN(longest, 4000) / (order.tenant == 3 ? 8 : 1);
    order.prompt_count = fleet_random(fleet, 1, longest);
    order.max_tokens = fleet_random(fleet, 0, MIN(longest - order.prompt_count, 40));
    order.text = fleet_random(fleet, 0, 3);
    order.adapter = (uint8_t)(order.text == 0 ? fleet->calls.count % 3 : 0);
    if (model->live < 24) {
        fleet_submit(fleet, order);
    }
    if (fleet_random(fleet, 0, 10) == 0) {
        fleet_cancel(fleet->calls.items[fleet_random(fleet, 0, (int32_t)fleet->calls.count - 1)]);
    }
}

Test(models, random_traffic_and_changes_lose_nothing) {
    int64_t relocated = 0;
    for (uint64_t seed = 0; seed < 10; seed++) {
        clean_up();
        set_up();
        if (seed >= 6) {
            fleet_add_host_tier(fleet, 3000);
        }
        fleet->random = seed << 32;
        share(1, 5, 0, 1);
        share(2, 0.2, 2, 1);
        share(3, 1, 0, 0.3);
        FleetModel *models[4] = {0};
        for (int32_t i = 0; i < 600; i++) {
            disturb(models, 2 + (int32_t)(seed % 3));
            fleet_run(fleet, 1e-3 * fleet_random(fleet, 0, i / 100 % 2 == 0 ? 10 : 200));
        }
        size_t count = fleet->calls.count;
        fleet->audits = seed % 2 == 0;
        for (int32_t i = 0; !fleet->audits && i < 2; i++) { // Nothing starves beside floods either.
            flood(models[i], 1 + i, 20, fleet_longest(models[i]) / 8, 30);
        }
        for (size_t i = 0; i < count; i++) {
            fleet_finish(fleet, fleet->calls.items[i]);
        }
        relocated += fleet->relocated_blocks;
        cr_expect(seed < 6 || dispatcher_stats(fleet->dispatcher).restored.bytes > 0);
    }
    cr_expect_gt(relocated, 1000);
}
