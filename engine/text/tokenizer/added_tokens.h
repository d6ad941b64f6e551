// Finds added tokens in text: the leftmost first, and of those the longest.
#pragma once

#include "engine/text/tokenizer/normalizer.h"
#include "engine/text/tokenizer/slices.h"

typedef struct {
    SliceList spellings;
    AddedToken *tokens; // Sorted by spelling.
    size_t count;
    bool first_bytes[256];
} AddedTokenSet;

// Fills the zeroed `set` with the tokens that are `normalized`, as `normalization` spells them, or
// with the others if that is NULL. It must be freed even on failure.
Status added_tokens_build(const TokenizerDescription *description,
                          const Normalization *normalization, AddedTokenSet *set, Error *error);
void added_tokens_free(AddedTokenSet *set);

// Whether it is a markup token, as tokenizer.h defines one.
bool added_token_is_markup(const AddedToken *token);

// A scan of one text, which is valid UTF-8. Set `set` and `text`, and zero the rest.
typedef struct {
    const AddedTokenSet *set;
    const MarkedText *text;
    size_t searched;  // Where the search goes on.
    size_t consumed;  // Where the next plain text starts.
    size_t space_end; // The end of the white space last stripped, which is not read twice.
} AddedTokenScan;

// Sets `plain` to the text before the next added token, and returns the token's id. If there is
// none, `plain` is the rest of the text and the result is -1. A control or markup token whose
// spelling holds an untrusted byte is not seen.
int32_t added_tokens_next(AddedTokenScan *scan, ByteRange *plain);
