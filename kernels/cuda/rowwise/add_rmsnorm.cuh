// The end of a sublayer, with a row to a block: adds to the residual, and applies RMSNorm.
//
// Its time is that of the loads that wait for one another, so each is asked for as early as it can
// be. A thread keeps its first eight numbers in registers. In a row that is wider than the block,
// it finds the others again whenever they are wanted.
//
// Shapes: residual [rows][width] float32 -> itself, and normed [rows][width] activations
// Source: RMSNorm (Zhang and Sennrich, 2019, arXiv:1910.07467).
#pragma once

#include "kernels/cuda/quant/fp8.cuh"

// A norm's weights, any of which may be absent.
struct RmsWeights {
    const float *weight = nullptr;
    float epsilon = 0;

    RmsWeights() = default;
    explicit RmsWeights(const Norm &norm) : weight(floats_of(norm.weight)), epsilon(norm.epsilon) {
    }

    __device__ Eight load(int column) const {
        return weight != nullptr ? Eight::load(weight + column) : Eight{{1, 1, 1, 1}, {1, 1, 1, 1}};
    }
    // As far as the L2 cache.
    __device__ void prefetch(int column) const {
        if (weight != nullptr) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + column));
        }
    }
};

struct ResidualArguments {
    const int32_t *live_rows;
    float *residual;
    RmsWeights norms[1 + LAYER_MAX_OTHER_NORMS]; // With the first, the others are absent too.
    uint4 *normed[1 + LAYER_MAX_OTHER_NORMS];
    RmsWeights output_norm;
    const float *gain; // Or null.
    uint2 *fp8_rows;   // If not null, normed[0] is also rounded as launch_quantize_fp8 would.
    float *fp8_scales;
    Format format;
    int width;
    float scale;

    __device__ size_t row() const {
        return size_t(blockIdx.x) * width;
    }
    // Of the eight that the thread keeps. One that has none reads the last, and writes nothing.
    __device__ int kept_column() const {
        return min(8 * int(threadIdx.x), width - 8);
    }
    __device__ bool keeps() const {
        return 8 * threadIdx.x < width;
    }
};

// Each kind has a kernel, since code that is not run still costs registers.
enum UpdateKind {
    UPDATE_PLAIN, // It has no gain, and no norm but one of the new residual.
    UPDATE_NORMED,
    UPDATE_WIDE, // Either, in a row of more than NARROW_THREADS eights.
};

constexpr int NARROW_THREADS = 704;
constexpr int NARROW_REGISTERS = 88; // So many threads can have no more.

template <UpdateKind KIND, typename Visit>
__device__ void for_other_columns(const ResidualArguments &job, Visit visit) {
    if constexpr (KIND == UPDATE_WIDE) {
#pragma unroll 1
        for (int column = 8 * (blockDim.x + threadIdx.x); column < job.width;
             column += 8 * blockDim.x) {
            visit(column);
        }
    }
}

// A thread's part of a row: the eight that it keeps, and a function that finds any other.
template <typename Find>
struct ThreadRow {
    Eight kept;
    Find find;

    // The whole block calls this.
    template <UpdateKind KIND>
    __device__ float inverse_rms(const ResidualArguments &job, float epsilon) const {
        float squares = job.keeps() ? kept.squares() : 0;
        for_other_columns<KIND>(job, [&](int column) { squares += find(column).squares(); });
        return rsqrtf(block_reduce(squares, Add()) / job.width + epsilon);
    }
};

template <typename Find>
__device__ ThreadRow<Find> thread_row(Eight kept, Find find) {
    return {kept, find};
}

template <typename Find>
__device__ ThreadRow<Find> thread_row(const ResidualArguments &job, Find find) {
    return {find(job.kept_column()), find};
}

// The row that make() gives, under a norm that may be absent. The whole block calls this.
template <UpdateKind KIND, typename Make>
__device__ auto normed_row(const ResidualArguments &job, const RmsWeights &norm, Make make) {
    auto row = make();
    Eight weights = norm.load(job.kept_column());
    float factor = norm.weight != nullptr ? row.template inverse_rms<KIND>(job, norm.epsilon) : 1;
    return thread_row(row.kept * factor * weights, [=, &norm](int column) {
        return row.find(column) * factor * norm.load(column);
    });
}

template <typename Source>
struct SourcedResidual {
    ResidualArguments job;
    Source source;
};

// The source's prefetch(job) comes before the wait, and its output<KIND>(job) gives a ThreadRow.
// Unless it ADDS, the old residual is not read.
template <typename Source, UpdateKind KIND, int REGISTERS>
__global__ void __maxnreg__(REGISTERS)
    add_rmsnorm(const __grid_constant__ SourcedResidual<Source> arguments) {
    constexpr bool IS_PLAIN = KIND == UPDATE_PLAIN;
    const ResidualArguments &job = arguments.job;
    pdl_launch_dependents();
    int kept_column = job.kept_column();
    Eight weights = {};
    float gain = 1;
    if constexpr (IS_PLAIN) {
        weights = job.norms[0].load(kept_column);
    } else {
        gain = job.gain != nullptr ? *job.gain : 1;
        job.output_norm.prefetch(kept_column);
#pragma unroll
        for (const RmsWeights &norm : job.norms) {
            norm.prefetch(kept_column);
        }
    }
    if (blockIdx.x >= *job.live_rows) {
        return;
    }
    arguments.source.prefetch(job);
    pdl_wait();
    float *residual = job.residual + job.row();
    auto before = [&](int column) {
        return Source::ADDS ? Eight::load(residual + column) : Eight{};
    };
    Eight kept = before(kept_column);
    auto make_output = [&] { return arguments.source.template output<KIND>(job); };
    auto output = [&] {
        if constexpr (IS_PLAIN) {
            return make_output();
        } else {
            return normed_row<KIND>(job, job.output_norm, make_output);
        }
    }();
    kept = (kept + output.kept * job.scale) * gain;
    if (job.keeps()) {
        kept.store(residual + kept_column);
    }
    for_other_columns<KIND>(job, [&](int column) {
        ((before(column) + output.find(column) * job.scale) * gain).store(residual + column);
    });
    if (job.norms[0].weight == nullptr) {
        return;
    }

    constexpr int NORMS = IS_PLAIN ? 1 : 1 + LAYER_MAX_OTHER_NORMS;
    Eight all_weights[NORMS];
#pragma unroll
    for (int i = 0; i < NORMS; i++) {
        all_weights[i] = IS_PLAIN ? weights : job.norms[i].load(kept_column);
    }
    auto after = thread_row(kept, [&](int column) { return Eight::load(residual + column); });
    float factor = after.template inverse_rms<KIND>(job, job.norms[0].epsilon);
    uint4 normed = {};
#pragma unroll
    for (int i = NORMS - 1; i >= 0; i--) {
        if (job.norms[i].weight == nullptr) {
            continue;
        }
        uint4 *target = job.normed[i] + job.row() / 8;
        normed = (kept * factor * all_weights[i]).pack(job.format);
        if (job.keeps()) {
            target[threadIdx.x] = normed;
        }
        for_other_columns<KIND>(job, [&](int column) {
            target[column / 8] =
                (after.find(column) * factor * job.norms[i].load(column)).pack(job.format);
        });
    }
    if (job.fp8_rows != nullptr) {
        uint32_t sizes = job.keeps() ? larger_sizes(0, normed) : 0;
        float to_codes = publish_row_scale(job.format, sizes, job.fp8_scales);
        if (job.keeps()) {
            job.fp8_rows[job.row() / 8 + threadIdx.x] = round_to_fp8(job.format, normed, to_codes);
        }
    }
}

// A LayerNorm takes a launch of its own. `is_plain` is false if the source has norms.
template <int PLAIN_REGISTERS = NARROW_REGISTERS, typename Source>
void launch_residual(Gpu *gpu, const Source &source, int width, const ResidualUpdate *update,
                     bool is_plain = true) {
    bool is_centered = update->norm.bias.buffer != nullptr;
    bool rounds = gpu->has_fp8_products && width <= 8 * ROW_MOST_THREADS;
    ResidualArguments job = {
        gpu->step.live_rows,
        static_cast<float *>(view_address(update->residual)),
        {},
        {},
        RmsWeights(update->output_norm),
        floats_of(update->gain),
        rounds ? static_cast<uint2 *>(gpu->fp8_rows) : nullptr,
        gpu->fp8_scales,
        gpu->base.activation_format,
        width,
        update->scale,
    };
    for (int i = 0; i <= LAYER_MAX_OTHER_NORMS && !is_centered; i++) {
        View normed;
        job.norms[i] = RmsWeights(update_norm(update, i, &normed));
        job.normed[i] = static_cast<uint4 *>(view_address(normed));
        is_plain = is_plain && (i == 0 || job.norms[i].weight == nullptr);
    }
    is_plain = is_plain && job.output_norm.weight == nullptr && job.gain == nullptr;
    int threads = MIN(ROW_MOST_THREADS, ROUND_UP(width / 8, WARP));
    auto kernel = threads > NARROW_THREADS ? add_rmsnorm<Source, UPDATE_WIDE, row_registers(true)>
                  : is_plain               ? add_rmsnorm<Source, UPDATE_PLAIN, PLAIN_REGISTERS>
                                           : add_rmsnorm<Source, UPDATE_NORMED, NARROW_REGISTERS>;
    launch(gpu, kernel, {dim3(gpu->step.row_count), threads}, {job, source});
    if (update->norm.is_post) {
        launch_add_layer_norm(gpu, width, 0, update);
    } else if (is_centered) {
        launch_normalize(gpu, job.residual, FORMAT_F32, width, &update->norm,
                         view_address(update->normed));
    } else if (job.norms[0].weight != nullptr) {
        gpu->step.quantized_input = rounds ? job.normed[0] : nullptr;
    }
}
