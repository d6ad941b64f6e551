#include "tests/unit/kernels/rig.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "kernels/profile.h"
#include "kernels/sampling.h"

const int32_t rig_row_counts[RIG_ROW_COUNTS] = {1,   2,   7,   8,   9,   17,  33,   64,  65,
                                                128, 130, 200, 256, 257, 600, 1100, 2048};

enum {
    VARIANTS = 5,
};

typedef struct {
    Format format;
    DeviceOptions options;
} Variant;

static const Variant cpu_variants[VARIANTS] = {
    {FORMAT_BF16, {.threads = 2}},
    {FORMAT_F32, {.threads = 3}},
    {FORMAT_BF16, {.threads = 2, .kernel_generations_back = 1}},
    {FORMAT_F16, {.threads = 1, .kernel_generations_back = 2}},
    {FORMAT_BF16, {.threads = 1, .disables_fusion = true}},
};

static const Variant cuda_variants[VARIANTS] = {
    {FORMAT_BF16, {.kernel_set = KERNEL_SET_AUTO}},   {FORMAT_F16, {.kernel_set = KERNEL_SET_AUTO}},
    {FORMAT_BF16, {.kernel_set = KERNEL_SET_AMPERE}}, {FORMAT_F16, {.kernel_set = KERNEL_SET_ADA}},
    {FORMAT_BF16, {.disables_fusion = true}},
};

// Some have their pools in many buffers.
static const Variant vulkan_variants[VARIANTS] = {
    {FORMAT_F16, {.threads = 2}},
    {FORMAT_BF16,
     {.kernel_set = KERNEL_SET_PLAIN, .pool_buffer_bytes = 100000, .disables_fusion = true}},
    {FORMAT_BF16, {.threads = 2}},
    {FORMAT_F16, {.threads = 2, .kernel_set = KERNEL_SET_PLAIN}},
    {FORMAT_F16, {.threads = 2, .pool_buffer_bytes = 1000000, .poses_as_gpu = true}},
};

DeviceKind rig_device_kind(void) {
    const char *name = getenv("PAGODA_TEST_DEVICE");
    return name == NULL                  ? DEVICE_CPU
           : strcmp(name, "cuda") == 0   ? DEVICE_CUDA
           : strcmp(name, "vulkan") == 0 ? DEVICE_VULKAN
                                         : DEVICE_CPU;
}

bool rig_tests_software(void) {
    static Status found = STATUS_BUSY; // Until the device has been looked for.
    if (rig_device_kind() == DEVICE_VULKAN && found == STATUS_BUSY) {
        Device *device = NULL;
        found = device_open(DEVICE_VULKAN, &(DeviceOptions){.needs_hardware = true}, &(Log){0},
                            &device, &(Error){0});
        if (found == STATUS_OK) {
            device_release(device);
        }
    }
    return found == STATUS_NOT_FOUND;
}

bool rig_tests_gpu(void) {
    return rig_device_kind() != DEVICE_CPU && !rig_tests_software();
}

static const Variant *variants(void) {
    DeviceKind kind = rig_device_kind();
    return kind == DEVICE_CUDA     ? cuda_variants
           : kind == DEVICE_VULKAN ? vulkan_variants
                                   : cpu_variants;
}

typedef enum {
    MODE_PLAIN,
    MODE_DETERMINISTIC,
    MODE_PROFILED,
} Mode;

// A GPU takes far longer to open than most scenarios do to run, so a test's scenarios share one
// device for each variant, plain or deterministic. Each lasts as long as the test's process.
static Device *device_for(Rig *rig, const Variant *variant) {
    static Device *devices[VARIANTS][2];
    Device **device = &devices[variant - variants()][rig->is_deterministic];
    if (*device == NULL) {
        DeviceOptions options = variant->options;
        options.deterministic = rig->is_deterministic;
        Error error = {0};
        MUST(rig, device_open(rig_device_kind(), &options, &(Log){0}, device, &error), error);
    }
    return *device;
}

// With no variant, runs the reference.
static void run_once(Scenario *scenario, const void *shape, const char *name,
                     const Variant *variant, Mode mode, Numbers *expected) {
    Rig rig = {.is_reference = variant == NULL, .expected = expected};
    Error error = {0};
    if (variant == NULL) {
        snprintf(rig.label, sizeof rig.label, "reference, %s", name);
        Device *device = device_open_reference();
        rig.instance = instance_open(device, rig.format);
        device_release(device);
    } else {
        const DeviceOptions *options = &variant->options;
        rig.format = variant->format;
        rig.is_deterministic = mode == MODE_DETERMINISTIC;
        snprintf(rig.label, sizeof rig.label, "%s%s, %d generations back, %s",
                 format_name(rig.format), options->disables_fusion ? ", unfused" : "",
                 options->kernel_generations_back + (int)options->kernel_set, name);
        rig.instance = instance_open(device_for(&rig, variant), rig.format);
    }
    if (mode == MODE_PROFILED) {
        MUST(&rig, profile_open(rig.instance, "/dev/null", &error), error);
    }
    scenario(&rig, shape);
    rig_close(&rig);
}

Rig rig_beside(const Rig *rig, uint64_t seed) {
    Rig other = {.instance = instance_open(rig->instance->device, rig->format),
                 .format = rig->format,
                 .random = seed};
    memcpy(other.label, rig->label, sizeof other.label);
    return other;
}

void rig_close(Rig *rig) {
    instance_close(rig->instance);
    free(rig->blocks);
}

__attribute__((format(printf, 4, 0))) static void run_in_mode(Mode mode, Scenario *scenario,
                                                              const void *shape, const char *format,
                                                              va_list arguments) {
    char name[256];
    vsnprintf(name, sizeof name, format, arguments);
    Numbers expected[RIG_MAX_KEYS] = {0};
    if (mode != MODE_DETERMINISTIC) {
        run_once(scenario, shape, name, NULL, MODE_PLAIN, expected);
    }
    const char *only = getenv("PAGODA_TEST_VARIANT");
    int first = only != NULL ? (int)(strtoul(only, NULL, 10) % VARIANTS) : 0;
    for (int i = first; i < (only != NULL || mode == MODE_PROFILED ? first + 1 : VARIANTS); i++) {
        run_once(scenario, shape, name, &variants()[i], mode, expected);
    }
    for (int i = 0; i < RIG_MAX_KEYS; i++) {
        free(expected[i].values);
    }
}

#define DEFINE_RUNNER(name, mode)                                                                  \
    void name(Scenario *scenario, const void *shape, const char *format, ...) {                    \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        run_in_mode(mode, scenario, shape, format, arguments);                                     \
        va_end(arguments);                                                                         \
    }

DEFINE_RUNNER(rig_run, MODE_PLAIN)
DEFINE_RUNNER(rig_run_deterministic, MODE_DETERMINISTIC)
DEFINE_RUNNER(rig_run_profiled, MODE_PROFILED)

void rig_expect_in_profile(const char *operation) {
    fclose(stdout);
    char tables[8192] = {0};
    cr_assert_gt(fread(tables, 1, sizeof tables - 1, cr_get_redirected_stdout()), 0);
    char row[64];
    snprintf(row, sizeof row, "\n%s  ", operation);
    cr_expect_not_null(strstr(tables, row), "no row for %s in:\n%s", operation, tables);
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

static void list_layers(Rig *rig, StepLimits *limits, int32_t rows) {
    const AttentionSpec *given =
        limits->attention != NULL ? limits->attention : &(AttentionSpec){0};
    bool is_listed = limits->attention_count > 0;
    limits->attention_count = given_or(limits->attention_count, rows);
    limits->attention = rig->specs;
    for (int32_t i = 0; i < limits->attention_count; i++) {
        AttentionSpec *spec = &rig->specs[i];
        *spec = given[is_listed ? i : 0];
        spec->row = is_listed ? spec->row : i;
        spec->query_heads = given_or(spec->query_heads, 1);
        spec->kv_heads = given_or(spec->kv_heads, 1);
        spec->head_size = given_or(spec->head_size, 64);
        int32_t heads = spec->latent_size > 0 ? 0 : spec->query_heads + 2 * spec->kv_heads;
        limits->width = MAX(limits->width, heads * spec->head_size);
    }
}

void rig_prepare(Rig *rig, StepLimits limits, int32_t rows, int32_t blocks) {
    limits.rows = given_or(limits.rows, RIG_MAX_ROWS);
    limits.sequences = given_or(limits.sequences, 256);
    limits.length = given_or(limits.length, RIG_MAX_ROWS);
    limits.bans = given_or(limits.bans, RIG_MAX_ROWS);
    limits.vocabulary = given_or(limits.vocabulary, 64);
    limits.block_size = given_or(limits.block_size, 16);
    limits.width = given_or(limits.width, 64);
    list_layers(rig, &limits, rows);
    rig->limits = limits;

    Error error = {0};
    MUST(rig, instance_prepare(rig->instance, &limits, &error), error);
    if (limits.state_size > 0) {
        View states = {0};
        int32_t slots = limits.sequences + 1;
        MUST(rig, instance_create_state_pool(rig->instance, slots, &states, &error), error);
        rig_spoil(rig, states, FORMAT_F32, (size_t)slots * limits.state_size);
    }
    MUST(rig, instance_create_kv_pool(rig->instance, rows, blocks + 1, &rig->kv_pool, &error),
         error);
    rig->kv_numbers = step_page_numbers(&limits) * rows * (blocks + 1);
    if (rows > 0) {
        rig_spoil(rig, rig->kv_pool, limits.kv_format, rig->kv_numbers);
    }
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
    MUST(rig, instance_allocate(rig->instance, bytes, &view, &error), error);
    view.offset += BACKEND_ALIGNMENT; // So that an operation that ignores offsets fails.
    rig_spoil(rig, view, format, count);
    return view;
}

void rig_spoil(Rig *rig, View view, Format format, size_t count) {
    size_t bytes = format_bytes(format, count);
    void *ones = memset(memory_allocate(bytes, 1), 0xFF, bytes); // NaN in every format.
    instance_upload(rig->instance, view, ones, bytes);
    free(ones);
}

static void *packed_copy(Format format, const float *values, size_t count) {
    void *packed = memory_allocate(format_bytes(format, count), 1);
    format_pack(format, values, count, packed);
    return packed;
}

void numbers_round(Numbers numbers, Format format) {
    void *packed = packed_copy(format, numbers.values, numbers.count);
    format_unpack(format, packed, numbers.count, numbers.values);
    free(packed);
}

void rig_upload(Rig *rig, View view, Format format, const float *values, size_t count) {
    void *packed = packed_copy(format, values, count);
    instance_upload(rig->instance, view, packed, format_bytes(format, count));
    free(packed);
}

Numbers rig_download(Rig *rig, View view, Format format, size_t count) {
    void *packed = memory_allocate(format_bytes(format, count), 1);
    instance_download(rig->instance, view, packed, format_bytes(format, count));
    Numbers numbers = {memory_allocate(count, sizeof(float)), count};
    format_unpack(format, packed, count, numbers.values);
    free(packed);
    return numbers;
}

View rig_random_floats(Rig *rig, size_t count, float low, float high) {
    View view = rig_allocate(rig, FORMAT_F32, count);
    float *values = rig_uniform(rig, count, low, high);
    rig_upload(rig, view, FORMAT_F32, values, count);
    free(values);
    return view;
}

Norm rig_random_norm(Rig *rig, int32_t width) {
    // An epsilon large enough to be missed.
    return (Norm){.weight = rig_random_floats(rig, width, 0.5f, 1.25f), .epsilon = 0.25f};
}

ResidualUpdate rig_random_update(Rig *rig, int32_t hidden, NormKind kind) {
    size_t count = (size_t)rig->limits.rows * hidden;
    ResidualUpdate update = {.residual = rig_allocate(rig, FORMAT_F32, count), .scale = 0.75f};
    update.normed = rig_allocate(rig, rig->instance->activation_format, count);
    if (kind != NORM_ABSENT) {
        update.norm = rig_random_norm(rig, hidden);
    }
    if (kind == NORM_LAYER) {
        update.norm.bias = rig_random_floats(rig, hidden, -0.5f, 0.5f);
    }
    return update;
}

RotaryEmbedding rig_rope(Rig *rig, int32_t rotated, float scale) {
    float frequencies[BACKEND_MAX_HEAD_SIZE / 2];
    int32_t half = rotated / 2;
    for (int32_t i = 0; i < half; i++) {
        frequencies[i] = powf(10000, -(float)i / (float)half);
    }
    RotaryEmbedding rope = {rig_allocate(rig, FORMAT_F32, half), .scale = scale, half};
    rig_upload(rig, rope.frequencies, FORMAT_F32, frequencies, half);
    return rope;
}

void batch_add_sequence(Batch *batch, int32_t row_count, int32_t length, const int32_t *blocks) {
    batch->sequences[batch->step.sequence_count++] = (StepSequence){
        batch->step.row_count, row_count, length, {blocks}, .state_slot = BACKEND_NULL_STATE};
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
    instance_plan(rig->instance, &copy->step);
    explicit_bzero(copy, sizeof *copy);
    free(copy);
}

const StepResult *rig_wait(Rig *rig) {
    Error error = {0};
    const StepResult *results = NULL;
    MUST(rig, instance_wait(rig->instance, &results, &error), error);
    return results;
}

const StepResult *rig_finish(Rig *rig) {
    instance_fence(rig->instance);
    return rig_wait(rig);
}
