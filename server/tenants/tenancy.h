// Ties the directory to the tenants file, and the daily budgets to the ledger.
#pragma once

#include "config/settings.h"
#include "server/tenants/directory.h"
#include "server/tenants/ledger.h"

// The tenant of --api-key, and of everyone where there are no keys.
#define TENANCY_DEFAULT_TENANT "default"

// Differs after any write to a file, or any replacement of it. All zero if it is missing.
typedef struct {
    uint64_t inode;
    int64_t size;
    int64_t changed_seconds;
    int64_t changed_nanoseconds;
} FileStamp;

typedef struct {
    const Settings *settings;
    Directory *directory;
    Ledger *ledger;  // NULL without --usage-db.
    FileStamp stamp; // Of the tenants file when it was last read, well or not.
} Tenancy;

// `wake` and `context` are the ledger's.
Status tenancy_open(const Settings *settings, LedgerWake *wake, void *context, Tenancy *tenancy,
                    Error *error);
// Fails if the ledger is left with rows that it cannot write.
Status tenancy_close(Tenancy *tenancy, Error *error);

// Reads the tenants file again if it has changed, or if `forced`. Returns whether a new one is in
// force; a broken one is only logged.
bool tenancy_reload(Tenancy *tenancy, bool forced);
