// Prints a drafter's logits, for test_draft_logits.py. The prompt is computed in two chunks. Then
// step n drafts DEPTH tokens, and masks have the model accept n of them. Each step is planned as it
// would be with the one before in flight.
//
//     driver-drafts MODEL FLAG...
//
// Each line is a JSON list of integers or numbers: the tokens so far, then DEPTH of logits.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/executor/runner.h"
#include "kernels/backend.h"

enum {
    DEPTH = 3,
    PROMPT = 29,
    FIRST_CHUNK = 11,
    MOST_TOKENS = 48,
};

typedef struct {
    Runner runner;
    int32_t tokens[MOST_TOKENS];
    int32_t count;
    int32_t lag; // What the last step accepted.
} Probe;

static const InstanceOperations *inner;

static void print_logits(Instance *instance, View logits, int32_t width, View ids, int32_t index) {
    AUTO_FREE float *values = memory_allocate(width, sizeof *values);
    instance_download(instance, logits, values, width * sizeof *values);
    for (int32_t i = 0; i < width; i++) {
        printf("%c%.9g", i == 0 ? '[' : ',', values[i]);
    }
    puts("]");
    inner->draft(instance, logits, width, ids, index);
}

// Each of the first `accepted` masks allows only the draft token, and the rest all but that.
static uint32_t *force_acceptance(const Runner *runner, int32_t accepted) {
    size_t words = STEP_MASK_WORDS(runner->limits.vocabulary);
    uint32_t *masks = memory_allocate((1 + DEPTH) * words, sizeof *masks);
    const int32_t *drafts = instance_drafts(runner->instance, 0);
    for (int32_t i = 0; i <= DEPTH; i++) {
        int32_t token = i < DEPTH ? drafts[i] : 0;
        memset(masks + i * words, i < accepted ? 0 : 0xFF, words * sizeof *masks);
        masks[i * words + token / 32] ^= 1u << token % 32;
    }
    return masks;
}

// Of the tokens from `start` up to `end`.
static Status run_step(Probe *probe, int32_t start, int32_t end, int32_t drafts, int32_t accepted,
                       Error *error) {
    static const int32_t blocks[] = {3, 1, 2};
    Runner *runner = &probe->runner;
    int32_t rows = end - start + drafts;
    int32_t choices = end == probe->count ? 1 + drafts : 0;
    int32_t tokens[MOST_TOKENS];
    StepSample samples[1 + DEPTH];
    for (int32_t i = 0; i < rows; i++) {
        tokens[i] = start + i < end
                        ? probe->tokens[start + i]
                        : STEP_DRAFTED(runner->instance->limits.sequences, 0, start + i - end);
    }
    for (int32_t i = 0; i < choices; i++) {
        samples[i] = (StepSample){rows - choices + i,
                                  STEP_NO_TOKEN,
                                  -1,
                                  .has_mask = drafts > 0,
                                  .mask_index = i,
                                  .sampling = {.top_p = 1, .repetition_penalty = 1}};
        samples[i].draft_token = i < drafts ? tokens[1 + i] : 0;
    }
    StepSequence sequence = {0, rows, end + drafts - probe->lag, {blocks}, 1, .slack = probe->lag};
    StepSpeculation speculation = {0,
                                   drafts,
                                   choices > 0 ? 0 : STEP_NO_SAMPLE,
                                   probe->tokens[end],
                                   1 + runner->state_slots,
                                   .lags = probe->lag > 0};
    runner_plan(runner, &(StepBatch){tokens, NULL, &sequence, samples, .row_count = rows,
                                     .sequence_count = 1, .sample_count = choices,
                                     .speculation = &speculation, .verifies = drafts > 0});
    runner_forward(runner);
    AUTO_FREE uint32_t *masks = drafts > 0 ? force_acceptance(runner, accepted) : NULL;
    runner_sample(runner, choices, masks, drafts > 0 ? choices : 0);
    const StepResult *results;
    TRY(runner_wait(runner, &results, error));
    for (int32_t i = 0; i <= accepted && i < choices; i++) {
        INVARIANT(i == drafts || results[i].is_accepted == (i < accepted));
        probe->tokens[probe->count++] = results[i].chosen.token;
    }
    probe->lag = accepted;
    return STATUS_OK;
}

static Status run(Probe *probe, const Settings *settings, Error *error) {
    Runner *runner = &probe->runner;
    TRY(runner_open(runner, settings->model, settings, error));
    TRY(runner_load(runner, settings, error));
    INVARIANT(runner->drafter != NULL);
    static InstanceOperations operations;
    inner = runner->instance->operations;
    operations = *inner;
    operations.draft = print_logits;
    runner->instance->operations = &operations;
    for (; probe->count < PROMPT; probe->count++) {
        probe->tokens[probe->count] = (probe->count * 37 + 5) % runner->limits.vocabulary;
    }
    TRY(run_step(probe, 0, FIRST_CHUNK, 0, 0, error));
    TRY(run_step(probe, FIRST_CHUNK, PROMPT, 0, 0, error));
    for (int32_t step = 0; step <= DEPTH + 1; step++) {
        for (int32_t i = 0; i < probe->count; i++) {
            printf("%c%d", i == 0 ? '[' : ',', probe->tokens[i]);
        }
        puts("]");
        TRY(run_step(probe, probe->count - 1, probe->count, DEPTH, step % (DEPTH + 1), error));
    }
    return STATUS_OK;
}

int main(int count, char **arguments) {
    Settings settings;
    Probe probe = {0};
    Error error;
    INVARIANT(count > 1);
    Status status = settings_read(arguments + 1, (char *[]){NULL}, &settings, &error);
    if (status == STATUS_OK) {
        status = run(&probe, &settings, &error);
    }
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    runner_close(&probe.runner);
    settings_free(&settings);
    return status != STATUS_OK;
}
