// Sampling with no sort. A row has one block, or on Hopper, if rows are few, a cluster of them that
// each take a slice of the vocabulary.
//
// A token's weight is a fixed-point number, so sums are exact in any order and a draw repeats bit
// for bit. Top-k and top-p each find their last kept token by narrowing a histogram of ranks.
//
// Shapes: logits [samples][vocabulary] float32 -> a StepResult for each sample
// Source: top-p (Holtzman et al., 2019, arXiv:1904.09751), min-p (Nguyen et al., 2024,
// arXiv:2407.01082).
#include <cooperative_groups.h>
#include <float.h>

#include "kernels/cuda/runtime/device.cuh"
#include "kernels/sampling.h"

namespace {

using Wide = unsigned long long;

constexpr int THREADS = 1024;
constexpr int BIN_BITS = 11;
constexpr int BINS = 1 << BIN_BITS;
constexpr int ID_BITS = 23;
constexpr int RANK_BITS = 32 + ID_BITS;
constexpr Wide LAST_RANK = (Wide(1) << RANK_BITS) - 1;
constexpr float BEST_WEIGHT = 0x1p40f; // Weights round to zero at a distance of 28.
constexpr float RANKS_PER_DISTANCE = 0x1p27f;

constexpr int MOST_SLICES = 8;
constexpr int LEAST_SLICE = 4 * THREADS; // Tokens.
constexpr int NOT_HERE = -1;             // The token is in another block's slice.

// A block's part of its row. Only it writes those tokens' logits and history.
struct RowSlice {
    int count; // In the row.
    int index;
    int first;
    int end;

    __device__ RowSlice(int vocabulary, int slices) : count(slices), index(blockIdx.x % slices) {
        first = index * DIVIDE_UP(vocabulary, count);
        end = min(vocabulary, first + DIVIDE_UP(vocabulary, count));
    }

    __device__ bool holds(int token) const {
        return token >= first && token < end;
    }

    // Every thread of the row calls this.
    __device__ void synchronize() const {
#if __CUDA_ARCH__ >= 900
        if (count > 1) {
            return cooperative_groups::this_cluster().sync();
        }
#endif
        __syncthreads();
    }

    // Another block's copy of a variable in shared memory. Synchronize before and after reading it.
    template <typename Value>
    __device__ const Value &of(int other, const Value &own) const {
#if __CUDA_ARCH__ >= 900
        return *cooperative_groups::this_cluster().map_shared_rank(&own, other);
#else
        return own;
#endif
    }

    // From a number that all the block's threads have: each slice's, in that lane of every warp.
    __device__ Wide gather(Wide own) const {
        __shared__ Wide given;
        int lane = threadIdx.x % WARP;
        if (count == 1) {
            return lane == 0 ? own : 0;
        }
        if (threadIdx.x == 0) {
            given = own;
        }
        synchronize();
        Wide theirs = lane < count ? of(lane, given) : 0;
        synchronize();
        return theirs;
    }
};

// Calls visit(token, value(token)) for this thread's share of the tokens, loading several at once.
template <typename Load, typename Visit>
__device__ void for_tokens(int first, int end, int stride, Load value, Visit visit) {
    constexpr int AT_ONCE = 8;
    for (; first < end; first += AT_ONCE * stride) {
        float values[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            values[i] = value(min(first + i * stride, end - 1));
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * stride < end) {
                visit(first + i * stride, values[i]);
            }
        }
    }
}

// NaN becomes the least number, which still ranks above a ban.
__device__ float make_finite(float logit) {
    return fminf(fmaxf(logit, -FLT_MAX), FLT_MAX);
}

// A logit and its token as one number: the larger is the likelier, or on a tie has the lower id.
struct Candidate {
    Wide key;

    __device__ static Candidate of(int token, float logit) {
        uint32_t bits = __float_as_uint(logit + 0.0f); // The sum turns -0 into 0.
        bits ^= bits >> 31 ? 0xFFFFFFFFu : 0x80000000u;
        return {Wide(bits) << 32 | ~uint32_t(token)};
    }
    __device__ int token() const {
        return int(~uint32_t(key));
    }
    __device__ float logit() const {
        uint32_t bits = key >> 32;
        return __uint_as_float(bits ^ (bits >> 31 ? 0x80000000u : 0xFFFFFFFFu));
    }
};

// The key of this thread's best token, or 0 if it has none. It sees its tokens in order of id, so a
// tie leaves the first in place.
template <typename Load>
__device__ Wide own_best(int first, int end, Load logit) {
    float best = -INFINITY;
    int best_token = first + threadIdx.x;
    for_tokens(best_token, end, THREADS, logit, [&](int token, float value) {
        best_token = value > best ? token : best_token;
        best = fmaxf(best, value);
    });
    return best_token < end ? Candidate::of(best_token, best).key : 0;
}

struct LogSumExp {
    float best;
    float log_total;

    __device__ float logprob(float logit) const {
        return fmaxf(logit - best - log_total, STEP_LOGPROB_FLOOR);
    }
};

// Each block goes through the whole row, so that the sum has one order.
__device__ LogSumExp report_likeliest(const float *logits, int vocabulary, int count,
                                      TokenLogprob *top) {
    auto logit = [&](int token) { return make_finite(logits[token]); };
    Wide own = own_best(0, vocabulary, logit);
    Candidate next = {block_reduce(own, Max())};
    float best = next.logit();
    float total = 0;
    for_tokens(threadIdx.x, vocabulary, THREADS, logit,
               [&](int, float value) { total += expf(value - best); });
    LogSumExp normalizer = {best, logf(block_reduce(total, Add()))};
    for (int i = 0; i < min(count, vocabulary); i++) {
        if (own == next.key) {
            top[i] = {next.token(), normalizer.logprob(next.logit())};
            auto if_later = [&](int token) {
                return Candidate::of(token, logit(token)).key < next.key ? logit(token) : -INFINITY;
            };
            own = i + 1 < count ? own_best(0, vocabulary, if_later) : 0;
        }
        next = {block_reduce(own, Max())};
    }
    return normalizer;
}

__device__ void report_rank(const float *logits, int vocabulary, int token, int32_t *rank) {
    auto logit = [&](int other) { return make_finite(logits[other]); };
    Wide own = Candidate::of(token, logit(token)).key;
    Wide count = 0;
    for_tokens(threadIdx.x, vocabulary, THREADS, logit,
               [&](int other, float value) { count += Candidate::of(other, value).key >= own; });
    count = block_reduce(count, Add());
    if (threadIdx.x == 0) {
        *rank = int32_t(count);
    }
}

// Logits after penalties and bans, and the distribution that they give.
struct Distribution {
    const float *logits;
    const uint32_t *history; // Null without penalties.
    Sampling sampling;
    RowSlice slice;
    float best;

    // A ban is stored as minus infinity, after every logit has been made finite.
    bool has_bans;

    __device__ float operator()(int token) const {
        float logit = logits[token];
        if (has_bans && logit == -INFINITY) {
            return logit;
        }
        logit = make_finite(logit);
        return history ? make_finite(sampling_penalize(&sampling, logit, history[token])) : logit;
    }
    __device__ float distance(float logit) const {
        return logit == best ? 0 : __fdividef(best - logit, sampling.temperature);
    }
    __device__ Wide weight(float logit) const {
        float share = __expf(-distance(logit));
        return share >= sampling.min_p ? Wide(share * BEST_WEIGHT) : 0;
    }
    // The lower comes first. Ranks are even in the distance, so they spread over a histogram.
    __device__ Wide rank(int token, float logit) const {
        return Wide(__float2uint_ru(distance(logit) * RANKS_PER_DISTANCE)) << ID_BITS | token;
    }
};

struct LanePrefix {
    int lane;
    Wide before; // The sum over the lanes before it.
};

// The first lane at which the running sum of `amount` passes `goal`, which is below the total.
__device__ LanePrefix find_lane(Wide amount, Wide goal) {
    Wide sum = amount;
    for (int distance = 1; distance < WARP; distance *= 2) {
        Wide earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += threadIdx.x % WARP >= distance ? earlier : 0;
    }
    int lane = __ffs(__ballot_sync(ALL_LANES, sum > goal) | 1u << (WARP - 1)) - 1;
    return {lane, __shfl_sync(ALL_LANES, sum - amount, lane)};
}

// Of one slice's tokens. A thread has two bins, and so a warp has a run of them.
struct RankHistogram {
    static_assert(BINS == 2 * THREADS && THREADS == WARP * WARP);
    uint32_t counts[BINS];
    uint32_t low_weights[BINS]; // Shared memory adds only 32 bits at a time quickly.
    uint32_t high_weights[BINS];
    Wide runs[WARP];

    __device__ void clear() {
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
            counts[bin] = low_weights[bin] = high_weights[bin] = 0;
        }
    }
    __device__ void add(int bin, Wide weight) {
        uint32_t low = uint32_t(weight);
        uint32_t high = uint32_t(weight >> 32) + (atomicAdd(&low_weights[bin], low) + low < low);
        if (high > 0) {
            atomicAdd(&high_weights[bin], high);
        }
        atomicAdd(&counts[bin], 1);
    }
    __device__ Wide measure(int bin, bool by_weight) const {
        return by_weight ? Wide(high_weights[bin]) << 32 | low_weights[bin] : counts[bin];
    }
    __device__ void sum_runs(bool by_weight) {
        Wide pair = measure(2 * threadIdx.x, by_weight) + measure(2 * threadIdx.x + 1, by_weight);
        Wide run = warp_reduce(pair, Add());
        if (threadIdx.x % WARP == 0) {
            runs[threadIdx.x / WARP] = run;
        }
    }
    // The sum of read(a histogram) over the row's slices.
    template <typename Read>
    __device__ Wide joined(const RowSlice &slice, Read read) const {
        Wide sum = 0;
#pragma unroll
        for (int other = 0; other < MOST_SLICES; other++) {
            sum +=
                other >= slice.count ? 0 : read(slice.count > 1 ? slice.of(other, *this) : *this);
        }
        return sum;
    }
};

// How far a search for the last kept token has come.
struct Narrowing {
    Wide prefix; // Of its rank.
    Wide goal;   // It is where the running sum over the ranks with that prefix passes this.
    bool is_alone;
    bool keeps_all;

    // One warp takes it a histogram further: first the run of bins, then the pair, then the one.
    __device__ void narrow(const Distribution &distribution, const RankHistogram &histogram,
                           bool by_weight, bool is_first) {
        int lane = threadIdx.x % WARP;
        auto joined = [&](auto read) { return histogram.joined(distribution.slice, read); };
        Wide run_total = joined([&](const RankHistogram &own) { return own.runs[lane]; });
        if (is_first) {
            Wide total = warp_reduce(run_total, Add());
            const Sampling &sampling = distribution.sampling;
            Wide wanted = by_weight ? Wide(ceil(double(total) * sampling.top_p)) : sampling.top_k;
            keeps_all = wanted >= total;
            goal = max(wanted, Wide(1)) - 1;
        }
        LanePrefix run = find_lane(run_total, goal);
        goal -= run.before;
        int bin = 2 * (run.lane * WARP + lane);
        Wide first = joined([&](const RankHistogram &own) { return own.measure(bin, by_weight); });
        Wide second =
            joined([&](const RankHistogram &own) { return own.measure(bin + 1, by_weight); });
        LanePrefix pair = find_lane(first + second, goal);
        goal -= pair.before;
        first = __shfl_sync(ALL_LANES, first, pair.lane);
        bin = 2 * (run.lane * WARP + pair.lane) + (first <= goal);
        goal -= first <= goal ? first : 0;
        prefix = prefix << BIN_BITS | bin;
        is_alone = joined([&](const RankHistogram &own) { return own.counts[bin]; }) == 1;
    }
};

// Of the tokens ranked up to `last`, keeps the first top_k, or by weight the fewest that reach
// top_p. Returns a rank that parts those from the rest.
__device__ Wide cut(const Distribution &distribution, Wide last, bool by_weight) {
    __shared__ RankHistogram histogram;
    __shared__ Narrowing found;
    const RowSlice &slice = distribution.slice;
    Narrowing search = {};
    for (int shift = RANK_BITS - BIN_BITS; shift >= 0; shift -= BIN_BITS) {
        histogram.clear();
        __syncthreads();
        // After the first round nearly every token is ruled out by its distance alone.
        Wide least = search.prefix << (shift + BIN_BITS);
        Wide most = min(last, least + ((Wide(BINS) << shift) - 1));
        uint32_t nearest = least >> ID_BITS;
        uint32_t spread = (most >> ID_BITS) - nearest;
        auto count = [&](int token, float logit) {
            Wide rank = distribution.rank(token, logit);
            if (uint32_t(rank >> ID_BITS) - nearest <= spread) {
                Wide weight = distribution.weight(logit);
                if (rank >= least && rank <= most && weight > 0) {
                    histogram.add(int((rank >> shift) % BINS), weight);
                }
            }
        };
        for_tokens(slice.first + threadIdx.x, slice.end, THREADS, distribution, count);
        __syncthreads();
        histogram.sum_runs(by_weight);
        slice.synchronize();
        if (threadIdx.x < WARP) {
            search.narrow(distribution, histogram, by_weight, shift == RANK_BITS - BIN_BITS);
            if (threadIdx.x == 0) {
                found = search;
            }
        }
        slice.synchronize();
        search = found;
        if (search.keeps_all || search.is_alone) {
            return search.keeps_all ? last : min(last, ((search.prefix + 1) << shift) - 1);
        }
    }
    return search.prefix;
}

// Narrows a range of ids down to the token drawn, or NOT_HERE: each warp weighs a thirty-second of
// it.
__device__ int draw(const Distribution &distribution, Wide last, double uniform) {
    __shared__ Wide part_weights[WARP];
    int lane = threadIdx.x % WARP;
    int warp = threadIdx.x / WARP;
    int first = distribution.slice.first;
    int end = distribution.slice.end;
    Wide goal = 0;
    for (bool is_whole = true; end - first > 1; is_whole = false) {
        int part = DIVIDE_UP(end - first, WARP);
        int start = first + warp * part;
        Wide sum = 0;
        for_tokens(
            start + lane, min(end, start + part), WARP, distribution, [&](int token, float logit) {
                sum += distribution.rank(token, logit) <= last ? distribution.weight(logit) : 0;
            });
        sum = warp_reduce(sum, Add());
        __syncthreads();
        if (lane == 0) {
            part_weights[warp] = sum;
        }
        __syncthreads();
        if (is_whole) {
            Wide slice_weight = distribution.slice.gather(warp_reduce(part_weights[lane], Add()));
            Wide total = warp_reduce(slice_weight, Add());
            goal = min(Wide(double(total) * uniform), total - 1);
            LanePrefix owner = find_lane(slice_weight, goal);
            if (min(owner.lane, distribution.slice.count - 1) != distribution.slice.index) {
                return NOT_HERE;
            }
            goal -= owner.before;
        }
        LanePrefix place = find_lane(part_weights[lane], goal);
        goal -= place.before;
        first = min(first + place.lane * part, end - 1);
        end = min(end, first + part);
    }
    return first;
}

struct SampleArguments {
    const StepSample *samples;
    const int32_t *bans;
    const TokenBias *biases;
    const uint32_t *masks;
    StepResult *results;
    float *logits;
    int32_t *last_tokens;
    uint32_t *histories;
    int vocabulary;
    int slices;
    int round;
};

__device__ int choose(const SampleArguments &job, const StepSample &sample, const RowSlice &slice,
                      float *logits) {
    const Sampling &sampling = sample.sampling;
    bool has_bans = sample.ban_count > 0 || sample.has_mask;
    if (has_bans) {
        const uint32_t *mask = job.masks + sample.mask_index * STEP_MASK_WORDS(job.vocabulary);
        auto masked = [&](int token) {
            float logit = make_finite(logits[token]);
            return !sample.has_mask || STEP_MASK_ALLOWS(mask, token) ? logit : -INFINITY;
        };
        for_tokens(slice.first + threadIdx.x, slice.end, THREADS, masked,
                   [&](int token, float logit) { logits[token] = logit; });
        __syncthreads();
        for (int i = threadIdx.x; i < sample.ban_count; i += THREADS) {
            int token = job.bans[sample.first_ban + i];
            if (slice.holds(token)) {
                logits[token] = -INFINITY;
            }
        }
        __syncthreads();
    }
    uint32_t *history = sampling_has_penalties(&sampling)
                            ? job.histories + size_t(sample.slot) * job.vocabulary
                            : nullptr;
    Distribution distribution = {logits, history, sampling, slice, 0, has_bans};
    Wide slice_best = block_reduce(own_best(slice.first, slice.end, distribution), Max());
    Candidate best = {warp_reduce(slice.gather(slice_best), Max())};
    int token = best.token();
    if (sampling.temperature >= FLT_MIN) {
        distribution.best = best.logit();
        Wide last = sampling.top_k > 0 ? cut(distribution, LAST_RANK, false) : LAST_RANK;
        last = sampling.top_p < 1 ? cut(distribution, last, true) : last;
        token = draw(distribution, last, sampling_uniform(sampling.seed, sample.output_index));
    }
    if (threadIdx.x == 0 && slice.holds(token)) {
        job.last_tokens[sample.slot] = token;
        if (history != nullptr) {
            history[token]++;
        }
    }
    return token;
}

// A thread adds one bias, and puts the logit back afterwards for the chosen token's logprob.
__device__ int choose_with_biases(const SampleArguments &job, const StepSample &sample,
                                  const RowSlice &slice, float *logits) {
    static_assert(STEP_MAX_BIASES <= THREADS);
    __shared__ float unbiased[STEP_MAX_BIASES];
    int index = threadIdx.x;
    const TokenBias *biases = job.biases + sample.first_bias;
    bool has_bias = index < sample.bias_count && slice.holds(biases[index].token);
    if (sample.bias_count > 0) {
        __syncthreads();
        if (has_bias) {
            unbiased[index] = make_finite(logits[biases[index].token]);
            logits[biases[index].token] = unbiased[index] + biases[index].bias;
        }
        __syncthreads();
    }
    int token = choose(job, sample, slice, logits);
    if (sample.bias_count > 0) {
        __syncthreads();
        if (has_bias) {
            logits[biases[index].token] = unbiased[index];
        }
        __syncthreads();
    }
    return token;
}

__global__ void __launch_bounds__(THREADS) sample_rows(SampleArguments job) {
    int row = blockIdx.x / job.slices;
    RowSlice slice(job.vocabulary, job.slices);
    StepSample sample = job.samples[row];
    StepResult *result = &job.results[row];
    float *logits = job.logits + size_t(row) * job.vocabulary;
    pdl_wait();
    if (sample.round != job.round) {
        return;
    }
    if (threadIdx.x == 0 && slice.index == 0) {
        result->is_nan = isnan(logits[0]);
    }
    LogSumExp normalizer = {};
    if (sample.top_logprobs >= 0) {
        int count = slice.index == 0 ? sample.top_logprobs : 0;
        normalizer = report_likeliest(logits, job.vocabulary, count, result->top);
        if (sample.scored_token != STEP_NO_TOKEN && slice.index == 0) {
            report_rank(logits, job.vocabulary, sample.scored_token, &result->rank);
        }
        slice.synchronize(); // Choosing overwrites logits.
    }
    int token = sample.scored_token == STEP_NO_TOKEN
                    ? choose_with_biases(job, sample, slice, logits)
                    : sample.scored_token;
    if (threadIdx.x == 0 && slice.holds(token)) {
        bool is_reported = sample.top_logprobs >= 0;
        result->chosen = {token, is_reported ? normalizer.logprob(make_finite(logits[token])) : 0};
    }
}

// Tokens travel as the kernel's arguments, which needs no buffer and never waits for the device.
struct HistoryArguments {
    uint32_t *history;
    int prompt_count;
    int count;
    int32_t tokens[1000];
};

__global__ void add_history(const __grid_constant__ HistoryArguments job) {
    pdl_wait();
    int index = threadIdx.x;
    if (index < job.prompt_count && index < job.count) {
        atomicOr(&job.history[job.tokens[index]], SAMPLING_IN_PROMPT);
    } else if (index < job.count) {
        atomicAdd(&job.history[job.tokens[index]], 1);
    }
}

} // namespace

void launch_sample(Gpu *gpu, int32_t first, int32_t count, float *logits) {
    int vocabulary = gpu->base.limits.vocabulary;
    int most =
        MIN(MOST_SLICES, MIN(gpu->device->multiprocessors / count, vocabulary / LEAST_SLICE));
    int slices = 1;
    while (gpu->device->hopper && 2 * slices <= most) {
        slices *= 2;
    }
    for (int round = 0; round <= gpu->step.last_round; round++) {
        launch(gpu, sample_rows, {dim3(count * slices), THREADS, 0, slices},
               {gpu->step.samples + first, gpu->step.bans, gpu->step.biases, gpu->masks,
                gpu_staging(gpu)->results + first, logits, gpu->last_tokens, gpu->histories,
                vocabulary, slices, round});
    }
}

void launch_set_history(Gpu *gpu, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                        int32_t count) {
    HistoryArguments job = {};
    size_t vocabulary = gpu->base.limits.vocabulary;
    job.history = gpu->histories + slot * vocabulary;
    gpu_check(gpu->device,
              cudaMemsetAsync(job.history, 0, vocabulary * sizeof(uint32_t), gpu->device->stream),
              "clear a history");
    for (int first = 0; first < count; first += job.count) {
        job.prompt_count = prompt_count - first;
        job.count = MIN(count - first, int(sizeof job.tokens / sizeof *job.tokens));
        memcpy(job.tokens, tokens + first, job.count * sizeof *tokens);
        launch(gpu, add_history, {dim3(1), THREADS}, job);
    }
}
