// attend_linear, in two layers whose states lie side by side.
#include "tests/unit/kernels/replay.h"

typedef enum {
    ARRANGED_WHOLE,
    ARRANGED_TILED,
    ARRANGED_BY_GROUP,
} Arranged;

typedef struct {
    float biases[2];
    float rates[2];
} Decays;

// A head forgets in anything from a token to hundreds.
static const Decays MIXED = {{-6, 0}, {-2, -0.25f}};
// Next to none, so that the state's errors have the whole text to add up.
static const Decays WEAK = {{-8, -6}, {-0.25f, -0.125f}};
// The product over a few tokens has no inverse in float32.
static const Decays STRONG = {{-4, 2}, {-64, -32}};
// Keys that lose all in a token, beside others that keep nearly all.
static const Decays UNEVEN = {{-12, 8}, {-16, -8}};

typedef struct {
    LinearRule rule;
    LinearShape shape;
    Arranged arranged;
    int32_t inputs;
    int32_t taps;
    Decays decays;
    int32_t length;
} LinearCase;

typedef struct {
    Rig *rig;
    View input;
    Matrix *matrix;
    LinearAttention attention;
    int32_t state_size; // Of one.
    int32_t count;
    View outputs[2];
} Layers;

static void forward(void *context) {
    const Layers *layers = context;
    LinearAttention attention = layers->attention;
    for (int32_t i = 0; i < layers->count; i++) {
        op_attend_linear(layers->rig->instance, layers->input, layers->matrix, &attention,
                         layers->outputs[i]);
        attention.convolution.state += layers->state_size;
        attention.state += layers->state_size;
    }
}

// As the families' files have them. Returns the width of the product.
static int32_t arrange(const LinearCase *own, LinearLayout *layout) {
    static const LinearInput delta[] = {LINEAR_QUERY, LINEAR_KEY, LINEAR_VALUE, LINEAR_GATE};
    static const LinearInput steps[] = {LINEAR_BETA, LINEAR_STEP};
    static const LinearInput mamba[] = {LINEAR_GATE, LINEAR_VALUE, LINEAR_KEY, LINEAR_QUERY,
                                        LINEAR_STEP};
    *layout = (LinearLayout){own->shape, .is_tiled = own->arranged == ARRANGED_TILED};
    if (own->rule == LINEAR_MAMBA2) {
        return linear_arrange(layout, mamba, COUNT_OF(mamba), false);
    }
    if (own->rule == LINEAR_KDA) {
        return linear_arrange(layout, delta, COUNT_OF(delta) - 1, false);
    }
    linear_arrange(layout, steps, COUNT_OF(steps), own->arranged == ARRANGED_BY_GROUP);
    return linear_arrange(layout, delta, COUNT_OF(delta), own->arranged == ARRANGED_BY_GROUP);
}

static void fill_at_random(Replay *replay, const LinearCase *own, LinearAttention *attention) {
    Rig *rig = replay->rig;
    const LinearShape *shape = &own->shape;
    const Decays *decays = &own->decays;
    bool is_delta = own->rule != LINEAR_MAMBA2;
    int32_t steps = shape->heads * (own->rule == LINEAR_KDA ? shape->key_size : 1);
    int32_t channels = attention->convolution.width;
    attention->convolution.weights = rig_random_floats(rig, own->taps * channels, -0.5f, 0.5f);
    attention->step_biases = rig_random_floats(rig, steps, decays->biases[0], decays->biases[1]);
    attention->rates = rig_random_floats(rig, shape->heads, decays->rates[0], decays->rates[1]);
    attention->norm = rig_random_norm(rig, shape->value_size * (is_delta ? 1 : shape->heads));
    // About the square of what is normed, so outputs are near 1, but one that is small by
    // cancellation does not have its error magnified without limit.
    attention->norm.epsilon = is_delta ? 0.04f / (float)shape->key_size : 0.5f;
    if (own->rule == LINEAR_KDA) {
        attention->kda.steps = replay_add_uniform(replay, steps, 3);
        attention->kda.gates = replay_add_uniform(replay, steps, 2);
        attention->kda.betas = replay_add_uniform(replay, shape->heads, 3);
    } else if (!is_delta) {
        attention->convolution.bias = rig_random_floats(rig, channels, -0.5f, 0.5f);
        attention->skips = rig_random_floats(rig, shape->heads, -2, 2);
    }
}

static void attend_linear(Rig *rig, const void *argument) {
    const LinearCase *own = argument;
    const LinearShape *shape = &own->shape;
    int32_t width = shape->heads * shape->value_size;
    int32_t kept = (own->taps - 1) * linear_channels(shape);
    Layers layers = {
        rig,
        .attention = {own->rule,
                      .convolution = {.taps = own->taps, .width = linear_channels(shape)},
                      .state = kept},
        .state_size = kept + width * shape->key_size,
        .count = rig->is_reference ? 1 : 2,
    };
    MatrixShape matrix = {.formats = {FORMAT_BF16}, .inputs = own->inputs};
    matrix.outputs[0] = arrange(own, &layers.attention.layout);
    layers.matrix = rig_random_matrix(rig, &matrix);
    if (own->rule == LINEAR_GATED_DELTA) {
        layers.attention.steps = rig_random_matrix(
            rig, &(MatrixShape){.formats = {FORMAT_BF16}, own->inputs, {2 * shape->heads}});
    }
    StepLimits limits = {
        .width = MAX(own->inputs, matrix.outputs[0]),
        .state_size = 2 * layers.state_size,
        .linear = *shape,
        .linear_rule = own->rule,
    };
    Replay *replay = replay_create(rig, limits, 0, own->length);
    layers.input = replay_add_inputs_of(replay, &matrix);
    fill_at_random(replay, own, &layers.attention);
    for (int32_t i = 0; i < layers.count; i++) {
        layers.outputs[i] = replay_allocate(replay, width);
        // Six products are rounded, and a chunk rounds about eight operands more on the way to an
        // output. Their errors add as a random walk, and a gate may be several times 1.
        replay_add_output(replay,
                          (ReplayedRows){layers.outputs[i], rig->instance->activation_format, width,
                                         .name = i == 0 ? "the first layer" : "the second layer",
                                         .tolerance = 16 * rig_product_roundoff(rig, &matrix)});
    }
    replay->pass = forward;
    replay->context = &layers;
    replay_perform(replay);
}

static void run_case(RigRunner *run, LinearCase own) {
    static const char *const names[] = {"Gated DeltaNet", "KDA", "Mamba-2"};
    run(attend_linear, &own,
        "%s, %d heads in %d groups of %d by %d, arranged %d, %d taps, rates from %g, %d tokens",
        names[own.rule], own.shape.heads, own.shape.groups, own.shape.key_size,
        own.shape.value_size, own.arranged, own.taps, own.decays.rates[0], own.length);
}

static void run_delta(RigRunner *run, LinearShape shape, Arranged arranged, int32_t taps,
                      Decays decays, int32_t length) {
    run_case(run, (LinearCase){LINEAR_GATED_DELTA, shape, arranged, 32, taps, decays, length});
}

static void run_mamba(RigRunner *run, LinearShape shape, int32_t taps, Decays decays,
                      int32_t length) {
    run_case(run, (LinearCase){LINEAR_MAMBA2, shape, ARRANGED_WHOLE, 32, taps, decays, length});
}

static void run_kda(RigRunner *run, int32_t heads, int32_t size, int32_t taps, Decays decays,
                    int32_t length) {
    LinearShape shape = {heads, heads, size, size};
    run_case(run, (LinearCase){LINEAR_KDA, shape, ARRANGED_WHOLE, 32, taps, decays, length});
}

Test(linear, gated_delta_in_each_arrangement) {
    run_delta(rig_run, (LinearShape){8, 8, 8, 8}, ARRANGED_WHOLE, 2, MIXED, 40);
    run_delta(rig_run, (LinearShape){8, 2, 24, 8}, ARRANGED_TILED, 3, MIXED, 20);
    run_delta(rig_run, (LinearShape){8, 4, 8, 24}, ARRANGED_BY_GROUP, 4, STRONG, 40);
}

Test(linear, kda) {
    run_kda(rig_run, 1, 8, 2, MIXED, 40);
    run_kda(rig_run, 3, 24, 3, MIXED, 20);
    run_kda(rig_run, 2, rig_tests_gpu() ? 128 : 16, 4, UNEVEN, 70);
}

Test(linear, mamba2) {
    run_mamba(rig_run, (LinearShape){8, 1, 8, 8}, 4, MIXED, 40);
    run_mamba(rig_run, (LinearShape){8, 2, 24, 8}, 3, STRONG, 40);
}

Test(large, linear) {
    run_delta(rig_run, (LinearShape){8, 4, 16, 72}, ARRANGED_WHOLE, 4, WEAK, 70);
    run_kda(rig_run, 1, 72, 4, WEAK, 160);
    run_mamba(rig_run, (LinearShape){8, 2, 16, 80}, 4, WEAK, 70);
}

Test(linear, mamba_with_many_keys) {
    run_mamba(rig_run, (LinearShape){8, 2, 256, 16}, 4, MIXED, 40);
    run_mamba(rig_run, (LinearShape){8, 1, 136, 8}, 3, WEAK, 13);
}

Test(large, linear_on_a_gpu) {
    if (!rig_tests_gpu()) {
        cr_skip_test("a CPU would take too long");
    }
    // Enough inputs for the products to be split.
    run_case(rig_run, (LinearCase){LINEAR_GATED_DELTA, (LinearShape){24, 8, 16, 16}, ARRANGED_TILED,
                                   1096, 4, MIXED, 70});
    run_delta(rig_run, (LinearShape){8, 4, 128, 128}, ARRANGED_BY_GROUP, 4, WEAK, 200);
    run_case(rig_run, (LinearCase){LINEAR_MAMBA2, (LinearShape){8, 2, 128, 64}, ARRANGED_WHOLE, 512,
                                   4, WEAK, 200});
    run_kda(rig_run, 1, 128, 4, WEAK, 600);
    run_kda(rig_run, 9, 64, 4, MIXED, 70);
    run_mamba(rig_run, (LinearShape){72, 1, 8, 64}, 4, MIXED, 40);
}

Test(determinism, linear) {
    int32_t size = rig_tests_gpu() ? 128 : 8;
    run_delta(rig_run_deterministic, (LinearShape){8, 2, size, size}, ARRANGED_WHOLE, 4, MIXED, 40);
    run_kda(rig_run_deterministic, 3, size, 3, UNEVEN, 40);
    run_mamba(rig_run_deterministic, (LinearShape){8, 2, size, 8}, 4, MIXED, 40);
}

Test(profile, linear, .init = cr_redirect_stdout) {
    run_delta(rig_run_profiled, (LinearShape){8, 2, 8, 8}, ARRANGED_WHOLE, 4, MIXED, 20);
    rig_expect_in_profile("linear attention");
}
