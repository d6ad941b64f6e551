// Writes tools, calls and results as a message's text, for a template that would not show them.
// Each appends to `text`, in which only the markup is trusted.
#pragma once

#include <jansson.h>

#include "config/base/bytes.h"
#include "server/chat/syntax.h"

// A new string that spells an object or a list.
json_t *call_writer_json(const json_t *value);

// The list of tools, and how to call one.
void call_writer_describe_tools(const CallSyntax *syntax, const json_t *tools, Bytes *text);
// A normalised message's `tool_calls`.
void call_writer_write_calls(const CallSyntax *syntax, const json_t *calls, Bytes *text);
void call_writer_write_result(Slice result, Bytes *text);
