#include <criterion/criterion.h>

#include "config/base/memory.h"
#include "tests/unit/scheduler/simulation.h"

static Simulation *simulation;

static void start(void) {
    SchedulerLimits limits = {
        .rows = 128, .slots = 4, .block_size = 16, .block_count = 256, .given_rows = 24};
    simulation = simulation_create(limits, 2);
}

static void stop(void) {
    simulation_free(simulation);
}

TestSuite(images, .timeout = 60, .init = start, .fini = stop);

// The images are tokens 3 to 42, and 46 to 85.
static Order order_of(char first, char second) {
    return (Order){
        .prompt_count = 100,
        .shared_count = 100,
        .max_tokens = 2,
        .images = {first, second},
        .image_rows = 40,
    };
}

Test(images, only_those_that_the_cache_does_not_cover_are_encoded) {
    static const struct {
        char first, second;
        int32_t cached;
        bool encodes_first, encodes_second;
    } cases[] = {
        {'a', 'b', 0, true, true},
        {'a', 'b', 96, false, false},
        {'b', 'b', 0, true, true},
        {'a', 'c', 32, true, true}, // The two meet in the third block.
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Request *request =
            simulation_complete(simulation, order_of(cases[i].first, cases[i].second));
        cr_assert_eq(request->cached, cases[i].cached, "case %zu", i);
        cr_assert_eq(request->encoded[0] > 0, cases[i].encodes_first, "case %zu", i);
        cr_assert_eq(request->encoded[1] > 0, cases[i].encodes_second, "case %zu", i);
    }
    Order shorter = order_of('a', 'b');
    shorter.prompt_count = 90;
    Request *request = simulation_complete(simulation, shorter);
    cr_assert(request->cached == 80 && request->encoded[0] == 0 && request->encoded[1] > 0);
}

Test(images, a_stream_gets_a_token_between_short_turns_of_the_encoder) {
    Request *stream = simulation_submit(simulation, (Order){.prompt_count = 1, .max_tokens = 500});
    simulation_run(simulation, 2);
    Request *viewer = simulation_submit(simulation, order_of('a', 0));
    int32_t before = stream->output_count;
    while (viewer->admissions == 0) {
        cr_assert_eq(scheduler_stats(simulation->scheduler).load.running, 1);
        simulation_run(simulation, 1);
    }
    cr_assert_geq(stream->output_count - before, 40 * SIMULATION_ENCODING_COST / (128 / 4));
}

Test(images, encoding_is_charged_to_its_tenant) {
    for (int32_t i = 0; i < 400; i++) {
        Order viewer = order_of('a', 'b');
        viewer.uncached = true;
        simulation_submit(simulation, viewer);
        simulation_submit(simulation, (Order){.tenant = 1, .prompt_count = 400, .max_tokens = 2});
    }
    simulation_run(simulation, 1000);
    cr_assert(simulation->live[0] > 0 && simulation->live[1] > 0);
    cr_assert_float_eq((double)simulation->service[0] / simulation->service[1], 1, 0.02);
}

static void restart_for_whole_images(void) {
    stop();
    SchedulerLimits limits = {
        .rows = 64, .slots = 4, .block_size = 16, .block_count = 256, .given_rows = 64};
    simulation = simulation_create(limits, 1);
}

Test(images, a_step_ends_before_a_whole_one_that_does_not_fit) {
    restart_for_whole_images();
    Order order = order_of('a', 'b');
    order.has_whole_images = true;
    Request *request = simulation_submit(simulation, order);
    while (request->computed == 0) {
        simulation_run(simulation, 1);
    }
    cr_assert_eq(request->computed, 46);
}

Test(images, what_a_shift_leaves_of_a_whole_one_is_not_cached) {
    restart_for_whole_images();
    Order order = order_of('a', 0);
    order.has_whole_images = true;
    order.context = 112;
    order.keep = 16;
    order.max_tokens = 40;
    Request *request = simulation_submit(simulation, order);
    while (request->sequence->dropped == 0) {
        simulation_run(simulation, 1);
    }
    cr_assert_eq(sequence_cacheable(request->sequence), 3);
    simulation_cancel(simulation, request);
}

Test(images, a_cancel_ends_the_encoding) {
    Request *request = simulation_submit(simulation, order_of('a', 'b'));
    simulation_run(simulation, 1);
    cr_assert_eq(request->encoded[0], 128);
    simulation_cancel(simulation, request);
    cr_assert_not(simulation_step(simulation));
}
