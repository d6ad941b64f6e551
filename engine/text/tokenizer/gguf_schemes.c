#include "engine/text/tokenizer/gguf_schemes.h"

#include <string.h>

#include "config/base/memory.h"

// The patterns are those of each model's own tokenizer.json.
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define WORDS CONTRACTION "|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define LLAMA3_NOT_WORDS "\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define LLAMA3_PATTERN WORDS LLAMA3_NOT_WORDS
#define QWEN_PATTERN WORDS "\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define TEKKEN_PATTERN                                                                             \
    LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER "*|\\p{N}| "                                    \
               "?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES

// Kimi's own takes UPPER and LOWER less the Han script, by intersections that PCRE2 lacks. These
// list what is left out instead.
#define NO_LETTER_OR_HAN "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}\\p{Han}"
#define KIMI_UPPER "[^\\p{Ll}" NO_LETTER_OR_HAN "]"
#define KIMI_LOWER "[^\\p{Lu}\\p{Lt}" NO_LETTER_OR_HAN "]"
#define KIMI_WORD(upper, lower) LEAD KIMI_UPPER upper KIMI_LOWER lower CONTRACTION "?|"
#define KIMI_PATTERN "\\p{Han}+|" KIMI_WORD("*", "+") KIMI_WORD("+", "*") LLAMA3_NOT_WORDS

static const GgufScheme SCHEMES[] = {
    {"gpt-2", .patterns = {GPT2_PATTERN}},
    {"llama-bpe", {LLAMA3_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"llama3", {LLAMA3_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"llama-v3", {LLAMA3_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"lfm2", {LLAMA3_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"dbrx", .patterns = {LLAMA3_PATTERN}},
    {"smaug-bpe", .patterns = {LLAMA3_PATTERN}},
    {"qwen2", {QWEN_PATTERN}, .composes = true},
    {"deepseek-r1-qwen", {QWEN_PATTERN}, .composes = true},
    {"tekken", {TEKKEN_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {GGUF_SCHEME_KIMI, {KIMI_PATTERN}, .ignore_merges = true, .ranks_by_id = true},
    {"smollm", .patterns = {"\\p{N}", GPT2_PATTERN}},
    {"refact", .patterns = {"\\p{N}", GPT2_PATTERN}},
    {"starcoder", .patterns = {"\\p{N}", GPT2_PATTERN}},
};

const GgufScheme *gguf_scheme_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(SCHEMES); i++) {
        if (strcmp(name, SCHEMES[i].name) == 0) {
            return &SCHEMES[i];
        }
    }
    return NULL;
}

void gguf_scheme_describe(const GgufScheme *scheme, TokenizerDescription *description) {
    description->normalizers[0] = NORMALIZER_NFC;
    description->normalizer_count = scheme->composes;
    size_t count = 0;
    for (; count < COUNT_OF(scheme->patterns) && scheme->patterns[count] != NULL; count++) {
        description->pre_tokenizers[count] =
            (PreTokenizerStep){PRE_TOKENIZER_SPLIT, scheme->patterns[count]};
    }
    description->pre_tokenizers[count] = (PreTokenizerStep){PRE_TOKENIZER_SPELL_BYTES, NULL};
    description->pre_tokenizer_count = count + 1;
    description->bpe.ignore_merges = scheme->ignore_merges;
    description->bpe.ranks_by_id = scheme->ranks_by_id;
    description->decoder.byte_alphabet = true;
}

// A scheme's last pattern leaves no gaps, so it is all one whether they are kept.
static bool is_same_step(PreTokenizerStep step, PreTokenizerStep expected, bool is_last_pattern) {
    bool keeps_matches = step.kind == PRE_TOKENIZER_KEEP_MATCHES && is_last_pattern;
    return (step.kind == expected.kind || keeps_matches) &&
           (expected.text == NULL || strcmp(step.text, expected.text) == 0);
}

static bool has_same_stages(const TokenizerDescription *description,
                            const TokenizerDescription *expected) {
    size_t count = expected->pre_tokenizer_count;
    bool same =
        description->bpe.ignore_merges == expected->bpe.ignore_merges &&
        description->bpe.ranks_by_id == expected->bpe.ranks_by_id &&
        description->normalizer_count == expected->normalizer_count &&
        (expected->normalizer_count == 0 || description->normalizers[0] == NORMALIZER_NFC) &&
        description->pre_tokenizer_count == count;
    for (size_t i = 0; i < count && same; i++) {
        same = is_same_step(description->pre_tokenizers[i], expected->pre_tokenizers[i],
                            i + 2 == count);
    }
    return same;
}

const GgufScheme *gguf_scheme_of(const TokenizerDescription *description) {
    for (size_t i = 0; i < COUNT_OF(SCHEMES); i++) {
        TokenizerDescription expected = {0};
        gguf_scheme_describe(&SCHEMES[i], &expected);
        if (has_same_stages(description, &expected)) {
            return &SCHEMES[i];
        }
    }
    return NULL;
}
