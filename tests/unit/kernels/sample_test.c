// The sampler, on logits that the test uploads: against results known beforehand, which hold the
// reference too, and then against the reference.
#include <math.h>

#include "tests/unit/kernels/rig.h"

enum {
    ROWS = 64,
    FEW = 8,
    SMALL_VOCABULARY = 1003,
};

// The ids of the few tokens that have a chance, where the results are known beforehand.
static const int32_t few[FEW] = {0, 15, 16, 255, 256, 700, 1001, 1002};

typedef struct {
    Rig *rig;
    View view;
    int32_t vocabulary;
    float *logits;   // [ROWS][vocabulary]
    uint32_t *masks; // [ROWS][STEP_MASK_WORDS]
    int32_t mask_count;
    Batch batch;
} Sampler;

static Sampler *sampler_create(Rig *rig, int32_t vocabulary) {
    rig_prepare(rig, (StepLimits){.vocabulary = vocabulary, .sequences = ROWS}, 1, 1);
    Sampler *sampler = memory_allocate(1, sizeof *sampler);
    sampler->rig = rig;
    sampler->view = rig_allocate(rig, FORMAT_F32, (size_t)ROWS * vocabulary);
    sampler->vocabulary = vocabulary;
    sampler->logits = memory_allocate((size_t)ROWS * vocabulary, sizeof(float));
    sampler->masks = memory_allocate(ROWS * STEP_MASK_WORDS(vocabulary), sizeof(uint32_t));
    return sampler;
}

static void sampler_free(Sampler *sampler) {
    free(sampler->logits);
    free(sampler->masks);
    free(sampler);
}

static float *logits_of(const Sampler *sampler, int32_t row) {
    return sampler->logits + (size_t)row * sampler->vocabulary;
}

// Adds a row in which the few have these logits, and every other token has `rest`.
static StepSample *add_row(Sampler *sampler, const float logits[FEW], float rest) {
    int32_t row = sampler->batch.step.sample_count;
    for (int32_t token = 0; token < sampler->vocabulary; token++) {
        logits_of(sampler, row)[token] = rest;
    }
    for (int32_t i = 0; logits != NULL && i < FEW; i++) {
        logits_of(sampler, row)[few[i]] = logits[i];
    }
    rig_add_rows(sampler->rig, &sampler->batch, 1);
    return batch_add_sample(&sampler->batch, row);
}

static void ban(Sampler *sampler, StepSample *sample, int32_t token) {
    StepBatch *step = &sampler->batch.step;
    sample->first_ban = step->ban_count - sample->ban_count++;
    sampler->batch.bans[step->ban_count++] = token;
}

static void bias(Sampler *sampler, StepSample *sample, int32_t token, float amount) {
    StepBatch *step = &sampler->batch.step;
    sample->first_bias = step->bias_count - sample->bias_count++;
    sampler->batch.biases[step->bias_count++] = (TokenBias){token, amount};
}

// Gives the sample a mask if it has none, and adds the token to it.
static void allow(Sampler *sampler, StepSample *sample, int32_t token) {
    if (!sample->has_mask) {
        sample->has_mask = true;
        sample->mask_index = sampler->mask_count++;
    }
    uint32_t *mask = sampler->masks + sample->mask_index * STEP_MASK_WORDS(sampler->vocabulary);
    mask[token / 32] |= 1u << token % 32;
}

// Samples the batch last planned, in two slices.
static const StepResult *sample_planned(Sampler *sampler) {
    Rig *rig = sampler->rig;
    int32_t count = sampler->batch.step.sample_count;
    int32_t ends[] = {count / 3, count};
    if (sampler->mask_count > 0) {
        op_set_masks(rig->instance, sampler->masks, sampler->mask_count);
    }
    for (int32_t i = 0, first = 0; i < 2; first = ends[i++]) {
        if (ends[i] > first) {
            rig_upload(rig, sampler->view, FORMAT_F32, logits_of(sampler, first),
                       (size_t)(ends[i] - first) * sampler->vocabulary);
            op_sample(rig->instance, first, ends[i] - first, sampler->view);
        }
    }
    return rig_finish(rig);
}

static const StepResult *sample_all(Sampler *sampler) {
    rig_plan(sampler->rig, &sampler->batch);
    return sample_planned(sampler);
}

static void expect_token(const Rig *rig, const char *what, int32_t got, int32_t wanted) {
    cr_expect(got == wanted, "%s: %s: token %d, not %d", rig->label, what, got, wanted);
}

static void ties_and_bans(Rig *rig, const void *unused) {
    static const float logits[FEW] = {1, 2, 3, 1, 3, 2, 3, 1};
    (void)unused;
    Sampler *sampler = sampler_create(rig, SMALL_VOCABULARY);
    add_row(sampler, logits, 0)->top_logprobs = 6;
    add_row(sampler, NULL, -2);
    add_row(sampler, (float[FEW]){-0.0f, 0, 0, 0, 0, 0, 0, 0}, -1);
    ban(sampler, add_row(sampler, logits, 0), few[2]);
    StepSample *sample = add_row(sampler, logits, 0);
    sample->sampling.temperature = 1e6f;
    sample->sampling.top_k = 1;
    ban(sampler, sample, few[4]);
    ban(sampler, sample, few[2]);
    add_row(sampler, (float[FEW]){1, 2, 3, 4, 5, 6, 7, 8}, 0)->sampling.temperature = 1e-30f;
    const int32_t ranking[] = {few[2], few[4], few[6], few[1], few[5], few[0]};
    for (size_t i = 0; i < COUNT_OF(ranking); i += 2) {
        sample = add_row(sampler, logits, 0);
        sample->scored_token = ranking[i];
        sample->top_logprobs = 0;
    }

    const StepResult *results = sample_all(sampler);
    const int32_t wanted[] = {few[2], 0, 0, few[4], few[6], few[7]};
    for (size_t row = 0; row < COUNT_OF(wanted); row++) {
        expect_token(rig, "choice", results[row].chosen.token, wanted[row]);
    }
    for (int32_t i = 0; i < (int32_t)COUNT_OF(ranking); i += 2) {
        int32_t rank = results[COUNT_OF(wanted) + i / 2].rank;
        cr_expect(rank == i + 1, "%s: rank %d, not %d", rig->label, rank, i + 1);
    }
    for (size_t i = 0; i < COUNT_OF(ranking); i++) {
        expect_token(rig, "ranking", results[0].top[i].token, ranking[i]);
    }
    double logprob = 3 - log(3 * exp(3) + 2 * exp(2) + 3 * exp(1) + SMALL_VOCABULARY - FEW);
    cr_expect_float_eq(results[0].chosen.logprob, logprob, 1e-5, "%s: logprob", rig->label);
    sampler_free(sampler);
}

Test(sample, ties_go_to_the_lowest_id_that_is_not_banned) {
    rig_run(ties_and_bans, NULL, "ties");
}

static void masks_and_biases(Rig *rig, const void *unused) {
    static const float logits[FEW] = {1, 2, 3, 4, 5, 6, 7, 8};
    (void)unused;
    Sampler *sampler = sampler_create(rig, SMALL_VOCABULARY);
    StepSample *sample = add_row(sampler, logits, 0);
    sample->top_logprobs = 1;
    bias(sampler, sample, few[1], 6.5f);
    sample = add_row(sampler, logits, 0); // No bias gets a token past a mask or a ban.
    bias(sampler, sample, few[5], 100);
    bias(sampler, sample, few[4], 100);
    ban(sampler, sample, few[4]);
    for (int32_t i = 2; i <= 4; i++) {
        allow(sampler, sample, few[i]);
    }
    add_row(sampler, logits, 0);
    sample = add_row(sampler, logits, -INFINITY); // The one token allowed has no chance.
    sample->sampling.temperature = 1;
    sample->sampling.top_p = 0.5f;
    allow(sampler, sample, 999);
    sample = add_row(sampler, logits, 0); // A bias for every token.
    for (int32_t token = 0; token < SMALL_VOCABULARY; token++) {
        bias(sampler, sample, token, token == 998 ? 0 : -100);
    }

    const StepResult *results = sample_all(sampler);
    const int32_t wanted[] = {few[1], few[3], few[7], 999, 998};
    for (size_t row = 0; row < COUNT_OF(wanted); row++) {
        expect_token(rig, "choice", results[row].chosen.token, wanted[row]);
    }
    expect_token(rig, "likeliest", results[0].top[0].token, few[7]);
    cr_expect_float_eq(results[0].chosen.logprob, results[0].top[0].logprob - 6, 1e-5, "%s",
                       rig->label);
    sampler_free(sampler);
}

Test(sample, masks_and_biases_change_the_choice_but_not_the_logprobs) {
    rig_run(masks_and_biases, NULL, "masks and biases");
}

static void penalties(Rig *rig, const void *unused) {
    enum {
        STEPS = 4
    };
    static const float positive[FEW] = {8, 7.25f, 6.5f, 5, 0, 0, 0, 0};
    static const float negative[FEW] = {-1, -1.25f, -1.5f, -1.75f, -9, -9, -9, -9};
    static const struct {
        const float *logits;
        float repetition, presence, frequency;
        int32_t choices[STEPS]; // After a prompt of few[0], and an output of few[1] twice.
    } cases[] = {
        {positive, 2, 0, 0, {2, 3, 0, 0}},  {negative, 2, 0, 0, {2, 3, 0, 0}},
        {positive, 1, 2, 0, {0, 2, 0, 0}},  {positive, 1, 0, 1.25f, {0, 0, 2, 0}},
        {positive, 1, 0, -1, {1, 1, 1, 1}},
    };
    (void)unused;
    Sampler *sampler = sampler_create(rig, SMALL_VOCABULARY);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        StepSample *sample = add_row(sampler, cases[i].logits, -50);
        sample->slot = ROWS - 1 - (int32_t)i;
        sample->sampling.repetition_penalty = cases[i].repetition;
        sample->sampling.presence_penalty = cases[i].presence;
        sample->sampling.frequency_penalty = cases[i].frequency;
    }
    // The second round finds the slots used.
    for (int32_t step = 0; step < 2 * STEPS; step++) {
        rig_plan(rig, &sampler->batch);
        for (size_t i = 0; step % STEPS == 0 && i < COUNT_OF(cases); i++) {
            int32_t history[] = {few[0], few[0], few[1], few[1]};
            op_set_history(rig->instance, sampler->batch.samples[i].slot, history, 2, 4);
        }
        const StepResult *results = sample_planned(sampler);
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            int32_t wanted = few[cases[i].choices[step % STEPS]];
            cr_expect(results[i].chosen.token == wanted, "%s: case %zu, step %d: token %d, not %d",
                      rig->label, i, step, results[i].chosen.token, wanted);
        }
    }
    sampler_free(sampler);
}

Test(sample, penalties_follow_the_history) {
    rig_run(penalties, NULL, "penalties");
}

typedef struct {
    const char *name;
    Sampling sampling;
    float weights[FEW]; // To which the chances of the few should be proportional.
} Filter;

static void frequencies(Rig *rig, const void *argument) {
    enum {
        STEPS = 32,
        DRAWS = STEPS * ROWS
    };
    static const float weights[FEW] = {2, 8, 1, 4, 4, 16, 4, 1}; // They sum to 40.
    const Filter *filter = argument;
    Sampler *sampler = sampler_create(rig, SMALL_VOCABULARY);
    float logits[FEW];
    double total = 0;
    for (int32_t i = 0; i < FEW; i++) {
        logits[i] = logf(weights[i]) - 1;
        total += filter->weights[i];
    }
    for (int32_t row = 0; row < ROWS; row++) {
        Sampling *sampling = &add_row(sampler, logits, -100)->sampling;
        *sampling = filter->sampling;
        sampling->repetition_penalty = 1;
        sampling->seed = row;
    }
    int32_t counts[SMALL_VOCABULARY] = {0};
    for (int32_t step = 0; step < STEPS; step++) {
        const StepResult *results = sample_all(sampler);
        for (int32_t row = 0; row < ROWS; row++) {
            cr_assert((uint32_t)results[row].chosen.token < SMALL_VOCABULARY, "%s", rig->label);
            counts[results[row].chosen.token]++;
            sampler->batch.samples[row].output_index++;
        }
    }
    int32_t among_few = 0;
    for (int32_t i = 0; i < FEW; i++) {
        double chance = filter->weights[i] / total;
        double deviation = sqrt(DRAWS * chance * (1 - chance));
        cr_expect(fabs(counts[few[i]] - DRAWS * chance) <= 4 * deviation,
                  "%s: token %d came %d times, not about %.0f", rig->label, few[i], counts[few[i]],
                  DRAWS * chance);
        among_few += counts[few[i]];
    }
    cr_expect(among_few == DRAWS, "%s: drew tokens that have no chance", rig->label);
    sampler_free(sampler);
}

Test(sample, frequencies_match_the_filtered_distribution) {
    static const Filter filters[] = {
        {"plain", {.temperature = 1, .top_p = 1}, {2, 8, 1, 4, 4, 16, 4, 1}},
        {"cold", {.temperature = 0.5f, .top_p = 1}, {4, 64, 1, 16, 16, 256, 16, 1}},
        {"top-k in a tie", {.temperature = 1, .top_p = 1, .top_k = 4}, {0, 8, 0, 4, 4, 16, 0, 0}},
        {"top-k of all", {.temperature = 1, .top_p = 1, .top_k = 5000}, {2, 8, 1, 4, 4, 16, 4, 1}},
        {"top-p in a tie", {.temperature = 1, .top_p = 0.65f}, {0, 8, 0, 4, 0, 16, 0, 0}},
        {"tiny top-p", {.temperature = 1, .top_p = 1e-9f}, {0, 0, 0, 0, 0, 1, 0, 0}},
        {"min-p", {.temperature = 1, .top_p = 1, .min_p = 0.2f}, {0, 8, 0, 4, 4, 16, 4, 0}},
        {"min-p of 1", {.temperature = 1, .top_p = 1, .min_p = 1}, {0, 0, 0, 0, 0, 1, 0, 0}},
        {"cold min-p", {.temperature = 0.5f, .top_p = 1, .min_p = 0.2f}, {0, 1, 0, 0, 0, 4, 0, 0}},
        {"top-k, top-p", {.temperature = 1, .top_p = 0.8f, .top_k = 3}, {0, 1, 0, 0, 0, 2, 0, 0}},
        {"min-p, top-p",
         {.temperature = 1, .top_p = 0.65f, .min_p = 0.2f},
         {0, 1, 0, 0, 0, 2, 0, 0}},
    };
    for (size_t i = 0; i < COUNT_OF(filters); i++) {
        rig_run(frequencies, &filters[i], "%s", filters[i].name);
    }
}

static void expect_sane(const Rig *rig, int32_t row, TokenLogprob entry) {
    cr_expect(entry.token >= 0 && entry.token < SMALL_VOCABULARY &&
                  entry.logprob >= STEP_LOGPROB_FLOOR && entry.logprob <= 0,
              "%s: row %d: token %d with logprob %g", rig->label, row, entry.token, entry.logprob);
}

static void broken_logits(Rig *rig, const void *unused) {
    static const float kinds[] = {NAN, INFINITY, -INFINITY, 0};
    (void)unused;
    Sampler *sampler = sampler_create(rig, SMALL_VOCABULARY);
    for (int32_t row = 0; row < ROWS; row++) {
        float odd = kinds[row % 4];
        float logits[FEW] = {odd, odd, odd, odd, odd, odd, odd, odd};
        StepSample *sample = add_row(sampler, logits, kinds[row / 4 % 4]);
        int32_t mode = row / 16;
        sample->top_logprobs = STEP_MAX_TOP_LOGPROBS;
        sample->sampling.temperature = mode > 0 ? 0.7f : 0;
        sample->sampling.top_p = mode == 2 ? 0.9f : 1;
        sample->sampling.top_k = mode == 3 ? 40 : 0;
        if (mode % 2 == 1) {
            bias(sampler, sample, 0, 1);
            ban(sampler, sample, 0);
        }
    }
    const StepResult *results = sample_all(sampler);
    for (int32_t row = 0; row < ROWS; row++) {
        cr_expect_eq(results[row].is_nan, row % 4 == 0, "%s: row %d", rig->label, row);
        expect_sane(rig, row, results[row].chosen);
        for (int32_t i = 0; i < STEP_MAX_TOP_LOGPROBS; i++) {
            expect_sane(rig, row, results[row].top[i]);
        }
    }
    sampler_free(sampler);
}

Test(sample, logits_that_are_not_finite_give_results_in_range) {
    rig_run(broken_logits, NULL, "not finite");
}

// Logits with a long thin tail at the top, as a model's have, and every setting in some row.
static void add_random_row(Sampler *sampler, int32_t row) {
    static const int32_t top_ks[] = {0, 0, 2, 50, 3000};
    Rig *rig = sampler->rig;
    StepSample *sample = add_row(sampler, NULL, 0);
    for (int32_t token = 0; token < sampler->vocabulary; token++) {
        logits_of(sampler, row)[token] = -1.5f * logf((float)rig_random(rig, 1 << 24) + 1) + 20;
    }
    sample->output_index = (int32_t)rig_random(rig, 5000);
    sample->top_logprobs = MIN(row % 4 * 7 - 1, sampler->vocabulary);
    sample->sampling.seed = (uint64_t)rig_random(rig, UINT32_MAX) << 20;
    sample->sampling.temperature = (float)(row % 7) * 0.2f;
    sample->sampling.top_p = row % 3 == 1 ? 0.9f : 1;
    sample->sampling.top_k = top_ks[row % COUNT_OF(top_ks)];
    sample->sampling.min_p = row % 11 == 5 ? 0.02f : 0;
    if (row % 6 == 3) {
        sample->scored_token = (int32_t)rig_random(rig, sampler->vocabulary);
    } else if (row % 6 == 2) {
        logits_of(sampler, row)[sampler->vocabulary - 1] = 25;
        ban(sampler, sample, sampler->vocabulary - 1);
    }
    for (int32_t token = 0; row % 4 == 1 && token < sampler->vocabulary; token++) {
        if (token == 0 || rig_random(rig, row + 1) == 0) {
            allow(sampler, sample, token);
        }
    }
    for (int32_t i = 0; row % 8 < 2 && i < 5; i++) {
        bias(sampler, sample, i * (sampler->vocabulary / 5), (float)rig_random(rig, 24) - 4);
    }
}

static void against_reference(Rig *rig, const void *argument) {
    enum {
        WIDTH = 1 + STEP_MAX_TOP_LOGPROBS // The chosen token, then the likeliest.
    };
    int32_t vocabulary = *(const int32_t *)argument;
    int32_t rows = vocabulary > 150000 ? 12 : vocabulary > 100000 ? 20 : ROWS;
    Sampler *sampler = sampler_create(rig, vocabulary);
    for (int32_t row = 0; row < rows; row++) {
        add_random_row(sampler, row);
    }
    const StepResult *results = sample_all(sampler);
    size_t count = (size_t)rows * WIDTH;
    Numbers tokens = {memory_allocate(count, sizeof(float)), count};
    Numbers logprobs = {memory_allocate(count, sizeof(float)), count};
    for (int32_t row = 0; row < rows; row++) {
        tokens.values[(size_t)row * WIDTH] = (float)results[row].chosen.token;
        for (int32_t i = 0; i <= sampler->batch.samples[row].top_logprobs; i++) {
            TokenLogprob entry = i == 0 ? results[row].chosen : results[row].top[i - 1];
            tokens.values[row * WIDTH + i] = (float)entry.token;
            logprobs.values[row * WIDTH + i] = entry.logprob;
        }
    }
    rig_check_numbers(rig, &(Check){.what = "tokens", .width = WIDTH}, tokens);
    Check check = {.what = "logprobs", .key = 1, .width = WIDTH, .tolerance = 1e-4f};
    rig_check_numbers(rig, &check, logprobs);
    sampler_free(sampler);
}

Test(sample, a_seed_gives_the_token_and_logprobs_of_the_reference) {
    static const int32_t vocabularies[] = {5, 33, 1003, 8200, 128256, 151937};
    for (size_t i = 0; i < COUNT_OF(vocabularies); i++) {
        rig_run(against_reference, &vocabularies[i], "vocabulary %d", vocabularies[i]);
    }
}
