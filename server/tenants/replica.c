#include "server/tenants/replica.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "server/tenants/holdings.h"
#include "server/tenants/syncer.h"

static const double busy_rest_seconds = 0.02; // Between syncs, at least.
static const double idle_rest_seconds = 0.2;

typedef enum {
    SYNC_READY,
    SYNC_ASKED, // The request is the thread's.
    SYNC_RESTING,
} SyncStage;

struct Replica {
    const Log *log;
    LedgerWake *wake;
    void *context;
    Syncer *syncer;
    pthread_t thread;

    // The loop's.
    Holdings holdings;
    bool is_failing;
    double asked_at;

    pthread_mutex_t lock; // Guards the rest, and is never held over the network.
    pthread_cond_t changed;
    SyncStage stage;
    SyncRequest request;
    bool has_result;
    json_t *answer; // NULL after a failure.
    Error failure;
    bool closing;
};

// The thread.

static bool await_request(Replica *replica) {
    pthread_mutex_lock(&replica->lock);
    while (!replica->closing && replica->stage != SYNC_ASKED) {
        pthread_cond_wait(&replica->changed, &replica->lock);
    }
    bool open = !replica->closing;
    pthread_mutex_unlock(&replica->lock);
    return open;
}

static void enter(Replica *replica, SyncStage stage) {
    pthread_mutex_lock(&replica->lock);
    replica->stage = stage;
    replica->has_result |= stage == SYNC_RESTING;
    pthread_mutex_unlock(&replica->lock);
    replica->wake(replica->context);
}

// A database that is slow is given as long again, since the replicas take turns at it.
static void *run_syncs(void *argument) {
    Replica *replica = argument;
    while (await_request(replica)) {
        double began = clock_seconds();
        Status status =
            syncer_sync(replica->syncer, &replica->request, &replica->answer, &replica->failure);
        double rest = status == STATUS_OK ? clock_seconds() - began : INFINITY;
        enter(replica, SYNC_RESTING);
        usleep((useconds_t)(1e6 * fmin(fmax(rest, busy_rest_seconds), idle_rest_seconds)));
        enter(replica, SYNC_READY);
    }
    return NULL;
}

// The loop.

static void take_result(Replica *replica) {
    bool failed = replica->answer == NULL;
    if (failed && !replica->is_failing) {
        log_error(replica->log, "this replica serves from its slices, and keeps its rows: %s",
                  replica->failure.message);
    } else if (!failed && replica->is_failing) {
        log_info(replica->log, "the PostgreSQL database answers again");
    }
    replica->is_failing = failed;
    holdings_take_answer(&replica->holdings, replica->answer, quota_now());
    json_decref(replica->answer);
    replica->answer = NULL;
}

static void prepare_request(Replica *replica, int64_t mark) {
    Moment now = quota_now();
    json_decref(replica->request.reports);
    replica->request =
        (SyncRequest){mark, quota_day(now), holdings_report(&replica->holdings, now)};
    replica->asked_at = now.clock;
}

void replica_keep_up(Replica *replica, int64_t settled_rows) {
    pthread_mutex_lock(&replica->lock);
    if (replica->has_result) {
        replica->has_result = false;
        take_result(replica);
    }
    if (replica->stage == SYNC_READY &&
        (replica->holdings.held.count > 0 || settled_rows > replica->request.mark ||
         clock_seconds() - replica->asked_at >= idle_rest_seconds)) {
        prepare_request(replica, settled_rows);
        replica->stage = SYNC_ASKED;
        pthread_cond_signal(&replica->changed);
    }
    pthread_mutex_unlock(&replica->lock);
}

void replica_greet_accounts(Replica *replica) {
    holdings_greet_accounts(&replica->holdings);
}

void replica_hold(Replica *replica, const Payer *payer) {
    for (const Account *account = payer->accounts; account->quota != NULL; account++) {
        holdings_hold(&replica->holdings, *account);
    }
}

Spool *replica_spool(const Replica *replica) {
    return syncer_spool(replica->syncer);
}

ReplicaState replica_state(const Replica *replica) {
    return (ReplicaState){replica->holdings.replicas, replica->is_failing,
                          spool_waiting(replica_spool(replica)).lines};
}

static Status free_replica(Replica *replica, Error *error) {
    Status status = syncer_close(replica->syncer, error);
    holdings_free(&replica->holdings);
    json_decref(replica->request.reports);
    json_decref(replica->answer);
    free(replica);
    return status;
}

Status replica_open(const Settings *settings, Directory *directory, LedgerWake *wake, void *context,
                    Replica **replica, Error *error) {
    Syncer *syncer = NULL;
    TRY(syncer_open(settings, &syncer, error));
    Replica *opened = memory_allocate(1, sizeof *opened);
    *opened = (Replica){&settings->log,
                        wake,
                        context,
                        syncer,
                        .holdings = {.directory = directory},
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER};
    prepare_request(opened, 0);
    Status status = syncer_sync(syncer, &opened->request, &opened->answer, error);
    if (status != STATUS_OK) {
        free_replica(opened, &(Error){0});
        return status;
    }
    take_result(opened);
    opened->asked_at = -INFINITY; // The next sync delivers what earlier servers have left.
    INVARIANT(pthread_create(&opened->thread, NULL, run_syncs, opened) == 0);
    replica_keep_up(opened, 0);
    *replica = opened;
    return STATUS_OK;
}

Status replica_close(Replica *replica, Error *error) {
    pthread_mutex_lock(&replica->lock);
    replica->closing = true;
    pthread_cond_signal(&replica->changed);
    pthread_mutex_unlock(&replica->lock);
    pthread_join(replica->thread, NULL);
    return free_replica(replica, error);
}
