#include "server/tenants/account.h"

#include <string.h>

#include "config/base/numbers.h"

AccountName account_name_of_key(const char *tenant, const char *id) {
    AccountName name;
    snprintf(name.text, sizeof name.text, "%s\n%s", tenant, id);
    return name;
}

AccountName account_tenant(const char *name) {
    AccountName tenant;
    snprintf(tenant.text, sizeof tenant.text, "%.*s", (int)strcspn(name, "\n"), name);
    return tenant;
}

const char *account_key_id(const char *name) {
    const char *line_feed = strchr(name, '\n');
    return line_feed != NULL ? line_feed + 1 : NULL;
}

AccountName account_describe(const char *name) {
    AccountName words;
    const char *id = account_key_id(name);
    if (id == NULL) {
        snprintf(words.text, sizeof words.text, "tenant '%s'", name);
    } else {
        snprintf(words.text, sizeof words.text, "key '%s' of tenant '%.*s'", id,
                 (int)(id - 1 - name), name);
    }
    return words;
}

Money account_most_cost(Price price, int64_t prompt, int64_t output) {
    price.input = MAX(price.input, price.cached);
    return money_for_tokens(price, prompt, 0, output);
}

static bool outlasts(QuotaRefusal one, QuotaRefusal other) {
    return one.hopeless != other.hopeless ? one.hopeless : one.retry_seconds > other.retry_seconds;
}

const Account *payer_find_full(const Payer *payer, Charge demand, Moment now,
                               QuotaRefusal *refusal) {
    const Account *full = NULL;
    for (const Account *account = payer->accounts; account->quota != NULL; account++) {
        QuotaRefusal own;
        if (!quota_fits(account->quota, account->policy, demand, now, &own) &&
            (full == NULL || outlasts(own, *refusal))) {
            full = account;
            *refusal = own;
        }
    }
    return full;
}

void payer_admit(const Payer *payer, Charge demand) {
    for (const Account *account = payer->accounts; account->quota != NULL; account++) {
        quota_admit(account->quota, demand);
    }
}

bool payer_fits_more(const Payer *payer, Charge more, Moment now, Limit *limit) {
    for (const Account *account = payer->accounts; account->quota != NULL; account++) {
        if (!quota_fits_more(account->quota, account->policy, more, now, limit)) {
            return false;
        }
    }
    return true;
}

void payer_add(const Payer *payer, Charge *charge, Charge more, Moment now) {
    for (const Account *account = payer->accounts; account->quota != NULL; account++) {
        quota_add(account->quota, account->policy, more, now);
    }
    quota_add_to_charge(charge, more);
}
