// Records one row a request, on a thread of its own. Rows that arrive during one commit share the
// next, so a row waits for at most two. A second later it is moved from the write-ahead log to the
// file itself, so that a copy of that alone has it.
//
// One client thread appends rows and takes their receipts, and never waits for the disk. Every row
// gets exactly one receipt.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "config/base/log.h"
#include "config/base/status.h"
#include "config/money.h"
#include "server/base/token_counts.h"
#include "server/tenants/spool.h"

typedef struct Ledger Ledger;

typedef enum {
    OUTCOME_COMPLETED,
    OUTCOME_CANCELLED, // The client left, or its request brought an error on itself.
    OUTCOME_REVOKED,
    OUTCOME_FAILED, // Through the server's fault. It alone is not billed.
    OUTCOME_COUNT,
} Outcome;

const char *ledger_outcome_name(Outcome outcome);

typedef struct {
    const char *id; // The reply's.
    double time;    // Since 1970.
    const char *tenant;
    const char *key_id;
    const char *model;
    TokenCounts tokens;
    Outcome outcome;
    const char *adapter;    // Or empty.
    const char *key_tenant; // Whose key it is, if that is a gateway and not `tenant`. Or empty.
    Price price;
} LedgerRow;

// A row that could not be committed is tried again until it is. Its reply cannot wait that long and
// must end in an error, so a completed row is recorded as failed.
typedef struct {
    void *owner;
    bool committed;
    Outcome outcome; // As it is recorded.
} LedgerReceipt;

// Called on the ledger's thread when there are receipts to take.
typedef void LedgerWake(void *context);

// `path` and `log` must outlive the ledger.
Status ledger_open(const char *path, const Log *log, LedgerWake *wake, void *context,
                   Ledger **ledger, Error *error);
// For a ledger in PostgreSQL. A row is committed once it is in the spool, which must outlive this.
Ledger *ledger_open_spooled(Spool *spool, LedgerWake *wake, void *context);
// Commits what remains, and fails if it cannot. The ledger is freed either way.
Status ledger_close(Ledger *ledger, Error *error);

// Copies the row.
void ledger_append(Ledger *ledger, const LedgerRow *row, void *owner);
// Returns how many receipts there are, in the order of their rows. They last until the next call.
size_t ledger_take_receipts(Ledger *ledger, const LedgerReceipt **receipts);

// Of all that have ever been taken.
int64_t ledger_count_receipts(const Ledger *ledger);

// Whether the last commit failed, or the spool is full. Meanwhile no new request may be accepted.
bool ledger_is_failing(const Ledger *ledger);
