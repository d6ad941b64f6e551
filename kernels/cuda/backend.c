// Opens the GPU, and sets an instance's memory up.
#include <stdio.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/cuda/gemm/cublas.h"
#include "kernels/cuda/gemm/tiling.h"
#include "kernels/cuda/load/uploader.h"
#include "kernels/cuda/load/weights.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/runtime/lora.h"
#include "kernels/cuda/runtime/offload.h"
#include "kernels/cuda/runtime/step.h"
#include "kernels/cuda/runtime/virtual_memory.h"

enum {
    LEAST_COMPUTE_CAPABILITY = 8,
    HOPPER_COMPUTE_CAPABILITY = 9,
    FIRST_WITH_FP8 = 89,       // Ada's compute capability, in tenths.
    MOST_VOCABULARY = 1 << 23, // The sampler's ranks have this much room for an id.
};

void gpu_close(Instance *instance) {
    Gpu *gpu = gpu_enter(instance);
    cudaStreamSynchronize(gpu->device->stream);
    gpu_steps_destroy(gpu);
    gpu_lora_destroy(gpu);
    gpu_free_matrices(gpu);
    free(gpu->layer_plans);
    free(gpu);
}

static void clear(Gpu *gpu, void **memory, size_t bytes) {
    gpu_check(gpu->device, cudaMemsetAsync(*memory, 0, bytes, gpu->device->stream), "clear memory");
}

static Status allocate_zeroed(Gpu *gpu, size_t count, size_t size, void *pointer, Error *error) {
    TRY(instance_reserve(&gpu->base, count * size, pointer, error));
    clear(gpu, pointer, count * size);
    return STATUS_OK;
}

// A grouped GEMM's rows are padded to whole tiles, for each expert or head.
static Status allocate_products(Gpu *gpu, Error *error) {
    const StepLimits *limits = &gpu->base.limits;
    AttentionSpec mla = step_largest_mla(limits);
    size_t heads = mla.query_heads;
    size_t head_rows = heads * ROUND_UP(limits->rows, TILE_MOST_GROUPED_ROWS);
    size_t choices = (size_t)limits->rows * (limits->experts_per_token + limits->shared_members);
    size_t expert_rows =
        choices + (size_t)(limits->experts + limits->shared_members) * TILE_MOST_GROUPED_ROWS;
    size_t numbers = MAX(head_rows * mla.latent_size,
                         expert_rows * MAX(limits->hidden, 2 * limits->expert_width));
    size_t rows = MAX(limits->rows, limits->sequences);
    gpu->product_capacity = MAX(rows * limits->width, tiling_split_capacity(gpu));
    const ScratchPart parts[] = {
        {&gpu->products, gpu->product_capacity * sizeof(uint16_t)},
        {&gpu->grouped_rows[0], numbers * sizeof(uint16_t)},
        {&gpu->grouped_rows[1], numbers * sizeof(uint16_t)},
    };
    TRY(instance_take_scratch(&gpu->base, parts, COUNT_OF(parts), error));
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        clear(gpu, parts[i].pointer, parts[i].bytes);
    }
    if (gpu->has_input_orders) {
        TRY(allocate_zeroed(gpu, MAX(rows * limits->width, numbers), sizeof(uint16_t),
                            &gpu->reordered_rows, error));
    }
    if (gpu->has_fp8_products) {
        TRY(allocate_zeroed(gpu, MAX(rows * limits->width, numbers), 1, &gpu->fp8_rows, error));
        size_t scales = MAX(rows, MAX(head_rows, expert_rows)) + TILE_MOST_ROWS;
        TRY(allocate_zeroed(gpu, scales, sizeof(float), &gpu->fp8_scales, error));
        TRY(allocate_zeroed(gpu, scales, sizeof(float), &gpu->sorted_scales, error));
    }
    TRY(allocate_zeroed(gpu, 1 + MAX(head_rows, expert_rows), sizeof(int32_t), &gpu->grouped_tiles,
                        error));
    TRY(allocate_zeroed(gpu, (size_t)limits->rows * (limits->experts + 1), sizeof(float),
                        &gpu->router_logits, error));
    TRY(allocate_zeroed(gpu, (size_t)BACKEND_WIDTH_UNIT * (limits->experts + 1), sizeof(float),
                        &gpu->mailed_logits, error));
    TRY(allocate_zeroed(gpu, choices, sizeof(ExpertChoice), &gpu->choices, error));
    return allocate_zeroed(gpu, limits->experts, sizeof(int32_t), &gpu->expert_loads, error);
}

static bool share_a_plan(const AttentionSpec *one, const AttentionSpec *other) {
    return one->query_heads == other->query_heads && one->kv_heads == other->kv_heads &&
           one->head_size == other->head_size && one->latent_size == other->latent_size &&
           one->window == other->window;
}

// Gives each layer its plan, and makes room for the partial results of the largest.
static Status prepare_attention(Gpu *gpu, Error *error) {
    const StepLimits *limits = &gpu->base.limits;
    const AttentionSpec *specs = limits->attention;
    gpu->layer_plans = memory_allocate(limits->attention_count, sizeof *gpu->layer_plans);
    size_t weights = 0;
    size_t outputs = 0;
    for (int32_t layer = 0; layer < limits->attention_count; layer++) {
        bool is_halved = attention_is_halved(&specs[layer]);
        if (is_halved && specs[layer].head_size % (2 * BACKEND_WIDTH_UNIT) != 0) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "heads of %d: above %d, a GPU needs a multiple of %d",
                             specs[layer].head_size, ATTENTION_WARP_HEAD, 2 * BACKEND_WIDTH_UNIT);
        }
        int32_t first = 0;
        while (!share_a_plan(&specs[first], &specs[layer])) {
            first++;
        }
        int32_t plan = first < layer ? gpu->layer_plans[first] : gpu->plan_count++;
        if (plan == GPU_MAX_PLANS) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "the layers have more than %d kinds of attention", GPU_MAX_PLANS);
        }
        gpu->layer_plans[layer] = plan;
        AttentionShape *shape = &gpu->attention_shapes[plan];
        if (first == layer) {
            *shape = attention_shape(&specs[layer], limits->block_size,
                                     gpu->device->multiprocessors, gpu->device->deterministic);
        }
        if (!gpu->device->base.options.disables_cascade) {
            attention_allow_sharing(shape, &specs[layer]);
        }
        size_t partials =
            (size_t)attention_partial_count(shape, limits->sequences) * specs[layer].query_heads;
        weights = MAX(weights, partials << is_halved);
        outputs = MAX(outputs, partials * specs[layer].head_size);
    }
    TRY(allocate_zeroed(gpu, outputs, sizeof(float), &gpu->partial_outputs, error));
    return allocate_zeroed(gpu, weights, sizeof(float), &gpu->partial_weights, error);
}

static Status prepare_recurrences(Gpu *gpu, Error *error) {
    const StepLimits *limits = &gpu->base.limits;
    size_t chunks =
        gpu_chunks_deltas(gpu) ? delta_chunk_capacity(limits->rows, limits->sequences) : 0;
    size_t bytes = LINEAR_CHUNK_BYTES(limits->linear_rule, limits->linear);
    TRY(allocate_zeroed(gpu, chunks, bytes, &gpu->delta_chunks, error));
    size_t outputs = (size_t)limits->linear.heads * limits->linear.value_size;
    TRY(allocate_zeroed(gpu, limits->linear.key_size > LAYER_MAX_DELTA_SIZE ? limits->rows : 0,
                        outputs * sizeof(uint16_t), &gpu->first_pass_rows, error));
    size_t steps = (size_t)TILE_MOST_SPLITS * limits->rows * 2 * limits->linear.heads;
    TRY(allocate_zeroed(gpu, steps, sizeof(uint16_t), &gpu->steps, error));
    return allocate_zeroed(gpu, (size_t)limits->sequences * limits->linear.groups * 2,
                           sizeof(unsigned), &gpu->group_readers, error);
}

Status gpu_prepare(Instance *instance, Error *error) {
    const StepLimits *limits = &instance->limits;
    Gpu *gpu = gpu_enter(instance);
    if (limits->vocabulary > MOST_VOCABULARY) {
        return error_set(error, STATUS_UNSUPPORTED, "the vocabulary of %d is over the limit of %d",
                         limits->vocabulary, MOST_VOCABULARY);
    }
    size_t slots = limits->sequences;
    TRY(allocate_products(gpu, error));
    TRY(prepare_attention(gpu, error));
    TRY(allocate_zeroed(gpu, slots * (1 + STEP_MAX_DRAFT_TOKENS), sizeof(int32_t),
                        &gpu->last_tokens, error));
    TRY(allocate_zeroed(gpu, 1 + slots, sizeof(int32_t), &gpu->accepted, error));
    TRY(allocate_zeroed(gpu, slots * limits->vocabulary, sizeof(uint32_t), &gpu->histories, error));
    TRY(prepare_recurrences(gpu, error));
    TRY(gpu_lora_create(gpu, error));
    return gpu_steps_create(gpu, error);
}

static Instance *open_instance(Device *device, Format format) {
    Gpu *gpu = memory_allocate(1, sizeof *gpu);
    gpu->device = (GpuDevice *)device;
    gpu->base.operations = &gpu_operations;
    gpu->base.fusions = &gpu_fusions;
    gpu->base.activation_format = format == FORMAT_F16 ? FORMAT_F16 : FORMAT_BF16;
    gpu->base.default_kv_format = gpu->base.activation_format;
    gpu->base.growth[FORMAT_F32] = 0.5f;
    return &gpu->base;
}

// Its model has loaded, so the uploader's buffers and threads can go.
static void join(Device *device, Device *leader) {
    GpuDevice *gpu = gpu_enter_device(device);
    uploader_destroy(gpu->uploader);
    gpu->uploader = NULL;
    gpu->stream = leader != NULL ? ((GpuDevice *)leader)->joint_stream : gpu->own_stream;
}

static void close_device(Device *device) {
    GpuDevice *gpu = gpu_enter_device(device);
    if (gpu->own_stream != NULL) {
        cudaStreamDestroy(gpu->own_stream);
    }
    if (gpu->joint_stream != NULL) {
        cudaStreamDestroy(gpu->joint_stream);
    }
    free(gpu->virtual_memory);
    cublas_close(gpu->cublas);
    uploader_destroy(gpu->uploader);
    free(gpu);
}

static Status find_device(int32_t index, struct cudaDeviceProp *device, Error *error) {
    // The runtime gives one error for no driver and for an old one. The version tells them apart.
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) {
        return error_set(error, STATUS_NOT_FOUND, "no NVIDIA driver is installed");
    }
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaErrorInsufficientDriver) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "the NVIDIA driver supports CUDA %d.%d, and this build needs %d.0",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    }
    if (result == cudaErrorNoDevice || result == cudaErrorStubLibrary) {
        return error_set(error, STATUS_NOT_FOUND, "the NVIDIA driver finds no GPU");
    }
    if (result == cudaSuccess && index >= count) {
        return error_set(error, STATUS_INVALID, "the last GPU is cuda:%d", count - 1);
    }
    result = result == cudaSuccess ? cudaGetDeviceProperties(device, index) : result;
    if (result != cudaSuccess) {
        return error_set(error, STATUS_SYSTEM, "%s", cudaGetErrorString(result));
    }
    if (device->major < LEAST_COMPUTE_CAPABILITY) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "%s has compute capability %d.%d, and %d.0 is the least that will do",
                         device->name, device->major, device->minor, LEAST_COMPUTE_CAPABILITY);
    }
    return STATUS_OK;
}

// At the card's highest clocks. Other cards' tensor cores vary within a compute capability.
static void find_peaks(GpuDevice *gpu, const struct cudaDeviceProp *device) {
    int memory_kilohertz = 0;
    int kilohertz = 0;
    cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, gpu->base.options.index);
    cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, gpu->base.options.index);
    gpu->base.peak_bandwidth = 2e3 * memory_kilohertz * device->memoryBusWidth / 8;
    gpu->bytes_in_a_cycle = gpu->base.peak_bandwidth / (1e3 * kilohertz);
    if (device->major <= HOPPER_COMPUTE_CAPABILITY && device->minor == 0) {
        double in_a_cycle = device->major == HOPPER_COMPUTE_CAPABILITY ? 4096 : 2048;
        gpu->base.peak_arithmetic = 1e3 * kilohertz * device->multiProcessorCount * in_a_cycle;
    }
}

static Status start(GpuDevice *gpu, Error *error) {
    gpu_enter_device(&gpu->base);
    gpu_check(gpu, cudaStreamCreateWithFlags(&gpu->own_stream, cudaStreamNonBlocking), "start");
    gpu_check(gpu, cudaStreamCreateWithFlags(&gpu->joint_stream, cudaStreamNonBlocking), "start");
    gpu->stream = gpu->own_stream;
    gpu->virtual_memory = virtual_memory_open(gpu);
    if (gpu->hopper) {
        gpu_check(gpu,
                  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled",
                                                   &gpu->encode_tensor_map, 12000,
                                                   cudaEnableDefault, NULL),
                  "find cuTensorMapEncodeTiled");
    }
    TRY(gpu_status(gpu, error));
    return gpu->hopper || gpu->deterministic ? STATUS_OK : cublas_open(gpu, error);
}

Status device_open_cuda(const DeviceOptions *options, Device **device, Error *error) {
    static const DeviceOperations operations = {
        .close = close_device,
        .memory = gpu_memory,
        .allocate = gpu_allocate,
        .free = gpu_free,
        .copy = gpu_copy,
        .open_instance = open_instance,
        .reserve = gpu_reserve,
        .unreserve = gpu_unreserve,
        .commit = gpu_commit,
        .decommit = gpu_decommit,
        .pin = gpu_pin,
        .unpin = gpu_unpin,
        .finish = gpu_finish,
        .join = join,
        .copy_strided = gpu_copy_strided,
        .follow = gpu_follow,
        .lock_pages = gpu_lock_pages,
        .unlock_pages = gpu_unlock_pages,
    };
    struct cudaDeviceProp card = {0};
    TRY(find_device(options->index, &card, error));
    bool is_large = card.totalGlobalMem > (size_t)64 << 30;
    KernelSet set = options->kernel_set;
    bool has_fp8 = 10 * card.major + card.minor >= FIRST_WITH_FP8 && set != KERNEL_SET_AMPERE;
    GpuDevice *gpu = memory_allocate(1, sizeof *gpu);
    gpu->deterministic = options->deterministic;
    gpu->multiprocessors = card.multiProcessorCount;
    gpu->shared_bytes = (int32_t)card.sharedMemPerMultiprocessor;
    gpu->hopper = card.major == HOPPER_COMPUTE_CAPABILITY && set == KERNEL_SET_AUTO;
    gpu->base = (Device){
        .operations = &operations,
        .options = *options,
        .is_accelerator = true,
        .steps_in_flight = BACKEND_MAX_STEPS_IN_FLIGHT,
        .rounds_inputs_to_fp8 = has_fp8,
        .default_block_size = 16,
        .default_sequences = is_large ? 512 : 256,
        .default_rows = is_large ? 8192 : 2048,
    };
    snprintf(gpu->base.description, sizeof gpu->base.description, "cuda:%d (%.80s%s)",
             options->index, card.name,
             set == KERNEL_SET_AMPERE           ? ", Ampere's kernels"
             : set == KERNEL_SET_ADA && has_fp8 ? ", Ada's kernels"
                                                : "");
    find_peaks(gpu, &card);
    Status status = start(gpu, error);
    if (status != STATUS_OK) {
        close_device(&gpu->base);
        return status;
    }
    *device = &gpu->base;
    return STATUS_OK;
}
