// Text to token ids and back. A tokenizer never changes once loaded, so any thread may use it.
//
// A control token is an added token that is marked `special`, or one of the named tokens. Only a
// template or a raw prompt can write one. A markup token is any other added token that is shaped
// like a tag, such as <think> and <tool_call>. Those reach the client as text, so the assistant's
// messages can write them too. The remaining added tokens, such as runs of spaces, are ordinary
// vocabulary, and are parsed wherever they stand.
#pragma once

#include "config/base/status.h"
#include "engine/text/text.h"

typedef struct Tokenizer Tokenizer;

enum {
    TOKENIZER_MAX_TEXT_BYTES = 64 << 20
};

// The spellings that the model's files give, or NULL.
typedef struct {
    const char *bos;
    const char *eos;
    const char *pad;
    const char *unknown;
} NamedTokens;

// Reads the tokenizer of a GGUF file or a folder.
Status tokenizer_load(const char *path, Tokenizer **tokenizer, Error *error);
void tokenizer_free(Tokenizer *tokenizer);

// One more than the highest id. The model's vocabulary may be larger.
int32_t tokenizer_size(const Tokenizer *tokenizer);
const NamedTokens *tokenizer_named_tokens(const Tokenizer *tokenizer);
// The id of the token with this spelling, or -1.
int32_t tokenizer_find(const Tokenizer *tokenizer, Slice spelling);

// Appends the ids of a raw prompt, which is UTF-8. Control tokens in it are parsed.
// `add_special_tokens` adds what the model puts around a prompt, such as BOS. A failure is the
// text's fault, and appends nothing.
Status tokenizer_encode(const Tokenizer *tokenizer, Slice text, bool add_special_tokens,
                        TokenList *tokens, Error *error);
// Appends the ids of a rendered chat. No untrusted byte becomes part of a control or markup token:
// the spelling is encoded as ordinary text. The model's own rules still hold, so a character that
// it cannot spell is its unknown token, and a token may strip the space beside it. Nothing is
// added, but for a BOS that a GGUF file asks for and its template did not write.
Status tokenizer_encode_marked(const Tokenizer *tokenizer, const MarkedText *text,
                               TokenList *tokens, Error *error);
// The same, with nothing added in any case.
Status tokenizer_encode_unframed(const Tokenizer *tokenizer, const MarkedText *text,
                                 TokenList *tokens, Error *error);
// Appends `text` to `out`, with each markup token's spelling between the marks of trust.
void tokenizer_trust_markup(const Tokenizer *tokenizer, Slice text, Bytes *out);

// How many tokens the model puts before one text, after it, and around and between a pair.
typedef struct {
    size_t before;
    size_t after;
    size_t pair;
} FrameSizes;

FrameSizes tokenizer_frame_sizes(const Tokenizer *tokenizer);
// Appends one text's ids with what the model puts around them, such as [CLS] and [SEP].
void tokenizer_frame(const Tokenizer *tokenizer, const TokenList *text, TokenList *tokens);
// Whether the tokenizer says how two texts make one input, as a cross-encoder takes them.
bool tokenizer_has_pairs(const Tokenizer *tokenizer);
// Appends that input. Returns how many of its tokens have the type 0. The rest follow, and have 1.
size_t tokenizer_frame_pair(const Tokenizer *tokenizer, const TokenList *first,
                            const TokenList *second, TokenList *tokens);

// The bytes that a token stands for, which may be part of a character. An id that the tokenizer
// lacks has none. `starts_text` drops the space that some tokenizers put before the first word.
Slice tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id, bool starts_text);
// Whether it is a control token, which replies leave out.
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);
