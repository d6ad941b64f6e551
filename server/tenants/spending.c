// The file is {"version": 1, "tenants": {ACCOUNT: TOTAL}}, where a total is
// {"day": DAYS_SINCE_1970, "tokens": COUNT, "cost": "DECIMAL"}.
#include "server/tenants/spending.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/stored.h"
#include "server/tenants/state_folder.h"

enum {
    SPENDING_VERSION = 1,
    REST_MICROSECONDS = 250000,
    KEPT_DAYS = 31,
};

struct Spending {
    const Log *log;
    char *folder;
    char *path;
    bool has_thread;
    pthread_t thread;
    atomic_bool failing;
    json_t *unsaved; // The saving thread's. Like `arrived`, it has the form of "tenants".

    pthread_mutex_t lock; // Guards the rest, and is never held over the disk.
    pthread_cond_t changed;
    json_t *arrived;
    bool closing;
};

// Totals.

static DayTotal total_of(const json_t *entry) {
    return (DayTotal){json_integer_value(json_object_get(entry, "day")),
                      json_integer_value(json_object_get(entry, "tokens")),
                      money_parse(json_string_value(json_object_get(entry, "cost")))};
}

static void add_total(void *totals, const char *tenant, DayTotal more) {
    DayTotal total = total_of(json_object_get(totals, tenant));
    quota_add_to_day(&total, more);
    json_object_set_new(totals, tenant,
                        json_pack("{sIsIss}", "day", (json_int_t)total.day, "tokens",
                                  (json_int_t)total.tokens, "cost", money_format(total.cost).text));
}

static void visit_totals(json_t *totals, DayTotalVisit *visit, void *context) {
    FOR_EACH_MEMBER(tenant, entry, totals) {
        visit(context, tenant, total_of(entry));
    }
}

// So that names which come and go do not fill the file.
static void add_recent_total(void *totals, const char *tenant, DayTotal total) {
    if (total.day >= quota_day(quota_now()) - KEPT_DAYS) {
        add_total(totals, tenant, total);
    }
}

// The file.

static Status visit_file(const char *path, DayTotalVisit *visit, void *context, Error *error) {
    json_auto_t *file = NULL;
    Status status = stored_read(path, SPENDING_VERSION, &file, error);
    visit_totals(json_object_get(file, "tenants"), visit, context);
    return status == STATUS_NOT_FOUND ? STATUS_OK : status;
}

static Status add_to_file(Spending *spending, Error *error) {
    if (!state_folder_make(spending->folder)) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", spending->folder, strerror(errno));
    }
    AUTO(stored_unlock) StoredLock lock = {0};
    TRY(stored_lock(spending->path, &lock, error));
    json_t *totals = json_object();
    json_auto_t *file = json_pack("{siso}", "version", SPENDING_VERSION, "tenants", totals);
    Status status = visit_file(spending->path, add_recent_total, totals, error);
    if (status == STATUS_INVALID) {
        log_warning(spending->log, "the saved spending is damaged, and starts afresh: %s",
                    error->message);
    } else {
        TRY(status);
    }
    visit_totals(spending->unsaved, add_total, totals);
    return stored_replace(&lock, file, error);
}

static void save(Spending *spending) {
    Error error;
    bool saved = add_to_file(spending, &error) == STATUS_OK;
    if (saved && spending->failing) {
        log_info(spending->log, "%s can be written again", spending->path);
    } else if (!saved && !spending->failing) {
        log_error(spending->log,
                  "a restart will renew every budget, since the spending cannot be saved; "
                  "name a folder with --state-dir: %s",
                  error.message);
    }
    spending->failing = !saved;
    if (saved) {
        json_object_clear(spending->unsaved);
    }
}

// The thread.

// Waits until there is something to save, or for the end. Returns false at the end.
static bool collect(Spending *spending) {
    pthread_mutex_lock(&spending->lock);
    while (!spending->closing && !spending->failing && json_object_size(spending->arrived) == 0) {
        pthread_cond_wait(&spending->changed, &spending->lock);
    }
    json_auto_t *arrived = spending->arrived;
    spending->arrived = json_object();
    bool open = !spending->closing;
    pthread_mutex_unlock(&spending->lock);
    visit_totals(arrived, add_total, spending->unsaved);
    return open;
}

static void *run_saver(void *argument) {
    Spending *spending = argument;
    save(spending); // So that a folder that cannot be written is found out at the start.
    while (collect(spending)) {
        save(spending);
        usleep(REST_MICROSECONDS);
    }
    if (json_object_size(spending->unsaved) > 0) {
        save(spending);
    }
    return NULL;
}

Spending *spending_open(const Settings *settings, DayTotalVisit *visit, void *context) {
    Spending *spending = memory_allocate(1, sizeof *spending);
    *spending = (Spending){
        .log = &settings->log,
        .folder = state_folder_choose(settings),
        .unsaved = json_object(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .arrived = json_object(),
    };
    spending->path = memory_format("%s/spending.json", spending->folder);
    // Saving meets any fault in the file again, and reports it.
    visit_file(spending->path, visit, context, &(Error){0});
    return spending;
}

void spending_begin_saving(Spending *spending) {
    if (!spending->has_thread) {
        log_info(spending->log, "the day's spending is kept in %s", spending->path);
        INVARIANT(pthread_create(&spending->thread, NULL, run_saver, spending) == 0);
        spending->has_thread = true;
    }
}

void spending_close(Spending *spending) {
    pthread_mutex_lock(&spending->lock);
    spending->closing = true;
    pthread_cond_signal(&spending->changed);
    pthread_mutex_unlock(&spending->lock);
    if (spending->has_thread) {
        pthread_join(spending->thread, NULL);
    }
    json_decref(spending->unsaved);
    json_decref(spending->arrived);
    free(spending->folder);
    free(spending->path);
    free(spending);
}

void spending_add(Spending *spending, const char *account, DayTotal more) {
    pthread_mutex_lock(&spending->lock);
    add_total(spending->arrived, account, more);
    pthread_cond_signal(&spending->changed);
    pthread_mutex_unlock(&spending->lock);
}

bool spending_is_failing(const Spending *spending) {
    return spending->failing;
}
