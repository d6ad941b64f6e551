#include "server/openai/chat/call_writer.h"

#include <stdlib.h>

#include "config/base/random.h"
#include "server/openai/body.h"
#include "server/openai/chat/content.h"
#include "server/openai/chat/scan.h"

CallWriter call_writer_create(const CallSyntax *syntax) {
    CallWriter writer = {.syntax = syntax};
    random_word(RANDOM_HEX_DIGITS, writer.secret, sizeof writer.secret);
    return writer;
}

static void write_calls(const CallWriter *writer, const json_t *calls, Bytes *content) {
    const CallLayout *layout = &writer->syntax->layout;
    bytes_format(content, "%s(", writer->secret);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = field_get(json_array_get(calls, i), "function");
        char *arguments = json_dumps(field_get(function, "arguments"), JSON_REAL_PRECISION(15));
        bytes_format(content, "%s%s%s%s%s%s", i == 0 ? layout->first : layout->between,
                     layout->before_name, json_string_value(field_get(function, "name")),
                     layout->before_arguments, arguments, layout->after);
        free(arguments);
    }
    bytes_format(content, "%s)", writer->secret);
}

void call_writer_write(const CallWriter *writer, json_t *messages) {
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (field_get(message, "tool_calls") != NULL) {
            Slice said = field_slice(field_get(message, "content"));
            Bytes content = {0};
            bytes_append(&content, said.data, said.length);
            write_calls(writer, field_get(message, "tool_calls"), &content);
            content_set(message, bytes_slice(&content));
            bytes_free(&content);
        }
    }
}

static void restore_range(const CallWriter *writer, Slice range, MarkedText *restored) {
    for (size_t length; scan_find(range, writer->secret, &length) == SCAN_WHOLE;) {
        marked_text_append(restored, scan_take(&range, length), true);
        scan_skip(&range, writer->secret);
        const char *markup = scan_skip(&range, "(")   ? writer->syntax->opening
                             : scan_skip(&range, ")") ? writer->syntax->layout.last
                                                      : "";
        marked_text_append(restored, slice_of(markup), false);
    }
    marked_text_append(restored, range, true);
}

void call_writer_restore_markup(const CallWriter *writer, MarkedText *text) {
    MarkedText restored = {0};
    Slice rest = bytes_slice(&text->bytes);
    size_t done = 0;
    for (size_t i = 0; i < text->untrusted_count; i++) {
        ByteRange range = text->untrusted[i];
        marked_text_append(&restored, scan_take(&rest, range.start - done), false);
        restore_range(writer, scan_take(&rest, range.end - range.start), &restored);
        done = range.end;
    }
    marked_text_append(&restored, rest, false);
    marked_text_free(text);
    *text = restored;
}
