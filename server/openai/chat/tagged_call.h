// Translates <function=name><parameter=key>value</parameter></function> into JSON.
#pragma once

#include "server/openai/chat/tools.h"

// Reads one call from the front of `text`. Values are not quoted, so it takes the tool's summary to
// tell "12" from 12. `name` points into the text. After a failure, the outputs are meaningless.
bool tagged_call_read(Slice *text, const Tools *tools, Slice *name, Bytes *arguments);
