// Arrivals, cancels, stops, changes of policy and preemptions, all at once, in a small pool.
#include <criterion/criterion.h>

#include "config/base/numbers.h"
#include "scheduler/state.h"
#include "tests/unit/scheduler/simulation.h"

TestSuite(random_traffic, .timeout = 240);

static bool one_in(Simulation *simulation, int32_t count) {
    return simulation_random(simulation, 1, count) == 1;
}

static void add_images(Simulation *simulation, Order *order) {
    order->image_rows = one_in(simulation, 2) ? 2 : 9;
    order->has_whole_images = simulation->limits.given_rows >= MAX(simulation->limits.rows, 16);
    for (int32_t i = simulation_random(simulation, 0, SIMULATION_IMAGES) - 1; i >= 0; i--) {
        order->images[i] = one_in(simulation, 5) ? 'b' : 'a';
    }
}

static void add_context(Simulation *simulation, Order *order) {
    int32_t block_size = simulation->limits.block_size;
    int32_t least = MAX(order->prompt_count, SEQUENCE_SHIFT_BLOCKS * block_size);
    int32_t most = MIN(least + 20, simulation->limits.block_count * block_size);
    if (least <= most) {
        order->context = simulation_random(simulation, least, most);
        int32_t spare = order->context / block_size - SEQUENCE_SHIFT_BLOCKS;
        order->keep = simulation_random(simulation, 0, MIN(spare, 3)) * block_size;
        order->max_tokens = simulation_random(simulation, 0, 100);
    }
}

static int32_t longest_in(const Simulation *simulation, int32_t blocks) {
    const Scheduler *scheduler = simulation->scheduler;
    return groups_tokens_for(&scheduler->groups, blocks, blocks * scheduler->limits.block_size);
}

static Order random_order(Simulation *simulation) {
    const SchedulerLimits *limits = &simulation->limits;
    int32_t pool_tokens = longest_in(simulation, limits->block_count);
    int32_t longest = one_in(simulation, 50) ? pool_tokens : MAX(pool_tokens / 4, 2);
    Order order = {.tenant = simulation_random(simulation, 0, 4)};
    order.policy.weight = simulation_random(simulation, 1, 4);
    if (order.tenant >= 3) {
        order.policy.max_running = simulation_random(simulation, 0, 3);
        order.policy.max_blocks =
            simulation_random(simulation, 1 + limits->more_groups, limits->block_count);
        longest = MIN(longest, longest_in(simulation, order.policy.max_blocks));
    }
    order.priority = simulation_random(simulation, -1, 1);
    order.prompt_count = simulation_random(simulation, 1, longest);
    order.max_tokens = simulation_random(simulation, 0, MIN(pool_tokens - order.prompt_count, 60));
    order.shared_count = simulation_random(simulation, 0, 2 * order.prompt_count);
    order.theme = simulation_random(simulation, 0, 1);
    order.stop_after = simulation_random(simulation, 1, 100);
    order.salt = (char)one_in(simulation, 8);
    order.score_prompt = one_in(simulation, 8);
    order.uncached = one_in(simulation, 10);
    if (limits->weight_rows > 0) {
        order.may_speculate = !one_in(simulation, 5);
        order.jumps_every = (char)(10 * simulation_random(simulation, 0, 3));
        order.continues = one_in(simulation, 2);
        order.shared_count = order.continues ? 1 : order.shared_count;
    }
    if (limits->has_state) {
        order.tenant = order.tenant < 3 ? 0 : order.tenant; // For more hits.
        order.theme = 0;
        order.continues = one_in(simulation, 3);
        order.shared_count = order.continues ? 1 : order.shared_count;
    }
    order.holds_every = !order.may_speculate && one_in(simulation, 4) ? 8 : 0;
    if (limits->adapters > 0) {
        order.adapter = (uint8_t)simulation_random(simulation, 0, 2 * limits->adapters + 2);
    }
    // The runs that have images have shifts and further choices too.
    if (limits->given_rows > 0) {
        order.shares_prompt = one_in(simulation, 3);
        if (one_in(simulation, 3)) {
            add_images(simulation, &order);
        }
        if (limits->more_groups == 0 && one_in(simulation, 2)) {
            add_context(simulation, &order);
        }
    }
    return order;
}

static void disturb(Simulation *simulation) {
    // The load rises and falls, so that the pool is both empty and overrun.
    int32_t crowd = (int32_t)(simulation->step_count / 500 % 4) * simulation->limits.slots;
    while (scheduler_stats(simulation->scheduler).load.waiting <= crowd && one_in(simulation, 4)) {
        simulation_submit(simulation, random_order(simulation));
    }
    int32_t count = (int32_t)simulation->request_count;
    if (count > 0 && one_in(simulation, 10)) {
        int32_t recent = simulation_random(simulation, MAX(count - 30, 0), count - 1);
        Request *request = simulation->requests[recent];
        if (request->order.shares_prompt) {
            simulation_submit(simulation, request->order); // A further choice.
        }
        simulation_cancel(simulation, request);
    }
}

static Simulation *drive(Simulation *simulation, uint64_t seed, int32_t steps) {
    simulation->random = seed << 32;
    while (simulation->step_count < steps) {
        disturb(simulation);
        simulation_step(simulation);
    }
    simulation_drain(simulation);
    for (int32_t tenant = 0; tenant < SIMULATION_TENANTS; tenant++) {
        cr_assert_eq(simulation->live[tenant], 0);
    }
    return simulation;
}

// The caller frees the simulation.
static Simulation *simulate(SchedulerLimits limits, int32_t depth, uint64_t seed, int32_t steps) {
    return drive(simulation_create(limits, depth), seed, steps);
}

static SchedulerStats run_traffic(SchedulerLimits limits, int32_t depth, uint64_t seed,
                                  int32_t steps) {
    Simulation *simulation = simulate(limits, depth, seed, steps);
    SchedulerStats stats = scheduler_stats(simulation->scheduler);
    simulation_free(simulation);
    return stats;
}

static SchedulerStats run_long(int32_t depth, int32_t weight_rows) {
    SchedulerLimits limits = {
        .rows = 48, .slots = 8, .block_size = 4, .block_count = 64, .weight_rows = weight_rows};
    SchedulerStats stats = run_traffic(limits, depth, 1, 100000);
    cr_assert_gt(stats.preemptions, 1000);
    cr_assert_gt(stats.prefix_hit_tokens, 10000);
    return stats;
}

Test(random_traffic, one_step_in_flight) {
    run_long(1, 0);
}

Test(random_traffic, two_steps_in_flight) {
    run_long(2, 0);
}

static void run_speculating(int32_t depth) {
    SchedulerStats speculation = run_long(depth, 64);
    cr_assert_gt(speculation.accepted_at[0], 1000);
    cr_assert_gt(speculation.drafts - speculation.accepted_at[0], 1000);
    cr_assert_gt(speculation.accepted_at[8], 100);
}

Test(random_traffic, drafts_with_one_step_in_flight) {
    run_speculating(1);
}

Test(random_traffic, drafts_with_two_steps_in_flight) {
    run_speculating(2);
}

Test(random_traffic, a_drafter_with_state_windows_or_shifts) {
    for (int32_t i = 0; i < 16; i++) {
        SchedulerLimits limits = {
            .rows = 48, .slots = 8, .block_size = 4, .block_count = 64, .weight_rows = 64};
        limits.drafts = (DraftLimits){
            .rows = 32, .tokens = i % 3 * 6, .depth = i < 8 ? 1 + i : 0, .drafter_cost = 0.05};
        limits.given_rows = i % 4 == 1 ? 12 : 0;
        limits.has_state = i % 4 == 2;
        limits.snapshot_count = limits.has_state ? 20 : 0;
        limits.snapshot_spacing = 4;
        if (i % 4 == 3) {
            limits.more_groups = 1;
            limits.windows[1] = 9;
            limits.block_count = 100;
        }
        SchedulerStats stats = run_traffic(limits, i == 0 ? 1 : 2, i, 8000);
        cr_assert_gt(stats.preemptions, 10);
        cr_assert(stats.accepted_at[0] > 50 && stats.drafts > stats.accepted_at[0] + 10, "case %d",
                  i);
    }
}

Test(random_traffic, snapshots_of_state) {
    SchedulerLimits limits = {.rows = 48,
                              .slots = 8,
                              .block_size = 4,
                              .block_count = 96,
                              .has_state = true,
                              .snapshot_count = 20,
                              .snapshot_spacing = 8};
    for (int32_t depth = 1; depth <= 2; depth++) {
        Simulation *simulation = simulate(limits, depth, 2, 25000);
        cr_assert_gt(scheduler_stats(simulation->scheduler).preemptions, 200);
        cr_assert(simulation->restores > 200 && simulation->retractions > 200);
        simulation_free(simulation);
    }
}

Test(random_traffic, images_and_shifts_with_drafts_or_state) {
    for (int32_t i = 0; i < 4; i++) {
        SchedulerLimits limits = {
            .rows = 48, .slots = 8, .block_size = 4, .block_count = 60, .given_rows = 12};
        limits.has_state = i >= 2;
        limits.weight_rows = 64;
        limits.snapshot_count = limits.has_state ? 24 : 0;
        limits.snapshot_spacing = 4;
        Simulation *simulation = simulate(limits, 1 + i % 2, 3, 30000);
        SchedulerStats stats = scheduler_stats(simulation->scheduler);
        cr_assert(stats.preemptions > 200 && stats.prefix_hit_tokens > 1000);
        cr_assert(simulation->copied_blocks > 500 && simulation->turned_blocks > 500);
        cr_assert_gt(limits.has_state ? simulation->restores : (int64_t)stats.drafts, 100);
        simulation_free(simulation);
    }
}

// A step has just room for the longest image beside the decodes.
Test(random_traffic, whole_images_with_windows_or_shifts) {
    for (int32_t i = 0; i < 4; i++) {
        SchedulerLimits limits = {
            .rows = 16, .slots = 8, .block_size = 4, .block_count = 60, .given_rows = 16};
        if (i >= 2) {
            limits.more_groups = 2;
            limits.windows[1] = limits.windows[2] = 6;
            limits.block_count = 120;
        }
        Simulation *simulation = simulate(limits, 1 + i % 2, 5, 15000);
        SchedulerStats stats = scheduler_stats(simulation->scheduler);
        cr_assert(stats.preemptions > 20 && stats.prefix_hit_tokens > 200);
        simulation_free(simulation);
    }
}

Test(random_traffic, windows_beside_full_attention_and_alone) {
    static const SchedulerLimits MODELS[] = {
        {.more_groups = 3, .windows = {0, 9, 9, 1}, .block_count = 150},
        {.more_groups = 2, .windows = {0, 0, 16}, .block_count = 150},
        {.more_groups = 1, .windows = {6, 21}, .block_count = 80},
        {.windows = {13}, .block_count = 40},
    };
    for (int32_t i = 0; i < 16; i++) {
        SchedulerLimits limits = MODELS[i % 4];
        limits.rows = i < 8 ? 8 : 24;
        limits.slots = 8;
        limits.block_size = 4;
        limits.weight_rows = i % 3 == 0 ? 64 : 0;
        Simulation *simulation = simulate(limits, 1 + i / 4 % 2, i, 8000);
        cr_assert_gt(scheduler_stats(simulation->scheduler).preemptions, 10);
        cr_assert_gt(simulation->window_hits, 10);
        simulation_free(simulation);
    }
}

Test(random_traffic, more_adapters_than_slots) {
    for (int32_t i = 0; i < 12; i++) {
        SchedulerLimits limits = {.rows = 48, .slots = 8, .block_size = 4, .block_count = 64};
        limits.adapters = 1 + i % 3 * 2;
        limits.given_rows = i % 4 == 0 ? 12 : 0;
        limits.weight_rows = i % 4 == 1 ? 64 : 0;
        Simulation *simulation = simulate(limits, 1 + i / 6, i, 5000);
        cr_assert_gt(simulation->adapter_loads, 50);
        simulation_free(simulation);
    }
}

Test(random_traffic, a_host_tier_under_every_kind_of_model) {
    static const SchedulerLimits MODELS[] = {
        {.given_rows = 12, .weight_rows = 64},
        {.adapters = 2, .weight_rows = 64, .drafts = {.rows = 32, .drafter_cost = 0.05}},
        {.more_groups = 2, .windows = {0, 9, 6}},
        {.has_state = true, .snapshot_count = 6, .snapshot_spacing = 4, .given_rows = 12},
    };
    static const int32_t UNITS[] = {2, 160, 4000};
    for (int32_t i = 0; i < 24; i++) {
        SchedulerLimits limits = MODELS[i % 4];
        limits.rows = 48;
        limits.slots = 8;
        limits.block_size = 4;
        limits.block_count = 60 + 30 * limits.more_groups;
        Simulation *simulation = simulation_create(limits, 1 + i / 12);
        simulation_add_host_tier(simulation, UNITS[i % 3]);
        SchedulerStats stats = scheduler_stats(drive(simulation, i, 3000)->scheduler);
        if (UNITS[i % 3] == 4000) {
            cr_expect_gt(stats.host_hit_tokens, 100, "case %d", i);
            cr_expect(!limits.has_state || simulation->link->restored_states > 10, "case %d", i);
        }
        simulation_free(simulation);
    }
}

Test(random_traffic, every_kind_of_limit_at_its_least) {
    uint64_t seed = 0;
    for (int32_t slots = 1; slots <= 9; slots *= 3) {
        for (int32_t rows = slots; rows <= 100; rows *= 6) {
            for (int32_t blocks = 1; blocks <= 27; blocks *= 3) {
                SchedulerLimits limits = {rows, slots, .block_size = 8, .block_count = blocks};
                run_traffic(limits, 1, seed++, 1500);
                run_traffic(limits, 2, seed++, 1500);
                limits.weight_rows = 64;
                run_traffic(limits, 2, seed++, 1500);
                limits.given_rows = 1;
                limits.recomputes_shifts = seed % 3 == 0;
                run_traffic(limits, 2, seed++, 500);
                limits.weight_rows = 0;
                limits.has_state = true;
                limits.snapshot_count = (int32_t)(seed % 4);
                limits.snapshot_spacing = 1;
                run_traffic(limits, 2, seed++, 500);
            }
        }
    }
}

Test(random_traffic, the_same_calls_give_the_same_plans) {
    SchedulerLimits limits = {.rows = 32, .slots = 6, .block_size = 4, .block_count = 48};
    Simulation *first = simulate(limits, 2, 7, 3000);
    Simulation *second = simulate(limits, 2, 7, 3000);
    SchedulerStats stats[] = {scheduler_stats(first->scheduler),
                              scheduler_stats(second->scheduler)};
    cr_assert(stats[0].preemptions > 0 && stats[0].prefix_hit_tokens > 0);
    cr_assert_eq(stats[0].preemptions, stats[1].preemptions);
    cr_assert_eq(stats[0].prefix_hit_tokens, stats[1].prefix_hit_tokens);
    cr_assert_eq(first->plans_digest, second->plans_digest);
    simulation_free(first);
    simulation_free(second);
}
