// Reads the field `logit_bias`, and the model's `suppress_tokens`, into a request's biases.
#pragma once

#include "server/request/request.h"

Status logit_bias_read(const json_t *body, const EngineInfo *info, Request *request,
                       ApiError *error);
