#include "server/openai/logit_bias.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "server/openai/body.h"

enum {
    MOST_BIAS = 100,
};

// An id has one spelling, so no token can be given twice. -1 for any other text.
static int32_t read_token_id(Slice text, int32_t vocabulary) {
    long id = strtol(text.data, NULL, 10);
    char spelling[24];
    snprintf(spelling, sizeof spelling, "%ld", id);
    return id >= 0 && id < vocabulary && slice_equal(text, slice_of(spelling)) ? (int32_t)id : -1;
}

Status logit_bias_read(const json_t *body, int32_t vocabulary, Request *request, ApiError *error) {
    const char *field = "logit_bias";
    json_t *biases = field_get(body, field);
    if ((biases != NULL && !json_is_object(biases)) || json_object_size(biases) > STEP_MAX_BIASES) {
        return api_error_invalid(error, field, "must be an object of at most %d entries",
                                 STEP_MAX_BIASES);
    }
    request->biases = memory_allocate(json_object_size(biases), sizeof *request->biases);
    const char *key;
    size_t length;
    json_t *value;
    json_object_keylen_foreach(biases, key, length, value) {
        int32_t token = read_token_id((Slice){key, length}, vocabulary);
        if (token < 0) {
            return api_error_invalid(error, field, "'%.20s' is not a token id from 0 to %d", key,
                                     vocabulary - 1);
        }
        if (!json_is_number(value) || fabs(json_number_value(value)) > MOST_BIAS) {
            return api_error_invalid(error, field, "token %d needs a number from %d to %d", token,
                                     -MOST_BIAS, MOST_BIAS);
        }
        request->biases[request->bias_count++] =
            (TokenBias){token, (float)json_number_value(value)};
    }
    return STATUS_OK;
}
