#include "engine/text/tokenizer/read_stages.h"

#include <string.h>

#include "config/base/memory.h"
#include "config/base/words.h"
#include "engine/text/tokenizer/fields.h"
#include "engine/text/tokenizer/read_frames.h"

enum {
    MAX_SEQUENCE_DEPTH = 4
};

typedef struct {
    TokenizerDescription *description;
    bool has_frames;
    bool decoder_fused; // The decoder has joined the tokens, so later steps see one text.
} StageReader;

typedef Status ReadStep(StageReader *reader, const json_t *step, Error *error);

static Status add_normalizer(StageReader *reader, Normalizer normalizer, Error *error) {
    TokenizerDescription *description = reader->description;
    if (description->normalizer_count == TOKENIZER_MAX_STEPS) {
        return error_set(error, STATUS_TOO_LARGE, "more than %d steps", TOKENIZER_MAX_STEPS);
    }
    description->normalizers[description->normalizer_count++] = normalizer;
    return STATUS_OK;
}

static Status add_pre_tokenizer(StageReader *reader, PreTokenizerKind kind, const char *text,
                                Error *error) {
    TokenizerDescription *description = reader->description;
    if (description->pre_tokenizer_count == TOKENIZER_MAX_STEPS) {
        return error_set(error, STATUS_TOO_LARGE, "more than %d steps", TOKENIZER_MAX_STEPS);
    }
    description->pre_tokenizers[description->pre_tokenizer_count++] =
        (PreTokenizerStep){kind, text};
    return STATUS_OK;
}

// A pattern is either {"String": ...} or {"Regex": ...}, and each step supports one `form`.
static Status find_pattern(const json_t *step, const char *form, json_t **pattern, Error *error) {
    TRY(field_require(step, "pattern", JSON_OBJECT, pattern, error));
    if (field_get(*pattern, form) == NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "only a %s pattern is supported", form);
    }
    return STATUS_OK;
}

static Status expect_replacement(const json_t *step, const char *from, const char *to,
                                 Error *error) {
    json_t *pattern = NULL;
    TRY(find_pattern(step, "String", &pattern, error));
    TRY(field_expect(pattern, "String", from, error));
    return field_expect(step, "content", to, error);
}

// Metaspace has the same fields as a pre-tokenizer and as a decoder.
static Status read_prepend_scheme(const json_t *step, const char **scheme, Error *error) {
    TRY(field_expect(step, "replacement", SPACE_MARK, error));
    bool add_prefix_space = true;
    TRY(field_boolean(step, "add_prefix_space", &add_prefix_space, error));
    *scheme = add_prefix_space ? "always" : "never";
    TRY(field_string(step, "prepend_scheme", scheme, error));
    if (!words_have("always first never", slice_of(*scheme))) {
        return error_set(error, STATUS_INVALID, "prepend_scheme must be always, first or never");
    }
    return STATUS_OK;
}

// Normalizers.

static Status read_nfc(StageReader *reader, const json_t *step, Error *error) {
    (void)step;
    return add_normalizer(reader, NORMALIZER_NFC, error);
}

static Status read_prepend(StageReader *reader, const json_t *step, Error *error) {
    TRY(field_expect(step, "prepend", SPACE_MARK, error));
    return add_normalizer(reader, NORMALIZER_PREPEND_MARK, error);
}

static Status read_replace(StageReader *reader, const json_t *step, Error *error) {
    if (!field_is_text(field_get(field_get(step, "pattern"), "Regex"), " {2,}")) {
        TRY(expect_replacement(step, " ", SPACE_MARK, error));
        return add_normalizer(reader, NORMALIZER_MARK_SPACES, error);
    }
    if (field_is_text(field_get(step, "content"), " ")) {
        return add_normalizer(reader, NORMALIZER_JOIN_SPACES, error);
    }
    TRY(field_expect(step, "content", SPACE_MARK, error));
    return add_normalizer(reader, NORMALIZER_MARK_RUNS, error);
}

static Status add_option(StageReader *reader, const json_t *step, const char *key, bool is_on,
                         Normalizer normalizer, Error *error) {
    TRY(field_boolean(step, key, &is_on, error));
    return is_on ? add_normalizer(reader, normalizer, error) : STATUS_OK;
}

static Status read_space_strip(StageReader *reader, const json_t *step, Error *error) {
    TRY(add_option(reader, step, "strip_left", true, NORMALIZER_STRIP_LEFT, error));
    return add_option(reader, step, "strip_right", true, NORMALIZER_STRIP_RIGHT, error);
}

static Status read_bert_normalizer(StageReader *reader, const json_t *step, Error *error) {
    bool lowercase = !json_is_false(field_get(step, "lowercase"));
    TRY(add_option(reader, step, "clean_text", true, NORMALIZER_CLEAN, error));
    TRY(add_option(reader, step, "handle_chinese_chars", true, NORMALIZER_SPACE_HAN, error));
    TRY(add_option(reader, step, "strip_accents", lowercase, NORMALIZER_STRIP_ACCENTS, error));
    return add_option(reader, step, "lowercase", true, NORMALIZER_LOWERCASE, error);
}

static Status refuse_second(bool is_second, Error *error) {
    return is_second ? error_set(error, STATUS_UNSUPPORTED, "a second one is not supported")
                     : STATUS_OK;
}

static Status read_precompiled(StageReader *reader, const json_t *step, Error *error) {
    json_t *charsmap = NULL;
    TRY(refuse_second(reader->description->charsmap.data != NULL, error));
    TRY(field_require(step, "precompiled_charsmap", JSON_STRING, &charsmap, error));
    reader->description->charsmap = field_slice(charsmap);
    return add_normalizer(reader, NORMALIZER_PRECOMPILED, error);
}

// Pre-tokenizers.

static bool marks_spaces(const TokenizerDescription *description) {
    size_t count = description->normalizer_count;
    return count > 0 && description->normalizers[count - 1] == NORMALIZER_MARK_SPACES;
}

static Status read_split(StageReader *reader, const json_t *step, Error *error) {
    json_t *pattern = NULL;
    const char *regex = NULL;
    bool invert = false;
    // Gemma's splits at spaces, of which its normalizer has left none.
    if (field_is_text(field_get(field_get(step, "pattern"), "String"), " ") &&
        marks_spaces(reader->description) && reader->description->pre_tokenizer_count == 0 &&
        !json_is_true(field_get(step, "invert"))) {
        return STATUS_OK;
    }
    TRY(find_pattern(step, "Regex", &pattern, error));
    TRY(field_string(pattern, "Regex", &regex, error));
    TRY(field_boolean(step, "invert", &invert, error));
    if (invert && field_is_text(field_get(step, "behavior"), "Removed")) {
        return add_pre_tokenizer(reader, PRE_TOKENIZER_KEEP_MATCHES, regex, error);
    }
    TRY(field_expect(step, "behavior", "Isolated", error));
    return add_pre_tokenizer(reader, PRE_TOKENIZER_SPLIT, regex, error);
}

static Status read_digits(StageReader *reader, const json_t *step, Error *error) {
    bool individual = false;
    TRY(field_boolean(step, "individual_digits", &individual, error));
    return add_pre_tokenizer(reader, PRE_TOKENIZER_SPLIT, individual ? "\\p{N}" : "\\p{N}+", error);
}

static Status read_punctuation(StageReader *reader, const json_t *step, Error *error) {
    const char *behavior = "Isolated";
    TRY(field_string(step, "behavior", &behavior, error));
    if (strcmp(behavior, "Isolated") == 0) {
        return add_pre_tokenizer(reader, PRE_TOKENIZER_SPLIT, PUNCTUATION_PATTERN, error);
    }
    TRY(field_expect(step, "behavior", "Contiguous", error));
    return add_pre_tokenizer(reader, PRE_TOKENIZER_SPLIT, PUNCTUATION_PATTERN "+", error);
}

static Status read_whitespace_split(StageReader *reader, const json_t *step, Error *error) {
    (void)step;
    return add_pre_tokenizer(reader, PRE_TOKENIZER_KEEP_MATCHES, "\\S+", error);
}

static Status read_bert_split(StageReader *reader, const json_t *step, Error *error) {
    (void)step;
    return add_pre_tokenizer(reader, PRE_TOKENIZER_KEEP_MATCHES,
                             "[^\\s" PUNCTUATION "]+|" PUNCTUATION_PATTERN, error);
}

static Status read_byte_level(StageReader *reader, const json_t *step, Error *error) {
    bool add_prefix_space = true;
    bool use_regex = true;
    TRY(field_boolean(step, "add_prefix_space", &add_prefix_space, error));
    TRY(field_boolean(step, "use_regex", &use_regex, error));
    if (add_prefix_space) {
        TRY(add_pre_tokenizer(reader, PRE_TOKENIZER_PREFIX, " ", error));
    }
    if (use_regex) {
        TRY(add_pre_tokenizer(reader, PRE_TOKENIZER_SPLIT, GPT2_PATTERN, error));
    }
    return add_pre_tokenizer(reader, PRE_TOKENIZER_SPELL_BYTES, NULL, error);
}

static Status read_metaspace(StageReader *reader, const json_t *step, Error *error) {
    const char *scheme = NULL;
    bool split = true;
    TRY(read_prepend_scheme(step, &scheme, error));
    TRY(field_boolean(step, "split", &split, error));
    TRY(add_pre_tokenizer(reader, PRE_TOKENIZER_MARK_SPACES, NULL, error));
    if (strcmp(scheme, "never") != 0) {
        bool first = strcmp(scheme, "first") == 0;
        TRY(add_pre_tokenizer(reader, first ? PRE_TOKENIZER_PREFIX_FIRST : PRE_TOKENIZER_PREFIX,
                              SPACE_MARK, error));
    }
    if (split) {
        TRY(add_pre_tokenizer(reader, PRE_TOKENIZER_SPLIT, SPACE_MARK "[^" SPACE_MARK "]*", error));
    }
    return STATUS_OK;
}

// Post-processors.

// ByteLevel only trims the offsets of tokens, and Pagoda keeps none.
static Status read_offset_trimmer(StageReader *reader, const json_t *step, Error *error) {
    (void)reader;
    (void)step;
    (void)error;
    return STATUS_OK;
}

static Status begin_frames(StageReader *reader, Error *error) {
    TRY(refuse_second(reader->has_frames, error));
    reader->has_frames = true;
    return STATUS_OK;
}

static Status read_template(StageReader *reader, const json_t *step, Error *error) {
    TRY(begin_frames(reader, error));
    return frames_read_template(step, reader->description, error);
}

static Status read_bert_frames(StageReader *reader, const json_t *step, Error *error) {
    TRY(begin_frames(reader, error));
    return frames_read_bert(step, reader->description, error);
}

static Status read_roberta_frames(StageReader *reader, const json_t *step, Error *error) {
    TRY(begin_frames(reader, error));
    return frames_read_roberta(step, reader->description, error);
}

// Decoders. Each token is decoded by itself, which is right only for steps in their usual order.

static Status require_order(bool usual, Error *error) {
    return usual ? STATUS_OK
                 : error_set(error, STATUS_UNSUPPORTED, "not supported at this place in the order");
}

static bool is_first_decoder(const StageReader *reader) {
    const Decoder *decoder = &reader->description->decoder;
    return !reader->decoder_fused && !decoder->space_marks && !decoder->byte_fallback;
}

static Status read_byte_level_decoder(StageReader *reader, const json_t *step, Error *error) {
    (void)step;
    TRY(require_order(is_first_decoder(reader), error));
    reader->description->decoder.byte_alphabet = true;
    reader->decoder_fused = true;
    return STATUS_OK;
}

static Status read_replace_decoder(StageReader *reader, const json_t *step, Error *error) {
    TRY(require_order(is_first_decoder(reader), error));
    reader->description->decoder.space_marks = true;
    return expect_replacement(step, SPACE_MARK, " ", error);
}

static Status read_metaspace_decoder(StageReader *reader, const json_t *step, Error *error) {
    const char *scheme = NULL;
    TRY(require_order(is_first_decoder(reader), error));
    TRY(read_prepend_scheme(step, &scheme, error));
    reader->description->decoder.space_marks = true;
    reader->description->decoder.drops_first_marks = strcmp(scheme, "never") != 0;
    return STATUS_OK;
}

static Status read_word_piece_decoder(StageReader *reader, const json_t *step, Error *error) {
    Decoder *decoder = &reader->description->decoder;
    TRY(require_order(is_first_decoder(reader), error));
    TRY(field_expect(step, "prefix", WORD_PIECE_PREFIX, error));
    decoder->word_pieces = decoder->cleans_up = reader->decoder_fused = true;
    return field_boolean(step, "cleanup", &decoder->cleans_up, error);
}

static Status read_byte_fallback(StageReader *reader, const json_t *step, Error *error) {
    (void)step;
    reader->description->decoder.byte_fallback = true;
    return require_order(!reader->decoder_fused, error);
}

static Status read_fuse(StageReader *reader, const json_t *step, Error *error) {
    (void)step;
    (void)error;
    reader->decoder_fused = true;
    return STATUS_OK;
}

static Status read_strip(StageReader *reader, const json_t *step, Error *error) {
    Decoder *decoder = &reader->description->decoder;
    bool drops_already = decoder->drops_first_space || decoder->drops_first_marks;
    TRY(require_order(reader->decoder_fused && !drops_already, error));
    TRY(field_expect(step, "content", " ", error));
    if (json_number_value(field_get(step, "start")) != 1 ||
        json_number_value(field_get(step, "stop")) != 0) {
        return error_set(error, STATUS_UNSUPPORTED, "only start 1 and stop 0 are supported");
    }
    decoder->drops_first_space = true;
    return STATUS_OK;
}

typedef struct {
    const char *key;
    const char *sequence_key; // Where a step of type Sequence lists its own steps.
    struct {
        const char *type;
        ReadStep *read;
    } steps[7];
} StageFormat;

static const StageFormat stage_formats[] = {
    {"normalizer",
     "normalizers",
     {{"NFC", read_nfc},
      {"Prepend", read_prepend},
      {"Replace", read_replace},
      {"Strip", read_space_strip},
      {"BertNormalizer", read_bert_normalizer},
      {"Precompiled", read_precompiled}}},
    {"pre_tokenizer",
     "pretokenizers",
     {{"Split", read_split},
      {"Digits", read_digits},
      {"Punctuation", read_punctuation},
      {"ByteLevel", read_byte_level},
      {"Metaspace", read_metaspace},
      {"WhitespaceSplit", read_whitespace_split},
      {"BertPreTokenizer", read_bert_split}}},
    {"post_processor",
     "processors",
     {{"ByteLevel", read_offset_trimmer},
      {"TemplateProcessing", read_template},
      {"BertProcessing", read_bert_frames},
      {"RobertaProcessing", read_roberta_frames}}},
    {"decoder",
     "decoders",
     {{"ByteLevel", read_byte_level_decoder},
      {"Replace", read_replace_decoder},
      {"Metaspace", read_metaspace_decoder},
      {"WordPiece", read_word_piece_decoder},
      {"ByteFallback", read_byte_fallback},
      {"Fuse", read_fuse},
      {"Strip", read_strip}}},
};

static Status read_step(StageReader *reader, const StageFormat *format, const json_t *step,
                        int depth, Error *error) {
    json_t *member = NULL;
    TRY(field_require(step, "type", JSON_STRING, &member, error));
    const char *type = json_string_value(member);
    for (size_t i = 0; i < COUNT_OF(format->steps) && format->steps[i].type != NULL; i++) {
        if (strcmp(type, format->steps[i].type) == 0) {
            return error_wrap(error, format->steps[i].read(reader, step, error), "%s", type);
        }
    }
    if (strcmp(type, "Sequence") != 0) {
        return error_set(error, STATUS_UNSUPPORTED, "type \"%s\" is not supported", type);
    }
    if (depth == MAX_SEQUENCE_DEPTH) {
        return error_set(error, STATUS_TOO_LARGE, "nested more than %d deep", MAX_SEQUENCE_DEPTH);
    }
    TRY(field_require(step, format->sequence_key, JSON_ARRAY, &member, error));
    for (size_t i = 0; i < json_array_size(member); i++) {
        Status status = read_step(reader, format, json_array_get(member, i), depth + 1, error);
        TRY(error_wrap(error, status, "%s[%zu]", format->sequence_key, i));
    }
    return STATUS_OK;
}

Status tokenizer_read_stages(const json_t *root, TokenizerDescription *description, Error *error) {
    StageReader reader = {.description = description};
    description->pair = (PairFrame){{{PAIR_FIRST, 0}, {PAIR_SECOND, 1}}, 2};
    for (size_t i = 0; i < COUNT_OF(stage_formats); i++) {
        const StageFormat *format = &stage_formats[i];
        const json_t *step = field_get(root, format->key);
        if (step != NULL) {
            TRY(error_wrap(error, read_step(&reader, format, step, 0, error), "%s", format->key));
        }
    }
    // `tokenizers` would put a space between every two tokens.
    if (field_get(root, "decoder") == NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "having no decoder is not supported");
    }
    return STATUS_OK;
}
