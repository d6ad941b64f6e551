// The CUDA backend's state. Its .c files decide what to launch; the .cu files hold the
// kernels, and launch.h is all that they export.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/backend.h"
#include "kernels/cuda/layout/matrix.h"
#include "kernels/plan/attention_plan.h"
#include "kernels/plan/delta_plan.h"

typedef struct Cublas Cublas;
typedef struct GpuLora GpuLora;
typedef struct Uploader Uploader;
typedef struct VirtualMemory VirtualMemory;

typedef struct {
    int32_t token;
    int32_t position;
    int32_t block;    // Where its key and value go.
    int32_t sequence; // Or GPU_PADDING.
    StepPlace place;
} GpuRow;

enum {
    GPU_PADDING = -1,
    GPU_MAX_PLANS = 16, // Of attention: one for each kind of heads and window.
};

// The batch last planned, at device addresses.
typedef struct {
    int32_t row_count; // Padded.
    // How many of them are not padding: at least one. A recorded step has to read that here.
    const int32_t *live_rows;
    int32_t sample_count;
    int32_t most_decodes; // That a step of so many padded rows can have.
    bool has_decodes;
    bool shares_prefixes; // In some plan.
    bool has_rows_ahead;  // Some StepPlace.ahead is not 0.
    bool only_decodes;    // Each row of a draft counts as one.
    bool verifies;
    bool is_revised;  // A kernel has changed the batch since it was sent.
    bool has_one_row; // But never in deterministic mode.
    bool drops_rows;
    bool has_dropped_rows;       // Then sample i has row i.
    const void *quantized_input; // The rows that the last norm also left in `fp8_rows`, or NULL.
    const GpuRow *rows;          // [cache group][row]. Only their blocks differ.
    const AttentionSequence *sequences; // Padded as the rows are, with some that have none.
    int32_t sequence_count;
    AttentionPlan attention[GPU_MAX_PLANS];
    DeltaPlan delta;
    const int32_t *blocks[STEP_MAX_GROUPS];
    const StepSample *samples;
    const int32_t *bans;
    const TokenBias *biases;
    const StepPool *pools;
    int32_t pool_count;
    const StepSpeculation *speculation; // [live_sequences], if the batch has it.
    int32_t live_sequences;
    int32_t last_round; // Of any sample.
} GpuStep;

// Pinned host memory for one step in flight.
typedef struct {
    char *upload;
    char *draft_upload; // For a batch that is_draft.
    uint32_t *masks;
    float *given;
    StepResult *results; // The sampler writes these across the bus itself.
    float *pooled;       // So does op_pool.
    int32_t *drafts;     // [slot][STEP_MAX_DRAFT_TOKENS], once `drafted` has passed.
    cudaEvent_t drafted;
    cudaEvent_t done;
} StepStaging;

// One of a row's experts.
typedef struct {
    int32_t expert;
    int32_t place; // First among that expert's rows, and then among all the sorted rows.
    float weight;
} ExpertChoice;

typedef struct {
    Device base;
    int32_t multiprocessors;
    int32_t shared_bytes;    // Of each one's shared memory.
    double bytes_in_a_cycle; // Of memory's bandwidth, at the highest clocks.
    bool hopper;             // Whether Hopper's own kernels are in use.
    bool deterministic;
    cudaStream_t stream; // Its own, or the joint one of the device that it has joined.
    cudaStream_t own_stream;
    cudaStream_t joint_stream;
    Status status; // The first failure, which `wait` reports.
    Error error;
    Uploader *uploader; // Once it is needed.
    VirtualMemory *virtual_memory;
    Cublas *cublas;
    void *encode_tensor_map; // The driver's cuTensorMapEncodeTiled.
} GpuDevice;

// An instance on the GPU.
typedef struct {
    Instance base;
    GpuDevice *device;
    LoadedMatrix **matrices;
    size_t matrix_count;
    size_t matrix_capacity;
    uint32_t dummy_seeds;                   // Taken so far.
    uint32_t *lattice_points[FORMAT_COUNT]; // As Packing has them, once a matrix needs them.

    AttentionShape attention_shapes[GPU_MAX_PLANS];
    int32_t plan_count;
    int32_t *layer_plans; // [limits.attention_count]
    void *products;       // A GEMM, on its way to the kernel that finishes it.
    int32_t product_splits;
    size_t product_capacity;
    bool has_input_orders;
    void *reordered_rows; // The input of a GEMM whose matrix has an order of its own.
    bool has_fp8_products;
    void *fp8_rows;         // The input of an FP8 GEMM.
    float *fp8_scales;      // [row], and a tile more.
    float *sorted_scales;   // Likewise, of rows that are sorted by expert.
    float *partial_outputs; // [partial][query head][dimension], from split decode attention.
    float *partial_weights; // [partial][query head]: log2 of each one's softmax denominator.
    int32_t *last_tokens;   // [slot], and then the draft tokens.
    int32_t *accepted;      // [slot], and one that means nothing.
    uint32_t *histories;    // [slot][vocabulary], as sampling.h describes.
    void *grouped_rows[2];  // A grouped GEMM goes from one to the other.
    GroupedTiles *grouped_tiles;
    float *router_logits; // [row][expert]
    // The same of a few rows, on their way between two blocks. Zero only until they come.
    uint32_t *mailed_logits;
    ExpertChoice *choices; // [row][chosen]
    int32_t *expert_loads; // [expert]: how many rows chose it. Zero between layers.
    char *delta_chunks;    // What is prepared of each chunk, as plan/delta_plan.h counts it.
    void *steps;           // Linear attention's narrow product.
    int32_t step_splits;
    void *first_pass_rows;  // Mamba-2's output from its first keys, where it has more.
    const void *step_input; // If not NULL, that product is left to its kernel, from these rows.
    // [sequence][group][query, key]: the heads that have read its state. Zero between layers.
    unsigned *group_readers;
    GpuLora *lora; // NULL unless it has slots for adapters.

    GpuStep step;
    char *step_memory;
    // From there, the block tables of the groups after the first, each with room for the most.
    size_t later_tables;
    uint32_t *masks; // [sequences][STEP_MASK_WORDS]
    float *given;    // [given_rows][hidden]
    StepStaging staging[BACKEND_MAX_STEPS_IN_FLIGHT];
    uint64_t steps_fenced;
    uint64_t steps_waited;
    ForwardPass *passes[INSTANCE_MAX_PASSES]; // That have been recorded.
    cudaGraphExec_t *graphs; // By pass, by padded rows, and by what else changes the launches.
} Gpu;

static inline const AttentionShape *gpu_attention_shape(const Gpu *gpu, int32_t layer) {
    return &gpu->attention_shapes[gpu->layer_plans[layer]];
}

static inline bool gpu_shares_prefixes(const Gpu *gpu, const AttentionShape *shape) {
    return gpu->step.shares_prefixes && shape->sharing_groups != 0;
}

// The step's rows, with their blocks in the layer's cache group.
static inline const GpuRow *gpu_layer_rows(const Gpu *gpu, int32_t layer) {
    return gpu->step.rows + (size_t)gpu->base.limits.attention[layer].group * gpu->step.row_count;
}

// That of the step being queued.
static inline StepStaging *gpu_staging(Gpu *gpu) {
    return &gpu->staging[gpu->steps_fenced % BACKEND_MAX_STEPS_IN_FLIGHT];
}

// Chunks sum in another order than single tokens do.
static inline bool gpu_chunks_deltas(const Gpu *gpu) {
    const StepLimits *limits = &gpu->base.limits;
    return limits->linear.heads > 0 && !gpu->device->deterministic;
}

// Keeps the first failure. Work queued after it is harmless, so callers carry on.
void gpu_fail(GpuDevice *device, const char *action, const char *cause);
void gpu_check(GpuDevice *device, cudaError_t result, const char *action);
Status gpu_status(const GpuDevice *device, Error *error);

// Each makes the device the calling thread's own, and returns the backend's state.
GpuDevice *gpu_enter_device(Device *device);
Gpu *gpu_enter(Instance *instance);

Status gpu_lacks_memory(Device *device, size_t bytes, Error *error);

// Operations of backend.h.
DeviceMemory gpu_memory(Device *device);
Status gpu_allocate(Device *device, size_t bytes, void **memory, Error *error);
void gpu_free(Device *device, void *memory);
void gpu_copy(Device *device, void *to, const void *from, size_t bytes, bool waits);
Status gpu_pin(Device *device, size_t bytes, void **memory, Error *error);
void gpu_unpin(Device *device, void *memory);
Status gpu_finish(Device *device, Error *error);

#ifdef __cplusplus
}
#endif
