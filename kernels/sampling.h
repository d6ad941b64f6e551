// The arithmetic of sampling that every backend shares, as C that CUDA can also compile.
#pragma once

#include <math.h>
#include <stdbool.h>

#include "kernels/batch.h"

#ifdef __CUDACC__
#define SAMPLING_FUNCTION static inline __host__ __device__
#else
#define SAMPLING_FUNCTION static inline
#endif

// A slot's history has one word a token: this bit, and below it the count in the output.
#define SAMPLING_IN_PROMPT 0x80000000u

// Into a history that is all zeros.
SAMPLING_FUNCTION void sampling_count_history(const int32_t *tokens, int32_t prompt_count,
                                              int32_t count, uint32_t *history) {
    for (int32_t i = 0; i < prompt_count; i++) {
        history[tokens[i]] = SAMPLING_IN_PROMPT;
    }
    for (int32_t i = prompt_count; i < count; i++) {
        history[tokens[i]]++;
    }
}

SAMPLING_FUNCTION bool sampling_has_penalties(const Sampling *sampling) {
    return sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 ||
           sampling->frequency_penalty != 0;
}

SAMPLING_FUNCTION float sampling_penalize(const Sampling *sampling, float logit, uint32_t history) {
    uint32_t count = history & ~SAMPLING_IN_PROMPT;
    if (history != 0) {
        float penalty = sampling->repetition_penalty;
        logit = logit > 0 ? logit / penalty : logit * penalty;
    }
    if (count > 0) {
        logit -= sampling->presence_penalty + sampling->frequency_penalty * (float)count;
    }
    return logit;
}

// SplitMix64's output function.
SAMPLING_FUNCTION uint64_t sampling_mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBu;
    return bits ^ (bits >> 31);
}

// The random number of one draw, in [0, 1). The token drawn is the first, in order of id, at which
// the running sum of the kept tokens' probabilities passes it.
SAMPLING_FUNCTION double sampling_uniform(uint64_t seed, int32_t output_index) {
    uint64_t counter = sampling_mix(seed) + 0x9E3779B97F4A7C15u * ((uint64_t)output_index + 1);
    return (double)(sampling_mix(counter) >> 11) * 0x1p-53;
}
