#include <criterion/criterion.h>

#include "tests/unit/scheduler/simulation.h"

static Simulation *simulation;

static void start(int32_t block_count, bool recomputes) {
    SchedulerLimits limits = {
        .rows = 256,
        .slots = 4,
        .block_size = 16,
        .block_count = block_count,
        .recomputes_shifts = recomputes,
    };
    simulation = simulation_create(limits, 2);
}

static void stop(void) {
    simulation_free(simulation);
}

TestSuite(shift, .timeout = 60, .fini = stop);

// Of its nine blocks, a shift keeps one, drops four and moves four.
static Order order_of(int32_t max_tokens) {
    return (Order){.prompt_count = 130,
                   .shared_count = 130,
                   .max_tokens = max_tokens,
                   .context = 144,
                   .keep = 16};
}

Test(shift, nothing_is_computed_twice_and_the_prompt_stays_cached) {
    start(64, false);
    cr_assert_eq(simulation_complete(simulation, order_of(500))->output_count, 500);
    cr_assert_eq(simulation->rows, 130 + 499);
    cr_assert_eq(simulation->copied_blocks, 4);
    Order next_turn = order_of(1);
    next_turn.prompt_count = 400;
    next_turn.context = 0;
    next_turn.continues = true;
    cr_assert_eq(simulation_complete(simulation, next_turn)->cached, 144);
}

Test(shift, a_context_may_be_the_whole_pool) {
    start(9, false);
    Request *request = simulation_complete(simulation, order_of(500));
    cr_assert(request->output_count == 500 && request->admissions == 1);
    cr_assert_eq(simulation->copied_blocks, 0);
}

Test(shift, it_happens_only_when_every_position_is_used) {
    start(64, false);
    simulation_complete(simulation, order_of(15));
    cr_assert_eq(simulation->copied_blocks + simulation->turned_blocks, 0);
    simulation_complete(simulation, order_of(16));
    cr_assert_eq(simulation->copied_blocks + simulation->turned_blocks, 4);
}

Test(shift, shared_blocks_are_computed_anew_if_there_is_no_room_to_copy_them) {
    start(12, false);
    Request *first = simulation_submit(simulation, order_of(30));
    simulation_run(simulation, 5);
    Request *second = simulation_complete(simulation, order_of(14));
    simulation_finish(simulation, first);
    cr_assert(second->cached == 128 && second->admissions == 1);
    cr_assert(first->admissions == 2 && simulation->repeated_rows == 64);
}

Test(shift, a_deterministic_server_moves_nothing) {
    start(64, true);
    cr_assert_eq(simulation_complete(simulation, order_of(100))->admissions, 3);
    cr_assert_eq(simulation->copied_blocks + simulation->turned_blocks, 0);
    cr_assert_eq(scheduler_stats(simulation->scheduler).preemptions, 0);
}

Test(shift, a_share_that_is_less_than_the_context_still_ends_a_reply) {
    start(64, false);
    Order order = order_of(500);
    order.prompt_count = 100;
    order.policy.max_blocks = 8;
    cr_assert_eq(simulation_complete(simulation, order)->output_count, 29);
    order.policy.max_blocks = 9;
    cr_assert_eq(simulation_complete(simulation, order)->output_count, 500);
}
