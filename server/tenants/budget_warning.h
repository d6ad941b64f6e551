// Warns in the log before a monthly budget runs out.
#pragma once

#include "config/base/log.h"
#include "server/tenants/account.h"

// Warns once the account has spent 80% of its budget, and again at 95%. `warned` is an object that
// remembers that, until the month or the budget changes.
void budget_warn(json_t *warned, const Account *account, const Log *log);
