// Dequantizes some of a segment's outputs into plain rows, for cuBLASLt. A block has a panel.
//
// Shapes: panels of 128 x 128 codes, and bias [outputs] float32 -> [outputs][inputs], [outputs]
#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/quant/dequantize.cuh"

namespace {

struct UnpackArguments {
    GpuMatrix matrix;
    UnpackedRun run;
};

template <Format FORMAT>
__global__ void __launch_bounds__(PANEL_THREADS)
    unpack(const __grid_constant__ UnpackArguments job) {
    const UnpackedRun &run = job.run;
    const Segment &segment = job.matrix.segments[run.segment];
    CodebookTable<1> codebook = make_small_codebook(FORMAT, job.matrix);
    size_t strip = run.first_output / PANEL_OUTPUTS + blockIdx.y;
    const char *panel = static_cast<const char *>(segment.weights) +
                        (strip * gridDim.x + blockIdx.x) * segment.packing.bytes;
    uint32_t pairs[2][4][4];
    dequantize_panel<FORMAT>(segment.packing, codebook, panel, threadIdx.x, pairs);
    pdl_wait();
#pragma unroll
    for (int side = 0; side < 2; side++) {
        int output = blockIdx.y * PANEL_OUTPUTS + packing_output(threadIdx.x, side);
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const uint32_t(*own)[4] = &pairs[quarter / 2][quarter % 2 * 2];
            uint4 eight =
                transpose({own[0][side], own[0][2 + side], own[1][side], own[1][2 + side]});
            int input = blockIdx.x * PANEL_INPUTS + 32 * quarter + threadIdx.x % 4 * 8;
            if (output < run.outputs && input < job.matrix.inputs) {
                static_cast<uint4 *>(
                    run.weights)[(size_t(output) * job.matrix.inputs + input) / 8] = eight;
            }
        }
        if (job.matrix.bias != nullptr && blockIdx.x == 0 && output < run.outputs) {
            float bias = job.matrix.bias[segment.first_output + run.first_output + output];
            static_cast<uint16_t *>(run.bias)[output] = pack_pair(FORMAT, bias, 0);
        }
    }
}

} // namespace

void launch_unpack(Gpu *gpu, const GpuMatrix *matrix, const UnpackedRun *run) {
    dim3 panels(DIVIDE_UP(matrix->inputs, PANEL_INPUTS), DIVIDE_UP(run->outputs, PANEL_OUTPUTS));
    launch(gpu,
           gpu->base.activation_format == FORMAT_BF16 ? unpack<FORMAT_BF16> : unpack<FORMAT_F16>,
           {panels, PANEL_THREADS}, {*matrix, *run});
}
