#include "server/base/json_text.h"

#include <string.h>

#include "config/base/field.h"
#include "server/base/utf8.h"

void json_text_literal(Bytes *out, const char *literal) {
    bytes_append(out, literal, strlen(literal));
}

void json_text_separate(Bytes *list) {
    if (list->length > 0) {
        json_text_literal(list, ",");
    }
}

void json_text_count(Bytes *out, size_t count) {
    if (count >= 10) {
        json_text_count(out, count / 10);
    }
    bytes_append(out, &"0123456789"[count % 10], 1);
}

void json_text_string(Bytes *out, Slice text) {
    json_t *string = json_stringn(text.data, text.length);
    if (string == NULL) {
        Bytes repaired = {0};
        Utf8Decoder decoder = {0};
        utf8_decode(&decoder, text, &repaired);
        utf8_finish(&decoder, &repaired);
        string = json_stringn(repaired.data, repaired.length);
        bytes_free(&repaired);
    }
    json_text_value(out, string);
}

void json_text_escape(Bytes *out, char byte) {
    static const char plain[] = "\"\\\b\f\n\r\t";
    const char *known = memchr(plain, byte, sizeof plain - 1);
    if (known != NULL) {
        bytes_format(out, "\\%c", "\"\\bfnrt"[known - plain]);
    } else {
        bytes_format(out, "\\u%04x", (unsigned)byte);
    }
}

void json_text_value(Bytes *out, json_t *value) {
    // All ASCII, because some clients split a stream into lines at U+0085 and U+2028 too.
    INVARIANT(field_dump(value, JSON_ENSURE_ASCII, out));
    json_decref(value);
}
