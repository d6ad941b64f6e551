#include "server/tenants/budget_warning.h"

#include <math.h>

#include "config/base/date.h"
#include "config/base/field.h"
#include "config/base/memory.h"

void budget_warn(json_t *warned, const Account *account, const Log *log) {
    double most = account->policy->limits[LIMIT_COST_PER_MONTH];
    if (isinf(most) || most == 0) {
        return;
    }
    DayTotal spent = account->quota->spent;
    Money budget = money_of_amount(most);
    int percent = 100 * spent.cost >= 95 * budget ? 95 : 80;
    if (100 * spent.cost < percent * budget) {
        return;
    }
    AUTO_FREE char *words =
        memory_format("at least %d%% of its cost_per_month of %s for %.7s", percent,
                      money_format(budget).text, date_format_day(spent.day).text);
    if (!field_is_text(json_object_get(warned, account->name), words)) {
        json_object_set_new(warned, account->name, json_string(words));
        log_warning(log, "%s has spent %s, which is %s", account_describe(account->name).text,
                    money_format(spent.cost).text, words);
    }
}
