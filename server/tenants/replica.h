// Makes this server one of the replicas that share a PostgreSQL database. A thread of its own syncs
// with that, and the loop never waits for it: it hands over a report of the accounts that are in
// use, and later takes the answer into their quotas.
#pragma once

#include "config/settings.h"
#include "server/tenants/directory.h"
#include "server/tenants/ledger.h"

typedef struct Replica Replica;

// Returns with every account up to date. `wake` asks for a call of replica_keep_up. The settings
// and the directory must outlive the result.
Status replica_open(const Settings *settings, Directory *directory, LedgerWake *wake, void *context,
                    Replica **replica, Error *error);
// After the ledger has closed. It fails only if rows are lost, and frees the replica either way.
Status replica_close(Replica *replica, Error *error);

// For the ledger's rows.
Spool *replica_spool(const Replica *replica);

// Call it after each turn of the loop. `settled_rows` have ever had their receipts and been
// settled.
void replica_keep_up(Replica *replica, int64_t settled_rows);
// After the directory has been loaded, and before its new accounts are used.
void replica_greet_accounts(Replica *replica);
// These accounts are in use, so the others must hear of them.
void replica_hold(Replica *replica, const Payer *payer);

typedef struct {
    int32_t count; // Of the replicas, at the last sync that succeeded.
    bool is_failing;
    int64_t waiting_rows;
} ReplicaState;

ReplicaState replica_state(const Replica *replica);
