// Sampling in passes over the vocabulary. Nothing is sorted: top-k and top-p each keep the tokens
// above some logit, which bisection finds.
//
// Shapes: logits [samples][vocabulary] float32 -> a StepResult for each sample
// Source: top-p (Holtzman et al., 2019, arXiv:1904.09751), min-p (Nguyen et al., 2024,
// arXiv:2407.01082).
#pragma once

#include <float.h>

#include "kernels/cpu/simd/vector.h"
#include "kernels/sampling.h"

typedef struct {
    float *logits; // Finite, but for bans and padding, which are minus infinity.
    float *weights;
    int32_t count; // With the padding.
    float best;
} Candidates;

// NaN becomes the least number.
SIMD_INLINE Vector make_finite(Vector logits) {
    return vector_min(vector_max(logits, vector_of(-FLT_MAX)), vector_of(FLT_MAX));
}

SIMD_INLINE float finite_logit(float logit) {
    return make_finite(vector_of(logit))[0];
}

SIMD_FUNCTION void find_best(Candidates *candidates) {
    Vector bests = vector_of(-INFINITY);
    for (int32_t i = 0; i < candidates->count; i += SIMD_LANES) {
        bests = vector_max(vector_load(candidates->logits + i), bests);
    }
    candidates->best = vector_largest(bests);
}

SIMD_FUNCTION void fill_candidates(Candidates *candidates, const float *logits,
                                   int32_t vocabulary) {
    for (int32_t i = 0; i < vocabulary; i += SIMD_LANES) {
        Vector vector = vector_read(FORMAT_F32, logits, i, vocabulary);
        vector_store(candidates->logits + i, make_finite(vector));
    }
    for (int32_t i = vocabulary; i < candidates->count; i++) {
        candidates->logits[i] = -INFINITY;
    }
    find_best(candidates);
}

// The best token gets weight 1.
SIMD_FUNCTION void weigh(const Candidates *candidates, float temperature, float min_p) {
    for (int32_t i = 0; i < candidates->count; i += SIMD_LANES) {
        Vector behind = vector_load(candidates->logits + i) - candidates->best;
        Vector weights = vector_exp(behind / temperature);
        vector_store(candidates->weights + i,
                     vector_select(weights >= min_p, weights, vector_of(0)));
    }
}

typedef enum {
    MEASURE_COUNT,
    MEASURE_WEIGHT,
} Measure;

// Of the tokens in the chunk from `first` whose logit is at least `least`.
SIMD_INLINE float measure_chunk(const Candidates *candidates, Measure measure, float least,
                                int32_t first) {
    Vector sums = {0};
    for (int32_t i = first; i < first + CPU_SAMPLING_CHUNK; i += SIMD_LANES) {
        Vector each =
            measure == MEASURE_COUNT ? vector_of(1) : vector_load(candidates->weights + i);
        sums += vector_select(vector_load(candidates->logits + i) >= least, each, vector_of(0));
    }
    return vector_sum(sums);
}

SIMD_FUNCTION double measure_from(const Candidates *candidates, Measure measure, float least) {
    double sum = 0;
    for (int32_t first = 0; first < candidates->count; first += CPU_SAMPLING_CHUNK) {
        sum += measure_chunk(candidates, measure, least, first);
    }
    return sum;
}

SIMD_INLINE double total_weight(const Candidates *candidates) {
    return measure_from(candidates, MEASURE_WEIGHT, -FLT_MAX);
}

// Numbers the floats in their order, with 0 for zero.
SIMD_INLINE float float_at(int64_t rank) {
    uint32_t bits = rank < 0 ? 0x80000000u | (uint32_t)-rank : (uint32_t)rank;
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Takes the weight from all but the fewest best tokens that measure at least `goal`.
SIMD_FUNCTION void keep_best(const Candidates *candidates, Measure measure, double goal) {
    const int64_t infinity_rank = 0x7F800000;
    int64_t reaches = 1 - infinity_rank;
    int64_t falls_short = infinity_rank;
    double kept = 0; // What the tokens from `falls_short` up measure.
    while (reaches + 1 < falls_short) {
        int64_t middle = reaches + (falls_short - reaches) / 2;
        double size = measure_from(candidates, measure, float_at(middle));
        if (size >= goal) {
            reaches = middle;
        } else {
            falls_short = middle;
            kept = size;
        }
    }
    float edge = float_at(reaches);
    for (int32_t token = 0; token < candidates->count; token++) {
        float logit = candidates->logits[token];
        if (logit == edge && kept < goal) {
            kept += measure == MEASURE_COUNT ? 1 : candidates->weights[token];
        } else if (logit <= edge) {
            candidates->weights[token] = 0;
        }
    }
}

// Skips whole chunks, and then walks the one in which the running sum passes the goal.
SIMD_FUNCTION int32_t draw(const Candidates *candidates, double uniform) {
    double goal = uniform * total_weight(candidates);
    double sum = 0;
    int32_t first = 0;
    for (; first + CPU_SAMPLING_CHUNK < candidates->count; first += CPU_SAMPLING_CHUNK) {
        float chunk = measure_chunk(candidates, MEASURE_WEIGHT, -FLT_MAX, first);
        if (sum + chunk > goal) {
            break;
        }
        sum += chunk;
    }
    int32_t chosen = 0;
    for (int32_t token = first; token < first + CPU_SAMPLING_CHUNK && sum <= goal; token++) {
        if (candidates->weights[token] > 0) {
            chosen = token;
            sum += candidates->weights[token];
        }
    }
    return chosen;
}

SIMD_FUNCTION int32_t first_best(const Candidates *candidates) {
    int32_t token = 0;
    while (measure_chunk(candidates, MEASURE_COUNT, candidates->best, token) == 0) {
        token += CPU_SAMPLING_CHUNK;
    }
    while (candidates->logits[token] < candidates->best) {
        token++;
    }
    return token;
}

SIMD_FUNCTION void apply_mask(float *logits, const uint32_t *mask, int32_t vocabulary) {
    Words lane_bits = ((Words){0} + 1) << (Words)vector_count_from(0);
    for (int32_t i = 0; i < vocabulary; i += SIMD_LANES) {
        Mask is_allowed = (lane_bits & mask[i / 32] >> i % 32) != 0;
        vector_store(logits + i,
                     vector_select(is_allowed, vector_load(logits + i), vector_of(-INFINITY)));
    }
}

SIMD_FUNCTION void adjust_logits(const Host *host, const StepSample *sample,
                                 Candidates *candidates) {
    float *logits = candidates->logits;
    for (int32_t i = 0; i < sample->bias_count; i++) {
        TokenBias entry = host->biases[sample->first_bias + i];
        logits[entry.token] = finite_logit(logits[entry.token] + entry.bias);
    }
    const uint32_t *history = host_history(host, sample->slot);
    int32_t penalized =
        sampling_has_penalties(&sample->sampling) ? host->base.limits.vocabulary : 0;
    for (int32_t token = 0; token < penalized; token++) {
        if (history[token] != 0) {
            logits[token] =
                finite_logit(sampling_penalize(&sample->sampling, logits[token], history[token]));
        }
    }
    for (int32_t i = 0; i < sample->ban_count; i++) {
        logits[host->bans[sample->first_ban + i]] = -INFINITY;
    }
    if (sample->has_mask) {
        apply_mask(logits, host_mask(host, sample), host->base.limits.vocabulary);
    }
    if (sample->bias_count > 0 || penalized > 0 || sample->ban_count > 0 || sample->has_mask) {
        find_best(candidates);
    }
}

SIMD_FUNCTION int32_t choose(const Host *host, const StepSample *sample, Candidates *candidates) {
    const Sampling *sampling = &sample->sampling;
    adjust_logits(host, sample, candidates);
    if (sampling->temperature == 0 || sampling->top_p == 0) {
        return first_best(candidates);
    }
    weigh(candidates, sampling->temperature, sampling->min_p);
    if (sampling->top_k > 0 && sampling->top_k < host->base.limits.vocabulary) {
        keep_best(candidates, MEASURE_COUNT, sampling->top_k);
    }
    if (sampling->top_p < 1) {
        keep_best(candidates, MEASURE_WEIGHT, sampling->top_p * total_weight(candidates));
    }
    return draw(candidates, sampling_uniform(sampling->seed, sample->output_index));
}

// Fills `top` with the `count` best tokens and, for now, their logits.
SIMD_FUNCTION void rank_top(const Candidates *candidates, int32_t count, TokenLogprob *top) {
    for (int32_t i = 0; i < count; i++) {
        top[i] = (TokenLogprob){0, -INFINITY};
    }
    for (int32_t token = 0; count > 0 && token < candidates->count; token++) {
        float logit = candidates->logits[token];
        for (int32_t place = count - 1; place >= 0 && logit > top[place].logprob; place--) {
            if (place + 1 < count) {
                top[place + 1] = top[place];
            }
            top[place] = (TokenLogprob){token, logit};
        }
    }
}

SIMD_FUNCTION int32_t rank_of(const Candidates *candidates, int32_t token) {
    const float *logits = candidates->logits;
    int32_t rank = 1;
    for (int32_t other = 0; other < candidates->count; other++) {
        rank += other < token ? logits[other] >= logits[token] : logits[other] > logits[token];
    }
    return rank;
}

SIMD_INLINE float logprob_of(float logit, float best, double log_total) {
    return (float)fmax((double)logit - best - log_total, STEP_LOGPROB_FLOOR);
}

SIMD_FUNCTION void sample_task(void *context, int32_t item, int32_t thread) {
    const CpuSampling *job = context;
    const Host *host = job->host;
    const StepSample *sample = &host->samples[job->first + item];
    if (sample->round != job->round) {
        return;
    }
    const float *logits = job->logits + (size_t)item * host->base.limits.vocabulary;
    float *scratch = job->scratch + (size_t)thread * 2 * job->padded_vocabulary;
    Candidates candidates = {scratch, scratch + job->padded_vocabulary, job->padded_vocabulary, 0};
    fill_candidates(&candidates, logits, host->base.limits.vocabulary);

    StepResult result = {.chosen.token = sample->scored_token, .is_nan = isnan(logits[0])};
    float best = candidates.best;
    double log_total = 0;
    if (sample->top_logprobs >= 0) {
        weigh(&candidates, 1, 0);
        log_total = log(total_weight(&candidates));
        rank_top(&candidates, sample->top_logprobs, result.top);
    }
    if (sample->scored_token == STEP_NO_TOKEN) {
        result.chosen.token = choose(host, sample, &candidates);
        host_record_choice(host, sample, result.chosen.token);
    } else if (sample->top_logprobs >= 0) {
        result.rank = rank_of(&candidates, sample->scored_token);
    }
    if (sample->top_logprobs >= 0) {
        float logit = finite_logit(logits[result.chosen.token]);
        result.chosen.logprob = logprob_of(logit, best, log_total);
    }
    for (int32_t i = 0; i < sample->top_logprobs; i++) {
        result.top[i].logprob = logprob_of(result.top[i].logprob, best, log_total);
    }
    host->results[job->first + item] = result;
}
