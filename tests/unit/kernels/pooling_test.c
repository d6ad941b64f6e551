// What a text encoder and a pooling model ask: attention over whole sequences, post norms, learned
// positions, and pooling with its head.
#include <math.h>
#include <string.h>

#include "tests/unit/kernels/rig.h"

enum {
    MOST_SEQUENCES = 12,
    TABLE_ROWS = 50,
};

// Each list of lengths ends with a 0. On a GPU, the last two replay what the first two record.
static const int32_t BATCHES[][MOST_SEQUENCES] = {
    {5}, {50}, {64, 1, 130, 17, 128, 2, 65, 3, 3, 7}, {300, 129}, {1, 1, 1}, {20, 1, 33},
};

typedef struct {
    Rig *rig;
    const Matrix *matrix;
    View input;
    View output;
    EncoderAttention attention;
    ResidualUpdate update;
    View positions;
} Pass;

static Batch *batch_of(const int32_t *lengths) {
    Batch *batch = memory_allocate(1, sizeof *batch);
    for (; *lengths > 0; lengths++) {
        batch_add_sequence(batch, *lengths, *lengths, NULL);
    }
    return batch;
}

static void run_step(Pass *pass, ForwardPass *forward, const Batch *batch) {
    rig_plan(pass->rig, batch);
    instance_run(pass->rig->instance, forward, pass);
    rig_finish(pass->rig);
}

static void upload_inputs(Rig *rig, View view, const MatrixShape *shape, int32_t rows) {
    float *inputs = rig_inputs(rig, shape, rows);
    rig_upload(rig, view, rig->instance->activation_format, inputs, (size_t)rows * shape->inputs);
    free(inputs);
}

typedef struct {
    int32_t heads;
    int32_t head_size;
    int32_t window;
    bool has_rope;
    int32_t inputs;
} AttentionCase;

static void attend_pass(void *context) {
    const Pass *pass = context;
    op_attend_encoder(pass->rig->instance, pass->input, pass->matrix, &pass->attention,
                      pass->output);
}

static Pass prepare_attention(Rig *rig, const AttentionCase *shape, MatrixShape *matrix) {
    int32_t width = shape->heads * shape->head_size;
    *matrix = (MatrixShape){ALL_IN(FORMAT_BF16), .inputs = shape->inputs,
                            .outputs = {width, width, width}, .biased = {true, true, true}};
    Pass pass = {rig, .matrix = rig_random_matrix(rig, matrix)};
    rig_prepare(rig,
                (StepLimits){.rows = 512,
                             .width = MAX(3 * width, shape->inputs),
                             .encoder_head_size = shape->head_size},
                0, 0);
    Format format = rig->instance->activation_format;
    pass.input = rig_allocate(rig, format, (size_t)rig->limits.rows * shape->inputs);
    pass.output = rig_allocate(rig, format, (size_t)rig->limits.rows * width);
    pass.attention = (EncoderAttention){shape->heads, shape->head_size, shape->window,
                                        .scale = 1.5f / sqrtf((float)shape->head_size)};
    if (shape->has_rope) {
        pass.attention.rope = rig_rope(rig, shape->head_size, 1);
    }
    return pass;
}

static void attend(Rig *rig, const void *argument) {
    MatrixShape matrix;
    Pass pass = prepare_attention(rig, argument, &matrix);
    Format format = rig->instance->activation_format;
    for (int32_t i = 0; i < (int32_t)COUNT_OF(BATCHES); i++) {
        AUTO_FREE Batch *batch = batch_of(BATCHES[i]);
        int32_t rows = batch->step.row_count;
        rig_spoil(rig, pass.output, format, (size_t)rows * matrix.outputs[0]);
        upload_inputs(rig, pass.input, &matrix, rows);
        run_step(&pass, attend_pass, batch);
        // Queries, keys, values, weights and the output are each rounded, and scores magnify that.
        rig_check(rig, &(Check){"the output", i, pass.output, format, rows, matrix.outputs[0],
                                8 * rig_roundoff(format)});
    }
}

Test(text_encoder, attention_sees_both_ways) {
    static const AttentionCase cases[] = {
        {3, 64, 0, false, 32},  {2, 32, 0, false, 32},  {2, 64, 65, true, 32},
        {1, 128, 0, true, 32},  {3, 24, 1, false, 520}, {2, 8, 9, true, 32},
        {1, 80, 70, false, 32},
    };
    for (const AttentionCase *each = cases; each < cases + COUNT_OF(cases); each++) {
        rig_run(attend, each, "%d heads of %d, window %d", each->heads, each->head_size,
                each->window);
    }
}

// The second sequence comes alone, and then between two whose rows are all NaN.
static void attend_among_nans(Rig *rig, const void *argument) {
    MatrixShape matrix;
    Pass pass = prepare_attention(rig, argument, &matrix);
    Format format = rig->instance->activation_format;
    static const int32_t lengths[] = {27, 150, 40, 0};
    size_t count = (size_t)lengths[1] * matrix.outputs[0];
    AUTO_FREE float *inputs = rig_inputs(rig, &matrix, lengths[1]);
    Numbers outputs[2];
    for (int32_t is_among = 0; is_among < 2; is_among++) {
        AUTO_FREE Batch *batch = batch_of(is_among ? lengths : (int32_t[]){lengths[1], 0});
        size_t before = is_among ? lengths[0] : 0;
        View input = {pass.input.buffer,
                      pass.input.offset + format_bytes(format, before * matrix.inputs)};
        View output = {pass.output.buffer,
                       pass.output.offset + format_bytes(format, before * matrix.outputs[0])};
        rig_spoil(rig, pass.input, format, (size_t)rig->limits.rows * matrix.inputs);
        rig_upload(rig, input, format, inputs, (size_t)lengths[1] * matrix.inputs);
        run_step(&pass, attend_pass, batch);
        outputs[is_among] = rig_download(rig, output, format, count);
    }
    rig_expect_close(rig, "among others", outputs[1], outputs[0], matrix.outputs[0], 0);
    free(outputs[0].values);
    free(outputs[1].values);
}

Test(text_encoder, a_sequence_does_not_depend_on_its_neighbours) {
    rig_run_deterministic(attend_among_nans, &(AttentionCase){2, 64, 0, true, 64}, "no window");
    rig_run_deterministic(attend_among_nans, &(AttentionCase){2, 24, 20, false, 64}, "a window");
}

typedef struct {
    MatrixShape matrix;
    bool embeds;
    bool has_positions;
} NormCase;

static void post_norm_pass(void *context) {
    const Pass *pass = context;
    Instance *instance = pass->rig->instance;
    if (pass->input.buffer != NULL) {
        op_project_residual(instance, pass->input, pass->matrix, &pass->update);
    } else if (pass->positions.buffer != NULL) {
        op_embed_placed(instance, pass->matrix, pass->positions, &pass->update);
    } else {
        op_embed(instance, pass->matrix, &pass->update);
    }
}

static void post_norm(Rig *rig, const void *argument) {
    const NormCase *shape = argument;
    int32_t inputs = shape->matrix.inputs;
    int32_t hidden = shape->embeds ? inputs : shape->matrix.outputs[0];
    Pass pass = {rig, .matrix = rig_random_matrix(rig, &shape->matrix)};
    rig_prepare(rig, (StepLimits){.rows = 512, .width = MAX(inputs, hidden), .hidden = hidden}, 0,
                0);
    Format format = rig->instance->activation_format;
    pass.update = rig_random_update(rig, hidden, NORM_LAYER);
    pass.update.norm.is_post = true;
    pass.input = shape->embeds ? (View){0} : rig_allocate(rig, format, (size_t)512 * inputs);
    if (shape->has_positions) {
        pass.positions = rig_random_floats(rig, (size_t)TABLE_ROWS * hidden, -0.5f, 2);
    }
    for (int32_t i = 0; i < (int32_t)COUNT_OF(BATCHES); i++) {
        AUTO_FREE Batch *batch = batch_of(BATCHES[i]);
        int32_t rows = batch->step.row_count;
        AUTO_FREE StepPlace *places = memory_allocate(rows, sizeof *places);
        for (int32_t row = 0; row < rows; row++) {
            batch->tokens[row] = (int32_t)rig_random(rig, TABLE_ROWS);
            places[row] = step_text_place((int32_t)rig_random(rig, TABLE_ROWS));
        }
        batch->step.places = places;
        if (!shape->embeds) {
            AUTO_FREE float *residual = rig_uniform(rig, (size_t)rows * hidden, -0.5f, 2);
            rig_upload(rig, pass.update.residual, FORMAT_F32, residual, (size_t)rows * hidden);
            upload_inputs(rig, pass.input, &shape->matrix, rows);
        }
        run_step(&pass, post_norm_pass, batch);
        float tolerance = 3 * rig_product_roundoff(rig, &shape->matrix);
        rig_check(rig, &(Check){"the residual", 2 * i, pass.update.residual, FORMAT_F32, rows,
                                hidden, tolerance});
        rig_check(rig, &(Check){"normed", 2 * i + 1, pass.update.normed, format, rows, hidden,
                                tolerance});
    }
}

Test(text_encoder, a_post_norm_replaces_the_residual) {
    static const NormCase cases[] = {
        {.matrix = {ALL_IN(FORMAT_BF16), 32, {776}, {true}}},
        {.matrix = {ALL_IN(FORMAT_BF16), 1024, {24}, {true}}},
        {.matrix = {ALL_IN(FORMAT_BF16), 776, {TABLE_ROWS}}, .embeds = true},
        {.matrix = {ALL_IN(FORMAT_BF16), 40, {TABLE_ROWS}}, .embeds = true, .has_positions = true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rig_run(post_norm, &cases[i], "case %zu", i);
    }
}

typedef struct {
    int32_t hidden;
    bool takes_max;
    int32_t layer_count;
    int32_t outputs[POOLING_MAX_LAYERS];
} PoolCase;

static PoolingHead random_head(Rig *rig, const PoolCase *shape) {
    static const DenseActivation activations[] = {DENSE_TANH, DENSE_GELU, DENSE_RELU, DENSE_SILU};
    PoolingHead head = {shape->takes_max, .layer_count = shape->layer_count};
    head.earlier = rig_allocate(rig, FORMAT_F32, (size_t)rig->limits.sequences * shape->hidden);
    for (int32_t i = 0; i < shape->layer_count; i++) {
        int32_t inputs = i > 0 ? shape->outputs[i - 1] : shape->hidden;
        int32_t outputs = shape->outputs[i];
        float size = 2 / sqrtf((float)inputs);
        DenseLayer *layer = &head.layers[i];
        *layer = (DenseLayer){rig_random_floats(rig, (size_t)outputs * inputs, -size, size),
                              .outputs = outputs, .activation = activations[i]};
        layer->bias = i != 2 ? rig_random_floats(rig, outputs, -0.5f, 0.5f) : (View){0};
        if (i == 1) {
            layer->norm = rig_random_norm(rig, outputs);
            layer->norm.bias = rig_random_floats(rig, outputs, -0.5f, 0.5f);
        }
    }
    return head;
}

// Slots 1 and 6 have rows in both steps, and 4 finishes with none in the second. Slot 2 is reused.
static void pool(Rig *rig, const void *argument) {
    static const StepPool steps[2][5] = {
        {{0, 1, 2, 0, true},
         {1, 70, 1, 0, false},
         {80, 1, 4, 0, false},
         {90, 0, 6, 0, false},
         {90, 110, 0, 0, true}},
        {{3, 20, 1, 70, true},
         {30, 0, 4, 1, true},
         {30, 9, 6, 0, true},
         {40, 2, 2, 0, true},
         {50, 5, 3, 0, false}},
    };
    const PoolCase *shape = argument;
    int32_t width = shape->layer_count > 0 ? shape->outputs[shape->layer_count - 1] : shape->hidden;
    rig_prepare(
        rig,
        (StepLimits){.rows = 200, .sequences = 8, .hidden = shape->hidden, .pooled_width = width},
        0, 0);
    Format format = rig->instance->activation_format;
    PoolingHead head = random_head(rig, shape);
    size_t count = (size_t)rig->limits.rows * shape->hidden;
    View input = rig_allocate(rig, format, count);
    for (int32_t step = 0; step < 2; step++) {
        AUTO_FREE float *rows = rig_uniform(rig, count, -2, 1);
        AUTO_FREE Batch *batch = batch_of((int32_t[]){40, 40, 40, 40, 40, 0});
        batch->step.pools = steps[step];
        batch->step.pool_count = COUNT_OF(steps[step]);
        rig_upload(rig, input, format, rows, count);
        rig_plan(rig, batch);
        op_pool(rig->instance, input, &head);
        rig_finish(rig);
        for (int32_t i = 0; i < batch->step.pool_count; i++) {
            if (steps[step][i].finishes) {
                float *vector =
                    memory_copy(rig->instance->pooled + i * width, width, sizeof(float));
                Check check = {"a vector", 8 * step + i, .width = width,
                               .tolerance = 4 * rig_roundoff(FORMAT_F32)};
                rig_check_numbers(rig, &check, (Numbers){vector, width});
            }
        }
    }
}

Test(pooling, takes_rows_over_several_steps_and_runs_a_head) {
    static const PoolCase cases[] = {
        {.hidden = 768},
        {.hidden = 24, .takes_max = true},
        {.hidden = POOLING_MAX_WIDTH, false, 1, {3}},
        {.hidden = 72, true, 4, {40, 1100, 33, 1}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rig_run(pool, &cases[i], "case %zu", i);
    }
}
