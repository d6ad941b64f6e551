// More adapters than the device has slots for.
#include <criterion/criterion.h>

#include "config/base/numbers.h"
#include "tests/unit/scheduler/simulation.h"

TestSuite(adapters, .timeout = 240);

enum {
    TURN_STEPS = 256,
};

static Simulation *start(int32_t adapters) {
    SchedulerLimits limits = {2048, .slots = 64, .block_size = 16, .block_count = 16000};
    limits.adapters = adapters;
    Simulation *simulation = simulation_create(limits, 2);
    simulation->audits = false;
    return simulation;
}

// Keeps `streams` of the order live, each with one of `kinds` adapters from the order's on.
static void top_up(Simulation *simulation, Order order, int32_t streams, int32_t kinds) {
    while (simulation->live[order.tenant] < streams) {
        Order own = order;
        own.adapter += simulation_random(simulation, 0, kinds - 1);
        own.max_tokens = order.max_tokens * simulation_random(simulation, 4, 12) / 8;
        simulation_submit(simulation, own);
    }
}

// The steps until the order's first token, while the flood goes on.
static int64_t wait_beside(Simulation *simulation, Order order, Order flood, int32_t kinds) {
    for (int32_t step = 0; step < 100; step++) {
        top_up(simulation, flood, 40, kinds);
        simulation_run(simulation, 1);
    }
    const Request *request = simulation_submit(simulation, order);
    int64_t asked = simulation->step_count;
    while (request->output_count == 0 && simulation->step_count < asked + 20 * TURN_STEPS) {
        top_up(simulation, flood, 40, kinds);
        simulation_run(simulation, 1);
    }
    int64_t waited = simulation->step_count - asked;
    simulation_free(simulation);
    return waited;
}

static const Order QUIET = {.tenant = 1, .adapter = 200, .prompt_count = 20, .max_tokens = 10};
static const Order LONG = {.adapter = 1, .prompt_count = 50, .max_tokens = 2000};

Test(adapters, as_many_as_there_are_slots_share_a_step_and_load_once) {
    Simulation *simulation = start(32);
    for (int32_t i = 0; i < 4 * 64; i++) {
        simulation_submit(simulation,
                          (Order){.adapter = i % 33, .prompt_count = 8, .max_tokens = 50});
    }
    simulation_run(simulation, 20);
    cr_expect_eq(simulation->last_row_count, 64);
    simulation_drain(simulation);
    cr_expect_eq(simulation->adapter_loads, 32);
    simulation_free(simulation);
}

Test(adapters, a_light_tenants_stream_waits_for_one_copy_a_step) {
    Simulation *simulation = start(32);
    simulation_submit(simulation, (Order){.tenant = 1, .prompt_count = 20, .max_tokens = 100});
    simulation_run(simulation, 5);
    for (int32_t i = 1; i <= 32; i++) {
        simulation_submit(simulation, (Order){.adapter = i, .prompt_count = 8, .max_tokens = 50});
    }
    for (int32_t step = 1; step <= 32; step++) {
        simulation_run(simulation, 1);
        cr_assert_leq(simulation->adapter_loads, step);
    }
    simulation_run(simulation, 2);
    cr_expect_eq(simulation->adapter_loads, 32);
    simulation_free(simulation);
}

Test(adapters, a_tenant_takes_its_share_of_the_slots_at_once) {
    cr_expect_leq(wait_beside(start(4), QUIET, LONG, 100), 5);
}

Test(adapters, the_only_slot_changes_hands_after_a_turn) {
    int64_t waited = wait_beside(start(1), QUIET, LONG, 1);
    cr_expect(waited >= TURN_STEPS && waited < 2 * TURN_STEPS, "%ld steps", (long)waited);
}

Test(adapters, prompts_that_never_run_for_two_steps_do_not_keep_the_slot) {
    Order flood = {.adapter = 1, .prompt_count = 200, .max_tokens = 1};
    cr_expect_lt(wait_beside(start(1), QUIET, flood, 1), 2 * TURN_STEPS);
}

Test(adapters, a_small_weight_waits_longer_but_is_served) {
    Order flood = LONG;
    flood.policy.weight = 12;
    cr_expect_lt(wait_beside(start(4), QUIET, flood, 4), 4 * TURN_STEPS);
}

Test(adapters, a_tenants_own_flood_does_not_starve_its_other_adapter) {
    Order flood = {.tenant = QUIET.tenant, .adapter = 1, .prompt_count = 50, .max_tokens = 100};
    cr_expect_lt(wait_beside(start(2), QUIET, flood, 2), 2 * flood.max_tokens);
}

Test(adapters, the_base_passes_a_sequence_that_waits_for_a_slot) {
    Simulation *simulation = start(1);
    simulation_submit(simulation, LONG);
    const Request *blocked =
        simulation_submit(simulation, (Order){.adapter = 2, .prompt_count = 9});
    simulation_run(simulation, 5);
    simulation_complete(simulation, (Order){.prompt_count = 9, .max_tokens = 9});
    cr_expect(blocked->admissions == 0 && simulation->step_count < 20);
    simulation_free(simulation);
}

// In the order of arrival, a batch would end at the first sequence with a third adapter.
Test(adapters, a_backlog_runs_in_batches_of_the_adapters_that_are_in_slots) {
    Simulation *simulation = start(2);
    int64_t rows = 0;
    for (int32_t step = 0; step < 4000; step++) {
        top_up(simulation, (Order){.adapter = 1, .prompt_count = 1, .max_tokens = 100}, 64, 5);
        simulation_run(simulation, 1);
        rows += simulation->last_row_count;
    }
    cr_expect_geq(rows / 4000, 16, "%ld rows a step", (long)rows / 4000);
    simulation_free(simulation);
}

Test(adapters, two_floods_share_the_slots_by_weight) {
    for (int32_t slots = 1; slots <= 8; slots *= 8) {
        Simulation *simulation = start(slots);
        Order light = {.tenant = 0, .adapter = 1, .prompt_count = 4, .max_tokens = 200};
        Order heavy = {1, {.weight = 3}, .adapter = 101, .prompt_count = 4, .max_tokens = 200};
        for (int32_t step = 0; step < 20000; step++) {
            top_up(simulation, light, 24, slots > 1 ? 100 : 1);
            top_up(simulation, heavy, 24, slots > 1 ? 100 : 1);
            simulation_run(simulation, 1);
        }
        double ratio = (double)simulation->service[1] / (double)simulation->service[0];
        cr_expect(ratio > 2.5 && ratio < 3.5, "%.2f with %d slots", ratio, slots);
        cr_expect_lt(simulation->repeated_rows, simulation->rows / 10);
        simulation_free(simulation);
    }
}
