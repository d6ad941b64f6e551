#include "engine/text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"

// What \s means to Oniguruma. PCRE2's also takes U+180E.
#define WHITE_SPACE "\\p{Z}\\t-\\r\\x{85}"

// Since 10.40, PCRE2's \p{Han} also takes the punctuation that Han shares with other scripts.
#define HAN "\\p{Han}"
#define ONLY_HAN (PCRE2_MINOR >= 40 ? "\\p{sc:Han}" : HAN)

// A match may step back through a whole run of spaces or capitals, and PCRE2's usual limit of ten
// million steps is less than a prompt's length.
enum {
    MATCH_LIMIT = 1 << 30
};

struct Pattern {
    pcre2_code *code;
    pcre2_match_context *context;
};

// Whether the escape at `source` means the same to both libraries. Of the properties, only the
// general categories, such as \p{L} and \p{Lu}, do.
static bool is_shared_escape(const char *source) {
    char letter = source[1];
    if (letter == 'p' || letter == 'P') {
        return strcspn(source, "}") <= strlen("\\p{Lu");
    }
    return letter != '\0' && (!isalnum((unsigned char)letter) || strchr("dDfnrt", letter) != NULL);
}

// Whether Oniguruma alone sees a nested class, an intersection, a repeat of a repeat, a count with
// no lower bound or a dot that takes newlines, or PCRE2 alone a control verb.
static bool is_foreign_syntax(const char *source, bool in_class) {
    if (in_class) {
        return source[0] == '[' || strncmp(source, "&&", 2) == 0;
    }
    return (isdigit((unsigned char)source[0]) && strncmp(source + 1, "}+", 2) == 0) ||
           strncmp(source, "{,", 2) == 0 || strncmp(source, "(?m", 3) == 0 ||
           strncmp(source, "(*", 2) == 0;
}

static Status translate(const char *source, Bytes *result, Error *error) {
    bool in_class = false;
    while (*source != '\0') {
        bool escape = source[0] == '\\';
        size_t length = escape ? 2 : 1;
        if (escape && source[1] == 's') {
            bytes_format(result, "%s", in_class ? WHITE_SPACE : "[" WHITE_SPACE "]");
        } else if (escape && source[1] == 'S' && !in_class) {
            bytes_format(result, "%s", "[^" WHITE_SPACE "]");
        } else if (strncmp(source, HAN, strlen(HAN)) == 0) {
            bytes_format(result, "%s", ONLY_HAN);
            length = strlen(HAN);
        } else if (escape ? is_shared_escape(source) : !is_foreign_syntax(source, in_class)) {
            in_class = source[0] == '[' || (in_class && source[0] != ']');
            bytes_append(result, source, length);
        } else {
            return error_set(error, STATUS_UNSUPPORTED, "the syntax at \"%s\" is not supported",
                             source);
        }
        source += length;
    }
    return STATUS_OK;
}

static Status describe_failure(int cause, Error *error) {
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(cause, message, sizeof message);
    return error_set(error, STATUS_INVALID, "%s", (const char *)message);
}

static Status compile(Slice source, Pattern *pattern, Error *error) {
    int cause = 0;
    PCRE2_SIZE offset = 0;
    pattern->code = pcre2_compile((PCRE2_SPTR)source.data, source.length,
                                  PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &cause, &offset, NULL);
    if (pattern->code == NULL) {
        return describe_failure(cause, error);
    }
    uint32_t matches_empty = 0;
    pcre2_pattern_info(pattern->code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty) {
        return error_set(error, STATUS_UNSUPPORTED, "matching the empty text is not supported");
    }
    // Where the system forbids this, PCRE2 interprets the pattern.
    pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE);
    pattern->context = pcre2_match_context_create(NULL);
    INVARIANT(pattern->context != NULL);
    pcre2_set_match_limit(pattern->context, MATCH_LIMIT);
    return STATUS_OK;
}

Status pattern_compile(const char *source, Pattern **pattern, Error *error) {
    *pattern = memory_allocate(1, sizeof **pattern);
    AUTO_FREE Bytes translated = {0};
    TRY(translate(source, &translated, error));
    return compile(bytes_slice(&translated), *pattern, error);
}

void pattern_free(Pattern *pattern) {
    if (pattern != NULL) {
        pcre2_code_free(pattern->code);
        pcre2_match_context_free(pattern->context);
        free(pattern);
    }
}

static Status split_word(const Pattern *pattern, pcre2_match_data *match, Slice word,
                         bool keep_gaps, SliceList *pieces, Error *error) {
    const PCRE2_SIZE *edges = pcre2_get_ovector_pointer(match);
    for (size_t offset = 0; offset < word.length; offset = edges[1]) {
        // PCRE2 would otherwise check the rest of the text's UTF-8 at every match.
        int outcome = pcre2_match(pattern->code, (PCRE2_SPTR)word.data, word.length, offset,
                                  PCRE2_NO_UTF_CHECK, match, pattern->context);
        if (outcome < 0 && outcome != PCRE2_ERROR_NOMATCH) {
            return error_wrap(error, describe_failure(outcome, error), "splitting into words");
        }
        size_t gap_end = outcome == PCRE2_ERROR_NOMATCH ? word.length : edges[0];
        if (keep_gaps && gap_end > offset) {
            slice_list_append(pieces, slice_between(word, offset, gap_end));
        }
        if (outcome == PCRE2_ERROR_NOMATCH) {
            break;
        }
        slice_list_append(pieces, slice_between(word, edges[0], edges[1]));
    }
    return STATUS_OK;
}

Status pattern_split(const Pattern *pattern, const SliceList *words, bool keep_gaps,
                     SliceList *pieces, Error *error) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    INVARIANT(match != NULL);
    Status status = STATUS_OK;
    for (size_t i = 0; i < words->count && status == STATUS_OK; i++) {
        status = split_word(pattern, match, slice_list_get(words, i), keep_gaps, pieces, error);
    }
    pcre2_match_data_free(match);
    return status;
}
