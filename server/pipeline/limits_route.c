#include "server/pipeline/limits_route.h"

#include <math.h>

#include "config/base/field.h"

static json_t *number_of(double value) {
    return value == floor(value) ? json_integer((json_int_t)value) : json_real(value);
}

static void add_limit(json_t *list, Limit limit, double most, double used, json_t *reset_seconds) {
    json_array_append_new(list, json_pack("{sssososo?}", "name", tenants_limit_name(limit), "limit",
                                          number_of(most), "used", number_of(used), "reset_seconds",
                                          reset_seconds));
}

static json_t *quotas_of(Account account, Moment now) {
    json_t *list = json_array();
    for (Limit limit = 0; limit < LIMIT_QUOTA_COUNT; limit++) {
        double most = account.policy->limits[limit];
        if (isfinite(most)) {
            QuotaLevel level = quota_level(account.quota, account.policy, limit, now);
            double used = limit == LIMIT_COST_PER_MONTH
                              ? money_to_double(quota_cost(account.quota, now))
                              : most - level.remaining;
            add_limit(list, limit, most, used, number_of(ceil(level.reset_seconds)));
        }
    }
    return list;
}

static json_t *row_of(const Service *service, Tenant *tenant, Moment now) {
    json_t *limits = quotas_of(tenant_account(tenant), now);
    SchedulerLoad load = engine_tenant_load(service->engine, tenant->id);
    const double held[LIMIT_COUNT] = {
        [LIMIT_MAX_RUNNING] = load.running,
        [LIMIT_MAX_QUEUED] = load.waiting,
        [LIMIT_MAX_KV_SHARE] = load.kv_usage,
    };
    for (Limit limit = LIMIT_QUOTA_COUNT; limit < LIMIT_COUNT; limit++) {
        if (isfinite(tenant->policy.limits[limit])) {
            add_limit(limits, limit, tenant->policy.limits[limit], held[limit], NULL);
        }
    }
    return json_pack("{sssosssos[]sO}", "tenant", tenant->name, "weight",
                     number_of(tenant->policy.weight), "cost_this_month",
                     money_format(quota_cost(&tenant->quota, now)).text, "limits", limits, "keys",
                     "refusals", tenant->refusals);
}

// Only one that has limits, and whose tenant has a row.
static void add_key(const json_t *rows, Account account, Moment now) {
    const char *id = account_key_id(account.name);
    if (id == NULL) {
        return;
    }
    json_auto_t *limits = quotas_of(account, now);
    const json_t *row = json_object_get(rows, account_tenant(account.name).text);
    if (row != NULL && json_array_size(limits) > 0) {
        json_array_append_new(json_object_get(row, "keys"),
                              json_pack("{sssO}", "id", id, "limits", limits));
    }
}

static void add_everyone(const Service *service, json_t *rows, Moment now) {
    Tenant *const *tenants = NULL;
    size_t count = directory_tenants(service->tenancy.directory, &tenants);
    for (size_t i = 0; i < count; i++) {
        if (tenants[i]->listed) {
            json_object_set_new(rows, tenants[i]->name, row_of(service, tenants[i], now));
        }
    }
    const Account *accounts = NULL;
    count = directory_accounts(service->tenancy.directory, &accounts);
    for (size_t i = 0; i < count; i++) {
        add_key(rows, accounts[i], now);
    }
}

void limits_route_write(const Service *service, const Caller *caller, Bytes *answer) {
    Moment now = quota_now();
    json_auto_t *rows = json_object(); // By tenant.
    if (caller->key.role == ROLE_ADMIN) {
        add_everyone(service, rows, now);
    } else {
        json_object_set_new(rows, caller->tenant->name, row_of(service, caller->tenant, now));
        if (caller->key.state != NULL) {
            add_key(rows, key_account(caller->key.state), now);
        }
    }
    json_t *data = json_array();
    FOR_EACH_MEMBER(name, row, rows) {
        json_array_append(data, row);
    }
    json_auto_t *whole =
        json_pack("{ssso}", "role", tenants_roles[caller->key.role].word, "data", data);
    field_dump(whole, JSON_REAL_PRECISION(15), answer);
}
