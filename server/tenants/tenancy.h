// Ties the directory to the tenants file, and the budgets to the disk, or both to a database.
#pragma once

#include "config/settings.h"
#include "config/watch.h"
#include "server/tenants/directory.h"
#include "server/tenants/key_uses.h"
#include "server/tenants/ledger.h"
#include "server/tenants/replica.h"
#include "server/tenants/spending.h"
#include "server/tenants/tenants_poller.h"

// The tenant of --api-key, and of everyone where there are no keys.
#define TENANCY_DEFAULT_TENANT "default"

typedef struct {
    const Settings *settings;
    Directory *directory;
    json_t *prices;   // The tenants file's, or NULL.
    json_t *unpriced; // The set of models that have been warned of since it was read.
    json_t *warned;   // For budget_warn.
    WorkQueue work;
    KeyUses *key_uses;
    Ledger *ledger;        // NULL without --usage-db.
    Spending *spending;    // In its place, where there is a tenants file.
    Replica *replica;      // Where --usage-db is a URL.
    TenantsPoller *poller; // Where --tenants is one.
    FileWatch watch;       // Of the tenants file. With a poller, only its `is_failing` is used.
} Tenancy;

// `wake` and `context` are the ledger's.
Status tenancy_open(const Settings *settings, LedgerWake *wake, void *context, Tenancy *tenancy,
                    Error *error);
// Fails if the ledger is left with rows that it cannot write.
Status tenancy_close(Tenancy *tenancy, Error *error);

// Reads the tenants file again if it has changed or could not be read, or if `forced`. Returns
// whether a new one is in force; a broken one is only logged.
bool tenancy_reload(Tenancy *tenancy, bool forced);
// Makes sure that the next reload has a change that was just stored. It is for the work pool, since
// it may wait for the database.
void tenancy_expect_change(const Tenancy *tenancy);
// After each turn of the loop: keeps the quotas in step with those of other replicas.
void tenancy_keep_up(Tenancy *tenancy);

// The adapter's own, or else its model's. `adapter` may be NULL. What has no price is free.
Price tenancy_price(Tenancy *tenancy, const char *model, const char *adapter);
// Counts a request that has just been found to fit.
void tenancy_admit(Tenancy *tenancy, const Payer *payer, Charge demand);
// Replaces the charge of a request that has ended with what it is billed.
void tenancy_settle(Tenancy *tenancy, const Payer *payer, Charge charge, Charge billed);
// Whether a crash would lose spending or rows, because --state-dir cannot be written.
bool tenancy_is_losing_spending(const Tenancy *tenancy);
