// Text on its way to becoming tokens.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"

// In a string that a template is given, what lies between these is trusted, and they themselves are
// not seen. They may nest. Neither byte is part of any UTF-8, so no request can hold one.
#define TRUST_BEGIN "\xFD"
#define TRUST_END "\xFE"
#define TRUSTED(literal) TRUST_BEGIN literal TRUST_END

typedef struct {
    size_t start;
    size_t end;
} ByteRange;

// A rendered chat. It remembers which bytes came from the request, so that a control token's
// spelling in a message stays text.
typedef struct {
    Bytes bytes;
    ByteRange *untrusted; // In order, and disjoint.
    size_t untrusted_count;
    size_t untrusted_capacity;
} MarkedText;

typedef struct {
    int32_t *ids;
    size_t count;
    size_t capacity;
    int32_t context; // If not 0, a tokenizer refuses a text whose size proves that it needs more.
} TokenList;

// Both kinds are empty when zeroed, and again once freed.
void marked_text_append(MarkedText *text, Slice piece, bool untrusted);
void marked_text_truncate(MarkedText *text, size_t length);
void marked_text_free(MarkedText *text);
void token_list_append(TokenList *list, int32_t id);
void token_list_extend(TokenList *list, const TokenList *more);
void token_list_free(TokenList *list);
