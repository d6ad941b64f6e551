#include "server/tenants/tenancy.h"

#include <math.h>
#include <string.h>

#include "config/base/memory.h"
#include "server/tenants/budget_warning.h"
#include "server/tenants/budgets.h"
#include "server/tenants/tenants_store.h"

// The default tenant goes first, so that the file can give it a weight and limits.
static void enforce(Tenancy *tenancy, const TenantsFile *file) {
    const Settings *settings = tenancy->settings;
    AUTO_FREE TenantEntry *entries = memory_allocate(file->count + 1, sizeof *entries);
    size_t count = 0;
    KeyEntry keys[OPTION_MAX_VALUES];
    char ids[OPTION_MAX_VALUES][TENANTS_NAME_SIZE];
    size_t key_count = 0;
    for (; settings->api_keys[key_count] != NULL; key_count++) {
        snprintf(ids[key_count], sizeof *ids, key_count == 0 ? "api-key" : "api-key-%zu",
                 key_count + 1);
        keys[key_count] = (KeyEntry){
            ids[key_count], .digest = tenants_digest(slice_of(settings->api_keys[key_count])),
            .expires = INFINITY, .policy = tenants_default_policy()};
    }
    if (key_count > 0 || settings->tenants == NULL) {
        entries[count++] =
            (TenantEntry){TENANCY_DEFAULT_TENANT, tenants_default_policy(), keys, key_count, NULL};
    }
    for (size_t i = 0; i < file->count; i++) {
        entries[count++] = file->tenants[i];
    }
    for (size_t i = 0; i < count; i++) {
        if (directory_is_former(tenancy->directory, entries[i].name)) {
            log_warning(&settings->log,
                        "the name '%s' has a history: the new tenant takes over the old one's "
                        "usage, and what it has spent of its budgets",
                        entries[i].name);
        }
    }
    directory_load(tenancy->directory, entries, count);
    json_decref(tenancy->prices);
    tenancy->prices = json_incref(file->prices);
    json_object_clear(tenancy->unpriced);
}

static Status read_tenants(void *context, Error *error) {
    Tenancy *tenancy = context;
    const Settings *settings = tenancy->settings;
    AUTO(tenants_free) TenantsFile file = {0};
    TRY(tenants_store_read(settings->tenants, &file, error));
    enforce(tenancy, &file);
    size_t keys = 0;
    for (size_t i = 0; i < file.count; i++) {
        keys += file.tenants[i].key_count;
    }
    log_info(&settings->log, "%s is in force; tenants: %zu, keys: %zu", settings->tenants,
             file.count, keys);
    return STATUS_OK;
}

// A server with no budget has no need to write anything.
static void save_if_budgeted(Tenancy *tenancy) {
    const Account *accounts;
    size_t count = directory_accounts(tenancy->directory, &accounts);
    for (size_t i = 0; tenancy->spending != NULL && i < count; i++) {
        const double *limits = accounts[i].policy->limits;
        if (isfinite(limits[LIMIT_TOKENS_PER_DAY]) || isfinite(limits[LIMIT_COST_PER_MONTH])) {
            spending_begin_saving(tenancy->spending);
        }
    }
}

bool tenancy_reload(Tenancy *tenancy, bool forced) {
    if (!watch_poll(&tenancy->watch, forced, read_tenants, tenancy)) {
        return false;
    }
    save_if_budgeted(tenancy);
    return true;
}

static void restore_budget(void *directory, const char *name, DayTotal total) {
    quota_add_to_day(&directory_account(directory, name).quota->spent, total);
}

static Status open_files(Tenancy *tenancy, LedgerWake *wake, void *context, Error *error) {
    const Settings *settings = tenancy->settings;
    if (settings->tenants != NULL) {
        tenancy->watch = watch_begin(settings->tenants, "tenants file", &settings->log);
        TRY(read_tenants(tenancy, error));
    } else {
        enforce(tenancy, &(TenantsFile){0});
    }
    if (settings->usage_db != NULL) {
        TRY(ledger_open(settings->usage_db, &settings->log, wake, context, &tenancy->ledger,
                        error));
        return budgets_visit(settings->usage_db, restore_budget, tenancy->directory, error);
    }
    if (settings->tenants != NULL) {
        tenancy->spending = spending_open(settings, restore_budget, tenancy->directory);
        save_if_budgeted(tenancy);
    }
    return STATUS_OK;
}

Status tenancy_open(const Settings *settings, LedgerWake *wake, void *context, Tenancy *tenancy,
                    Error *error) {
    *tenancy = (Tenancy){.settings = settings,
                         .directory = directory_create(),
                         .unpriced = json_object(),
                         .warned = json_object()};
    tenancy->key_uses = key_uses_open(settings->usage_db, &settings->log);
    work_queue_init(&tenancy->work, settings->tenants != NULL);
    Status status = open_files(tenancy, wake, context, error);
    if (status != STATUS_OK) {
        tenancy_close(tenancy, &(Error){0});
    }
    return status;
}

Status tenancy_close(Tenancy *tenancy, Error *error) {
    key_uses_close(tenancy->key_uses);
    directory_free(tenancy->directory);
    json_decref(tenancy->prices);
    json_decref(tenancy->unpriced);
    json_decref(tenancy->warned);
    work_queue_free(&tenancy->work);
    if (tenancy->spending != NULL) {
        spending_close(tenancy->spending);
    }
    return tenancy->ledger != NULL ? ledger_close(tenancy->ledger, error) : STATUS_OK;
}

Price tenancy_price(Tenancy *tenancy, const char *model, const char *adapter) {
    Price price = {0};
    bool is_priced = (adapter != NULL && tenants_find_price(tenancy->prices, adapter, &price)) ||
                     tenants_find_price(tenancy->prices, model, &price);
    // Where some have prices, one that has none is likely to be misspelt there.
    if (!is_priced && json_object_size(tenancy->prices) > 0 &&
        json_object_get(tenancy->unpriced, model) == NULL) {
        json_object_set_new_nocheck(tenancy->unpriced, model, json_true());
        log_warning(&tenancy->settings->log, "the model '%s' has no price, so it is free", model);
    }
    return price;
}

void tenancy_settle(Tenancy *tenancy, const Payer *payer, Charge charge, Charge billed) {
    Moment now = quota_now();
    for (const Account *account = payer->accounts; account->quota != NULL; account++) {
        quota_settle(account->quota, charge, billed, now);
        budget_warn(tenancy->warned, account, &tenancy->settings->log);
        if (tenancy->spending != NULL) {
            spending_add(tenancy->spending, account->name,
                         (DayTotal){account->quota->spent.day, billed.tokens, billed.cost});
        }
    }
}

bool tenancy_is_losing_spending(const Tenancy *tenancy) {
    return tenancy->spending != NULL && spending_is_failing(tenancy->spending);
}
