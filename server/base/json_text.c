#include "server/base/json_text.h"

#include <float.h>
#include <math.h>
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

// An embedding has thousands of numbers below 1, and printf takes ten times as long for each.
void json_text_float(Bytes *out, float number) {
    double scaled = fabs((double)number) * 1e9;
    if (!(scaled >= 1e5 && scaled < 1e9)) {
        float finite = isfinite(number) ? number : number > 0 ? FLT_MAX : -FLT_MAX;
        bytes_format(out, "%#.9g", (double)finite);
        bytes_append(out, "0", out->data[out->length - 1] == '.');
        return;
    }
    char text[JSON_TEXT_FLOAT_BYTES] = "-0.";
    size_t point = strlen(text);
    size_t length = point + 9;
    for (; scaled < 1e8; length++) {
        scaled *= 10;
    }
    uint32_t digits = (uint32_t)(scaled + 0.5);
    for (size_t i = length; i > point; digits /= 10) {
        text[--i] = (char)('0' + digits % 10);
    }
    bytes_append(out, text + (number > 0), length - (number > 0));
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
