// The operations in which a row depends on no other: embeddings, norms and activations.
#include <string.h>

#include "kernels/vulkan/vulkan.h"

void vulkan_pointwise(Vulkan *vulkan, int32_t kind, int32_t function,
                      PointwiseArguments arguments) {
    Kernel kernel = {SHADER_pointwise, 256, .kind = kind, .function = function};
    arguments.rows = vulkan->batch.rows;
    arguments.row_count = arguments.row_count > 0 ? arguments.row_count : vulkan->batch.row_count;
    int32_t runs = DIVIDE_UP(arguments.width, kernel.threads);
    DISPATCH(vulkan, kernel, arguments, MIN(arguments.row_count, DIVIDE_UP(8192, runs)), runs);
}

void vulkan_activate(Instance *instance, const Matrix *matrix, Activation activation, View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan_pointwise(vulkan, POINTWISE_ACTIVATE, activation,
                     (PointwiseArguments){vulkan->product, address_of_view(vulkan, output),
                                          .width = matrix->outputs});
}

void vulkan_glu(Instance *instance, const Matrix *matrix, Glu glu, View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan_pointwise(vulkan, POINTWISE_GLU, glu,
                     (PointwiseArguments){vulkan->product, address_of_view(vulkan, output),
                                          .width = matrix->outputs / 2});
}

void vulkan_clip_input(Instance *instance, View input, const Matrix *matrix) {
    Vulkan *vulkan = (Vulkan *)instance;
    Bounds bounds = matrix->clipping.input;
    vulkan_pointwise(vulkan, POINTWISE_CLIP_INPUT, 0,
                     (PointwiseArguments){.target = address_of_view(vulkan, input),
                                          .width = matrix->inputs,
                                          .bounds = {bounds.low, bounds.high}});
}

void vulkan_clip_product(Instance *instance, const Matrix *matrix) {
    Vulkan *vulkan = (Vulkan *)instance;
    PointwiseArguments arguments = {vulkan->product, .width = matrix->outputs,
                                    .part_width = matrix->outputs / matrix->clipping.parts};
    memcpy(arguments.bounds, matrix->clipping.outputs, sizeof arguments.bounds);
    vulkan_pointwise(vulkan, POINTWISE_CLIP_PRODUCT, 0, arguments);
    vulkan->product.splits = 1;
}

void vulkan_add_given(Instance *instance, int32_t offset, View residual) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan_pointwise(vulkan, POINTWISE_ADD_GIVEN, 0,
                     (PointwiseArguments){.target = address_of_view(vulkan, residual),
                                          .added = vulkan->batch.given,
                                          .width = instance->limits.hidden,
                                          .given_offset = offset});
}

void vulkan_add_positions(Instance *instance, View positions, View residual) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan_pointwise(vulkan, POINTWISE_ADD_POSITIONS, 0,
                     (PointwiseArguments){.target = address_of_view(vulkan, residual),
                                          .added = address_of_view(vulkan, positions),
                                          .width = instance->limits.hidden});
}

void vulkan_modulate(Instance *instance, const Matrix *matrix, const LayerEmbedding *embedding,
                     View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    (void)matrix;
    ModulateArguments arguments = {
        vulkan->product,
        shader_norm(vulkan, &embedding->norm),
        address_of_view(vulkan, embedding->embedded),
        address_of_view(vulkan, embedding->projected),
        address_of_view(vulkan, output),
        embedding->layers,
        embedding->layer,
    };
    Kernel kernel = {SHADER_modulate, .threads = VULKAN_THREADS};
    DISPATCH(vulkan, kernel, arguments, vulkan->batch.row_count);
}

void vulkan_embed(Instance *instance, const Matrix *table, const ResidualUpdate *update) {
    Vulkan *vulkan = (Vulkan *)instance;
    EmbedArguments arguments = {
        .rows = vulkan->batch.rows,
        .last_tokens = address_of(vulkan, vulkan->last_tokens),
        .given = vulkan->batch.given,
        .residual = address_of_view(vulkan, update->residual),
        .width = table != NULL ? table->inputs : instance->limits.hidden,
        .pads_given = update->pads_given,
        .scale = update->scale,
    };
    Kernel kernel = {.levels = LEVELS_PLAIN, .low_bits = 16};
    if (table != NULL) {
        const VulkanMatrix *own = (const VulkanMatrix *)table;
        INVARIANT(own->segment_count == 1);
        kernel = own->segments[0].encoding;
        arguments.panels = pool_of(vulkan, own->segments[0].panels);
        arguments.order = address_of(vulkan, own->segments[0].order);
    }
    kernel.shader = SHADER_embed;
    kernel.threads = VULKAN_THREADS;
    DISPATCH(vulkan, kernel, arguments, vulkan->batch.row_count);
}

void vulkan_norm(Vulkan *vulkan, int32_t kind, NormArguments arguments) {
    int32_t quads = arguments.width / 4;
    int32_t threads = MIN(quads <= 64    ? 64
                          : quads <= 512 ? 256
                                         : 512,
                          vulkan->device->most_threads);
    Kernel kernel = {SHADER_norm, threads, .kind = kind, .unroll = DIVIDE_UP(quads, threads)};
    DISPATCH(vulkan, kernel, arguments, vulkan->batch.row_count);
}

void vulkan_normalize(Instance *instance, View input, Format format, int32_t width,
                      const Norm *norm, View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan_norm(vulkan, format == FORMAT_F32 ? NORM_OF_FLOATS : NORM_OF_ACTIVATIONS,
                (NormArguments){.norm = shader_norm(vulkan, norm),
                                .source = address_of_view(vulkan, input),
                                .normed = address_of_view(vulkan, output),
                                .width = width});
}

void vulkan_post_norm(Instance *instance, int32_t width, const ResidualUpdate *update) {
    vulkan_normalize(instance, update->residual, FORMAT_F32, width, &update->norm, update->normed);
}

void vulkan_update(Vulkan *vulkan, ShaderProduct product, const ResidualUpdate *update) {
    NormArguments arguments = {
        .product = product,
        .output_norm = shader_norm(vulkan, &update->output_norm),
        .norm = shader_norm(vulkan, &update->norm),
        .source = address_of_view(vulkan, update->residual),
        .gain = address_of_view(vulkan, update->gain),
        .normed = update->norm.weight.buffer != NULL ? address_of_view(vulkan, update->normed) : 0,
        .width = product.width,
        .scale = update->scale,
    };
    for (int i = 0; i < LAYER_MAX_OTHER_NORMS; i++) {
        arguments.other_weights[i] = address_of_view(vulkan, update->others[i].weight);
        arguments.other_normed[i] = address_of_view(vulkan, update->others[i].normed);
    }
    vulkan_norm(vulkan, NORM_OF_UPDATE, arguments);
}

void vulkan_add_product(Instance *instance, const Matrix *matrix, const ResidualUpdate *update) {
    Vulkan *vulkan = (Vulkan *)instance;
    (void)matrix;
    vulkan_update(vulkan, vulkan->product, update);
}

void vulkan_project_residual(Instance *instance, View input, const Matrix *matrix,
                             const ResidualUpdate *update) {
    vulkan_gemm(instance, input, matrix);
    vulkan_add_product(instance, matrix, update);
}
