// Opens the GPU, and chooses the kernels for each operation of backend.h.
#include <stdio.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/step.h"
#include "kernels/cuda/tiling.h"
#include "kernels/cuda/weights.h"

enum {
    LEAST_COMPUTE_CAPABILITY = 8,
    HOPPER_COMPUTE_CAPABILITY = 9,
    MOST_VOCABULARY = 1 << 23, // The sampler's ranks have this much room for an id.
};

static void close_gpu(Backend *backend) {
    Gpu *gpu = gpu_enter(backend);
    if (gpu->stream != NULL) {
        cudaStreamSynchronize(gpu->stream);
        cudaStreamDestroy(gpu->stream);
    }
    gpu_steps_destroy(gpu);
    blas_close(gpu->blas);
    uploader_destroy(gpu->uploader);
    for (size_t i = 0; i < gpu->allocation_count; i++) {
        cudaFree(gpu->allocations[i]);
    }
    free(gpu->allocations);
    free(gpu);
}

static DeviceMemory memory(Backend *backend) {
    Gpu *gpu = gpu_enter(backend);
    DeviceMemory device = {0};
    gpu_check(gpu, cudaMemGetInfo(&device.free, &device.total), "report its memory");
    return device;
}

static Status allocate(Backend *backend, size_t bytes, View *view, Error *error) {
    *view = (View){0};
    return gpu_allocate(gpu_enter(backend), bytes, (void **)&view->buffer, error);
}

static void copy(Gpu *gpu, void *to, const void *from, size_t bytes) {
    gpu_check(gpu, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu->stream), "copy");
    gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "finish its work");
}

static void upload(Backend *backend, View view, const void *data, size_t bytes) {
    copy(gpu_enter(backend), gpu_address(view), data, bytes);
}

static void download(Backend *backend, View view, void *data, size_t bytes) {
    copy(gpu_enter(backend), data, gpu_address(view), bytes);
}

static Status allocate_zeroed(Gpu *gpu, size_t count, size_t size, void *pointer, Error *error) {
    void **device = pointer;
    TRY(gpu_allocate(gpu, count * size, device, error));
    gpu_check(gpu, cudaMemsetAsync(*device, 0, count * size, gpu->stream), "clear memory");
    return STATUS_OK;
}

static Status prepare(Backend *backend, const StepLimits *limits, Error *error) {
    Gpu *gpu = gpu_enter(backend);
    if (limits->vocabulary > MOST_VOCABULARY) {
        return error_set(error, STATUS_UNSUPPORTED, "the vocabulary of %d is over the limit of %d",
                         limits->vocabulary, MOST_VOCABULARY);
    }
    gpu->limits = *limits;
    gpu->attention_shape = attention_shape(limits, gpu->multiprocessors, gpu->deterministic);
    size_t rows = MAX(limits->rows, limits->sequences);
    gpu->product_capacity = MAX(rows * limits->width, tiling_split_capacity(gpu));
    size_t partials = (size_t)attention_partial_count(&gpu->attention_shape) * limits->query_heads;
    size_t slots = limits->sequences;
    TRY(allocate_zeroed(gpu, gpu->product_capacity, format_bytes(backend->activation_format, 1),
                        &gpu->products, error));
    TRY(allocate_zeroed(gpu, partials * limits->head_size, sizeof(float), &gpu->partial_outputs,
                        error));
    TRY(allocate_zeroed(gpu, partials, sizeof(float), &gpu->partial_weights, error));
    TRY(allocate_zeroed(gpu, slots, sizeof(int32_t), &gpu->last_tokens, error));
    TRY(allocate_zeroed(gpu, slots * limits->vocabulary, sizeof(uint32_t), &gpu->histories, error));
    if (gpu->has_fp8_products) {
        TRY(allocate_zeroed(gpu, rows * limits->width, 1, &gpu->fp8_rows, error));
        TRY(allocate_zeroed(gpu, rows + TILE_MOST_ROWS, sizeof(float), &gpu->fp8_scales, error));
    }
    return gpu_steps_create(gpu, error);
}

static Status create_kv_pool(Backend *backend, int32_t layers, int32_t blocks, View *pool,
                             Error *error) {
    Gpu *gpu = (Gpu *)backend;
    const StepLimits *limits = &gpu->limits;
    size_t block_numbers = (size_t)2 * limits->kv_heads * limits->block_size * limits->head_size;
    gpu->kv_layer_bytes = blocks * format_bytes(limits->kv_format, block_numbers);
    TRY(allocate(backend, layers * gpu->kv_layer_bytes, pool, error));
    gpu->kv_pool = gpu_address(*pool);
    return STATUS_OK;
}

// Returns the number of splits in the output.
static int32_t multiply(Gpu *gpu, Matmul matmul) {
    if (matmul.matrix->fp8_scales != NULL) {
        INVARIANT(gpu->fp8_rows != NULL); // Or the matrix was loaded after `prepare`.
        launch_round_to_fp8(gpu, &matmul);
        matmul.input = gpu->fp8_rows;
        matmul.input_scales = gpu->fp8_scales;
    }
    if (gpu->hopper || matmul.matrix->is_packed) {
        Tiling tiling = tiling_choose(gpu, &matmul);
        (gpu->hopper ? launch_matmul_hopper : launch_matmul_packed)(gpu, &matmul, tiling);
        return tiling.splits;
    }
    blas_multiply(gpu, &matmul);
    return 1;
}

static int32_t project(Gpu *gpu, MatmulKind kind, View input, const Matrix *matrix, void *output) {
    return multiply(
        gpu, (Matmul){kind, matrix, gpu_address(input), output, gpu->step.row_count, 1, NULL});
}

static void embed(Backend *backend, const Matrix *table, const ResidualUpdate *update) {
    Gpu *gpu = (Gpu *)backend;
    launch_embed(gpu, table);
    launch_update_residual(gpu, RESIDUAL_REPLACE, table->inputs, 1, update);
}

static void project_qkv(Backend *backend, View input, const Matrix *matrix,
                        const Attention *attention) {
    Gpu *gpu = (Gpu *)backend;
    int32_t splits = project(gpu, MATMUL_PLAIN, input, matrix, gpu->products);
    launch_rotate_and_store(gpu, splits, attention);
}

static void attend(Backend *backend, const Attention *attention, View output) {
    Gpu *gpu = (Gpu *)backend;
    if (gpu->step.attention.span_count > 0) {
        launch_attend_decodes(gpu, attention, gpu_address(output));
    }
    if (gpu->step.attention.tile_count == 0) {
        return;
    }
    if (gpu->hopper && !gpu->deterministic && gpu->limits.kv_format != FORMAT_F32 &&
        gpu->limits.head_size <= 128) {
        launch_attend_prompts_hopper(gpu, attention, gpu_address(output));
    } else {
        launch_attend_prompts(gpu, attention, gpu_address(output));
    }
}

static void project_gated(Backend *backend, View input, const Matrix *matrix, View output) {
    Gpu *gpu = (Gpu *)backend;
    if (matrix->is_interleaved && (gpu->hopper || matrix->is_packed)) {
        project(gpu, MATMUL_GATED, input, matrix, gpu_address(output));
    } else {
        int32_t splits = project(gpu, MATMUL_PLAIN, input, matrix, gpu->products);
        launch_gate_product(gpu, matrix, splits, gpu_address(output));
    }
}

static void project_residual(Backend *backend, View input, const Matrix *matrix,
                             const ResidualUpdate *update) {
    Gpu *gpu = (Gpu *)backend;
    int32_t splits = project(gpu, MATMUL_PLAIN, input, matrix, gpu->products);
    launch_update_residual(gpu, RESIDUAL_ADD, matrix->outputs, splits, update);
}

static void keep_sampled_rows(Backend *backend, const ViewRows *views, int32_t count) {
    Gpu *gpu = (Gpu *)backend;
    GpuStep *step = &gpu->step;
    if (!step->drops_rows) {
        return;
    }
    for (int32_t i = 0; i < count && step->sample_count > 0; i++) {
        void *rows = gpu_address(views[i].view);
        size_t bytes = step->sample_count * views[i].row_bytes;
        launch_gather_samples(gpu, rows, views[i].row_bytes, 0, step->sample_count);
        gpu_check(gpu, cudaMemcpyAsync(rows, gpu->products, bytes, cudaMemcpyDefault, gpu->stream),
                  "move rows");
    }
    step->row_count = ROUND_UP(MAX(step->sample_count, 1), BACKEND_WIDTH_UNIT);
    step->has_dropped_rows = true;
}

static void project_logits(Backend *backend, View input, const Matrix *matrix, float scale,
                           int32_t first, int32_t count, View logits) {
    Gpu *gpu = (Gpu *)backend;
    size_t row_bytes = format_bytes(backend->activation_format, matrix->inputs);
    launch_gather_samples(gpu, gpu_address(input), row_bytes, first, count);
    multiply(gpu, (Matmul){MATMUL_LOGITS, matrix, gpu->products, gpu_address(logits), count, scale,
                           NULL});
}

static void sample(Backend *backend, int32_t first, int32_t count, View logits) {
    launch_sample((Gpu *)backend, first, count, gpu_address(logits));
}

static void set_history(Backend *backend, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                        int32_t count) {
    launch_set_history((Gpu *)backend, slot, tokens, prompt_count, count);
}

static void read_clock(Backend *backend, View log, int32_t index) {
    launch_read_clock(gpu_enter(backend), (uint64_t *)gpu_address(log) + index);
}

static const BackendOperations operations = {
    .close = close_gpu,
    .memory = memory,
    .allocate = allocate,
    .upload = upload,
    .download = download,
    .load_matrix = gpu_load_matrix,
    .prepare = prepare,
    .create_kv_pool = create_kv_pool,
    .plan = gpu_plan,
    .run = gpu_run,
    .fence = gpu_fence,
    .wait = gpu_wait,
    .read_clock = read_clock,
    .embed = embed,
    .project_qkv = project_qkv,
    .attend = attend,
    .project_gated = project_gated,
    .project_residual = project_residual,
    .keep_sampled_rows = keep_sampled_rows,
    .project_logits = project_logits,
    .sample = sample,
    .set_history = set_history,
    .set_masks = gpu_set_masks,
};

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
static void find_peaks(Gpu *gpu, const struct cudaDeviceProp *device) {
    int memory_kilohertz = 0;
    int kilohertz = 0;
    cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, gpu->index);
    cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, gpu->index);
    gpu->backend.peak_bandwidth = 2e3 * memory_kilohertz * device->memoryBusWidth / 8;
    if (device->major <= HOPPER_COMPUTE_CAPABILITY && device->minor == 0) {
        double in_a_cycle = device->major == HOPPER_COMPUTE_CAPABILITY ? 4096 : 2048;
        gpu->backend.peak_arithmetic = 1e3 * kilohertz * device->multiProcessorCount * in_a_cycle;
    }
}

static Status start(Gpu *gpu, int32_t threads, Error *error) {
    gpu_enter(&gpu->backend);
    gpu_check(gpu, cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking), "start");
    gpu->uploader = uploader_create(gpu, threads);
    if (gpu->hopper) {
        gpu_check(gpu,
                  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled",
                                                   &gpu->encode_tensor_map, 12000,
                                                   cudaEnableDefault, NULL),
                  "find cuTensorMapEncodeTiled");
    }
    TRY(gpu_status(gpu, error));
    return gpu->hopper || gpu->deterministic ? STATUS_OK : blas_open(gpu, error);
}

Status backend_open_cuda(const BackendOptions *options, Backend **backend, Error *error) {
    struct cudaDeviceProp device = {0};
    TRY(find_device(options->device_index, &device, error));
    Format format = options->format == FORMAT_F16 ? FORMAT_F16 : FORMAT_BF16;
    bool is_large = device.totalGlobalMem > (size_t)64 << 30;
    Gpu *gpu = memory_allocate(1, sizeof *gpu);
    gpu->backend = (Backend){
        .operations = &operations,
        .is_accelerator = true,
        .activation_format = format,
        .steps_in_flight = BACKEND_MAX_STEPS_IN_FLIGHT,
        .default_kv_format = format,
        .default_block_size = 16,
        .default_sequences = is_large ? 512 : 256,
        .default_rows = is_large ? 8192 : 2048,
    };
    snprintf(gpu->backend.description, sizeof gpu->backend.description, "cuda:%d (%.100s)",
             options->device_index, device.name);
    gpu->index = options->device_index;
    gpu->deterministic = options->deterministic;
    gpu->multiprocessors = device.multiProcessorCount;
    gpu->hopper =
        device.major == HOPPER_COMPUTE_CAPABILITY && options->kernel_generations_back == 0;
    gpu->backend.rounds_inputs_to_fp8 = gpu->hopper;
    find_peaks(gpu, &device);
    Status status = start(gpu, options->threads, error);
    if (status != STATUS_OK) {
        close_gpu(&gpu->backend);
        return status;
    }
    *backend = &gpu->backend;
    return STATUS_OK;
}
