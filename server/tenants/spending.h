// Keeps each account's spending in a file, for a server that has no ledger. A thread of
// its own adds to the file at once, and then at most four times a second. Servers may share the
// file: each adds its part under a lock.
#pragma once

#include "config/settings.h"
#include "server/tenants/quota.h"

typedef struct Spending Spending;

// Visits the totals that the file has. `settings` must outlive the result.
Spending *spending_open(const Settings *settings, DayTotalVisit *visit, void *context);
// Nothing is written until the first call. A folder or file that cannot be used is only logged.
void spending_begin_saving(Spending *spending);
// Saves what remains.
void spending_close(Spending *spending);

// Never waits for the disk.
void spending_add(Spending *spending, const char *account, DayTotal more);
// Whether the last attempt to save failed. What it lacks is kept for the next.
bool spending_is_failing(const Spending *spending);
