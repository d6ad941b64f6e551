// The ledger, the tenants and the leases as a stored format, in PostgreSQL.
#pragma once

#include "server/tenants/postgres.h"

enum {
    POSTGRES_PATIENCE_SECONDS = 30,        // For a report or a command.
    POSTGRES_REPLICA_PATIENCE_SECONDS = 5, // After which a replica connects again.
};

// As postgres_open. A writer makes the tables if there are none; a reader then fails with
// STATUS_NOT_FOUND. Both refuse those of a later version.
Status postgres_schema_open(const char *url, bool writing, int patience, Database **database,
                            Error *error);
