#include <criterion/criterion.h>

#include "tests/unit/scheduler/simulation.h"

enum {
    ROWS = 128,
};

static Simulation *simulation;

static void check_whole(void *context, const Plan *plan) {
    (void)context;
    for (int32_t i = 0; plan != NULL && i < plan->item_count; i++) {
        const PlanItem *item = &plan->items[i];
        cr_assert(item->start == 0 && item->end == item->sequence->prompt_count && item->is_last);
    }
}

static void do_nothing(void *context) {
    (void)context;
}

static void start(void) {
    static const Observer observer = {do_nothing, check_whole, NULL};
    SchedulerLimits limits = {
        .rows = ROWS, .slots = 32, .block_size = 16, .block_count = 4096, .is_encoder = true};
    simulation = simulation_create(limits, 2);
    simulation->observer = &observer;
}

static void stop(void) {
    simulation_free(simulation);
}

TestSuite(encoder, .timeout = 60, .init = start, .fini = stop);

static Request *submit(int32_t tenant, double weight, int32_t length) {
    return simulation_submit(simulation, (Order){tenant, .policy.weight = weight,
                                                 .prompt_count = length, .uncached = true});
}

Test(encoder, inputs_of_any_length_are_whole_and_computed_once) {
    int64_t tokens = 0;
    for (int32_t i = 0; i < 400; i++) {
        int32_t length = simulation_random(simulation, 1, i % 5 == 0 ? 3 * ROWS : 40);
        Request *request = submit(simulation_random(simulation, 0, 3), 1, length);
        if (i % 7 == 0) {
            simulation_cancel(simulation, request);
        } else {
            tokens += length;
        }
        if (i % 4 == 0) {
            simulation_step(simulation);
        }
    }
    simulation_drain(simulation);
    cr_assert_eq(simulation->rows, tokens);
}

// Long inputs are neither passed over for those that would fit, nor favoured for being whole.
Test(encoder, tokens_follow_the_weights_whatever_the_lengths) {
    for (int32_t i = 0; i < 2000; i++) {
        submit(0, 1, 10);
        submit(1, 1, i % 2 == 0 ? 200 : 100);
        submit(2, 2, 50);
    }
    simulation_run(simulation, 400);
    double each = (double)simulation->service[0];
    cr_assert(each > 5000);
    cr_assert_float_eq((double)simulation->service[1] / each, 1, 0.05);
    cr_assert_float_eq((double)simulation->service[2] / each, 2, 0.1);
}
