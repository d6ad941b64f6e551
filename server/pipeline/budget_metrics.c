#include "server/pipeline/budget_metrics.h"

#include <math.h>

#include "config/base/memory.h"
#include "server/metrics/prometheus.h"

typedef struct {
    const char *name;
    bool of_keys;
    bool is_budget;
    const char *help;
} BudgetFamily;

static const BudgetFamily families[] = {
    {"pagoda_tenant_month_cost", false, false, "What it has spent since the month began, in UTC."},
    {"pagoda_tenant_month_budget", false, true, "Its cost_per_month."},
    {"pagoda_key_month_cost", true, false, "What a key with a budget has spent this month."},
    {"pagoda_key_month_budget", true, true, "The key's cost_per_month."},
};

// A budget has series even before its first call, so that a restart silences no alert.
static void write_series(const BudgetFamily *family, Account account, const Bytes *shared,
                         Moment now, Bytes *page) {
    const char *id = account_key_id(account.name);
    double budget = account.policy->limits[LIMIT_COST_PER_MONTH];
    if ((id != NULL) != family->of_keys || (isinf(budget) && (id != NULL || family->is_budget))) {
        return;
    }
    double value = family->is_budget ? budget : money_to_double(quota_cost(account.quota, now));
    if (isinf(budget) && value == 0) {
        return;
    }
    AUTO_FREE Bytes labels = {0};
    bytes_append(&labels, shared->data, shared->length);
    prometheus_add_label(&labels, "tenant", account_tenant(account.name).text);
    if (id != NULL) {
        prometheus_add_label(&labels, "key", id);
    }
    prometheus_write_value(page, family->name, &labels, value);
}

void budget_metrics_write(const Directory *directory, const Bytes *shared, Bytes *page) {
    const Account *accounts = NULL;
    size_t count = directory_accounts(directory, &accounts);
    Moment now = quota_now();
    for (const BudgetFamily *family = families; family < families + COUNT_OF(families); family++) {
        prometheus_write_family(page, family->name, "gauge", family->help);
        for (size_t i = 0; i < count; i++) {
            if (directory_find_tenant(directory, account_tenant(accounts[i].name).text) != NULL) {
                write_series(family, accounts[i], shared, now, page);
            }
        }
    }
}
