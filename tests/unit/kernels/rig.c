#include "tests/unit/kernels/rig.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "kernels/formats/block.h"
#include "kernels/fp8.h"
#include "kernels/sampling.h"

const int32_t rig_row_counts[RIG_ROW_COUNTS] = {1,   2,   7,   8,   9,   17,  33,   64,  65,
                                                128, 130, 200, 256, 257, 600, 1100, 2048};

enum {
    VARIANTS = 4,
};

static const BackendOptions cpu_variants[VARIANTS] = {
    {.format = FORMAT_BF16, .threads = 2},
    {.format = FORMAT_F32, .threads = 3},
    {.format = FORMAT_BF16, .threads = 2, .kernel_generations_back = 1},
    {.format = FORMAT_F16, .threads = 1, .kernel_generations_back = 2},
};

static const BackendOptions cuda_variants[VARIANTS] = {
    {.format = FORMAT_BF16},
    {.format = FORMAT_F16},
    {.format = FORMAT_BF16, .kernel_generations_back = 1},
    {.format = FORMAT_F16, .kernel_generations_back = 1},
};

#define MUST(rig, call, error)                                                                     \
    do {                                                                                           \
        Status status = (call);                                                                    \
        cr_assert(status == STATUS_OK, "%s: %s", (rig)->label, (error).message);                   \
    } while (0)

bool rig_tests_cuda(void) {
    const char *device = getenv("PAGODA_TEST_DEVICE");
    return device != NULL && strcmp(device, "cuda") == 0;
}

// With no options, runs the reference.
static void run_once(Scenario *scenario, const void *shape, const char *name,
                     const BackendOptions *options, Numbers *expected) {
    Rig rig = {.is_reference = options == NULL, .expected = expected};
    Error error = {0};
    if (options == NULL) {
        snprintf(rig.label, sizeof rig.label, "reference, %s", name);
        MUST(&rig, backend_open_reference(&(BackendOptions){0}, &rig.backend, &error), error);
    } else {
        rig.format = options->format;
        DeviceKind kind = rig_tests_cuda() ? DEVICE_CUDA : DEVICE_CPU;
        snprintf(rig.label, sizeof rig.label, "%s, %d generations back, %s",
                 format_name(options->format), options->kernel_generations_back, name);
        MUST(&rig, backend_open(kind, options, &(Log){0}, &rig.backend, &error), error);
    }
    rig.call = rig.backend->operations;
    scenario(&rig, shape);
    rig.call->close(rig.backend);
    free(rig.blocks);
}

void rig_run(Scenario *scenario, const void *shape, const char *format, ...) {
    char name[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);

    Numbers expected[RIG_MAX_KEYS] = {0};
    run_once(scenario, shape, name, NULL, expected);
    const BackendOptions *variants = rig_tests_cuda() ? cuda_variants : cpu_variants;
    for (int i = 0; i < VARIANTS; i++) {
        run_once(scenario, shape, name, &variants[i], expected);
    }
    for (int i = 0; i < RIG_MAX_KEYS; i++) {
        free(expected[i].values);
    }
}

void rig_run_deterministic(Scenario *scenario, const void *shape, const char *name) {
    for (int i = 0; i < VARIANTS; i++) {
        BackendOptions options = rig_tests_cuda() ? cuda_variants[i] : cpu_variants[i];
        options.deterministic = true;
        run_once(scenario, shape, name, &options, NULL);
    }
}

static void shuffle_blocks(Rig *rig, int32_t count) {
    rig->blocks = memory_allocate(count, sizeof *rig->blocks);
    rig->blocks_left = count;
    for (int32_t i = 0; i < count; i++) {
        uint32_t other = rig_random(rig, i + 1);
        rig->blocks[i] = rig->blocks[other];
        rig->blocks[other] = BACKEND_NULL_BLOCK + 1 + i;
    }
}

static int32_t given_or(int32_t given, int32_t otherwise) {
    return given > 0 ? given : otherwise;
}

void rig_prepare(Rig *rig, StepLimits limits, int32_t layers, int32_t blocks) {
    limits.rows = given_or(limits.rows, RIG_MAX_ROWS);
    limits.sequences = given_or(limits.sequences, 256);
    limits.length = given_or(limits.length, RIG_MAX_ROWS);
    limits.bans = given_or(limits.bans, RIG_MAX_ROWS);
    limits.vocabulary = given_or(limits.vocabulary, 64);
    limits.query_heads = given_or(limits.query_heads, 1);
    limits.kv_heads = given_or(limits.kv_heads, 1);
    limits.head_size = given_or(limits.head_size, 64);
    limits.block_size = given_or(limits.block_size, 16);
    limits.width = MAX(limits.width, (limits.query_heads + 2 * limits.kv_heads) * limits.head_size);
    rig->limits = limits;

    Error error = {0};
    View pool = {0};
    MUST(rig, rig->call->prepare(rig->backend, &limits, &error), error);
    MUST(rig, rig->call->create_kv_pool(rig->backend, layers, blocks + 1, &pool, &error), error);
    size_t block = (size_t)2 * limits.kv_heads * limits.block_size * limits.head_size;
    rig_spoil(rig, pool, limits.kv_format, block * layers * (blocks + 1));
    shuffle_blocks(rig, blocks);
}

const int32_t *rig_take_blocks(Rig *rig, int32_t length) {
    rig->blocks_left -= DIVIDE_UP(length, rig->limits.block_size);
    cr_assert(rig->blocks_left >= 0, "%s: the test's pool is too small", rig->label);
    return rig->blocks + rig->blocks_left;
}

uint32_t rig_random(Rig *rig, uint32_t bound) {
    return (uint32_t)((sampling_mix(++rig->random) >> 32) * bound >> 32);
}

float *rig_uniform(Rig *rig, size_t count, float low, float high) {
    // Whole multiples of a power of two, and at most 256 of it: bfloat16 has eight bits.
    float unit = exp2f(ceilf(log2f(fmaxf(fabsf(low), fabsf(high)))) - 8);
    int32_t least = (int32_t)(low / unit);
    uint32_t choices = (uint32_t)((int32_t)(high / unit) - least + 1);
    float *values = memory_allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = unit * (float)(least + (int32_t)rig_random(rig, choices));
    }
    return values;
}

View rig_allocate(Rig *rig, Format format, size_t count) {
    Error error = {0};
    View view = {0};
    size_t bytes = BACKEND_ALIGNMENT + format_bytes(format, count);
    MUST(rig, rig->call->allocate(rig->backend, bytes, &view, &error), error);
    view.offset += BACKEND_ALIGNMENT; // So that an operation that ignores offsets fails.
    rig_spoil(rig, view, format, count);
    return view;
}

void rig_spoil(Rig *rig, View view, Format format, size_t count) {
    size_t bytes = format_bytes(format, count);
    void *ones = memset(memory_allocate(bytes, 1), 0xFF, bytes); // NaN in every format.
    rig->call->upload(rig->backend, view, ones, bytes);
    free(ones);
}

static void *packed_copy(Format format, const float *values, size_t count) {
    void *packed = memory_allocate(format_bytes(format, count), 1);
    format_pack(format, values, count, packed);
    return packed;
}

void rig_upload(Rig *rig, View view, Format format, const float *values, size_t count) {
    void *packed = packed_copy(format, values, count);
    rig->call->upload(rig->backend, view, packed, format_bytes(format, count));
    free(packed);
}

Numbers rig_download(Rig *rig, View view, Format format, size_t count) {
    void *packed = memory_allocate(format_bytes(format, count), 1);
    rig->call->download(rig->backend, view, packed, format_bytes(format, count));
    Numbers numbers = {memory_allocate(count, sizeof(float)), count};
    format_unpack(format, packed, count, numbers.values);
    free(packed);
    return numbers;
}

// At an odd address, as a file may hold it.
static HostTensor tensor_of(Format format, const float *values, int32_t rows, int32_t columns) {
    size_t count = (size_t)rows * columns;
    char *memory = memory_allocate(format_bytes(format, count) + 1, 1);
    format_pack(format, values, count, memory + 1);
    return (HostTensor){"tensor", format, rows, columns, memory + 1};
}

static void tensor_free(const HostTensor *tensor) {
    if (tensor->data != NULL) {
        free((char *)tensor->data - 1);
    }
}

// Every bit is random, but that the scales keep the weights' variance near that of numbers between
// -size and size. They have both signs.
static void random_block(Rig *rig, const BlockLayout *layout, float size, uint8_t *packed) {
    for (int i = 0; i < layout->bytes; i++) {
        packed[i] = (uint8_t)rig_random(rig, 256);
    }
    Block block;
    block_decode(layout, packed, &block);
    float highest = (float)block_level(layout, (1 << bit_array_width(&layout->codes)) - 1);
    float unit = size * (float)(512 + rig_random(rig, 512)) / (rig_random(rig, 2) ? 768 : -768);
    if (block_has_subs(layout)) {
        unit *= sqrtf(3) / (float)((1 << bit_array_width(&layout->subs)) - 1 - layout->subs.zero);
    }
    block.scale = unit / highest;
    block.min_scale = block_has_subs(layout) ? unit / 2 : -unit / 2;
    block_encode(layout, &block, packed);
}

static HostTensor random_tensor(Rig *rig, Format format, int32_t rows, int32_t columns,
                                float size) {
    if (format_is_quantized(format)) {
        const BlockLayout *layout = block_layout(format);
        size_t bytes = format_bytes(format, (size_t)rows * columns);
        uint8_t *memory = memory_allocate(bytes + 1, 1);
        for (size_t done = 0; done < bytes; done += layout->bytes) {
            random_block(rig, layout, size, memory + 1 + done);
        }
        return (HostTensor){"tensor", format, rows, columns, memory + 1};
    }
    float *values = rig_uniform(rig, (size_t)rows * columns, -size, size);
    HostTensor tensor = tensor_of(format, values, rows, columns);
    free(values);
    return tensor;
}

// Outputs differ in size, and the fourth is all zero.
static HostTensor tensor_to_round(Rig *rig, Format format, int32_t rows, int32_t columns,
                                  float size) {
    float *values = rig_uniform(rig, (size_t)rows * columns, -size, size);
    for (size_t i = 0; i < (size_t)rows * columns; i++) {
        size_t row = i / columns;
        values[i] *= row == 3 ? 0 : row % 3 == 1 ? 0.25f : 1;
    }
    HostTensor tensor = tensor_of(format, values, rows, columns);
    free(values);
    return tensor;
}

static MatrixPart random_fp8_part(Rig *rig, Fp8Kind kind, Format format, int32_t outputs,
                                  int32_t inputs, float size) {
    if (kind == FP8_ON_LOADING) {
        return (MatrixPart){.weights = tensor_to_round(rig, format, outputs, inputs, size),
                            .to_fp8 = true};
    }
    if (kind == FP8_UNSCALED) {
        return (MatrixPart){.weights = random_tensor(rig, FORMAT_FP8, outputs, inputs, size)};
    }
    const Fp8Scales blocks[] = {
        [FP8_BY_TENSOR] = {NULL, outputs, inputs},
        [FP8_BY_OUTPUT] = {NULL, 1, inputs},
        [FP8_BY_BLOCK] = {NULL, 128, 128},
        [FP8_BY_FLAT_BLOCK] = {NULL, 24, 256},
    };
    MatrixPart part = {.weights = random_tensor(rig, FORMAT_FP8, outputs, inputs, FORMAT_FP8_MAX),
                       .scales = blocks[kind]};
    int32_t count = DIVIDE_UP(outputs, part.scales.outputs) * DIVIDE_UP(inputs, part.scales.inputs);
    float *scales = rig_uniform(rig, count, 0.5f, 1.25f);
    for (int32_t i = 0; i < count; i++) {
        scales[i] *= size / FORMAT_FP8_MAX;
    }
    part.scales.values = scales;
    return part;
}

static Matrix *load_and_free(Rig *rig, MatrixKind kind, const MatrixPart *parts, int32_t count) {
    Error error = {0};
    Matrix *matrix = NULL;
    MUST(rig, rig->call->load_matrix(rig->backend, kind, parts, count, &matrix, &error), error);
    for (int32_t i = 0; i < count; i++) {
        tensor_free(&parts[i].weights);
        tensor_free(&parts[i].bias);
        free((float *)parts[i].scales.values);
    }
    return matrix;
}

Matrix *rig_random_matrix(Rig *rig, const MatrixShape *shape) {
    MatrixPart parts[COUNT_OF(shape->outputs)] = {0};
    float size = 3 / sqrtf((float)shape->inputs);
    int32_t count = 0;
    for (; count < (int32_t)COUNT_OF(parts) && shape->outputs[count] > 0; count++) {
        int32_t outputs = shape->outputs[count];
        Format format = shape->formats[count] != 0 ? shape->formats[count] : shape->formats[0];
        if (shape->fp8[count] != FP8_NONE) {
            parts[count] =
                random_fp8_part(rig, shape->fp8[count], format, outputs, shape->inputs, size);
        } else {
            parts[count].weights = random_tensor(rig, format, outputs, shape->inputs, size);
        }
        if (shape->biased[count]) {
            Format bias_format = format_is_quantized(format) ? FORMAT_F32 : format;
            parts[count].bias = random_tensor(rig, bias_format, 1, outputs, 0.5f);
        }
    }
    return load_and_free(rig, shape->kind, parts, count);
}

static bool is_quantized(const MatrixShape *shape) {
    return format_is_quantized(shape->formats[0]) || format_is_quantized(shape->formats[1]) ||
           format_is_quantized(shape->formats[2]);
}

static bool has_fp8(const MatrixShape *shape) {
    return shape->fp8[0] != FP8_NONE || shape->fp8[1] != FP8_NONE || shape->fp8[2] != FP8_NONE;
}

bool rig_rounds_inputs(const Rig *rig, const MatrixShape *shape) {
    bool rounds = rig->backend->rounds_inputs_to_fp8 && shape->inputs % 16 == 0;
    for (size_t i = 0; i < COUNT_OF(shape->outputs) && shape->outputs[i] > 0; i++) {
        Fp8Kind kind = shape->fp8[i];
        rounds = rounds && kind != FP8_NONE && (kind != FP8_BY_BLOCK || shape->inputs <= 128) &&
                 (kind != FP8_BY_FLAT_BLOCK || shape->inputs <= 256);
    }
    return rounds;
}

// Each row is FP8 codes, the largest among them, times a scale of its own that has at most four
// bits.
static float *fp8_inputs(Rig *rig, int32_t rows, int32_t width) {
    float *values = rig_uniform(rig, (size_t)rows * width, -FORMAT_FP8_MAX, FORMAT_FP8_MAX);
    for (float *row = values; row < values + (size_t)rows * width; row += width) {
        float scale = (float)(5 + rig_random(rig, 5)) * 0x1p-12f;
        float largest = rig_random(rig, 2) ? FORMAT_FP8_MAX : -FORMAT_FP8_MAX;
        row[rig_random(rig, width)] = largest;
        fp8_round_row(row, width);
        for (int32_t i = 0; i < width; i++) {
            row[i] *= scale;
        }
    }
    return values;
}

// For quantised weights, the CPU rounds each 32 inputs to 127ths of the largest.
float *rig_inputs(Rig *rig, const MatrixShape *shape, int32_t rows) {
    size_t count = (size_t)rows * shape->inputs;
    if (has_fp8(shape)) {
        return fp8_inputs(rig, rows, shape->inputs);
    }
    if (!is_quantized(shape)) {
        return rig_uniform(rig, count, -1, 1);
    }
    float *values = memory_allocate(count, sizeof *values);
    for (float *slice = values; slice < values + count; slice += 32) {
        float unit = rig_random(rig, 4) > 0 ? 0x1p-7f : 0x1p-9f;
        for (int i = 0; i < 32; i++) {
            slice[i] = unit * ((float)rig_random(rig, 255) - 127);
        }
        float largest = rig_random(rig, 2) ? 127 : -127;
        slice[rig_random(rig, 32)] = unit * largest;
    }
    return values;
}

Matrix *rig_matrix_of(Rig *rig, Format format, const float *weights, int32_t outputs,
                      int32_t inputs) {
    MatrixPart part = {.weights = tensor_of(format, weights, outputs, inputs)};
    return load_and_free(rig, MATRIX_STACKED, &part, 1);
}

Norm rig_random_norm(Rig *rig, int32_t width) {
    // An epsilon large enough to be missed.
    Norm norm = {.weight = rig_allocate(rig, FORMAT_F32, width), .epsilon = 0.25f};
    float *weight = rig_uniform(rig, width, 0.5f, 1.25f);
    rig_upload(rig, norm.weight, FORMAT_F32, weight, width);
    free(weight);
    return norm;
}

Rotation rig_rotation(Rig *rig, int32_t head_size, float scale) {
    float frequencies[BACKEND_MAX_HEAD_SIZE / 2];
    int32_t half = head_size / 2;
    for (int32_t i = 0; i < half; i++) {
        frequencies[i] = powf(10000, -(float)i / (float)half);
    }
    Rotation rotation = {rig_allocate(rig, FORMAT_F32, half), scale};
    rig_upload(rig, rotation.frequencies, FORMAT_F32, frequencies, half);
    return rotation;
}

void batch_add_sequence(Batch *batch, int32_t row_count, int32_t length, const int32_t *blocks) {
    batch->sequences[batch->step.sequence_count++] =
        (StepSequence){batch->step.row_count, row_count, length, blocks, BACKEND_NULL_STATE};
    batch->step.row_count += row_count;
}

StepSample *batch_add_sample(Batch *batch, int32_t row) {
    int32_t index = batch->step.sample_count++;
    batch->samples[index] = (StepSample){
        .row = row,
        .scored_token = STEP_NO_TOKEN,
        .top_logprobs = -1,
        .slot = index,
        .sampling = {.top_p = 1, .repetition_penalty = 1},
    };
    return &batch->samples[index];
}

void rig_add_rows(const Rig *rig, Batch *batch, int32_t rows) {
    static const int32_t null_blocks[RIG_MAX_ROWS] = {BACKEND_NULL_BLOCK};
    int32_t rows_each = rows <= rig->limits.sequences ? 1 : rows;
    for (int32_t row = 0; row < rows; row += rows_each) {
        batch_add_sequence(batch, rows_each, rows_each, null_blocks);
    }
}

void rig_plan(Rig *rig, const Batch *batch) {
    Batch *copy = memory_copy(batch, 1, sizeof *batch);
    copy->step.tokens = copy->tokens;
    copy->step.sequences = copy->sequences;
    copy->step.samples = copy->samples;
    copy->step.bans = copy->bans;
    copy->step.biases = copy->biases;
    rig->call->plan(rig->backend, &copy->step);
    explicit_bzero(copy, sizeof *copy);
    free(copy);
}

const StepResult *rig_wait(Rig *rig) {
    Error error = {0};
    const StepResult *results = NULL;
    MUST(rig, rig->call->wait(rig->backend, &results, &error), error);
    return results;
}

const StepResult *rig_finish(Rig *rig) {
    rig->call->fence(rig->backend);
    return rig_wait(rig);
}

float rig_roundoff(Format format) {
    static const float roundoffs[] = {
        [FORMAT_F32] = 0x1p-24f * 64, // Errors grow as the root of the number of terms.
        [FORMAT_F16] = 0x1p-11f,
        [FORMAT_BF16] = 0x1p-8f,
    };
    return roundoffs[format];
}

// An accelerator may round a step, a min and then the weight.
float rig_product_roundoff(const Rig *rig, const MatrixShape *shape) {
    float roundoff = rig_roundoff(rig->backend->activation_format);
    if (rig_rounds_inputs(rig, shape)) {
        return roundoff +
               0x1p-13f * sqrtf((float)shape->inputs); // Each term is cut to 14 bits of the sum.
    }
    if (!rig->backend->is_accelerator) {
        return has_fp8(shape) ? rig_roundoff(rig->format) : roundoff; // The CPU widens FP8 to that.
    }
    return is_quantized(shape) || has_fp8(shape) ? 3 * roundoff : roundoff;
}

// An accelerator multiplies float32 or FP8 KV as float16, which is no coarser than its activations.
float rig_attention_roundoff(const Rig *rig) {
    Format kv_format = rig->limits.kv_format == FORMAT_FP8 ? FORMAT_F16 : rig->limits.kv_format;
    return fmaxf(rig_roundoff(rig->backend->activation_format), rig_roundoff(kv_format));
}

Mismatch numbers_compare(Numbers got, Numbers wanted, float tolerance) {
    Mismatch mismatch = {0};
    for (size_t i = 0, j = 0; i < got.count; i++, j = j + 1 < wanted.count ? j + 1 : 0) {
        float distance = fabsf(got.values[i] - wanted.values[j]);
        float allowed = tolerance * (1 + fabsf(wanted.values[j]));
        if (distance <= allowed && isfinite(distance)) {
            continue;
        }
        mismatch.first = mismatch.count++ == 0 ? i : mismatch.first;
        mismatch.worst = fmax(mismatch.worst, isnan(distance) ? INFINITY : distance / allowed);
    }
    return mismatch;
}

void rig_expect_close(const Rig *rig, const char *what, Numbers got, Numbers wanted, int32_t width,
                      float tolerance) {
    cr_assert(got.count > 0 && wanted.count > 0, "%s: %s: nothing to compare", rig->label, what);
    Mismatch bad = numbers_compare(got, wanted, tolerance);
    cr_expect(bad.count == 0,
              "%s: %s, %zu rows: %zu of %zu wrong, by up to %.3g tolerances; the first is "
              "[%zu][%zu] = %g, not %g",
              rig->label, what, got.count / width, bad.count, got.count, bad.worst,
              bad.first / width, bad.first % width, got.values[bad.first],
              wanted.values[bad.first % wanted.count]);
}

void rig_check_numbers(Rig *rig, const Check *check, Numbers got) {
    cr_assert(check->key < RIG_MAX_KEYS);
    if (rig->is_reference) {
        rig->expected[check->key] = got;
        return;
    }
    rig_expect_close(rig, check->what, got, rig->expected[check->key], check->width,
                     check->tolerance);
    free(got.values);
}

void rig_check(Rig *rig, const Check *check) {
    size_t count = (size_t)check->rows * check->width;
    rig_check_numbers(rig, check, rig_download(rig, check->view, check->format, count));
}
