// What keeps speculation on the device: drafting a token, accepting a draft, and moving the rows of
// a batch that was planned before its lengths were known.
//
// A batch is planned for the least that each length can be. So a move only lengthens the last span
// of a decode's keys, and the attention plan stays good.
//
// Shapes: logits [rows][width] float32 -> a token a row; results [samples] -> a count a slot
// Source: speculative decoding (Leviathan et al., 2023, arXiv:2211.17192).
#include "kernels/cuda/runtime/device.cuh"
#include "kernels/sampling.h"

namespace {

constexpr int THREADS = 256;
constexpr int DRAFT_THREADS = 1024;
constexpr int ROLLBACK_FOURS = 8; // That a thread has in flight.

// The batch, for those kernels that may change it.
struct RevisedBatch {
    GpuRow *rows;
    AttentionSequence *sequences;
    const StepSpeculation *speculation;
    int32_t *tokens;
    int32_t *accepted;

    explicit RevisedBatch(Gpu *gpu)
        : rows(const_cast<GpuRow *>(gpu->step.rows)),
          sequences(const_cast<AttentionSequence *>(gpu->step.sequences)),
          speculation(gpu->step.speculation), tokens(gpu->last_tokens), accepted(gpu->accepted) {
        gpu->step.is_revised = true;
    }
};

struct RowMoveArguments {
    RevisedBatch batch;
    StepSample *samples;
    const int32_t *blocks[STEP_MAX_GROUPS];
    DecodeSpan *spans[GPU_MAX_PLANS];
    int span_counts[GPU_MAX_PLANS];
    int groups;
    int plans;
    int row_count;
    int sequence_count;
    int block_size;
    bool by_accepted;

    __device__ int distance(int sequence) const {
        if (sequence == GPU_PADDING) {
            return 0;
        }
        const StepSpeculation &own = batch.speculation[sequence];
        return !by_accepted ? 1 : own.lags ? batch.accepted[own.slot] : 0;
    }

    __device__ void move_row(int group, GpuRow &row) const {
        if (int by = distance(row.sequence)) {
            int time = row.place.time + by;
            row.place = {time, time, time, 0};
            row.position += by;
            row.block = blocks[group][batch.sequences[row.sequence].first_block +
                                      row.position / block_size];
        }
    }

    __device__ void move_span(DecodeSpan &span) const {
        int length = span.sequence.length;
        span.sequence.length += distance(batch.rows[span.sequence.first_row].sequence);
        if (span.end_group == DIVIDE_UP(length, ATTENTION_KEY_GROUP)) {
            span.end_group = DIVIDE_UP(span.sequence.length, ATTENTION_KEY_GROUP);
        }
    }

    __device__ void move_sequence(int index) const {
        int by = distance(index);
        const StepSpeculation &own = batch.speculation[index];
        batch.sequences[index].length += by;
        for (int i = 0; by > 0 && own.first_choice != STEP_NO_SAMPLE && i <= own.draft_count; i++) {
            StepSample &sample = samples[own.first_choice + i];
            sample.output_index += by;
            sample.ban_count = sample.output_index < own.bans_until ? sample.ban_count : 0;
        }
    }
};

// A row of blocks has a cache group's rows, a plan's spans, or the sequences.
__global__ void move_rows(const __grid_constant__ RowMoveArguments job) {
    pdl_wait();
    int index = blockIdx.x * THREADS + threadIdx.x;
    int plan = int(blockIdx.y) - job.groups;
    if (plan < 0 && index < job.row_count) {
        job.move_row(blockIdx.y, job.batch.rows[blockIdx.y * job.row_count + index]);
    } else if (plan >= 0 && plan < job.plans && index < job.span_counts[plan]) {
        job.move_span(job.spans[plan][index]);
    } else if (plan == job.plans && index < job.sequence_count) {
        job.move_sequence(index);
    }
}

struct CopyArguments {
    RowCopy copy;
    const void *input;
    const float *weight;
    void *output;
    const GpuRow *rows;
    const StepSpeculation *speculation;
};

__global__ void copy_rows(const __grid_constant__ CopyArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    const RowCopy &copy = job.copy;
    size_t source =
        copy.is_by_slot ? job.speculation[max(job.rows[blockIdx.x].sequence, 0)].slot : blockIdx.x;
    auto load = [&](int column) {
        return load_four(copy.input_format, job.input, source * copy.width + column);
    };
    float factor = 1;
    if (job.weight != nullptr) {
        float squares = 0;
#pragma unroll 4
        for (int column = 4 * threadIdx.x; column < copy.width; column += 4 * blockDim.x) {
            squares += sum_of_squares(load(column));
        }
        factor = rsqrtf(block_reduce(squares, Add()) / copy.width + copy.norm.epsilon);
    }
    for (int column = 4 * threadIdx.x; column < copy.width; column += 4 * blockDim.x) {
        float4 four = load(column);
        store_four(copy.output_format, job.output,
                   size_t(blockIdx.x) * copy.output_width + copy.column + column,
                   job.weight != nullptr ? four * factor * load_four(FORMAT_F32, job.weight, column)
                                         : four);
    }
}

struct DraftArguments {
    RevisedBatch batch;
    const float *logits;
    const int32_t *ids;
    int width;
    int slots;
    int index;
};

// The lowest id wins a tie. NaN never does, and a row that has nothing else gives the first.
__global__ void __launch_bounds__(DRAFT_THREADS)
    draft_tokens(const __grid_constant__ DraftArguments job) {
    pdl_wait();
    const float *logits = job.logits + size_t(blockIdx.x) * job.width;
    float best = -INFINITY;
    int place = 0;
#pragma unroll 16
    for (int i = threadIdx.x; i < job.width; i += DRAFT_THREADS) {
        float logit = logits[i];
        place = logit > best ? i : place;
        best = fmaxf(best, logit);
    }
    uint32_t bits = __float_as_uint(best + 0.0f);
    bits ^= bits >> 31 ? 0xFFFFFFFFu : 0x80000000u;
    using Wide = unsigned long long;
    place = int(~uint32_t(block_reduce(Wide(bits) << 32 | ~uint32_t(place), Max())));
    if (threadIdx.x == 0) {
        int token = job.ids != nullptr ? job.ids[place] : place;
        int name = STEP_DRAFTED(job.slots, job.batch.speculation[blockIdx.x].slot, job.index);
        job.batch.tokens[STEP_LAST_SAMPLED(name)] = job.batch.rows[blockIdx.x].token = token;
    }
}

struct AcceptArguments {
    RevisedBatch batch;
    const StepSample *samples;
    uint32_t *histories;
    size_t vocabulary;
    StepResult *results;
    const uint4 *features; // Or null.
    uint4 *features_by_slot;
    int feature_chunks;
};

struct Acceptance {
    int count;
    int token;
};

// By one warp, with a choice to a lane.
__device__ Acceptance accept_draft(const AcceptArguments &job, const StepSpeculation &own) {
    int lane = threadIdx.x;
    StepResult *choice = &job.results[own.first_choice + min(lane, own.draft_count)];
    // The results lie across the bus, so a choice that is alone is read from the device.
    int token = own.draft_count > 0 ? choice->chosen.token : job.batch.tokens[own.slot];
    int drafted = lane < own.draft_count ? job.samples[own.first_choice + lane].draft_token : 0;
    drafted = drafted < 0 ? job.batch.tokens[STEP_LAST_SAMPLED(drafted)] : drafted;
    int count = __ffs(__ballot_sync(ALL_LANES, lane >= own.draft_count || token != drafted)) - 1;
    if (lane < own.draft_count) {
        choice->is_accepted = lane < count;
    }
    if (lane > count && lane <= own.draft_count &&
        sampling_has_penalties(&job.samples[own.first_choice].sampling)) {
        atomicSub(&job.histories[own.slot * job.vocabulary + token], 1);
    }
    if (lane == count) {
        job.batch.accepted[own.slot] = count;
        job.batch.tokens[own.slot] = token;
    }
    return {count, __shfl_sync(ALL_LANES, token, count)};
}

// A block has a sequence.
__global__ void accept_drafts(const __grid_constant__ AcceptArguments job) {
    __shared__ Acceptance outcome;
    pdl_wait();
    AttentionSequence sequence = job.batch.sequences[blockIdx.x];
    StepSpeculation own = job.batch.speculation[blockIdx.x];
    int last = sequence.first_row + sequence.row_count - 1 - own.draft_count;
    if (threadIdx.x < WARP) {
        outcome = own.first_choice != STEP_NO_SAMPLE ? accept_draft(job, own)
                                                     : Acceptance{0, own.next_token};
    }
    if (job.features == nullptr) {
        return;
    }
    __syncthreads();
    last += outcome.count;
    int end = sequence.first_row + sequence.row_count;
    for (int first = sequence.first_row; first < end; first += THREADS) {
        int row = first + threadIdx.x;
        int token = row < last ? job.batch.rows[row + 1].token : outcome.token;
        __syncthreads();
        if (row < end) {
            job.batch.rows[row].token = token;
        }
    }
    for (int i = threadIdx.x; i < job.feature_chunks; i += THREADS) {
        job.features_by_slot[size_t(own.slot) * job.feature_chunks + i] =
            job.features[size_t(last) * job.feature_chunks + i];
    }
}

struct RollbackArguments {
    RevisedBatch batch;
    float4 *states;
    size_t fours; // In a slot.
};

// A row of blocks has a sequence.
__global__ void roll_back(const __grid_constant__ RollbackArguments job) {
    pdl_wait();
    StepSpeculation own = job.batch.speculation[blockIdx.y];
    int count = job.batch.accepted[own.slot];
    if (count >= own.draft_count) {
        return;
    }
    const float4 *from = job.states + (own.checkpoint + count) * job.fours;
    float4 *to = job.states + job.batch.sequences[blockIdx.y].state_slot * job.fours;
    size_t first = size_t(blockIdx.x) * THREADS * ROLLBACK_FOURS + threadIdx.x;
    float4 fours[ROLLBACK_FOURS];
#pragma unroll
    for (int i = 0; i < ROLLBACK_FOURS; i++) {
        fours[i] = __ldcs(from + min(first + i * THREADS, job.fours - 1));
    }
#pragma unroll
    for (int i = 0; i < ROLLBACK_FOURS; i++) {
        if (first + i * THREADS < job.fours) {
            __stcs(to + first + i * THREADS, fours[i]);
        }
    }
}

} // namespace

void launch_move_rows(Gpu *gpu, bool by_accepted) {
    const GpuStep &step = gpu->step;
    RowMoveArguments job = {RevisedBatch(gpu),
                            const_cast<StepSample *>(step.samples),
                            {},
                            {},
                            {},
                            gpu->base.group_count,
                            gpu->plan_count,
                            step.row_count,
                            step.live_sequences,
                            gpu->base.limits.block_size,
                            by_accepted};
    memcpy(job.blocks, step.blocks, sizeof job.blocks);
    int most = step.row_count;
    for (int i = 0; i < job.plans; i++) {
        job.spans[i] = step.attention[i].spans;
        job.span_counts[i] = step.attention[i].span_count;
        most = MAX(most, job.span_counts[i]);
    }
    launch(gpu, move_rows, {dim3(DIVIDE_UP(most, THREADS), job.groups + job.plans + 1), THREADS},
           job);
}

void launch_copy_rows(Gpu *gpu, const RowCopy *copy) {
    gpu->step.quantized_input = nullptr;
    int threads = MIN(ROUND_UP(copy->width / 4, WARP), ROW_MOST_THREADS);
    launch(gpu, copy_rows, {dim3(gpu->step.row_count), threads},
           {*copy, view_address(copy->input), floats_of(copy->norm.weight),
            view_address(copy->output), gpu->step.rows, gpu->step.speculation});
}

void launch_draft(Gpu *gpu, const float *logits, int32_t width, const int32_t *ids, int32_t index) {
    launch(gpu, draft_tokens, {dim3(gpu->step.live_sequences), DRAFT_THREADS},
           {RevisedBatch(gpu), logits, ids, width, gpu->base.limits.sequences, index});
}

void launch_accept(Gpu *gpu, const DraftFeatures *features) {
    DraftFeatures given = features != nullptr ? *features : DraftFeatures{};
    int sequences = gpu->step.live_sequences;
    launch(gpu, accept_drafts, {dim3(sequences), THREADS},
           {RevisedBatch(gpu), gpu->step.samples, gpu->histories,
            size_t(gpu->base.limits.vocabulary), gpu_staging(gpu)->results,
            static_cast<const uint4 *>(view_address(given.rows.view)),
            static_cast<uint4 *>(view_address(given.by_slot)),
            int(given.rows.row_bytes / sizeof(uint4))});
    size_t fours = gpu->base.limits.state_size / 4;
    if (gpu->step.verifies && fours > 0) {
        launch(gpu, roll_back,
               {dim3(DIVIDE_UP(fours, THREADS * ROLLBACK_FOURS), sequences), THREADS},
               {RevisedBatch(gpu), reinterpret_cast<float4 *>(gpu->base.state_pool), fours});
    }
}
