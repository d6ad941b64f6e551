#include "server/tenants/postgres_rows.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "config/base/date.h"
#include "config/base/memory.h"
#include "server/base/json_text.h"

enum {
    // PostgreSQL refuses a key of over 2,700 bytes, and such a row would hold up all others.
    MOST_NAME_BYTES = 1000,
};

void postgres_rows_write(Bytes *lines, const LedgerRow *row) {
    const char *const texts[][2] = {
        {"id", row->id},
        {"tenant", row->tenant},
        {"key_id", row->key_id},
        {"key_tenant", row->key_tenant},
        {"model", row->model},
        {"adapter", row->adapter},
        {"outcome", ledger_outcome_name(row->outcome)},
    };
    bytes_format(lines, "{\"time\":\"%.19s.%03dZ\"", date_format_time(floor(row->time)).text,
                 (int)(1000 * (row->time - floor(row->time))));
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        bytes_format(lines, ",\"%s\":", texts[i][0]);
        json_text_string(lines, (Slice){texts[i][1], strnlen(texts[i][1], MOST_NAME_BYTES)});
    }
    bytes_format(lines,
                 ",\"prompt_tokens\":%" PRId64 ",\"cached_tokens\":%" PRId64
                 ",\"completion_tokens\":%" PRId64 ",\"input_price\":%" PRId64
                 ",\"cached_price\":%" PRId64 ",\"output_price\":%" PRId64 "}\n",
                 row->tokens.prompt, row->tokens.cached, row->tokens.completion, row->price.input,
                 row->price.cached, row->price.output);
}

void postgres_rows_join(Slice lines, Bytes *list) {
    bytes_clear(list);
    json_text_literal(list, "[");
    bytes_append(list, lines.data, lines.length > 0 ? lines.length - 1 : 0);
    for (char *end = list->data; (end = strchr(end, '\n')) != NULL;) {
        *end = ',';
    }
    json_text_literal(list, "]");
}

size_t postgres_rows_sift(Slice lines, Bytes *whole) {
    size_t damaged = 0;
    for (const char *line = lines.data; line < lines.data + lines.length;) {
        const char *end = rawmemchr(line, '\n');
        size_t length = (size_t)(end + 1 - line);
        json_auto_t *row = json_loadb(line, length, 0, NULL);
        if (json_is_object(row) && memchr(line, '\0', length) == NULL) {
            bytes_append(whole, line, length);
        } else {
            damaged++;
        }
        line += length;
    }
    return damaged;
}
