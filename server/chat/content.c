#include "server/chat/content.h"

#include <string.h>

#include "config/base/field.h"

static const char MARK = '\xFF'; // Never part of UTF-8.

static Status append_image(const json_t *part, Bytes *content, Error *error) {
    const json_t *field = field_get(part, "image_url");
    const json_t *url = json_is_object(field) ? field_get(field, "url") : field;
    if (!json_is_string(url)) {
        return error_set(error, STATUS_INVALID, "image_url.url must be a string");
    }
    bytes_append(content, &MARK, 1);
    bytes_append(content, json_string_value(url), json_string_length(url));
    bytes_append(content, &MARK, 1);
    return STATUS_OK;
}

Status content_join(const json_t *parts, Bytes *content, Error *error) {
    bool follows_text = false;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        const json_t *type = field_get(part, "type");
        if (field_is_text(type, "image_url")) {
            TRY(error_wrap(error, append_image(part, content, error), "part %zu", i));
            follows_text = false;
            continue;
        }
        if (!field_is_text(type, "text") && !field_is_text(type, "refusal")) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "part %zu is not of the type \"text\" or \"image_url\"", i);
        }
        const json_t *piece = field_get(part, json_string_value(type));
        if (!json_is_string(piece)) {
            return error_set(error, STATUS_INVALID, "part %zu has no text", i);
        }
        bytes_append(content, "\n", follows_text);
        bytes_append(content, json_string_value(piece), json_string_length(piece));
        follows_text = true;
    }
    return STATUS_OK;
}

Slice content_get(const json_t *message) {
    return field_slice(field_get(message, "content"));
}

void content_set(json_t *message, Slice content) {
    json_object_set_new(message, "content", json_stringn_nocheck(content.data, content.length));
}

// The pieces between marks are text and URLs by turns.
static json_t *split(Slice content, json_t *urls) {
    json_t *parts = json_array();
    const char *end = content.data + content.length;
    bool is_url = false;
    for (const char *start = content.data; start <= end; is_url = !is_url) {
        const char *mark = memchr(start, MARK, end - start);
        size_t length = (mark != NULL ? mark : end) - start;
        if (is_url) {
            json_array_append_new(urls, json_stringn_nocheck(start, length));
            json_array_append_new(parts, json_pack("{ss}", "type", "image"));
        } else if (length > 0 || content.length == 0) {
            json_array_append_new(parts, json_pack("{ssso}", "type", "text", "text",
                                                   json_stringn_nocheck(start, length)));
        }
        start += length + 1;
    }
    return parts;
}

void content_split(json_t *message, bool always, json_t *urls) {
    Slice content = content_get(message);
    if (always || memchr(content.data, MARK, content.length) != NULL) {
        json_object_set_new(message, "content", split(content, urls));
    }
}
