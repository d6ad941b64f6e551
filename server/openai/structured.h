// The fields that steer which tokens are chosen: response_format, structured_outputs, logit_bias.
#pragma once

#include "server/openai/request.h"

// Sets the request's rule and biases.
Status structured_read(const EngineInfo *info, const json_t *body, Request *request,
                       ApiError *error);
// Gives the request its grammar, if it has a rule.
Status structured_compile(const EngineInfo *info, int32_t tenant, Request *request,
                          ApiError *error);
