#include <criterion/criterion.h>

#include "config/base/memory.h"
#include "tests/unit/scheduler/simulation.h"

enum {
    RARELY = 100, // As `jumps_every`.
    OFTEN = 2,
};

static Simulation *simulation;

static void stop(void) {
    if (simulation != NULL) {
        simulation_free(simulation);
    }
}

TestSuite(speculation, .timeout = 60, .fini = stop);

static void start(int32_t slots, int32_t weight_rows) {
    stop();
    SchedulerLimits limits = {.rows = 512, slots, .block_size = 16, .block_count = 2000};
    limits.weight_rows = weight_rows;
    simulation = simulation_create(limits, 2);
    simulation->audits = slots <= 4;
}

static Order order_of(char jumps_every, int32_t max_tokens) {
    return (Order){.prompt_count = 10,
                   .max_tokens = max_tokens,
                   .may_speculate = true,
                   .jumps_every = jumps_every};
}

static Request *complete(Order order) {
    return simulation_complete(simulation, order);
}

static SchedulerStats stats(void) {
    return scheduler_stats(simulation->scheduler);
}

Test(speculation, text_that_repeats_takes_few_steps) {
    start(4, 64);
    cr_assert_eq(complete(order_of(RARELY, 1000))->output_count, 1000);
    cr_assert_lt(simulation->step_count, 200);
}

Test(speculation, text_that_does_not_repeat_stays_two_steps_deep) {
    start(4, 64);
    simulation_submit(simulation, order_of(0, 1000));
    for (int32_t i = 0; i < 999; i++) {
        simulation_run(simulation, 1);
        cr_assert_eq(simulation->steps_in_flight, 1);
    }
    cr_assert_eq(simulation->rows, 10 + 998);
}

static double seconds_for(char jumps_every, int32_t weight_rows, double stall_seconds) {
    start(8, weight_rows);
    simulation->stall_seconds = stall_seconds;
    complete(order_of(jumps_every, 5000));
    return simulation->now;
}

// A step takes 6 ms.
Test(speculation, drafts_that_fail_or_stall_cost_under_three_percent) {
    const double stalls[] = {0.001, 0.005, 0.02};
    for (char jumps_every = 1; jumps_every <= 8; jumps_every++) {
        double plain = seconds_for(jumps_every, 0, 0);
        for (size_t i = 0; i < COUNT_OF(stalls); i++) {
            double ratio = seconds_for(jumps_every, 64, stalls[i]) / plain;
            cr_expect_lt(ratio, 1.03, "%.3f at %d and %g", ratio, jumps_every, stalls[i]);
        }
    }
    cr_assert_lt(seconds_for(RARELY, 64, 0.02), seconds_for(RARELY, 0, 0) * 0.6);
}

static double drafts_a_token(int32_t streams, int32_t weight_rows) {
    start(streams, weight_rows);
    for (int32_t i = 0; i < streams; i++) {
        simulation_submit(simulation, order_of(10, 100));
    }
    simulation_drain(simulation);
    return (double)stats().draft_tokens / (streams * 100);
}

Test(speculation, a_full_batch_has_no_drafts) {
    cr_assert_gt(drafts_a_token(8, 16), 0.3);
    cr_assert_eq(drafts_a_token(256, 16), 0);
}

Test(speculation, a_prompt_is_not_held_up_by_drafts) {
    start(4, 64);
    simulation_submit(simulation, order_of(RARELY, 2000));
    simulation_run(simulation, 40);
    uint64_t drafts = stats().drafts;
    cr_assert_gt(drafts, 0);
    complete((Order){.prompt_count = 5000, .max_tokens = 1});
    cr_assert_leq(stats().drafts, drafts + 1, "only a step that was already in flight has any");
}

// The simulation checks each cell that the second request reads.
Test(speculation, the_cache_has_every_accepted_token_and_no_rejected_one) {
    start(4, 64);
    Order order = order_of(12, 600);
    order.shared_count = order.prompt_count;
    complete(order);
    cr_assert_gt(stats().drafts - stats().accepted_at[0], 5);
    order.prompt_count += order.max_tokens;
    order.continues = true;
    cr_assert_eq(complete(order)->cached, 608);
}

// Both have a queue, and only one of them gains by speculation.
Test(speculation, tenants_pay_for_tokens_and_not_for_drafts) {
    start(4, 64);
    for (int32_t i = 0; i < 300; i++) {
        simulation_submit(simulation, order_of(12, 100));
        simulation_submit(simulation, (Order){.tenant = 1, .prompt_count = 10, .max_tokens = 100});
    }
    simulation_run(simulation, 6000);
    cr_assert_gt(stats().accepted_at[0], 500);
    cr_assert_float_eq((double)simulation->service[0] / (double)simulation->service[1], 1, 0.05);
}

// A token of the drafter takes a twentieth of a step.
static void start_drafter(int32_t slots, int32_t depth, int32_t wrong_drafts) {
    stop();
    SchedulerLimits limits = {.rows = 512, slots, .block_size = 16, .block_count = 8000};
    limits.weight_rows = 64;
    limits.drafts = (DraftLimits){.depth = depth, .drafter_cost = 0.2};
    simulation = simulation_create(limits, 2);
    simulation->audits = false;
    simulation->draft_seconds = 3e-4;
    simulation->wrong_drafts = wrong_drafts;
}

Test(speculation, a_drafter_keeps_two_steps_in_flight_at_its_fixed_depth) {
    start_drafter(4, 3, 0);
    simulation_submit(simulation, order_of(0, 1000));
    for (int32_t i = 0; i < 240; i++) {
        simulation_run(simulation, 1);
        cr_assert_eq(simulation->steps_in_flight, 1);
    }
    cr_assert_eq(stats().draft_tokens, 3 * stats().drafts);
    cr_assert_geq(stats().accepted_at[2], 237);
}

static double seconds_drafted(int32_t streams, int32_t depth, int32_t wrong_drafts, bool drafts) {
    start_drafter(streams, depth, wrong_drafts);
    Order order = order_of(0, 2000);
    order.may_speculate = drafts;
    for (int32_t i = 1; i < streams; i++) {
        simulation_submit(simulation, order);
    }
    complete(order);
    simulation_drain(simulation);
    return simulation->now;
}

Test(speculation, a_free_depth_is_nearly_as_quick_as_the_best_fixed_one_or_none) {
    static const int32_t WRONG[] = {10, 40, 70, 100};
    for (int32_t streams = 1; streams <= 36; streams *= 6) {
        for (size_t i = 0; i < COUNT_OF(WRONG); i++) {
            double best = seconds_drafted(streams, 0, WRONG[i], false);
            for (int32_t depth = 1; depth <= 7; depth += 2) {
                double fixed = seconds_drafted(streams, depth, WRONG[i], true);
                best = fixed < best ? fixed : best;
            }
            double ratio = seconds_drafted(streams, 0, WRONG[i], true) / best;
            cr_expect_lt(ratio, WRONG[i] < 100 ? 1.06 : 1.015, "%d streams, %d%% wrong: %f",
                         streams, WRONG[i], ratio);
        }
    }
}
