#include "server/tenants/key_uses.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "config/base/date.h"
#include "config/base/deadline.h"
#include "config/base/field.h"
#include "config/base/memory.h"
#include "server/tenants/account.h"
#include "server/tenants/database.h"

enum {
    REST_SECONDS = 10,
};

// Replicas may write in any order.
static const char upsert[] = "INSERT INTO key_uses (tenant, key_id, time) VALUES ($1, $2, $3) "
                             "ON CONFLICT (tenant, key_id) DO UPDATE SET time = excluded.time "
                             "WHERE excluded.time > key_uses.time";

struct KeyUses {
    const char *location;
    const Log *log;
    pthread_t thread;

    // The saving thread's.
    json_t *saved; // Like `latest`.
    bool failing;

    pthread_mutex_t lock; // Guards the rest, and is never held over the database.
    pthread_cond_t changed;
    json_t *latest; // Whole seconds since 1970, by account.
    bool has_news;
    bool closing;
};

static DateText text_of(const json_t *seconds) {
    return date_format_time((double)json_integer_value(seconds));
}

static Status run(Database *database, const char *statement, Error *error) {
    return database_query(database, statement, (const char *[]){NULL}, NULL, NULL, error);
}

static Status save_changed(const KeyUses *uses, const json_t *latest, Error *error) {
    AUTO(database_close) Database *database = NULL;
    TRY(database_open(uses->location, true, &database, error));
    TRY(run(database, "BEGIN", error));
    // In one order, so that two replicas do not each wait for a row that the other has written.
    AUTO_FREE char *text = json_dumps(latest, JSON_SORT_KEYS);
    json_auto_t *sorted = json_loads(text, 0, NULL);
    FOR_EACH_MEMBER(account, seconds, sorted) {
        if (!json_equal(seconds, json_object_get(uses->saved, account))) {
            AccountName tenant = account_tenant(account);
            DateText time = text_of(seconds);
            const char *parameters[] = {tenant.text, account_key_id(account), time.text, NULL};
            TRY(database_query(database, upsert, parameters, NULL, NULL, error));
        }
    }
    return run(database, "COMMIT", error);
}

// Takes over `latest`.
static void save(KeyUses *uses, json_t *latest) {
    Error error;
    bool saved = save_changed(uses, latest, &error) == STATUS_OK;
    if (!saved && !uses->failing) {
        log_warning(uses->log, "the times of keys' last use wait to be saved: %s", error.message);
    }
    uses->failing = !saved;
    json_decref(saved ? uses->saved : latest);
    uses->saved = saved ? latest : uses->saved;
}

// With the lock held.
static void rest(KeyUses *uses) {
    struct timespec until = deadline_in(REST_SECONDS);
    for (int late = 0; !late && !uses->closing;) {
        late = pthread_cond_clockwait(&uses->changed, &uses->lock, CLOCK_MONOTONIC, &until);
    }
}

static void *run_saver(void *argument) {
    KeyUses *uses = argument;
    pthread_mutex_lock(&uses->lock);
    for (bool is_last = false; !is_last;) {
        while (!uses->closing && !uses->has_news && !uses->failing) {
            pthread_cond_wait(&uses->changed, &uses->lock);
        }
        is_last = uses->closing;
        if (uses->has_news || uses->failing) {
            json_t *latest = json_deep_copy(uses->latest);
            uses->has_news = false;
            pthread_mutex_unlock(&uses->lock);
            save(uses, latest);
            pthread_mutex_lock(&uses->lock);
            rest(uses);
        }
    }
    pthread_mutex_unlock(&uses->lock);
    return NULL;
}

KeyUses *key_uses_open(const char *location, const Log *log) {
    KeyUses *uses = memory_allocate(1, sizeof *uses);
    *uses = (KeyUses){
        .location = location,
        .log = log,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .latest = json_object(),
    };
    INVARIANT(location == NULL || pthread_create(&uses->thread, NULL, run_saver, uses) == 0);
    return uses;
}

void key_uses_close(KeyUses *uses) {
    pthread_mutex_lock(&uses->lock);
    uses->closing = true;
    pthread_cond_signal(&uses->changed);
    pthread_mutex_unlock(&uses->lock);
    if (uses->location != NULL) {
        pthread_join(uses->thread, NULL);
    }
    json_decref(uses->saved);
    json_decref(uses->latest);
    free(uses);
}

void key_uses_note(KeyUses *uses, const char *account, double time) {
    pthread_mutex_lock(&uses->lock);
    if (json_integer_value(json_object_get(uses->latest, account)) != (json_int_t)time) {
        json_object_set_new(uses->latest, account, json_integer((json_int_t)time));
        uses->has_news = true;
        pthread_cond_signal(&uses->changed);
    }
    pthread_mutex_unlock(&uses->lock);
}

static void keep_later(json_t *times, const char *account, const char *time) {
    const char *known = json_string_value(json_object_get(times, account));
    if (known == NULL || strcmp(known, time) < 0) {
        json_object_set_new(times, account, json_string(time));
    }
}

void key_uses_recall(KeyUses *uses, json_t *times) {
    pthread_mutex_lock(&uses->lock);
    json_auto_t *latest = json_deep_copy(uses->latest);
    pthread_mutex_unlock(&uses->lock);
    FOR_EACH_MEMBER(account, seconds, latest) {
        keep_later(times, account, text_of(seconds).text);
    }
}

static Status add_row(void *times, const char *const *cells, Error *error) {
    (void)error;
    keep_later(times, account_name_of_key(cells[0], cells[1]).text, cells[2]);
    return STATUS_OK;
}

Status key_uses_read(const char *location, json_t *times, Error *error) {
    AUTO(database_close) Database *database = NULL;
    TRY(database_open(location, false, &database, error));
    return database_query(database, "SELECT tenant, key_id, time FROM key_uses",
                          (const char *[]){NULL}, add_row, times, error);
}
