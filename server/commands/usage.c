// pagoda usage
#include "server/tenants/usage.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <utf8proc.h>

#include "config/base/memory.h"
#include "server/commands/columns.h"
#include "server/commands/command.h"

typedef enum {
    FORMAT_TABLE,
    FORMAT_CSV,
    FORMAT_JSON,
} ReportFormat;

typedef struct {
    TextPool paths;
    UsageQuery query;
    ReportFormat format;
} UsageArguments;

// A spreadsheet takes a cell that begins with one of several signs, wide forms included, for a
// formula. An apostrophe before it keeps it text.
static void print_csv_text(const char *text) {
    utf8proc_int32_t first = 0;
    utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &first);
    char kind = utf8proc_category_string(first)[0];
    fputs(kind == 'L' || kind == 'N' || first == '_' ? "\"" : "\"'", stdout);
    for (; *text != '\0'; text++) {
        printf(*text == '"' ? "%c\"" : "%c", *text);
    }
    putchar('"');
}

static void print_csv(const json_t *rows) {
    for (size_t row = 0; row < json_array_size(rows); row++) {
        for (size_t column = 0; column < USAGE_FIELD_COUNT; column++) {
            const json_t *cell = json_array_get(json_array_get(rows, row), column);
            if (row == 0) {
                fputs(json_string_value(cell), stdout);
            } else if (json_is_string(cell)) {
                print_csv_text(json_string_value(cell));
            } else {
                json_dumpf(cell, stdout, JSON_ENCODE_ANY);
            }
            putchar(column + 1 < USAGE_FIELD_COUNT ? ',' : '\n');
        }
    }
}

// The headings, and then a row a tenant.
static json_t *rows_of(const json_t *report) {
    const json_t *data = json_object_get(report, "data");
    json_t *rows = json_array();
    for (size_t row = 0; row <= json_array_size(data); row++) {
        json_t *cells = json_array();
        for (size_t column = 0; column < USAGE_FIELD_COUNT; column++) {
            const char *field = usage_fields[column];
            json_array_append_new(cells, row == 0 ? json_string(field)
                                                  : json_incref(json_object_get(
                                                        json_array_get(data, row - 1), field)));
        }
        json_array_append_new(rows, cells);
    }
    return rows;
}

// One that is named twice, by whatever path, would be billed twice.
static Status check_distinct(const TextPool *paths, Error *error) {
    struct stat *files = memory_allocate(paths->count, sizeof *files);
    Status status = STATUS_OK;
    for (size_t i = 0; i < paths->count && stat(paths->items[i], &files[i]) == 0; i++) {
        for (size_t j = 0; j < i; j++) {
            if (files[i].st_dev == files[j].st_dev && files[i].st_ino == files[j].st_ino) {
                status = error_set(error, STATUS_INVALID, "%s and %s are the same ledger",
                                   paths->items[j], paths->items[i]);
            }
        }
    }
    free(files);
    return status;
}

static Status add_ledgers(const Invocation *invocation, UsageArguments *given, json_t *report,
                          Error *error) {
    TRY(command_read(&command_usage, invocation, given, NULL, error));
    TRY(check_distinct(&given->paths, error));
    for (size_t i = 0; i < given->paths.count; i++) {
        json_t *one = NULL;
        TRY(usage_report(given->paths.items[i], &given->query, &one, error));
        usage_add(report, one);
    }
    return STATUS_OK;
}

static void print_report(const json_t *report, ReportFormat format) {
    json_t *rows = rows_of(report);
    if (format == FORMAT_JSON) {
        json_dumpf(report, stdout, JSON_INDENT(2));
        putchar('\n');
    } else if (format == FORMAT_CSV) {
        print_csv(rows);
    } else {
        columns_print(rows);
    }
    json_decref(rows);
}

static Status run_usage(Invocation *invocation, Error *error) {
    UsageArguments given = {0};
    json_t *report = json_pack("{s[]}", "data");
    Status status = add_ledgers(invocation, &given, report, error);
    if (status == STATUS_OK) {
        print_report(report, given.format);
    }
    json_decref(report);
    text_pool_free(&given.paths);
    return status;
}

static Status parse_path(const Option *option, const char *text, void *field, Error *error) {
    TRY(option_parse_text(option, text, &text, error));
    text_pool_keep(field, memory_format("%s", text));
    return STATUS_OK;
}

// clang-format off
#define FIELD(parser, field) .parse = (parser), .offset = offsetof(UsageArguments, field)

static const OptionChoice formats[] = {
    {"table", FORMAT_TABLE}, {"csv", FORMAT_CSV}, {"json", FORMAT_JSON}, {0}};

static const Option options[] = {
    {"--usage-db", .placeholder = "FILE...", FIELD(parse_path, paths), .parse_more = parse_path,
     .help = "The ledger, or several to add up."},
    {"--tenant", .placeholder = "NAME", FIELD(option_parse_text, query.tenant),
     .help = "Only this tenant."},
    {"--since", .placeholder = "DATE", FIELD(option_parse_text, query.since),
     .help = "The first day to count, as YYYY-MM-DD in UTC."},
    {"--until", .placeholder = "DATE", FIELD(option_parse_text, query.until),
     .help = "The last day to count."},
    {"--format", .placeholder = "FORMAT", FIELD(option_parse_enum, format), .initial = "table",
     .choices = formats, .help = "table, csv or json."},
};

const Command command_usage = {
    "usage", "--usage-db FILE... [flags]", "Report each tenant's requests and tokens",
    &(const OptionTable){options, COUNT_OF(options)}, run_usage};
// clang-format on
