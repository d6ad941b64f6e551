#include "engine/text/tokenizer/gguf_schemes.h"

#include <string.h>

#include "config/base/memory.h"
#include "config/base/words.h"

// The patterns are those of each model's own tokenizer.json.
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define WORDS CONTRACTION "|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define RAW_SPACES "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+" // The line breaks are not escaped.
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

#define CASED_WORD(upper, lower) LEAD UPPER upper LOWER lower CONTRACTION "?|"
#define GPT4O_PATTERN                                                                              \
    CASED_WORD("*", "+") CASED_WORD("+", "*") "\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES
#define QWEN35_PATTERN                                                                             \
    CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES
#define MINICPM5_PATTERN WORDS "\\p{N}+| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define SEED_PATTERN                                                                               \
    CONTRACTION "|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+" RAW_SPACES
#define BLOOM_PATTERN " ?[^(\\s|.,!?…。，、।۔،)]+"

// The letters that have a case, as DeepSeek lists them. Later versions of Unicode have more.
#define DEEPSEEK_LETTERS                                                                           \
    "A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293\u0295-\u02AF"   \
    "\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C\u038E-\u03A1"           \
    "\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5\u13F8-\u13FD"  \
    "\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D"  \
    "\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D\u1F5F-\u1F7D\u1F80-\u1FB4"          \
    "\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3\u1FD6-\u1FDB\u1FE0-\u1FEC"         \
    "\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128"     \
    "\u212A-\u212D\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B"    \
    "\u2C7E-\u2CE4\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787"   \
    "\uA78B-\uA78E\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A"               \
    "\U00010400-\U0001044F\U000104B0-\U000104D3\U000104D8-\U000104FB\U00010C80-\U00010CB2"         \
    "\U00010CC0-\U00010CF2\U000118A0-\U000118DF\U0001E900-\U0001E943"
#define DEEPSEEK_MARKS "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+"
#define DEEPSEEK_ASIAN "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+"
#define DEEPSEEK_V3_ASIAN "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+"
#define DEEPSEEK_V3_WORDS                                                                          \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|"                                       \
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*" RAW_SPACES

static const GgufScheme SCHEMES[] = {
    {"gpt-2",
     {GPT2_PATTERN},
     .aliases = "phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4"},
    {"llama-bpe",
     {LLAMA3_PATTERN},
     .aliases = "llama3 llama-v3 lfm2 midm-2.0",
     .ignore_merges = true,
     .adds_bos = true},
    {"dbrx", {LLAMA3_PATTERN}, .aliases = "smaug-bpe chatglm-bpe"},
    {"glm4", {LLAMA3_PATTERN}, .aliases = "glm5", .ignore_merges = true},
    {"qwen2", {QWEN_PATTERN}, .aliases = "deepseek-r1-qwen f2llmv2", .composes = true},
    {"stablelm2", {QWEN_PATTERN}, .aliases = "megrez kormo hunyuan solar-open grok-2"},
    {"qwen35", {QWEN35_PATTERN}, .composes = true},
    {"tekken", {TEKKEN_PATTERN}, .aliases = "pixtral", .ignore_merges = true, .adds_bos = true},
    {"gpt-4o", {GPT4O_PATTERN}, .aliases = "llama4 kanana2 minimax-m2"},
    {GGUF_SCHEME_KIMI, {KIMI_PATTERN}, .ignore_merges = true, .ranks_by_id = true},
    {"smollm",
     {"\\p{N}", GPT2_PATTERN},
     .aliases = "refact starcoder command-r codeshell exaone minerva-7b mellum2"},
    {"minicpm5", {"\\p{N}{1,3}", MINICPM5_PATTERN}, .ignore_merges = true},
    {"seed-coder", .patterns = {SEED_PATTERN}},
    {"bloom", {BLOOM_PATTERN}, .aliases = "poro-chat gpt3-finnish"},
    {"viking", .patterns = {BLOOM_PATTERN, "\\p{N}"}},
    // llama.cpp takes Llama 3's pattern for it, which is not the model's.
    {"falcon3",
     {PUNCTUATION_PATTERN "+", GPT2_PATTERN},
     .spelt_pattern = "\\p{N}",
     .adds_bos = true},
    {"deepseek-llm", .patterns = {"[\r\n]", "\\s?[" DEEPSEEK_LETTERS "]+", DEEPSEEK_MARKS, "\\s+$",
                                  DEEPSEEK_ASIAN, "\\p{N}+"}},
    {"deepseek-coder",
     .patterns = {"[\r\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_ASIAN, "\\p{N}"}},
    {"deepseek-v3",
     {"\\p{N}{1,3}", DEEPSEEK_V3_ASIAN, DEEPSEEK_V3_WORDS},
     .aliases = "hunyuan-dense joyai-llm"},
};

const GgufScheme *gguf_scheme_named(const char *name) {
    for (const GgufScheme *scheme = SCHEMES; scheme < SCHEMES + COUNT_OF(SCHEMES); scheme++) {
        if (strcmp(name, scheme->name) == 0 ||
            (scheme->aliases && words_have(scheme->aliases, slice_of(name)))) {
            return scheme;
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
    description->pre_tokenizers[count++] = (PreTokenizerStep){PRE_TOKENIZER_SPELL_BYTES, NULL};
    description->pre_tokenizers[count] =
        (PreTokenizerStep){PRE_TOKENIZER_SPLIT, scheme->spelt_pattern};
    description->pre_tokenizer_count = count + (scheme->spelt_pattern != NULL);
    description->bpe.ignore_merges = scheme->ignore_merges;
    description->bpe.ranks_by_id = scheme->ranks_by_id;
    description->decoder.byte_alphabet = true;
}

// A pattern that takes whatever is no letter, digit or space leaves no gaps, so it is all one
// whether they are kept.
static bool is_same_step(PreTokenizerStep step, PreTokenizerStep expected) {
    bool keeps_matches = step.kind == PRE_TOKENIZER_KEEP_MATCHES && expected.text != NULL &&
                         strstr(expected.text, "[^\\s\\p{L}") != NULL;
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
        same = is_same_step(description->pre_tokenizers[i], expected->pre_tokenizers[i]);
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
