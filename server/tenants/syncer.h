// A replica's side of its talk with the database. Each sync delivers the rows that wait in the
// spool, reports on the accounts that the replica is using, and brings news of all that have
// changed. It waits for the network, on one thread at a time.
#pragma once

#include <jansson.h>

#include "config/settings.h"
#include "server/tenants/spool.h"

typedef struct Syncer Syncer;

// `settings` must outlive the result.
Status syncer_open(const Settings *settings, Syncer **syncer, Error *error);
// Delivers the rows that wait if it can, and gives the replica's slices back. It fails only if
// rows are lost, and frees the syncer either way.
Status syncer_close(Syncer *syncer, Error *error);

Spool *syncer_spool(const Syncer *syncer);

typedef struct {
    int64_t mark;    // How many rows have ever been appended for requests that are not in flight.
    int64_t day;     // Whose spending is asked for.
    json_t *reports; // A list, as postgres_schema.sql has them.
} SyncRequest;

// Gives what the schema's `news` returns, which the caller releases. The first sync after a failure
// has news of every account.
Status syncer_sync(Syncer *syncer, const SyncRequest *request, json_t **answer, Error *error);
