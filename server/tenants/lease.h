// One replica's slice of one account's limits, which it may use without asking the others.
//
// The slice is what was left at the last sync, over the number of replicas. So until the next sync
// the replica assumes that each of the others uses as much as it does itself, and stops when that
// would reach the limit. It also leaves alone the slices of budgets that the others have claimed.
//
// A slice that has any room takes one prompt of any size, or else none could be larger than a
// slice.
#pragma once

#include "config/tenants.h"

// Of each limit that a quota counts, in its own unit.
typedef struct {
    double of[LIMIT_QUOTA_COUNT];
} Amounts;

// `(Lease){0}` is that of a server on its own, and holds nothing back.
typedef struct {
    int32_t replicas;
    Amounts assumed; // The use at the last sync, and this replica's since, once for each replica.
    Amounts claimed; // By the others.
    Amounts recent;  // This replica's use since its last report.
    Amounts excused; // The last prompt, which does not take its own reply's room.

    bool is_held;         // The replica reports on the account.
    int64_t known_tokens; // Of all that replicas have ever reported for it.
} Lease;

void lease_count(Lease *lease, Amounts more);
// Counts a request as it is admitted.
void lease_admit(Lease *lease, Amounts demand);

// Each returns the limit whose slice has no room, or LIMIT_COUNT. `used` is the account's use as
// far as this replica knows, and `most` how far it may go.
Limit lease_check_request(const Lease *lease, Amounts demand, Amounts used, Amounts most);
Limit lease_check_output(const Lease *lease, Amounts more, Amounts used, Amounts most);

// A budget has been renewed, and only requests in flight count against it.
void lease_begin_period(Lease *lease, Limit limit, Amounts used);
// Begins a new slice. `used` includes the recent use, of which the others have not been told.
// `others_left` is the sum of what each of them last saw left. Their slices are worked out here, so
// that those of replicas which have come and gone cannot add up to the whole.
void lease_renew(Lease *lease, Amounts used, Amounts others_left);
