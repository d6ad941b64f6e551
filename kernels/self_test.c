#include "kernels/self_test.h"

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/ops.h"

enum {
    HEAD_SIZE = 64,
    VOCABULARY = 256,
    PROMPT = 40,
    BLOCK_SIZE = 16,
    BLOCKS = 4,
    SMALL_HIDDEN = 256,
    LARGE_HIDDEN = 3072,
    TIMED_DECODES = 8,
    TIMED_RUNS = 3,
};

// Logits have a deviation of 1. Rounding to bfloat16 moves the worst by about a tenth of this.
#define TOLERANCE 0.2f

typedef struct {
    Instance *instance;
    Matrix *table; // It is the head too.
    Matrix *qkv;
    Matrix *output;
    Matrix *gate_up;
    Matrix *down;
    ResidualUpdate update;
    Attention attention;
    View mixed;
    View logits;
} TrialLayer;

static void trial_close(TrialLayer *trial) {
    instance_close(trial->instance);
}

// Every backend that draws its random weights on the host draws the same.
static Status load_matrices(TrialLayer *trial, Format format, int32_t hidden, Error *error) {
    const struct {
        Matrix **matrix;
        MatrixKind kind;
        int32_t outputs;
        int32_t inputs;
    } shapes[] = {
        {&trial->table, MATRIX_STACKED, VOCABULARY, hidden},
        {&trial->qkv, MATRIX_STACKED, 2 * hidden, hidden},
        {&trial->output, MATRIX_STACKED, hidden, hidden},
        {&trial->gate_up, MATRIX_GATE_UP, 3 * hidden, hidden},
        {&trial->down, MATRIX_STACKED, hidden, 3 * hidden},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        MatrixPart part = {{"a random matrix", format, shapes[i].outputs, shapes[i].inputs, NULL},
                           .random_deviation = 1 / sqrtf((float)shapes[i].inputs)};
        TRY(instance_load_matrix(trial->instance, shapes[i].kind, (MatrixPart[]){part, part},
                                 shapes[i].kind == MATRIX_GATE_UP ? 2 : 1, shapes[i].matrix,
                                 error));
    }
    return STATUS_OK;
}

// Numbers that fall from 1 by `ratio`.
static Status upload_series(Instance *instance, int32_t count, float ratio, View *view,
                            Error *error) {
    AUTO_FREE float *values = memory_allocate(count, sizeof *values);
    for (int32_t i = 0; i < count; i++) {
        values[i] = powf(ratio, (float)i);
    }
    TRY(instance_allocate(instance, count * sizeof *values, view, error));
    instance_upload(instance, *view, values, count * sizeof *values);
    return STATUS_OK;
}

static Status trial_prepare(TrialLayer *trial, Format format, int32_t hidden, Error *error) {
    Instance *instance = trial->instance;
    int32_t heads = hidden / HEAD_SIZE;
    AttentionSpec spec = {heads, heads / 2, HEAD_SIZE, .rope = {.scale = 1, HEAD_SIZE / 2}};
    trial->update = (ResidualUpdate){.scale = 1, .norm.epsilon = 1e-6f};
    trial->attention.scale = 1 / sqrtf(HEAD_SIZE);
    TRY(load_matrices(trial, format, hidden, error));
    TRY(upload_series(instance, spec.rope.pairs, 0.75f, &spec.rope.frequencies, error));
    TRY(upload_series(instance, hidden, 1, &trial->update.norm.weight, error));
    StepLimits limits = {
        .rows = PROMPT,
        .sequences = 1,
        .length = BLOCKS * BLOCK_SIZE,
        .vocabulary = VOCABULARY,
        .width = 6 * hidden,
        .block_size = BLOCK_SIZE,
        .hidden = hidden,
        .kv_format = instance->default_kv_format,
        .attention = &spec,
        .attention_count = 1,
    };
    TRY(instance_prepare(instance, &limits, error));
    View *views[] = {&trial->update.residual, &trial->update.normed, &trial->attention.queries,
                     &trial->mixed, &trial->logits};
    for (size_t i = 0; i < COUNT_OF(views); i++) {
        TRY(instance_allocate(instance, sizeof(float) * PROMPT * 3 * hidden, views[i], error));
    }
    return instance_create_kv_pool(instance, 1, BLOCKS + 1, &(View){0}, error);
}

static void forward(void *context) {
    const TrialLayer *trial = context;
    Instance *instance = trial->instance;
    op_embed(instance, trial->table, &trial->update);
    op_project_qkv(instance, trial->update.normed, trial->qkv, &trial->attention);
    op_attend(instance, &trial->attention, trial->mixed);
    op_project_residual(instance, trial->mixed, trial->output, &trial->update);
    op_project_glu(instance, trial->update.normed, trial->gate_up, GLU_SWIGLU, trial->mixed);
    op_project_residual(instance, trial->mixed, trial->down, &trial->update);
}

// The prompt for a step of 0, and then its decodes. Gives the logits and the greedy choice.
static Status run_step(TrialLayer *trial, int32_t step, float *logits, int32_t *chosen,
                       Error *error) {
    static const int32_t blocks[BLOCKS] = {3, 1, 4, 2};
    Instance *instance = trial->instance;
    int32_t tokens[PROMPT];
    for (int32_t i = 0; i < PROMPT; i++) {
        tokens[i] = (step + 37 * i) % VOCABULARY;
    }
    int32_t rows = step == 0 ? PROMPT : 1;
    StepSequence sequence = {.row_count = rows, .length = PROMPT + step, .blocks = {blocks}};
    StepSample sample = {rows - 1, STEP_NO_TOKEN, -1,
                         .sampling = {.top_p = 1, .repetition_penalty = 1}};
    instance_plan(instance,
                  &(StepBatch){tokens, .sequences = &sequence, .samples = &sample,
                               .row_count = rows, .sequence_count = 1, .sample_count = 1});
    instance_run(instance, forward, trial);
    op_project_logits(instance, trial->update.normed, trial->table, 1, 0, 1, trial->logits);
    if (logits != NULL) {
        instance_download(instance, trial->logits, logits, VOCABULARY * sizeof *logits);
    }
    op_sample(instance, 0, 1, trial->logits);
    instance_fence(instance);
    const StepResult *results = NULL;
    TRY(instance_wait(instance, &results, error));
    *chosen = results[0].chosen.token;
    return STATUS_OK;
}

static Status compare_step(TrialLayer *own, TrialLayer *reference, int32_t step, Error *error) {
    float got[VOCABULARY];
    float wanted[VOCABULARY];
    int32_t chosen = 0;
    TRY(run_step(reference, step, wanted, &chosen, error));
    TRY(run_step(own, step, got, &chosen, error));
    int32_t best = 0;
    for (int32_t i = 0; i < VOCABULARY; i++) {
        if (!(fabsf(got[i] - wanted[i]) <= TOLERANCE)) {
            return error_set(error, STATUS_UNSUPPORTED, "a logit is %g, not %g", got[i], wanted[i]);
        }
        best = got[i] > got[best] ? i : best;
    }
    return chosen == best
               ? STATUS_OK
               : error_set(error, STATUS_UNSUPPORTED, "it chose token %d, not %d", chosen, best);
}

static Status compare(Device *device, Format format, Error *error) {
    Device *standard = device_open_reference();
    AUTO(trial_close) TrialLayer reference = {.instance = instance_open(standard, FORMAT_F32)};
    device_release(standard);
    AUTO(trial_close) TrialLayer own = {.instance = instance_open(device, format)};
    TRY(trial_prepare(&reference, format, SMALL_HIDDEN, error));
    TRY(trial_prepare(&own, format, SMALL_HIDDEN, error));
    TRY(compare_step(&own, &reference, 0, error));
    return compare_step(&own, &reference, 1, error);
}

Status self_test_results(Device *device, Error *error) {
    Status status = compare(device, FORMAT_F16, error);
    status = status == STATUS_OK ? compare(device, FORMAT_Q4_K, error) : status;
    return error_wrap(error, status, "%s failed its self-test", device->description);
}

// The best of a few runs, of which the first may compile.
static Status time_layer(Device *device, double *seconds, Error *error) {
    AUTO(trial_close) TrialLayer trial = {.instance = instance_open(device, FORMAT_BF16)};
    TRY(trial_prepare(&trial, FORMAT_Q4_K, LARGE_HIDDEN, error));
    *seconds = INFINITY;
    for (int32_t run = 0; run < TIMED_RUNS; run++) {
        double start = clock_seconds();
        for (int32_t step = 0; step <= TIMED_DECODES; step++) {
            TRY(run_step(&trial, step, NULL, &(int32_t){0}, error));
        }
        *seconds = fmin(*seconds, clock_seconds() - start);
    }
    return STATUS_OK;
}

Status self_test_speed(Device *device, Error *error) {
    double own = 0;
    double hosts = 0;
    Device *cpu = device_open_cpu(&device->options);
    Status status = time_layer(cpu, &hosts, error);
    device_release(cpu);
    status = status == STATUS_OK ? time_layer(device, &own, error) : status;
    if (status == STATUS_OK && own >= hosts) {
        status = error_set(error, STATUS_UNSUPPORTED, "it took %.0f ms, and the CPU %.0f",
                           1e3 * own, 1e3 * hosts);
    }
    return error_wrap(error, status, "%s failed its self-test of speed", device->description);
}
