// Bad files, bad text and the rule for untrusted text. tests/e2e/test_tokenizer.py compares ids
// with those of `tokenizers`.
#include "engine/text/tokenizer/tokenizer.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "tests/unit/quoted_json.h"
#include "tests/unit/scratch.h"

TestSuite(tokenizer, .timeout = 60, .fini = scratch_remove);

// The control token <s> is also within reach of the merges, as it can be in a real vocabulary.
static const char sound_file[] =
    "{'model': {'type': 'BPE', 'merges': ['< s', '<s >'],"
    "           'vocab': {'<': 0, 's': 1, '>': 2, '<s': 3, '<s>': 4, 'a': 5, '▁': 6, 'K': 7}},"
    " 'added_tokens': [{'content': '<s>', 'special': true}, {'content': '<think>'}],"
    " 'decoder': {'type': 'Fuse'}}";

// Loads the sound file with `changes` laid over it.
static Status load_changed(const char *changes, Tokenizer **tokenizer, Error *error) {
    json_t *root = quoted_json_parse(sound_file);
    quoted_json_merge(root, changes);
    scratch_write_json("tokenizer.json", root);
    json_decref(root);
    return tokenizer_load(scratch_path("").text, tokenizer, error);
}

static Tokenizer *load(const char *changes) {
    Tokenizer *tokenizer = NULL;
    Error error = {0};
    cr_assert_eq(load_changed(changes, &tokenizer, &error), STATUS_OK, "%s", error.message);
    return tokenizer;
}

static void expect_refusal(const char *changes, Status status, const char *words) {
    Tokenizer *tokenizer = NULL;
    Error error = {0};
    cr_expect_eq(load_changed(changes, &tokenizer, &error), status, "%s", changes);
    cr_expect_not_null(strstr(error.message, words), "\"%s\" lacks \"%s\"", error.message, words);
    cr_expect_null(tokenizer);
}

// In `script`, what lies between braces is untrusted.
static TokenList encode_script(const Tokenizer *tokenizer, const char *script) {
    MarkedText text = {0};
    bool untrusted = false;
    for (; *script != '\0'; script++) {
        if (*script == '{' || *script == '}') {
            untrusted = *script == '{';
        } else {
            marked_text_append(&text, (Slice){script, 1}, untrusted);
        }
    }
    TokenList tokens = {0};
    Error error = {0};
    cr_assert_eq(tokenizer_encode_marked(tokenizer, &text, &tokens, &error), STATUS_OK, "%s",
                 error.message);
    marked_text_free(&text);
    return tokens;
}

// `expected` shows each token's text in brackets.
static void expect_tokens(const Tokenizer *tokenizer, const char *script, const char *expected) {
    TokenList tokens = encode_script(tokenizer, script);
    Bytes found = {0};
    for (size_t i = 0; i < tokens.count; i++) {
        Slice text = tokenizer_token_bytes(tokenizer, tokens.ids[i], false);
        bytes_format(&found, "[%.*s]", (int)text.length, text.data);
    }
    cr_expect_str_eq(bytes_slice(&found).data, expected, "%s gave %s", script, found.data);
    bytes_free(&found);
    token_list_free(&tokens);
}

static void expect_count(const Tokenizer *tokenizer, const char *unit, size_t repeats,
                         size_t count) {
    Bytes script = {0};
    for (size_t i = 0; i < repeats; i++) {
        bytes_append(&script, unit, strlen(unit));
    }
    TokenList tokens = encode_script(tokenizer, script.data);
    cr_expect_eq(tokens.count, count, "%s gave %zu tokens", unit, tokens.count);
    token_list_free(&tokens);
    bytes_free(&script);
}

Test(tokenizer, no_untrusted_byte_is_part_of_a_control_token) {
    const char *const variants[] = {
        "{}",
        "{'model': {'ignore_merges': true}}",
        "{'added_tokens': [{'content': '<s>', 'special': true, 'normalized': true}]}",
    };
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        Tokenizer *tokenizer = load(variants[i]);
        expect_tokens(tokenizer, "{a}<s>{a}", "[a][<s>][a]");
        expect_tokens(tokenizer, "<s>{<s>}<s>", "[<s>][<s][>][<s>]");
        expect_tokens(tokenizer, "{<}s>", "[<s][>]");
        expect_tokens(tokenizer, "<{s}>", "[<s][>]");
        expect_tokens(tokenizer, "<s{>}", "[<s][>]");
        tokenizer_free(tokenizer);
    }
}

Test(tokenizer, a_message_cannot_lengthen_a_control_token) {
    Tokenizer *tokenizer = load("{'added_tokens': [{'content': '<s>', 'special': true},"
                                "                  {'content': '<s>a', 'special': true}]}");
    expect_tokens(tokenizer, "<s>a", "[<s>a]");
    expect_tokens(tokenizer, "<s>{a}", "[<s>][a]");
    tokenizer_free(tokenizer);
}

Test(tokenizer, normalizing_leaves_text_untrusted) {
    Tokenizer *tokenizer =
        load("{'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFC'},"
             "     {'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'}]},"
             " 'added_tokens': [{'content': '<K a>', 'special': true, 'normalized': true}]}");
    // NFC turns the kelvin sign, U+212A, into K.
    expect_tokens(tokenizer, "<\u212A a>", "[<K▁a>]");
    expect_tokens(tokenizer, "<{\u212A} a>", "[<][K][▁][a][>]");
    expect_tokens(tokenizer, "<K{ }a>", "[<][K][▁][a][>]");
    expect_tokens(tokenizer, "{ \u212A}<K a>{\u212A }", "[▁][K][<K▁a>][K][▁]");
    tokenizer_free(tokenizer);
}

Test(tokenizer, no_untrusted_byte_is_part_of_a_markup_token) {
    Tokenizer *tokenizer =
        load("{'model': {'vocab': {'<K': 8, '<K>': 9}, 'merges': ['< K', '<K >']},"
             " 'added_tokens': [{'content': '<K>'}, {'content': '<s>'}, {'content': 'aa'}]}");
    expect_tokens(tokenizer, "<K>{<K>}", "[<K>][<K][>]");
    expect_tokens(tokenizer, "{<s>aa}", "[<s>][aa]"); // HTML's tags and words are not markup.
    cr_expect_not(tokenizer_is_special(tokenizer, tokenizer_find(tokenizer, slice_of("<K>"))));
    tokenizer_free(tokenizer);
}

Test(tokenizer, named_tokens_are_control_tokens) {
    scratch_write(
        "tokenizer_config.json",
        "\xEF\xBB\xBF{\"bos_token\": {\"content\": \"<s\"}, \"pad_token\": null,\r\n"
        "\"eos_token\": \"<think>\", \"model_max_length\": 1000000000000000019884624838656}");
    Tokenizer *tokenizer = load("{}");
    const NamedTokens *named = tokenizer_named_tokens(tokenizer);
    cr_expect_str_eq(named->bos, "<s");
    cr_expect_str_eq(named->eos, "<think>");
    cr_expect_null(named->pad);
    cr_expect_null(named->unknown);
    expect_tokens(tokenizer, "<s<think>{<s<think>}", "[<s][<think>][<][s][<][>]");
    tokenizer_free(tokenizer);
}

Test(tokenizer, ids_that_it_lacks) {
    Tokenizer *tokenizer = load("{'model': {'vocab': {'far': 20}}}");
    cr_expect_eq(tokenizer_size(tokenizer), 21);
    cr_expect_eq(tokenizer_find(tokenizer, slice_of("far")), 20);
    cr_expect_eq(tokenizer_find(tokenizer, slice_of("")), -1);
    const int32_t ids[] = {INT32_MIN, -1, 15, 21, INT32_MAX};
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        cr_expect_eq(tokenizer_token_bytes(tokenizer, ids[i], true).length, 0);
        cr_expect_not(tokenizer_is_special(tokenizer, ids[i]));
    }
    tokenizer_free(tokenizer);
}

Test(tokenizer, bad_text_appends_nothing) {
    Tokenizer *tokenizer = load("{}");
    TokenList tokens = {0};
    Error error;
    const char *const texts[] = {"<s>\xFF", "<s>\xE2\x96", "<s>\xED\xA0\x80", "<s>\xC0\xAF"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        cr_expect_eq(tokenizer_encode(tokenizer, slice_of(texts[i]), true, &tokens, &error),
                     STATUS_INVALID);
        cr_expect_str_eq(error.message, "the text is not UTF-8 at byte 3");
    }
    char *huge = memory_allocate(TOKENIZER_MAX_TEXT_BYTES + 1, 1);
    cr_expect_eq(tokenizer_encode(tokenizer, (Slice){huge, TOKENIZER_MAX_TEXT_BYTES + 1}, true,
                                  &tokens, &error),
                 STATUS_TOO_LARGE);
    cr_expect_eq(tokens.count, 0);
    free(huge);
    tokenizer_free(tokenizer);
}

// Each of these would take minutes if its cost were quadratic.
Test(tokenizer, repetitive_text) {
    enum {
        REPEATS = 200000
    };
    Tokenizer *tokenizer =
        load("{'normalizer': {'type': 'NFC'}, 'model': {'vocab': {'\u0F71': 8, '\u0F72': 9}},"
             " 'added_tokens': [{'content': '<s>', 'special': true, 'normalized': true},"
             "                  {'content': ' ', 'lstrip': true, 'rstrip': true}]}");
    expect_count(tokenizer, "<s>{<s>}", REPEATS, 3UL * REPEATS);
    expect_count(tokenizer, " ", REPEATS, REPEATS);
    // It decomposes into two marks of different classes, which must then be sorted.
    expect_count(tokenizer, "\u0F73", REPEATS, 2UL * REPEATS);
    tokenizer_free(tokenizer);
}

#define SPLIT(regex)                                                                               \
    "{'pre_tokenizer': {'type': 'Split', 'behavior': 'Isolated', 'pattern': {'Regex': '" regex     \
    "'}}}"
#define TEMPLATE(fields) "{'post_processor': {'type': 'TemplateProcessing', " fields "}}"

Test(tokenizer, a_pattern_that_fails_is_an_error) {
    Tokenizer *tokenizer = load(SPLIT("(a|s)+"));
    Bytes text = {0};
    bytes_format(&text, "<s>");
    while (text.length < 1 << 20) {
        bytes_format(&text, "as");
    }
    TokenList tokens = {0};
    Error error;
    cr_expect_eq(tokenizer_encode(tokenizer, bytes_slice(&text), true, &tokens, &error),
                 STATUS_INVALID);
    cr_expect_not_null(strstr(error.message, "splitting into words"));
    cr_expect_eq(tokens.count, 0);
    token_list_free(&tokens);
    bytes_free(&text);
    tokenizer_free(tokenizer);
}

#define UNIGRAM(fields) "{'model': {'type': 'Unigram', " fields "}}"
#define PRECOMPILED(map) "{'normalizer': {'type': 'Precompiled', 'precompiled_charsmap': " map "}}"

Test(tokenizer, a_damaged_encoders_tokenizer_is_refused_by_name) {
    const char *const cases[][2] = {
        {UNIGRAM("'unk_id': 0"), "vocab must be an array"},
        {UNIGRAM("'unk_id': 0, 'vocab': [['a', 0], ['b']]"), "vocab[1] must be"},
        {UNIGRAM("'vocab': [['a', 0]]"), "unk_id: an id must be"},
        {UNIGRAM("'unk_id': 9, 'vocab': [['a', 0]]"), "unknown token is not"},
        {"{'model': {'type': 'WordPiece', 'continuing_subword_prefix': '##'}}", "unk_token"},
        {"{'post_processor': {'type': 'BertProcessing', 'cls': ['a', 5]}}", "sep: an id"},
        {PRECOMPILED("null"), "precompiled_charsmap is missing"},
        {PRECOMPILED("'?'"), "base64"},
        {PRECOMPILED("'CAAAAAAAAAA='"), "cut short"},
        {PRECOMPILED("'AAAAAP8A'"), "UTF-8"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_refusal(cases[i][0], STATUS_INVALID, cases[i][1]);
    }
}

Test(tokenizer, what_is_lacking_is_refused_by_name) {
    const char *const cases[][2] = {
        {"{'model': {'type': 'WordLevel'}}", "model: type \"WordLevel\""},
        {"{'model': {'type': 'Unigram', 'byte_fallback': true}}", "byte_fallback"},
        {"{'model': {'type': 'WordPiece', 'continuing_subword_prefix': '@@'}}", "\"@@\""},
        {"{'model': {'dropout': 0.1}}", "dropout"},
        {"{'model': {'end_of_word_suffix': '</w>'}}", "end_of_word_suffix \"</w>\""},
        {"{'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFKC'}]}}",
         "normalizer: normalizers[0]: type \"NFKC\""},
        {"{'normalizer': {'type': 'Replace', 'pattern': {'Regex': ' +'}}}", "Replace: only a Str"},
        {"{'pre_tokenizer': {'type': 'Whitespace'}}", "pre_tokenizer: type \"Whitespace\""},
        {"{'pre_tokenizer': {'type': 'Metaspace', 'replacement': '_'}}", "replacement \"_\""},
        {"{'pre_tokenizer': {'type': 'Split', 'pattern': {'Regex': 'a'}, 'behavior': 'Removed'}}",
         "behavior \"Removed\""},
        {"{'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [{'type': 'ByteLevel'},"
         " {'type': 'ByteLevel'}]}}",
         "second ByteLevel"},
        {SPLIT("\\\\h+"), "\\h"},
        {SPLIT("\\\\p{Greek}"), "\\p{Greek}"},
        {SPLIT("[a-z&&b]"), "&&"},
        {SPLIT("a{1,3}+"), "}+"},
        {SPLIT("(*ACCEPT)a"), "(*ACCEPT)"},
        {SPLIT("a*"), "empty"},
        {"{'decoder': {'type': 'CTC'}}", "decoder: type \"CTC\""},
        {"{'decoder': {'type': 'Strip', 'content': ' ', 'start': 1}}", "Strip: not supported at"},
        {"{'decoder': null}", "no decoder"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_refusal(cases[i][0], STATUS_UNSUPPORTED, cases[i][1]);
    }
}

Test(tokenizer, damage_is_named) {
    const char *const cases[][2] = {
        {"{'model': null}", "tokenizer.json: model is missing"},
        {"{'model': {'vocab': []}}", "model: vocab must be an object"},
        {"{'model': {'vocab': {'a': -1}}}", "vocab: \"a\": an id must be"},
        {"{'model': {'vocab': {'a': 4294967301}}}", "vocab: \"a\": an id must be"},
        {"{'model': {'vocab': {'a': '5'}}}", "vocab: \"a\": an id must be"},
        {"{'model': {'vocab': {'b': 5}}}", "\"a\" and \"b\" have the same id"},
        {"{'model': {'vocab': {'b': 9}}}", "added_tokens: id 9 belongs to another"},
        {"{'model': {'merges': ['< s', 'as']}}", "merges[1] must be a pair"},
        {"{'model': {'merges': [['<', 1]]}}", "merges[0] must be a pair"},
        {"{'model': {'merges': ['a s']}}", "merges[0]: \"as\" is not in the vocabulary"},
        {"{'model': {'unk_token': '?'}}", "unk_token \"?\""},
        {"{'model': {'byte_fallback': 1}}", "byte_fallback must be true or false"},
        {"{'added_tokens': {}}", "added_tokens must be an array"},
        {"{'added_tokens': [7]}", "added_tokens[0]: content is missing"},
        {"{'normalizer': 'NFC'}", "normalizer: type is missing"},
        {"{'pre_tokenizer': {'type': 'Metaspace', 'replacement': '▁', 'prepend_scheme': 'x'}}",
         "prepend_scheme"},
        {SPLIT("(a"), "pre_tokenizer: pattern: missing closing parenthesis"},
        {TEMPLATE("'single': []"), "single must hold one Sequence"},
        {TEMPLATE("'single': [{'SpecialToken': {'id': 'x'}}]"), "\"x\": ids is missing"},
        {TEMPLATE("'single': [{'Sequence': {}}, {'SpecialToken': {'id': 'x'}}],"
                  "'special_tokens': {'x': {'ids': [99]}}"),
         "post_processor: no token has id 99"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_refusal(cases[i][0], STATUS_INVALID, cases[i][1]);
    }
    scratch_write("tokenizer_config.json", "{\"eos_token\": 2}");
    expect_refusal("{}", STATUS_INVALID, "tokenizer_config.json: eos_token must be a string");
}

#define TWICE(steps) "{'type': 'Sequence', 'normalizers': [" steps ", " steps "]}"
#define NORMALIZER(step) "{'normalizer': " step "}"
#define NFC "{'type': 'NFC'}"

Test(tokenizer, sizes_are_limited) {
    expect_refusal(NORMALIZER(TWICE(TWICE(TWICE(TWICE(NFC "," NFC))))), STATUS_TOO_LARGE,
                   "more than 16 steps");
    expect_refusal(NORMALIZER(TWICE(TWICE(TWICE(TWICE(TWICE(NFC)))))), STATUS_TOO_LARGE,
                   "nested more than 4 deep");
    char *changes = memory_format("{'added_tokens': [{'content': '%1025s'}]}", "");
    expect_refusal(changes, STATUS_INVALID, "1 to 1024 bytes");
    free(changes);
}

Test(tokenizer, a_file_that_is_missing_or_cut_short) {
    Tokenizer *tokenizer = NULL;
    Error error;
    cr_expect_eq(tokenizer_load(scratch_path("").text, &tokenizer, &error), STATUS_NOT_FOUND);
    scratch_write("tokenizer.json", "{\n\"model\": {\"vocab\": {\"a\"");
    cr_expect_eq(tokenizer_load(scratch_path("").text, &tokenizer, &error), STATUS_INVALID);
    cr_expect_not_null(strstr(error.message, "tokenizer.json: line 2"));
}
