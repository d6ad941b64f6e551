#include "server/tenants/usage.h"

#include <string.h>
#include <time.h>

#include "config/base/memory.h"
#include "server/tenants/ledger_file.h"

const char *const usage_fields[USAGE_FIELD_COUNT] = {
    "tenant",    "requests",  "prompt_tokens", "cached_tokens", "completion_tokens",
    "completed", "cancelled", "revoked",       "failed"};

// Dates are compared as text, so one must be real and spelt in full.
static Status check_date(const char *date, Error *error) {
    if (date == NULL) {
        return STATUS_OK;
    }
    struct tm day = {0};
    char spelt[16] = "";
    if (strptime(date, "%F", &day) != NULL) {
        timegm(&day);
        strftime(spelt, sizeof spelt, "%F", &day);
    }
    if (strlen(spelt) != strlen("YYYY-MM-DD") || strcmp(spelt, date) != 0) {
        return error_set(error, STATUS_INVALID, "must be a date as YYYY-MM-DD, not '%.40s'", date);
    }
    return STATUS_OK;
}

Status usage_check_dates(const UsageQuery *query, const char **field, Error *error) {
    *field = "until";
    TRY(check_date(query->until, error));
    *field = "since";
    TRY(check_date(query->since, error));
    if (query->since != NULL && query->until != NULL && strcmp(query->since, query->until) > 0) {
        return error_set(error, STATUS_INVALID, "%s is after %s", query->since, query->until);
    }
    return STATUS_OK;
}

static json_t *object_of(sqlite3_stmt *row) {
    json_t *object = json_pack("{ss}", usage_fields[0], (const char *)sqlite3_column_text(row, 0));
    for (int column = 1; column < USAGE_FIELD_COUNT; column++) {
        json_object_set_new(object, usage_fields[column],
                            json_integer(sqlite3_column_int64(row, column)));
    }
    return object;
}

static Status read_sums(sqlite3 *database, const UsageQuery *query, json_t *data, Error *error) {
    AUTO_FREE char *text =
        memory_format("SELECT tenant, sum(requests), sum(prompt_tokens), "
                      "sum(cached_tokens), sum(completion_tokens), sum(completed), "
                      "sum(cancelled), sum(revoked), sum(failed) FROM days "
                      "WHERE day BETWEEN ifnull(?, '0000-01-01') AND ifnull(?, '9999-12-31') "
                      "AND %s GROUP BY tenant ORDER BY tenant",
                      query->tenant != NULL ? "tenant = ?" : "? IS NULL");
    AUTO(ledger_file_finalize) sqlite3_stmt *row = NULL;
    int result = sqlite3_prepare_v2(database, text, -1, &row, NULL);
    TRY(ledger_file_check(database, result, error));
    sqlite3_bind_text(row, 1, query->since, -1, SQLITE_STATIC);
    sqlite3_bind_text(row, 2, query->until, -1, SQLITE_STATIC);
    sqlite3_bind_text(row, 3, query->tenant, -1, SQLITE_STATIC);
    while ((result = sqlite3_step(row)) == SQLITE_ROW) {
        json_array_append_new(data, object_of(row));
    }
    return ledger_file_check(database, result, error);
}

Status usage_report(const char *path, const UsageQuery *query, json_t **report, Error *error) {
    const char *field = NULL;
    Status status = usage_check_dates(query, &field, error);
    TRY(error_wrap(error, status, "%s", field));
    sqlite3 *database = NULL;
    TRY(ledger_file_open_to_read(path, &database, error));
    json_auto_t *data = json_array();
    status = read_sums(database, query, data, error);
    sqlite3_close(database);
    TRY(error_wrap(error, status, "%s", path));
    *report = json_pack("{sO}", "data", data);
    return STATUS_OK;
}

Status usage_visit_budgets(const char *path, DayTotalVisit *visit, void *context, Error *error) {
    static const char text[] = "SELECT tenant, strftime('%s', day) / 86400, tokens FROM budgets";
    sqlite3 *database = NULL;
    TRY(ledger_file_open_to_read(path, &database, error));
    sqlite3_stmt *row = NULL;
    int result = sqlite3_prepare_v2(database, text, -1, &row, NULL);
    while (row != NULL && (result = sqlite3_step(row)) == SQLITE_ROW) {
        visit(context, (const char *)sqlite3_column_text(row, 0),
              (DayTotal){sqlite3_column_int64(row, 1), sqlite3_column_int64(row, 2)});
    }
    Status status = ledger_file_check(database, result, error);
    sqlite3_finalize(row);
    sqlite3_close(database);
    return error_wrap(error, status, "%s", path);
}

static int compare_tenants(const json_t *left, const json_t *right) {
    if (left == NULL || right == NULL) {
        return left == NULL ? 1 : -1;
    }
    return strcmp(json_string_value(json_object_get(left, usage_fields[0])),
                  json_string_value(json_object_get(right, usage_fields[0])));
}

// Both are in the order of their names, which SQLite compares as strcmp does.
void usage_add(json_t *report, json_t *more) {
    const json_t *ours = json_object_get(report, "data");
    const json_t *theirs = json_object_get(more, "data");
    json_t *merged = json_array();
    for (size_t i = 0, j = 0; i < json_array_size(ours) || j < json_array_size(theirs);) {
        json_t *our = json_array_get(ours, i);
        json_t *their = json_array_get(theirs, j);
        int order = compare_tenants(our, their);
        for (int field = 1; order == 0 && field < USAGE_FIELD_COUNT; field++) {
            json_t *sum = json_object_get(our, usage_fields[field]);
            json_int_t count = json_integer_value(json_object_get(their, usage_fields[field]));
            json_integer_set(sum, json_integer_value(sum) + count);
        }
        json_array_append(merged, order <= 0 ? our : their);
        i += order <= 0;
        j += order >= 0;
    }
    json_object_set_new(report, "data", merged);
    json_decref(more);
}
