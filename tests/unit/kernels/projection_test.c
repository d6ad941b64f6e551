// The operations whose rows depend on nothing but their own input. Inputs repeat every PERIOD rows,
// so the reference need compute no more than that.
#include <math.h>
#include <string.h>

#include "kernels/fp8.h"
#include "tests/unit/kernels/rig.h"

enum {
    PERIOD = 13,
    // Products with more terms, and matrices with more weights, are left to an accelerator.
    CPU_MAX_TERMS = 100 << 20,
    CPU_MAX_WEIGHTS = 4 << 20,
};

// The next row count to try, or 0 after the last.
static int32_t row_count(const Rig *rig, const MatrixShape *shape, int index) {
    if (rig->is_reference) {
        return index == 0 ? PERIOD : 0;
    }
    int32_t rows = index < RIG_ROW_COUNTS ? rig_row_counts[index] : 0;
    int64_t terms = (int64_t)rows * shape->inputs * (shape->outputs[0] + shape->outputs[1]);
    return rig_tests_gpu() || terms <= CPU_MAX_TERMS / (rig_tests_software() ? 64 : 1) ? rows : 0;
}

typedef struct {
    View view;
    Format format;
    int32_t width;
    float *period; // [PERIOD][width]
} Rows;

static Rows rows_create(Rig *rig, Format format, int32_t width) {
    return (Rows){
        .view = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width),
        .format = format,
        .width = width,
        .period = rig_uniform(rig, (size_t)PERIOD * width, -1, 1),
    };
}

static Rows inputs_create(Rig *rig, const MatrixShape *shape) {
    Format format = rig->instance->activation_format;
    View view = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * shape->inputs);
    return (Rows){view, format, shape->inputs, rig_inputs(rig, shape, PERIOD)};
}

// Row counts only grow, so the rows after these still hold NaN, or a backend's padding.
static void rows_fill(Rig *rig, const Rows *rows, int32_t count) {
    size_t width = rows->width;
    float *values = memory_allocate(count * width, sizeof *values);
    for (int32_t row = 0; row < count; row++) {
        memcpy(values + row * width, rows->period + row % PERIOD * width, width * sizeof *values);
    }
    rig_upload(rig, rows->view, rows->format, values, count * width);
    free(values);
}

static void plan_rows(Rig *rig, int32_t rows) {
    Batch batch = {0};
    rig_add_rows(rig, &batch, rows);
    rig_plan(rig, &batch);
}

// Row i has token i.
static void plan_tokens_in_order(Rig *rig, int32_t rows) {
    Batch batch = {0};
    rig_add_rows(rig, &batch, rows);
    for (int32_t row = 0; row < rows; row++) {
        batch.tokens[row] = row;
    }
    rig_plan(rig, &batch);
}

static ResidualUpdate update_create(Rig *rig, const Rows *residual, float scale) {
    size_t count = (size_t)RIG_MAX_ROWS * residual->width;
    ResidualUpdate update = {.residual = residual->view, .scale = scale};
    update.norm = rig_random_norm(rig, residual->width);
    update.normed = rig_allocate(rig, rig->instance->activation_format, count);
    return update;
}

static void check_update(Rig *rig, const MatrixShape *shape, const ResidualUpdate *update,
                         int32_t rows, int32_t hidden) {
    Format format = rig->instance->activation_format;
    float roundoff = rig_product_roundoff(rig, shape);
    rig_check(rig,
              &(Check){"residual", 0, update->residual, FORMAT_F32, rows, hidden, 2 * roundoff});
    for (int32_t i = 0; i <= LAYER_MAX_OTHER_NORMS; i++) {
        View normed;
        if (update_norm(update, i, &normed).weight.buffer != NULL) {
            rig_check(rig, &(Check){i == 0 ? "normed" : "normed with other weights", 1 + i, normed,
                                    format, rows, hidden, 4 * roundoff});
            rig_spoil(rig, normed, format, (size_t)rows * hidden);
        }
    }
}

static void embed(Rig *rig, const void *argument) {
    const MatrixShape *shape = argument;
    int32_t hidden = shape->inputs;
    int32_t vocabulary = shape->outputs[0];
    Matrix *table = rig_random_matrix(rig, shape);
    rig_prepare(rig, (StepLimits){.width = hidden, .vocabulary = vocabulary}, 1, 1);
    Rows residual = rows_create(rig, FORMAT_F32, hidden);
    ResidualUpdate update = update_create(rig, &residual, sqrtf((float)hidden));
    for (int32_t i = 0, rows; (rows = row_count(rig, shape, i)) > 0; i++) {
        Batch batch = {0};
        rig_add_rows(rig, &batch, rows);
        for (int32_t row = 0; row < rows; row++) {
            batch.tokens[row] = (vocabulary - 1) * (PERIOD - 1 - row % PERIOD) / (PERIOD - 1);
        }
        rig_spoil(rig, residual.view, FORMAT_F32, (size_t)rows * hidden);
        rig_plan(rig, &batch);
        op_embed(rig->instance, table, &update);
        rig_finish(rig);
        check_update(rig, shape, &update, rows, hidden);
    }
    free(residual.period);
}

// Gives the update a norm of the output, a gain and all its other norms.
static void add_sandwich(Rig *rig, int32_t hidden, ResidualUpdate *update) {
    update->output_norm = rig_random_norm(rig, hidden);
    update->gain = rig_random_floats(rig, 1, 0.25f, 0.5f);
    for (int32_t i = 0; i < LAYER_MAX_OTHER_NORMS; i++) {
        update->others[i] = (OtherNorm){
            rig_random_norm(rig, hidden).weight,
            rig_allocate(rig, rig->instance->activation_format, (size_t)RIG_MAX_ROWS * hidden)};
    }
}

static void check_residual(Rig *rig, const MatrixShape *shape, bool is_sandwiched) {
    int32_t hidden = shape->outputs[0] + shape->outputs[1];
    Matrix *matrix = rig_random_matrix(rig, shape);
    rig_prepare(rig, (StepLimits){.width = MAX(hidden, shape->inputs)}, 1, 1);
    Rows input = inputs_create(rig, shape);
    Rows residual = rows_create(rig, FORMAT_F32, hidden);
    ResidualUpdate update = update_create(rig, &residual, 0.75f);
    if (is_sandwiched) {
        add_sandwich(rig, hidden, &update);
    }
    for (int32_t i = 0, rows; (rows = row_count(rig, shape, i)) > 0; i++) {
        rows_fill(rig, &input, rows);
        rows_fill(rig, &residual, rows);
        plan_rows(rig, rows);
        op_project_residual(rig->instance, input.view, matrix, &update);
        rig_finish(rig);
        check_update(rig, shape, &update, rows, hidden);
    }
    free(input.period);
    free(residual.period);
}

static void project_residual(Rig *rig, const void *shape) {
    check_residual(rig, shape, false);
}

static void project_between_norms(Rig *rig, const void *shape) {
    check_residual(rig, shape, true);
}

// The products have a deviation of `size`.
static void check_glu(Rig *rig, const MatrixShape *shape, Glu glu, float size) {
    Format format = rig->instance->activation_format;
    int32_t width = shape->outputs[0];
    Matrix *matrix = rig_random_matrix(rig, shape);
    rig_prepare(rig, (StepLimits){.width = MAX(2 * width, shape->inputs)}, 1, 1);
    Rows input = inputs_create(rig, shape);
    View output = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width);
    for (int32_t i = 0; i < PERIOD * input.width; i++) {
        input.period[i] *= size;
    }
    for (int32_t i = 0, rows; (rows = row_count(rig, shape, i)) > 0; i++) {
        rows_fill(rig, &input, rows);
        rig_spoil(rig, output, format, (size_t)rows * width);
        plan_rows(rig, rows);
        op_project_glu(rig->instance, input.view, matrix, glu, output);
        rig_finish(rig);
        float tolerance = 5 * size * rig_product_roundoff(rig, shape);
        rig_check(rig, &(Check){"gated", 0, output, format, rows, width, tolerance});
    }
    free(input.period);
}

static void project_glu(Rig *rig, const void *shape) {
    check_glu(rig, shape, GLU_SWIGLU, 1);
}

static void project_geglu(Rig *rig, const void *shape) {
    check_glu(rig, shape, GLU_GEGLU, 1);
}

static void project_clamped(Rig *rig, const void *shape) {
    check_glu(rig, shape, GLU_CLAMPED, 4);
}

static void project_modulated(Rig *rig, const void *argument) {
    const MatrixShape *shape = argument;
    Format format = rig->instance->activation_format;
    int32_t width = shape->outputs[0];
    Matrix *matrix = rig_random_matrix(rig, shape);
    rig_prepare(rig, (StepLimits){.width = MAX(width, shape->inputs)}, 1, 1);
    Rows rows[] = {inputs_create(rig, shape), rows_create(rig, FORMAT_F32, 3 * width),
                   rows_create(rig, format, 3 * width)};
    LayerEmbedding embedding = {rows[1].view, rows[2].view, rig_random_norm(rig, width), 3, 1};
    View output = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width);
    for (int32_t i = 0, count; (count = row_count(rig, shape, i)) > 0; i++) {
        for (size_t j = 0; j < COUNT_OF(rows); j++) {
            rows_fill(rig, &rows[j], count);
        }
        plan_rows(rig, count);
        op_project_modulated(rig->instance, rows[0].view, matrix, &embedding, output);
        rig_finish(rig);
        float tolerance = 5 * rig_product_roundoff(rig, shape);
        rig_check(rig, &(Check){"modulated", 0, output, format, count, width, tolerance});
    }
    for (size_t j = 0; j < COUNT_OF(rows); j++) {
        free(rows[j].period);
    }
}

// The samples wanted come after SKIPPED others, and lie in every other row.
static void check_logits(Rig *rig, const MatrixShape *shape, float cap) {
    enum {
        SKIPPED = 3,
        MOST = 264
    };
    int32_t vocabulary = shape->outputs[0];
    Matrix *matrix = rig_random_matrix(rig, shape);
    StepLimits limits = {
        .width = shape->inputs, .vocabulary = vocabulary, .sequences = MOST, .logit_cap = cap};
    rig_prepare(rig, limits, 1, 1);
    Rows input = inputs_create(rig, shape);
    View logits = rig_allocate(rig, FORMAT_F32, (size_t)MOST * vocabulary);
    for (int32_t i = 0, count; (count = row_count(rig, shape, i)) > 0 && count < MOST; i++) {
        Batch batch = {0};
        rig_add_rows(rig, &batch, 2 * (SKIPPED + count));
        for (int32_t sample = 0; sample < SKIPPED + count; sample++) {
            batch_add_sample(&batch, 2 * sample + 1);
        }
        rows_fill(rig, &input, batch.step.row_count);
        rig_spoil(rig, logits, FORMAT_F32, (size_t)count * vocabulary);
        rig_plan(rig, &batch);
        op_project_logits(rig->instance, input.view, matrix, 0.75f, SKIPPED, count, logits);
        rig_finish(rig);
        float tolerance = 2 * rig_product_roundoff(rig, shape);
        rig_check(rig, &(Check){"logits", 0, logits, FORMAT_F32, count, vocabulary, tolerance});
    }
    free(input.period);
}

static void project_logits(Rig *rig, const void *shape) {
    check_logits(rig, shape, 0);
}

static void project_capped_logits(Rig *rig, const void *shape) {
    check_logits(rig, shape, 1.5f);
}

static void run_shapes(Scenario *scenario, const MatrixShape *shapes, size_t count) {
    for (const MatrixShape *shape = shapes; shape < shapes + count; shape++) {
        int32_t outputs = shape->outputs[0] + shape->outputs[1];
        if (rig_tests_gpu() ||
            (int64_t)outputs * shape->inputs <= CPU_MAX_WEIGHTS / (rig_tests_software() ? 8 : 1)) {
            rig_run(scenario, shape, "%s weights [%d][%d], FP8 kinds %d and %d",
                    format_name(shape->formats[0]), outputs, shape->inputs, shape->fp8[0],
                    shape->fp8[1]);
        }
    }
}

Test(projection, embed) {
    static const MatrixShape shapes[] = {
        {.formats = {FORMAT_BF16}, .inputs = 8, .outputs = {17}},
        {.formats = {FORMAT_F16}, .inputs = 200, .outputs = {1003}},
        {.formats = {FORMAT_F32}, .inputs = 576, .outputs = {129}},
        {.formats = {FORMAT_BF16}, .inputs = 4096, .outputs = {67}},
        {.formats = {FORMAT_BF16}, .inputs = 8200, .outputs = {31}},
    };
    run_shapes(embed, shapes, COUNT_OF(shapes));
}

Test(projection, residual) {
    static const MatrixShape shapes[] = {
        {MATRIX_STACKED, {FORMAT_BF16}, 8, {8}, .biased = {true}},
        {MATRIX_STACKED, {FORMAT_F16}, 72, {40, 96}, .biased = {false, true}},
        {MATRIX_STACKED, {FORMAT_F32}, 264, {200}, .biased = {true}},
        {MATRIX_STACKED, {FORMAT_BF16}, 1536, {576}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 2056, {40}, .biased = {true}},
        {MATRIX_STACKED, {FORMAT_F16}, 4096, {256}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 64, {8200}, .biased = {true}},
        {MATRIX_STACKED, {FORMAT_BF16}, 14336, {1024}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 4096, {4096}, .biased = {false}},
    };
    run_shapes(project_residual, shapes, COUNT_OF(shapes));
}

Test(projection, gated) {
    static const MatrixShape shapes[] = {
        {MATRIX_GATE_UP, {FORMAT_F32}, 8, {8, 8}, .biased = {true, true}},
        {MATRIX_GATE_UP, {FORMAT_F16}, 136, {72, 72}, .biased = {true, false}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 72, {200, 200}, .biased = {false, true}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 576, {1536, 1536}, .biased = {false, false}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 2120, {104, 104}, .biased = {true, true}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 40, {10008, 10008}, .biased = {false, false}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 1024, {14336, 14336}, .biased = {false, false}},
    };
    run_shapes(project_glu, shapes, COUNT_OF(shapes));
}

Test(projection, logits) {
    static const MatrixShape shapes[] = {
        {MATRIX_STACKED, {FORMAT_F32}, 8, {5}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_F16}, 200, {1003}, .biased = {true}},
        {MATRIX_STACKED, {FORMAT_BF16}, 2056, {259}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 72, {20011}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 576, {49152}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 128, {128256}, .biased = {false}},
    };
    run_shapes(project_logits, shapes, COUNT_OF(shapes));
}

Test(projection, between_norms) {
    static const MatrixShape shapes[] = {
        {MATRIX_STACKED, {FORMAT_F16}, 72, {40}, .biased = {true}},
        {MATRIX_STACKED, {FORMAT_BF16}, 2056, {40}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 16, {8200}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 4096, {2816}, .biased = {false}},
    };
    run_shapes(project_between_norms, shapes, COUNT_OF(shapes));
}

Test(projection, other_gates) {
    static const MatrixShape shapes[] = {
        {MATRIX_GATE_UP, {FORMAT_BF16}, 72, {200, 200}, .biased = {true, true}},
        {MATRIX_GATE_UP, {FORMAT_Q4_0}, 96, {24, 24}, .biased = {false}},
        {MATRIX_GATE_UP, {FORMAT_Q5_0, FORMAT_BF16}, 160, {72, 72}, .biased = {false}},
    };
    run_shapes(project_geglu, shapes, COUNT_OF(shapes));
    run_shapes(project_clamped, shapes, COUNT_OF(shapes));
}

Test(projection, modulated) {
    static const MatrixShape shapes[] = {
        {MATRIX_STACKED, {FORMAT_F16}, 40, {8}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16}, 1536, {256}, .biased = {false}},
    };
    run_shapes(project_modulated, shapes, COUNT_OF(shapes));
}

Test(projection, capped_logits) {
    static const MatrixShape shapes[] = {
        {MATRIX_STACKED, {FORMAT_BF16}, 200, {1003}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_Q8_0}, 96, {75}, .biased = {false}},
    };
    run_shapes(project_capped_logits, shapes, COUNT_OF(shapes));
}

// Each format at a size of several blocks that fills no tile, and then at a model's size.
static void run_quantized(Scenario *scenario, MatrixKind kind, int32_t outputs) {
    for (Format format = FORMAT_Q4_0; (int)format < FORMAT_COUNT; format++) {
        int32_t inputs = MIN(3 * format_block_size(format), 512);
        bool is_gated = kind == MATRIX_GATE_UP;
        MatrixShape shapes[] = {
            {kind,
             {format},
             inputs,
             {outputs, is_gated ? outputs : 0},
             .biased = {scenario != embed}},
            {kind, {format}, 4096, {1056, is_gated ? 1056 : 0}, .biased = {false}},
        };
        run_shapes(scenario, shapes, COUNT_OF(shapes));
    }
}

Test(quantized, embed) {
    run_quantized(embed, MATRIX_STACKED, 67);
}

Test(quantized, residual) {
    run_quantized(project_residual, MATRIX_STACKED, 40);
}

Test(quantized, gated) {
    run_quantized(project_glu, MATRIX_GATE_UP, 24);
}

Test(quantized, logits) {
    run_quantized(project_logits, MATRIX_STACKED, 75);
}

Test(quantized, parts_of_different_formats) {
    static const MatrixShape stacked[] = {
        {MATRIX_STACKED, {FORMAT_Q4_K, FORMAT_Q6_K}, 256, {24, 48}, .biased = {false, true}},
        {MATRIX_STACKED, {FORMAT_F16, FORMAT_Q8_0}, 32, {8, 8}, .biased = {true, false}},
        {MATRIX_STACKED, {FORMAT_F32, FORMAT_BF16}, 40, {40, 8}, .biased = {true, true}},
        {MATRIX_STACKED, {FORMAT_IQ2_XXS, FORMAT_IQ3_S}, 256, {136, 48}, .biased = {true, true}},
        {MATRIX_STACKED, {FORMAT_IQ4_NL, FORMAT_MXFP4}, 96, {24, 136}, .biased = {false, true}},
        {MATRIX_STACKED, {FORMAT_INT4, FORMAT_BF16}, 256, {40, 8}, .biased = {false}},
    };
    static const MatrixShape gated[] = {
        {MATRIX_GATE_UP, {FORMAT_Q2_K, FORMAT_IQ4_XS}, 256, {40, 40}, .biased = {true, true}},
        {MATRIX_GATE_UP, {FORMAT_Q5_0, FORMAT_BF16}, 160, {72, 72}, .biased = {false, false}},
        {MATRIX_GATE_UP, {FORMAT_IQ2_S, FORMAT_Q2_K}, 256, {40, 40}, .biased = {true, true}},
    };
    run_shapes(project_residual, stacked, COUNT_OF(stacked));
    run_shapes(project_glu, gated, COUNT_OF(gated));
}

static void project_reordered(Rig *rig, const void *argument) {
    const MatrixShape *shape = argument;
    rig->reorders_inputs = true;
    (shape->kind == MATRIX_GATE_UP                 ? project_glu
     : shape->outputs[0] % BACKEND_WIDTH_UNIT == 0 ? project_residual
                                                   : project_logits)(rig, shape);
}

Test(quantized, inputs_in_an_order_of_their_own) {
    static const MatrixShape shapes[] = {
        {MATRIX_STACKED, {FORMAT_INT4}, 1280, {136}, .biased = {true}},
        {MATRIX_STACKED, {FORMAT_INT4}, 256, {75}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_INT8_32, FORMAT_INT4_32}, 96, {24, 48}, .biased = {false}},
        {MATRIX_STACKED, {FORMAT_BF16, FORMAT_INT8}, 256, {8, 40}, .biased = {false}},
        {MATRIX_GATE_UP, {FORMAT_INT4}, 256, {72, 72}, .biased = {false}},
    };
    run_shapes(project_reordered, shapes, COUNT_OF(shapes));
}

// Inputs move by less than half of the CPU's step, so rounding must bring each of them back. Those
// in 16 bits are left unmoved. The first row is zero, and the last holds a NaN.
static void round_inputs(Rig *rig, const void *argument) {
    const MatrixShape *shape = argument;
    int32_t hidden = shape->outputs[0];
    Matrix *matrix = rig_random_matrix(rig, shape);
    rig_prepare(rig, (StepLimits){.width = MAX(hidden, shape->inputs)}, 1, 1);
    Rows input = inputs_create(rig, shape);
    Rows residual = rows_create(rig, FORMAT_F32, hidden);
    ResidualUpdate update = update_create(rig, &residual, 1);
    for (int32_t i = 0;
         !rig->is_reference && input.format == FORMAT_F32 && i < PERIOD * input.width; i++) {
        if (fabsf(input.period[i]) < 126 * 0x1p-9f) {
            input.period[i] += 0.49f * 0x1p-9f * sinf((float)i);
        }
    }
    memset(input.period, 0, input.width * sizeof(float));
    rows_fill(rig, &residual, PERIOD);
    input.period[(PERIOD - 1) * input.width + 5] = NAN;
    rows_fill(rig, &input, PERIOD);
    plan_rows(rig, PERIOD);
    op_project_residual(rig->instance, input.view, matrix, &update);
    rig_finish(rig);
    Numbers got = rig_download(rig, residual.view, FORMAT_F32, (size_t)PERIOD * hidden);
    cr_expect(isnan(got.values[got.count - 1]), "%s: NaN was lost", rig->label);
    check_update(rig, shape, &update, PERIOD - 1, hidden);
    free(got.values);
    free(input.period);
    free(residual.period);
}

Test(quantized, inputs_round_to_nearest) {
    run_shapes(round_inputs,
               &(MatrixShape){.formats = {FORMAT_Q4_K}, .inputs = 256, .outputs = {40}}, 1);
}

Test(fp8, residual) {
    static const MatrixShape shapes[] = {
        {MATRIX_STACKED, {FORMAT_BF16}, 16, {8}, {true}, {FP8_UNSCALED}},
        {MATRIX_STACKED, {FORMAT_BF16}, 144, {200}, {true}, {FP8_BY_TENSOR}},
        {MATRIX_STACKED, {FORMAT_BF16}, 200, {40}, {false}, {FP8_BY_OUTPUT}},
        {MATRIX_STACKED, {FORMAT_BF16}, 1536, {576}, {true}, {FP8_BY_OUTPUT}},
        {MATRIX_STACKED, {FORMAT_BF16}, 64, {136}, {false}, {FP8_BY_BLOCK}},
        {MATRIX_STACKED, {FORMAT_BF16}, 328, {264}, {true}, {FP8_BY_BLOCK}},
        {MATRIX_STACKED, {FORMAT_BF16}, 336, {264}, {true}, {FP8_BY_BLOCK}},
        {MATRIX_STACKED, {FORMAT_BF16}, 576, {56}, {false}, {FP8_BY_FLAT_BLOCK}},
        {MATRIX_STACKED, {FORMAT_F16}, 72, {40}, {true}, {FP8_ON_LOADING}},
        {MATRIX_STACKED, {FORMAT_F32}, 272, {72}, {false}, {FP8_ON_LOADING}},
        {MATRIX_STACKED, {FORMAT_BF16}, 4096, {1056}, {false}, {FP8_BY_BLOCK}},
        {MATRIX_STACKED, {FORMAT_BF16}, 14336, {1024}, {false}, {FP8_ON_LOADING}},
    };
    run_shapes(project_residual, shapes, COUNT_OF(shapes));
}

Test(fp8, gated) {
    static const MatrixShape shapes[] = {
        {MATRIX_GATE_UP, {FORMAT_BF16}, 48, {24, 24}, {true, true}, {FP8_BY_TENSOR, FP8_BY_TENSOR}},
        {MATRIX_GATE_UP, {FORMAT_F16}, 136, {72, 72}, {true}, {FP8_BY_OUTPUT, FP8_BY_OUTPUT}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 320, {200, 200}, {false}, {FP8_BY_BLOCK, FP8_BY_BLOCK}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 576, {264, 264}, {false}, {FP8_ON_LOADING, FP8_ON_LOADING}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 512, {7168, 7168}, {false}, {FP8_BY_OUTPUT, FP8_BY_OUTPUT}},
    };
    run_shapes(project_glu, shapes, COUNT_OF(shapes));
}

Test(fp8, parts_of_different_kinds) {
    static const MatrixShape stacked[] = {
        {MATRIX_STACKED, {FORMAT_BF16}, 96, {24, 48}, {false, true}, {FP8_BY_TENSOR, FP8_NONE}},
        {MATRIX_STACKED, {FORMAT_BF16}, 272, {40, 136}, {true}, {FP8_BY_OUTPUT, FP8_BY_BLOCK}},
        {MATRIX_STACKED, {FORMAT_BF16}, 528, {40, 136}, {true}, {FP8_BY_FLAT_BLOCK, FP8_BY_BLOCK}},
        {MATRIX_STACKED, {FORMAT_BF16}, 160, {72, 8}, {false}, {FP8_UNSCALED, FP8_ON_LOADING}},
    };
    static const MatrixShape gated[] = {
        {MATRIX_GATE_UP, {FORMAT_BF16}, 160, {72, 72}, {true, true}, {FP8_NONE, FP8_BY_BLOCK}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 64, {40, 40}, {false}, {FP8_ON_LOADING, FP8_BY_TENSOR}},
    };
    run_shapes(project_residual, stacked, COUNT_OF(stacked));
    run_shapes(project_glu, gated, COUNT_OF(gated));
}

// Inputs that FP8 does not hold. The reference multiplies them as they are and then rounded, and a
// backend must give the one that it promises. A row's largest is a prime number of its units, so
// that no input is a tie. The first row is zero.
static void round_inputs_to_fp8(Rig *rig, const void *argument) {
    const MatrixShape *shape = argument;
    int32_t hidden = shape->outputs[0];
    Matrix *matrix = rig_random_matrix(rig, shape);
    rig_prepare(rig, (StepLimits){.width = MAX(hidden, shape->inputs)}, 1, 1);
    Rows input = rows_create(rig, rig->instance->activation_format, shape->inputs);
    Rows residual = rows_create(rig, FORMAT_F32, hidden);
    ResidualUpdate update = update_create(rig, &residual, 1);
    for (int32_t i = 0; i < PERIOD * input.width; i++) {
        int32_t row = i / input.width;
        float value = fminf(fmaxf(input.period[i], -251 * 0x1p-8f), 251 * 0x1p-8f);
        value = i % input.width == row ? -251 * 0x1p-8f : value;
        input.period[i] = row == 0 ? 0 : ldexpf(value, -(row % 3));
    }
    float tolerance = 2 * rig_product_roundoff(rig, shape);
    for (int32_t i = 0; i < (rig->is_reference ? 2 : 1); i++) {
        int32_t rows = rig->is_reference ? PERIOD : 10 * PERIOD;
        int32_t key = rig->is_reference ? i : rig_rounds_inputs(rig, shape);
        for (size_t row = 0; i == 1 && row < PERIOD; row++) {
            fp8_round_row(input.period + row * input.width, input.width);
        }
        rows_fill(rig, &input, rows);
        rows_fill(rig, &residual, rows);
        plan_rows(rig, rows);
        op_project_residual(rig->instance, input.view, matrix, &update);
        rig_finish(rig);
        rig_check(rig,
                  &(Check){"residual", key, residual.view, FORMAT_F32, rows, hidden, tolerance});
    }
    cr_expect(numbers_compare(rig->expected[0], rig->expected[1], tolerance).count > 0,
              "%s: the tolerance would hide the rounding", rig->label);
    free(input.period);
    free(residual.period);
}

Test(fp8, inputs_are_rounded_only_where_promised) {
    static const MatrixShape shapes[] = {
        {MATRIX_STACKED, {FORMAT_BF16}, 144, {520}, {false}, {FP8_BY_OUTPUT}},
        {MATRIX_STACKED, {FORMAT_BF16}, 136, {520}, {false}, {FP8_BY_OUTPUT}},
        {MATRIX_STACKED, {FORMAT_BF16}, 256, {520}, {false}, {FP8_BY_BLOCK}},
    };
    run_shapes(round_inputs_to_fp8, shapes, COUNT_OF(shapes));
}

// A backend may round a norm's rows as it writes them. A later step has to round them afresh.
static void round_after_a_norm(Rig *rig, const void *argument) {
    const MatrixShape *shape = argument;
    Format format = rig->instance->activation_format;
    int32_t hidden = shape->inputs;
    size_t count = (size_t)PERIOD * shape->outputs[0];
    Matrix *table = rig_random_matrix(
        rig, &(MatrixShape){.formats = {FORMAT_BF16}, .inputs = hidden, .outputs = {PERIOD}});
    Matrix *matrix = rig_random_matrix(rig, shape);
    rig_prepare(rig, (StepLimits){.width = hidden, .vocabulary = PERIOD}, 1, 1);
    Rows residual = rows_create(rig, FORMAT_F32, hidden);
    ResidualUpdate update = update_create(rig, &residual, 1);
    Numbers got[2];
    for (int step = 0; step < 2; step++) {
        View output = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * shape->outputs[0]);
        plan_tokens_in_order(rig, PERIOD);
        if (step == 0) {
            op_embed(rig->instance, table, &update);
        }
        op_project_glu(rig->instance, update.normed, matrix, GLU_SWIGLU, output);
        rig_finish(rig);
        got[step] = rig_download(rig, output, format, count);
    }
    rig_expect_close(rig, "gated", got[0], got[1], shape->outputs[0], 0);
    free(got[0].values);
    free(got[1].values);
    free(residual.period);
}

Test(fp8, a_norm_before_the_product_changes_no_bit) {
    static const MatrixShape shapes[] = {
        {MATRIX_GATE_UP, {FORMAT_BF16}, 144, {24, 24}, {false}, {FP8_BY_OUTPUT, FP8_BY_OUTPUT}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 4112, {24, 24}, {false}, {FP8_BY_OUTPUT, FP8_BY_OUTPUT}},
        {MATRIX_GATE_UP, {FORMAT_BF16}, 8208, {24, 24}, {false}, {FP8_BY_OUTPUT, FP8_BY_OUTPUT}},
    };
    run_shapes(round_after_a_norm, shapes, COUNT_OF(shapes));
}

// Weights keep every bit that the activations have room for.
static void keep_weights(Rig *rig, const void *argument) {
    enum {
        SIZE = 40,
        COUNT = SIZE * SIZE
    };
    Format stored = *(const Format *)argument;
    Format format = rig->instance->activation_format;
    float weights[COUNT];
    for (int32_t i = 0; i < COUNT; i++) {
        weights[i] = sinf((float)i);
    }
    Matrix *table = rig_matrix_of(rig, stored, weights, SIZE, SIZE);
    numbers_round((Numbers){weights, COUNT}, stored);
    numbers_round((Numbers){weights, COUNT}, format);

    rig_prepare(rig, (StepLimits){.width = SIZE, .vocabulary = SIZE}, 1, 1);
    Rows residual = rows_create(rig, FORMAT_F32, SIZE);
    ResidualUpdate update = update_create(rig, &residual, 1);
    plan_tokens_in_order(rig, SIZE);
    op_embed(rig->instance, table, &update);
    rig_finish(rig);
    Numbers got = rig_download(rig, residual.view, FORMAT_F32, COUNT);
    rig_expect_close(rig, "embedding", got, (Numbers){weights, COUNT}, SIZE, 0);
    free(got.values);
    free(residual.period);
}

Test(projection, weights_lose_nothing) {
    for (Format format = FORMAT_F32; format <= FORMAT_BF16; format++) {
        rig_run(keep_weights, &format, "%s weights", format_name(format));
    }
}
