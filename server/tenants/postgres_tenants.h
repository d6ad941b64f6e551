// The tenants' document and the record of its changes, in PostgreSQL. The first three functions are
// those of tenants_store.h.
#pragma once

#include "config/tenants_edit.h"
#include "server/tenants/database.h"

Status postgres_tenants_read(const char *url, TenantsFile *file, Error *error);
Status postgres_tenants_edit(const char *url, TenantsEdit *edit, TenantsFile *file, Error *error);
Status postgres_tenants_changes(const char *url, int most, json_t **changes, Error *error);

// From the text of the table `tenants`, which is NULL until one is stored.
Status postgres_tenants_parse(const char *text, TenantsFile *file, Error *error);

// Within a transaction, makes other writers wait for its end. `*text` is NULL if there is no
// document, and the caller frees it.
Status postgres_tenants_lock(Database *database, char **text, Error *error);
Status postgres_tenants_write(Database *database, const json_t *document, Error *error);
Status postgres_tenants_record(Database *database, const json_t *record, Error *error);
