#include "server/tenants/tenancy.h"

#include <math.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/location.h"
#include "server/tenants/budget_warning.h"
#include "server/tenants/budgets.h"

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
    if (tenancy->replica != NULL) {
        replica_greet_accounts(tenancy->replica);
    }
}

static void put_in_force(Tenancy *tenancy, const TenantsFile *file) {
    const Settings *settings = tenancy->settings;
    enforce(tenancy, file);
    size_t keys = 0;
    for (size_t i = 0; i < file->count; i++) {
        keys += file->tenants[i].key_count;
    }
    log_info(&settings->log, "%s is in force; tenants: %zu, keys: %zu",
             location_name(settings->tenants), file->count, keys);
}

static Status read_tenants(void *context, Error *error) {
    Tenancy *tenancy = context;
    AUTO(tenants_free) TenantsFile file = {0};
    TRY(tenants_read(tenancy->settings->tenants, &file, error));
    put_in_force(tenancy, &file);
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

static bool reload_from_database(Tenancy *tenancy) {
    AUTO(tenants_free) TenantsFile file = {0};
    Error error;
    bool failed = tenants_poller_take(tenancy->poller, &file, &error) != STATUS_OK;
    if (file.document != NULL) {
        put_in_force(tenancy, &file);
    }
    if (failed && !tenancy->watch.is_failing) {
        log_error(&tenancy->settings->log, "the last good tenants stay in force: %s",
                  error.message);
    }
    tenancy->watch.is_failing = failed;
    return file.document != NULL;
}

bool tenancy_reload(Tenancy *tenancy, bool forced) {
    bool is_new = tenancy->poller != NULL
                      ? reload_from_database(tenancy)
                      : watch_poll(&tenancy->watch, forced, read_tenants, tenancy);
    if (is_new) {
        save_if_budgeted(tenancy);
    }
    return is_new;
}

void tenancy_expect_change(const Tenancy *tenancy) {
    if (tenancy->poller != NULL) {
        tenants_poller_look(tenancy->poller);
    }
}

void tenancy_keep_up(Tenancy *tenancy) {
    if (tenancy->replica != NULL) {
        replica_keep_up(tenancy->replica, ledger_count_receipts(tenancy->ledger));
    }
}

static void restore_budget(void *directory, const char *name, DayTotal total) {
    quota_add_to_day(&directory_account(directory, name).quota->spent, total);
}

static Status open_tenants(Tenancy *tenancy, Error *error) {
    const Settings *settings = tenancy->settings;
    AUTO(tenants_free) TenantsFile file = {0};
    if (settings->tenants == NULL) {
        enforce(tenancy, &file);
        return STATUS_OK;
    }
    if (location_is_url(settings->tenants)) {
        TRY(tenants_poller_open(settings->tenants, &settings->log, &tenancy->poller, &file, error));
        put_in_force(tenancy, &file);
        return STATUS_OK;
    }
    tenancy->watch = watch_begin(settings->tenants, "tenants file", &settings->log);
    return read_tenants(tenancy, error);
}

static Status open_stores(Tenancy *tenancy, LedgerWake *wake, void *context, Error *error) {
    const Settings *settings = tenancy->settings;
    TRY(open_tenants(tenancy, error));
    if (settings->usage_db != NULL && location_is_url(settings->usage_db)) {
        TRY(replica_open(settings, tenancy->directory, wake, context, &tenancy->replica, error));
        tenancy->ledger = ledger_open_spooled(replica_spool(tenancy->replica), wake, context);
        return STATUS_OK;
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
    Status status = open_stores(tenancy, wake, context, error);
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
    if (tenancy->poller != NULL) {
        tenants_poller_close(tenancy->poller);
    }
    Status status = tenancy->ledger != NULL ? ledger_close(tenancy->ledger, error) : STATUS_OK;
    // A ledger that has a spool cannot fail.
    return tenancy->replica != NULL ? replica_close(tenancy->replica, error) : status;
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

void tenancy_admit(Tenancy *tenancy, const Payer *payer, Charge demand) {
    payer_admit(payer, demand);
    if (tenancy->replica != NULL) {
        replica_hold(tenancy->replica, payer);
    }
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
    return (tenancy->spending != NULL && spending_is_failing(tenancy->spending)) ||
           (tenancy->replica != NULL && spool_is_failing(replica_spool(tenancy->replica)));
}
