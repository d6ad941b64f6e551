// Writes a reply as Anthropic's message, or as the events that build one. These are a Protocol's
// functions of the same names.
#pragma once

#include "server/output/protocol.h"

// The code of an error at which Anthropic's clients send the whole conversation instead.
#define MESSAGE_NO_THREADS "thread_unsupported_request"

void *message_renderer_open(ReplyContext context);
void message_renderer_render(void *state, const OutputEvent *event);
size_t message_renderer_size(const void *state);
void message_renderer_close(void *state);

void message_write_error(const ApiError *error, Bytes *out);
