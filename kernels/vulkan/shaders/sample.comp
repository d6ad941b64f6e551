// Chooses a token as batch.h says, and finds the logprobs, with no sort. A token's rank is one
// integer, so top-k and top-p each come to a least rank, which a radix search finds. Weights are
// integers too, so no sum depends on its order.
//
// Grid: [sample]
#version 460
#include "common.glsl"

ARGUMENTS(SampleArguments);

const uint IN_PROMPT = 0x80000000u;
const uint TOKEN_MASK = 0xFFFFFF;
const int RANK_BITS = 56;
const int DIGITS = 256;
const float LOGPROB_FLOOR = -9999;
#define MINUS_INFINITY uintBitsToFloat(0xFF800000u)

struct TokenValue {
    int token;
    float value;
};

struct StepResult {
    TokenValue chosen;
    TokenValue top[20];
    int rank;
    int flags; // A byte for is_accepted, and then one for is_nan.
};

ARRAY(Samples, ShaderSample, 4);
ARRAY(Biases, TokenValue, 4);
ARRAY(Results, StepResult, 4);

shared uint64_t subgroup_integers[SUBGROUPS];
DEFINE_REDUCTION(workgroup_total, uint64_t, subgroup_integers, subgroupAdd, ADD)
DEFINE_REDUCTION(workgroup_highest, uint64_t, subgroup_integers, subgroupMax, max)

shared uint masses[2 * DIGITS]; // The low and the high word of each digit's.
shared uint64_t found;

ShaderSample own;
Floats logits;    // The model's, or the adjusted ones.
bool is_adjusted; // They are then finite already, but for those that are ruled out.
float best;       // Of them.
uint64_t least;   // The rank below which no token is kept.

// Several loads are on their way at once, since one workgroup has the whole vocabulary.
#define EACH_LOGIT(token, logit, begin, end, lane, lanes, statement)           \
    for (int first = (begin) + (lane); first < (end); first += UNROLL * (lanes)) { \
        float held[UNROLL];                                                    \
        UNROLLED(i, UNROLL) {                                                  \
            held[i] = logits.at[min(first + i * (lanes), (end) - 1)];          \
        }                                                                      \
        UNROLLED(i, UNROLL) if (first + i * (lanes) < (end)) {                 \
            int token = first + i * (lanes);                                   \
            float logit = is_adjusted ? held[i] : make_finite(held[i]);        \
            statement;                                                         \
        }                                                                      \
    }
#define EVERY_LOGIT(token, logit, statement) \
    EACH_LOGIT(token, logit, 0, a.vocabulary, THREAD, THREADS, statement)

float make_finite(float logit) {
    return is_nan(logit) ? -FLOAT_MAX : clamp(logit, -FLOAT_MAX, FLOAT_MAX);
}

uint64_t rank_of(int token, float logit) {
    uint bits = floatBitsToUint(logit);
    return uint64_t(bits > 0x80000000u ? ~bits : bits | 0x80000000u) << 24 | TOKEN_MASK - token;
}

TokenValue ranked(uint64_t rank) {
    uint bits = uint(rank >> 24);
    return TokenValue(int(TOKEN_MASK - (uint(rank) & TOKEN_MASK)),
                      uintBitsToFloat(bits >= 0x80000000u ? bits ^ 0x80000000u : ~bits));
}

uint64_t highest_below(uint64_t bound) {
    uint64_t highest = 0;
    EVERY_LOGIT(token, logit, {
        uint64_t rank = rank_of(token, logit);
        highest = rank < bound ? max(highest, rank) : highest;
    })
    return workgroup_highest(highest);
}

// The best token's is 2 ** 31.
uint weight_of(int token, float logit) {
    float weight = logit == best ? 1 : exp((logit - best) / own.temperature);
    return weight >= own.min_p && rank_of(token, logit) >= least ? uint(weight * 2147483648.0 + 0.5) : 0;
}

// The highest rank that, with those above it, has `goal` in weight, or else in number.
uint64_t find_rank(uint64_t goal, bool is_weighed) {
    uint64_t prefix = 0;
    for (int shift = RANK_BITS - 8; shift >= 0; shift -= 8) {
        SHARED_OUT(i, 2 * DIGITS) {
            masses[i] = 0;
        }
        barrier();
        EVERY_LOGIT(token, logit, {
            uint64_t digits = rank_of(token, logit) >> shift;
            uint mass = digits >> 8 != prefix ? 0 : is_weighed ? weight_of(token, logit) : 1;
            uint digit = uint(digits) % DIGITS;
            if (mass > 0 && atomicAdd(masses[2 * digit], mass) > ~mass) {
                atomicAdd(masses[2 * digit + 1], 1);
            }
        })
        barrier();
        if (THREAD == 0) {
            int digit = DIGITS - 1;
            for (; digit > 0; digit--) {
                uint64_t mass = packUint2x32(uvec2(masses[2 * digit], masses[2 * digit + 1]));
                if (mass >= goal) {
                    break;
                }
                goal -= mass;
            }
            found = prefix << 8 | uint(digit);
        }
        barrier();
        prefix = found;
    }
    return prefix;
}

// Cuts the tokens from `begin` to `end` into a run for each subgroup, and returns the weight of all.
uint64_t weigh_runs(int begin, int end, int run) {
    int run_begin = begin + int(gl_SubgroupID) * run;
    uint64_t sum = 0;
    EACH_LOGIT(token, logit, run_begin, min(run_begin + run, end), int(gl_SubgroupInvocationID),
               SUBGROUP_SIZE, sum += weight_of(token, logit))
    return workgroup_total(sum);
}

// `share` is in units of 2 ** -32.
uint64_t share_of(uint64_t total, uint share) {
    return (total >> 32) * share + ((total & 0xFFFFFFFFUL) * share >> 32);
}

int draw() {
    int run = divide_up(a.vocabulary, SUBGROUPS);
    least = 0;
    if (own.top_k > 0 && own.top_k < a.vocabulary) {
        least = find_rank(own.top_k, false);
    }
    if (own.top_p < 1) {
        uint64_t goal = share_of(weigh_runs(0, a.vocabulary, run), uint(own.top_p * 4294967296.0));
        least = find_rank(max(goal, 1UL), true);
    }
    // The run in which the running sum passes the goal is cut up in its turn.
    uint64_t goal = share_of(weigh_runs(0, a.vocabulary, run), own.draw);
    int begin = 0;
    for (int end = a.vocabulary;; weigh_runs(begin, end, run)) {
        for (int i = 0; begin + run < end && subgroup_integers[i] <= goal; i++) {
            goal -= subgroup_integers[i];
            begin += run;
        }
        if (run == 1) {
            return begin;
        }
        end = min(begin + run, end);
        run = divide_up(run, SUBGROUPS);
    }
}

float penalize(float logit, uint history) {
    uint count = history & ~IN_PROMPT;
    if (history != 0) {
        logit = logit > 0 ? logit / own.repetition_penalty : logit * own.repetition_penalty;
    }
    return count > 0 ? logit - (own.presence_penalty + own.frequency_penalty * count) : logit;
}

void adjust(Words history) {
    Floats adjusted = Floats(row_at(a.adjusted, GROUP.x, 4 * a.vocabulary));
    Words mask = Words(row_at(a.masks, max(own.mask, 0), 4 * divide_up(a.vocabulary, 32)));
    EVERY_LOGIT(token, logit, adjusted.at[token] = logit)
    workgroup_fence();
    SHARED_OUT(i, own.bias_count) {
        TokenValue bias = Biases(a.biases).at[own.first_bias + i];
        adjusted.at[bias.token] += bias.value;
    }
    workgroup_fence();
    logits = adjusted;
    EVERY_LOGIT(token, logit, {
        logit = own.has_penalties != 0 ? make_finite(penalize(logit, history.at[token])) : logit;
        bool is_allowed = own.mask < 0 || (mask.at[token / 32] >> token % 32 & 1) != 0;
        adjusted.at[token] = is_allowed ? logit : MINUS_INFINITY;
    })
    workgroup_fence();
    SHARED_OUT(i, own.ban_count) {
        adjusted.at[Ints(a.bans).at[own.first_ban + i]] = MINUS_INFINITY;
    }
    workgroup_fence();
    is_adjusted = true;
}

int choose() {
    Words history = Words(row_at(a.histories, own.slot, 4 * a.vocabulary));
    if (own.has_penalties != 0 || own.mask >= 0 || own.ban_count + own.bias_count > 0) {
        adjust(history);
    }
    TokenValue likeliest = ranked(highest_below(~0UL));
    best = likeliest.value;
    int token = own.temperature == 0 ? likeliest.token : draw();
    if (THREAD == 0) {
        Ints(a.last_tokens).at[own.slot] = token;
        if (own.has_penalties != 0) {
            history.at[token]++;
        }
    }
    return token;
}

float logprob_of(float logit, float log_total) {
    precise float below = logit - best;
    return max(below - log_total, LOGPROB_FLOOR);
}

void report_logprobs(Results result, int chosen) {
    float chosen_logit = make_finite(logits.at[chosen]);
    uint64_t rank = highest_below(~0UL);
    best = ranked(rank).value;
    float total = 0;
    uint above = 0;
    EVERY_LOGIT(token, logit, {
        total += exp(logit - best);
        above += uint(rank_of(token, logit) > rank_of(chosen, chosen_logit));
    })
    float log_total = max(log(workgroup_sum(total)), 0);
    above = uint(workgroup_total(above));
    if (THREAD == 0) {
        result.at[0].chosen.value = logprob_of(chosen_logit, log_total);
        result.at[0].rank = int(above) + 1;
    }
    for (int i = 0; i < min(own.top_logprobs, a.vocabulary); i++) {
        rank = i > 0 ? highest_below(rank) : rank;
        if (THREAD == 0) {
            result.at[0].top[i] = TokenValue(ranked(rank).token, logprob_of(ranked(rank).value, log_total));
        }
    }
}

void main() {
    own = Samples(a.samples).at[GROUP.x];
    Floats model = Floats(row_at(a.logits, GROUP.x, 4 * a.vocabulary));
    Results result = Results(row_at(a.results, GROUP.x, 22 * 8));
    logits = model;
    is_adjusted = false;
    int token = own.scored_token < 0 ? choose() : own.scored_token;
    if (THREAD == 0) {
        result.at[0].chosen = TokenValue(token, 0);
        result.at[0].rank = 0;
        result.at[0].flags = int(is_nan(model.at[0])) << 8;
    }
    if (own.top_logprobs >= 0) {
        logits = model;
        is_adjusted = false;
        report_logprobs(result, token);
    }
}
