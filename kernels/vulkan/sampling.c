// What ends a step: the sampler, or pooling. Both write straight to the host's memory.
#include <stdlib.h>

#include "kernels/sampling.h"
#include "kernels/vulkan/vulkan.h"

_Static_assert(sizeof(StepResult) == 176 && offsetof(StepResult, is_nan) == 173 &&
                   sizeof(StepPool) == 20,
               "sample.comp and pool.comp must have the same structs");

// The product's memory holds the adjusted logits, or a pooling head's sums. The work memory holds
// that head's inputs and outputs, by turns.
VulkanNeeds vulkan_sampling_needs(const StepLimits *limits) {
    size_t column_bytes = limits->sequences * sizeof(float);
    size_t vectors = limits->pooled_width > 0 ? column_bytes * POOLING_MAX_WIDTH : 0;
    return (VulkanNeeds){MAX(column_bytes * limits->vocabulary, vectors), {vectors, vectors}};
}

void vulkan_sample(Instance *instance, int32_t first, int32_t count, View logits) {
    Vulkan *vulkan = (Vulkan *)instance;
    SampleArguments arguments = {
        vulkan->batch.samples + first * sizeof(ShaderSample),
        address_of_view(vulkan, logits),
        address_of(vulkan, vulkan->product_memory),
        vulkan->batch.bans,
        vulkan->batch.biases,
        address_of(vulkan, vulkan->masks),
        address_of(vulkan, vulkan->histories),
        address_of(vulkan, vulkan->last_tokens),
        vulkan_results(vulkan) + first * sizeof(StepResult),
        .vocabulary = instance->limits.vocabulary,
    };
    const VulkanDevice *device = vulkan->device;
    Kernel kernel = {SHADER_sample, device->most_threads, .unroll = device->unrolls ? 8 : 1};
    DISPATCH(vulkan, kernel, arguments, count);
}

void vulkan_set_history(Instance *instance, int32_t slot, const int32_t *tokens,
                        int32_t prompt_count, int32_t count) {
    Vulkan *vulkan = (Vulkan *)instance;
    size_t vocabulary = instance->limits.vocabulary;
    AUTO_FREE uint32_t *history = memory_allocate(vocabulary, sizeof *history);
    sampling_count_history(tokens, prompt_count, count, history);
    stream_copy(vulkan->stream, vulkan->histories + slot * vocabulary, history,
                vocabulary * sizeof *history);
}

void vulkan_set_masks(Instance *instance, const uint32_t *masks, int32_t count) {
    Vulkan *vulkan = (Vulkan *)instance;
    stream_copy(vulkan->stream, vulkan->masks, masks,
                count * STEP_MASK_WORDS(instance->limits.vocabulary) * sizeof *masks);
}

// Where a head's layer finds its inputs. After the last, that is the host's memory.
static Address vectors_before(const Vulkan *vulkan, const PoolingHead *head, int32_t layer) {
    return layer < head->layer_count ? address_of(vulkan, vulkan->work[layer % 2])
                                     : vulkan_pooled(vulkan);
}

void vulkan_pool(Instance *instance, View input, const PoolingHead *head) {
    Vulkan *vulkan = (Vulkan *)instance;
    int32_t count = vulkan->batch.pool_count;
    int32_t width = instance->limits.hidden;
    if (count == 0) {
        return;
    }
    PoolArguments pooling = {
        vulkan->batch.pools,
        address_of_view(vulkan, input),
        address_of_view(vulkan, head->earlier),
        vectors_before(vulkan, head, 0),
        width,
        head->takes_max,
    };
    Kernel kernel = {SHADER_pool, .threads = VULKAN_THREADS};
    DISPATCH(vulkan, kernel, pooling, count, DIVIDE_UP(width, VULKAN_THREADS));
    for (int32_t i = 0; i < head->layer_count; width = head->layers[i++].outputs) {
        const DenseLayer *layer = &head->layers[i];
        DenseArguments arguments = {
            shader_norm(vulkan, &layer->norm),
            address_of_view(vulkan, layer->weights),
            address_of_view(vulkan, layer->bias),
            vectors_before(vulkan, head, i),
            address_of(vulkan, vulkan->product_memory),
            vectors_before(vulkan, head, i + 1),
            width,
            layer->outputs,
        };
        kernel =
            (Kernel){SHADER_dense, vulkan->device->most_threads, .function = layer->activation};
        DISPATCH(vulkan, kernel, arguments, count);
    }
}
