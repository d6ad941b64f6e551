#include "server/tenants/tenants_poller.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "server/tenants/postgres_schema.h"
#include "server/tenants/postgres_tenants.h"

enum {
    REST_MICROSECONDS = 250000,
};

// Any write gives the row another xmin, also one that is made by hand.
static const char select_if_changed[] =
    "SELECT xmin, document FROM tenants WHERE CAST(xmin AS text) <> $1";

struct TenantsPoller {
    const char *url;
    pthread_t thread;
    atomic_bool closing;

    pthread_mutex_t look_lock; // Held over a look, for these:
    Database *database;        // NULL after a failure.
    char stamp[16];            // Of the last good document.

    pthread_mutex_t lock; // Guards the rest, and is never held over the network.
    TenantsFile untaken;
    Status status;
    Error failure;
};

static Status keep_document(void *context, const char *const *cells, Error *error) {
    TenantsPoller *poller = context;
    TenantsFile file;
    TRY(postgres_tenants_parse(cells[1], &file, error));
    snprintf(poller->stamp, sizeof poller->stamp, "%s", cells[0]);
    pthread_mutex_lock(&poller->lock);
    TenantsFile older = poller->untaken;
    poller->untaken = file;
    pthread_mutex_unlock(&poller->lock);
    tenants_free(&older);
    return STATUS_OK;
}

static Status read_if_changed(TenantsPoller *poller, Error *error) {
    if (poller->database == NULL) {
        *poller->stamp = '\0'; // It may be another database that answers.
        TRY(postgres_schema_open(poller->url, true, POSTGRES_REPLICA_PATIENCE_SECONDS,
                                 &poller->database, error));
    }
    const char *parameters[] = {poller->stamp, NULL};
    return database_query(poller->database, select_if_changed, parameters, keep_document, poller,
                          error);
}

void tenants_poller_look(TenantsPoller *poller) {
    pthread_mutex_lock(&poller->look_lock);
    Error error = {0};
    Status status = read_if_changed(poller, &error);
    if (status != STATUS_OK) {
        database_close(&poller->database);
    }
    pthread_mutex_lock(&poller->lock);
    poller->status = status;
    poller->failure = error;
    pthread_mutex_unlock(&poller->lock);
    pthread_mutex_unlock(&poller->look_lock);
}

Status tenants_poller_take(TenantsPoller *poller, TenantsFile *file, Error *error) {
    pthread_mutex_lock(&poller->lock);
    *file = poller->untaken;
    poller->untaken = (TenantsFile){0};
    *error = poller->failure;
    Status status = poller->status;
    pthread_mutex_unlock(&poller->lock);
    return status;
}

static void *run_poller(void *argument) {
    TenantsPoller *poller = argument;
    for (usleep(REST_MICROSECONDS); !poller->closing; usleep(REST_MICROSECONDS)) {
        tenants_poller_look(poller);
    }
    return NULL;
}

static void free_poller(TenantsPoller *poller) {
    database_close(&poller->database);
    tenants_free(&poller->untaken);
    free(poller);
}

Status tenants_poller_open(const char *url, const Log *log, TenantsPoller **poller,
                           TenantsFile *file, Error *error) {
    TenantsPoller *opened = memory_allocate(1, sizeof *opened);
    *opened = (TenantsPoller){url, .look_lock = PTHREAD_MUTEX_INITIALIZER,
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    postgres_await(url, log);
    tenants_poller_look(opened);
    Status status = tenants_poller_take(opened, file, error);
    if (status != STATUS_OK) {
        free_poller(opened);
        return status;
    }
    INVARIANT(pthread_create(&opened->thread, NULL, run_poller, opened) == 0);
    *poller = opened;
    return STATUS_OK;
}

void tenants_poller_close(TenantsPoller *poller) {
    poller->closing = true;
    pthread_join(poller->thread, NULL);
    free_poller(poller);
}
