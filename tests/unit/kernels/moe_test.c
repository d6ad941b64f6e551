// run_moe. A row that two experts nearly tie for could rightly go to either, so each input is
// drawn again until no error in its logits below MARGIN could change its choice.
#include <math.h>
#include <string.h>

#include "tests/unit/kernels/replay.h"

#define MARGIN 0.02

enum {
    VOCABULARY = 24,
};

typedef enum {
    ROUTE_SOFTMAX,     // Renormalised, as Qwen3's and Mixtral's are.
    ROUTE_RAW_SOFTMAX, // Not renormalised.
    ROUTE_SIGMOID,     // With a bias, and renormalised with an epsilon large enough to be missed.
    ROUTE_RAW_SIGMOID, // With none of those.
    ROUTE_TO_THE_LAST, // A bias sends every row to the last expert.
    ROUTE_ALL_TIED,    // The router is zero, so every row takes the first experts.
} Route;

static const char *const route_names[] = {"softmax",     "raw softmax",     "biased sigmoid",
                                          "raw sigmoid", "all to the last", "all tied"};

typedef struct {
    int32_t hidden;
    int32_t width;
    int32_t experts;
    int32_t chosen;
    Route route;
    Format router_format;
    Format formats[3]; // Of gate, up and down.
    Fp8Kind fp8;
    NormKind norm;
    bool drops_rows; // With keep_sampled_rows first. Only the logits are then checked.
    Glu glu;
    bool is_biased;       // In every matrix of every expert.
    int32_t shared_width; // Of a shared expert, or 0.
    bool gates_shared;
    bool is_sandwiched; // With every norm and scale, and an input of the router's own.
    int32_t groups;
    int32_t chosen_groups;
    bool is_reordered;
    Activation activation; // In the place of the gates.
    bool shares_member;    // The shared expert is in the groups, and shared_width is 0.
    int32_t latent;        // If not 0, the experts' own width, and they are only summed.
} ExpertsShape;

// What the backend's router holds.
typedef struct {
    const ExpertsShape *shape;
    const Moe *experts;
    float *weights;
    float biases[LAYER_MAX_EXPERTS];
} Router;

typedef struct {
    Rig *rig;
    const ExpertsShape *shape;
    Moe experts;
    ResidualUpdate update;
    Matrix *head;
    View logits;
    View latents;
    View sums;
} Layer;

static void score(const Router *router, const float *input, double *scores) {
    const ExpertsShape *shape = router->shape;
    double total = 0;
    for (int32_t expert = 0; expert < shape->experts; expert++) {
        double logit = 0;
        for (int32_t i = 0; i < shape->hidden; i++) {
            logit += (double)router->weights[expert * shape->hidden + i] * input[i];
        }
        scores[expert] = exp(logit);
        total += scores[expert];
    }
    for (int32_t expert = 0; expert < shape->experts; expert++) {
        scores[expert] /= router->experts->scoring == SCORING_SOFTMAX ? total : 1 + scores[expert];
    }
}

// Takes the scores of the groups that are not chosen far down. False if that choice is close.
static bool keep_best_groups(const Router *router, double *scores) {
    const ExpertsShape *shape = router->shape;
    int32_t size = shape->experts / shape->groups;
    double worths[LAYER_MAX_EXPERT_GROUPS];
    for (int32_t i = 0; i < shape->experts; i++) {
        double *worth = &worths[i / size];
        *worth = i % size == 0 ? -INFINITY : *worth;
        for (int32_t j = i - i % size; j < i; j++) {
            *worth = fmax(*worth, scores[i] + router->biases[i] + scores[j] + router->biases[j]);
        }
    }
    int32_t kept = 0;
    for (int32_t i = 0; i < shape->experts; i++) {
        int32_t rivals = -1;
        for (int32_t other = 0; other < shape->groups; other++) {
            rivals += worths[other] + MARGIN >= worths[i / size];
        }
        kept += rivals < shape->chosen_groups;
        scores[i] = rivals < shape->chosen_groups ? scores[i] : -1;
    }
    return kept == shape->chosen_groups * size;
}

// The root of the squares of the row's weights before the scale, or 0 if its choice is close.
static double weights_size(const Router *router, const float *input) {
    const ExpertsShape *shape = router->shape;
    double scores[LAYER_MAX_EXPERTS];
    score(router, input, scores);
    if (shape->groups > 1 && !keep_best_groups(router, scores)) {
        return 0;
    }
    int32_t chosen = 0;
    double total = router->experts->epsilon;
    double squares = 0;
    for (int32_t expert = 0; expert < shape->experts; expert++) {
        // A score's slope is score * (1 - score) under either scoring.
        double least =
            scores[expert] * (1 - MARGIN * (1 - scores[expert])) + router->biases[expert];
        int32_t rivals = 0;
        for (int32_t other = 0; other < shape->experts; other++) {
            double most =
                scores[other] * (1 + MARGIN * (1 - scores[other])) + router->biases[other];
            rivals +=
                shape->route == ROUTE_ALL_TIED ? other < expert : other != expert && most >= least;
        }
        if (rivals < shape->chosen) {
            chosen++;
            total += scores[expert];
            squares += scores[expert] * scores[expert];
        }
    }
    return chosen < shape->chosen ? 0 : sqrt(squares) / (router->experts->renormalizes ? total : 1);
}

// Also sets the scale, so that no row's mixture is larger than one expert's output.
static float *draw_inputs(Rig *rig, const Router *router, int32_t rows, float *scale) {
    int32_t hidden = router->shape->hidden;
    MatrixShape exact = {.formats = {hidden % 32 == 0 ? FORMAT_Q8_0 : FORMAT_BF16},
                         .inputs = hidden,
                         .fp8 = {router->shape->fp8}};
    float *inputs = memory_allocate((size_t)rows * hidden, sizeof *inputs);
    double largest = 0;
    for (int32_t row = 0; row < rows;) {
        float *input = rig_inputs(rig, &exact, 1);
        double size = weights_size(router, input);
        memcpy(inputs + (size_t)row * hidden, input, hidden * sizeof *input);
        free(input);
        largest = fmax(largest, size);
        row += size > 0;
    }
    *scale = (float)(1 / largest);
    return inputs;
}

// Fills in all of `experts` but the matrix groups and the scale. The caller frees the weights.
static Router router_create(Rig *rig, const ExpertsShape *shape, Moe *experts) {
    int32_t outputs = shape->experts + shape->gates_shared;
    size_t count = (size_t)outputs * shape->hidden;
    float size = 3 / sqrtf((float)shape->hidden);
    Router router = {shape, experts, .weights = rig_uniform(rig, count, -size, size)};
    if (shape->route == ROUTE_ALL_TIED) {
        memset(router.weights, 0, count * sizeof(float));
    }
    experts->router =
        rig_matrix_of(rig, shape->router_format, router.weights, outputs, shape->hidden);
    numbers_round((Numbers){router.weights, count}, shape->router_format);

    bool is_sigmoid = shape->route == ROUTE_SIGMOID || shape->route == ROUTE_RAW_SIGMOID;
    experts->scoring = is_sigmoid ? SCORING_SIGMOID : SCORING_SOFTMAX;
    experts->renormalizes = shape->route != ROUTE_RAW_SOFTMAX && shape->route != ROUTE_RAW_SIGMOID;
    experts->groups = shape->groups;
    experts->chosen_groups = shape->chosen_groups;
    experts->epsilon = shape->route == ROUTE_SIGMOID ? 0.5f : 0;
    if (shape->route == ROUTE_SIGMOID || shape->route == ROUTE_TO_THE_LAST) {
        // Score plus bias is negative for all, so that a backend cannot take 0 to mean "taken".
        for (int32_t i = 0; i < shape->experts; i++) {
            router.biases[i] = (float)rig_random(rig, 256) / 1024 - 2;
        }
        router.biases[shape->experts - 1] += shape->route == ROUTE_TO_THE_LAST ? 8 : 0;
        experts->bias = rig_allocate(rig, FORMAT_F32, shape->experts);
        rig_upload(rig, experts->bias, FORMAT_F32, router.biases, shape->experts);
    }
    return router;
}

static void forward(void *context) {
    const Layer *layer = context;
    const Rig *rig = layer->rig;
    if (layer->shape->drops_rows) {
        int32_t hidden = layer->shape->hidden;
        ViewRows kept[] = {
            {layer->update.residual, format_bytes(FORMAT_F32, hidden)},
            {layer->update.normed, format_bytes(rig->instance->activation_format, hidden)},
        };
        op_keep_sampled_rows(rig->instance, kept, COUNT_OF(kept));
    }
    if (layer->shape->latent > 0) {
        op_sum_experts(rig->instance, layer->latents, &layer->experts, layer->sums);
    } else {
        op_run_moe(rig->instance, layer->update.normed, &layer->experts, &layer->update);
    }
}

// Every row of a whole text, and later the last of each piece.
static void add_samples(Replay *replay) {
    Batch *batch = &replay->batch;
    for (int32_t i = 0; i < batch->step.sequence_count; i++) {
        int32_t end = batch->sequences[i].first_row + batch->sequences[i].row_count;
        for (int32_t row = replay->has_begun ? end - 1 : 0; row < end; row++) {
            batch_add_sample(batch, row);
        }
    }
}

static void project_logits(Replay *replay) {
    const Layer *layer = replay->context;
    op_project_logits(layer->rig->instance, layer->update.normed, layer->head, 1, 0,
                      replay->batch.step.sample_count, layer->logits);
}

static void add_sandwich(Replay *replay, Layer *layer, const MatrixShape *gate_up) {
    Rig *rig = layer->rig;
    int32_t hidden = layer->shape->hidden;
    layer->update.normed = replay_add_inputs_of(replay, gate_up);
    layer->update.output_norm = rig_random_norm(rig, hidden);
    layer->update.gain = rig_random_floats(rig, 1, 0.5f, 0.75f);
    layer->experts.router_input = replay_allocate(replay, hidden);
    layer->experts.expert_scales = rig_random_floats(rig, layer->shape->experts, 0.25f, 1);
    layer->experts.norm = rig_random_norm(rig, hidden);
    layer->experts.shared.norm = rig_random_norm(rig, hidden);
}

static void run_moe(Rig *rig, const void *argument) {
    const ExpertsShape *shape = argument;
    int32_t hidden = shape->hidden;
    int32_t outer = shape->latent > 0 ? shape->latent : hidden;
    rig->reorders_inputs = shape->is_reordered;
    MatrixShape gate_up = {MATRIX_GATE_UP,
                           {shape->formats[0], shape->formats[1]},
                           outer,
                           {shape->width, shape->width},
                           {shape->is_biased, shape->is_biased},
                           {shape->fp8, shape->fp8}};
    if (shape->activation != ACTIVATION_NONE) {
        gate_up.kind = MATRIX_STACKED;
        gate_up.outputs[1] = 0;
    }
    MatrixShape down = {MATRIX_STACKED, {shape->formats[2]}, shape->width,
                        {outer},        {shape->is_biased},  {shape->fp8}};
    MatrixShape shared = {
        .formats = {shape->formats[2]}, .inputs = shape->shared_width, .outputs = {hidden}};
    Layer layer = {rig, shape, .experts = {.glu = shape->glu, .activation = shape->activation}};
    if (shape->shared_width > 0) {
        layer.experts.shared.down = rig_random_matrix(rig, &shared);
    }
    layer.experts.shared.is_gated = shape->gates_shared;
    layer.experts.shared.is_member = shape->shares_member;
    Router router = router_create(rig, shape, &layer.experts);
    layer.experts.gate_up = rig_random_group(rig, &gate_up, shape->experts + shape->shares_member);
    layer.experts.down = rig_random_group(rig, &down, shape->experts + shape->shares_member);
    layer.head = rig_random_matrix(
        rig, &(MatrixShape){.formats = {FORMAT_BF16}, .inputs = hidden, .outputs = {VOCABULARY}});
    StepLimits limits = {
        .vocabulary = VOCABULARY,
        .width = MAX(MAX(hidden, 2 * shape->width),
                     MAX(shape->experts + shape->gates_shared, shape->shared_width)),
        .experts = shape->experts,
        .experts_per_token = shape->chosen,
        .shared_members = shape->shares_member,
        .expert_width = shape->width,
        .hidden = hidden,
    };
    Replay *replay = replay_create(rig, limits, 0, rig_tests_gpu() ? 29 : 13);
    layer.update = rig_random_update(rig, hidden, shape->norm);
    if (shape->is_sandwiched) {
        add_sandwich(replay, &layer, &gate_up);
    }
    if (shape->latent > 0) {
        layer.experts.router_input = replay_allocate(replay, hidden);
        layer.latents = replay_add_inputs_of(replay, &gate_up);
        layer.sums = replay_allocate(replay, outer);
    }
    if (shape->shared_width > 0) {
        layer.experts.shared.input = replay_add_inputs_of(replay, &shared);
    }
    replay_add_input(replay, moe_router_input(&layer.experts, layer.update.normed),
                     rig->instance->activation_format, hidden,
                     draw_inputs(rig, &router, replay->places, &layer.experts.scale));
    replay_add_input(replay, layer.update.residual, FORMAT_F32, hidden,
                     rig_uniform(rig, (size_t)replay->places * hidden, -1, 1));
    free(router.weights);
    if (shape->latent > 0) {
        // These experts' squares make numbers twice the size that numbers_compare takes them for.
        layer.experts.scale /= 2;
    }

    // A gated product's tolerance, and one more for the product after it. Gated rows have long
    // tails.
    float roundoff = fmaxf(rig_grouped_roundoff(rig, &gate_up), rig_inner_roundoff(rig, &down, 4));
    roundoff = fmaxf(roundoff,
                     rig_grouped_roundoff(rig, &(MatrixShape){.formats = {shape->router_format}}));
    // A shared expert adds an error of its own, and norms magnify both.
    float tolerance = (shape->is_sandwiched                              ? 16.0f
                       : shape->shared_width > 0 || shape->shares_member ? 8.0f
                                                                         : 6.0f) *
                      roundoff;
    if (shape->drops_rows) {
        layer.logits = rig_allocate(rig, FORMAT_F32, (size_t)rig->limits.rows * VOCABULARY);
        replay_add_output(replay, (ReplayedRows){layer.logits, FORMAT_F32, VOCABULARY,
                                                 .name = "logits", .tolerance = 2 * tolerance});
        replay->before_plan = add_samples;
        replay->after_pass = project_logits;
    } else if (shape->latent > 0) {
        replay_add_output(replay, (ReplayedRows){layer.sums, rig->instance->activation_format,
                                                 outer, .name = "sums", .tolerance = tolerance});
    } else {
        replay_add_update(replay, &layer.update, hidden, tolerance);
    }
    replay->pass = forward;
    replay->context = &layer;
    replay_perform(replay);
}

static void run_shapes(RigRunner *run, const ExpertsShape *shapes, size_t count) {
    for (const ExpertsShape *shape = shapes; shape < shapes + count; shape++) {
        run(run_moe, shape,
            "%d of %d experts [%d][%d] in %s, %s and %s, FP8 kind %d, %s from a %s router, norm "
            "kind %d, GLU %d, shared width %d%s",
            shape->chosen, shape->experts, shape->width, shape->hidden,
            format_name(shape->formats[0]), format_name(shape->formats[1]),
            format_name(shape->formats[2]), shape->fp8, route_names[shape->route],
            format_name(shape->router_format), shape->norm, shape->glu, shape->shared_width,
            shape->drops_rows ? ", dropping rows" : "");
    }
}

Test(experts, routing) {
    static const ExpertsShape shapes[] = {
        {8, 8, 1, 1, ROUTE_SOFTMAX, FORMAT_F32, ALL_IN(FORMAT_F32)},
        {40, 24, 5, 2, ROUTE_RAW_SOFTMAX, FORMAT_F16, ALL_IN(FORMAT_F16), .norm = NORM_ABSENT},
        {72, 16, 37, 3, ROUTE_SIGMOID, FORMAT_F32, ALL_IN(FORMAT_BF16)},
        {32, 8, 4, 4, ROUTE_RAW_SIGMOID, FORMAT_Q8_0, ALL_IN(FORMAT_BF16)},
        {24, 40, 7, 1, ROUTE_TO_THE_LAST, FORMAT_BF16, ALL_IN(FORMAT_BF16)},
        {16, 8, 70, 2, ROUTE_ALL_TIED, FORMAT_BF16, ALL_IN(FORMAT_BF16)},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, routing_within_groups) {
    static const ExpertsShape shapes[] = {
        {40, 8, 12, 3, ROUTE_SIGMOID, FORMAT_F32, ALL_IN(FORMAT_BF16), .groups = 4,
         .chosen_groups = 2},
        {40, 8, 6, 2, ROUTE_RAW_SIGMOID, FORMAT_F32, ALL_IN(FORMAT_BF16), .groups = 3,
         .chosen_groups = 1},
        {64, 8, 256, 8, ROUTE_SIGMOID, FORMAT_F32, ALL_IN(FORMAT_BF16), .groups = 8,
         .chosen_groups = 4},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, a_shared_expert) {
    static const ExpertsShape shapes[] = {
        {40, 24, 5, 2, ROUTE_SIGMOID, FORMAT_BF16, ALL_IN(FORMAT_BF16), .shared_width = 48},
        {64, 32, 32, 4, ROUTE_SOFTMAX, FORMAT_F32, ALL_IN(FORMAT_Q8_0), .shared_width = 32,
         .gates_shared = true},
        {16, 8, 3, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .shared_width = 2056,
         .gates_shared = true},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, with_no_gates) {
    static const ExpertsShape shapes[] = {
        {40, 24, 5, 2, ROUTE_SIGMOID, FORMAT_BF16, ALL_IN(FORMAT_BF16), .shared_width = 48,
         .activation = ACTIVATION_RELU2},
        {64, 96, 4, 2, ROUTE_SIGMOID, FORMAT_F32, ALL_IN(FORMAT_Q8_0), .shared_width = 32,
         .activation = ACTIVATION_RELU2},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, a_shared_member) {
    static const ExpertsShape shapes[] = {
        {40, 24, 5, 2, ROUTE_SIGMOID, FORMAT_BF16, ALL_IN(FORMAT_BF16), .shares_member = true},
        {64, 32, 8, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .fp8 = FP8_BY_TENSOR,
         .gates_shared = true, .shares_member = true},
        {64, 32, 32, 4, ROUTE_SOFTMAX, FORMAT_F32, ALL_IN(FORMAT_Q8_0), .gates_shared = true,
         .shares_member = true},
        {64, 32, 6, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .drops_rows = true,
         .shares_member = true},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, between_norms) {
    static const ExpertsShape shapes[] = {
        {72, 16, 8, 3, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .glu = GLU_GEGLU,
         .shared_width = 40, .is_sandwiched = true},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, biased_and_clamped) {
    static const ExpertsShape shapes[] = {
        {40, 24, 5, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .glu = GLU_CLAMPED,
         .is_biased = true},
        {96, 96, 4, 2, ROUTE_SOFTMAX, FORMAT_BF16,
         .formats = {FORMAT_Q4_0, FORMAT_Q8_0, FORMAT_Q4_0}, .glu = GLU_CLAMPED, .is_biased = true},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, in_a_latent) {
    static const ExpertsShape shapes[] = {
        {72, 48, 40, 22, ROUTE_SIGMOID, FORMAT_BF16, ALL_IN(FORMAT_BF16),
         .activation = ACTIVATION_RELU2, .latent = 24},
        {256, 128, 6, 2, ROUTE_SIGMOID, FORMAT_BF16, ALL_IN(FORMAT_BF16), .fp8 = FP8_ON_LOADING,
         .activation = ACTIVATION_RELU2, .latent = 128},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(large, the_most_experts) {
    static const ExpertsShape shapes[] = {
        {16, 8, LAYER_MAX_EXPERTS, LAYER_MAX_EXPERTS_PER_TOKEN, ROUTE_SOFTMAX, FORMAT_BF16,
         ALL_IN(FORMAT_BF16)},
        {16, 8, LAYER_MAX_EXPERTS, 10, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16),
         .gates_shared = true, .shares_member = true},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, after_dropping_unsampled_rows) {
    static const ExpertsShape shapes[] = {
        {64, 32, 6, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .drops_rows = true},
        {64, 32, 6, 2, ROUTE_SIGMOID, FORMAT_F32, ALL_IN(FORMAT_Q4_0), .drops_rows = true},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(experts, small_blocks_and_mixed_formats) {
    static const ExpertsShape shapes[] = {
        {96, 32, 3, 2, ROUTE_SOFTMAX, FORMAT_F32,
         .formats = {FORMAT_Q5_0, FORMAT_Q4_1, FORMAT_Q8_0}},
        {32, 40, 3, 2, ROUTE_SOFTMAX, FORMAT_F32,
         .formats = {FORMAT_IQ4_NL, FORMAT_BF16, FORMAT_F16}},
        {40, 32, 3, 2, ROUTE_SOFTMAX, FORMAT_F32, .formats = {FORMAT_F16, FORMAT_F16, FORMAT_Q5_1}},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(large, experts_in_large_blocks) {
    static const ExpertsShape shapes[] = {
        {256, 256, 5, 2, ROUTE_SOFTMAX, FORMAT_F32,
         .formats = {FORMAT_Q4_K, FORMAT_Q4_K, FORMAT_Q6_K}},
        {512, 96, 4, 2, ROUTE_SIGMOID, FORMAT_F32,
         .formats = {FORMAT_Q3_K, FORMAT_Q5_K, FORMAT_Q4_0}},
        {256, 256, 3, 1, ROUTE_TO_THE_LAST, FORMAT_F32,
         .formats = {FORMAT_IQ4_XS, FORMAT_IQ4_XS, FORMAT_Q2_K}},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(large, experts_in_integers_fp4_and_lattices) {
    static const ExpertsShape shapes[] = {
        {160, 96, 3, 2, ROUTE_SOFTMAX, FORMAT_F32, ALL_IN(FORMAT_MXFP4)},
        {192, 64, 3, 2, ROUTE_SOFTMAX, FORMAT_F32, ALL_IN(FORMAT_NVFP4)},
        {128, 96, 3, 2, ROUTE_SOFTMAX, FORMAT_F32,
         .formats = {FORMAT_INT4, FORMAT_INT4, FORMAT_INT8_32}},
        {128, 96, 3, 2, ROUTE_SOFTMAX, FORMAT_F32,
         .formats = {FORMAT_INT4, FORMAT_INT4, FORMAT_INT4_32}, .is_reordered = true},
        {256, 256, 3, 2, ROUTE_SOFTMAX, FORMAT_F32,
         .formats = {FORMAT_IQ2_XXS, FORMAT_IQ2_XS, FORMAT_IQ3_XXS}},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

Test(large, experts_in_fp8) {
    static const ExpertsShape shapes[] = {
        {384, 256, 4, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .fp8 = FP8_BY_BLOCK},
        {272, 144, 9, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .fp8 = FP8_BY_BLOCK},
        {128, 64, 4, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .fp8 = FP8_ON_LOADING},
        {72, 40, 4, 2, ROUTE_SIGMOID, FORMAT_BF16, ALL_IN(FORMAT_BF16), .fp8 = FP8_BY_OUTPUT},
        {64, 32, 4, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .fp8 = FP8_BY_TENSOR},
        {64, 32, 4, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16), .fp8 = FP8_UNSCALED},
    };
    run_shapes(rig_run, shapes, COUNT_OF(shapes));
}

// The reference holds gigabytes for these, so a CPU takes the routing with smaller experts.
static void run_published(ExpertsShape shape) {
    if (!rig_tests_gpu()) {
        shape.hidden = format_block_size(shape.formats[0]) > 32 ? 256 : 64;
        shape.width = 32;
        shape.formats[2] = format_is_quantized(shape.formats[2]) ? FORMAT_Q8_0 : shape.formats[2];
    }
    run_shapes(rig_run, &shape, 1);
}

Test(large, qwen3_experts) {
    run_published(
        (ExpertsShape){2048, 768, 128, 8, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16)});
}

Test(large, kimi_experts) {
    run_published((ExpertsShape){2304, 1024, 256, 8, ROUTE_SIGMOID, FORMAT_F32,
                                 .formats = {FORMAT_Q4_K, FORMAT_Q4_K, FORMAT_Q6_K}});
}

Test(large, gemma4_experts) {
    run_published((ExpertsShape){2816, 704, 16, 8, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16),
                                 .glu = GLU_GEGLU, .shared_width = 2112, .is_sandwiched = true});
}

Test(determinism, experts) {
    int32_t width = rig_tests_gpu() ? 1024 : 32;
    const ExpertsShape shapes[] = {
        {2 * width, width, 16, 4, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16)},
        {2 * width, width, 16, 4, ROUTE_SIGMOID, FORMAT_F32, ALL_IN(FORMAT_Q4_0)},
    };
    run_shapes(rig_run_deterministic, shapes, COUNT_OF(shapes));
}

Test(profile, experts, .init = cr_redirect_stdout) {
    ExpertsShape shape = {16, 8, 3, 2, ROUTE_SOFTMAX, FORMAT_BF16, ALL_IN(FORMAT_BF16)};
    run_shapes(rig_run_profiled, &shape, 1);
    rig_expect_in_profile("experts (estimated)");
}
