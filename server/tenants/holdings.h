// The accounts on which a replica holds a lease, because it is using them. It turns their quotas
// into a sync's reports, and a sync's answer into quotas. Only the loop's thread touches it.
#pragma once

#include "config/base/memory.h"
#include "server/tenants/directory.h"

typedef struct {
    Account account;
    double used_at;
    double requests, tokens; // For the minute's buckets, and not known to have arrived.
    bool is_ending;          // The last report gave the lease up.
} HeldAccount;

// It begins as `(Holdings){.directory = ...}`.
typedef struct {
    Directory *directory;
    int32_t replicas;
    size_t
        greeted_count; // Of the directory's accounts: those that know how many replicas there are.
    ARRAY_OF(HeldAccount) held;
    int64_t day;     // Of the last report.
    bool is_in_step; // The sync before it succeeded.
} Holdings;

void holdings_free(Holdings *holdings);

void holdings_greet_accounts(Holdings *holdings);
// One that has no limit needs no lease.
void holdings_hold(Holdings *holdings, Account account);

// These two alternate. The caller releases the list of reports. `answer` is NULL after a failure.
json_t *holdings_report(Holdings *holdings, Moment now);
void holdings_take_answer(Holdings *holdings, json_t *answer, Moment now);
