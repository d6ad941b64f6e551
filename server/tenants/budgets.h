// What an SQLite ledger says has been spent of the budgets, for a server that starts.
#pragma once

#include "server/tenants/quota.h"

// Visits the parts of each account's spending, which quota_add_to_day puts together. The ledger
// must be of the newest version.
Status budgets_visit(const char *path, DayTotalVisit *visit, void *context, Error *error);
