// Starts the residual from each token's row of the embedding table, or from a given row. A
// quantised table is dequantized on the way.
//
// Shapes: tokens [rows], table [vocabulary][hidden] -> residual [rows][hidden] float32
#include "kernels/cuda/quant/dequantize.cuh"
#include "kernels/cuda/rowwise/add_rmsnorm.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;

struct EmbedArguments {
    GpuMatrix table;
    const GpuRow *rows;
    const int32_t *last_tokens;
    uint32_t *output; // Pairs.

    __device__ int token() const {
        int named = rows[blockIdx.x].token;
        if (named >= STEP_FIRST_GIVEN) {
            return 0;
        }
        return named < 0 ? last_tokens[STEP_LAST_SAMPLED(named)] : named;
    }
};

__global__ void copy_rows(const __grid_constant__ EmbedArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    size_t eights = job.table.inputs / 8;
    const uint4 *source =
        static_cast<const uint4 *>(job.table.segments[0].weights) + job.token() * eights;
    for (int i = threadIdx.x; i < eights; i += THREADS) {
        reinterpret_cast<uint4 *>(job.output)[blockIdx.x * eights + i] = source[i];
    }
}

// A warp dequantizes the sixteen rows of a panel that the token's is among, and keeps that one.
template <Format FORMAT>
__global__ void dequantize_rows(const __grid_constant__ EmbedArguments job) {
    pdl_launch_dependents();
    CodebookTable<1> codebook = make_small_codebook(FORMAT, job.table);
    pdl_wait();
    const Segment &table = job.table.segments[0];
    int token = job.token();
    int inputs = job.table.inputs;
    int steps = DIVIDE_UP(inputs, PANEL_INPUTS);
    int thread = token % PANEL_OUTPUTS / 16 * WARP + threadIdx.x % WARP;
    uint32_t *output = job.output + size_t(blockIdx.x) * inputs / 2;
    int step = blockIdx.y * WARPS + threadIdx.x / WARP;
    if (step < steps) {
        const char *panel = static_cast<const char *>(table.weights) +
                            (size_t(token / PANEL_OUTPUTS) * steps + step) * table.packing.bytes;
        uint32_t pairs[2][4][4];
        dequantize_panel<FORMAT>(table.packing, codebook, panel, thread, pairs);
#pragma unroll
        for (int pair = 0; pair < 2 * PANEL_HALF_PAIRS; pair++) {
            int input = step * PANEL_INPUTS + packing_input(thread, pair);
            if (packing_output(thread, pair % 2) == token % PANEL_OUTPUTS && input < inputs) {
                output[input / 2] = pairs[pair / 16][pair / 4 % 4][pair % 4];
            }
        }
    }
}

struct EmbeddedRows {
    static constexpr bool ADDS = false;
    SplitKOutput looked_up;
    float scale; // Which a given row does not take.
    const GpuRow *rows;
    const float *given; // Null if such rows take what was looked up too.

    __device__ void prefetch(const ResidualArguments &) const {
    }
    template <UpdateKind KIND>
    __device__ auto output(const ResidualArguments &job) const {
        int index = given != nullptr ? rows[blockIdx.x].token - STEP_FIRST_GIVEN : -1;
        return thread_row(job, [&, index](int column) {
            return index >= 0 ? Eight::load(given + size_t(index) * job.width + column)
                              : looked_up.unsplit().load_eight(job.row() + column) * scale;
        });
    }
};

struct AddArguments {
    const GpuRow *rows;
    const float *given;
    float *residual;
    int width;
};

__global__ void add_given_rows(const __grid_constant__ AddArguments job) {
    pdl_wait();
    int index = job.rows[blockIdx.x].token - STEP_FIRST_GIVEN;
    for (int column = threadIdx.x; index >= 0 && column < job.width; column += THREADS) {
        job.residual[size_t(blockIdx.x) * job.width + column] +=
            job.given[size_t(index) * job.width + column];
    }
}

void look_up(Gpu *gpu, const GpuMatrix *table) {
    INVARIANT(table->segment_count == 1);
    auto dequantize = gpu->base.activation_format == FORMAT_BF16 ? dequantize_rows<FORMAT_BF16>
                                                                 : dequantize_rows<FORMAT_F16>;
    int row_blocks = table->is_packed ? DIVIDE_UP(table->inputs, WARPS * PANEL_INPUTS) : 1;
    launch(gpu, table->is_packed ? dequantize : copy_rows,
           {dim3(gpu->step.row_count, row_blocks), THREADS},
           {*table, gpu->step.rows, gpu->last_tokens, static_cast<uint32_t *>(gpu->products)});
}

} // namespace

void launch_add_given(Gpu *gpu, int32_t offset, float *residual) {
    int width = gpu->base.limits.hidden;
    launch(gpu, add_given_rows, {dim3(gpu->step.row_count), THREADS},
           {gpu->step.rows, gpu->given + offset * width, residual, width});
}

void launch_embed(Gpu *gpu, const GpuMatrix *table, const ResidualUpdate *update) {
    if (table != nullptr) {
        look_up(gpu, table);
    }
    int width = table != nullptr ? table->inputs : gpu->base.limits.hidden;
    ResidualUpdate unscaled = *update;
    unscaled.scale = 1;
    const float *given = update->pads_given ? nullptr : gpu->given;
    launch_residual(gpu,
                    EmbeddedRows{SplitKOutput(gpu, width, 1), update->scale, gpu->step.rows, given},
                    width, &unscaled);
}
