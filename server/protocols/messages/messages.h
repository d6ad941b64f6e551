#pragma once

#include "server/base/api_error.h"
#include "server/chat/model.h"

// Appends the reply of /v1/messages/count_tokens. The prompt need not fit the context.
Status messages_count_tokens(const ServedModel *model, const json_t *body, Bytes *out,
                             ApiError *error);
