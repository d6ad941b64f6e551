#include "scheduler/draft_depth.h"

#include <stdbool.h>

#include "config/base/numbers.h"

enum {
    FIRST_RATE_WEIGHT = 2, // In drafts.
    REMEMBERED_DRAFTS = 25,
};

#define FIRST_RATE 0.6
#define TIMING_RATE 0.2
#define MOST_SURPRISE 1.5 // In a step's time, which is long when its graph is first recorded.
#define LEAST_COST 0.01
#define LEAST_GAIN 1.02 // The estimates are rough.
// Neither drafts nor plain steps can be judged without some of each. So much time goes to those
// that are thought to be the worse.
#define TRIAL_SHARE 0.005

DraftDepth draft_depth_create(int32_t weight_rows, double drafter_cost) {
    DraftDepth state = {.weight_rows = weight_rows};
    for (int32_t i = 0; i < DRAFT_DEPTH_MOST; i++) {
        state.rates[i] = FIRST_RATE;
        state.seen[i] = FIRST_RATE_WEIGHT;
    }
    for (int32_t i = 0; i < DRAFT_DEPTH_LOADS; i++) {
        state.loads[i].cost = drafter_cost + (double)(1 << i) / (weight_rows + (1 << i));
    }
    return state;
}

static DraftLoad *load_of(DraftDepth *state, int32_t decodes) {
    return &state->loads[MIN(31 - __builtin_clz(decodes), DRAFT_DEPTH_LOADS - 1)];
}

int32_t draft_depth_choose(DraftDepth *state, int32_t decodes, int32_t drafted, int32_t most) {
    DraftLoad *load = load_of(state, decodes);
    if (most <= 0 || load->unit_seconds == 0) {
        return 0;
    }
    int32_t best = 0;
    double best_speed = LEAST_GAIN;
    double chance = (double)drafted / decodes;
    double tokens = 1;
    for (int32_t depth = 1; depth <= MIN(most, DRAFT_DEPTH_MOST); depth++) {
        chance *= state->rates[depth - 1];
        tokens += chance;
        if (tokens / (1 + depth * load->cost) > best_speed) {
            best_speed = tokens / (1 + depth * load->cost);
            best = depth;
        }
    }
    bool is_trial = best == 0 ? load->since_draft * TRIAL_SHARE > load->cost
                              : load->since_plain * TRIAL_SHARE > 1 - 1 / best_speed;
    best = is_trial ? best == 0 : best;
    load->since_draft = best > 0 ? 0 : load->since_draft + 1;
    load->since_plain = best == 0 ? 0 : load->since_plain + 1;
    return best;
}

// The places beyond a draft are taken to be like its last.
void draft_depth_observe(DraftDepth *state, int32_t depth, int32_t accepted) {
    double *rates = state->rates;
    for (int32_t i = 0; i < MIN(MIN(depth, accepted + 1), DRAFT_DEPTH_MOST); i++) {
        state->seen[i] = MIN(state->seen[i] + 1, REMEMBERED_DRAFTS);
        rates[i] += ((i < accepted) - rates[i]) / state->seen[i];
    }
    for (int32_t i = depth; i < DRAFT_DEPTH_MOST; i++) {
        rates[i] += (rates[i - 1] - rates[i]) / REMEMBERED_DRAFTS;
    }
}

void draft_depth_time(DraftDepth *state, int32_t decodes, int32_t depth, double seconds) {
    DraftLoad *load = load_of(state, decodes);
    double unit = seconds / (state->weight_rows + decodes);
    double usual = load->unit_seconds;
    if (depth == 0) {
        // Nothing makes a step quicker than it is, so a short one is believed at once.
        load->unit_seconds = usual == 0 || unit * MOST_SURPRISE < usual
                                 ? unit
                                 : usual + TIMING_RATE * (MIN(unit, MOST_SURPRISE * usual) - usual);
    } else if (usual > 0) {
        double steps = MIN(unit / usual, MOST_SURPRISE * (1 + depth * load->cost));
        load->cost += TIMING_RATE * (MAX((steps - 1) / depth, LEAST_COST) - load->cost);
    }
}
