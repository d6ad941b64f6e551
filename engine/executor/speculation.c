#include "engine/executor/speculation.h"

#include <assert.h>

#include "config/base/numbers.h"
#include "scheduler/draft_depth.h"

static_assert((int)NGRAM_MAX_DRAFT_TOKENS <= STEP_MAX_DRAFT_TOKENS &&
                  (int)SETTINGS_MAX_DRAFT_TOKENS <= NGRAM_MAX_DRAFT_TOKENS,
              "each holds a draft");

// Rows that take as long to compute as the weights take to read, on the low side. They decide how
// unlikely a draft token may be and still get a row.
enum {
    GPU_WEIGHT_ROWS = 64,
    CPU_WEIGHT_ROWS = 6,
    QUANTIZED_WEIGHT_ROWS_DIVISOR = 2,
};

enum {
    MOST_DRAFT_ROWS = 256, // Unless there are more sequences. Beyond it, rows cost what they give.
    MOST_CHECKPOINTS = 32,
};

static Status open_method(Runner *runner, const Settings *settings, Error *error) {
    if (runner_pooler(runner) != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "the model generates no tokens");
    }
    for (int32_t i = 0; i < runner->stage_count; i++) {
        const Instance *instance = runner->stages[i].instance;
        if (!instance_can_speculate(instance)) {
            return error_set(error, STATUS_UNSUPPORTED, "%s cannot check draft tokens",
                             instance->description);
        }
    }
    bool is_ngram = settings->speculation == SPECULATION_NGRAM;
    if (runner->stage_count > 1 && (!is_ngram || model_shape(runner->model)->state_size > 0)) {
        return error_set(
            error, STATUS_UNSUPPORTED,
            "over several devices only ngram drafts, and only for a model with no recurrent state");
    }
    return is_ngram
               ? STATUS_OK
               : drafter_open(runner->model, runner->stages, settings, &runner->drafter, error);
}

Status speculation_open(Runner *runner, const Settings *settings, Error *error) {
    if (settings->speculation == SPECULATION_NONE) {
        return STATUS_OK;
    }
    Status status = open_method(runner, settings, error);
    runner->speculates = status == STATUS_OK;
    if (status == STATUS_UNSUPPORTED) {
        log_warning(&settings->log, "speculation is off: %s", error->message);
        return STATUS_OK;
    }
    return error_wrap(error, status, "speculation");
}

void speculation_choose_limits(Runner *runner, const Settings *settings, bool is_on_card) {
    if (!runner->speculates) {
        return;
    }
    const ModelShape *shape = model_shape(runner->model);
    const Drafter *drafter = runner->drafter;
    runner->weight_rows = (is_on_card ? GPU_WEIGHT_ROWS : CPU_WEIGHT_ROWS) /
                          (format_is_quantized(shape->format) ? QUANTIZED_WEIGHT_ROWS_DIVISOR : 1);
    int32_t deepest = settings->draft_tokens > 0 ? settings->draft_tokens
                      : drafter != NULL          ? DRAFT_DEPTH_MOST
                                                 : NGRAM_MAX_DRAFT_TOKENS;
    int32_t sequences = runner->limits.sequences;
    int32_t rows = MIN(sequences * (1 + deepest), MAX(sequences, MOST_DRAFT_ROWS));
    runner->drafts = (DraftLimits){
        .rows = MIN(rows, runner->step_rows),
        .tokens = shape->state_size > 0 ? MIN(sequences * deepest, MOST_CHECKPOINTS) : 0,
        .depth = settings->draft_tokens,
        .drafter_cost =
            drafter != NULL ? (double)drafter->draft.active_bytes / (double)shape->active_bytes : 0,
    };
}

void speculation_log(const Runner *runner, const Log *log) {
    static const char *const kinds[] = {[SPECULATION_DRAFT_MODEL] = "a draft model",
                                        [SPECULATION_EAGLE3] = "an EAGLE-3 head",
                                        [SPECULATION_MTP] = "the MTP head"};
    if (runner->drafter != NULL) {
        const DraftModel *draft = &runner->drafter->draft;
        log_info(log, "speculation: by %s (%.2f GiB)", kinds[draft->method],
                 (double)draft->weight_bytes / RUNNER_GIB);
    }
}
