#include "server/tenants/database.h"

#include <stdlib.h>

#include "config/location.h"
#include "server/tenants/database_sqlite.h"
#include "server/tenants/postgres_schema.h"

Status database_open(const char *location, bool writing, Database **database, Error *error) {
    return location_is_url(location)
               ? postgres_schema_open(location, writing, POSTGRES_PATIENCE_SECONDS, database, error)
               : database_sqlite_open(location, writing, database, error);
}

void database_close(Database **database) {
    if (*database != NULL) {
        (*database)->close(*database);
        *database = NULL;
    }
}

Status database_query(Database *database, const char *statement, const char *const *parameters,
                      DatabaseRowVisit *visit, void *context, Error *error) {
    return database->query(database, statement, parameters, visit, context, error);
}

long long database_integer(const char *cell) {
    return cell != NULL ? strtoll(cell, NULL, 10) : 0;
}
