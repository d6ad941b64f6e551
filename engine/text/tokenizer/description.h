// What a tokenizer is made of, whatever file it came from. Encoding goes through it in this order:
//
//     added tokens -> normalizers -> normalized added tokens -> pre-tokenizers -> model
//
// A description borrows all that it points to, and may go once the tokenizer is built.
#pragma once

#include "engine/text/tokenizer/tokenizer.h"

struct json_t;

// How SentencePiece vocabularies write a space: U+2581.
#define SPACE_MARK "\xE2\x96\x81"

// GPT-2's way of cutting text into words.
#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

// What the Punctuation pre-tokenizer splits off: Unicode's, and ASCII's symbols.
#define PUNCTUATION "\\p{P}$+<=>^`|~"
#define PUNCTUATION_PATTERN "[" PUNCTUATION "]"

// What WordPiece writes before a token that goes on with a word.
#define WORD_PIECE_PREFIX "##"

enum {
    TOKENIZER_MAX_FILE_BYTES = 128 << 20,
    TOKENIZER_MAX_TOKENS = 1 << 22,
    TOKENIZER_MAX_STEPS = 16,          // Normalizers, and pre-tokenizers likewise.
    TOKENIZER_MAX_ADDED_BYTES = 1024,  // In one added token's spelling.
    TOKENIZER_MAX_RANKED_BYTES = 1024, // In that of a token with no listed merges.
};

typedef struct {
    Slice spelling;
    int32_t id;
    bool special;     // A control token.
    bool normalized;  // Sought after the normalizers have run, on its spelling too.
    bool single_word; // Only where no letter or digit touches it.
    bool strip_left;  // Drops the white space before it.
    bool strip_right;
} AddedToken;

typedef enum {
    NORMALIZER_NFC,
    NORMALIZER_PREPEND_MARK, // Puts SPACE_MARK before the text.
    NORMALIZER_MARK_SPACES,  // Turns each space into SPACE_MARK.
    NORMALIZER_JOIN_SPACES,  // Turns two or more spaces into one.
    NORMALIZER_MARK_RUNS,    // Turns two or more spaces into one SPACE_MARK.
    NORMALIZER_STRIP_LEFT,
    NORMALIZER_STRIP_RIGHT,
    NORMALIZER_PRECOMPILED, // By `charsmap`.
    // BERT's four.
    NORMALIZER_CLEAN, // Drops control characters, and turns any white space into a space.
    NORMALIZER_SPACE_HAN,
    NORMALIZER_STRIP_ACCENTS,
    NORMALIZER_LOWERCASE,
} Normalizer;

// Each works on every word that the one before it left.
typedef enum {
    PRE_TOKENIZER_SPLIT,        // Each match of `text` is a word, and so is each gap between two.
    PRE_TOKENIZER_KEEP_MATCHES, // Each match of `text` is a word, and the gaps are dropped.
    PRE_TOKENIZER_PREFIX,       // Puts `text` before each word that lacks it.
    PRE_TOKENIZER_PREFIX_FIRST, // Puts `text` at the very start of a prompt that lacks it.
    PRE_TOKENIZER_MARK_SPACES,
    PRE_TOKENIZER_SPELL_BYTES, // Writes each byte as its letter in the byte alphabet.
} PreTokenizerKind;

typedef struct {
    PreTokenizerKind kind;
    const char *text; // A prefix, or a pattern in Oniguruma's syntax.
} PreTokenizerStep;

typedef struct {
    Slice left;
    Slice right;
} Merge;

typedef struct {
    const Merge *merges; // The earlier, the sooner it is applied.
    size_t merge_count;
    // SentencePiece's way, by id: any two tokens merge if they spell one with a rank above 0.
    // The lowest rank goes first.
    const uint32_t *ranks;
    bool ranks_by_id;   // tiktoken's way: any two that spell a token merge, the lowest id first.
    bool ignore_merges; // A word that is a token is taken whole.
    bool byte_fallback; // A character with no token is spelt with <0x00> to <0xFF>.
    int32_t unknown;    // Stands for a character that cannot be spelt. If -1, that is dropped.
    bool fuse_unknown;  // One `unknown` stands for a whole run of them.
} BpeDescription;

typedef struct {
    int32_t unknown;
    int32_t longest_word; // In characters.
} WordPieceDescription;

typedef struct {
    const double *scores; // By id.
    int32_t unknown;
} UnigramDescription;

typedef enum {
    SUBWORDS_BPE,
    SUBWORDS_WORD_PIECE,
    SUBWORDS_UNIGRAM,
} SubwordModel;

enum {
    PAIR_FIRST = -1,
    PAIR_SECOND = -2
};

typedef struct {
    int32_t id; // A token's, or one of the two texts.
    bool type;  // It never goes back to 0.
} PairItem;

// How two texts become one input. It has no items if the tokenizer does not say.
typedef struct {
    PairItem items[TOKENIZER_MAX_STEPS];
    size_t count;
} PairFrame;

// How a token's spelling becomes bytes.
typedef struct {
    bool byte_alphabet;
    bool space_marks;
    bool byte_fallback;
    bool drops_first_space; // From the text's first token.
    bool drops_first_marks; // Every SPACE_MARK in the text's first token.
    bool word_pieces;       // A token that begins a word has a space before it.
    bool cleans_up;         // But not one that begins with a full stop, a comma or the like.
} Decoder;

typedef struct {
    const Slice *spellings; // By id, in UTF-8. An id that merges may not use has an empty one.
    size_t spelling_count;
    const AddedToken *added; // Each has a free id, or the id of the same spelling.
    size_t added_count;
    Normalizer normalizers[TOKENIZER_MAX_STEPS];
    size_t normalizer_count;
    Slice charsmap; // In base64.
    PreTokenizerStep pre_tokenizers[TOKENIZER_MAX_STEPS];
    size_t pre_tokenizer_count;
    SubwordModel model;
    BpeDescription bpe;
    WordPieceDescription word_piece;
    UnigramDescription unigram;
    TokenList before; // What `add_special_tokens` puts around a prompt.
    TokenList after;
    PairFrame pair;
    bool opens_chats; // A rendered chat begins with `before` too, unless its template wrote that.
    Decoder decoder;
    NamedTokens named;
    const struct json_t *source; // tokenizer.json, if it came from that.
} TokenizerDescription;

typedef Status DescriptionUser(const TokenizerDescription *description, void *context,
                               Error *error);

// Each reads a description, lends it to `use`, and frees it. Whether its parts agree with one
// another is checked only when a tokenizer is built from it.
Status tokenizer_describe_folder(const char *folder, DescriptionUser *use, void *context,
                                 Error *error);
Status tokenizer_describe_gguf(const char *path, DescriptionUser *use, void *context, Error *error);
