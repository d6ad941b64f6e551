// What an image's encoder asks, and a model's second device: given rows, LayerNorm, no norm at
// all, products with an activation, and attention that sees ahead.
#include <math.h>
#include <string.h>

#include "tests/unit/kernels/replay.h"

enum {
    VOCABULARY = 50,
    LENGTH = 13, // Of the texts of operations that have no memory.
};

typedef struct {
    MatrixShape matrix; // An operation that takes none has rows of its inputs.
    NormKind norm;
    Activation activation;
    bool has_table;
    bool is_clipped;
    bool in_place;
    bool norms_heads;
    int32_t heads;
    int32_t length; // Of an image.
} EncoderShape;

typedef struct {
    Rig *rig;
    const EncoderShape *shape;
    Matrix *matrix;
    View input;
    View output;
    ResidualUpdate update;
    Attention attention;
    float *embeddings; // [place][hidden]
    float *given;      // [rows][hidden]
} Layer;

static int32_t outputs_of(const MatrixShape *shape) {
    return shape->outputs[0] + shape->outputs[1] + shape->outputs[2];
}

// Its bounds are of other sizes on each side and in each part, and cut off many numbers.
static Matrix *matrix_of(Rig *rig, const EncoderShape *shape) {
    Matrix *matrix = rig_random_matrix(rig, &shape->matrix);
    int32_t parts = shape->is_clipped ? outputs_of(&shape->matrix) / shape->matrix.outputs[0] : 0;
    matrix->clipping =
        (Clipping){parts, {-0.5f, 0.75f}, {{-0.25f, 0.5f}, {-0.75f, 0.125f}, {0, 0.375f}}};
    return matrix;
}

static Replay *replay_of(Layer *layer, ForwardPass *pass, StepLimits limits) {
    const EncoderShape *shape = layer->shape;
    limits.width = MAX(shape->matrix.inputs, outputs_of(&shape->matrix));
    Replay *replay = replay_create(layer->rig, limits, shape->heads > 0,
                                   shape->heads > 0 ? shape->length : LENGTH);
    replay->pass = pass;
    replay->context = layer;
    return replay;
}

static void add_output(Replay *replay, View view, int32_t width, float tolerance) {
    replay_add_output(replay, (ReplayedRows){view, replay->rig->instance->activation_format, width,
                                             .name = "the output", .tolerance = tolerance});
}

// Far enough from a mean of 0 that LayerNorm cannot pass for RMSNorm.
static float *lopsided_rows(Replay *replay, int32_t width) {
    return rig_uniform(replay->rig, (size_t)replay->places * width, -0.5f, 2);
}

static void add_update(Replay *replay, Layer *layer, int32_t hidden, float tolerance) {
    Rig *rig = layer->rig;
    layer->update = rig_random_update(rig, hidden, layer->shape->norm);
    replay_add_update(replay, &layer->update, hidden, tolerance);
    if (layer->shape->norm == NORM_ABSENT) {
        replay_add_input(replay, layer->update.normed, rig->instance->activation_format, hidden,
                         lopsided_rows(replay, hidden));
    }
}

static void embed_pass(void *context) {
    const Layer *layer = context;
    op_embed(layer->rig->instance, layer->matrix, &layer->update);
    op_add_given(layer->rig->instance, 0, layer->update.residual);
}

// The given rows lie in the opposite order to the rows that take them.
static void give_rows(Replay *replay) {
    const Layer *layer = replay->context;
    Batch *batch = &replay->batch;
    size_t hidden = layer->shape->matrix.inputs;
    batch->step.given = layer->given;
    for (int32_t row = batch->step.row_count - 1; row >= 0; row--) {
        int32_t place = replay->row_places[row];
        if (layer->shape->has_table && place % 3 == 1) {
            batch->tokens[row] = place;
            continue;
        }
        float *given = layer->given + batch->step.given_count * hidden;
        for (size_t i = 0; i < hidden; i++) {
            given[i] = place < 0 ? NAN : layer->embeddings[place * hidden + i];
        }
        batch->tokens[row] = STEP_GIVEN_ROW(batch->step.given_count++);
    }
}

static void embed(Rig *rig, const void *argument) {
    const EncoderShape *shape = argument;
    int32_t hidden = shape->matrix.inputs;
    Layer layer = {rig, shape,
                   .matrix = shape->has_table ? rig_random_matrix(rig, &shape->matrix) : NULL};
    Replay *replay =
        replay_of(&layer, embed_pass,
                  (StepLimits){.vocabulary = VOCABULARY, .hidden = hidden, .given_rows = 1});
    replay->before_plan = give_rows;
    layer.given = memory_allocate((size_t)rig->limits.rows * hidden, sizeof(float));
    layer.embeddings = lopsided_rows(replay, hidden);
    for (int32_t i = 0; i < replay->places * hidden; i++) {
        layer.embeddings[i] *= (float)M_SQRT1_2; // So that they need all of float32's bits.
    }
    add_update(replay, &layer, hidden, 2 * rig_product_roundoff(rig, &shape->matrix));
    if (!shape->has_table) {
        replay->outputs[0].tolerance = 0;
    }
    layer.update.scale = sqrtf((float)hidden);
    replay_perform(replay);
    free(layer.given);
    free(layer.embeddings);
}

static void project_residual_pass(void *context) {
    const Layer *layer = context;
    op_project_residual(layer->rig->instance, layer->input, layer->matrix, &layer->update);
}

static void project_residual(Rig *rig, const void *argument) {
    const EncoderShape *shape = argument;
    int32_t hidden = outputs_of(&shape->matrix);
    Layer layer = {rig, shape, .matrix = matrix_of(rig, shape)};
    Replay *replay = replay_of(&layer, project_residual_pass, (StepLimits){0});
    layer.input = replay_add_inputs_of(replay, &shape->matrix);
    add_update(replay, &layer, hidden, 2 * rig_product_roundoff(rig, &shape->matrix));
    replay_add_input(replay, layer.update.residual, FORMAT_F32, hidden,
                     lopsided_rows(replay, hidden));
    replay_perform(replay);
}

static void project_pass(void *context) {
    const Layer *layer = context;
    op_project(layer->rig->instance, layer->input, layer->matrix, layer->shape->activation,
               layer->output);
}

static void project(Rig *rig, const void *argument) {
    const EncoderShape *shape = argument;
    int32_t width = outputs_of(&shape->matrix);
    Layer layer = {rig, shape, .matrix = rig_random_matrix(rig, &shape->matrix)};
    Replay *replay = replay_of(&layer, project_pass, (StepLimits){0});
    layer.input = replay_add_inputs_of(replay, &shape->matrix);
    layer.output = replay_allocate(replay, width);
    // A product's tolerance, and the rounding after the activation.
    add_output(replay, layer.output, width, 3 * rig_product_roundoff(rig, &shape->matrix));
    replay_perform(replay);
}

static void glu_pass(void *context) {
    const Layer *layer = context;
    op_project_glu(layer->rig->instance, layer->input, layer->matrix, GLU_GEGLU, layer->output);
}

static void project_glu(Rig *rig, const void *argument) {
    const EncoderShape *shape = argument;
    int32_t width = shape->matrix.outputs[0];
    Layer layer = {rig, shape, .matrix = matrix_of(rig, shape)};
    Replay *replay = replay_of(&layer, glu_pass, (StepLimits){0});
    layer.input = replay_add_inputs_of(replay, &shape->matrix);
    layer.output = replay_allocate(replay, width);
    add_output(replay, layer.output, width, 3 * rig_product_roundoff(rig, &shape->matrix));
    replay_perform(replay);
}

static void normalize_pass(void *context) {
    const Layer *layer = context;
    op_normalize(layer->rig->instance, layer->input, layer->rig->instance->activation_format,
                 layer->shape->matrix.inputs, &layer->update.norm, layer->output);
}

static void normalize(Rig *rig, const void *argument) {
    const EncoderShape *shape = argument;
    Format format = rig->instance->activation_format;
    int32_t width = shape->matrix.inputs;
    Layer layer = {rig, .shape = shape};
    Replay *replay = replay_of(&layer, normalize_pass, (StepLimits){0});
    layer.update = rig_random_update(rig, width, shape->norm);
    layer.input = replay_allocate(replay, width);
    layer.output = shape->in_place ? layer.input : layer.update.normed;
    replay_add_input(replay, layer.input, format, width, lopsided_rows(replay, width));
    add_output(replay, layer.output, width, 2 * rig_roundoff(format));
    replay_perform(replay);
}

static void attend_pass(void *context) {
    const Layer *layer = context;
    op_project_qkv(layer->rig->instance, layer->input, layer->matrix, &layer->attention);
    op_attend(layer->rig->instance, &layer->attention, layer->output);
}

// An image is always whole. Each comes alone, then after others and among them.
static void attend(Rig *rig, const void *argument) {
    const EncoderShape *shape = argument;
    int32_t width = shape->matrix.outputs[0];
    Layer layer = {rig, shape, .matrix = matrix_of(rig, shape)};
    AttentionSpec spec = {shape->heads, shape->heads, .head_size = width / shape->heads};
    StepLimits limits = {
        .attention = &spec, .block_size = 32, .kv_format = rig->instance->activation_format};
    Replay *replay = replay_of(&layer, attend_pass, limits);
    layer.input = replay_add_inputs_of(replay, &shape->matrix);
    layer.attention = (Attention){.queries = replay_allocate(replay, width),
                                  .scale = 1 / sqrtf((float)spec.head_size),
                                  .is_bidirectional = true};
    layer.output = replay_allocate(replay, width);
    if (shape->norms_heads) {
        layer.attention.query_norm = rig_random_norm(rig, spec.head_size);
        layer.attention.key_norm = rig_random_norm(rig, spec.head_size);
    }
    add_output(replay, layer.output, width, 10 * rig_attention_roundoff(rig));
    bool goes_on = replay_begin(replay);
    for (int32_t step = 0; goes_on && step < 3; step++) {
        for (int32_t stream = 0; stream < 3; stream++) {
            replay_restart(replay, stream, (stream + step + 1) % (REPLAY_TEXTS + 1));
            replay_add_rows(replay, stream, shape->length);
        }
        replay_step(replay, "three pictures");
    }
    replay_destroy(replay);
}

#define RUN_SHAPES(run, scenario, shapes)                                                          \
    run_shapes(run, scenario, #scenario, shapes, COUNT_OF(shapes))

static void run_shapes(RigRunner *run, Scenario *scenario, const char *name,
                       const EncoderShape *shapes, size_t count) {
    for (const EncoderShape *shape = shapes; shape < shapes + count; shape++) {
        const MatrixShape *matrix = &shape->matrix;
        run(scenario, shape, "%s, case %td: %s [%d][%d], FP8 kind %d, norm kind %d, activation %d",
            name, shape - shapes, format_name(matrix->formats[0]), outputs_of(matrix),
            matrix->inputs, matrix->fp8[0], shape->norm, shape->activation);
    }
}

#define PLAIN(format, rows, columns)                                                               \
    .matrix = {.formats = {format}, .inputs = columns, .outputs = {rows}}
#define BIASED(format, rows, columns)                                                              \
    .matrix = {.formats = {format}, .inputs = columns, .outputs = {rows}, .biased = {true}}
#define QKV(width, columns)                                                                        \
    .matrix = {.formats = {FORMAT_BF16},                                                           \
               .inputs = columns,                                                                  \
               .outputs = {width, width, width},                                                   \
               .biased = {true, true, true}}

Test(encoder, given_rows) {
    static const EncoderShape shapes[] = {
        {PLAIN(FORMAT_BF16, VOCABULARY, 72), .has_table = true},
        {PLAIN(FORMAT_Q4_0, VOCABULARY, 96), .has_table = true, .norm = NORM_LAYER},
        {PLAIN(FORMAT_F32, 0, 8), .norm = NORM_ABSENT},
        {PLAIN(FORMAT_F32, 0, 200), .norm = NORM_LAYER},
    };
    RUN_SHAPES(rig_run, embed, shapes);
}

Test(encoder, norms) {
    static const EncoderShape updates[] = {
        {BIASED(FORMAT_BF16, 72, 40), .norm = NORM_LAYER},
        {PLAIN(FORMAT_Q8_0, 8, 64), .norm = NORM_LAYER},
        {BIASED(FORMAT_F16, 40, 24), .norm = NORM_ABSENT},
        {PLAIN(FORMAT_Q4_0, 64, 32), .norm = NORM_ABSENT},
    };
    RUN_SHAPES(rig_run, project_residual, updates);
    static const EncoderShape alone[] = {
        {PLAIN(FORMAT_F32, 0, 8), .norm = NORM_LAYER},
        {PLAIN(FORMAT_F32, 0, 72), .norm = NORM_RMS, .in_place = true},
        {PLAIN(FORMAT_F32, 0, 200), .norm = NORM_LAYER, .in_place = true},
    };
    RUN_SHAPES(rig_run, normalize, alone);
}

Test(encoder, clipping) {
    static const EncoderShape updates[] = {
        {PLAIN(FORMAT_BF16, 72, 2048), .norm = NORM_RMS, .is_clipped = true},
    };
    RUN_SHAPES(rig_run, project_residual, updates);
    static const EncoderShape gated[] = {
        {{.kind = MATRIX_GATE_UP, .formats = {FORMAT_BF16}, .inputs = 48, .outputs = {104, 104}},
         .is_clipped = true},
    };
    RUN_SHAPES(rig_run, project_glu, gated);
    static const EncoderShape attending[] = {
        {QKV(48, 40), .is_clipped = true, .norms_heads = true, .heads = 2, .length = 21},
    };
    RUN_SHAPES(rig_run, attend, attending);
}

Test(encoder, activations) {
    static const EncoderShape shapes[] = {
        {PLAIN(FORMAT_F32, 8, 8), .activation = ACTIVATION_NONE},
        {BIASED(FORMAT_BF16, 104, 40), .activation = ACTIVATION_GELU},
        {BIASED(FORMAT_F16, 72, 24), .activation = ACTIVATION_GELU_TANH},
        {PLAIN(FORMAT_BF16, 40, 24), .activation = ACTIVATION_RELU2},
        {{.formats = {FORMAT_Q4_0, FORMAT_BF16, FORMAT_Q8_0}, .inputs = 64, .outputs = {40, 8, 16}},
         .activation = ACTIVATION_NONE},
        {{.formats = {FORMAT_BF16},
          .inputs = 32,
          .outputs = {48},
          .biased = {true},
          .fp8 = {FP8_BY_OUTPUT}},
         .activation = ACTIVATION_GELU},
    };
    RUN_SHAPES(rig_run, project, shapes);
}

// As KDA's betas have, one for each head.
Test(encoder, any_number_of_outputs) {
    static const EncoderShape shapes[] = {
        {PLAIN(FORMAT_BF16, 3, 64), .activation = ACTIVATION_NONE},
        {PLAIN(FORMAT_Q8_0, 12, 64), .activation = ACTIVATION_GELU},
    };
    RUN_SHAPES(rig_run, project, shapes);
}

Test(encoder, attention) {
    static const EncoderShape shapes[] = {
        {QKV(16, 16), .norms_heads = true, .heads = 2, .length = 3},
        {QKV(72, 24), .heads = 1, .length = 70},
    };
    RUN_SHAPES(rig_run, attend, shapes);
}

// SigLIP's two sizes, the patches of the first, and Kimi Linear's narrow products.
Test(large, encoder_rows) {
    static const EncoderShape rows[] = {
        {PLAIN(FORMAT_F32, 0, 768), .norm = NORM_LAYER},
        {PLAIN(FORMAT_F32, 0, 1152), .norm = NORM_LAYER, .in_place = true},
        {PLAIN(FORMAT_F32, 0, 4608), .norm = NORM_LAYER},
    };
    RUN_SHAPES(rig_run, embed, rows);
    RUN_SHAPES(rig_run, normalize, rows);
    static const EncoderShape products[] = {
        {PLAIN(FORMAT_BF16, 32, 2304), .activation = ACTIVATION_NONE},
        {BIASED(FORMAT_BF16, 3072, 768), .activation = ACTIVATION_GELU_TANH},
        {BIASED(FORMAT_F16, 4304, 1152), .activation = ACTIVATION_GELU_TANH},
        {BIASED(FORMAT_BF16, 3072, 768), .activation = ACTIVATION_GELU},
        {BIASED(FORMAT_Q8_0, 2048, 4608), .activation = ACTIVATION_GELU},
        {PLAIN(FORMAT_Q5_0, 4096, 128), .activation = ACTIVATION_NONE},
    };
    static const EncoderShape updates[] = {
        {BIASED(FORMAT_BF16, 768, 768), .norm = NORM_LAYER},
        {BIASED(FORMAT_F16, 1152, 4304), .norm = NORM_LAYER},
        {PLAIN(FORMAT_BF16, 576, 12288), .norm = NORM_ABSENT},
    };
    run_shapes(rig_run, project, "project", products, rig_tests_gpu() ? COUNT_OF(products) : 1);
    run_shapes(rig_run, project_residual, "project_residual", updates,
               rig_tests_gpu() ? COUNT_OF(updates) : 1);
}

Test(determinism, encoder) {
    int32_t width = rig_tests_gpu() ? 1152 : 72;
    const EncoderShape rows[] = {
        {BIASED(FORMAT_BF16, width, 2 * width), .norm = NORM_LAYER,
         .activation = ACTIVATION_GELU_TANH},
    };
    RUN_SHAPES(rig_run_deterministic, project, rows);
    RUN_SHAPES(rig_run_deterministic, project_residual, rows);
    RUN_SHAPES(rig_run_deterministic, normalize, rows);
    RUN_SHAPES(rig_run_deterministic, embed, rows);
    const EncoderShape images[] = {
        {QKV(width, width), .heads = width / 72, .length = rig_tests_gpu() ? 600 : 70},
    };
    RUN_SHAPES(rig_run_deterministic, attend, images);
}

Test(profile, encoder, .init = cr_redirect_stdout) {
    static const EncoderShape shapes[] = {
        {BIASED(FORMAT_BF16, 16, 8), .norm = NORM_LAYER, .activation = ACTIVATION_GELU}};
    RUN_SHAPES(rig_run_profiled, embed, shapes);
    RUN_SHAPES(rig_run_profiled, project, shapes);
    RUN_SHAPES(rig_run_profiled, normalize, shapes);
    rig_expect_in_profile("normalize");
}
