// Turns what a model writes for JSON into JSON, as it arrives. A value that is valid, and of a type
// that its schema allows, passes through byte for byte. These are mended:
//
//   - a comma too many or too few, and brackets that are left open or do not match;
//   - Python's quotes, True, False and None, Gemma's quotes, and keys with no quotes;
//   - raw line breaks, unknown escapes and bare quotes in a string;
//   - a string that spells a value of the type that the schema wants, and the reverse.
//
// What cannot be mended without a guess is left as it was written.
#pragma once

#include "server/chat/argument_types.h"

typedef enum {
    MENDER_BEFORE_VALUE,
    MENDER_BEFORE_ITEM, // Of an array or an object, or its closing bracket.
    MENDER_AFTER_KEY,
    MENDER_AFTER_VALUE,
    MENDER_IN_WORD,
    MENDER_IN_STRING,
    MENDER_IN_ESCAPE,
    MENDER_AFTER_QUOTE,   // That may not be the string's end.
    MENDER_IN_RAW_STRING, // Between Gemma's quotes, where nothing is escaped.
    MENDER_DONE,
} MenderState;

typedef struct {
    const json_t *types;
    json_t *path;  // For each open bracket, the key or index that is being read.
    size_t floor;  // How much of the path lies outside this value.
    int unwrapped; // How many strings this value was found inside.
    MenderState state;
    bool is_broken;
    size_t open_arrays;

    // Text waits here while it may still change. The offsets are into it.
    Bytes pending;
    bool has_comma; // Which goes if a closing bracket follows.
    size_t comma;
    bool holds; // A key, or a value that may have to change its type.
    size_t held;
    size_t held_depth;

    // Of the string or word being read.
    bool is_key;
    char quote;
    bool is_in_quotation; // A bare quote has come, and the next is its pair.
    size_t mark;          // Where the word begins, or the quote that may end the string.
} JsonMender;

// `types` is as argument_types.h has it, and must outlive the mender.
void json_mender_init(JsonMender *mender, const json_t *types);
void json_mender_free(JsonMender *mender);

// Takes bytes from the front of `text`, and returns whether the value has ended. Markup ends one.
bool json_mender_add(JsonMender *mender, Slice *text, Bytes *out);
// No more text will come. Brackets are closed if nothing else is missing, unless the text was
// `cut_off`. Returns whether the value is whole.
bool json_mender_finish(JsonMender *mender, bool cut_off, Bytes *out);

// All of that, for a text that is one value.
bool json_mend(const json_t *types, Slice text, Bytes *out);
