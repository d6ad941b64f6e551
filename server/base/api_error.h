// A failure as a client is told of it. Each protocol writes it in its own shape.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

typedef struct {
    int status;            // Of HTTP.
    const char *param;     // The field at fault: a literal, or NULL.
    const char *code;      // A literal, or NULL.
    int64_t retry_seconds; // For a 429 or 503. At least 1 is sent.
    Error cause;
} ApiError;

// Each fills in `error` and returns a failure, so that a refusal is one statement.
Status api_error_set(ApiError *error, int status, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
// A 400 whose message is the field's name, and then the words given.
Status api_error_invalid(ApiError *error, const char *param, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
// A 400 for a feature that Pagoda lacks.
Status api_error_unsupported(ApiError *error, const char *param, const char *words);
// Makes a 400 of a call that failed with `status` and wrote `error->cause`. STATUS_OK passes
// through.
Status api_error_blame(ApiError *error, const char *param, Status status);
// The 503 for a request whose usage cannot be recorded.
Status api_error_ledger_failed(ApiError *error);

bool api_error_has_code(const ApiError *error, const char *code);
