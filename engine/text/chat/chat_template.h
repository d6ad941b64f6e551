// A model's Jinja chat template. It never changes once compiled, so any thread may render it.
#pragma once

#include <jansson.h>

#include "config/base/status.h"
#include "engine/text/text.h"
#include "engine/text/tokenizer/tokenizer.h"

typedef struct ChatTemplate ChatTemplate;

// Reads the template at `path`, or if that is NULL, the one in `model`, a folder or a GGUF file.
// A model that has none gives STATUS_NOT_FOUND. `tokens` must outlive the template.
Status chat_template_load(const char *model, const char *path, const NamedTokens *tokens,
                          ChatTemplate **chat_template, Error *error);
Status chat_template_compile(Slice source, const NamedTokens *tokens, ChatTemplate **chat_template,
                             Error *error);
void chat_template_free(ChatTemplate *chat_template);

// Of a model with several templates, the one for requests without tools.
const char *chat_template_source(const ChatTemplate *chat_template);
// The one for requests with tools, or NULL if that is the same.
const char *chat_template_source_for_tools(const ChatTemplate *chat_template);

// Renders into the empty `text`. `variables` is an object that holds `messages` and
// `add_generation_prompt`, and its strings are untrusted, keys too. The exceptions are what lies
// between text.h's marks of trust, and a message's `role` that is system, developer, user,
// assistant, tool, function or ipython, since some templates build a control token from it.
// `tools` and `documents` are none unless given.
// A failure is the request's fault: the template refused it, in the words of `error`
// (STATUS_INVALID), or it passed a limit (STATUS_TOO_LARGE). `text` then stays empty.
Status chat_template_render(const ChatTemplate *chat_template, const json_t *variables,
                            MarkedText *text, Error *error);
