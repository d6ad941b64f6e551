#include "server/tenants/tenancy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "config/base/calendar.h"
#include "config/base/memory.h"
#include "server/tenants/usage.h"

static FileStamp stamp_of(const char *path) {
    struct stat details;
    if (stat(path, &details) != 0) {
        return (FileStamp){0};
    }
    return (FileStamp){details.st_ino, details.st_size, details.st_ctim.tv_sec,
                       details.st_ctim.tv_nsec};
}

// The default tenant goes first, so that the file can give it a weight and limits.
static void enforce(Tenancy *tenancy, const TenantsFile *file) {
    const Settings *settings = tenancy->settings;
    TenantEntry *entries = memory_allocate(file->count + 1, sizeof *entries);
    size_t count = 0;
    KeyEntry key = {.id = "api-key"};
    if (settings->api_key != NULL) {
        key.digest = tenants_digest(slice_of(settings->api_key));
    }
    if (settings->api_key != NULL || settings->tenants == NULL) {
        entries[count++] = (TenantEntry){TENANCY_DEFAULT_TENANT, tenants_default_policy(), &key,
                                         settings->api_key != NULL};
    }
    for (size_t i = 0; i < file->count; i++) {
        entries[count++] = file->tenants[i];
    }
    directory_load(tenancy->directory, entries, count);
    free(entries);
}

static void describe(const Settings *settings, const TenantsFile *file) {
    size_t keys = 0;
    bool budgeted = false;
    for (size_t i = 0; i < file->count; i++) {
        keys += file->tenants[i].key_count;
        budgeted |= isfinite(file->tenants[i].policy.limits[LIMIT_TOKENS_PER_DAY]);
    }
    log_info(&settings->log, "%s is in force; tenants: %zu, keys: %zu", settings->tenants,
             file->count, keys);
    if (budgeted && settings->usage_db == NULL) {
        log_warning(&settings->log, "without --usage-db, a restart resets tokens_per_day");
    }
}

static Status read_tenants(Tenancy *tenancy, Error *error) {
    // Taken first, so that a change made during the reading is noticed afterwards.
    tenancy->stamp = stamp_of(tenancy->settings->tenants);
    TenantsFile file;
    TRY(tenants_read(tenancy->settings->tenants, &file, error));
    enforce(tenancy, &file);
    describe(tenancy->settings, &file);
    tenants_free(&file);
    return STATUS_OK;
}

bool tenancy_reload(Tenancy *tenancy, bool forced) {
    const Settings *settings = tenancy->settings;
    if (settings->tenants == NULL) {
        return false;
    }
    FileStamp stamp = stamp_of(settings->tenants);
    if (!forced && memcmp(&stamp, &tenancy->stamp, sizeof stamp) == 0) {
        return false;
    }
    Error error;
    Status status = read_tenants(tenancy, &error);
    if (status != STATUS_OK) {
        log_error(&settings->log, "the last good tenants file stays in force: %s", error.message);
    }
    return status == STATUS_OK;
}

static Status restore_budgets(Tenancy *tenancy, Error *error) {
    double now = calendar_seconds();
    char today[16];
    strftime(today, sizeof today, "%F", gmtime_r(&(time_t){(time_t)now}, &(struct tm){0}));
    json_t *report = NULL;
    TRY(usage_report(tenancy->settings->usage_db, &(UsageQuery){NULL, today, today}, &report,
                     error));
    const json_t *data = json_object_get(report, "data");
    for (size_t i = 0; i < json_array_size(data); i++) {
        const char *name = NULL;
        json_int_t prompt = 0;
        json_int_t completion = 0;
        json_unpack(json_array_get(data, i), "{sssIsI}", "tenant", &name, "prompt_tokens", &prompt,
                    "completion_tokens", &completion);
        directory_remember(tenancy->directory, name)->quota =
            (Quota){.time = now, .spent_today = prompt + completion};
    }
    json_decref(report);
    return STATUS_OK;
}

static Status open_files(Tenancy *tenancy, LedgerWake *wake, void *context, Error *error) {
    const Settings *settings = tenancy->settings;
    if (settings->tenants != NULL) {
        TRY(read_tenants(tenancy, error));
    } else {
        enforce(tenancy, &(TenantsFile){0});
    }
    if (settings->usage_db == NULL) {
        return STATUS_OK;
    }
    TRY(ledger_open(settings->usage_db, &settings->log, wake, context, &tenancy->ledger, error));
    return restore_budgets(tenancy, error);
}

Status tenancy_open(const Settings *settings, LedgerWake *wake, void *context, Tenancy *tenancy,
                    Error *error) {
    *tenancy = (Tenancy){.settings = settings, .directory = directory_create()};
    Status status = open_files(tenancy, wake, context, error);
    if (status != STATUS_OK) {
        tenancy_close(tenancy, &(Error){0});
    }
    return status;
}

Status tenancy_close(Tenancy *tenancy, Error *error) {
    directory_free(tenancy->directory);
    return tenancy->ledger != NULL ? ledger_close(tenancy->ledger, error) : STATUS_OK;
}
