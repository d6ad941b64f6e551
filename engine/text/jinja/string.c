#include "engine/text/jinja/string.h"

#include <string.h>
#include <utf8proc.h>

enum {
    QUOTE_LIMIT = 400
};

String jinja_borrow(Slice bytes, bool untrusted) {
    String string = {.data = bytes.data, .length = bytes.length, .untrusted = untrusted};
    for (size_t at = 0; at < bytes.length; at++) {
        string.characters += !byte_is_continuation(bytes.data[at]);
    }
    return string;
}

Slice jinja_bytes(String string) {
    return (Slice){string.data != NULL ? string.data : "", string.length};
}

const char *jinja_terminate(Run *run, String string) {
    jinja_spend_bytes(run, string.length);
    char *copy = jinja_allocate(run, string.length + 1, 1);
    return memcpy(copy, jinja_bytes(string).data, string.length);
}

String jinja_substring(Run *run, String string, size_t start, size_t end) {
    if (start == 0 && end == string.length) {
        return string;
    }
    jinja_spend_bytes(run, end - start);
    String part = jinja_borrow((Slice){string.data + start, end - start}, string.untrusted);
    part.room = string.room;
    return part;
}

// One byte for each of the string's: 1 where it is untrusted. The string must have a room.
static char *marks_of(String string) {
    return string.room->data + string.room->capacity + (string.data - string.room->data);
}

// Copies the marks of `part`, which lies at `offset` in `whole`, unless it was there all along.
static void copy_marks(String whole, size_t offset, String part) {
    if (part.room == NULL) {
        memset(marks_of(whole) + offset, part.untrusted, part.length);
    } else if (part.data != whole.data + offset) {
        memcpy(marks_of(whole) + offset, marks_of(part), part.length);
    }
}

void jinja_append(Run *run, String *string, String piece) {
    if (piece.length == 0) {
        return;
    }
    if (string->length + piece.length > JINJA_TEXT_LIMIT) {
        jinja_stop(run, STATUS_TOO_LARGE, "the template writes more than %d MiB of text",
                   JINJA_TEXT_LIMIT >> 20);
    }
    Span span = jinja_span_join(run, (Span){string->data, string->length, string->room},
                                (Span){piece.data, piece.length, piece.room}, 2);
    String whole = {span.data, span.size, string->characters + piece.characters, span.room, false};
    copy_marks(whole, 0, *string);
    copy_marks(whole, string->length, piece);
    *string = whole;
}

void jinja_append_text(Run *run, String *string, const char *text) {
    jinja_append(run, string, jinja_borrow(slice_of(text), false));
}

void jinja_append_character(Run *run, String *string, int32_t character, bool untrusted) {
    char bytes[4];
    size_t length = (size_t)utf8proc_encode_char(character, (uint8_t *)bytes);
    jinja_append(run, string, jinja_borrow((Slice){bytes, length}, untrusted));
}

bool jinja_untrusted_at(String string, size_t offset) {
    return string.room != NULL ? marks_of(string)[offset] != 0 : string.untrusted;
}

// Where the bytes that are marked like the one at `start` end.
static size_t end_of_mark(String string, size_t start) {
    if (string.room == NULL) {
        return string.length;
    }
    const char *marks = marks_of(string);
    const char *other = memchr(marks + start, !marks[start], string.length - start);
    return other != NULL ? (size_t)(other - marks) : string.length;
}

bool jinja_any_untrusted(Run *run, String string) {
    jinja_spend_bytes(run, string.length);
    return string.length > 0 &&
           (jinja_untrusted_at(string, 0) || end_of_mark(string, 0) < string.length);
}

void jinja_export(String string, MarkedText *text) {
    for (size_t start = 0; start < string.length;) {
        size_t end = end_of_mark(string, start);
        Slice piece = {string.data + start, end - start};
        marked_text_append(text, piece, jinja_untrusted_at(string, start));
        start = end;
    }
}

int32_t jinja_next_character(String string, size_t *offset) {
    int32_t character = 0;
    ssize_t length = utf8proc_iterate((const uint8_t *)string.data + *offset,
                                      (ssize_t)(string.length - *offset), &character);
    INVARIANT(length > 0); // The lexer checks a template's UTF-8, and jansson a request's.
    *offset += (size_t)length;
    return character;
}

// The offset of the character before the one at `offset`.
static size_t previous_offset(String string, size_t offset) {
    do {
        offset--;
    } while (byte_is_continuation(string.data[offset]));
    return offset;
}

size_t jinja_offset_of(Run *run, String string, size_t index) {
    if (string.characters == string.length) {
        return index;
    }
    bool from_start = index <= string.characters / 2;
    size_t distance = from_start ? index : string.characters - index;
    size_t offset = from_start ? 0 : string.length;
    jinja_spend_bytes(run, 4 * distance);
    for (; distance > 0; distance--) {
        if (from_start) {
            jinja_next_character(string, &offset);
        } else {
            offset = previous_offset(string, offset);
        }
    }
    return offset;
}

bool jinja_is_space(int32_t character) {
    const utf8proc_property_t *property = utf8proc_get_property(character);
    return property->category == UTF8PROC_CATEGORY_ZS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_B ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool jinja_find(Run *run, String string, String needle, size_t *offset) {
    const char *start = jinja_bytes(string).data + *offset;
    size_t length = string.length - *offset;
    const char *found = memmem(start, length, jinja_bytes(needle).data, needle.length);
    jinja_spend_bytes(run, found != NULL ? (size_t)(found - start) + needle.length : length);
    if (found != NULL) {
        *offset += (size_t)(found - start);
    }
    return found != NULL;
}

// The length of the character at `start` if it is one to strip, or else 0.
static size_t strippable(Run *run, String string, size_t start, const String *characters) {
    size_t end = start;
    int32_t character = jinja_next_character(string, &end);
    String one = jinja_substring(run, string, start, end);
    bool strip = characters != NULL ? jinja_find(run, *characters, one, &(size_t){0})
                                    : jinja_is_space(character);
    return strip ? one.length : 0;
}

String jinja_strip(Run *run, String string, const String *characters, Side side) {
    size_t start = 0;
    size_t end = string.length;
    for (size_t length = 1; (side & SIDE_LEFT) && start < end && length > 0; start += length) {
        length = strippable(run, string, start, characters);
    }
    for (size_t length = 1; (side & SIDE_RIGHT) && start < end && length > 0; end -= length) {
        length = strippable(run, string, previous_offset(string, end), characters);
    }
    return jinja_substring(run, string, start, end);
}

String jinja_replace(Run *run, String string, String old, String replacement, int64_t limit) {
    String result = {0};
    size_t copied = 0;
    for (size_t at = 0; limit != 0 && jinja_find(run, string, old, &at); limit -= limit > 0) {
        jinja_append(run, &result, jinja_substring(run, string, copied, at));
        jinja_append(run, &result, replacement);
        at += old.length;
        copied = at;
        if (at == string.length) {
            break;
        }
        if (old.length == 0) { // The empty string is found once between any two characters.
            jinja_next_character(string, &at);
        }
    }
    if (copied == 0 && result.length == 0) {
        return string;
    }
    jinja_append(run, &result, jinja_substring(run, string, copied, string.length));
    return result;
}

static bool is_upper_after(int32_t previous, Case wanted) {
    if (wanted == CASE_PYTHON_TITLE) {
        return utf8proc_toupper(previous) == utf8proc_tolower(previous);
    }
    if (wanted == CASE_JINJA_TITLE) {
        return jinja_is_space(previous) || (previous < 0x80 && memchr("-({[<", previous, 5));
    }
    return wanted == CASE_UPPER;
}

String jinja_change_case(Run *run, String string, Case wanted) {
    String result = {0};
    bool upper = wanted != CASE_LOWER;
    for (size_t at = 0; at < string.length;) {
        bool untrusted = jinja_untrusted_at(string, at);
        int32_t character = jinja_next_character(string, &at);
        character = upper ? utf8proc_toupper(character) : utf8proc_tolower(character);
        jinja_append_character(run, &result, character, untrusted);
        upper = is_upper_after(character, wanted);
    }
    return result;
}

int jinja_quoted_length(Slice text) {
    if (text.length <= QUOTE_LIMIT) {
        return (int)text.length;
    }
    return (int)previous_offset((String){.data = text.data}, QUOTE_LIMIT + 1);
}
