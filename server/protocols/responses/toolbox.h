// A model knows only functions, so each tool that the client runs is shown as one. A custom tool
// takes the one string `input`, and a namespace goes in front of its tools' names. Hosted tools are
// left out.
#pragma once

#include <jansson.h>

#include "server/base/api_error.h"

typedef struct {
    json_t *functions; // The chat form's `tools`.
    json_t *origins;   // By a function's name: the `type`, `name` and any `namespace` of its tool.
} Toolbox;

Toolbox toolbox_create(void);
void toolbox_free(Toolbox *toolbox);

// Whether Pagoda would have to run it. An item with no type is not, so that it is refused.
bool toolbox_is_hosted(const json_t *tool);
// The name of the function for a tool or a call. `space` may be NULL.
json_t *toolbox_function_name(const json_t *space, const json_t *name);

// Adds the request's `tools`.
Status toolbox_add(Toolbox *toolbox, const json_t *tools, Error *error);
// Adds tools that a conversation brings on its way, and appends their descriptions to `text`. The
// template does not get them, since it would put them ahead of all that is cached.
Status toolbox_add_late(Toolbox *toolbox, const json_t *tools, Bytes *text, Error *error);

// Sets `*chosen` to the chat form of the body's `tool_choice`. The caller releases it.
Status toolbox_choose(const Toolbox *toolbox, const json_t *body, json_t **chosen, Error *error);
