// RMSNorm or LayerNorm with a row to a block, alone or after adding a GEMM's output to the
// residual.
//
// Shapes: [rows][width], weight and bias [width] -> [rows][width]
// Source: RMSNorm (Zhang and Sennrich, 2019, arXiv:1910.07467), LayerNorm (Ba et al., 2016,
// arXiv:1607.06450).
#include "kernels/cuda/rowwise/add_rmsnorm.cuh"

namespace {

constexpr int THREADS = 256;

template <bool IS_SPLIT>
struct ProjectedRows {
    static constexpr bool ADDS = true;
    SplitKOutput product;

    __device__ void prefetch(const ResidualArguments &) const {
    }
    template <UpdateKind KIND>
    __device__ auto output(const ResidualArguments &job) const {
        return thread_row(job, [&](int column) {
            return (IS_SPLIT ? product : product.unsplit()).load_eight(job.row() + column);
        });
    }
};

struct NormArguments {
    const void *input;
    void *output;
    const float *weight;
    const float *bias;
    Format input_format;
    Format format;
    int width;
    float epsilon;
};

__global__ void normalize_rows(NormArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    size_t row = size_t(blockIdx.x) * job.width;
    float mean = 0;
    auto for_fours = [&](auto visit) {
        for (int column = 4 * threadIdx.x; column < job.width; column += 4 * THREADS) {
            float4 four = load_four(job.input_format, job.input, row + column);
            visit(column, four - float4{mean, mean, mean, mean});
        }
    };
    if (job.bias != nullptr) {
        float sum = 0;
        for_fours([&](int, float4 four) { sum += sum_of(four); });
        mean = block_reduce(sum, Add()) / job.width;
    }
    float squares = 0;
    for_fours([&](int, float4 four) { squares += sum_of_squares(four); });
    float factor = rsqrtf(block_reduce(squares, Add()) / job.width + job.epsilon);
    for_fours([&](int column, float4 four) {
        float4 bias = job.bias != nullptr ? load_four(FORMAT_F32, job.bias, column) : float4{};
        store_four(job.format, job.output, row + column,
                   four * factor * load_four(FORMAT_F32, job.weight, column) + bias);
    });
}

} // namespace

void launch_update_residual(Gpu *gpu, int32_t width, int32_t splits, const ResidualUpdate *update) {
    SplitKOutput product(gpu, width, splits);
    if (splits > 1) {
        launch_residual<row_registers(true)>(gpu, ProjectedRows<true>{product}, width, update);
    } else {
        launch_residual<row_registers(false)>(gpu, ProjectedRows<false>{product}, width, update);
    }
}

void launch_normalize(Gpu *gpu, const void *input, Format format, int32_t width, const Norm *norm,
                      void *output) {
    gpu->step.quantized_input = nullptr;
    launch(gpu, normalize_rows, {dim3(gpu->step.row_count), THREADS},
           {input, output, floats_of(norm->weight), floats_of(norm->bias), format,
            gpu->base.activation_format, width, norm->epsilon});
}
