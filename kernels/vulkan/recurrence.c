// The mixers that have state: the short convolution and linear attention.
#include "kernels/vulkan/vulkan.h"

// The work memory holds what has been convolved, and the heads' results before their norm.
VulkanNeeds vulkan_recurrence_needs(const StepLimits *limits) {
    const LinearShape *shape = &limits->linear;
    size_t column_bytes = limits->rows * sizeof(float);
    return (VulkanNeeds){
        0,
        {column_bytes * linear_channels(shape), column_bytes * shape->heads * shape->value_size}};
}

static ConvolveArguments convolution_of(const Vulkan *vulkan, const Convolution *convolution,
                                        Address target) {
    return (ConvolveArguments){
        .product = vulkan->product,
        .states = pool_of(vulkan, vulkan->base.state_pool),
        .tiles = vulkan->batch.tiles,
        .weights = address_of_view(vulkan, convolution->weights),
        .bias = address_of_view(vulkan, convolution->bias),
        .target = target,
        .taps = convolution->taps,
        .width = convolution->width,
        .state = convolution->state,
    };
}

static void convolve(Vulkan *vulkan, int32_t kind, ConvolveArguments arguments) {
    Kernel kernel = {SHADER_convolve, VULKAN_THREADS, .kind = kind};
    DISPATCH(vulkan, kernel, arguments, vulkan->batch.tile_count,
             DIVIDE_UP(arguments.width, VULKAN_THREADS));
}

void vulkan_convolve(Instance *instance, const Convolution *convolution, View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    convolve(vulkan, CONVOLVE_GATED,
             convolution_of(vulkan, convolution, address_of_view(vulkan, output)));
}

static ShaderPlace shader_place(const LinearLayout *layout, LinearInput input) {
    LinearPlace place = layout->places[input];
    return (ShaderPlace){place.first, place.stride, place.channel,
                         linear_run_width(&layout->shape, input)};
}

void vulkan_attend_linear(Instance *instance, const Matrix *matrix,
                          const LinearAttention *attention, View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    (void)matrix;
    const LinearLayout *layout = &attention->layout;
    const LinearShape *shape = &layout->shape;
    ConvolveArguments convolution =
        convolution_of(vulkan, &attention->convolution, address_of(vulkan, vulkan->work[0]));
    convolution.groups = shape->groups;
    LinearArguments arguments = {
        .steps = attention->steps != NULL ? vulkan->steps : vulkan->product,
        .states = convolution.states,
        .places = {shader_place(layout, LINEAR_STEP), shader_place(layout, LINEAR_BETA)},
        .norm = shader_norm(vulkan, &attention->norm),
        .tiles = vulkan->batch.tiles,
        .convolved = convolution.target,
        .kda_steps = address_of_view(vulkan, attention->kda.steps),
        .kda_betas = address_of_view(vulkan, attention->kda.betas),
        .step_biases = address_of_view(vulkan, attention->step_biases),
        .rates = address_of_view(vulkan, attention->rates),
        .skips = address_of_view(vulkan, attention->skips),
        .results = address_of(vulkan, vulkan->work[1]),
        .target = address_of_view(vulkan, output),
        .width = convolution.width,
        .heads = shape->heads,
        .groups = shape->groups,
        .is_tiled = layout->is_tiled,
        .state = attention->state,
    };
    for (LinearInput input = LINEAR_QUERY; input <= LINEAR_VALUE; input++) {
        convolution.places[input] = shader_place(layout, input);
        arguments.channels[input] = layout->places[input].channel;
    }
    convolve(vulkan, CONVOLVE_LINEAR, convolution);

    Kernel kernel = {SHADER_linear_attention, MAX(shape->key_size, shape->value_size),
                     .kind = attention->rule, .head_size = shape->key_size,
                     .value_size = shape->value_size};
    DISPATCH(vulkan, kernel, arguments, vulkan->batch.tile_count, shape->heads);

    arguments.steps = vulkan->product;
    arguments.places[0] = shader_place(layout, LINEAR_GATE);
    arguments.kda_steps = address_of_view(vulkan, attention->kda.gates);
    arguments.width = linear_norm_heads(attention) * shape->value_size;
    kernel.shader = SHADER_gated_norm;
    kernel.threads = MIN(arguments.width, 256);
    DISPATCH(vulkan, kernel, arguments, vulkan->batch.row_count,
             shape->heads / linear_norm_heads(attention));
}
