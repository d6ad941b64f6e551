#include "server/base/api_error.h"

#include <string.h>

Status api_error_set(ApiError *error, int status, const char *code, const char *format, ...) {
    *error = (ApiError){.status = status, .code = code};
    WRITE_FORMATTED(error->cause.message, format);
    return STATUS_INVALID;
}

Status api_error_invalid(ApiError *error, const char *param, const char *format, ...) {
    WRITE_FORMATTED(error->cause.message, format);
    return api_error_blame(error, param, STATUS_INVALID);
}

Status api_error_unsupported(ApiError *error, const char *param, const char *words) {
    return api_error_blame(error, param, error_set(&error->cause, STATUS_UNSUPPORTED, "%s", words));
}

Status api_error_blame(ApiError *error, const char *param, Status status) {
    if (status != STATUS_OK) {
        error->status = 400;
        error->param = param;
        error->code = status == STATUS_TOO_LARGE     ? "context_length_exceeded"
                      : status == STATUS_UNSUPPORTED ? "unsupported_parameter"
                                                     : NULL;
    }
    return error_wrap(&error->cause, status, "%s", param);
}

Status api_error_ledger_failed(ApiError *error) {
    return api_error_set(error, 503, "ledger_failed", "the usage ledger cannot be written");
}

bool api_error_has_code(const ApiError *error, const char *code) {
    return error->code != NULL && strcmp(error->code, code) == 0;
}
