#include "server/protocols/responses/history.h"

#include <stdlib.h>
#include <string.h>

#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/protocols/responses/store.h"

enum {
    ID_DIGITS = 32,
};

// A short request can name much that is stored, so that is held to the limits of one more body.
typedef struct {
    ParseContext context;
    size_t bytes;
    BodyCounts counts;
    ApiError *error;
} HistoryReader;

bool history_is_id(const char *text) {
    return slice_starts_with(slice_of(text), slice_of(RESPONSE_ID_PREFIX)) &&
           strchr(text, '/') == NULL;
}

void history_write_item_id(const char *prefix, const char *response_id, size_t index, Bytes *out) {
    bytes_format(out, "%s_%s%zu", prefix, response_id + strlen(RESPONSE_ID_PREFIX), index);
}

// Parses `text` as a list. The caller releases `*items`.
static Status parse_items(HistoryReader *reader, const char *field, Slice text, json_t **items) {
    ApiError *error = reader->error;
    int32_t most = reader->context.stored_bytes;
    reader->bytes += text.length;
    if (reader->bytes > (size_t)most) {
        Status status =
            api_error_invalid(error, field, "stands for over %d bytes of stored items", most);
        error->code = PROTOCOL_TOO_MUCH_STORED;
        return status;
    }
    TRY(api_error_blame(error, field, body_count(text, &reader->counts, &error->cause)));
    *items = json_loadb(text.data, text.length, JSON_ALLOW_NUL, NULL);
    INVARIANT(*items != NULL);
    return STATUS_OK;
}

static bool read_part(const HistoryReader *reader, Slice id, StoredPart part, Bytes *out) {
    return response_store_read(reader->context.store, reader->context.tenant, id, part, out);
}

// `*items` becomes a new list, or is left alone if the response is not stored.
static Status read_items(HistoryReader *reader, const char *field, Slice id, StoredPart part,
                         json_t **items) {
    Bytes text = {0};
    json_text_literal(&text, "[");
    bool is_found = read_part(reader, id, part, &text);
    json_text_literal(&text, "]");
    Status status = is_found ? parse_items(reader, field, bytes_slice(&text), items) : STATUS_OK;
    bytes_free(&text);
    return status;
}

// Appends the output and then the input of the response `*id`, which becomes that of the one
// before.
static Status read_turn(HistoryReader *reader, Slice asked, Bytes *id, json_t *lists) {
    const char *field = "previous_response_id";
    static const StoredPart parts[] = {STORED_OUTPUT, STORED_INPUT};
    Bytes previous = {0};
    bool is_found = read_part(reader, bytes_slice(id), STORED_PREVIOUS, &previous);
    Status status = STATUS_OK;
    for (size_t i = 0; i < 2 && is_found && status == STATUS_OK; i++) {
        json_t *items = NULL;
        status = read_items(reader, field, bytes_slice(id), parts[i], &items);
        is_found = json_array_append_new(lists, items) == 0;
    }
    bytes_free(id);
    *id = previous;
    if (!is_found && status == STATUS_OK) {
        // Clients look for these words, or for the code, to send the whole conversation instead.
        status = api_error_set(reader->error, 400, "previous_response_not_found",
                               "Previous response with id '%.*s' not found.",
                               (int)strnlen(asked.data, 100), asked.data);
        reader->error->param = field;
    }
    return status;
}

// Newest first, which also leaves a conversation's beginning the last of it to be evicted.
static Status read_earlier(HistoryReader *reader, Slice previous, json_t *earlier) {
    json_t *lists = json_array();
    Bytes id = {0};
    bytes_append(&id, previous.data, previous.length);
    Status status = STATUS_OK;
    while (id.length > 0 && status == STATUS_OK) {
        status = read_turn(reader, previous, &id, lists);
    }
    for (size_t i = json_array_size(lists); i-- > 0;) {
        json_array_extend(earlier, json_array_get(lists, i));
    }
    bytes_free(&id);
    json_decref(lists);
    return status;
}

static bool is_reference(const json_t *item) {
    const json_t *type = field_get(item, "type");
    return type != NULL ? field_is_text(type, "item_reference")
                        : field_get(item, "id") != NULL && field_get(item, "role") == NULL;
}

static Status follow_reference(HistoryReader *reader, const json_t *id, json_t *own) {
    const char *text = json_is_string(id) ? json_string_value(id) : "";
    const char *digits = strchrnul(text, '_');
    json_t *output = NULL;
    json_t *item = NULL;
    if (strlen(digits) > 1 + ID_DIGITS) {
        Bytes owner = {0};
        bytes_format(&owner, RESPONSE_ID_PREFIX "%.*s", ID_DIGITS, digits + 1);
        Status status = read_items(reader, "input", bytes_slice(&owner), STORED_OUTPUT, &output);
        bytes_free(&owner);
        TRY(status);
        item = json_array_get(output, strtoul(digits + 1 + ID_DIGITS, NULL, 10));
    }
    bool is_found = json_equal(field_get(item, "id"), id) && json_array_append(own, item) == 0;
    json_decref(output);
    return is_found ? STATUS_OK
                    : api_error_invalid(reader->error, "input",
                                        "no stored item has the id '%.100s'", text);
}

Status history_gather(ParseContext context, const json_t *body, json_t *earlier, json_t *own,
                      ApiError *error) {
    HistoryReader reader = {context, .error = error};
    Slice previous = slice_of("");
    TRY(body_string(body, "previous_response_id", &previous, error));
    json_t *input = field_get(body, "input");
    if (json_is_string(input)) {
        json_array_append_new(own, json_pack("{ss sO}", "role", "user", "content", input));
    } else if (!json_is_array(input) && (input != NULL || previous.length == 0)) {
        return api_error_invalid(error, "input", "must be text or a list of items");
    }
    for (size_t i = 0; i < json_array_size(input); i++) {
        json_t *item = json_array_get(input, i);
        if (is_reference(item)) {
            TRY(follow_reference(&reader, field_get(item, "id"), own));
        } else {
            json_array_append(own, item);
        }
    }
    return read_earlier(&reader, previous, earlier);
}

static Status refuse_unknown(const char *id, ApiError *error) {
    return api_error_set(error, 404, NULL, "Response with id '%.100s' not found.", id);
}

Status history_get(ResponseStore *store, int32_t tenant, const char *id, Bytes *out,
                   ApiError *error) {
    return response_store_read(store, tenant, slice_of(id), STORED_BODY, out)
               ? STATUS_OK
               : refuse_unknown(id, error);
}

Status history_delete(ResponseStore *store, int32_t tenant, const char *id, Bytes *out,
                      ApiError *error) {
    if (!response_store_delete(store, tenant, slice_of(id))) {
        return refuse_unknown(id, error);
    }
    bytes_format(out, "{\"id\":\"%s\",\"object\":\"response\",\"deleted\":true}", id);
    return STATUS_OK;
}
