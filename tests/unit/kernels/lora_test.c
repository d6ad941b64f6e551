// Rows of several adapters, and of none, in one batch.
#include <math.h>
#include <string.h>

#include "kernels/lora.h"
#include "tests/unit/kernels/rig.h"

enum {
    MOST_ROWS = 200,
    SEQUENCES = 72,
    MOST_BLOCKS = 2 * SEQUENCES,
    MOST_RANK = 70,
    SKIPPED_SAMPLES = 3,
    SHARED = -1, // As a rank: the part has the A of the one before.
};

static const int32_t ranks[][MATRIX_MAX_PARTS] = {
    {16, 16, 16},         {1, 0, 7},          {0, 0, 0},
    {20, SHARED, SHARED}, {0, MOST_RANK, 33}, {MOST_RANK, 8, 70},
};

// Sequences of one row, then prompts. A recorded size comes again with other adapters, or none.
typedef struct {
    int32_t decodes;
    int32_t prompts[3];
    int32_t adapters; // Of which each sequence takes one, or none.
} MixedStep;

static const MixedStep steps[] = {
    {1, {0}, 6},  {7, {0}, 0},  {8, {0}, 6},          {5, {0}, 1},       {66, {0}, 6},
    {72, {0}, 1}, {0, {33}, 6}, {9, {64, 2, 101}, 6}, {40, {31, 90}, 2}, {3, {20}, 0},
};

typedef enum {
    ENDS_PLAIN,
    ENDS_GATED,
    ENDS_RESIDUAL, // Of the samples' rows alone, if the others are dropped.
    ENDS_LOGITS,
} Ending;

typedef struct {
    Ending ending;
    MatrixShape matrix;
} AdaptedShape;

typedef struct {
    Rig *rig;
    const AdaptedShape *shape;
    Matrix *matrix;
    View input;
    View output;
    Format format; // Of the output.
    int32_t width; // Of the output.
} Adapted;

static float *random_factor(Rig *rig, int32_t rank, int32_t width, int32_t terms) {
    float most = exp2f(roundf(log2f(1.5f / sqrtf((float)terms))));
    return rig_uniform(rig, (size_t)rank * width, -most, most);
}

static void append_random(Rig *rig, const Matrix *matrix, const int32_t *own_ranks,
                          Bytes *adapter) {
    LoraFactors parts[MATRIX_MAX_PARTS] = {0};
    for (int32_t i = 0; i < matrix->part_count; i++) {
        bool shares = own_ranks[i] == SHARED;
        int32_t rank = parts[i].rank = shares ? parts[i - 1].rank : own_ranks[i];
        parts[i].a =
            shares ? parts[i - 1].a : random_factor(rig, rank, matrix->inputs, matrix->inputs);
        parts[i].b = random_factor(rig, rank, matrix->part_outputs[i], MAX(rank, 4));
    }
    lora_append(rig->instance, matrix, parts, adapter);
    for (int32_t i = 0; i < matrix->part_count; i++) {
        free(own_ranks[i] != SHARED ? (float *)parts[i].a : NULL);
        free((float *)parts[i].b);
    }
}

// Prepares the rig, with an adapter of these matrices for each row of `ranks`.
static void prepare(Rig *rig, StepLimits limits, const Matrix *matrices, int32_t count) {
    Instance *instance = rig->instance;
    size_t bytes = lora_empty_bytes(instance);
    for (int32_t i = 0; i < count; i++) {
        bytes += lora_matrix_bytes(instance, &matrices[i], MOST_RANK);
    }
    limits.rows = MOST_ROWS;
    limits.sequences = SEQUENCES;
    limits.adapters = COUNT_OF(ranks);
    limits.adapter_rank = MOST_RANK;
    limits.adapter_bytes = ROUND_UP(bytes, BACKEND_ALIGNMENT);
    rig_prepare(rig, limits, 1, MOST_BLOCKS);
    rig_spoil(rig, (View){(Buffer *)instance->adapter_pool, 0}, FORMAT_F32,
              limits.adapters * limits.adapter_bytes / sizeof(float));
    for (int32_t slot = 1; slot <= limits.adapters; slot++) {
        AUTO_FREE Bytes adapter = {0};
        lora_begin(instance, &adapter);
        for (int32_t i = 0; i < count; i++) {
            append_random(rig, &matrices[i], ranks[slot - 1], &adapter);
        }
        op_load_adapter(instance, slot, adapter.data, adapter.length);
    }
}

static Adapted adapted_create(Rig *rig, const AdaptedShape *shape) {
    Instance *instance = rig->instance;
    rig_random_matrix(rig, &(MatrixShape){.inputs = 8, .outputs = {8}}); // It has the first entry.
    Matrix *matrix = rig_random_matrix(rig, &shape->matrix);
    StepLimits limits = {
        .width = ROUND_UP(MAX(matrix->inputs, matrix->outputs), BACKEND_WIDTH_UNIT),
        .vocabulary = matrix->outputs,
        .logit_cap = shape->matrix.biased[0] ? 3 : 0,
    };
    prepare(rig, limits, matrix, 1);
    Adapted adapted = {
        rig,
        shape,
        matrix,
        .format = shape->ending <= ENDS_GATED ? instance->activation_format : FORMAT_F32,
        .width = matrix->outputs / (shape->ending == ENDS_GATED ? 2 : 1),
    };
    adapted.input =
        rig_allocate(rig, instance->activation_format, (size_t)MOST_ROWS * matrix->inputs);
    adapted.output = rig_allocate(rig, adapted.format, (size_t)MOST_ROWS * adapted.width);
    return adapted;
}

static void forward(void *context) {
    const Adapted *adapted = context;
    Instance *instance = adapted->rig->instance;
    if (adapted->shape->ending == ENDS_PLAIN) {
        op_project(instance, adapted->input, adapted->matrix, ACTIVATION_NONE, adapted->output);
    } else if (adapted->shape->ending == ENDS_GATED) {
        op_project_glu(instance, adapted->input, adapted->matrix, GLU_SWIGLU, adapted->output);
    } else if (adapted->shape->ending == ENDS_RESIDUAL) {
        size_t row_bytes = format_bytes(instance->activation_format, adapted->matrix->inputs);
        op_keep_sampled_rows(instance, &(ViewRows){adapted->input, row_bytes}, 1);
        op_project_residual(instance, adapted->input, adapted->matrix,
                            &(ResidualUpdate){adapted->output, .scale = 1});
    }
}

static void add_sequence(Batch *batch, int32_t rows, int32_t adapter) {
    static const int32_t null_blocks[MOST_ROWS] = {BACKEND_NULL_BLOCK};
    batch_add_sequence(batch, rows, rows, null_blocks);
    batch->sequences[batch->step.sequence_count - 1].adapter = adapter;
    batch_add_sample(batch, batch->step.row_count - 1);
}

// Returns what became of the rows, or of the samples from `first`.
static Numbers run_batch(Adapted *adapted, const Batch *batch, const float *inputs, int32_t first) {
    Rig *rig = adapted->rig;
    Ending ending = adapted->shape->ending;
    size_t rows = batch->step.row_count;
    size_t width = adapted->width;
    rig_upload(rig, adapted->input, rig->instance->activation_format, inputs,
               rows * adapted->matrix->inputs);
    rig_spoil(rig, adapted->output, adapted->format, rows * width);
    if (ending == ENDS_RESIDUAL) {
        AUTO_FREE float *zeros = memory_allocate(rows * width, sizeof *zeros);
        rig_upload(rig, adapted->output, FORMAT_F32, zeros, rows * width);
    }
    rig_plan(rig, batch);
    int32_t count = batch->step.sample_count - first;
    if (ending == ENDS_LOGITS) {
        op_project_logits(rig->instance, adapted->input, adapted->matrix, 0.75f, first, count,
                          adapted->output);
    } else {
        instance_run(rig->instance, forward, adapted);
    }
    rig_finish(rig);
    Numbers got = rig_download(rig, adapted->output, adapted->format, rows * width);
    bool keeps_all = rig->is_reference || rig->instance->device->options.disables_fusion ||
                     !step_drops_rows(&batch->step);
    for (int32_t i = 0; ending == ENDS_RESIDUAL && keeps_all && i < count; i++) {
        memmove(got.values + i * width, got.values + batch->samples[i].row * width,
                width * sizeof(float));
    }
    got.count = ending <= ENDS_GATED ? got.count : count * width;
    return got;
}

static void fill_batch(Rig *rig, const MixedStep *step, Batch *batch) {
    for (int32_t i = 0; i < step->decodes + (int32_t)COUNT_OF(step->prompts); i++) {
        int32_t rows = i < step->decodes ? 1 : step->prompts[i - step->decodes];
        int32_t adapter = i == 0 ? step->adapters : (int32_t)rig_random(rig, step->adapters + 1);
        if (rows > 0) {
            add_sequence(batch, rows, adapter);
        }
    }
}

static void mix(Rig *rig, const void *context) {
    const AdaptedShape *shape = context;
    Adapted adapted = adapted_create(rig, shape);
    // The product, the shrunk row and their sum are each rounded, and a GLU multiplies two sums.
    float tolerance =
        (shape->ending == ENDS_GATED ? 12 : 4) * rig_product_roundoff(rig, &shape->matrix);
    for (int32_t i = 0; i < (int32_t)COUNT_OF(steps); i++) {
        AUTO_FREE Batch *batch = memory_allocate(1, sizeof *batch);
        fill_batch(rig, &steps[i], batch);
        AUTO_FREE float *inputs = rig_inputs(rig, &shape->matrix, batch->step.row_count);
        bool skips = shape->ending == ENDS_LOGITS && batch->step.sample_count > SKIPPED_SAMPLES;
        Numbers got = run_batch(&adapted, batch, inputs, skips ? SKIPPED_SAMPLES : 0);
        char what[32];
        snprintf(what, sizeof what, "step %d", i);
        Check check = {what, i, .rows = (int32_t)got.count / adapted.width, .width = adapted.width,
                       .tolerance = tolerance};
        rig_check_numbers(rig, &check, got);
    }
}

// Each sequence's last row, alone, gives the bits that it gave among the others.
static void isolate(Rig *rig, const void *context) {
    const AdaptedShape *shape = context;
    Adapted adapted = adapted_create(rig, shape);
    AUTO_FREE Batch *batch = memory_allocate(1, sizeof *batch);
    for (int32_t i = 0; i < 2 * (int32_t)COUNT_OF(ranks) + 2; i++) {
        add_sequence(batch, i % 2 == 0 ? 1 : 2 * i, i / 2);
    }
    AUTO_FREE float *inputs = rig_inputs(rig, &shape->matrix, batch->step.row_count);
    Numbers together = run_batch(&adapted, batch, inputs, 0);
    for (int32_t i = 0; i < batch->step.sequence_count; i++) {
        AUTO_FREE Batch *single = memory_allocate(1, sizeof *single);
        add_sequence(single, 1, batch->sequences[i].adapter);
        size_t row = batch->samples[i].row;
        Numbers alone = run_batch(&adapted, single, inputs + row * shape->matrix.inputs, 0);
        size_t place = shape->ending <= ENDS_GATED ? row : (size_t)i;
        rig_expect_close(rig, "alone", alone,
                         (Numbers){together.values + place * adapted.width, alone.count},
                         adapted.width, 0);
        free(alone.values);
    }
    free(together.values);
}

typedef struct {
    Rig *rig;
    View input;
    const Matrix *matrix;
    Mla attention;
    View output;
} AdaptedMla;

static void attend(void *context) {
    const AdaptedMla *layer = context;
    op_attend_mla(layer->rig->instance, layer->input, layer->matrix, &layer->attention,
                  layer->output);
}

// Each head's two maps have adapters of their own.
static void mix_in_mla(Rig *rig, const void *unused) {
    enum {
        HEADS = 3,
        INPUTS = 24,
        LATENT = 72,
        SHARED_KEY = 8,
        OWN_KEY = 16,
        VALUE = 40
    };
    (void)unused;
    Format format = rig->instance->activation_format;
    MatrixShape shape = {
        .formats = {FORMAT_BF16}, INPUTS, {HEADS * (OWN_KEY + SHARED_KEY), LATENT + SHARED_KEY}};
    AdaptedMla layer = {rig, .matrix = rig_random_matrix(rig, &shape)};
    Mla *attention = &layer.attention;
    attention->key_maps =
        rig_random_group(rig, &(MatrixShape){.formats = {FORMAT_BF16}, OWN_KEY, {LATENT}}, HEADS);
    attention->value_maps =
        rig_random_group(rig, &(MatrixShape){.formats = {FORMAT_BF16}, LATENT, {VALUE}}, HEADS);
    attention->latent_norm = rig_random_norm(rig, LATENT);
    attention->scale = 0.1f;
    Matrix maps[2 * HEADS];
    for (int32_t i = 0; i < 2 * HEADS; i++) {
        maps[i] = matrix_member(i < HEADS ? attention->key_maps : attention->value_maps, i % HEADS);
    }
    AttentionSpec spec = {HEADS, 1, LATENT + SHARED_KEY, .latent_size = LATENT};
    prepare(rig,
            (StepLimits){.width = layer.matrix->outputs, .kv_format = format, .attention = &spec},
            maps, 2 * HEADS);
    layer.input = rig_allocate(rig, format, (size_t)MOST_ROWS * INPUTS);
    layer.output = rig_allocate(rig, format, (size_t)MOST_ROWS * HEADS * VALUE);
    for (int32_t i = 0; i < (int32_t)COUNT_OF(steps); i++) {
        AUTO_FREE Batch *batch = memory_allocate(1, sizeof *batch);
        fill_batch(rig, &steps[i], batch);
        rig->blocks_left = MOST_BLOCKS;
        for (int32_t j = 0; j < batch->step.sequence_count; j++) {
            batch->sequences[j].blocks[0] = rig_take_blocks(rig, batch->sequences[j].length);
        }
        int32_t rows = batch->step.row_count;
        AUTO_FREE float *inputs = rig_inputs(rig, &shape, rows);
        rig_upload(rig, layer.input, format, inputs, (size_t)rows * INPUTS);
        rig_plan(rig, batch);
        instance_run(rig->instance, attend, &layer);
        rig_finish(rig);
        rig_check(rig, &(Check){"the output", i, layer.output, format, rows, HEADS * VALUE,
                                12 * rig_roundoff(format)});
    }
}

static const AdaptedShape shapes[] = {
    {ENDS_PLAIN, {MATRIX_STACKED, {FORMAT_BF16}, 72, {584, 8, 40}, .biased = {true}}},
    {ENDS_PLAIN, {MATRIX_STACKED, {FORMAT_Q4_K, FORMAT_Q6_K}, 2304, {40, 24}, .biased = {false}}},
    {ENDS_PLAIN, {MATRIX_STACKED, {FORMAT_BF16}, 200, {13}, .biased = {false}}},
    {ENDS_GATED, {MATRIX_GATE_UP, {FORMAT_BF16}, 136, {296, 296}, .biased = {false}}},
    {ENDS_GATED, {MATRIX_GATE_UP, {FORMAT_BF16}, 2056, {24, 24}, .biased = {true, true}}},
    {ENDS_GATED, {MATRIX_GATE_UP, {FORMAT_Q8_0, FORMAT_Q4_0}, 96, {40, 40}, .biased = {false}}},
    {ENDS_RESIDUAL, {MATRIX_STACKED, {FORMAT_BF16}, 5128, {40}, .biased = {false}}},
    {ENDS_RESIDUAL, {MATRIX_STACKED, {FORMAT_BF16}, 256, {72}, .fp8 = {FP8_BY_OUTPUT}}},
    {ENDS_LOGITS, {MATRIX_STACKED, {FORMAT_BF16}, 72, {603}, .biased = {false}}},
    {ENDS_LOGITS, {MATRIX_STACKED, {FORMAT_BF16}, 1032, {20, 1}, .biased = {true}}},
};

static void run_shapes(RigRunner *runner, Scenario *scenario) {
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        runner(scenario, &shapes[i], "shape %zu", i);
    }
}

Test(lora, mixed_batches) {
    run_shapes(rig_run, mix);
}

Test(lora, a_row_does_not_depend_on_its_neighbours) {
    run_shapes(rig_tests_gpu() ? rig_run_deterministic : rig_run, isolate);
}

Test(lora, the_maps_of_latent_attention) {
    rig_run(mix_in_mla, NULL, "MLA");
}
