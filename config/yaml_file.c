#include "config/yaml_file.h"

#include <string.h>
#include <yaml.h>

#include "config/base/words.h"

enum {
    MOST_DEPTH = 32,
    MOST_BYTES = 1 << 20, // Of the file, and of its values once aliases are followed.
};

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event; // The one being read.
    json_t *anchors;    // The scalars that have one.
    size_t bytes;
    Error *error;
} YamlReader;

static Status complain(const YamlReader *reader, const char *fault) {
    return error_set(reader->error, STATUS_INVALID, "line %zu: %s",
                     reader->event.start_mark.line + 1, fault);
}

static Status advance(YamlReader *reader) {
    const yaml_parser_t *parser = &reader->parser;
    yaml_event_delete(&reader->event);
    if (yaml_parser_parse(&reader->parser, &reader->event)) {
        return STATUS_OK;
    }
    if (parser->error == YAML_READER_ERROR) {
        return error_set(reader->error, STATUS_INVALID, "byte %zu: %s", parser->problem_offset + 1,
                         parser->problem);
    }
    return error_set(reader->error, STATUS_INVALID, "line %zu: %s%s", parser->problem_mark.line + 1,
                     parser->problem,
                     *parser->buffer.pointer == '\t' ? " (YAML is indented with spaces)" : "");
}

// A scalar with no quotes, by YAML 1.1's words, which vLLM's parser has.
static json_t *read_plain(Slice text, bool is_typed) {
    if (text.length == 0 || words_have("~ null Null NULL", text)) {
        return json_null();
    }
    if (is_typed && words_have("true True TRUE yes Yes YES on On ON", text)) {
        return json_true();
    }
    if (is_typed && words_have("false False FALSE no No NO off Off OFF", text)) {
        return json_false();
    }
    json_t *number = json_loadb(text.data, text.length, JSON_DECODE_ANY, NULL);
    if (json_is_integer(number) || (is_typed && json_is_real(number))) {
        return number;
    }
    json_decref(number);
    return json_stringn(text.data, text.length);
}

static Status read_scalar(YamlReader *reader, bool is_typed, json_t **value) {
    const yaml_event_t *event = &reader->event;
    Slice text = {(const char *)event->data.scalar.value, event->data.scalar.length};
    if (strlen(text.data) < text.length) {
        return complain(reader, "a value may not hold a NUL");
    }
    *value = event->data.scalar.plain_implicit ? read_plain(text, is_typed)
                                               : json_stringn(text.data, text.length);
    if (event->data.scalar.anchor != NULL) {
        json_object_set(reader->anchors, (const char *)event->data.scalar.anchor, *value);
    }
    return *value != NULL ? STATUS_OK : complain(reader, "a value must be UTF-8");
}

static Status read_alias(YamlReader *reader, json_t **value) {
    const char *anchor = (const char *)reader->event.data.alias.anchor;
    *value = json_incref(json_object_get(reader->anchors, anchor));
    reader->bytes += json_string_length(*value);
    if (*value == NULL) {
        return complain(reader, "an alias must name an earlier value that is no list or mapping");
    }
    return reader->bytes <= MOST_BYTES ? STATUS_OK : complain(reader, "aliases make it too large");
}

// Leaves the event at the node's last, and `*value` for the caller to release even if it fails.
static Status read_node(YamlReader *reader, int depth, bool is_typed, json_t **value);

static Status read_sequence(YamlReader *reader, int depth, bool is_typed, json_t *list) {
    TRY(advance(reader));
    while (reader->event.type != YAML_SEQUENCE_END_EVENT) {
        json_t *item = NULL;
        Status status = read_node(reader, depth + 1, is_typed, &item);
        json_array_append_new(list, item);
        TRY(status);
        TRY(advance(reader));
    }
    return STATUS_OK;
}

static Status read_member(YamlReader *reader, int depth, json_t *object) {
    if (reader->event.type != YAML_SCALAR_EVENT) {
        return complain(reader, "a key must be a name");
    }
    json_t *key = json_string_nocheck((const char *)reader->event.data.scalar.value);
    json_t *value = NULL;
    Status status = json_object_get(object, json_string_value(key)) == NULL
                        ? advance(reader)
                        : complain(reader, "duplicate key");
    if (status == STATUS_OK) {
        status = read_node(reader, depth + 1, depth > 0, &value);
        json_object_set_new(object, json_string_value(key), value);
    }
    json_decref(key);
    return status;
}

static Status read_mapping(YamlReader *reader, int depth, json_t *object) {
    TRY(advance(reader));
    while (reader->event.type != YAML_MAPPING_END_EVENT) {
        TRY(read_member(reader, depth, object));
        TRY(advance(reader));
    }
    return STATUS_OK;
}

static Status read_node(YamlReader *reader, int depth, bool is_typed, json_t **value) {
    if (depth > MOST_DEPTH) {
        return complain(reader, "it is nested too deeply");
    }
    switch (reader->event.type) {
    case YAML_SEQUENCE_START_EVENT:
        *value = json_array();
        return read_sequence(reader, depth, is_typed, *value);
    case YAML_MAPPING_START_EVENT:
        *value = json_object();
        return read_mapping(reader, depth, *value);
    case YAML_ALIAS_EVENT:
        return read_alias(reader, value);
    default:
        return read_scalar(reader, is_typed, value);
    }
}

// An empty document, as a last `---` makes, is passed over.
static Status read_documents(YamlReader *reader, json_t **object) {
    while (reader->event.type != YAML_STREAM_END_EVENT) {
        bool follows_start = reader->event.type == YAML_DOCUMENT_START_EVENT;
        TRY(advance(reader));
        const yaml_event_t *event = &reader->event;
        if (!follows_start ||
            (event->type == YAML_SCALAR_EVENT && event->data.scalar.length == 0)) {
            continue;
        }
        if (*object != NULL) {
            return complain(reader, "a second document is one too many");
        }
        if (event->type != YAML_MAPPING_START_EVENT) {
            return complain(reader, "each setting must be as in `port: 8000`");
        }
        TRY(read_node(reader, 0, false, object));
    }
    return *object != NULL ? STATUS_OK
                           : error_set(reader->error, STATUS_INVALID, "the file is empty");
}

Status yaml_file_parse(Slice text, json_t **object, Error *error) {
    if (text.length > MOST_BYTES) {
        return error_set(error, STATUS_TOO_LARGE, "larger than %d bytes", MOST_BYTES);
    }
    YamlReader reader = {.anchors = json_object(), .bytes = text.length, .error = error};
    INVARIANT(yaml_parser_initialize(&reader.parser));
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text.data, text.length);
    json_t *root = NULL;
    Status status = read_documents(&reader, &root);
    *object = status == STATUS_OK ? json_incref(root) : NULL;
    json_decref(root);
    json_decref(reader.anchors);
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    return status;
}
