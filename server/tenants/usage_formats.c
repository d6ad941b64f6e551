#include "server/tenants/usage_formats.h"

#include <inttypes.h>
#include <string.h>
#include <utf8proc.h>

#include "server/base/json_text.h"

typedef enum {
    CELL_TEXT,
    CELL_INTEGER,
    CELL_DECIMAL,
} CellKind;

typedef struct {
    const char *name;
    CellKind kind;
    const char *text;
} UsageCell;

typedef struct {
    UsageCell cells[USAGE_GROUP_COUNT + USAGE_SUM_COUNT + 1];
    size_t count;
    char sums[USAGE_SUM_COUNT][24];
    MoneyText cost;
} UsageLine;

// For the headings, which need only the names.
static const UsageRow no_row = {(char[USAGE_GROUP_COUNT]){0}, USAGE_GROUP_COUNT, {0}, 0};

// The sums go before the group `sums_at`, whether or not the report has it.
static void fill_line(const UsageReport *report, const UsageRow *row, UsageGroup sums_at,
                      UsageLine *line) {
    line->count = 0;
    const char *value = row->values;
    for (UsageGroup group = 0; group <= USAGE_GROUP_COUNT; group++) {
        for (UsageSum sum = 0; group == sums_at && sum < USAGE_SUM_COUNT; sum++) {
            snprintf(line->sums[sum], sizeof line->sums[sum], "%" PRId64, row->sums[sum]);
            line->cells[line->count++] =
                (UsageCell){usage_sum_name(sum), CELL_INTEGER, line->sums[sum]};
        }
        if (group < USAGE_GROUP_COUNT && report->groups[group]) {
            line->cells[line->count++] = (UsageCell){usage_group_name(group), CELL_TEXT, value};
            value += strlen(value) + 1;
        }
    }
    line->cost = money_format(row->cost);
    line->cells[line->count++] = (UsageCell){"cost", CELL_DECIMAL, line->cost.text};
}

static void write_json_value(const UsageCell *cell, Bytes *out) {
    if (cell->kind == CELL_INTEGER) {
        json_text_literal(out, cell->text);
    } else {
        json_text_string(out, slice_of(cell->text));
    }
}

void usage_write_json(const UsageReport *report, Bytes *out) {
    json_text_literal(out, "{\"data\":[");
    for (size_t row = 0; row < report->rows.count; row++) {
        UsageLine line;
        fill_line(report, &report->rows.items[row], USAGE_TENANT + 1, &line);
        json_text_literal(out, row == 0 ? "\n" : ",\n");
        for (size_t i = 0; i < line.count; i++) {
            json_text_literal(out, i == 0 ? "{\"" : ",\"");
            json_text_literal(out, line.cells[i].name);
            json_text_literal(out, "\":");
            write_json_value(&line.cells[i], out);
        }
        json_text_literal(out, "}");
    }
    json_text_literal(out, "]}\n");
}

// A spreadsheet takes a cell that begins with one of several signs, wide forms included, for a
// formula. An apostrophe before it keeps it text.
static void write_csv_text(const char *text, Bytes *out) {
    utf8proc_int32_t first = 0;
    utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &first);
    char kind = utf8proc_category_string(first)[0];
    bool is_safe = *text == '\0' || kind == 'L' || kind == 'N' || first == '_';
    bytes_append(out, "\"'", is_safe ? 1 : 2);
    for (const char *quote; (quote = strchr(text, '"')) != NULL; text = quote + 1) {
        bytes_format(out, "%.*s\"\"", (int)(quote - text), text);
    }
    bytes_append(out, text, strlen(text));
    bytes_append(out, "\"", 1);
}

void usage_write_csv(const UsageReport *report, Bytes *out) {
    for (size_t row = 0; row <= report->rows.count; row++) {
        UsageLine line;
        fill_line(report, row == 0 ? &no_row : &report->rows.items[row - 1], USAGE_TENANT + 1,
                  &line);
        for (size_t i = 0; i < line.count; i++) {
            const UsageCell *cell = &line.cells[i];
            const char *text = row == 0 ? cell->name : cell->text;
            if (row > 0 && cell->kind == CELL_TEXT) {
                write_csv_text(text, out);
            } else {
                bytes_append(out, text, strlen(text));
            }
            bytes_append(out, i + 1 < line.count ? "," : "\n", 1);
        }
    }
}

// By way of JSON text, which makes any bytes UTF-8.
static json_t *value_of(const UsageCell *cell) {
    AUTO_FREE Bytes text = {0};
    write_json_value(cell, &text);
    return json_loadb(text.data, text.length, JSON_DECODE_ANY, NULL);
}

json_t *usage_table(const UsageReport *report) {
    json_t *table = json_array();
    for (size_t row = 0; row <= report->rows.count; row++) {
        UsageLine line;
        fill_line(report, row == 0 ? &no_row : &report->rows.items[row - 1], USAGE_GROUP_COUNT,
                  &line);
        json_t *cells = json_array();
        for (size_t i = 0; i < line.count; i++) {
            const UsageCell *cell = &line.cells[i];
            json_array_append_new(cells, row == 0 ? json_string(cell->name) : value_of(cell));
        }
        json_array_append_new(table, cells);
    }
    return table;
}
