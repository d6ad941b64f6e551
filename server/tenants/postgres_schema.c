#include "server/tenants/postgres_schema.h"

#include <string.h>

#include "config/base/embed.h"
#include "config/base/memory.h"
#include "config/location.h"
#include "server/tenants/ledger_tables.h"

enum {
    SCHEMA_VERSION = 1,
};

EMBED(postgres_own_tables, "server/tenants/postgres_schema.sql");

// clang-format off
static const char common_tables[] =
    "CREATE TABLE daily_usage (\n" LEDGER_USAGE_COLUMNS("TEXT COLLATE \"C\"") ");\n"
    "CREATE INDEX ON daily_usage (tenant, day);\n"
    "CREATE TABLE key_uses (\n" LEDGER_KEY_USE_COLUMNS("TEXT COLLATE \"C\"") ");\n";
// clang-format on

// 0 if there are no tables.
static Status read_version(Database *database, long long *version, Error *error) {
    static const char find[] =
        "SELECT 0 FROM pg_tables WHERE schemaname = 'pagoda' AND tablename = 'ledger'";
    AUTO_FREE char *cell = NULL;
    TRY(postgres_ask(database, find, NULL, &cell, error));
    if (cell != NULL) {
        TRY(postgres_ask(database, "SELECT version FROM pagoda.ledger", NULL, &cell, error));
    }
    *version = database_integer(cell);
    return STATUS_OK;
}

// An administrator may have made the schema, for a role that may not make one.
static Status create_tables(Database *database, Error *error) {
    static const char create_schema[] =
        "DO $$ BEGIN "
        "IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'pagoda') THEN "
        "CREATE SCHEMA pagoda; END IF; "
        "IF current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII') THEN "
        "RAISE 'its encoding must be UTF8, not %', current_setting('server_encoding'); END IF; "
        "END $$";
    // Replicas that start together make them once.
    TRY(postgres_run(database, "BEGIN; SELECT pg_advisory_xact_lock(1348953185, 0)", error));
    long long version = 0;
    TRY(read_version(database, &version, error));
    if (version == 0) {
        TRY(postgres_run(database, create_schema, error));
        TRY(postgres_run(database, common_tables, error));
        TRY(postgres_run(database, postgres_own_tables, error));
    }
    return postgres_run(database, "COMMIT", error);
}

static Status prepare(Database *database, const char *name, bool writing, Error *error) {
    long long version = 0;
    TRY(read_version(database, &version, error));
    if (version > SCHEMA_VERSION) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "%s: version %lld needs a newer Pagoda; this one reads up to version %d",
                         name, version, SCHEMA_VERSION);
    }
    if (version == 0 && !writing) {
        return error_set(error, STATUS_NOT_FOUND, "%s: Pagoda has stored nothing in it", name);
    }
    return version == 0 ? create_tables(database, error) : STATUS_OK;
}

Status postgres_schema_open(const char *url, bool writing, int patience, Database **database,
                            Error *error) {
    TRY(postgres_open(url, patience, database, error));
    Status status = prepare(*database, location_name(url), writing, error);
    if (status != STATUS_OK) {
        database_close(database);
    }
    return status;
}
