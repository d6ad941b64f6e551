// Chooses a product's shader and its tiles.
#include "kernels/vulkan/vulkan.h"

enum {
    // gemv.comp unpacks a weight for fewer instructions, but spends more on each further row.
    MOST_GEMV_ROWS = 4,
    MOST_GEMV_ROWS_BESIDE_MMA = 2,
    SMALL_TILE_OUTPUTS = 64,
    MOST_SMALL_TILE_ROWS = 64,
    LARGE_TILE = 128,
    GEMM_THREADS = 128, // Each unpacks one slice in a step.
    // Enough to fill the largest GPUs. Vulkan does not say how many a device runs at once.
    WANTED_SMALL_TILES = 1024,
    WANTED_LARGE_TILES = 256,
    MOST_PRODUCT_SPLITS = 8,
    LEAST_SPLIT_INPUTS = 512,
};

static const VulkanMatrix *own_matrix(const Matrix *matrix) {
    return (const VulkanMatrix *)matrix;
}

// In deterministic mode every product goes through gemm.comp, unsplit.
static bool takes_gemv(const Vulkan *vulkan, int32_t tile_rows) {
    return !is_deterministic(vulkan) && tile_rows <= MOST_GEMV_ROWS;
}

int32_t vulkan_tile_rows(const Vulkan *vulkan, const VulkanGemm *gemm) {
    int32_t rows = gemm->usual_rows > 0 ? gemm->usual_rows : gemm->arguments.row_count;
    bool has_mma = mma_shape(vulkan).m > 0;
    int32_t most_gemv_rows = gemm->kernel.routing == ROUTING_EXPERTS || !vulkan->device->unrolls ? 1
                             : has_mma ? MOST_GEMV_ROWS_BESIDE_MMA
                                       : MOST_GEMV_ROWS;
    if (!is_deterministic(vulkan) && rows <= most_gemv_rows) {
        return rows <= 2 ? rows : MOST_GEMV_ROWS;
    }
    if (rows <= 16 || !vulkan->device->unrolls) {
        return 16;
    }
    if (rows > 3 * MOST_SMALL_TILE_ROWS && has_mma) {
        return LARGE_TILE;
    }
    return rows <= 32 ? 32 : MOST_SMALL_TILE_ROWS;
}

int32_t vulkan_expert_tiles(int32_t choices, int32_t members, int32_t tile_rows) {
    return MIN(choices, choices / tile_rows + members);
}

static void shape_gemv(const Vulkan *vulkan, int32_t inputs, Kernel *kernel) {
    const VulkanDevice *device = vulkan->device;
    int32_t threads = inputs >= 4096 ? 512 : inputs >= 1024 ? 256 : 128;
    kernel->shader = SHADER_gemv;
    kernel->threads = MIN(threads, device->most_threads);
    // Unpacking needs the registers more than it needs loads on their way.
    kernel->unroll = device->unrolls && kernel->levels == LEVELS_PLAIN ? 2 : 1;
}

static int32_t tile_outputs(int32_t tile_rows) {
    return tile_rows == LARGE_TILE ? LARGE_TILE : SMALL_TILE_OUTPUTS;
}

// A subgroup's part of a tile is as nearly square as its cooperative matrices allow.
static void shape_gemm(const Vulkan *vulkan, Kernel *kernel) {
    MmaShape mma = mma_shape(vulkan);
    kernel->shader = SHADER_gemm;
    kernel->tile_outputs = tile_outputs(kernel->tile_rows);
    kernel->threads = GEMM_THREADS;
    int32_t subgroups = kernel->threads / vulkan->device->driver.subgroup_size;
    if (kernel->tile_rows * kernel->tile_outputs < subgroups * mma.m * mma.n || mma.m == 0) {
        return;
    }
    kernel->own_rows = kernel->tile_rows;
    kernel->own_outputs = kernel->tile_outputs;
    for (; subgroups > 1; subgroups /= 2) {
        bool cuts_rows = kernel->own_rows / mma.m > kernel->own_outputs / mma.n;
        *(cuts_rows ? &kernel->own_rows : &kernel->own_outputs) /= 2;
    }
    kernel->shader =
        vulkan->base.activation_format == FORMAT_F16 ? SHADER_gemm_f16 : SHADER_gemm_bf16;
    kernel->mma_m = mma.m;
    kernel->mma_n = mma.n;
    kernel->mma_k = mma.k;
}

static void multiply_segment(Vulkan *vulkan, const VulkanMatrix *matrix, int32_t index,
                             VulkanGemm gemm) {
    const VulkanSegment *segment = &matrix->segments[index];
    GemmArguments *arguments = &gemm.arguments;
    arguments->panels = pool_of(vulkan, segment->panels);
    arguments->order = address_of(vulkan, segment->order);
    arguments->inputs = matrix->shape.member.inputs;
    arguments->outputs = segment->outputs;
    arguments->first_output = segment->first_output;
    arguments->splits = MAX(arguments->splits, 1);
    Kernel kernel = segment->encoding;
    kernel.kind = gemm.kernel.kind;
    kernel.function = gemm.kernel.function;
    kernel.routing = gemm.kernel.routing;
    kernel.tile_rows = vulkan_tile_rows(vulkan, &gemm);
    int32_t heads = kernel.routing == ROUTING_HEADS ? matrix->shape.count : 1;
    int32_t tiles =
        kernel.routing == ROUTING_EXPERTS
            ? vulkan_expert_tiles(arguments->row_count, matrix->shape.count, kernel.tile_rows)
            : DIVIDE_UP(arguments->row_count, kernel.tile_rows);
    arguments->source_stride = heads * arguments->inputs;
    if (takes_gemv(vulkan, kernel.tile_rows)) {
        int32_t panels = DIVIDE_UP(segment->outputs, PANEL) / (kernel.kind == FINISH_GLU ? 2 : 1);
        shape_gemv(vulkan, arguments->inputs, &kernel);
        DISPATCH(vulkan, kernel, *arguments, panels, tiles, heads, index > 0);
    } else {
        shape_gemm(vulkan, &kernel);
        DISPATCH(vulkan, kernel, *arguments, tiles,
                 DIVIDE_UP(segment->outputs, kernel.tile_outputs), heads * arguments->splits,
                 index > 0);
    }
}

void vulkan_multiply(Vulkan *vulkan, const Matrix *matrix, VulkanGemm gemm) {
    for (int32_t i = 0; i < own_matrix(matrix)->segment_count; i++) {
        multiply_segment(vulkan, own_matrix(matrix), i, gemm);
    }
}

// A matrix with too few tiles to fill the device has its sums split (split-K).
static int32_t choose_splits(const Vulkan *vulkan, const Matrix *matrix, const VulkanGemm *gemm,
                             size_t split_floats) {
    int32_t tile_rows = vulkan_tile_rows(vulkan, gemm);
    if (is_deterministic(vulkan) || takes_gemv(vulkan, tile_rows) ||
        gemm->kernel.routing != ROUTING_NONE) {
        return 1;
    }
    size_t tiles = (size_t)DIVIDE_UP(gemm->arguments.row_count, tile_rows) *
                   DIVIDE_UP(matrix->outputs, tile_outputs(tile_rows));
    size_t wanted = tile_rows == LARGE_TILE ? WANTED_LARGE_TILES : WANTED_SMALL_TILES;
    size_t splits = MIN(wanted / tiles, vulkan->product_floats / split_floats);
    return MAX(MIN((int32_t)MIN(splits, MOST_PRODUCT_SPLITS), matrix->inputs / LEAST_SPLIT_INPUTS),
               1);
}

void vulkan_multiply_to_product(Vulkan *vulkan, const Matrix *matrix, VulkanGemm gemm) {
    GemmArguments *arguments = &gemm.arguments;
    arguments->target = address_of(vulkan, vulkan->product_memory);
    arguments->target_stride = ROUND_UP(matrix->outputs, BACKEND_WIDTH_UNIT);
    size_t floats = (size_t)arguments->row_count * arguments->target_stride;
    INVARIANT(floats <= vulkan->product_floats);
    arguments->splits = choose_splits(vulkan, matrix, &gemm, floats);
    arguments->split_stride = arguments->splits > 1 ? (int32_t)floats : 0;
    vulkan_multiply(vulkan, matrix, gemm);
    vulkan->product = (ShaderProduct){arguments->target, arguments->target_stride, matrix->outputs,
                                      arguments->splits, arguments->split_stride};
}

void vulkan_multiply_glu(Vulkan *vulkan, const Matrix *matrix, VulkanGemm gemm, Glu glu,
                         Address target) {
    int32_t width = matrix->outputs / 2;
    if (takes_gemv(vulkan, vulkan_tile_rows(vulkan, &gemm)) &&
        own_matrix(matrix)->segment_count == 1 && width % PANEL == 0) {
        gemm.kernel.kind = FINISH_GLU;
        gemm.kernel.function = glu;
        gemm.arguments.target = target;
        gemm.arguments.target_stride = width;
        vulkan_multiply(vulkan, matrix, gemm);
        return;
    }
    vulkan_multiply_to_product(vulkan, matrix, gemm);
    vulkan_pointwise(vulkan, POINTWISE_GLU, glu,
                     (PointwiseArguments){vulkan->product, target,
                                          .row_count = gemm.arguments.row_count, .width = width});
}

static VulkanGemm gemm_of_batch(const Vulkan *vulkan, View input) {
    return (VulkanGemm){.arguments = {.source = address_of_view(vulkan, input),
                                      .row_count = vulkan->batch.row_count}};
}

void vulkan_gemm(Instance *instance, View input, const Matrix *matrix) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan_multiply_to_product(vulkan, matrix, gemm_of_batch(vulkan, input));
}

void vulkan_project_steps(Instance *instance, View input, const Matrix *matrix) {
    Vulkan *vulkan = (Vulkan *)instance;
    VulkanGemm gemm = gemm_of_batch(vulkan, input);
    gemm.arguments.target = address_of(vulkan, vulkan->steps_memory);
    gemm.arguments.target_stride = matrix->outputs;
    vulkan_multiply(vulkan, matrix, gemm);
    vulkan->steps = (ShaderProduct){gemm.arguments.target, matrix->outputs, matrix->outputs, 1, 0};
}

void vulkan_project(Instance *instance, View input, const Matrix *matrix, Activation activation,
                    View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    VulkanGemm gemm = gemm_of_batch(vulkan, input);
    gemm.kernel = (Kernel){.kind = FINISH_ACTIVATION, .function = activation};
    gemm.arguments.target = address_of_view(vulkan, output);
    gemm.arguments.target_stride = matrix->outputs;
    vulkan_multiply(vulkan, matrix, gemm);
}

void vulkan_project_glu(Instance *instance, View input, const Matrix *matrix, Glu glu,
                        View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan_multiply_glu(vulkan, matrix, gemm_of_batch(vulkan, input), glu,
                        address_of_view(vulkan, output));
}

void vulkan_project_logits(Instance *instance, View input, const Matrix *matrix, float scale,
                           int32_t first, int32_t count, View logits) {
    Vulkan *vulkan = (Vulkan *)instance;
    GemmArguments arguments = {
        .source = address_of_view(vulkan, input),
        .target = address_of_view(vulkan, logits),
        .rows = vulkan->batch.sample_rows + first * sizeof(int32_t),
        .row_count = count,
        .target_stride = matrix->outputs,
        .scale = scale,
        .cap = instance->limits.logit_cap,
    };
    vulkan_multiply(vulkan, matrix, (VulkanGemm){{.routing = ROUTING_SAMPLES}, arguments, 0});
}
