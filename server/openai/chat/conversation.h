// From a chat request to its prompt, and to what that prompt leads us to expect of the reply.
#pragma once

#include "server/openai/chat/turn.h"

// Renders the `messages` and `tools` of `body` with the model's template. Whether or not this
// succeeds, the caller frees `form->tools`.
Status conversation_encode(const EngineInfo *info, const Dialect *dialect, const json_t *body,
                           TokenList *tokens, TurnForm *form, ApiError *error);
