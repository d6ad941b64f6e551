// Anthropic's `tools` and `tool_choice`, in OpenAI's chat form.
//
// A tool with `defer_loading` is not in the template's list. It is spelt out where a message first
// refers to it, so that loading it changes none of the tokens before.
#pragma once

#include <jansson.h>

#include "server/base/api_error.h"

// Zeroed, it is empty. Both are by name.
typedef struct {
    json_t *deferred;
    json_t *unspelt; // Those of them that no message has referred to.
} Toolset;

// Replaces the two fields in `chat`, which is a copy of `body`. Whether or not this succeeds, the
// caller closes the toolset.
Status toolset_open(const json_t *body, json_t *chat, Toolset *toolset, ApiError *error);
// Makes the deferred tools callable in `chat`, and frees the toolset.
void toolset_close(Toolset *toolset, json_t *chat);

// Adds a tool that a message defines, as a deferred one.
Status toolset_define(Toolset *toolset, const json_t *definition, Error *error);
// The text that stands for a reference to the tool with this name.
json_t *toolset_spell(Toolset *toolset, json_t *name);
