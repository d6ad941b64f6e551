// Moves what one server has kept in files into PostgreSQL. Each function works within the caller's
// transaction, and only reads its file.
#pragma once

#include <stdint.h>

#include "config/base/text_pool.h"
#include "server/tenants/database.h"

// Adds SQLite ledgers of any version to what is there, and counts their rows. One that has been
// added before is refused, even if it has grown since. Replicas wait from its end until the commit.
Status postgres_import_ledgers(Database *target, const TextPool *paths, int64_t *rows,
                               Error *error);

typedef struct {
    const char *path;
    const char *by; // For the record.
    bool replaces;  // Other tenants that the database may have.
} TenantsImport;

// With the record of the file's changes, if the database has no tenants yet.
Status postgres_import_tenants(Database *target, const TenantsImport *import, size_t *count,
                               Error *error);
