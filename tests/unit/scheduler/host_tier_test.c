#include <criterion/criterion.h>

#include "scheduler/state.h"
#include "tests/unit/scheduler/simulation.h"

enum {
    BLOCK = 4,
    POOL_BLOCKS = 40,
    PROMPT = 10 * BLOCK + 1,
    FULL = PROMPT - 1, // The tokens of its full blocks.
};

static Simulation *simulation;

static void start(int32_t host_blocks, SchedulerLimits limits) {
    limits.rows = 64;
    limits.slots = 8;
    limits.block_size = BLOCK;
    limits.block_count = POOL_BLOCKS;
    simulation = simulation_create(limits, 2);
    simulation_add_host_tier(simulation, host_blocks * (LINK_BLOCK_BYTES / HOST_UNIT_BYTES));
}

static void clean_up(void) {
    simulation_free(simulation);
}

TestSuite(host_tier, .fini = clean_up, .timeout = 60);

static Order talk(int32_t tenant, int32_t theme) {
    return (Order){tenant, .prompt_count = PROMPT, .max_tokens = 1, .shared_count = PROMPT,
                   .theme = theme};
}

// Returns the tokens that the cache has spared it.
static int32_t visit(Order order) {
    const Request *request = simulation_submit(simulation, order);
    simulation_drain(simulation);
    return request->cached;
}

static void visit_many(int32_t tenant, int32_t first, int32_t count) {
    for (int32_t theme = first; theme < first + count; theme++) {
        visit(talk(tenant, theme));
    }
}

static SchedulerStats stats(void) {
    return scheduler_stats(simulation->scheduler);
}

static void expect_returns(void) {
    visit_many(0, 0, 12);
    for (int32_t theme = 0; theme < 12; theme++) {
        cr_expect_eq(visit(talk(0, theme)), FULL);
    }
    cr_expect_gt(stats().host_hit_tokens, 0);
    cr_expect_eq(stats().host_hit_tokens + stats().prefix_hit_tokens, 12 * FULL);
    cr_expect_eq(stats().host_queried_tokens + stats().prefix_hit_tokens, 24 * PROMPT);
}

Test(host_tier, what_the_pool_has_evicted_comes_back_and_is_stored_once) {
    start(200, (SchedulerLimits){0});
    expect_returns();
    cr_expect_eq(stats().stored.bytes, 12 * 10 * LINK_BLOCK_BYTES);
}

Test(host_tier, state_comes_back_too) {
    start(200, (SchedulerLimits){.has_state = true, .snapshot_count = 2, .snapshot_spacing = 8});
    expect_returns();
    cr_expect_eq(simulation->link->restored_states, 12);
    cr_expect_eq(visit(talk(0, 11)), FULL);
    cr_expect_eq(simulation->link->restored_states, 12, "the device has kept it");
}

Test(host_tier, only_the_last_window_comes_back) {
    start(400, (SchedulerLimits){.more_groups = 1, .windows = {0, 2 * BLOCK}});
    expect_returns();
    cr_expect_eq(stats().restored.bytes, 12 * (10 + 2) * LINK_BLOCK_BYTES);
}

Test(host_tier, it_grows_with_what_it_holds) {
    start(10000, (SchedulerLimits){0});
    cr_expect_eq(simulation->link->tier->backed, 0);
    visit_many(0, 0, 3);
    cr_expect_eq(simulation->link->tier->backed, 2 * simulation->link->tier->used);
}

Test(host_tier, one_that_is_smaller_than_the_pool_still_adds_to_it) {
    start(30, (SchedulerLimits){0});
    visit_many(0, 0, 5);
    cr_expect_eq(visit(talk(0, 0)), FULL);
}

Test(host_tier, no_hit_crosses_a_tenant_or_a_salt) {
    start(200, (SchedulerLimits){0});
    visit_many(0, 0, 6);
    Order salted = talk(0, 0);
    salted.salt = 1;
    cr_expect_eq(visit(talk(1, 0)) + visit(salted), 0);
    cr_expect_eq(visit(talk(0, 0)), FULL);
}

Test(host_tier, tenants_share_it_by_weight_and_a_flood_spares_a_small_one) {
    start(210, (SchedulerLimits){0});
    HostTier *tier = simulation->link->tier;
    host_tier_set_weight(tier, 1, 3);
    visit(talk(2, 0));
    for (int32_t round = 0; round < 20; round++) {
        visit_many(0, 3 * round, 3);
        visit(talk(1, round));
    }
    int32_t blocks = tier->accounts.items[1]->unit_count / (LINK_BLOCK_BYTES / HOST_UNIT_BYTES);
    cr_expect(blocks >= 145 && blocks <= 155, "%d of 200", blocks);
    cr_expect_eq(visit(talk(2, 0)), FULL);
}

Test(host_tier, requests_that_arrive_together_restore_a_prefix_once) {
    start(200, (SchedulerLimits){0});
    visit_many(0, 0, 6);
    for (int32_t i = 0; i < 5; i++) {
        simulation_submit(simulation, talk(0, 0));
    }
    simulation_drain(simulation);
    cr_expect_eq(stats().restored.bytes, 10 * LINK_BLOCK_BYTES);
    cr_expect_eq(stats().host_hit_tokens + stats().prefix_hit_tokens, 5 * FULL);
}

Test(host_tier, others_go_on_while_a_restore_is_stuck_and_it_can_be_cancelled) {
    start(200, (SchedulerLimits){0});
    visit_many(0, 0, 6);
    Request *stuck = simulation_submit(simulation, talk(0, 0));
    simulation_step(simulation);
    LinkLane *lane = &simulation->link->lanes[OFFLOAD_RESTORE];
    cr_assert_gt(lane->pending.count, 0);
    lane->first_step = INT64_MAX;
    const Request *other =
        simulation_complete(simulation, (Order){.prompt_count = 9, .max_tokens = 30});
    cr_expect(other->output_count == 30 && stuck->output_count == 0);
    simulation_cancel(simulation, stuck);
    lane->first_step = 0;
    simulation_drain(simulation);
    cr_expect_eq(visit(talk(0, 0)), FULL);
}

Test(host_tier, a_preempted_sequence_computes_little_again) {
    start(200, (SchedulerLimits){0});
    for (int32_t i = 0; i < 3; i++) {
        simulation_submit(simulation, (Order){.prompt_count = PROMPT, .max_tokens = 100});
    }
    simulation_drain(simulation);
    cr_assert(stats().preemptions > 0 && stats().restored.bytes > 0);
    cr_expect_leq(simulation->repeated_rows, (int64_t)stats().preemptions * 2 * BLOCK);
}
