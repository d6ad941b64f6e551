// Clips a matrix's inputs, or adds up its product's split-K parts and clips those, in place.
//
// Shapes: [splits][rows][width] -> [rows][width]
#include "kernels/cuda/runtime/device.cuh"

namespace {

constexpr int THREADS = 256;

struct ClipArguments {
    SplitKOutput source;
    void *output;
    int width;
    int run; // Columns of one part, before those of the next.
    int parts;
    Bounds bounds[MATRIX_MAX_PARTS];
};

__global__ void clip_rows(const __grid_constant__ ClipArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    size_t row = size_t(blockIdx.x) * job.width;
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * THREADS) {
        Bounds bounds = job.bounds[column / job.run % job.parts];
        auto clip = [&](float value) { return BOUNDS_CLIP(bounds, value); };
        store_four(job.source.format, job.output, row + column,
                   each_of(job.source.load(row + column), clip));
    }
}

} // namespace

void launch_clip_input(Gpu *gpu, const Matrix *matrix, void *input) {
    int width = matrix->inputs;
    gpu->step.quantized_input = nullptr;
    launch(gpu, clip_rows, {dim3(gpu->step.row_count), THREADS},
           {SplitKOutput(gpu, input, gpu->step.row_count, width, 1),
            input,
            width,
            width,
            1,
            {matrix->clipping.input}});
}

void launch_clip_product(Gpu *gpu, const Matrix *matrix, int32_t splits) {
    int width = matrix->outputs;
    int parts = matrix->clipping.parts;
    const Bounds *bounds = matrix->clipping.outputs;
    launch(gpu, clip_rows, {dim3(gpu->step.row_count), THREADS},
           {SplitKOutput(gpu, width, splits),
            gpu->products,
            width,
            gpu_matrix(matrix)->is_interleaved ? GATE_INTERLEAVE : width / parts,
            parts,
            {bounds[0], bounds[1], bounds[2]}});
}
