// Finds what a chat template can show, by rendering small histories with it.
#pragma once

#include "engine/text/chat/chat_template.h"
#include "server/chat/effort.h"
#include "server/chat/repairs.h"

// The call that `probe_render_call` shows is to the tool `probe`, and has one argument, `key`.
#define PROBE_ARGUMENT "ProbeArgument"

// Appends the rendering of a history that has tools and a call, if the template takes it.
void probe_render_call(const ChatTemplate *chat_template, Bytes *text);
// Those repairs that make the template show more than it would without them. `with_tools` picks
// between requests that have tools and those that do not.
Repairs probe_repairs(const ChatTemplate *chat_template, const CallSyntax *syntax, bool with_tools);
// The reasoning efforts that it does not refuse.
Efforts probe_efforts(const ChatTemplate *chat_template, Repairs repairs);
