#include "server/request/logit_bias.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "server/base/body.h"

// Far past any logit, and far from overflowing one.
static const double most_bias = 1e9;

// -1 for any text but an id in its plainest spelling.
static int32_t read_token_id(Slice text, int32_t vocabulary) {
    long id = strtol(text.data, NULL, 10);
    char spelling[24];
    snprintf(spelling, sizeof spelling, "%ld", id);
    return id >= 0 && id < vocabulary && slice_equal(text, slice_of(spelling)) ? (int32_t)id : -1;
}

// As in llama.cpp, false bans a token, and two biases for one token add up.
static Status add_bias(int32_t token, const json_t *value, Request *request, ApiError *error) {
    if (!json_is_number(value) && !json_is_false(value)) {
        return api_error_invalid(error, "logit_bias", "token %d needs a number, or false", token);
    }
    double bias = json_is_false(value) ? -most_bias : json_number_value(value);
    int32_t place = 0;
    while (place < request->bias_count && request->biases[place].token != token) {
        place++;
    }
    request->bias_count += place == request->bias_count;
    bias = fmax(fmin(bias + request->biases[place].bias, most_bias), -most_bias);
    request->biases[place] = (TokenBias){token, (float)bias};
    return STATUS_OK;
}

static Status read_pairs(const json_t *pairs, int32_t vocabulary, Request *request,
                         ApiError *error) {
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i);
        const json_t *id = json_array_get(pair, 0);
        if (json_array_size(pair) != 2 || !json_is_integer(id) ||
            !body_is_within(id, 0, vocabulary - 1)) {
            return api_error_invalid(error, "logit_bias",
                                     "item %zu is not a token id from 0 to %d and its bias", i,
                                     vocabulary - 1);
        }
        TRY(add_bias((int32_t)json_integer_value(id), json_array_get(pair, 1), request, error));
    }
    return STATUS_OK;
}

Status logit_bias_read(const json_t *body, int32_t vocabulary, Request *request, ApiError *error) {
    const char *field = "logit_bias";
    json_t *biases = field_get(body, field);
    size_t count = json_object_size(biases) + json_array_size(biases);
    if ((biases != NULL && !json_is_object(biases) && !json_is_array(biases)) ||
        count > STEP_MAX_BIASES) {
        return api_error_invalid(error, field,
                                 "must be an object, or a list of pairs, of at most %d entries",
                                 STEP_MAX_BIASES);
    }
    request->biases = memory_allocate(count, sizeof *request->biases);
    const char *key;
    size_t length;
    json_t *value;
    json_object_keylen_foreach(biases, key, length, value) {
        int32_t token = read_token_id((Slice){key, length}, vocabulary);
        if (token < 0) {
            return api_error_invalid(error, field, "'%.20s' is not a token id from 0 to %d", key,
                                     vocabulary - 1);
        }
        TRY(add_bias(token, value, request, error));
    }
    return read_pairs(biases, vocabulary, request, error);
}
