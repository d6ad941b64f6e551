// Which snapshots of state are taken, and which are hit. The device checks that each is right.
#include <criterion/criterion.h>

#include "tests/unit/scheduler/simulation.h"

static Simulation *simulation;

static void start(int32_t slots, int32_t block_count, int32_t snapshot_count) {
    SchedulerLimits limits = {
        .rows = 512,
        .slots = slots,
        .block_size = 16,
        .block_count = block_count,
        .has_state = true,
        .snapshot_count = snapshot_count,
        .snapshot_spacing = 64,
    };
    simulation = simulation_create(limits, 2);
}

static void stop(void) {
    simulation_free(simulation);
}

TestSuite(recurrence, .timeout = 60, .fini = stop);

static Order prompt_of(int32_t shared_count, int32_t prompt_count) {
    return (Order){.shared_count = shared_count, .prompt_count = prompt_count, .max_tokens = 1};
}

// Completes the order, and returns how many of its tokens were a hit.
static int32_t cached(Order order) {
    return simulation_complete(simulation, order)->cached;
}

static int64_t steps_taken(Order order) {
    int64_t before = simulation->step_count;
    simulation_complete(simulation, order);
    return simulation->step_count - before;
}

Test(recurrence, a_repeated_prompt_is_hit_but_not_across_tenants_or_salts) {
    start(4, 256, 8);
    Order orders[] = {prompt_of(200, 200), prompt_of(200, 200), prompt_of(200, 200)};
    orders[1].tenant = 1;
    orders[2].salt = 1;
    for (int32_t i = 0; i < 6; i++) {
        cr_assert_eq(cached(orders[i % 3]), i < 3 ? 0 : 192);
    }
    cr_assert_eq(simulation->restores, 3);
}

Test(recurrence, blocks_without_a_snapshot_are_no_hit) {
    start(4, 256, 0);
    cr_assert_eq(steps_taken(prompt_of(200, 200)), 1);
    cr_assert_eq(cached(prompt_of(200, 200)), 0);
}

Test(recurrence, only_a_snapshot_that_is_worth_it_costs_a_step) {
    start(4, 256, 8);
    cr_assert_eq(steps_taken(prompt_of(0, 63)), 1);
    cr_assert_eq(steps_taken(prompt_of(200, 200)), 2);
    cr_assert_eq(steps_taken(prompt_of(200, 250)), 1);
    Order scored = prompt_of(0, 200);
    scored.score_prompt = true;
    Order uncached = prompt_of(0, 200);
    uncached.uncached = true;
    cr_assert_eq(steps_taken(scored) + steps_taken(uncached), 2);
    cr_assert_eq(simulation->saves, 1);
}

Test(recurrence, the_second_request_saves_a_system_prompt_and_other_prompts_do_not_evict_it) {
    start(8, 2048, 4);
    cr_assert_eq(cached(prompt_of(170, 300)), 0);
    cr_assert_eq(cached(prompt_of(170, 300)), 0);
    cr_assert_eq(cached(prompt_of(170, 300)), 160);
    for (int32_t i = 0; i < 50; i++) {
        simulation_submit(simulation, prompt_of(0, 70));
    }
    simulation_drain(simulation);
    cr_assert_eq(cached(prompt_of(170, 300)), 160);
}

Test(recurrence, a_next_turn_starts_from_the_reply_or_else_from_the_prompt) {
    start(4, 256, 8);
    Order turn = prompt_of(100, 100);
    turn.max_tokens = 150;
    cr_assert_eq(steps_taken(turn), 1 + 150);
    cr_assert_eq(cached(prompt_of(100, 270)), 96);
    turn = prompt_of(100, 270);
    turn.continues = true;
    cr_assert_eq(cached(turn), 224);
}

Test(recurrence, the_row_after_a_stop_token_is_in_the_snapshot_that_follows_it) {
    start(4, 256, 8);
    Order turn = prompt_of(10, 10);
    turn.max_tokens = 100;
    turn.stop_after = 54;
    simulation_complete(simulation, turn);
    simulation_drain(simulation);
    turn = prompt_of(10, 80);
    turn.continues = true;
    cr_assert_eq(cached(turn), 64);
}

Test(recurrence, prompts_that_arrive_together_save_one_snapshot) {
    start(8, 256, 8);
    for (int32_t i = 0; i < 5; i++) {
        simulation_submit(simulation, prompt_of(100, 100));
    }
    simulation_drain(simulation);
    cr_assert_eq(simulation->saves, 1);
}

Test(recurrence, a_preempted_sequence_returns_to_its_latest_snapshot) {
    start(2, 256, 4);
    Order order = {.prompt_count = 9, .max_tokens = 400};
    simulation_submit(simulation, order);
    Request *victim = simulation_submit(simulation, order);
    simulation_run(simulation, 300);
    simulation_complete(simulation, (Order){.tenant = 1, .prompt_count = 9});
    simulation_finish(simulation, victim);
    cr_assert_eq(victim->admissions, 2);
    cr_assert_lt(simulation->repeated_rows, 64);
}

Test(recurrence, a_long_prompt_that_was_cancelled_goes_on_from_its_last_chunk) {
    start(4, 256, 4);
    simulation_submit(simulation, (Order){.prompt_count = 1, .max_tokens = 100});
    simulation_run(simulation, 1);
    Request *request = simulation_submit(simulation, prompt_of(1800, 1800));
    simulation_run(simulation, 2);
    simulation_cancel(simulation, request);
    simulation_run(simulation, 1);
    cr_assert_eq(cached(prompt_of(1800, 1800)), 2 * 496);
}

// There is room for one snapshot of each conversation, but only in the slots of no sequence.
Test(recurrence, conversations_that_take_turns_each_go_on_from_their_last_prompt) {
    enum {
        CONVERSATIONS = 12
    };
    start(22, 4096, 4);
    for (int32_t length = 401; length < 2000; length += 400) {
        Request *requests[CONVERSATIONS];
        for (int32_t i = 0; i < CONVERSATIONS; i++) {
            Order turn = {
                .theme = i, .shared_count = length, .prompt_count = length, .max_tokens = 100};
            requests[i] = simulation_submit(simulation, turn);
        }
        simulation_drain(simulation);
        for (int32_t i = 0; i < CONVERSATIONS; i++) {
            cr_assert_eq(requests[i]->cached, length - 401, "%d of %d", requests[i]->cached,
                         length);
        }
    }
}

Test(recurrence, a_flood_does_not_take_another_tenants_snapshots) {
    start(16, 2048, 4);
    Order quiet = prompt_of(100, 100);
    quiet.tenant = 1;
    cached(quiet);
    for (int32_t i = 0; i < 60; i++) {
        simulation_submit(simulation, (Order){.prompt_count = 70, .max_tokens = 100});
    }
    simulation_drain(simulation);
    cr_assert_eq(cached(quiet), 96);
}

Test(recurrence, a_share_of_the_pool_is_that_share_of_the_slots) {
    start(8, 256, 0);
    for (int32_t i = 0; i < 8; i++) {
        simulation_submit(simulation,
                          (Order){0, {.max_blocks = 64}, .prompt_count = 1, .max_tokens = 9});
    }
    simulation_run(simulation, 3);
    cr_assert_eq(scheduler_tenant_load(simulation->scheduler, 0).running, 2);
}
