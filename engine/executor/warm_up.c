#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/executor/runner.h"

// Runs `count` sequences of `rows` rows each. They all live in the null block and the null slot.
static Status run_step(Runner *runner, int32_t count, int32_t rows, const StepSample *sample,
                       Error *error) {
    int32_t *zeros = memory_allocate((size_t)count * rows, sizeof *zeros);
    StepSequence *sequences = memory_allocate(count, sizeof *sequences);
    StepSample *samples = memory_allocate(count, sizeof *samples);
    AUTO_FREE StepPool *pools = memory_allocate(count, sizeof *pools);
    for (int32_t i = 0; i < count; i++) {
        pools[i] = (StepPool){i * rows, rows, i, .finishes = true};
        sequences[i] = (StepSequence){.first_row = i * rows, .row_count = rows, .length = rows};
        for (int32_t group = 0; group < runner->groups.count; group++) {
            sequences[i].blocks[group] = zeros;
        }
        samples[i] = *sample;
        samples[i].row = (i + 1) * rows - 1;
        samples[i].slot = i;
    }
    StepBatch batch = {
        .tokens = zeros,
        .sequences = sequences,
        .samples = samples,
        .bans = zeros,
        .row_count = count * rows,
        .sequence_count = count,
        .sample_count = count,
        .pools = pools,
        .pool_count = runner_pooler(runner) != NULL ? count : 0,
    };
    runner_plan(runner, &batch);
    runner_forward(runner);
    runner_sample(runner, count, NULL, 0);
    free(samples);
    free(sequences);
    free(zeros);
    const StepResult *results;
    return runner_wait(runner, &results, error);
}

Status runner_warm_up(Runner *runner, int32_t most_rows, Error *error) {
    const StepSample greedy = {
        .scored_token = STEP_NO_TOKEN,
        .top_logprobs = -1,
        .sampling = {.top_p = 1, .repetition_penalty = 1},
    };
    const StepSample filtered = {
        .scored_token = STEP_NO_TOKEN,
        .top_logprobs = 1,
        .sampling = {.temperature = 1, .top_p = 0.5f, .top_k = 2, .repetition_penalty = 1},
    };
    for (int32_t rows = MIN(MIN(runner->step_rows, most_rows), runner->max_model_len); rows > 1;
         rows /= 4) {
        TRY(run_step(runner, 1, rows, &filtered, error));
    }
    int32_t longest = MIN(BACKEND_QUERY_ROWS, runner->max_model_len);
    for (int32_t rows = longest; rows > 0 && shape_is_encoder(model_shape(runner->model));
         rows -= BACKEND_WIDTH_UNIT) {
        TRY(run_step(runner, 1, rows, &greedy, error));
    }
    for (int32_t count = runner->limits.sequences; count > 0; count /= 2) {
        TRY(run_step(runner, count, 1, &greedy, error));
    }
    return STATUS_OK;
}
