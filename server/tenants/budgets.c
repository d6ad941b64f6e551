#include "server/tenants/budgets.h"

#include "config/base/date.h"
#include "config/base/memory.h"
#include "server/tenants/account.h"
#include "server/tenants/database.h"

typedef struct {
    DayTotalVisit *visit;
    void *context;
} BudgetVisitor;

static const char tokens_of_tenants[] =
    "SELECT tenant, strftime('%s', day) / 86400, tokens FROM budgets";

// From each tenant's latest day, or from today, $1, if the clock has since been set back.
static const char months_of_keys[] =
    "SELECT tenant, strftime('%s', latest) / 86400, iif(key_tenant = '', tenant, key_tenant), "
    "key_id, sum((day >= first) * (prompt_tokens + completion_tokens)), input_price, "
    "cached_price, output_price, sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens) "
    "FROM (SELECT tenant, day AS latest, min(day, $1) AS first FROM budgets) "
    "CROSS JOIN daily_usage USING (tenant) WHERE day >= date(first, 'start of month') "
    "GROUP BY latest, tenant, key_tenant, key_id, input_price, cached_price, output_price "
    "ORDER BY latest";

static Status visit_tokens(void *context, const char *const *cells, Error *error) {
    (void)error;
    const BudgetVisitor *visitor = context;
    visitor->visit(visitor->context, cells[0],
                   (DayTotal){database_integer(cells[1]), database_integer(cells[2]), 0});
    return STATUS_OK;
}

static Status visit_month(void *context, const char *const *cells, Error *error) {
    (void)error;
    const BudgetVisitor *visitor = context;
    Price price = {database_integer(cells[5]), database_integer(cells[6]),
                   database_integer(cells[7])};
    DayTotal total = {
        .day = database_integer(cells[1]),
        .cost = money_for_tokens(price, database_integer(cells[8]), database_integer(cells[9]),
                                 database_integer(cells[10])),
    };
    visitor->visit(visitor->context, cells[0], total);
    total.tokens = database_integer(cells[4]);
    visitor->visit(visitor->context, account_name_of_key(cells[2], cells[3]).text, total);
    return STATUS_OK;
}

Status budgets_visit(const char *path, DayTotalVisit *visit, void *context, Error *error) {
    AUTO(database_close) Database *database = NULL;
    TRY(database_open(path, false, &database, error));
    BudgetVisitor visitor = {visit, context};
    DateText today = date_format_day(quota_day(quota_now()));
    const char *parameters[] = {today.text, NULL};
    TRY(database_query(database, months_of_keys, parameters, visit_month, &visitor, error));
    return database_query(database, tokens_of_tenants, parameters, visit_tokens, &visitor, error);
}
