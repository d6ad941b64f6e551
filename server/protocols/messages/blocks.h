// Anthropic's `system` and `messages`, whose content is blocks, in OpenAI's chat form.
#pragma once

#include "server/protocols/messages/toolset.h"

// Replaces `messages` in `chat`, which is a copy of `body`, and has it continue the last one if
// that is a prefill of the assistant's.
Status blocks_translate(const json_t *body, Toolset *toolset, json_t *chat, ApiError *error);
