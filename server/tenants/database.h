// A connection to the ledger's database, for SQL that every kind of database understands. One
// thread uses it at a time, and never the loop's, since it waits for the disk or the network.
#pragma once

#include <stdbool.h>

#include "config/base/status.h"

typedef struct Database Database;

// Each cell is text, or NULL for SQL's. They last until it returns. A failure ends the query.
typedef Status DatabaseRowVisit(void *context, const char *const *cells, Error *error);

// Each kind's own struct begins with this.
struct Database {
    Status (*query)(Database *database, const char *statement, const char *const *parameters,
                    DatabaseRowVisit *visit, void *context, Error *error);
    void (*close)(Database *database);
};

// A reader sees the tables of ledger_tables.h, whichever version wrote the ledger. A writer needs
// one that a server has opened. Messages begin with the location's name, here and in a query.
Status database_open(const char *location, bool writing, Database **database, Error *error);
// For AUTO. `*database` may be NULL, and becomes so.
void database_close(Database **database);

// Runs one statement. `parameters` are the text of $1, $2 and so on, and end with NULL. `visit` may
// be NULL if it gives no rows.
Status database_query(Database *database, const char *statement, const char *const *parameters,
                      DatabaseRowVisit *visit, void *context, Error *error);

// 0 for NULL.
long long database_integer(const char *cell);
