// Runs a scenario on the reference and then on each variant of the backend under test: the CPU's,
// unless PAGODA_TEST_DEVICE is "cuda" or "vulkan". Every run sees the same random numbers.
//
// Tests that are too slow for the sanitizers go in the suite `large`. Those in `profile` check that
// a profile changes no result, and names the operation.
#pragma once

#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/ops.h"

enum {
    RIG_MAX_ROWS = 2048,
    RIG_MAX_KEYS = 64,
    RIG_MAX_LAYERS = 8,
    RIG_ROW_COUNTS = 17,
};

// On both sides of each size at which a backend may change kernels.
extern const int32_t rig_row_counts[RIG_ROW_COUNTS];

typedef struct {
    float *values;
    size_t count;
} Numbers;

typedef struct {
    Instance *instance;
    bool is_reference;
    bool is_deterministic;
    bool reorders_inputs; // Its random quantised matrices get an input order.
    Format format;        // The instance's, as it was opened.
    char label[320];      // The backend and the shape, to begin a failure's message.
    uint64_t random;
    StepLimits limits;
    AttentionSpec specs[RIG_MAX_LAYERS];
    View kv_pool;
    size_t kv_numbers;
    int32_t *blocks; // Shuffled, and handed out from the end.
    int32_t blocks_left;
    Numbers *expected; // [RIG_MAX_KEYS] What the reference gave.
} Rig;

typedef void Scenario(Rig *rig, const void *shape);

#define MUST(rig, call, error)                                                                     \
    do {                                                                                           \
        Status status = (call);                                                                    \
        cr_assert(status == STATUS_OK, "%s: %s", (rig)->label, (error).message);                   \
    } while (0)

// For a shape of three matrices.
#define ALL_IN(format) .formats = {format, format, format}

DeviceKind rig_device_kind(void);
// Whether that is Vulkan on the CPU, which is far slower than the CPU's own backend.
bool rig_tests_software(void);
// Whether it is a GPU, under CUDA or Vulkan, which can take a model's sizes.
bool rig_tests_gpu(void);

// The format and its arguments name the shape.
typedef void RigRunner(Scenario *scenario, const void *shape, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
RigRunner rig_run;
// On each variant in deterministic mode, and not on the reference.
RigRunner rig_run_deterministic;
// On the reference, and on one variant inside a profile, whose table goes to the standard output.
RigRunner rig_run_profiled;
// Closes the standard output, which the test has redirected, and looks there for an operation's
// row.
void rig_expect_in_profile(const char *operation);

// A rig with another instance on the same device, and random numbers of its own.
Rig rig_beside(const Rig *rig, uint64_t seed);
void rig_close(Rig *rig);

// Limits left at 0 get small values. Each sequence gets a slot of state, and the pools are filled
// with NaN. With no `attention_count`, each row of the pool has a layer like `*attention`.
void rig_prepare(Rig *rig, StepLimits limits, int32_t rows, int32_t blocks);
// A block table for `length` tokens.
const int32_t *rig_take_blocks(Rig *rig, int32_t length);

uint32_t rig_random(Rig *rig, uint32_t bound);
// Uniform numbers that every format holds exactly. The caller frees them.
float *rig_uniform(Rig *rig, size_t count, float low, float high);
// Rounds each value to what the format holds.
void numbers_round(Numbers numbers, Format format);

// Room for `count` numbers, all NaN.
View rig_allocate(Rig *rig, Format format, size_t count);
void rig_spoil(Rig *rig, View view, Format format, size_t count);
void rig_upload(Rig *rig, View view, Format format, const float *values, size_t count);
Numbers rig_download(Rig *rig, View view, Format format, size_t count);

// How a part comes to be FP8, and what its scales are.
typedef enum {
    FP8_NONE,
    FP8_UNSCALED,
    FP8_BY_TENSOR,
    FP8_BY_OUTPUT,
    FP8_BY_BLOCK,      // Of 128 by 128.
    FP8_BY_FLAT_BLOCK, // Of 24 outputs by 256 inputs.
    FP8_ON_LOADING,    // From the part's format. In the others, that is only the bias's.
} Fp8Kind;

typedef struct {
    MatrixKind kind;
    Format formats[3]; // Of each part. Those left out are as the first.
    int32_t inputs;
    int32_t outputs[3]; // Of each part; 0 where there are fewer.
    bool biased[3];
    Fp8Kind fp8[3];
} MatrixShape;

// Whether this backend rounds the matrix's inputs to FP8.
bool rig_rounds_inputs(const Rig *rig, const MatrixShape *shape);
// Its products with inputs between -1 and 1 have a variance of 1.
Matrix *rig_random_matrix(Rig *rig, const MatrixShape *shape);
MatrixGroup *rig_random_group(Rig *rig, const MatrixShape *shape, int32_t count);
// Rows of inputs for it, which no backend changes by rounding. The caller frees them.
float *rig_inputs(Rig *rig, const MatrixShape *shape, int32_t rows);
Matrix *rig_matrix_of(Rig *rig, Format format, const float *weights, int32_t outputs,
                      int32_t inputs);

typedef enum {
    NORM_RMS,
    NORM_LAYER,
    NORM_ABSENT,
} NormKind;

View rig_random_floats(Rig *rig, size_t count, float low, float high);
Norm rig_random_norm(Rig *rig, int32_t width);
// With room for the limits' rows.
ResidualUpdate rig_random_update(Rig *rig, int32_t hidden, NormKind kind);
// For the first `rotated` dimensions of a head.
RotaryEmbedding rig_rope(Rig *rig, int32_t rotated, float scale);

// A step's batch, with room for the largest.
typedef struct {
    StepBatch step;
    int32_t tokens[RIG_MAX_ROWS];
    StepSequence sequences[RIG_MAX_ROWS];
    StepSample samples[RIG_MAX_ROWS];
    int32_t bans[RIG_MAX_ROWS];
    TokenBias biases[RIG_MAX_ROWS];
} Batch;

void batch_add_sequence(Batch *batch, int32_t row_count, int32_t length, const int32_t *blocks);
// A greedy sample with no logprobs, in the slot of its index.
StepSample *batch_add_sample(Batch *batch, int32_t row);
// Adds `rows` rows whose KV does not matter: decodes if the limits allow, or else one prompt.
void rig_add_rows(const Rig *rig, Batch *batch, int32_t rows);

// Plans from a copy, which is then overwritten.
void rig_plan(Rig *rig, const Batch *batch);
const StepResult *rig_wait(Rig *rig);
// Fences and waits.
const StepResult *rig_finish(Rig *rig);

// The relative error of one rounding. For float32, that of a long sum.
float rig_roundoff(Format format);
// The roundoff of a product, whose quantised or FP8 weights may be unpacked in 16-bit arithmetic.
float rig_product_roundoff(const Rig *rig, const MatrixShape *shape);
// The roundoff of a grouped GEMM, on rig_inputs' rows, and on rows that the operation itself has
// made, in which the largest of 32 numbers is about `largest` times a usual one.
float rig_grouped_roundoff(const Rig *rig, const MatrixShape *shape);
float rig_inner_roundoff(const Rig *rig, const MatrixShape *shape, float largest);
// The roundoff of attention, whose probabilities may be rounded as its keys and values are.
float rig_attention_roundoff(const Rig *rig);

typedef struct {
    size_t count;
    size_t first;
    double worst; // In units of the tolerance.
} Mismatch;

// Finds the numbers that are further than tolerance * (1 + |wanted|) from those wanted, which
// repeat if they are fewer. The 1 is the size of the terms that were summed. NaN matches nothing.
Mismatch numbers_compare(Numbers got, Numbers wanted, float tolerance);
void rig_expect_close(const Rig *rig, const char *what, Numbers got, Numbers wanted, int32_t width,
                      float tolerance);

typedef struct {
    const char *what;
    int32_t key; // Under which the reference's run keeps its numbers for the other runs.
    View view;
    Format format;
    int32_t rows;
    int32_t width;
    float tolerance;
} Check;

void rig_check(Rig *rig, const Check *check);
// As rig_check, for numbers that are not in a view. Frees them.
void rig_check_numbers(Rig *rig, const Check *check, Numbers got);
