#include "engine/core/pooled.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/core/model.h"
#include "engine/layers/positions.h"

// torch.nn.functional.normalize's, which leaves a vector of zeros as it is.
#define LEAST_LENGTH 1e-12

static const Pooler *pooler_of(const Generation *generation) {
    return generation->model->rules.info.pooler;
}

bool pooled_applies(const Generation *generation) {
    return pooler_of(generation) != NULL;
}

void pooled_place(const Generation *generation, StepPlace *places) {
    const ModelShape *shape = model_shape(generation->model->parts.runner.model);
    const Sequence *sequence = generation->sequence;
    if (shape->positions > 0) {
        positions_place(shape, sequence->tokens, sequence->prompt_count,
                        generation->pooling.second_text, places);
    }
}

StepPool pooled_rows(const Generation *generation, const PlanItem *item, int32_t first_row) {
    PoolingType type = pooler_of(generation)->type;
    int32_t count = item->sequence->prompt_count;
    int32_t begin = type == POOLING_LAST ? count - 1 : generation->pooling.unpooled;
    int32_t end = type == POOLING_CLS ? begin + 1 : count;
    int32_t first = MIN(MAX(item->start, begin), end);
    return (StepPool){
        .first_row = first_row + first - item->start,
        .row_count = MAX(MIN(item->end, end) - first, 0),
        .slot = item->sequence->slot,
        .earlier_rows = first - begin,
        .finishes = item->is_last,
    };
}

static void normalize(float *vector, int32_t count) {
    double squares = 0;
    for (int32_t i = 0; i < count; i++) {
        squares += (double)vector[i] * vector[i];
    }
    double factor = 1 / fmax(sqrt(squares), LEAST_LENGTH);
    for (int32_t i = 0; i < count; i++) {
        vector[i] = (float)(vector[i] * factor);
    }
}

static void softmax(float *logits, int32_t count) {
    float best = logits[0];
    double total = 0;
    for (int32_t i = 0; i < count; i++) {
        best = fmaxf(best, logits[i]);
    }
    for (int32_t i = 0; i < count; i++) {
        logits[i] = expf(logits[i] - best);
        total += logits[i];
    }
    for (int32_t i = 0; i < count; i++) {
        logits[i] = (float)(logits[i] / total);
    }
}

static void activate(PoolerActivation activation, float *vector, int32_t count) {
    if (activation == POOLER_NORMALIZE) {
        normalize(vector, count);
    } else if (activation == POOLER_SOFTMAX) {
        softmax(vector, count);
    }
    for (int32_t i = 0; i < count && activation == POOLER_SIGMOID; i++) {
        vector[i] = 1 / (1 + expf(-vector[i]));
    }
}

bool pooled_finish(Generation *generation, int32_t pool) {
    const float *vector = runner_pooled(&generation->model->parts.runner, pool);
    const Pooler *pooler = pooler_of(generation);
    const PoolingRequest *request = &generation->pooling;
    int32_t count = request->dimensions > 0 ? request->dimensions : pooler->width;
    float *result = memory_allocate(count, sizeof *result);
    for (int32_t i = 0; i < count; i++) {
        result[i] = (float)((vector[i] - pooler->logit_mean) / pooler->logit_sigma);
        if (!isfinite(result[i])) {
            free(result);
            return false;
        }
    }
    activate(request->uses_activation ? pooler->activation : POOLER_IDENTITY, result, count);
    generation->pooled = result;
    generation->pooled_count = count;
    return true;
}
