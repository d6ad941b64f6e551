// The end of a sublayer, with a row to a block: adds to the residual, and applies RMSNorm.
//
// Shapes: residual [rows][width] float32 -> itself, and normed [rows][width] activations
// Source: RMSNorm (Zhang and Sennrich, 2019, arXiv:1910.07467).
#pragma once

#include "kernels/cuda/quant/fp8.cuh"

// A thread keeps this many fours in registers between the sum and the norm, and reads any more back
// from the residual.
constexpr int RESIDUAL_KEPT = 2;

struct RmsWeights {
    const float *weight; // Null if there is no such norm.
    float epsilon;

    explicit RmsWeights(const Norm &norm) : weight(floats_of(norm.weight)), epsilon(norm.epsilon) {
    }
};

struct ResidualArguments {
    const int32_t *live_rows;
    float *residual;
    const float *weight; // Null if there is no norm to apply here.
    void *normed;
    uint32_t *fp8_rows; // If not null, `normed` is also rounded as launch_quantize_fp8 would.
    float *fp8_scales;
    Format format;
    int width;
    float scale;
    float epsilon;
    RmsWeights output_norm;
    const float *gain; // Or null.
    const float *other_weights[LAYER_MAX_OTHER_NORMS];
    void *other_normed[LAYER_MAX_OTHER_NORMS];

    __device__ size_t row() const {
        return size_t(blockIdx.x) * width;
    }
    __device__ float4 load(int column) const {
        return load_four(FORMAT_F32, residual, row() + column);
    }
};

// A `Row` is a function that gives a thread its four at a column. It is also told which of the
// thread's fours that is, or RESIDUAL_KEPT for any beyond those that are kept.
//
// This one is a row under an RMSNorm, which may be absent. The whole block calls it.
template <typename Row>
__device__ auto normed_row(const ResidualArguments &job, RmsWeights norm, Row row) {
    auto weighted = [=](float4 four, int column) {
        return norm.weight != nullptr ? four * load_four(FORMAT_F32, norm.weight, column) : four;
    };
    int column = 4 * threadIdx.x;
    float4 kept[RESIDUAL_KEPT] = {};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < RESIDUAL_KEPT; i++, column += 4 * blockDim.x) {
        if (column < job.width) {
            float4 four = row(i, column);
            squares += sum_of_squares(four);
            kept[i] = weighted(four, column);
        }
    }
    float factor = 1;
    if (norm.weight != nullptr) {
#pragma unroll 1
        for (; column < job.width; column += 4 * blockDim.x) {
            squares += sum_of_squares(row(RESIDUAL_KEPT, column));
        }
        factor = rsqrtf(block_reduce(squares, Add()) / job.width + norm.epsilon);
    }
    return [=](int i, int at) {
        return (i < RESIDUAL_KEPT ? kept[i] : weighted(row(i, at), at)) * factor;
    };
}

// The new residual, from a sublayer's output. One that IS_PLAIN has no output norm and no gain.
template <bool IS_PLAIN, typename Row>
__device__ auto updated_row(const ResidualArguments &job, Row output) {
    if constexpr (IS_PLAIN) {
        return [=, &job](int i, int column) {
            return job.load(column) + output(i, column) * job.scale;
        };
    } else {
        float gain = job.gain != nullptr ? *job.gain : 1;
        auto sum = updated_row<true>(job, normed_row(job, job.output_norm, output));
        return [=](int i, int column) { return sum(i, column) * gain; };
    }
}

inline bool is_plain(const ResidualUpdate *update) {
    return update->output_norm.weight.buffer == nullptr && update->gain.buffer == nullptr;
}

// Every thread calls the source's updated(job), for the `Row` of the new residual.
template <typename Source>
struct SourcedResidual {
    ResidualArguments job;
    Source source;
};

template <typename Source, int REGISTERS>
__global__ void __maxnreg__(REGISTERS)
    add_rmsnorm(const __grid_constant__ SourcedResidual<Source> arguments) {
    constexpr int KEPT = RESIDUAL_KEPT;
    const ResidualArguments &job = arguments.job;
    pdl_launch_dependents();
    size_t row = job.row();
    int first = 4 * threadIdx.x;
    int stride = 4 * blockDim.x;
    float4 weights[KEPT] = {};
#pragma unroll
    for (int i = 0; i < KEPT && job.weight != nullptr; i++) {
        weights[i] = load_four(FORMAT_F32, job.weight, min(first + i * stride, job.width - 4));
    }
    if (blockIdx.x >= *job.live_rows) {
        return;
    }
    pdl_wait();
    auto updated = arguments.source.updated(job);

    float4 kept[KEPT];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        int column = first + i * stride;
        kept[i] = column < job.width ? updated(i, column) : float4{};
        squares += sum_of_squares(kept[i]);
    }
#pragma unroll
    for (int i = 0; i < KEPT && first + i * stride < job.width; i++) {
        store_four(FORMAT_F32, job.residual, row + first + i * stride, kept[i]);
    }
#pragma unroll 1
    for (int column = first + KEPT * stride; column < job.width; column += stride) {
        float4 four = updated(KEPT, column);
        store_four(FORMAT_F32, job.residual, row + column, four);
        squares += sum_of_squares(four);
    }
    if (job.weight == nullptr) {
        return;
    }

    float factor = rsqrtf(block_reduce(squares, Add()) / job.width + job.epsilon);
    uint2 normed[KEPT];
    uint32_t sizes = 0;
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        int column = first + i * stride;
        normed[i] = pack_four(job.format, kept[i] * factor * weights[i]);
        sizes = larger_sizes(sizes, normed[i]);
        if (column < job.width) {
            static_cast<uint2 *>(job.normed)[(row + column) / 4] = normed[i];
        }
    }
    if (job.fp8_rows != nullptr) {
        float to_codes = publish_row_scale(job.format, sizes, job.fp8_scales);
#pragma unroll
        for (int i = 0; i < KEPT && first + i * stride < job.width; i++) {
            job.fp8_rows[(row + first + i * stride) / 4] =
                pack_fp8(unpack_four(job.format, normed[i]) * to_codes);
        }
    }
    auto store_normed = [&](const float *weight, void *output, int from) {
#pragma unroll 1
        for (int column = from; weight != nullptr && column < job.width; column += stride) {
            store_four(job.format, output, row + column,
                       job.load(column) * factor * load_four(FORMAT_F32, weight, column));
        }
    };
    store_normed(job.weight, job.normed, first + KEPT * stride);
#pragma unroll
    for (int other = 0; other < LAYER_MAX_OTHER_NORMS; other++) {
        store_normed(job.other_weights[other], job.other_normed[other], first);
    }
}

// A LayerNorm takes a launch of its own.
template <int REGISTERS = row_registers(true), typename Source>
void launch_residual(Gpu *gpu, const Source &source, int width, const ResidualUpdate *update) {
    bool is_centered = update->norm.bias.buffer != nullptr;
    bool rounds = gpu->has_fp8_products && width <= 4 * RESIDUAL_KEPT * ROW_MOST_THREADS;
    ResidualArguments job = {
        gpu->step.live_rows,
        static_cast<float *>(view_address(update->residual)),
        is_centered ? nullptr : floats_of(update->norm.weight),
        view_address(update->normed),
        rounds ? static_cast<uint32_t *>(gpu->fp8_rows) : nullptr,
        gpu->fp8_scales,
        gpu->base.activation_format,
        width,
        update->scale,
        update->norm.epsilon,
        RmsWeights(update->output_norm),
        floats_of(update->gain),
        {},
        {},
    };
    for (int i = 0; i < LAYER_MAX_OTHER_NORMS; i++) {
        job.other_weights[i] = floats_of(update->others[i].weight);
        job.other_normed[i] = view_address(update->others[i].normed);
    }
    int threads = MIN(ROW_MOST_THREADS, ROUND_UP(DIVIDE_UP(width, 4 * RESIDUAL_KEPT), WARP));
    launch(gpu, add_rmsnorm<Source, REGISTERS>, {dim3(gpu->step.row_count), threads},
           {job, source});
    if (is_centered) {
        launch_normalize(gpu, job.residual, FORMAT_F32, width, &update->norm, job.normed);
    } else if (job.weight != nullptr) {
        gpu->step.quantized_input = rounds ? job.normed : nullptr;
    }
}
