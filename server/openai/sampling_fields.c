#include "server/openai/sampling_fields.h"

#include "config/base/numbers.h"
#include "server/openai/body.h"

Status sampling_fields_read(const json_t *object, Sampling *sampling, ApiError *error) {
    TRY(body_number(object, "temperature", 0, 100, &sampling->temperature, error));
    TRY(body_number(object, "top_p", 0, 1, &sampling->top_p, error));
    TRY(body_number(object, "min_p", 0, 1, &sampling->min_p, error));
    TRY(body_int32(object, "top_k", -1, INT32_MAX, &sampling->top_k, error));
    TRY(body_number(object, "repetition_penalty", 0.01, 100, &sampling->repetition_penalty, error));
    TRY(body_number(object, "presence_penalty", -2, 2, &sampling->presence_penalty, error));
    TRY(body_number(object, "frequency_penalty", -2, 2, &sampling->frequency_penalty, error));
    sampling->top_k = MAX(sampling->top_k, 0);
    return STATUS_OK;
}
