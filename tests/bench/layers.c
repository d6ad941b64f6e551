// Times the layers that are not dense attention, in published models' shapes, against the work that
// kernels/work.h counts for each. A pass goes through several layers, so that no operand
// stays in the cache, and a GPU replays it as it would a step. Figures are for one layer.
//
//     bench-layers [qwen3-experts] [kimi-experts] [qwen3.5-experts] [gpt-oss-experts] [delta]
//                  [linear] [latent] [convolution] [encoder]
//
// With no GPU it runs only the parts that are named, on the CPU, since they take gigabytes.
#include <uv.h>

#include "config/base/numbers.h"
#include "tests/bench/timing.h"

enum {
    MOST_LAYERS = 20,
    MOST_ROWS = 2048,
    MOST_SEQUENCES = 64,
    POOL_TOKENS = 49152,
    NOISE_NUMBERS = 1000003, // A prime, so that no two rows are alike.
    KIMI_HIDDEN = 2304,
    KIMI_HEADS = 32,
    KIMI_HEAD_SIZE = 128,
};

typedef struct Bench Bench;
// Queues one layer, and returns the least work that it takes.
typedef Work Layer(Bench *bench, int32_t layer);

typedef struct {
    Matrix *matrix;
    MatrixGroup *group;
    Matrix size;
} Weights;

struct Bench {
    Instance *instance;
    StepLimits limits;
    AttentionSpec specs[MOST_LAYERS];
    int32_t layers;
    Layer *layer;
    Weights weights[MOST_LAYERS][4];
    View input;  // [MOST_ROWS][limits.width] activations
    View output; // [MOST_ROWS][limits.width] activations
    ResidualUpdate update;
    Convolution convolution;
    Moe experts;
    LinearAttention linear;
    int32_t *blocks;
    int32_t tokens[MOST_ROWS];
    StepSequence sequences[MOST_SEQUENCES];
    StepBatch batch;
};

static const Load usual_loads[] = {{1, 1, 256}, {64, 1, 640}, {1, MOST_ROWS, MOST_ROWS}, {0}};

// A CPU's caches are small, and so may its memory be.
static Bench *bench_open(Format format, int32_t layers) {
    Bench *bench = memory_allocate(1, sizeof *bench);
    DeviceOptions options = {.threads = (int32_t)uv_available_parallelism()};
    bench->instance = open_instance(DEVICE_AUTO, options, format);
    bench->layers = bench->instance->device->is_accelerator ? layers : DIVIDE_UP(layers, 8);
    return bench;
}

// A matrix group of `count` matrices, or one matrix if that is 0. Its products are as large as its
// inputs.
static Weights make_weights(Bench *bench, MatrixKind kind, Format format, int32_t outputs,
                            int32_t inputs, int32_t count) {
    int32_t part_count = kind == MATRIX_GATE_UP ? 2 : 1;
    MatrixPart *parts = memory_allocate(MAX(count, 1) * part_count, sizeof *parts);
    for (int32_t i = 0; i < MAX(count, 1) * part_count; i++) {
        parts[i].weights = (HostTensor){"random weights", format, outputs, inputs, NULL};
        parts[i].scales = (Fp8Scales){NULL, 128, 128}; // As FP8 is mostly published.
        parts[i].random_deviation = 1 / sqrtf((float)inputs);
    }
    Weights weights = {.size = matrix_of_parts(parts, part_count)};
    Error error;
    Instance *instance = bench->instance;
    require(count > 0
                ? instance_load_matrix_group(instance, kind, parts, part_count, count,
                                             &weights.group, &error)
                : instance_load_matrix(instance, kind, parts, part_count, &weights.matrix, &error),
            &error);
    free(parts);
    return weights;
}

static void fill(Bench *bench, View view, Format format, size_t count, float low, float high) {
    float *values = memory_allocate(NOISE_NUMBERS, sizeof *values);
    for (size_t i = 0; i < NOISE_NUMBERS; i++) {
        values[i] = low + (high - low) * (float)sampling_uniform(i, 0);
    }
    char *packed = memory_allocate(format_bytes(format, count), 1);
    size_t period = format_bytes(format, NOISE_NUMBERS);
    format_pack(format, values, MIN(count, NOISE_NUMBERS), packed);
    for (size_t done = period; done < format_bytes(format, count); done += period) {
        memcpy(packed + done, packed, MIN(period, format_bytes(format, count) - done));
    }
    instance_upload(bench->instance, view, packed, format_bytes(format, count));
    free(packed);
    free(values);
}

static View make_noise(Bench *bench, Format format, size_t count, float low, float high) {
    View view;
    Error error;
    require(instance_allocate(bench->instance, format_bytes(format, count), &view, &error), &error);
    fill(bench, view, format, count, low, high);
    return view;
}

// With a deviation of 1.
static View make_rows(Bench *bench, int32_t width) {
    return make_noise(bench, bench->instance->activation_format, (size_t)MOST_ROWS * width,
                      -sqrtf(3), sqrtf(3));
}

static Norm make_norm(Bench *bench, int32_t width) {
    return (Norm){make_noise(bench, FORMAT_F32, width, 0.5f, 1.5f), .epsilon = 1e-5f};
}

// Fills in the limits that every part shares. Every layer is like `*attention`, if there is one.
static void prepare(Bench *bench, StepLimits limits) {
    Instance *instance = bench->instance;
    int32_t kv_layers = limits.attention != NULL ? bench->layers : 0;
    for (int32_t i = 0; i < kv_layers; i++) {
        bench->specs[i] = *limits.attention;
        bench->specs[i].row = i;
    }
    limits.attention = bench->specs;
    limits.attention_count = kv_layers;
    limits.rows = MOST_ROWS;
    limits.sequences = MOST_SEQUENCES;
    limits.length = POOL_TOKENS;
    limits.vocabulary = BACKEND_WIDTH_UNIT;
    limits.block_size = instance->device->default_block_size;
    limits.kv_format = instance->default_kv_format;
    bench->limits = limits;
    Error error;
    View pool;
    require(instance_prepare(instance, &limits, &error), &error);
    if (limits.state_size > 0) {
        require(instance_create_state_pool(instance, MOST_SEQUENCES + 1, &pool, &error), &error);
    }
    int32_t blocks = POOL_TOKENS / limits.block_size + 1;
    require(instance_create_kv_pool(instance, kv_layers, blocks, &pool, &error), &error);
    if (kv_layers > 0) {
        fill(bench, pool, limits.kv_format, step_page_numbers(&limits) * blocks * kv_layers, -1, 1);
    }
    bench->blocks = shuffled_blocks(blocks - 1);
    bench->input = make_rows(bench, limits.width);
    bench->output = make_rows(bench, limits.width);
    bench->update = (ResidualUpdate){
        .residual = make_noise(bench, FORMAT_F32, (size_t)MOST_ROWS * limits.hidden, -1, 1),
        .scale = 1,
        .norm = make_norm(bench, limits.hidden),
        .normed = make_rows(bench, limits.hidden),
    };
}

static void forward(void *context) {
    Bench *bench = context;
    for (int32_t layer = 0; layer < bench->layers; layer++) {
        bench->layer(bench, layer);
    }
}

static void run_pass(void *context, int32_t index) {
    Bench *bench = context;
    (void)index;
    instance_run(bench->instance, forward, bench);
}

static void make_batch(Bench *bench, Load load) {
    int32_t blocks = DIVIDE_UP(load.length, bench->limits.block_size);
    for (int32_t i = 0; i < load.sequences; i++) {
        bench->sequences[i] = (StepSequence){i * load.rows,
                                             load.rows,
                                             load.length,
                                             {&bench->blocks[(size_t)i * blocks]},
                                             .state_slot = i + 1};
    }
    bench->batch = (StepBatch){
        .tokens = bench->tokens,
        .sequences = bench->sequences,
        .row_count = load.sequences * load.rows,
        .sequence_count = load.sequences,
    };
}

// `loads` ends in an empty one. Closes the bench.
static void report(Bench *bench, Layer *layer, const Load *loads) {
    bench->layer = layer;
    if (bench->limits.state_size > 0) {
        // A first token each, so that the slots hold numbers.
        make_batch(bench, (Load){MOST_SEQUENCES, 1, 1});
        time_calls(bench->instance, &bench->batch, run_pass, bench, 1);
    }
    for (const Load *load = loads; load->sequences > 0; load++) {
        make_batch(bench, *load);
        double seconds = time_calls(bench->instance, &bench->batch, run_pass, bench, 1);
        // A replayed pass makes no calls, so one more call counts the work.
        instance_plan(bench->instance, &bench->batch);
        Work work = layer(bench, 0);
        finish_step(bench->instance);
        char *name = memory_format("%d x %d at %d", load->sequences, load->rows, load->length);
        print_rate(bench->instance, name, work, seconds / bench->layers);
        free(name);
    }
    instance_close(bench->instance);
    free(bench->blocks);
    free(bench);
}

static void print_title(const Bench *bench, const char *title, Format format) {
    printf("\n%s, %s, on %s\n", title, format_name(format), bench->instance->description);
}

static Work run_moe(Bench *bench, int32_t layer) {
    const Weights *weights = bench->weights[layer];
    bench->experts.router = weights[0].matrix;
    bench->experts.gate_up = weights[1].group;
    bench->experts.down = weights[2].group;
    op_run_moe(bench->instance, bench->input, &bench->experts, &bench->update);
    return work_of_moe(&bench->limits, weights[0].size, weights[1].size, weights[2].size,
                       bench->batch.row_count);
}

static void time_experts(const char *title, StepLimits limits, Scoring scoring, Format quantized) {
    const Format formats[] = {FORMAT_BF16, quantized};
    for (const Format *format = formats; format < formats + COUNT_OF(formats); format++) {
        Bench *bench = bench_open(*format, 8);
        print_title(bench, title, *format);
        for (int32_t layer = 0; layer < bench->layers; layer++) {
            Weights *weights = bench->weights[layer];
            weights[0] =
                make_weights(bench, MATRIX_STACKED, FORMAT_BF16, limits.experts, limits.hidden, 0);
            weights[1] = make_weights(bench, MATRIX_GATE_UP, *format, limits.expert_width,
                                      limits.hidden, limits.experts);
            weights[2] = make_weights(bench, MATRIX_STACKED, *format, limits.hidden,
                                      limits.expert_width, limits.experts);
        }
        limits.width = MAX(limits.hidden, 2 * limits.expert_width);
        prepare(bench, limits);
        bench->experts = (Moe){.scoring = scoring, .renormalizes = true, .scale = 1};
        report(bench, run_moe, usual_loads);
    }
}

static void time_qwen3_experts(void) {
    time_experts(
        "Qwen3-30B-A3B's experts (the bytes are those that random choices reach)",
        (StepLimits){.experts = 128, .experts_per_token = 8, .expert_width = 768, .hidden = 2048},
        SCORING_SOFTMAX, FORMAT_Q4_K);
}

static void time_kimi_experts(void) {
    time_experts(
        "Kimi Linear's experts (the bytes are those that random choices reach)",
        (StepLimits){
            .experts = 256, .experts_per_token = 8, .expert_width = 1024, .hidden = KIMI_HIDDEN},
        SCORING_SIGMOID, FORMAT_Q4_K);
}

static void time_qwen3_5_experts(void) {
    time_experts(
        "Qwen3.5-35B-A3B's experts (the bytes are those that random choices reach)",
        (StepLimits){.experts = 256, .experts_per_token = 8, .expert_width = 512, .hidden = 2048},
        SCORING_SOFTMAX, FORMAT_FP8);
}

static void time_gpt_oss_experts(void) {
    time_experts(
        "gpt-oss-20b's experts (the bytes are those that random choices reach)",
        (StepLimits){.experts = 32, .experts_per_token = 4, .expert_width = 2880, .hidden = 2880},
        SCORING_SOFTMAX, FORMAT_MXFP4);
}

static Work attend_linear(Bench *bench, int32_t layer) {
    LinearAttention attention = bench->linear;
    attention.convolution.state = layer * (bench->limits.state_size / bench->layers);
    attention.state = attention.convolution.state +
                      (attention.convolution.taps - 1) * attention.convolution.width;
    op_attend_linear(bench->instance, bench->input, bench->weights[0][0].matrix, &attention,
                     bench->output);
    return work_of_linear(&bench->batch, &attention, bench->instance->activation_format);
}

// Its projections have so few inputs that they cost little more than writing their products.
static void time_linear_shape(const char *title, LinearRule rule, LinearShape shape) {
    static const LinearInput inputs[] = {LINEAR_QUERY, LINEAR_KEY,  LINEAR_VALUE,
                                         LINEAR_GATE,  LINEAR_STEP, LINEAR_BETA};
    const int32_t taps = 4;
    const int32_t hidden = 64;
    int32_t channels = linear_channels(&shape);
    int32_t width = shape.heads * shape.value_size;
    bool is_delta = rule == LINEAR_GATED_DELTA;
    bool is_kda = rule == LINEAR_KDA;
    Bench *bench = bench_open(FORMAT_BF16, 20);
    print_title(bench, title, FORMAT_BF16);
    LinearAttention *attention = &bench->linear;
    *attention = (LinearAttention){
        rule,
        .layout.shape = shape,
        .convolution = {make_noise(bench, FORMAT_F32, taps * channels, -0.5f, 0.5f), .taps = taps,
                        .width = channels},
        .step_biases = make_noise(bench, FORMAT_F32, is_kda ? width : shape.heads, -6, 0),
        .rates = make_noise(bench, FORMAT_F32, shape.heads, -8, -1),
        .skips =
            rule != LINEAR_MAMBA2 ? (View){0} : make_noise(bench, FORMAT_F32, shape.heads, 0, 1),
        .norm = make_norm(bench, width),
    };
    int32_t outputs = linear_arrange(&attention->layout, inputs,
                                     is_kda     ? 3
                                     : is_delta ? 4
                                                : 5,
                                     false);
    bench->weights[0][0] = make_weights(bench, MATRIX_STACKED, FORMAT_BF16, outputs, hidden, 0);
    if (is_delta) {
        int32_t steps = linear_arrange(&attention->layout, inputs + 4, 2, false);
        attention->steps =
            make_weights(bench, MATRIX_STACKED, FORMAT_BF16, steps, hidden, 0).matrix;
    }
    prepare(bench,
            (StepLimits){
                .width = outputs,
                .state_size = bench->layers * ((taps - 1) * channels + width * shape.key_size),
                .linear = shape,
                .linear_rule = rule,
                .hidden = hidden,
            });
    if (is_kda) {
        attention->kda.steps = make_rows(bench, width);
        attention->kda.gates = make_rows(bench, width);
        attention->kda.betas = make_rows(bench, shape.heads);
    }
    report(bench, attend_linear, usual_loads);
}

static void time_linear(void) {
    time_linear_shape("Kimi Linear's delta attention", LINEAR_KDA, (LinearShape){32, 32, 128, 128});
    time_linear_shape("Qwen3.5-35B-A3B's Gated DeltaNet", LINEAR_GATED_DELTA,
                      (LinearShape){32, 16, 128, 128});
    time_linear_shape("Qwen3.5-27B's Gated DeltaNet", LINEAR_GATED_DELTA,
                      (LinearShape){48, 16, 128, 128});
    time_linear_shape("Nemotron 3 Nano's Mamba-2", LINEAR_MAMBA2, (LinearShape){64, 8, 128, 64});
    time_linear_shape("Granite 4.0 H Small's Mamba-2", LINEAR_MAMBA2,
                      (LinearShape){128, 1, 128, 64});
}

static Work attend_mla(Bench *bench, int32_t layer) {
    const Weights *weights = bench->weights[layer];
    Mla attention = {layer, bench->update.norm, weights[1].group, weights[2].group, .scale = 0.07f};
    op_attend_mla(bench->instance, bench->input, weights[0].matrix, &attention, bench->output);
    return work_of_mla(&bench->limits, &bench->batch, layer, weights[0].size, weights[1].size,
                       weights[2].size);
}

static void time_latent(void) {
    static const Load loads[] = {
        {1, 1, 256}, {64, 1, 640}, {1, 1, 40000}, {1, MOST_ROWS, MOST_ROWS}, {0}};
    // A key map has too few inputs for Q4_K's blocks.
    static const Format formats[][2] = {{FORMAT_BF16, FORMAT_BF16}, {FORMAT_Q4_K, FORMAT_Q5_0}};
    const int32_t latent = 512;
    const int32_t shared = 64;
    const int32_t outputs = KIMI_HEADS * (KIMI_HEAD_SIZE + shared) + latent + shared;
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        Bench *bench = bench_open(formats[i][0], 7);
        print_title(bench, "Kimi Linear's latent attention, with its projection and maps",
                    formats[i][0]);
        for (int32_t layer = 0; layer < bench->layers; layer++) {
            Weights *weights = bench->weights[layer];
            weights[0] =
                make_weights(bench, MATRIX_STACKED, formats[i][0], outputs, KIMI_HIDDEN, 0);
            weights[1] = make_weights(bench, MATRIX_STACKED, formats[i][1], latent, KIMI_HEAD_SIZE,
                                      KIMI_HEADS);
            weights[2] = make_weights(bench, MATRIX_STACKED, formats[i][0], KIMI_HEAD_SIZE, latent,
                                      KIMI_HEADS);
        }
        AttentionSpec spec = {KIMI_HEADS, 1, latent + shared, .latent_size = latent};
        prepare(bench, (StepLimits){.width = outputs, .attention = &spec, .hidden = KIMI_HIDDEN});
        report(bench, attend_mla, loads);
    }
}

static Work project_convolved(Bench *bench, int32_t layer) {
    const Weights *weights = bench->weights[layer];
    Convolution convolution = bench->convolution;
    convolution.state = layer * (convolution.taps - 1) * convolution.width;
    op_project_convolved(bench->instance, bench->input, weights->matrix, &convolution,
                         bench->output);
    return work_add(work_of_product(weights->size, bench->batch.row_count),
                    work_of_convolution(&bench->batch, &convolution));
}

static void time_convolution(void) {
    const int32_t width = 2048;
    const int32_t taps = 3;
    Bench *bench = bench_open(FORMAT_BF16, 10);
    print_title(bench, "LFM2-1.2B's convolution, with its projection", FORMAT_BF16);
    for (int32_t layer = 0; layer < bench->layers; layer++) {
        bench->weights[layer][0] =
            make_weights(bench, MATRIX_STACKED, FORMAT_BF16, 3 * width, width, 0);
    }
    prepare(bench, (StepLimits){.width = 3 * width,
                                .state_size = bench->layers * (taps - 1) * width,
                                .hidden = width});
    bench->convolution = (Convolution){make_noise(bench, FORMAT_F32, taps * width, -0.5f, 0.5f),
                                       .taps = taps, .width = width};
    report(bench, project_convolved, usual_loads);
}

static Work encode(Bench *bench, int32_t layer) {
    Instance *instance = bench->instance;
    const Weights *weights = bench->weights[layer];
    const ResidualUpdate *update = &bench->update;
    Attention attention = {
        .layer = layer, .queries = bench->input, .scale = 0.125f, .is_bidirectional = true};
    op_project_qkv(instance, update->normed, weights[0].matrix, &attention);
    op_attend(instance, &attention, bench->output);
    op_project_residual(instance, bench->output, weights[1].matrix, update);
    op_project(instance, update->normed, weights[2].matrix, ACTIVATION_GELU_TANH, bench->output);
    op_project_residual(instance, bench->output, weights[3].matrix, update);
    Work work = work_of_attention(&bench->limits, &bench->batch, 0, true);
    for (size_t i = 0; i < COUNT_OF(bench->weights[layer]); i++) {
        work = work_add(work, work_of_product(weights[i].size, bench->batch.row_count));
    }
    return work;
}

static void time_encoder(void) {
    static const Load loads[] = {{1, 1024, 1024}, {0}};
    const int32_t hidden = 768;
    Bench *bench = bench_open(FORMAT_BF16, 4);
    print_title(bench, "A whole layer of SigLIP at a width of 768", FORMAT_BF16);
    for (int32_t layer = 0; layer < bench->layers; layer++) {
        Weights *weights = bench->weights[layer];
        weights[0] = make_weights(bench, MATRIX_STACKED, FORMAT_BF16, 3 * hidden, hidden, 0);
        weights[1] = make_weights(bench, MATRIX_STACKED, FORMAT_BF16, hidden, hidden, 0);
        weights[2] = make_weights(bench, MATRIX_STACKED, FORMAT_BF16, 4 * hidden, hidden, 0);
        weights[3] = make_weights(bench, MATRIX_STACKED, FORMAT_BF16, hidden, 4 * hidden, 0);
    }
    AttentionSpec spec = {.query_heads = 12, .kv_heads = 12, .head_size = 64};
    prepare(bench, (StepLimits){.width = 4 * hidden, .attention = &spec, .hidden = hidden});
    bench->update.norm.bias = make_noise(bench, FORMAT_F32, hidden, -0.5f, 0.5f);
    report(bench, encode, loads);
}

static bool has_gpu(void) {
    Bench *bench = bench_open(FORMAT_BF16, 0);
    bool is_accelerator = bench->instance->device->is_accelerator;
    instance_close(bench->instance);
    free(bench);
    return is_accelerator;
}

int main(int argc, char **argv) {
    static const Part parts[] = {
        {"qwen3-experts", time_qwen3_experts},
        {"kimi-experts", time_kimi_experts},
        {"qwen3.5-experts", time_qwen3_5_experts},
        {"gpt-oss-experts", time_gpt_oss_experts},
        {"linear", time_linear},
        {"latent", time_latent},
        {"convolution", time_convolution},
        {"encoder", time_encoder},
    };
    if (argc == 1 && !has_gpu()) {
        puts("There is no GPU, and no part was named for the CPU.");
        return EXIT_SUCCESS;
    }
    return run_parts(parts, COUNT_OF(parts), argc, argv);
}
