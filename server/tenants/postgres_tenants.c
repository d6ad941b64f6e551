#include "server/tenants/postgres_tenants.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/stored.h"
#include "server/tenants/postgres_schema.h"

static const char subject[] = "the tenants in PostgreSQL";

Status postgres_tenants_parse(const char *text, TenantsFile *file, Error *error) {
    *file = (TenantsFile){0};
    if (text == NULL) {
        return error_set(error, STATUS_NOT_FOUND,
                         "the PostgreSQL database has no tenants: make one with `pagoda key add`, "
                         "or move a file in with `pagoda import`");
    }
    json_t *document = NULL;
    TRY(stored_parse(subject, slice_of(text), TENANTS_VERSION, &document, error));
    return error_wrap(error, tenants_parse(document, file, error), "%s", subject);
}

Status postgres_tenants_read(const char *url, TenantsFile *file, Error *error) {
    *file = (TenantsFile){0};
    AUTO(database_close) Database *database = NULL;
    TRY(postgres_schema_open(url, false, POSTGRES_PATIENCE_SECONDS, &database, error));
    AUTO_FREE char *text = NULL;
    TRY(postgres_ask(database, "SELECT document FROM tenants", NULL, &text, error));
    return postgres_tenants_parse(text, file, error);
}

Status postgres_tenants_lock(Database *database, char **text, Error *error) {
    return postgres_ask(database, "SELECT document FROM tenants FOR UPDATE", NULL, text, error);
}

Status postgres_tenants_write(Database *database, const json_t *document, Error *error) {
    AUTO_FREE char *text = NULL;
    TRY(error_wrap(error, stored_format(document, &text, error), "%s", subject));
    return database_query(database, "UPDATE tenants SET document = $1",
                          (const char *[]){text, NULL}, NULL, NULL, error);
}

Status postgres_tenants_record(Database *database, const json_t *record, Error *error) {
    AUTO_FREE char *text = json_dumps(record, JSON_COMPACT | JSON_REAL_PRECISION(15));
    return database_query(database, "INSERT INTO tenant_changes (record) VALUES ($1)",
                          (const char *[]){text, NULL}, NULL, NULL, error);
}

Status postgres_tenants_edit(const char *url, TenantsEdit *edit, TenantsFile *file, Error *error) {
    *file = (TenantsFile){0};
    bool may_begin = tenants_edit_may_begin(edit);
    AUTO(database_close) Database *database = NULL;
    TRY(postgres_schema_open(url, may_begin, POSTGRES_PATIENCE_SECONDS, &database, error));
    TRY(postgres_run(database, "BEGIN", error));
    AUTO_FREE char *text = NULL;
    TRY(postgres_tenants_lock(database, &text, error));
    if (text != NULL || !may_begin) {
        TRY(postgres_tenants_parse(text, file, error));
    }
    TRY(tenants_edit_apply(edit, file, error));
    if (edit->record != NULL) {
        TRY(postgres_tenants_write(database, file->document, error));
        TRY(postgres_tenants_record(database, edit->record, error));
    }
    return postgres_run(database, "COMMIT", error);
}

static Status add_change(void *changes, const char *const *cells, Error *error) {
    (void)error;
    json_array_insert_new(changes, 0, json_loads(cells[0], 0, NULL));
    return STATUS_OK;
}

Status postgres_tenants_changes(const char *url, int most, json_t **changes, Error *error) {
    AUTO(database_close) Database *database = NULL;
    TRY(postgres_schema_open(url, false, POSTGRES_PATIENCE_SECONDS, &database, error));
    AUTO_FREE char *limit = memory_format("%d", most);
    json_auto_t *list = json_array();
    TRY(database_query(database, "SELECT record FROM tenant_changes ORDER BY number DESC LIMIT $1",
                       (const char *[]){limit, NULL}, add_change, list, error));
    *changes = json_incref(list);
    return STATUS_OK;
}
