#include "kernels/cuda/gemm/cublas.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <stdlib.h>

#include "config/base/memory.h"

#define TEXT_OF(word) #word
#define LIBRARY_NAME(major) "libcublasLt.so." TEXT_OF(major)

#define FOR_EACH_FUNCTION(X)                                                                       \
    X(cublasLtCreate)                                                                              \
    X(cublasLtDestroy)                                                                             \
    X(cublasLtGetStatusString)                                                                     \
    X(cublasLtMatmul)                                                                              \
    X(cublasLtMatmulDescCreate)                                                                    \
    X(cublasLtMatmulDescDestroy)                                                                   \
    X(cublasLtMatmulDescSetAttribute)                                                              \
    X(cublasLtMatrixLayoutCreate)                                                                  \
    X(cublasLtMatrixLayoutDestroy)

enum {
    WORKSPACE_BYTES = 32 << 20,
    UNPACKED_BYTES = 64 << 20, // A larger matrix is unpacked a run of outputs at a time.
    MOST_UNPACKED_OUTPUTS = 1 << 15,
    LEAST_UNPACKED_ROWS = 512,
};

struct Cublas {
#define DECLARE(name) __typeof__(name) *(name);
    FOR_EACH_FUNCTION(DECLARE)
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    char *workspace; // cuBLASLt's own, and then for unpacked weights and their bias.
};

static void check(GpuDevice *device, cublasStatus_t result) {
    if (result != CUBLAS_STATUS_SUCCESS) {
        gpu_fail(device, "run cuBLASLt", device->cublas->cublasLtGetStatusString(result));
    }
}

static void set_attribute(GpuDevice *device, cublasLtMatmulDescAttributes_t name, const void *value,
                          size_t bytes) {
    const Cublas *cublas = device->cublas;
    check(device, cublas->cublasLtMatmulDescSetAttribute(cublas->operation, name, value, bytes));
}

Status cublas_open(GpuDevice *device, Error *error) {
    void *library = dlopen(LIBRARY_NAME(CUBLAS_VER_MAJOR), RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        return error_set(error, STATUS_SYSTEM,
                         "this GPU needs cuBLASLt; put its folder in LD_LIBRARY_PATH: %s",
                         dlerror());
    }
    Cublas *cublas = device->cublas = memory_allocate(1, sizeof *cublas);
#define FIND(name)                                                                                 \
    if ((cublas->name = dlsym(library, #name)) == NULL) {                                          \
        return error_set(error, STATUS_SYSTEM, "%s", dlerror());                                   \
    }
    FOR_EACH_FUNCTION(FIND)
    check(device, cublas->cublasLtCreate(&cublas->handle));
    check(device,
          cublas->cublasLtMatmulDescCreate(&cublas->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    TRY(gpu_status(device, error));
    // cuBLAS is column-major, so it sees the weights transposed.
    cublasOperation_t transpose = CUBLAS_OP_T;
    set_attribute(device, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose);
    size_t bytes = WORKSPACE_BYTES + UNPACKED_BYTES + MOST_UNPACKED_OUTPUTS * sizeof(uint16_t);
    return gpu_allocate(&device->base, bytes, (void **)&cublas->workspace, error);
}

void cublas_close(Cublas *cublas) {
    if (cublas == NULL) {
        return;
    }
    if (cublas->operation != NULL) {
        cublas->cublasLtMatmulDescDestroy(cublas->operation);
    }
    if (cublas->handle != NULL) {
        cublas->cublasLtDestroy(cublas->handle);
    }
    cudaFree(cublas->workspace);
    free(cublas);
}

static cublasLtMatrixLayout_t describe(Gpu *gpu, Format format, int32_t rows, int32_t width,
                                       int32_t stride) {
    static const cudaDataType types[] = {
        [FORMAT_F32] = CUDA_R_32F, [FORMAT_F16] = CUDA_R_16F, [FORMAT_BF16] = CUDA_R_16BF};
    cublasLtMatrixLayout_t layout = NULL;
    check(gpu->device, gpu->device->cublas->cublasLtMatrixLayoutCreate(&layout, types[format],
                                                                       width, rows, stride));
    return layout;
}

// For the product's outputs from `first_output` on.
static void multiply(Gpu *gpu, const Gemm *gemm, const UnpackedRun *run, int32_t first_output) {
    const Cublas *cublas = gpu->device->cublas;
    int32_t inputs = gemm->matrix->inputs;
    Format format = gpu->base.activation_format;
    Format output_format = gemm->kind == GEMM_LOGITS ? FORMAT_F32 : format;
    cublasLtMatrixLayout_t weights = describe(gpu, format, run->outputs, inputs, inputs);
    cublasLtMatrixLayout_t input = describe(gpu, format, gemm->rows, inputs, inputs);
    cublasLtMatrixLayout_t output =
        describe(gpu, output_format, gemm->rows, run->outputs, gemm->matrix->outputs);
    cublasLtEpilogue_t epilogue =
        gemm->matrix->bias != NULL ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    set_attribute(gpu->device, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue);
    set_attribute(gpu->device, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &run->bias, sizeof run->bias);
    char *first = (char *)gemm->output + format_bytes(output_format, first_output);
    const float keep = 0;
    check(gpu->device,
          cublas->cublasLtMatmul(cublas->handle, cublas->operation, &gemm->scale, run->weights,
                                 weights, gemm->input, input, &keep, first, output, first, output,
                                 NULL, cublas->workspace, WORKSPACE_BYTES, gpu->device->stream));
    cublas->cublasLtMatrixLayoutDestroy(weights);
    cublas->cublasLtMatrixLayoutDestroy(input);
    cublas->cublasLtMatrixLayoutDestroy(output);
}

// That are unpacked at once: whole panels' worth, or 0 if not even one fits.
static int32_t most_unpacked(const GpuMatrix *matrix) {
    int32_t outputs = UNPACKED_BYTES / (int32_t)sizeof(uint16_t) / matrix->inputs;
    return MIN(outputs, MOST_UNPACKED_OUTPUTS) / PANEL_OUTPUTS * PANEL_OUTPUTS;
}

bool cublas_takes(const Gpu *gpu, const Gemm *gemm) {
    const GpuMatrix *matrix = gemm->matrix;
    if (gpu->device->cublas == NULL || !matrix->is_packed) {
        return gpu->device->cublas != NULL && matrix->fp8_scales == NULL;
    }
    bool is_aligned = true; // As cuBLASLt takes each run of the output to be.
    for (int32_t i = 0; i < matrix->segment_count; i++) {
        is_aligned &= matrix->segments[i].first_output % PANEL_OUTPUTS == 0;
    }
    return gemm->kind == GEMM_PLAIN && gemm->tiles == NULL && gemm->rows >= LEAST_UNPACKED_ROWS &&
           is_aligned && most_unpacked(matrix) > 0;
}

void cublas_gemm(Gpu *gpu, const Gemm *gemm) {
    const GpuMatrix *matrix = gemm->matrix;
    if (!matrix->is_packed) {
        UnpackedRun whole = {.outputs = matrix->outputs, .weights = matrix->segments[0].weights};
        multiply(gpu, gemm, &whole, 0);
        return;
    }
    char *unpacked = gpu->device->cublas->workspace + WORKSPACE_BYTES;
    for (int32_t i = 0; i < matrix->segment_count; i++) {
        const Segment *segment = &matrix->segments[i];
        int32_t runs = DIVIDE_UP(segment->outputs, most_unpacked(matrix));
        int32_t outputs = ROUND_UP(DIVIDE_UP(segment->outputs, runs), PANEL_OUTPUTS);
        for (int32_t first = 0; first < segment->outputs; first += outputs) {
            UnpackedRun run = {i, first, MIN(outputs, segment->outputs - first), unpacked,
                               matrix->bias != NULL ? unpacked + UNPACKED_BYTES : NULL};
            launch_unpack(gpu, matrix, &run);
            multiply(gpu, gemm, &run, segment->first_output + first);
        }
    }
}
