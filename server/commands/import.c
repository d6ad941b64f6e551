// pagoda import
#include <inttypes.h>
#include <stdio.h>

#include "config/base/memory.h"
#include "config/location.h"
#include "server/commands/editing.h"
#include "server/tenants/postgres_import.h"
#include "server/tenants/postgres_schema.h"

enum {
    PATIENCE_SECONDS = 3600, // One statement moves all the rows of a ledger.
};

typedef struct {
    const char *url;
    TextPool ledgers;
    TenantsImport tenants;
} ImportArguments;

static Status read_arguments(const Invocation *invocation, ImportArguments *given, Error *error) {
    TRY(options_read_arguments(*command_import.options, invocation->arguments, given, &given->url,
                               error));
    bool are_files = given->tenants.path == NULL || !location_is_url(given->tenants.path);
    for (size_t i = 0; i < given->ledgers.count; i++) {
        are_files = are_files && !location_is_url(given->ledgers.items[i]);
    }
    if (given->url == NULL || !location_is_url(given->url) || !are_files ||
        (given->tenants.path == NULL && given->ledgers.count == 0)) {
        return error_set(error, STATUS_INVALID,
                         "name a database, and the files to move into it: pagoda import %s",
                         command_import.synopsis);
    }
    return STATUS_OK;
}

static Status import(const Invocation *invocation, ImportArguments *given, Error *error) {
    TRY(read_arguments(invocation, given, error));
    AUTO(database_close) Database *target = NULL;
    TRY(postgres_schema_open(given->url, true, PATIENCE_SECONDS, &target, error));
    TRY(postgres_run(target, "BEGIN", error));
    AUTO_FREE char *user = editing_describe_user(invocation);
    TenantsImport tenants = {given->tenants.path, user, given->tenants.replaces};
    size_t tenant_count = 0;
    if (tenants.path != NULL) {
        TRY(postgres_import_tenants(target, &tenants, &tenant_count, error));
    }
    int64_t rows = 0;
    if (given->ledgers.count > 0) {
        TRY(postgres_import_ledgers(target, &given->ledgers, &rows, error));
    }
    TRY(postgres_run(target, "COMMIT", error));
    printf("Imported tenants: %zu, ledgers: %zu, rows: %" PRId64 "\n", tenant_count,
           given->ledgers.count, rows);
    return STATUS_OK;
}

static Status run_import(Invocation *invocation, Error *error) {
    ImportArguments given = {0};
    Status status = import(invocation, &given, error);
    text_pool_free(&given.ledgers);
    return status;
}

// clang-format off
#define FIELD(parser, field) .parse = (parser), .offset = offsetof(ImportArguments, field)

static const Option options[] = {
    {"--usage-db", .placeholder = "FILE...", FIELD(command_parse_locations, ledgers),
     .parse_more = command_parse_locations, .help = "SQLite ledgers, whose servers have stopped."},
    {"--tenants", .placeholder = "FILE", FIELD(option_parse_text, tenants.path),
     .help = "A tenants file, with its keys and prices."},
    {"--replace", FIELD(option_parse_bool, tenants.replaces),
     .help = "Let that file replace the tenants that the database has."},
};

const Command command_import = {
    "import", "URL [--usage-db FILE...] [--tenants FILE]",
    "Move ledgers and a tenants file into PostgreSQL, all or nothing",
    &(const OptionTable){options, COUNT_OF(options)}, run_import};
// clang-format on
