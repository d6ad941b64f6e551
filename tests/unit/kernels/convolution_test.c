// project_convolved, in two layers whose states lie side by side.
#include "tests/unit/kernels/replay.h"

typedef struct {
    Format format;
    Fp8Kind fp8;
    int32_t inputs;
    int32_t width;
    int32_t taps;
    bool biased;
    int32_t length;
} ConvolutionShape;

typedef struct {
    Rig *rig;
    View input;
    Matrix *matrix;
    Convolution convolution;
    int32_t count;
    View outputs[2];
} Layers;

static void forward(void *context) {
    const Layers *layers = context;
    Convolution convolution = layers->convolution;
    for (int32_t i = 0; i < layers->count; i++) {
        op_project_convolved(layers->rig->instance, layers->input, layers->matrix, &convolution,
                             layers->outputs[i]);
        convolution.state += (convolution.taps - 1) * convolution.width;
    }
}

static void convolve(Rig *rig, const void *argument) {
    const ConvolutionShape *shape = argument;
    int32_t width = shape->width;
    MatrixShape matrix = {
        .formats = {shape->format},
        .inputs = shape->inputs,
        .outputs = {3 * width},
        .biased = {shape->biased},
        .fp8 = {shape->fp8},
    };
    Layers layers = {rig, .matrix = rig_random_matrix(rig, &matrix),
                     .count = rig->is_reference ? 1 : 2};
    StepLimits limits = {
        .width = MAX(shape->inputs, 3 * width),
        .state_size = BACKEND_WIDTH_UNIT + 2 * (shape->taps - 1) * width,
    };
    Replay *replay = replay_create(rig, limits, 0, shape->length);
    layers.input = replay_add_inputs_of(replay, &matrix);
    layers.convolution = (Convolution){
        .weights = rig_random_floats(rig, shape->taps * width, -0.5f, 0.5f),
        .taps = shape->taps,
        .width = width,
        .state = BACKEND_WIDTH_UNIT,
    };
    if (shape->biased) {
        layers.convolution.bias = rig_random_floats(rig, width, -0.5f, 0.5f);
    }
    for (int32_t i = 0; i < layers.count; i++) {
        layers.outputs[i] = replay_allocate(replay, width);
        // Each of three products' errors is multiplied by the other two: twice a gated product's.
        replay_add_output(replay,
                          (ReplayedRows){layers.outputs[i], rig->instance->activation_format, width,
                                         .name = i == 0 ? "the first layer" : "the second layer",
                                         .tolerance = 10 * rig_product_roundoff(rig, &matrix)});
    }
    replay->pass = forward;
    replay->context = &layers;
    replay_perform(replay);
}

static void run_shape(RigRunner *run, ConvolutionShape shape) {
    run(convolve, &shape, "convolution of %d with %d taps%s, from %d inputs in %s, FP8 kind %d",
        shape.width, shape.taps, shape.biased ? " and biases" : "", shape.inputs,
        format_name(shape.format), shape.fp8);
}

Test(convolution, small_shapes) {
    run_shape(rig_run, (ConvolutionShape){FORMAT_F32, FP8_NONE, 8, 8, 2, false, 20});
    run_shape(rig_run, (ConvolutionShape){FORMAT_BF16, FP8_NONE, 24, 72, 3, true, 70});
    run_shape(rig_run, (ConvolutionShape){FORMAT_Q8_0, FP8_NONE, 32, 40, 4, true, 20});
    run_shape(rig_run, (ConvolutionShape){FORMAT_BF16, FP8_BY_OUTPUT, 32, 32, 3, false, 20});
}

Test(large, convolution) {
    int32_t inputs = rig_tests_gpu() ? 2048 : 32;
    run_shape(rig_run, (ConvolutionShape){FORMAT_BF16, FP8_NONE, inputs, 2048, 3, false,
                                          rig_tests_gpu() ? 100 : 20});
}

Test(large, convolution_on_a_gpu) {
    if (!rig_tests_gpu()) {
        cr_skip_test("a CPU would take too long");
    }
    run_shape(rig_run, (ConvolutionShape){FORMAT_Q4_K, FP8_NONE, 2048, 2048, 3, false, 40});
    run_shape(rig_run, (ConvolutionShape){FORMAT_F16, FP8_NONE, 64, 264, 4, true, 1100});
}

Test(determinism, convolution) {
    int32_t width = rig_tests_gpu() ? 1024 : 32;
    run_shape(rig_run_deterministic,
              (ConvolutionShape){FORMAT_BF16, FP8_NONE, width, width, 3, false, 100});
    run_shape(rig_run_deterministic,
              (ConvolutionShape){FORMAT_Q4_0, FP8_NONE, width, width, 4, true, 40});
}

Test(profile, convolution, .init = cr_redirect_stdout) {
    run_shape(rig_run_profiled, (ConvolutionShape){FORMAT_BF16, FP8_NONE, 8, 8, 3, false, 20});
    rig_expect_in_profile("project and convolve");
}
