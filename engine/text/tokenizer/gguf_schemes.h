// GGUF does not spell out a tokenizer's stages. It names one of a few known schemes.
#pragma once

#include "engine/text/tokenizer/description.h"

// The values of tokenizer.ggml.token_type.
typedef enum {
    GGUF_TOKEN_NORMAL = 1,
    GGUF_TOKEN_UNKNOWN,
    GGUF_TOKEN_CONTROL,
    GGUF_TOKEN_USER_DEFINED,
    GGUF_TOKEN_UNUSED,
    GGUF_TOKEN_BYTE,
} GgufTokenType;

#define GGUF_SCHEME_KIMI "kimi-k2"

// A byte-level BPE's scheme, which tokenizer.ggml.pre names.
typedef struct {
    const char *name;
    const char *patterns[6];   // Each splits the words that the one before it left.
    const char *spelt_pattern; // May be NULL. It splits them once they are in the byte alphabet.
    const char *aliases;       // May be NULL. Other models' names for the same scheme, as words.
    bool composes;             // NFC
    bool ignore_merges;
    bool ranks_by_id;
    bool adds_bos; // Unless the file says.
} GgufScheme;

// Each lookup gives NULL if there is no such scheme.
const GgufScheme *gguf_scheme_named(const char *name);
const GgufScheme *gguf_scheme_of(const TokenizerDescription *description);

// Sets the stages that `scheme` stands for.
void gguf_scheme_describe(const GgufScheme *scheme, TokenizerDescription *description);
