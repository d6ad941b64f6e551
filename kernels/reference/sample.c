// Sampling as step.h defines it: rank the whole vocabulary, and cut the ranking short.
#include <float.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/reference/operations.h"
#include "kernels/sampling.h"

typedef struct {
    int32_t token;
    float logit;
} Ranked;

// NaN becomes the least number, which still ranks above a ban.
static float make_finite(float logit) {
    return fminf(fmaxf(logit, -FLT_MAX), FLT_MAX);
}

static int compare_ranks(const void *left_item, const void *right_item) {
    const Ranked *left = left_item;
    const Ranked *right = right_item;
    if (left->logit != right->logit) {
        return left->logit > right->logit ? -1 : 1;
    }
    return left->token - right->token;
}

static Ranked *rank(const float *logits, int32_t vocabulary) {
    Ranked *ranking = memory_allocate((size_t)vocabulary, sizeof *ranking);
    for (int32_t token = 0; token < vocabulary; token++) {
        ranking[token] = (Ranked){token, logits[token]};
    }
    qsort(ranking, (size_t)vocabulary, sizeof *ranking, compare_ranks);
    return ranking;
}

// Gives each token that the filters keep its weight, and returns the sum of those.
static double weigh(const Sampling *sampling, const Ranked *ranking, int32_t vocabulary,
                    double *weights) {
    int32_t count = sampling->top_k > 0 ? MIN(sampling->top_k, vocabulary) : vocabulary;
    double total = 0;
    for (int32_t i = 0; i < count; i++) {
        double weight = exp(((double)ranking[i].logit - ranking[0].logit) / sampling->temperature);
        weights[ranking[i].token] = weight >= sampling->min_p ? weight : 0;
        total += weights[ranking[i].token];
    }
    double kept = weights[ranking[0].token];
    for (int32_t i = 1; i < count; i++) {
        if (kept >= sampling->top_p * total) {
            weights[ranking[i].token] = 0;
        }
        kept += weights[ranking[i].token];
    }
    return kept;
}

static int32_t draw(const StepSample *sample, const Ranked *ranking, int32_t vocabulary) {
    double *weights = memory_allocate((size_t)vocabulary, sizeof *weights);
    double total = weigh(&sample->sampling, ranking, vocabulary, weights);
    double goal = total * sampling_uniform(sample->sampling.seed, sample->output_index);
    int32_t chosen = ranking[0].token;
    double sum = 0;
    for (int32_t token = 0; token < vocabulary && sum <= goal; token++) {
        if (weights[token] > 0) {
            chosen = token;
            sum += weights[token];
        }
    }
    free(weights);
    return chosen;
}

static int32_t choose(const Host *host, const StepSample *sample, const float *model_logits) {
    int32_t vocabulary = host->base.limits.vocabulary;
    const uint32_t *history = host_history(host, sample->slot);
    float *logits = memory_copy(model_logits, (size_t)vocabulary, sizeof *logits);
    for (int32_t i = 0; i < sample->bias_count; i++) {
        TokenBias entry = host->biases[sample->first_bias + i];
        logits[entry.token] = make_finite(logits[entry.token] + entry.bias);
    }
    for (int32_t token = 0; token < vocabulary; token++) {
        float logit = sampling_penalize(&sample->sampling, logits[token], history[token]);
        bool is_allowed = !sample->has_mask || STEP_MASK_ALLOWS(host_mask(host, sample), token);
        logits[token] = is_allowed ? make_finite(logit) : -INFINITY;
    }
    for (int32_t i = 0; i < sample->ban_count; i++) {
        logits[host->bans[sample->first_ban + i]] = -INFINITY;
    }
    Ranked *ranking = rank(logits, vocabulary);
    bool greedy = sample->sampling.temperature == 0;
    int32_t token = greedy ? ranking[0].token : draw(sample, ranking, vocabulary);
    free(ranking);
    free(logits);
    return token;
}

static float logprob(float logit, float best, double total) {
    return (float)fmax((double)logit - best - log(total), STEP_LOGPROB_FLOOR);
}

static void report_logprobs(const float *logits, int32_t vocabulary, int32_t top_count,
                            StepResult *result) {
    Ranked *ranking = rank(logits, vocabulary);
    float best = ranking[0].logit;
    double total = 0;
    for (int32_t token = 0; token < vocabulary; token++) {
        total += exp((double)logits[token] - best);
    }
    do {
        result->rank++;
    } while (ranking[result->rank - 1].token != result->chosen.token);
    result->chosen.logprob = logprob(logits[result->chosen.token], best, total);
    for (int32_t i = 0; i < MIN(top_count, vocabulary); i++) {
        result->top[i] = (TokenLogprob){ranking[i].token, logprob(ranking[i].logit, best, total)};
    }
    free(ranking);
}

void reference_sample(Instance *instance, int32_t first, int32_t count, View logits) {
    Host *host = (Host *)instance;
    int32_t vocabulary = host->base.limits.vocabulary;
    for (int32_t i = 0; i < count; i++) {
        const StepSample *sample = &host->samples[first + i];
        float *row = (float *)view_address(logits) + (size_t)i * vocabulary;
        StepResult *result = &host->results[first + i];
        *result = (StepResult){.chosen.token = sample->scored_token, .is_nan = isnan(row[0])};
        for (int32_t token = 0; token < vocabulary; token++) {
            row[token] = make_finite(row[token]);
        }
        if (sample->scored_token == STEP_NO_TOKEN) {
            result->chosen.token = choose(host, sample, row);
            host_record_choice(host, sample, result->chosen.token);
        }
        if (sample->top_logprobs >= 0) {
            report_logprobs(row, vocabulary, sample->top_logprobs, result);
        }
    }
}
