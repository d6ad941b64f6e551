// A custom tool's input, which the model writes as the arguments {"input": "..."}, as it arrives.
#pragma once

#include "config/base/bytes.h"

// Ready when zeroed.
typedef struct {
    Bytes unread;
    bool is_in_string;
} CustomInput;

// Appends to `text` what this piece of the arguments adds to the input.
void custom_input_add(CustomInput *input, Slice piece, Bytes *text);
// Arguments of another shape give their only member, if that is a string, or else their own text.
// Leaves `input` ready.
void custom_input_finish(CustomInput *input, Bytes *text);
