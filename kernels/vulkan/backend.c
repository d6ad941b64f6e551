// Opens a Vulkan device, and sets an instance's memory up.
#include <stdlib.h>

#include "kernels/vulkan/vulkan.h"

enum {
    LEAST_PRODUCT_BYTES = 16 << 20, // So that a small batch's sums can be split.
};

static Status finish(Device *base, Error *error) {
    VulkanDevice *device = (VulkanDevice *)base;
    Stream *stream = &device->stream;
    stream_wait(stream, stream->open != NULL ? stream_fence(stream) : stream->submitted);
    return driver_status(&device->driver, error);
}

static void close_instance(Instance *instance) {
    Vulkan *vulkan = (Vulkan *)instance;
    finish(instance->device, &(Error){0});
    vulkan_destroy_steps(vulkan);
    vulkan_free_matrices(vulkan);
    free(vulkan);
}

static Status take_scratch(Vulkan *vulkan, Error *error) {
    const StepLimits *limits = &vulkan->base.limits;
    size_t rows = limits->rows;
    size_t product_bytes = rows * ROUND_UP(limits->width, BACKEND_WIDTH_UNIT) * sizeof(float);
    VulkanNeeds most = {.product = MAX(product_bytes, LEAST_PRODUCT_BYTES)};
    const VulkanNeeds needs[] = {vulkan_attention_needs(limits), vulkan_moe_needs(limits),
                                 vulkan_recurrence_needs(limits), vulkan_sampling_needs(limits)};
    for (size_t i = 0; i < COUNT_OF(needs); i++) {
        most.product = MAX(most.product, needs[i].product);
        most.work[0] = MAX(most.work[0], needs[i].work[0]);
        most.work[1] = MAX(most.work[1], needs[i].work[1]);
    }
    vulkan->product_floats = most.product / sizeof(float);
    size_t choices = limits->experts > 0 ? rows * (limits->experts_per_token + 1) : 0;
    const ScratchPart parts[] = {
        {&vulkan->product_memory, most.product},
        {&vulkan->work[0], most.work[0]},
        {&vulkan->work[1], most.work[1]},
        {&vulkan->steps_memory, rows * 2 * limits->linear.heads * sizeof(float)},
        {&vulkan->partials, vulkan_partial_bytes(limits)},
        {&vulkan->members, choices * sizeof(int32_t)},
        {&vulkan->sorted, choices * sizeof(int32_t)},
        {&vulkan->member_weights, choices * sizeof(float)},
        {&vulkan->expert_tiles, choices * sizeof(ExpertTile)},
    };
    return instance_take_scratch(&vulkan->base, parts, COUNT_OF(parts), error);
}

static Status prepare(Instance *instance, Error *error) {
    const StepLimits *limits = &instance->limits;
    if (limits->adapters > 0) {
        return error_set(error, STATUS_UNSUPPORTED, "the Vulkan backend has no LoRA adapters");
    }
    if (limits->rows > VULKAN_MOST_GROUPS) {
        return error_set(
            error, STATUS_UNSUPPORTED, "on Vulkan a step has at most %d tokens, not %d",
            VULKAN_MOST_GROUPS / BACKEND_WIDTH_UNIT * BACKEND_WIDTH_UNIT, limits->rows);
    }
    TRY(take_scratch((Vulkan *)instance, error));
    return vulkan_create_steps((Vulkan *)instance, error);
}

static void read_clock(Instance *instance, uint64_t *nanoseconds) {
    stream_read_clock(((Vulkan *)instance)->stream, nanoseconds);
}

static Instance *open_instance(Device *device, Format format) {
    static const InstanceOperations operations = {
        .close = close_instance,
        .load_matrix = vulkan_load_matrix,
        .load_matrix_group = vulkan_load_matrix_group,
        .prepare = prepare,
        .plan = vulkan_plan,
        .run = vulkan_run,
        .fence = vulkan_fence,
        .wait = vulkan_wait,
        .set_history = vulkan_set_history,
        .set_masks = vulkan_set_masks,
        .read_clock = read_clock,
        .gemm = vulkan_gemm,
        .activate = vulkan_activate,
        .glu = vulkan_glu,
        .modulate = vulkan_modulate,
        .add_product = vulkan_add_product,
        .rope_and_store = vulkan_rope_and_store,
        .attend_encoder = vulkan_attend_encoder,
        .store_latents = vulkan_store_latents,
        .attend_mla = vulkan_attend_mla,
        .convolve = vulkan_convolve,
        .attend_linear = vulkan_attend_linear,
        .project_steps = vulkan_project_steps,
        .clip_input = vulkan_clip_input,
        .clip_product = vulkan_clip_product,
        .normalize = vulkan_normalize,
        .add_given = vulkan_add_given,
        .add_positions = vulkan_add_positions,
        .post_norm = vulkan_post_norm,
        .pool = vulkan_pool,
        .embed = vulkan_embed,
        .run_moe = vulkan_run_moe,
        .sum_experts = vulkan_sum_experts,
        .attend = vulkan_attend,
        .project_logits = vulkan_project_logits,
        .sample = vulkan_sample,
        .move_blocks = vulkan_move_blocks,
    };
    static const Fusions fusions = {
        .project = vulkan_project,
        .project_glu = vulkan_project_glu,
        .project_residual = vulkan_project_residual,
        .run_moe = vulkan_run_moe,
    };
    Vulkan *vulkan = memory_allocate(1, sizeof *vulkan);
    vulkan->device = (VulkanDevice *)device;
    vulkan->stream = &vulkan->device->stream;
    vulkan->base.operations = &operations;
    vulkan->base.fusions = &fusions;
    vulkan->base.activation_format = format == FORMAT_F16 ? FORMAT_F16 : FORMAT_BF16;
    vulkan->base.default_kv_format = vulkan->base.activation_format;
    for (int stored = 0; stored < FORMAT_COUNT; stored++) {
        vulkan->base.growth[stored] = vulkan_weight_growth((Format)stored);
    }
    snprintf(vulkan->base.description, sizeof vulkan->base.description, "%.90s%s",
             device->description, mma_shape(vulkan).m > 0 ? "" : " with no cooperative matrices");
    return &vulkan->base;
}

static void close_device(Device *base) {
    VulkanDevice *device = (VulkanDevice *)base;
    thread_pool_destroy(device->threads);
    stream_close(&device->stream);
    free(device->heap.allocations.items);
    driver_close(&device->driver);
    free(device);
}

static DeviceMemory memory(Device *device) {
    return vulkan_heap_memory(&((VulkanDevice *)device)->heap);
}

static Status allocate_pool(Device *base, size_t item_bytes, size_t count, void **handle,
                            Error *error) {
    VulkanDevice *device = (VulkanDevice *)base;
    TRY(driver_status(&device->driver, error));
    TRY(vulkan_heap_allocate(&device->heap, item_bytes, count, handle, error));
    const VulkanAllocation *allocation = vulkan_heap_allocation(&device->heap, *handle);
    if (allocation->span_count > 1) {
        Address *table = (Address *)stream_stage(&device->stream, allocation->table);
        for (size_t i = 0; i < allocation->span_count; i++) {
            table[i] = allocation->spans[i].buffer->address + allocation->spans[i].offset;
        }
    }
    return STATUS_OK;
}

static Status allocate(Device *device, size_t bytes, void **handle, Error *error) {
    return allocate_pool(device, bytes, 1, handle, error);
}

static void free_memory(Device *device, void *handle) {
    finish(device, &(Error){0});
    vulkan_heap_free(&((VulkanDevice *)device)->heap, handle);
}

static void copy(Device *device, void *to, const void *from, size_t bytes, bool waits) {
    stream_copy(&((VulkanDevice *)device)->stream, to, from, bytes);
    if (waits) {
        finish(device, &(Error){0});
    }
}

static void describe(VulkanDevice *device) {
    const VkPhysicalDeviceProperties *properties = &device->driver.properties;
    Device *base = &device->base;
    snprintf(base->description, sizeof base->description, "vulkan:%d (%.70s)", base->options.index,
             properties->deviceName);
    uint32_t threads = MIN(properties->limits.maxComputeWorkGroupInvocations,
                           properties->limits.maxComputeWorkGroupSize[0]);
    bool is_software = properties->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    device->unrolls = !is_software || base->options.poses_as_gpu;
    device->most_threads = !device->unrolls || threads < 512 ? 256 : threads < 1024 ? 512 : 1024;
    base->shares_host_memory = properties->deviceType != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    bool is_large = memory(base).total > (size_t)40 << 30;
    base->default_sequences = is_software                ? 8
                              : base->shares_host_memory ? 32
                              : is_large                 ? 256
                                                         : 128;
    base->default_rows = is_software ? 64 : base->shares_host_memory ? 512 : is_large ? 4096 : 2048;
}

Status device_open_vulkan(const DeviceOptions *options, Device **device, Error *error) {
    static const DeviceOperations operations = {
        .close = close_device,
        .memory = memory,
        .allocate = allocate,
        .allocate_pool = allocate_pool,
        .free = free_memory,
        .copy = copy,
        .open_instance = open_instance,
        .finish = finish,
    };
    VulkanDevice *own = memory_allocate(1, sizeof *own);
    own->base = (Device){
        .operations = &operations,
        .options = *options,
        .is_accelerator = true,
        .steps_in_flight = BACKEND_MAX_STEPS_IN_FLIGHT,
        .default_block_size = 16,
    };
    own->threads = thread_pool_create(MAX(options->threads, 1));
    Status status = driver_open(&own->driver, options, error);
    if (status == STATUS_OK) {
        size_t limit = own->driver.buffer_limit;
        own->heap = (VulkanHeap){&own->driver, .span_limit = options->pool_buffer_bytes > 0
                                                                 ? options->pool_buffer_bytes
                                                                 : limit};
        describe(own);
        status = stream_open(&own->stream, &own->heap, error);
    }
    if (status != STATUS_OK) {
        close_device(&own->base);
        return status;
    }
    *device = &own->base;
    return STATUS_OK;
}
