// Puts a request's `messages` in the one form that templates expect, whichever client sent them.
#pragma once

#include <jansson.h>

#include "config/base/status.h"
#include "engine/text/tokenizer/tokenizer.h"

typedef enum {
    MESSAGE_NONE,
    MESSAGE_SYSTEM,
    MESSAGE_USER,
    MESSAGE_ANSWER, // The assistant's, with no calls.
    MESSAGE_CALLS,
    MESSAGE_RESULT,
    MESSAGE_KINDS,
} ChatMessageKind;

// Appends to the list `normal`. Each message there has a `role`, `content` as content.h describes
// it, and an object for each call's `arguments`. `*call_count` becomes the number of calls.
Status messages_normalise(const json_t *messages, json_t *normal, size_t *call_count, Error *error);
bool message_has_role(const json_t *message, const char *role);
// Of a normalised message, or NULL.
ChatMessageKind message_kind(const json_t *message);
// Lets what the assistant wrote in normalised messages give markup tokens, as it did when it wrote.
void messages_trust_assistant(const Tokenizer *tokenizer, json_t *normal);
