// Times each operation of the GPU backend in Llama-3.1-8B's shapes, on random numbers, and gives
// its share of the card's memory bandwidth or arithmetic, whichever binds it.
//
//     bench-kernels [formats] [loads]
#include "config/base/numbers.h"
#include "tests/bench/timing.h"

enum {
    HIDDEN = 4096,
    FEED_FORWARD = 14336,
    QUERY_HEADS = 32,
    KV_HEADS = 8,
    HEAD_SIZE = 128,
    KV_WIDTH = KV_HEADS * HEAD_SIZE,
    QKV_WIDTH = HIDDEN + 2 * KV_WIDTH,
    VOCABULARY = 128256,
    LAYERS = 6, // Taken in turn, so that no operand stays in the cache.
    MOST_ROWS = 8192,
    MOST_SEQUENCES = 256,
    POOL_TOKENS = 200000,
};

typedef struct {
    Matrix *qkv;
    Matrix *output;
    Matrix *gated;
    Matrix *down;
    Format format;
} Layer;

typedef struct {
    Instance *instance;
    uint16_t *noise; // As many bfloat16 numbers as the largest matrix has.
    Layer layers[LAYERS];
    Matrix *head;
    View attended;
    View expanded;
    View logits;
    ResidualUpdate update;
    Attention attention;
    int32_t *blocks; // Shuffled.
    int32_t tokens[MOST_ROWS];
    StepSequence sequences[MOST_SEQUENCES];
    StepSample samples[MOST_SEQUENCES];
    StepBatch batch;
} Bench;

// Queues one layer's operation, and returns the least work that it takes.
typedef Work Operation(Bench *bench, int32_t layer);

static uint16_t *make_noise(size_t count) {
    enum {
        PERIOD = 1000003
    };
    uint16_t *noise = memory_allocate(count, sizeof *noise);
    for (size_t i = 0; i < PERIOD; i++) {
        double radius = sqrt(-2 * log(1 - sampling_uniform(i, 0)));
        float value = (float)(0.02 * radius * cos(2 * M_PI * sampling_uniform(i, 1)));
        format_pack(FORMAT_BF16, &value, 1, &noise[i]);
    }
    for (size_t i = PERIOD; i < count; i++) {
        noise[i] = noise[i - PERIOD];
    }
    return noise;
}

// Random weights in `format`, as many as a layer's largest matrix has. The caller frees them.
static void *quantize_noise(const Bench *bench, Format format) {
    enum {
        PERIOD = 256 * 251
    };
    float *values = memory_allocate(PERIOD, sizeof *values);
    format_unpack(FORMAT_BF16, bench->noise, PERIOD, values);
    size_t bytes = format_bytes(format, PERIOD);
    size_t periods = DIVIDE_UP((size_t)FEED_FORWARD * HIDDEN, PERIOD);
    char *packed = memory_allocate(periods, bytes);
    pack_noise(format, values, PERIOD, packed);
    for (size_t i = 1; i < periods; i++) {
        memcpy(packed + i * bytes, packed, bytes);
    }
    free(values);
    return packed;
}

static Matrix *make_matrix(Bench *bench, MatrixKind kind, HostTensor tensor, int32_t outputs,
                           int32_t inputs) {
    tensor.rows = outputs;
    tensor.columns = inputs;
    MatrixPart parts[2] = {{.weights = tensor}, {.weights = tensor}};
    Matrix *matrix = NULL;
    Error error;
    int32_t count = kind == MATRIX_GATE_UP ? 2 : 1;
    require(instance_load_matrix(bench->instance, kind, parts, count, &matrix, &error), &error);
    return matrix;
}

static void make_layers(Bench *bench, Format format) {
    void *packed = format != FORMAT_BF16 ? quantize_noise(bench, format) : NULL;
    HostTensor noise = {"noise", format, .data = packed != NULL ? packed : bench->noise};
    for (int32_t i = 0; i < LAYERS; i++) {
        bench->layers[i] = (Layer){
            make_matrix(bench, MATRIX_STACKED, noise, QKV_WIDTH, HIDDEN),
            make_matrix(bench, MATRIX_STACKED, noise, HIDDEN, HIDDEN),
            make_matrix(bench, MATRIX_GATE_UP, noise, FEED_FORWARD, HIDDEN),
            make_matrix(bench, MATRIX_STACKED, noise, HIDDEN, FEED_FORWARD),
            format,
        };
    }
    free(packed);
}

static View make_view(Bench *bench, const void *data, size_t bytes) {
    View view;
    Error error;
    require(instance_allocate(bench->instance, bytes, &view, &error), &error);
    instance_upload(bench->instance, view, data, bytes);
    return view;
}

static View make_rows(Bench *bench, size_t rows, size_t row_bytes) {
    return make_view(bench, bench->noise, rows * row_bytes);
}

static void make_kv_pool(Bench *bench) {
    int32_t block_size = bench->instance->device->default_block_size;
    int32_t count = POOL_TOKENS / block_size;
    RotaryEmbedding rope = {make_rows(bench, 1, HEAD_SIZE / 2 * sizeof(float)), .scale = 1,
                            HEAD_SIZE / 2};
    AttentionSpec specs[LAYERS];
    for (int32_t i = 0; i < LAYERS; i++) {
        specs[i] = (AttentionSpec){QUERY_HEADS, KV_HEADS, HEAD_SIZE, .rope = rope, .row = i};
    }
    StepLimits limits = {
        .rows = MOST_ROWS,
        .sequences = MOST_SEQUENCES,
        .length = POOL_TOKENS,
        .vocabulary = VOCABULARY,
        .width = 2 * FEED_FORWARD,
        .attention = specs,
        .attention_count = LAYERS,
        .block_size = block_size,
        .kv_format = FORMAT_BF16,
    };
    Error error;
    View pool;
    require(instance_prepare(bench->instance, &limits, &error), &error);
    require(instance_create_kv_pool(bench->instance, LAYERS, count + 1, &pool, &error), &error);
    size_t layer_bytes = (size_t)(count + 1) * block_size * 4 * KV_WIDTH;
    for (int32_t layer = 0; layer < LAYERS; layer++, pool.offset += layer_bytes) {
        instance_upload(bench->instance, pool, bench->noise, layer_bytes);
    }
    bench->blocks = shuffled_blocks(count);
}

static void make_model(Bench *bench, Format format) {
    bench->noise = make_noise((size_t)VOCABULARY * HIDDEN);
    HostTensor noise = {"noise", FORMAT_BF16, .data = bench->noise};
    bench->head = make_matrix(bench, MATRIX_STACKED, noise, VOCABULARY, HIDDEN);
    float ones[HIDDEN];
    for (int32_t i = 0; i < HIDDEN; i++) {
        ones[i] = 1;
    }
    bench->update = (ResidualUpdate){
        .residual = make_rows(bench, MOST_ROWS, HIDDEN * sizeof(float)),
        .scale = 1,
        .norm = {make_view(bench, ones, sizeof ones), .epsilon = 1e-5F},
        .normed = make_rows(bench, MOST_ROWS, HIDDEN * sizeof(uint16_t)),
    };
    bench->attention = (Attention){
        .queries = make_rows(bench, MOST_ROWS, HIDDEN * sizeof(uint16_t)),
        .scale = 1 / sqrtf(HEAD_SIZE),
    };
    bench->attended = make_rows(bench, MOST_ROWS, HIDDEN * sizeof(uint16_t));
    bench->expanded = make_rows(bench, MOST_ROWS, FEED_FORWARD * sizeof(uint16_t));
    bench->logits = make_rows(bench, MOST_SEQUENCES, VOCABULARY * sizeof(float));
    make_layers(bench, format);
    make_kv_pool(bench);
}

static void make_batch(Bench *bench, Load load) {
    int32_t blocks = DIVIDE_UP(load.length, bench->instance->device->default_block_size);
    for (int32_t i = 0; i < load.sequences; i++) {
        bench->sequences[i] = (StepSequence){i * load.rows,
                                             load.rows,
                                             load.length,
                                             {&bench->blocks[(size_t)i * blocks]},
                                             .state_slot = BACKEND_NULL_STATE};
        bench->samples[i] = (StepSample){
            .row = (i + 1) * load.rows - 1,
            .scored_token = STEP_NO_TOKEN,
            .top_logprobs = -1,
            .slot = i,
            .sampling = {.temperature = 0.8F, .top_p = 0.9F, .repetition_penalty = 1, .seed = i},
        };
    }
    bench->batch = (StepBatch){
        .tokens = bench->tokens,
        .sequences = bench->sequences,
        .samples = bench->samples,
        .row_count = load.sequences * load.rows,
        .sequence_count = load.sequences,
        .sample_count = load.sequences,
    };
}

static Work product_work(Format format, double rows, size_t outputs, size_t inputs) {
    return (Work){(double)format_bytes(format, outputs * inputs),
                  2 * rows * (double)(outputs * inputs)};
}

static Work project_qkv(Bench *bench, int32_t layer) {
    bench->attention.layer = layer;
    op_project_qkv(bench->instance, bench->update.normed, bench->layers[layer].qkv,
                   &bench->attention);
    return product_work(bench->layers[layer].format, bench->batch.row_count, QKV_WIDTH, HIDDEN);
}

static Work attend(Bench *bench, int32_t layer) {
    bench->attention.layer = layer;
    op_attend(bench->instance, &bench->attention, bench->attended);
    const StepSequence *each = bench->sequences;
    double keys_seen = each->length - (each->row_count - 1) / 2.0;
    return (Work){4.0 * KV_WIDTH * each->length * bench->batch.sequence_count,
                  4.0 * HIDDEN * keys_seen * bench->batch.row_count};
}

static Work project_output(Bench *bench, int32_t layer) {
    op_project_residual(bench->instance, bench->attended, bench->layers[layer].output,
                        &bench->update);
    return product_work(bench->layers[layer].format, bench->batch.row_count, HIDDEN, HIDDEN);
}

static Work project_glu(Bench *bench, int32_t layer) {
    op_project_glu(bench->instance, bench->update.normed, bench->layers[layer].gated, GLU_SWIGLU,
                   bench->expanded);
    return product_work(bench->layers[layer].format, bench->batch.row_count, 2 * FEED_FORWARD,
                        HIDDEN);
}

static Work project_down(Bench *bench, int32_t layer) {
    op_project_residual(bench->instance, bench->expanded, bench->layers[layer].down,
                        &bench->update);
    return product_work(bench->layers[layer].format, bench->batch.row_count, HIDDEN, FEED_FORWARD);
}

static Work project_logits(Bench *bench, int32_t layer) {
    (void)layer;
    op_project_logits(bench->instance, bench->update.normed, bench->head, 1, 0,
                      bench->batch.sample_count, bench->logits);
    return product_work(FORMAT_BF16, bench->batch.sample_count, VOCABULARY, HIDDEN);
}

static Work sample(Bench *bench, int32_t layer) {
    (void)layer;
    op_sample(bench->instance, 0, bench->batch.sample_count, bench->logits);
    return (Work){4.0 * VOCABULARY * bench->batch.sample_count, 0};
}

typedef struct {
    Bench *bench;
    Operation *operation;
    Work *work;
} Timed;

static void call_operation(void *context, int32_t index) {
    const Timed *timed = context;
    *timed->work = timed->operation(timed->bench, index % LAYERS);
}

static double time_operation(Bench *bench, Operation *operation, Work *work) {
    Timed timed = {bench, operation, work};
    return time_calls(bench->instance, &bench->batch, call_operation, &timed, LAYERS);
}

static void report(Bench *bench, Load load) {
    static const struct {
        const char *name;
        Operation *operation;
    } operations[] = {
        {"QKV, RoPE, KV write", project_qkv},
        {"attention", attend},
        {"output, add, norm", project_output},
        {"gate and up", project_glu},
        {"down, add, norm", project_down},
        {"logits", project_logits},
        {"top-p sampling", sample},
    };
    make_batch(bench, load);
    printf("\n%d x %d rows, at a length of %d\n", load.sequences, load.rows, load.length);
    for (size_t i = 0; i < COUNT_OF(operations); i++) {
        Work work;
        double seconds = time_operation(bench, operations[i].operation, &work);
        print_rate(bench->instance, operations[i].name, work, seconds);
    }
}

// Larger batches would lower the clock for the formats that follow.
static void report_formats(Bench *bench) {
    printf("\nGate and up in each format, at 1 and 16 rows: share of bandwidth\n");
    for (Format format = FORMAT_BF16; (int)format < FORMAT_COUNT; format++) {
        make_layers(bench, format);
        printf("  %-9s", format_name(format));
        for (int32_t rows = 1; rows <= 16; rows *= 16) {
            make_batch(bench, (Load){1, rows, rows});
            Work work;
            double seconds = time_operation(bench, project_glu, &work);
            printf(" %6.1f us %5.1f%%", 1e6 * seconds,
                   100 * work.bytes / seconds / bench->instance->device->peak_bandwidth);
        }
        printf("\n");
    }
}

static void report_loads(Bench *bench) {
    static const Load loads[] = {
        {1, 1, 256}, {64, 1, 640}, {256, 1, 192}, {128, 1, 1536}, {1, 1, 40000}, {2, 4096, 4096},
    };
    for (size_t i = 0; i < COUNT_OF(loads); i++) {
        report(bench, loads[i]);
    }
}

// A backend prepares for the formats that it has seen, so each part gets a new one.
static void run_part(Format format, void (*part)(Bench *)) {
    Bench bench = {0};
    bench.instance = open_instance(DEVICE_CUDA, (DeviceOptions){.threads = 4}, FORMAT_BF16);
    printf("%s, against %.2f TB/s and %.0f TFLOP/s\n", bench.instance->description,
           bench.instance->device->peak_bandwidth / 1e12,
           bench.instance->device->peak_arithmetic / 1e12);
    make_model(&bench, format);
    part(&bench);
    instance_close(bench.instance);
    free(bench.blocks);
    free(bench.noise);
}

static void time_formats(void) {
    run_part(FORMAT_FP8, report_formats);
}

static void time_loads(void) {
    run_part(FORMAT_BF16, report_loads);
}

int main(int argc, char **argv) {
    static const Part parts[] = {{"formats", time_formats}, {"loads", time_loads}};
    return run_parts(parts, COUNT_OF(parts), argc, argv);
}
