// The state of a Vulkan device and of an instance on it, and what the backend's files share.
#pragma once

#include "config/base/numbers.h"
#include "kernels/backend.h"
#include "kernels/random_weights.h"
#include "kernels/thread_pool.h"
#include "kernels/vulkan/runtime/stream.h"

typedef struct {
    Device base;
    VulkanDriver driver;
    VulkanHeap heap;
    Stream stream;
    ThreadPool *threads;  // They repack weights.
    int32_t most_threads; // Of a workgroup: a power of two, from 256 to 1,024.
    // Large tiles, and loads far ahead of their use. Software would only compile them for longer.
    bool unrolls;
} VulkanDevice;

// Outputs of one encoding, in panels: a matrix's parts, or as many of them as can lie together.
typedef struct {
    Kernel encoding;
    void *panels;   // [member][panel]
    int32_t *order; // [member][inputs], or NULL.
    int32_t first_output;
    int32_t outputs;
} VulkanSegment;

// A Matrix is a group of one.
typedef struct VulkanMatrix {
    MatrixGroup shape;
    VulkanSegment segments[MATRIX_MAX_PARTS];
    int32_t segment_count;
    struct VulkanMatrix *older; // Of its instance's.
} VulkanMatrix;

// Where the batch last planned lies on the device. The first four are what a forward pass reads,
// and in a step of decodes alone they depend only on its rows.
typedef struct {
    Address rows;
    Address tiles; // The decodes', and then the prompts'.
    Address tables;
    Address given;
    Address samples;
    Address sample_rows;
    Address bans;
    Address biases;
    Address pools;
    int32_t row_count;
    int32_t decode_count;
    int32_t tile_count;
    int32_t pool_count;
} VulkanBatch;

// A forward pass of so many decodes.
typedef struct {
    ForwardPass *pass;
    int32_t decodes;
    VkCommandBuffer commands;
} VulkanRecording;

// A step that may be in flight.
typedef struct {
    VulkanBuffer *results; // StepResults, and then the pooled vectors.
    StreamMark end;
} VulkanFlight;

typedef struct {
    Instance base;
    VulkanDevice *device;
    Stream *stream;
    VulkanMatrix *newest_matrix;
    RandomStocks stocks;

    VulkanBatch batch;
    char *batch_memory;
    Bytes packed_batch; // On the host.
    float *given;
    uint32_t *masks;
    BlockMove *moves;
    int32_t *last_tokens; // [slot]
    uint32_t *histories;  // [slot][vocabulary]
    VulkanFlight flights[BACKEND_MAX_STEPS_IN_FLIGHT];
    uint64_t fenced_steps;
    uint64_t waited_steps;
    ARRAY_OF(VulkanRecording) recordings;

    ShaderProduct product; // From `gemm`.
    ShaderProduct steps;   // From `project_steps`.
    size_t product_floats;

    // Scratch memory. `work` holds whatever one operation needs between its dispatches.
    float *product_memory;
    float *steps_memory;
    float *partials;
    char *work[2];
    int32_t *members; // [rows][a row's members]
    int32_t *sorted;  // Likewise.
    float *member_weights;
    ExpertTile *expert_tiles;
} Vulkan;

static inline Address address_of(const Vulkan *vulkan, const void *handle) {
    return vulkan_heap_address(&vulkan->device->heap, handle);
}

static inline Address address_of_view(const Vulkan *vulkan, View view) {
    return address_of(vulkan, view_address(view));
}

static inline ShaderPool pool_of(const Vulkan *vulkan, const void *handle) {
    return vulkan_heap_allocation(&vulkan->device->heap, handle)->pool;
}

static inline ShaderNorm shader_norm(const Vulkan *vulkan, const Norm *norm) {
    return (ShaderNorm){address_of_view(vulkan, norm->weight), address_of_view(vulkan, norm->bias),
                        norm->epsilon, norm->is_post};
}

static inline bool is_deterministic(const Vulkan *vulkan) {
    return vulkan->base.device->options.deterministic;
}

static inline MmaShape mma_shape(const Vulkan *vulkan) {
    return vulkan->device->driver.mma[vulkan->base.activation_format];
}

// A workgroup is whole subgroups.
static inline void dispatch_with(Vulkan *vulkan, Kernel kernel, DispatchGrid grid,
                                 const void *arguments, size_t bytes) {
    kernel.activation_format = vulkan->base.activation_format;
    kernel.subgroup_size = vulkan->device->driver.subgroup_size;
    kernel.threads = ROUND_UP(kernel.threads, kernel.subgroup_size);
    stream_dispatch(vulkan->stream, &kernel, grid, arguments, bytes);
}

#define DISPATCH(vulkan, kernel, arguments, ...)                                                   \
    do {                                                                                           \
        _Static_assert(sizeof(arguments) <= VULKAN_ARGUMENT_BYTES, "too many arguments");          \
        dispatch_with(vulkan, kernel, (DispatchGrid){.x = __VA_ARGS__}, &(arguments),              \
                      sizeof(arguments));                                                          \
    } while (0)

enum {
    VULKAN_THREADS = 128,       // Of a workgroup whose size hardly matters.
    VULKAN_MOST_GROUPS = 65535, // Along any axis of a grid, on every device.
    VULKAN_MOST_MOVES = 512,    // Whose keys one dispatch turns.
};

// The bytes of scratch memory that a file's operations need under the instance's limits.
typedef struct {
    size_t product;
    size_t work[2];
} VulkanNeeds;

// weights.c
__typeof__(instance_load_matrix) vulkan_load_matrix;
__typeof__(instance_load_matrix_group) vulkan_load_matrix_group;
float vulkan_weight_growth(Format format);
void vulkan_free_matrices(Vulkan *vulkan);

// step.c
Status vulkan_create_steps(Vulkan *vulkan, Error *error);
void vulkan_destroy_steps(Vulkan *vulkan);
__typeof__(instance_plan) vulkan_plan;
__typeof__(instance_run) vulkan_run;
__typeof__(instance_fence) vulkan_fence;
__typeof__(instance_wait) vulkan_wait;
// Of the step being queued.
Address vulkan_results(const Vulkan *vulkan);
Address vulkan_pooled(const Vulkan *vulkan);

// gemm.c
typedef struct {
    Kernel kernel; // Its kind, function and routing.
    GemmArguments arguments;
    int32_t usual_rows; // For each member, which decides the tiles. 0 for the row count.
} VulkanGemm;

// The rows of a tile: 1 if the choices of experts need no sorting.
int32_t vulkan_tile_rows(const Vulkan *vulkan, const VulkanGemm *gemm);
int32_t vulkan_expert_tiles(int32_t choices, int32_t members, int32_t tile_rows);
void vulkan_multiply(Vulkan *vulkan, const Matrix *matrix, VulkanGemm gemm);
// Leaves the product in the scratch memory, as `vulkan->product` says.
void vulkan_multiply_to_product(Vulkan *vulkan, const Matrix *matrix, VulkanGemm gemm);
// Gives glu(gates, ups) as activations.
void vulkan_multiply_glu(Vulkan *vulkan, const Matrix *matrix, VulkanGemm gemm, Glu glu,
                         Address target);
void vulkan_gemm(Instance *instance, View input, const Matrix *matrix);
void vulkan_project_steps(Instance *instance, View input, const Matrix *matrix);
__typeof__(op_project) vulkan_project;
__typeof__(op_project_glu) vulkan_project_glu;
__typeof__(op_project_logits) vulkan_project_logits;

// rows.c
void vulkan_pointwise(Vulkan *vulkan, int32_t kind, int32_t function, PointwiseArguments arguments);
void vulkan_norm(Vulkan *vulkan, int32_t kind, NormArguments arguments);
// Applies a whole update, with its norms.
void vulkan_update(Vulkan *vulkan, ShaderProduct product, const ResidualUpdate *update);
__typeof__(op_embed) vulkan_embed;
__typeof__(op_normalize) vulkan_normalize;
__typeof__(op_add_given) vulkan_add_given;
__typeof__(op_project_residual) vulkan_project_residual;
#define PRIMITIVE(name) __typeof__(*(InstanceOperations){0}.name) vulkan_##name
PRIMITIVE(activate);
PRIMITIVE(glu);
PRIMITIVE(modulate);
PRIMITIVE(add_product);
PRIMITIVE(clip_input);
PRIMITIVE(clip_product);
PRIMITIVE(add_positions);
PRIMITIVE(post_norm);

// attention.c
VulkanNeeds vulkan_attention_needs(const StepLimits *limits);
size_t vulkan_partial_bytes(const StepLimits *limits);
PRIMITIVE(rope_and_store);
PRIMITIVE(attend);
PRIMITIVE(attend_encoder);
PRIMITIVE(store_latents);
PRIMITIVE(attend_mla);
PRIMITIVE(move_blocks);

// moe.c
VulkanNeeds vulkan_moe_needs(const StepLimits *limits);
PRIMITIVE(run_moe);
PRIMITIVE(sum_experts);

// recurrence.c
VulkanNeeds vulkan_recurrence_needs(const StepLimits *limits);
PRIMITIVE(convolve);
PRIMITIVE(attend_linear);

// sampling.c
VulkanNeeds vulkan_sampling_needs(const StepLimits *limits);
PRIMITIVE(sample);
PRIMITIVE(set_history);
PRIMITIVE(set_masks);
PRIMITIVE(pool);
#undef PRIMITIVE
