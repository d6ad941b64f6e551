#include "server/tenants/postgres_import.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/calendar.h"
#include "config/base/date.h"
#include "config/base/memory.h"
#include "config/stored.h"
#include "server/base/json_text.h"
#include "server/tenants/ledger_tables.h"
#include "server/tenants/postgres.h"
#include "server/tenants/postgres_tenants.h"

enum {
    BATCH_BYTES = 1 << 20,
};

// The ledger.

#define FIRST_COLUMNS                                                                              \
    "id, time, tenant, key_id, model, prompt_tokens, cached_tokens, completion_tokens, outcome"

typedef struct {
    Database *target;
    const char *table;
    const char *columns; // With ", " between.
    Bytes batch;         // Objects, each after a comma.
    int64_t count;
} TableCopy;

static Status send_batch(TableCopy *copy, Error *error) {
    if (copy->batch.length == 0) {
        return STATUS_OK;
    }
    copy->batch.data[0] = '[';
    json_text_literal(&copy->batch, "]");
    AUTO_FREE char *insert =
        memory_format("INSERT INTO %s SELECT * FROM json_populate_recordset(NULL::%s, $1)",
                      copy->table, copy->table);
    Status status = database_query(copy->target, insert, (const char *[]){copy->batch.data, NULL},
                                   NULL, NULL, error);
    bytes_clear(&copy->batch);
    return status;
}

static Status copy_row(void *context, const char *const *cells, Error *error) {
    TableCopy *copy = context;
    const char *before = ",{";
    for (const char *name = copy->columns; *name != '\0'; cells++, before = ",") {
        int length = (int)strcspn(name, ",");
        bytes_format(&copy->batch, "%s\"%.*s\":", before, length, name);
        json_text_string(&copy->batch, slice_of(*cells != NULL ? *cells : ""));
        name += length + strspn(name + length, ", ");
    }
    json_text_literal(&copy->batch, "}");
    copy->count++;
    return copy->batch.length < BATCH_BYTES ? STATUS_OK : send_batch(copy, error);
}

static Status copy_table(Database *source, const char *select, TableCopy *copy, Error *error) {
    Status status = database_query(source, select, (const char *[]){NULL}, copy_row, copy, error);
    if (status == STATUS_OK) {
        status = send_batch(copy, error);
    }
    bytes_free(&copy->batch);
    return status;
}

static Status note_row(void *seen, const char *const *cells, Error *error) {
    (void)cells;
    (void)error;
    *(bool *)seen = true;
    return STATUS_OK;
}

static Status has_row(Database *database, const char *select, bool *seen, Error *error) {
    return database_query(database, select, (const char *[]){NULL}, note_row, seen, error);
}

static Status copy_requests(Database *source, TableCopy *copy, Error *error) {
    bool has_prices = false;
    TRY(has_row(source, "SELECT 1 FROM pragma_table_info('requests') WHERE name = 'input_price'",
                &has_prices, error));
    copy->columns = FIRST_COLUMNS ", adapter, key_tenant, input_price, cached_price, output_price";
    AUTO_FREE char *select = memory_format(
        "SELECT %s FROM requests", has_prices ? copy->columns : FIRST_COLUMNS ", '', '', 0, 0, 0");
    return copy_table(source, select, copy, error);
}

// The sums are taken as they are, since they alone know of rows that were deleted.
static Status stage_ledger(Database *source, Database *target, int64_t *rows, Error *error) {
    TRY(postgres_run(target,
                     "CREATE TEMP TABLE new_requests (LIKE requests);"
                     "CREATE TEMP TABLE new_usage (LIKE daily_usage);"
                     "CREATE TEMP TABLE new_uses (LIKE key_uses)",
                     error));
    TableCopy requests = {target, .table = "new_requests"};
    TRY(copy_requests(source, &requests, error));
    *rows += requests.count;
    TableCopy usage = {target, "new_usage",
                       .columns = LEDGER_USAGE_KEY
                       ", requests, prompt_tokens, cached_tokens, completion_tokens"};
    TRY(copy_table(source, "SELECT * FROM daily_usage", &usage, error));
    TableCopy uses = {target, "new_uses", .columns = "tenant, key_id, time"};
    return copy_table(source, "SELECT tenant, key_id, time FROM key_uses", &uses, error);
}

// Either side may have had its rows deleted, so a ledger is also known by its sums.
static const char find_earlier_import[] =
    "WITH own AS (SELECT encode(sha256(convert_to(concat("
    "    string_agg(new_usage::text, '' ORDER BY new_usage), (SELECT max(id) FROM new_requests)),"
    "    'UTF8')), 'hex') AS digest FROM new_usage HAVING count(*) > 0),"
    "noted AS (INSERT INTO imports SELECT digest FROM own ON CONFLICT DO NOTHING) "
    "SELECT 1 WHERE EXISTS (SELECT FROM imports JOIN own USING (digest))"
    "    OR EXISTS (SELECT FROM new_requests JOIN requests USING (id))";

static Status import_ledger(Database *target, const char *path, int64_t *rows, Error *error) {
    AUTO(database_close) Database *source = NULL;
    TRY(database_open(path, false, &source, error));
    TRY(stage_ledger(source, target, rows, error));
    bool is_known = false;
    TRY(has_row(target, find_earlier_import, &is_known, error));
    if (is_known) {
        return error_set(error, STATUS_INVALID,
                         "%s has been imported before, and would be billed twice", path);
    }
    return postgres_run(target,
                        "INSERT INTO requests TABLE new_requests;"
                        "INSERT INTO all_usage TABLE new_usage;"
                        "INSERT INTO all_uses TABLE new_uses;"
                        "DROP TABLE new_requests, new_usage, new_uses",
                        error);
}

// Each ledger's sums wait for the last, since adding them holds up the replicas' syncs.
Status postgres_import_ledgers(Database *target, const TextPool *paths, int64_t *rows,
                               Error *error) {
    TRY(postgres_run(target,
                     "CREATE TEMP TABLE all_usage (LIKE daily_usage);"
                     "CREATE TEMP TABLE all_uses (LIKE key_uses)",
                     error));
    for (size_t i = 0; i < paths->count; i++) {
        TRY(import_ledger(target, paths->items[i], rows, error));
    }
    return postgres_run(
        target,
        "INSERT INTO key_uses SELECT tenant, key_id, max(time) FROM all_uses GROUP BY 1, 2 "
        "ON CONFLICT (tenant, key_id) DO UPDATE SET time = greatest(key_uses.time, excluded.time);"
        "SELECT add_usage(array_agg(sums::daily_usage)) FROM (SELECT " LEDGER_USAGE_KEY ", "
        "sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens) "
        "FROM all_usage GROUP BY " LEDGER_USAGE_KEY ") AS sums",
        error);
}

// The tenants.

static Status copy_changes(Database *target, const char *path, Error *error) {
    json_auto_t *changes = NULL;
    TRY(stored_read_records(path, SIZE_MAX, &changes, error));
    for (size_t i = 0; i < json_array_size(changes); i++) {
        TRY(postgres_tenants_record(target, json_array_get(changes, i), error));
    }
    return STATUS_OK;
}

Status postgres_import_tenants(Database *target, const TenantsImport *import, size_t *count,
                               Error *error) {
    AUTO(tenants_free) TenantsFile file = {0};
    TRY(tenants_read(import->path, &file, error));
    *count = file.count;
    AUTO_FREE char *text = NULL;
    TRY(postgres_tenants_lock(target, &text, error));
    json_auto_t *present = text != NULL ? json_loads(text, 0, NULL) : NULL;
    if (json_equal(present, file.document)) {
        return STATUS_OK;
    }
    if (text == NULL) {
        TRY(copy_changes(target, import->path, error));
    } else if (!import->replaces) {
        return error_set(error, STATUS_INVALID,
                         "the PostgreSQL database has other tenants; --replace puts those of %s in "
                         "their place",
                         import->path);
    }
    TRY(postgres_tenants_write(target, file.document, error));
    json_auto_t *record = json_pack("{ssssss}", "time", date_format_time(calendar_seconds()).text,
                                    "by", import->by, "action", "import");
    return postgres_tenants_record(target, record, error);
}
