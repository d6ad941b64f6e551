// Some templates leave a history's `tool_calls` out, and expect them to be part of `content`.
//
// Content is untrusted, so markup in it would never become a control token. What opens and closes
// the calls therefore goes through the template as a word that no request can guess.
#pragma once

#include <jansson.h>

#include "server/openai/chat/dialect.h"

typedef struct {
    const CallSyntax *syntax;
    char secret[33];
} CallWriter;

CallWriter call_writer_create(const CallSyntax *syntax);
// Adds each normalised message's calls to its content.
void call_writer_write(const CallWriter *writer, json_t *messages);
void call_writer_restore_markup(const CallWriter *writer, MarkedText *text);
