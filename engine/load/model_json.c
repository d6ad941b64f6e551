#include "engine/load/model_json.h"

#include <fnmatch.h>
#include <string.h>

#include "config/base/file.h"
#include "config/base/memory.h"

#define FIRST_HALF "\\\\u[dD][89abAB]??"
#define SECOND_HALF "\\\\u[dD][c-fC-F]??"

enum {
    SAFE_DIGITS = 18, // Any integer of so many fits in 64 bits.
    ESCAPE_LENGTH = 6,
};

static bool is_escape(const char *text, const char *pattern) {
    char escape[ESCAPE_LENGTH + 1] = "";
    memcpy(escape, text, strnlen(text, ESCAPE_LENGTH));
    return fnmatch(pattern, escape, 0) == 0;
}

// Mends the halves of pairs in place, and returns the string's end.
static char *pass_string(char *text) {
    for (text++; *(text += strcspn(text, "\"\\")) == '\\' && text[1] != '\0'; text += 2) {
        if (text[1] != 'u') {
            continue;
        }
        if (is_escape(text, FIRST_HALF) && is_escape(text + ESCAPE_LENGTH, SECOND_HALF)) {
            text += ESCAPE_LENGTH;
        } else if (is_escape(text, FIRST_HALF) || is_escape(text, SECOND_HALF)) {
            memcpy(text, "\\uFFFD", ESCAPE_LENGTH);
        }
    }
    return text + (*text != '\0');
}

static void append_word(Slice word, Bytes *standard) {
    Slice magnitude = word.data[0] == '-' ? (Slice){word.data + 1, word.length - 1} : word;
    if (slice_equal(word, slice_of("NaN")) || slice_equal(magnitude, slice_of("Infinity"))) {
        bytes_format(standard, "{}");
        return;
    }
    bytes_append(standard, word.data, word.length);
    if (word.length > SAFE_DIGITS && strspn(magnitude.data, "0123456789") == magnitude.length) {
        bytes_format(standard, ".0");
    }
}

// Lines keep their numbers, and whatever is no JSON of either kind is left for the parser to name.
static void standardize(Bytes *text, Bytes *standard) {
    bytes_append(standard, "", 0); // So that even an empty file has a text.
    for (char *rest = text->data, *end; rest < text->data + text->length; rest = end) {
        size_t length = strcspn(rest, "\"{}[],: \t\r\n");
        if (length > 0) {
            end = rest + length;
            append_word((Slice){rest, length}, standard);
        } else {
            end = *rest == '"' ? pass_string(rest) : rest + 1 + strspn(rest + 1, " ");
            bytes_append(standard, rest, (size_t)(end - rest));
        }
    }
}

Status model_json_read(const char *path, size_t limit, json_t **object, Error *error) {
    Bytes text = {0};
    TRY(file_read_text(path, limit, &text, error));
    AUTO_FREE Bytes standard = {0};
    standardize(&text, &standard);
    bytes_free(&text);
    return file_parse_json(path, &standard, JSON_ALLOW_NUL, object, error);
}

Status model_json_read_in(const char *folder, const char *name, size_t limit, json_t **object,
                          Error *error) {
    AUTO_FREE char *path = memory_format("%s/%s", folder, name);
    return model_json_read(path, limit, object, error);
}
