// A mixture of experts. The choices stay on the device, so a step that has one can be recorded.
#include "kernels/vulkan/vulkan.h"

_Static_assert(MOST_MEMBERS == LAYER_MAX_EXPERTS + 1 && MOST_CHOSEN >= LAYER_MAX_EXPERTS_PER_TOKEN,
               "the shaders' arrays are too short");

// The work memory holds each choice's activations, and then its result.
VulkanNeeds vulkan_moe_needs(const StepLimits *limits) {
    size_t choices = (size_t)limits->rows * (limits->experts_per_token + limits->shared_members);
    size_t logits = (size_t)limits->rows * ROUND_UP(limits->experts + 1, BACKEND_WIDTH_UNIT);
    return (VulkanNeeds){
        MAX(choices * 2 * limits->expert_width, logits) * sizeof(float),
        {choices * limits->expert_width * sizeof(uint16_t),
         choices * limits->hidden * sizeof(float)},
    };
}

static void route(Vulkan *vulkan, View input, const Moe *experts) {
    const StepLimits *limits = &vulkan->base.limits;
    vulkan_gemm(&vulkan->base, moe_router_input(experts, input), experts->router);
    RouteArguments arguments = {
        vulkan->product,
        address_of_view(vulkan, experts->bias),
        address_of_view(vulkan, experts->expert_scales),
        address_of(vulkan, vulkan->members),
        address_of(vulkan, vulkan->member_weights),
        limits->experts,
        limits->experts_per_token,
        moe_row_members(experts, limits->experts_per_token),
        experts->groups,
        experts->chosen_groups,
        experts->scoring == SCORING_SOFTMAX,
        experts->renormalizes,
        experts->shared.is_gated,
        experts->epsilon,
        experts->scale,
    };
    Kernel kernel = {SHADER_route, .threads = VULKAN_THREADS};
    DISPATCH(vulkan, kernel, arguments, vulkan->batch.row_count);
}

// Returns a product of all the choices, but for its source and its target.
static VulkanGemm tile_choices(Vulkan *vulkan, int32_t choices, int32_t members) {
    VulkanGemm gemm = {
        {.routing = ROUTING_EXPERTS},
        {.tiles = address_of(vulkan, vulkan->members), .row_count = choices},
        // Some experts get more than their share, and a second tile reads them twice.
        vulkan->batch.row_count > 1 ? DIVIDE_UP(3 * choices, 2 * members) : 1};
    int32_t tile_rows = vulkan_tile_rows(vulkan, &gemm);
    if (tile_rows > 1) {
        SortArguments arguments = {
            gemm.arguments.tiles,
            address_of(vulkan, vulkan->sorted),
            address_of(vulkan, vulkan->expert_tiles),
            choices,
            members,
            tile_rows,
            vulkan_expert_tiles(choices, members, tile_rows),
        };
        Kernel kernel = {SHADER_sort_choices, .threads = vulkan->device->most_threads};
        DISPATCH(vulkan, kernel, arguments, 1);
        gemm.arguments.rows = arguments.sorted;
        gemm.arguments.tiles = arguments.tiles;
    }
    return gemm;
}

static void run_members(Vulkan *vulkan, View input, const Moe *experts, int32_t row_members) {
    VulkanGemm down =
        tile_choices(vulkan, vulkan->batch.row_count * row_members, experts->down->count);
    VulkanGemm up = down;
    up.arguments.source = address_of_view(vulkan, input);
    up.arguments.row_choices = row_members;
    down.arguments.source = address_of(vulkan, vulkan->work[0]);
    if (experts->activation == ACTIVATION_NONE) {
        vulkan_multiply_glu(vulkan, &experts->gate_up->member, up, experts->glu,
                            down.arguments.source);
    } else {
        up.kernel.kind = FINISH_ACTIVATION;
        up.kernel.function = experts->activation;
        up.arguments.target = down.arguments.source;
        up.arguments.target_stride = experts->down->member.inputs;
        vulkan_multiply(vulkan, &experts->gate_up->member, up);
    }
    down.arguments.row_choices = 1;
    down.arguments.target = address_of(vulkan, vulkan->work[1]);
    down.arguments.target_stride = experts->down->member.outputs;
    vulkan_multiply(vulkan, &experts->down->member, down);
}

static ShaderProduct sum_members(Vulkan *vulkan, View input, const Moe *experts) {
    Instance *instance = &vulkan->base;
    int32_t row_members = moe_row_members(experts, instance->limits.experts_per_token);
    int32_t width = experts->down->member.outputs;
    route(vulkan, input, experts);
    run_members(vulkan, input, experts, row_members);
    CombineArguments arguments = {
        .norm = shader_norm(vulkan, &experts->norm),
        .shared_norm = shader_norm(vulkan, &experts->shared.norm),
        .results = address_of(vulkan, vulkan->work[1]),
        .weights = address_of(vulkan, vulkan->member_weights),
        .width = width,
        .chosen = instance->limits.experts_per_token,
        .row_members = row_members,
    };
    if (experts->shared.down != NULL) {
        vulkan_gemm(instance, experts->shared.input, experts->shared.down);
        arguments.shared_product = vulkan->product;
    }
    Kernel kernel = {SHADER_combine, .threads = 256};
    DISPATCH(vulkan, kernel, arguments, vulkan->batch.row_count);
    return (ShaderProduct){arguments.results, row_members * width, width, 1, 0};
}

void vulkan_run_moe(Instance *instance, View input, const Moe *experts,
                    const ResidualUpdate *update) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan_update(vulkan, sum_members(vulkan, input, experts), update);
}

void vulkan_sum_experts(Instance *instance, View input, const Moe *experts, View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    vulkan->product = sum_members(vulkan, input, experts);
    vulkan_activate(instance, &experts->down->member, ACTIVATION_NONE, output);
}
