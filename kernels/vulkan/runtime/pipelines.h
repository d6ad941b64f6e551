// The shaders, and a pipeline for each set of constants that one is given. A pipeline is compiled
// when it is first needed, and kept on disk for the next start.
#pragma once

#include "config/base/memory.h"
#include "kernels/vulkan/runtime/driver.h"
#include "kernels/vulkan/shaders/arguments.h"

// clang-format off
#define PLAIN_SHADERS(X)                                                                           \
    X(combine) X(convolve) X(dense) X(embed) X(gated_norm) X(gemm) X(gemv) X(latents)              \
    X(linear_attention) X(merge_splits) X(modulate) X(norm) X(paged_attention) X(pointwise)        \
    X(pool) X(rope) X(route) X(sample) X(sort_choices) X(turn_keys)
// clang-format on
#define COOPERATIVE_SHADERS(X)                                                                     \
    X(gemm_f16) X(gemm_bf16) X(flash_attention_f16) X(flash_attention_bf16)

typedef enum {
#define NAME_SHADER(name) SHADER_##name,
    PLAIN_SHADERS(NAME_SHADER) COOPERATIVE_SHADERS(NAME_SHADER) SHADER_COUNT
#undef NAME_SHADER
} Shader;

// All that decides a pipeline's code.
typedef struct {
    Shader shader;
#define DECLARE_CONSTANT(id, field, name) int32_t field;
    SPECIALISATIONS(DECLARE_CONSTANT)
#undef DECLARE_CONSTANT
} Kernel;

typedef struct {
    Kernel kernel;
    VkPipeline pipeline;
} Pipeline;

typedef struct {
    VulkanDriver *driver;
    VkPipelineLayout layout;
    VkShaderModule modules[SHADER_COUNT];
    ARRAY_OF(Pipeline) made;
    VkPipelineCache cache;
    char *cache_path;   // NULL if there is no home for it.
    size_t saved_count; // Of those made, when it was last saved.
    size_t saved_bytes;
} Pipelines;

// A failure of any of these is the driver's.
void pipelines_open(Pipelines *pipelines, VulkanDriver *driver);
void pipelines_close(Pipelines *pipelines);
VkPipeline pipelines_get(Pipelines *pipelines, const Kernel *kernel);
// If any is new. A cache that cannot be written costs only time.
void pipelines_save(Pipelines *pipelines);
