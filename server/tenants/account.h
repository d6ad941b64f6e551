// An account is a tenant or a key, as something that has limits and uses them up.
#pragma once

#include "server/tenants/quota.h"

// A tenant's is its name. A key's is its tenant's, a line feed, which no name has, and its id.
typedef struct {
    char text[2 * TENANTS_NAME_SIZE + 32];
} AccountName;

AccountName account_name_of_key(const char *tenant, const char *id);
AccountName account_tenant(const char *name);
// Points into `name`. NULL for a tenant's.
const char *account_key_id(const char *name);
// For a message: "tenant 'search'", or "key 'k1' of tenant 'search'".
AccountName account_describe(const char *name);

typedef struct {
    const char *name;
    const TenantPolicy *policy;
    Quota *quota;
} Account;

// What tokens are held to cost until their request ends, when it is known how many were cached.
Money account_most_cost(Price price, int64_t prompt, int64_t output);

// The accounts that a request counts against: its tenant's, and its key's if it has one.
typedef struct {
    Account accounts[3]; // One with no quota follows the last.
} Payer;

// The account that has no room for a request with this demand, or NULL. Of two, the one that will
// refuse it for longer.
const Account *payer_find_full(const Payer *payer, Charge demand, Moment now,
                               QuotaRefusal *refusal);
// Each does to every account what the quota's function of that name does to one.
void payer_admit(const Payer *payer, Charge demand);
bool payer_fits_more(const Payer *payer, Charge more, Moment now, Limit *limit);
// It also adds to the request's `charge`.
void payer_add(const Payer *payer, Charge *charge, Charge more, Moment now);
