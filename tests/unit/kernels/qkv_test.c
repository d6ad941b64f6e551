// project_qkv. The pool's layout is private, so keys and values are read back by attending over a
// window so short that each of them counts.
#include <math.h>

#include "tests/unit/kernels/rig.h"

typedef struct {
    int32_t inputs;
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t block_size;
    Format kv_format;
    bool normed;
    bool biased[3];
    int32_t most_rows;
    int32_t first_position; // If not 0, nothing is stored before it, and a row sees only itself.
} QkvShape;

enum {
    LAYERS = 2,
    DECODES = 9, // A batch of more rows ends in a prompt.
};

// The weights' formats go with a shape.
typedef struct {
    QkvShape shape;
    Format formats[3];
    Fp8Kind fp8[3];
    int32_t rotated; // Of a head's dimensions, if not all.
    bool is_gated;
    bool norms_values;
    KvSource kv_source; // Under KV_SHARED, other queries then attend to the same keys.
    float query_growth;
    bool has_places;
} QkvCase;

static MatrixShape matrix_shape_of(const QkvCase *test) {
    const QkvShape *shape = &test->shape;
    int32_t kv_width = shape->kv_heads * shape->head_size;
    return (MatrixShape){
        .formats = {test->formats[0], test->formats[1], test->formats[2]},
        .inputs = shape->inputs,
        .outputs = {(test->is_gated ? 2 : 1) * shape->query_heads * shape->head_size, kv_width,
                    test->kv_source == KV_KEYS_AS_VALUES ? 0 : kv_width},
        .biased = {shape->biased[0], shape->biased[1], shape->biased[2]},
        .fp8 = {test->fp8[0], test->fp8[1], test->fp8[2]},
    };
}

static void check_batch(Rig *rig, const QkvCase *test, Matrix *const *matrices,
                        const Attention *attention, View input, View output, int32_t index) {
    const QkvShape *shape = &test->shape;
    MatrixShape matrix_shape = matrix_shape_of(test);
    Format format = rig->instance->activation_format;
    int32_t rows = rig_row_counts[index];
    int32_t width = shape->query_heads * shape->head_size;
    float *values = rig_inputs(rig, &matrix_shape, rows);
    rig_upload(rig, input, format, values, (size_t)rows * shape->inputs);
    free(values);

    Batch batch = {0};
    int32_t blocks_left = rig->blocks_left;
    for (int32_t i = 0; i < MIN(rows, DECODES); i++) {
        int32_t count = i < DECODES - 1 ? 1 : rows - i;
        int32_t length = shape->first_position / (i + 1) + count;
        batch_add_sequence(&batch, count, length, rig_take_blocks(rig, length));
    }
    rig->blocks_left = blocks_left; // The next batch overwrites these.
    StepPlace places[RIG_MAX_ROWS];
    for (int32_t i = 0; i < rows; i++) {
        places[i] = (StepPlace){i % 3, 40 + i % 7, 90 - i % 5, .ahead = 0};
    }
    batch.step.places = test->has_places ? places : NULL;
    rig_plan(rig, &batch);
    op_project_qkv(rig->instance, input, matrices[0], attention);
    if (test->kv_source == KV_SHARED) {
        Attention sharing = *attention;
        sharing.kv_source = KV_SHARED;
        sharing.key_norm = sharing.value_norm = (Norm){0};
        op_project_qkv(rig->instance, input, matrices[1], &sharing);
    }
    op_attend(rig->instance, attention, output);
    rig_finish(rig);

    float roundoff = rig_product_roundoff(rig, &matrix_shape);
    rig_check(
        rig, &(Check){"queries", 2 * index, attention->queries, format, rows, width, 8 * roundoff});
    // A number near a tie may round to either of two FP8 codes, which below 4 are a quarter apart.
    float tolerance = 10 * fmaxf(roundoff, rig_attention_roundoff(rig));
    tolerance += shape->kv_format == FORMAT_FP8 ? 0.25f : 0;
    rig_check(rig,
              &(Check){"keys and values", 2 * index + 1, output, format, rows, width, tolerance});
}

static void project_qkv(Rig *rig, const void *argument) {
    const QkvCase *test = argument;
    const QkvShape *shape = &test->shape;
    Format format = rig->instance->activation_format;
    int32_t width = shape->query_heads * shape->head_size;
    MatrixShape matrix_shape = matrix_shape_of(test);
    Matrix *matrices[2] = {rig_random_matrix(rig, &matrix_shape)};
    int32_t outputs = matrix_shape.outputs[0] + 2 * matrix_shape.outputs[1];
    if (test->kv_source == KV_SHARED) {
        matrix_shape.outputs[1] = 0;
        matrices[1] = rig_random_matrix(rig, &matrix_shape);
    }
    int32_t rotated = test->rotated > 0 ? test->rotated : shape->head_size;
    AttentionSpec spec = {shape->query_heads, shape->kv_heads, shape->head_size,
                          .window = shape->first_position > 0 ? 1 : 3,
                          .rope = rig_rope(rig, rotated, 1.125f)};
    spec.rope.row_pairs = 0x2492492492492492;
    spec.rope.column_pairs = 0x4924924924924924;
    StepLimits limits = {
        .length = shape->first_position + RIG_MAX_ROWS,
        .width = MAX(shape->inputs, outputs),
        .attention = &spec,
        .block_size = shape->block_size,
        .kv_format = shape->kv_format,
    };
    int32_t tokens = 3 * shape->first_position + RIG_MAX_ROWS;
    rig_prepare(rig, limits, LAYERS, tokens / shape->block_size + DECODES + 1);

    Attention attention = {
        .layer = LAYERS - 1,
        .kv_source = test->kv_source == KV_SHARED ? KV_PROJECTED : test->kv_source,
        .queries = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width),
        .scale = 0.5f / sqrtf((float)shape->head_size),
        .query_growth = test->query_growth,
        .growth_period = 3,
    };
    if (shape->normed) {
        attention.query_norm = rig_random_norm(rig, shape->head_size);
        attention.key_norm = rig_random_norm(rig, shape->head_size);
    }
    if (test->norms_values) {
        attention.value_norm = rig_random_norm(rig, shape->head_size);
    }
    if (test->is_gated) {
        attention.gates = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width);
    }
    View input = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * shape->inputs);
    View output = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width);
    for (int32_t i = 0; i < RIG_ROW_COUNTS && rig_row_counts[i] <= shape->most_rows; i++) {
        check_batch(rig, test, matrices, &attention, input, output, i);
    }
}

Test(qkv, matches_the_reference) {
    static const QkvShape shapes[] = {
        {8, 1, 1, 8, 16, FORMAT_F32, false, {true, true, true}, 1100, 0},
        {72, 3, 1, 64, 32, FORMAT_BF16, false, {false}, 1100, 0},
        {40, 4, 2, 128, 64, FORMAT_F16, true, {false}, 1100, 0},
        {136, 7, 1, 24, 16, FORMAT_F32, true, {true, false, true}, 600, 0},
        {64, 2, 2, 80, 128, FORMAT_BF16, true, {false, true, false}, 257, 0},
        {24, 2, 1, 256, 256, FORMAT_F16, true, {true, true, true}, 257, 0},
        {576, 9, 3, 64, 32, FORMAT_BF16, false, {false}, 130, 0},
        {2056, 1, 1, 64, 16, FORMAT_BF16, false, {true, true, true}, 257, 0},
        {2048, 4, 1, 128, 64, FORMAT_BF16, true, {false}, 65, 0},
        {256, 32, 8, 128, 16, FORMAT_BF16, false, {false}, 33, 0},
        {32, 2, 1, 64, 64, FORMAT_F16, false, {false}, 130, 30000},
    };
    for (const QkvShape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        rig_run(project_qkv, &(QkvCase){*shape, .formats = {FORMAT_BF16}},
                "%d inputs, %d/%d heads of %d, %s blocks of %d%s", shape->inputs,
                shape->query_heads, shape->kv_heads, shape->head_size,
                format_name(shape->kv_format), shape->block_size, shape->normed ? ", normed" : "");
    }
}

static void run_cases(const QkvCase *cases, size_t count) {
    for (const QkvCase *test = cases; test < cases + count; test++) {
        rig_run(project_qkv, test, "%d/%d heads of %d, %d rotated, KV source %d%s%s",
                test->shape.query_heads, test->shape.kv_heads, test->shape.head_size, test->rotated,
                test->kv_source, test->is_gated ? ", gated" : "",
                test->norms_values ? ", normed values" : "");
    }
}

Test(qkv, partial_rope_and_gates) {
    static const QkvCase cases[] = {
        {{32, 2, 1, 24, 16, FORMAT_F16, false, {true}, 65, 0}, ALL_IN(FORMAT_BF16), .rotated = 8},
        {{32, 3, 1, 128, 32, FORMAT_BF16, true, {false}, 65, 0},
         ALL_IN(FORMAT_BF16),
         .rotated = 96},
        {{32, 4, 2, 40, 16, FORMAT_BF16, false, {true}, 257, 0},
         ALL_IN(FORMAT_BF16),
         .is_gated = true},
        {{2048, 2, 1, 256, 16, FORMAT_BF16, true, {false}, 17, 0},
         ALL_IN(FORMAT_BF16),
         .rotated = 64,
         .is_gated = true},
    };
    run_cases(cases, COUNT_OF(cases));
}

Test(qkv, rope_by_rows_and_columns) {
    static const QkvCase cases[] = {
        {{32, 2, 2, 72, 16, FORMAT_F16, false, {true}, 65, 0},
         ALL_IN(FORMAT_BF16),
         .has_places = true},
        {{32, 2, 1, 256, 16, FORMAT_BF16, true, {false}, 17, 0},
         ALL_IN(FORMAT_BF16),
         .has_places = true},
    };
    run_cases(cases, COUNT_OF(cases));
}

Test(qkv, queries_that_grow_with_the_position) {
    static const QkvCase cases[] = {
        {{32, 4, 1, 128, 16, FORMAT_BF16, false, {false}, 65, 0},
         ALL_IN(FORMAT_BF16),
         .query_growth = 0.25f},
        {{32, 2, 2, 24, 16, FORMAT_F16, true, {false}, 600, 0},
         ALL_IN(FORMAT_BF16),
         .query_growth = 0.25f},
    };
    run_cases(cases, COUNT_OF(cases));
}

Test(qkv, values_that_are_normed_or_keys_or_shared) {
    static const QkvCase cases[] = {
        {{32, 4, 2, 256, 16, FORMAT_BF16, true, {false}, 65, 0},
         ALL_IN(FORMAT_BF16),
         .norms_values = true},
        {{32, 4, 2, 24, 16, FORMAT_F16, true, {false}, 600, 0},
         ALL_IN(FORMAT_BF16),
         .norms_values = true,
         .kv_source = KV_KEYS_AS_VALUES},
        {{32, 4, 2, 512, 16, FORMAT_BF16, true, {false}, 65, 0},
         ALL_IN(FORMAT_BF16),
         .norms_values = true,
         .kv_source = KV_KEYS_AS_VALUES},
        {{32, 4, 1, 64, 32, FORMAT_BF16, true, {false}, 130, 0},
         ALL_IN(FORMAT_BF16),
         .norms_values = true,
         .kv_source = KV_SHARED},
    };
    run_cases(cases, COUNT_OF(cases));
}

Test(qkv, quantized_parts_of_different_formats) {
    static const QkvCase cases[] = {
        {{32, 2, 1, 8, 16, FORMAT_F16, false, {true, true, true}, 2048, 0},
         .formats = {FORMAT_Q5_0, FORMAT_Q4_1, FORMAT_Q8_0}},
        {{256, 3, 1, 24, 32, FORMAT_BF16, true, {false}, 130, 0},
         .formats = {FORMAT_Q4_K, FORMAT_Q4_K, FORMAT_Q6_K}},
        {{512, 2, 1, 128, 64, FORMAT_F32, false, {false}, 65, 0},
         .formats = {FORMAT_Q3_K, FORMAT_F16, FORMAT_Q5_K}},
    };
    for (const QkvCase *test = cases; test < cases + COUNT_OF(cases); test++) {
        rig_run(project_qkv, test, "%s queries", format_name(test->formats[0]));
    }
}

Test(fp8, qkv) {
    static const QkvCase cases[] = {
        {{64, 2, 1, 24, 16, FORMAT_F16, false, {true, true, true}, 1100, 0},
         {FORMAT_BF16},
         .fp8 = {FP8_BY_TENSOR, FP8_BY_TENSOR, FP8_BY_TENSOR}},
        {{272, 3, 1, 64, 32, FORMAT_BF16, true, {false}, 130, 0},
         {FORMAT_BF16},
         .fp8 = {FP8_BY_BLOCK, FP8_BY_BLOCK, FP8_BY_BLOCK}},
        {{144, 2, 2, 40, 16, FORMAT_BF16, false, {true}, 65, 0},
         {FORMAT_BF16},
         .fp8 = {FP8_BY_OUTPUT, FP8_NONE, FP8_BY_OUTPUT}},
        {{256, 8, 2, 128, 64, FORMAT_FP8, true, {false}, 257, 0},
         {FORMAT_BF16},
         .fp8 = {FP8_ON_LOADING, FP8_ON_LOADING, FP8_ON_LOADING}},
        {{72, 3, 1, 24, 16, FORMAT_FP8, false, {true, true, true}, 130, 0},
         {FORMAT_BF16},
         .fp8 = {FP8_NONE}},
    };
    for (const QkvCase *test = cases; test < cases + COUNT_OF(cases); test++) {
        rig_run(project_qkv, test, "%d inputs, %s KV", test->shape.inputs,
                format_name(test->shape.kv_format));
    }
}

// One token attends to itself alone, so the output is its value as the pool keeps it. Its key is
// as large, and would make the output NaN if it did not saturate.
static void keep_values(Rig *rig, const void *argument) {
    enum {
        SIZE = 16
    };
    static const float given[SIZE] = {
        448,     -464,    480,      -30000,     17,         19, 1.0625f,   -1.1875f,
        0x1p-6f, 0x1p-9f, 0x1p-10f, 0x1.8p-10f, -0x1.8p-9f, 0,  0x1.ep-7f, 3.3125f};
    float kept[SIZE] = {448,     -448,    448, -448,    16,       20, 1,       -1.25f,
                        0x1p-6f, 0x1p-9f, 0,   0x1p-9f, -0x1p-8f, 0,  0x1p-6f, 3.25f};
    (void)argument;
    Format format = rig->instance->activation_format;
    float weights[3 * SIZE][SIZE] = {0};
    for (int32_t i = 0; i < SIZE; i++) {
        weights[SIZE + i][i] = weights[2 * SIZE + i][i] = 1;
    }
    Matrix *matrix = rig_matrix_of(rig, FORMAT_BF16, &weights[0][0], 3 * SIZE, SIZE);
    AttentionSpec spec = {.head_size = SIZE, .rope = rig_rope(rig, SIZE, 1)};
    rig_prepare(rig, (StepLimits){.attention = &spec, .kv_format = FORMAT_FP8}, 1, 1);
    size_t count = (size_t)RIG_MAX_ROWS * SIZE;
    Attention attention = {.scale = 1};
    attention.queries = rig_allocate(rig, format, count);
    View input = rig_allocate(rig, format, count);
    View output = rig_allocate(rig, format, count);
    rig_upload(rig, input, format, given, SIZE);
    Batch batch = {0};
    batch_add_sequence(&batch, 1, 1, rig_take_blocks(rig, 1));
    rig_plan(rig, &batch);
    op_project_qkv(rig->instance, input, matrix, &attention);
    op_attend(rig->instance, &attention, output);
    rig_finish(rig);
    Numbers got = rig_download(rig, output, format, SIZE);
    rig_expect_close(rig, "values", got, (Numbers){kept, SIZE}, SIZE, 0x1p-16f);
    free(got.values);
}

Test(fp8, kv_rounds_to_even_and_saturates) {
    rig_run(keep_values, NULL, "one token");
}
