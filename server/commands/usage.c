// pagoda usage
#include "server/tenants/usage.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "config/base/memory.h"
#include "config/location.h"
#include "server/commands/columns.h"
#include "server/commands/command.h"
#include "server/tenants/postgres.h"
#include "server/tenants/usage_formats.h"

enum {
    MOST_ROWS = 2000000,
};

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

// A ledger's identity, however it is named. The caller frees it.
static Status identify(const char *location, char **identity, Error *error) {
    if (location_is_url(location)) {
        AUTO(database_close) Database *database = NULL;
        TRY(database_open(location, false, &database, error));
        return postgres_ask(database, "SELECT id FROM ledger", NULL, identity, error);
    }
    struct stat file;
    if (stat(location, &file) != 0) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", location, strerror(errno));
    }
    *identity = memory_format("%ju %ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
    return STATUS_OK;
}

// One that is named twice would be billed twice.
static Status check_distinct(const TextPool *paths, Error *error) {
    json_auto_t *places = json_object();
    for (size_t i = 0; paths->count > 1 && i < paths->count; i++) {
        AUTO_FREE char *identity = NULL;
        TRY(identify(paths->items[i], &identity, error));
        const json_t *earlier = json_object_get(places, identity);
        if (earlier != NULL) {
            return error_set(error, STATUS_INVALID, "%s and %s are the same ledger",
                             location_name(paths->items[json_integer_value(earlier)]),
                             location_name(paths->items[i]));
        }
        json_object_set_new(places, identity, json_integer((json_int_t)i));
    }
    return STATUS_OK;
}

static void print_report(const UsageReport *report, ReportFormat format) {
    if (format == FORMAT_TABLE) {
        json_auto_t *table = usage_table(report);
        columns_print(table);
        return;
    }
    AUTO_FREE Bytes text = {0};
    (format == FORMAT_CSV ? usage_write_csv : usage_write_json)(report, &text);
    fwrite(text.data, 1, text.length, stdout);
}

static Status report_usage(const Invocation *invocation, UsageArguments *given, Error *error) {
    TRY(command_read(&command_usage, invocation, given, NULL, error));
    TRY(check_distinct(&given->paths, error));
    AUTO(usage_free) UsageReport report = {0};
    const char *field = NULL;
    Status status = usage_begin(&given->query, MOST_ROWS, &report, &field, error);
    TRY(error_wrap(error, status, "%s", field));
    for (size_t i = 0; i < given->paths.count; i++) {
        TRY(usage_add_ledger(&report, given->paths.items[i], error));
    }
    print_report(&report, given->format);
    return STATUS_OK;
}

static Status run_usage(Invocation *invocation, Error *error) {
    UsageArguments given = {0};
    Status status = report_usage(invocation, &given, error);
    text_pool_free(&given.paths);
    return status;
}

// clang-format off
#define FIELD(parser, field) .parse = (parser), .offset = offsetof(UsageArguments, field)

static const OptionChoice formats[] = {
    {"table", FORMAT_TABLE}, {"csv", FORMAT_CSV}, {"json", FORMAT_JSON}, {0}};

static const Option options[] = {
    {"--usage-db", .placeholder = "FILE|URL...", FIELD(command_parse_locations, paths),
     .parse_more = command_parse_locations, .help = "The ledger, or several to add up."},
    {"--tenant", .placeholder = "NAME", FIELD(option_parse_text, query.tenant),
     .help = "Only this tenant."},
    {"--since", .placeholder = "DATE", FIELD(option_parse_text, query.since),
     .help = "The first day to count, as YYYY-MM-DD in UTC."},
    {"--until", .placeholder = "DATE", FIELD(option_parse_text, query.until),
     .help = "The last day to count."},
    {"--group-by", .placeholder = "FIELDS", FIELD(option_parse_text, query.group_by),
     .initial = "tenant",
     .help = "Any of tenant, key, model, adapter, month, day and outcome, with commas between."},
    {"--format", .placeholder = "FORMAT", FIELD(option_parse_enum, format), .initial = "table",
     .choices = formats, .help = "table, csv or json."},
};

const Command command_usage = {
    "usage", "--usage-db FILE... [flags]", "Report requests, tokens and costs",
    &(const OptionTable){options, COUNT_OF(options)}, run_usage};
// clang-format on
