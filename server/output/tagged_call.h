// Translates <function=name><parameter=key>value</parameter></function> into JSON. A closing tag
// may be missing where the next tag shows the end, and the body may be JSON.
#pragma once

#include "server/chat/scan.h"
#include "server/chat/tools.h"

#define TAGGED_CALL_OPENING "<function"
#define TAGGED_CALL_CLOSING "</function>"
#define TAGGED_VALUE_OPENING "<parameter"
#define TAGGED_VALUE_CLOSING "</parameter>"
#define PAIRED_VALUE_CLOSING "</arg_value>"

// Whether `text` begins with a function's tag and the start of a body. `name` points into the text.
ScanMatch tagged_call_match(Slice text, Slice *name);
// Reads one call from the front of `text`. Values are not quoted, so it takes the tool's types to
// tell "12" from 12. After a failure, the outputs are meaningless.
bool tagged_call_read(Slice *text, const Tools *tools, Slice *name, Bytes *arguments);
// The same for GLM's name<arg_key>key</arg_key><arg_value>value</arg_value>.
bool tagged_call_read_pairs(Slice *text, const Tools *tools, Slice *name, Bytes *arguments);
