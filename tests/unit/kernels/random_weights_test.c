// Weights that a backend makes up. Backends may draw different ones, so each is held only to what
// its products show of their mean, their deviation and their variety.
#include <math.h>

#include "tests/unit/kernels/rig.h"

enum {
    ROWS = 16,
    INPUTS = 1024, // Enough of the largest blocks that no two outputs draw the same by chance.
    OUTPUTS = 64,  // Of a part.
    MATRICES = 2,
    EXPERTS = 3,
    WIDTH = 256, // Of an expert, and of its rows.
};

typedef struct {
    Format format;
    bool to_fp8;
} Kind;

static MatrixPart random_part(const Kind *kind, int32_t outputs, int32_t inputs) {
    return (MatrixPart){.weights = {"random", kind->format, outputs, inputs, NULL},
                        .to_fp8 = kind->to_fp8,
                        .random_deviation = 1 / sqrtf((float)inputs)};
}

// Plans rows of 1 and -1, which no backend rounds. The first is all 1.
static View plan_signs(Rig *rig, int32_t width) {
    float signs[ROWS * INPUTS];
    for (int32_t i = 0; i < ROWS * width; i++) {
        signs[i] = i < width || rig_random(rig, 2) ? 1 : -1;
    }
    View view = rig_allocate(rig, rig->instance->activation_format, ROWS * width);
    rig_upload(rig, view, rig->instance->activation_format, signs, ROWS * width);
    Batch batch = {0};
    rig_add_rows(rig, &batch, ROWS);
    rig_plan(rig, &batch);
    return view;
}

static double mean_product(const float *left, const float *right, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += (double)left[i] * right[i];
    }
    return sum / (double)count;
}

static void check_products(const Rig *rig, float products[][ROWS], int32_t count) {
    // Five standard errors, and 2% for what the coarsest format loses.
    double deviation = sqrt(mean_product(products[0], products[0], (size_t)count * ROWS));
    cr_expect(fabs(deviation - 1) < 5 / sqrt(2.0 * count * ROWS) + 0.02,
              "%s: the deviation is %g of that asked for", rig->label, deviation);
    double mean = 0;
    int32_t repeats = 0;
    for (int32_t i = 0; i < count; i++) {
        mean += products[i][0] / (double)count;
        for (int32_t j = 0; j < i; j++) {
            Numbers other = {products[j], ROWS};
            repeats += products[i][0] == products[j][0] &&
                       numbers_compare((Numbers){products[i], ROWS}, other, 0).count == 0;
        }
    }
    cr_expect(fabs(mean) < 5 / sqrt(count), "%s: an output's weights add up to %g on average",
              rig->label, mean);
    cr_expect(repeats == 0, "%s: %d pairs of outputs are alike", rig->label, repeats);
}

static void multiply(Rig *rig, const void *kind) {
    Format format = rig->instance->activation_format;
    MatrixPart parts[] = {random_part(kind, OUTPUTS, INPUTS), random_part(kind, OUTPUTS, INPUTS)};
    Matrix *matrices[MATRICES];
    Error error = {0};
    for (int32_t i = 0; i < MATRICES; i++) {
        MUST(rig,
             instance_load_matrix(rig->instance, MATRIX_STACKED, parts, 2, &matrices[i], &error),
             error);
    }
    rig_prepare(rig, (StepLimits){.rows = ROWS, .sequences = ROWS, .width = INPUTS}, 0, 1);
    View output = rig_allocate(rig, format, ROWS * 2 * OUTPUTS);
    View input = plan_signs(rig, INPUTS);
    float products[MATRICES * 2 * OUTPUTS][ROWS];
    for (int32_t i = 0; i < MATRICES; i++) {
        op_project(rig->instance, input, matrices[i], ACTIVATION_NONE, output);
        Numbers got = rig_download(rig, output, format, ROWS * 2 * OUTPUTS);
        for (int32_t j = 0; j < ROWS * 2 * OUTPUTS; j++) {
            products[i * 2 * OUTPUTS + j % (2 * OUTPUTS)][j / (2 * OUTPUTS)] = got.values[j];
        }
        free(got.values);
    }
    rig_finish(rig);
    check_products(rig, products, COUNT_OF(products));
}

static MatrixGroup *random_group(Rig *rig, const Kind *kind, MatrixKind matrix_kind) {
    MatrixPart parts[2 * EXPERTS];
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        parts[i] = random_part(kind, WIDTH, WIDTH);
    }
    MatrixGroup *group = NULL;
    Error error = {0};
    int32_t part_count = matrix_kind == MATRIX_GATE_UP ? 2 : 1;
    MUST(rig,
         instance_load_matrix_group(rig->instance, matrix_kind, parts, part_count, EXPERTS, &group,
                                    &error),
         error);
    return group;
}

// A bias sends the same rows to each expert in turn.
static void run_moe(Rig *rig, const void *kind) {
    // Of silu(gate) * up, for independent normal numbers. It is twice this if they are the same.
    const double wanted = 0.596;
    static const float zeros[ROWS * WIDTH];
    Moe experts = {.router = rig_matrix_of(rig, FORMAT_BF16, zeros, EXPERTS, WIDTH),
                   .renormalizes = true,
                   .scale = 1};
    experts.gate_up = random_group(rig, kind, MATRIX_GATE_UP);
    experts.down = random_group(rig, kind, MATRIX_STACKED);
    experts.bias = rig_allocate(rig, FORMAT_F32, EXPERTS);
    rig_prepare(rig,
                (StepLimits){.rows = ROWS,
                             .sequences = ROWS,
                             .width = 2 * WIDTH,
                             .experts = EXPERTS,
                             .experts_per_token = 1,
                             .expert_width = WIDTH,
                             .hidden = WIDTH},
                0, 1);
    ResidualUpdate update = rig_random_update(rig, WIDTH, NORM_ABSENT);
    update.scale = 1;
    View input = plan_signs(rig, WIDTH);
    float *outputs[EXPERTS];
    for (int32_t expert = 0; expert < EXPERTS; expert++) {
        float biases[EXPERTS] = {0};
        biases[expert] = 1;
        rig_upload(rig, experts.bias, FORMAT_F32, biases, EXPERTS);
        rig_upload(rig, update.residual, FORMAT_F32, zeros, COUNT_OF(zeros));
        op_run_moe(rig->instance, input, &experts, &update);
        outputs[expert] = rig_download(rig, update.residual, FORMAT_F32, COUNT_OF(zeros)).values;
    }
    rig_finish(rig);
    for (int32_t expert = 0; expert < EXPERTS; expert++) {
        const float *own = outputs[expert];
        double square = mean_product(own, own, COUNT_OF(zeros));
        double likeness =
            mean_product(own, outputs[(expert + 1) % EXPERTS], COUNT_OF(zeros)) / square;
        cr_expect(fabs(sqrt(square) / wanted - 1) < 0.25, "%s: expert %d's deviation is %g, not %g",
                  rig->label, expert, sqrt(square), wanted);
        cr_expect(fabs(likeness) < 0.25, "%s: expert %d's correlation with the next is %g",
                  rig->label, expert, likeness);
    }
    for (int32_t expert = 0; expert < EXPERTS; expert++) {
        free(outputs[expert]);
    }
}

static void run_kind(Scenario *scenario, Kind kind) {
    rig_run(scenario, &kind, "random %s weights%s", format_name(kind.format),
            kind.to_fp8 ? ", rounded to FP8" : "");
}

Test(random_weights, a_matrix_has_its_deviation_and_no_two_outputs_alike) {
    run_kind(multiply, (Kind){FORMAT_BF16, false});
    run_kind(multiply, (Kind){FORMAT_FP8, false});
    run_kind(multiply, (Kind){FORMAT_Q8_0, false});
}

Test(large, random_weights_in_every_format) {
    for (Format format = FORMAT_F32; format < FORMAT_IQ2_XXS; format++) {
        run_kind(multiply, (Kind){format, false});
    }
    run_kind(multiply, (Kind){FORMAT_BF16, true});
}

Test(large, random_experts_differ) {
    run_kind(run_moe, (Kind){FORMAT_BF16, false});
    run_kind(run_moe, (Kind){FORMAT_FP8, false});
    run_kind(run_moe, (Kind){FORMAT_Q4_K, false});
    run_kind(run_moe, (Kind){FORMAT_MXFP4, false});
}
