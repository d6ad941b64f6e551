// `suffix`: has a model that was trained for it fill in the middle, between the prompt and that.
#pragma once

#include "server/request/request.h"

// Appends the ids of such a prompt, and has the tokens that end a file end the reply.
Status infill_encode(const EngineInfo *info, const json_t *body, const json_t *prefix,
                     Request *request, TokenList *tokens, ApiError *error);
