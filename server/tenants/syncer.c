#include "server/tenants/syncer.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/date.h"
#include "config/base/memory.h"
#include "config/base/random.h"
#include "server/tenants/postgres_rows.h"
#include "server/tenants/postgres_schema.h"
#include "server/tenants/state_folder.h"

enum {
    DISMISS_SECONDS = 10, // Of silence, after which a replica's slices go to the others.
    CHORE_SECONDS = 5,
};

struct Syncer {
    const Settings *settings;
    char id[17];
    char host[HOST_NAME_MAX + 1];
    Spool *spool;
    Database *database; // NULL after a failure.
    double connected_at;
    double chores_at;
    int64_t turn;
    int64_t change; // The last that it has news of.
    SpoolBatch batch;
    Bytes rows;
};

static Status connect_if_need_be(Syncer *syncer, Error *error) {
    if (syncer->database == NULL) {
        TRY(postgres_schema_open(syncer->settings->usage_db, true,
                                 POSTGRES_REPLICA_PATIENCE_SECONDS, &syncer->database, error));
        syncer->connected_at = clock_seconds();
        syncer->change = 0;
    }
    return STATUS_OK;
}

// `reports` is a list, in JSON.
static Status send_sync(Syncer *syncer, Slice lines, const char *reports, Error *error) {
    TRY(connect_if_need_be(syncer, error));
    postgres_rows_join(lines, &syncer->rows);
    AUTO_FREE char *turn = memory_format("%" PRId64, ++syncer->turn);
    // When the database has been away, the others must have time to come back too.
    bool may_dismiss = clock_seconds() - syncer->connected_at > DISMISS_SECONDS;
    AUTO_FREE char *patience = memory_format("%d", may_dismiss ? DISMISS_SECONDS : 0);
    const char *parameters[] = {syncer->id, syncer->host, turn, syncer->rows.data,
                                reports,    patience,     NULL};
    Status status = database_query(syncer->database, "SELECT sync($1, $2, $3, $4, $5, $6)",
                                   parameters, NULL, NULL, error);
    if (status != STATUS_OK) {
        database_close(&syncer->database);
    }
    return status;
}

static Status ask_for_news(Syncer *syncer, int64_t day, json_t **answer, Error *error) {
    DateText today = date_format_day(day);
    AUTO_FREE char *since = memory_format("%" PRId64, syncer->change);
    AUTO_FREE char *text = NULL;
    TRY(postgres_ask(syncer->database, "SELECT news($1, $2, $3)",
                     (const char *[]){syncer->id, today.text, since, NULL}, &text, error));
    *answer = json_loads(text, 0, NULL);
    syncer->change = json_integer_value(json_object_get(*answer, "change"));
    return STATUS_OK;
}

static Status deliver_abandoned(void *context, Slice lines, Error *error) {
    Syncer *syncer = context;
    AUTO_FREE Bytes whole = {0};
    size_t damaged = postgres_rows_sift(lines, &whole);
    TRY(send_sync(syncer, bytes_slice(&whole), "[]", error));
    if (damaged > 0) {
        log_warning(&syncer->settings->log,
                    "%zu damaged lines, which an earlier server left in --state-dir, are dropped",
                    damaged);
    }
    return STATUS_OK;
}

// The reports go with the last batch.
static Status deliver(Syncer *syncer, int64_t mark, const char *reports, Error *error) {
    SpoolBatch *batch = &syncer->batch;
    do {
        TRY(spool_peek(syncer->spool, mark, batch, error));
        TRY(send_sync(syncer, bytes_slice(&batch->lines), batch->is_last ? reports : "[]", error));
        spool_consume(syncer->spool, batch);
    } while (!batch->is_last);
    return STATUS_OK;
}

// Files are changed often, so that one which is abandoned repeats only the latest rows. Older ones
// may have been deleted from the ledger, which would then take them for new.
static Status do_chores(Syncer *syncer, Error *error) {
    if (clock_seconds() >= syncer->chores_at) {
        TRY(spool_recover(syncer->spool, deliver_abandoned, syncer, error));
        spool_rotate(syncer->spool);
        syncer->chores_at = clock_seconds() + CHORE_SECONDS;
    }
    return STATUS_OK;
}

static Status try_sync(Syncer *syncer, const SyncRequest *request, json_t **answer, Error *error) {
    TRY(connect_if_need_be(syncer, error));
    // Not in the first sync, for which the server's start waits, nor behind a backlog, which would
    // then have a file for every few seconds.
    if (syncer->turn > 0 && spool_waiting(syncer->spool).bytes < SPOOL_BATCH_BYTES) {
        TRY(do_chores(syncer, error));
    }
    AUTO_FREE char *reports = json_dumps(request->reports, JSON_COMPACT);
    TRY(deliver(syncer, request->mark, reports, error));
    return ask_for_news(syncer, request->day, answer, error);
}

Status syncer_sync(Syncer *syncer, const SyncRequest *request, json_t **answer, Error *error) {
    Status status = try_sync(syncer, request, answer, error);
    if (status != STATUS_OK) {
        spool_sync(syncer->spool);
        database_close(&syncer->database);
    }
    return status;
}

Spool *syncer_spool(const Syncer *syncer) {
    return syncer->spool;
}

// Each database has a folder of its own, so that no row goes to another's ledger.
static Status open_spool(Syncer *syncer, Error *error) {
    postgres_await(syncer->settings->usage_db, &syncer->settings->log);
    TRY(connect_if_need_be(syncer, error));
    AUTO_FREE char *id = NULL;
    TRY(postgres_ask(syncer->database, "SELECT id FROM ledger", NULL, &id, error));
    AUTO_FREE char *state = state_folder_choose(syncer->settings);
    AUTO_FREE char *folder = memory_format("%s/rows-%s", state, id);
    log_info(&syncer->settings->log, "the ledger is in PostgreSQL, and rows wait for it in %s",
             folder);
    syncer->spool = spool_open(folder, &syncer->settings->log);
    return STATUS_OK;
}

static void free_syncer(Syncer *syncer) {
    database_close(&syncer->database);
    bytes_free(&syncer->batch.lines);
    bytes_free(&syncer->rows);
    free(syncer);
}

Status syncer_open(const Settings *settings, Syncer **syncer, Error *error) {
    Syncer *opened = memory_allocate(1, sizeof *opened);
    opened->settings = settings;
    random_word(RANDOM_HEX_DIGITS, opened->id, sizeof opened->id);
    gethostname(opened->host, sizeof opened->host - 1);
    Status status = open_spool(opened, error);
    if (status != STATUS_OK) {
        free_syncer(opened);
        return status;
    }
    *syncer = opened;
    return STATUS_OK;
}

static Status leave(Syncer *syncer, Error *error) {
    TRY(deliver(syncer, SPOOL_ALL, "[]", error));
    const char *parameters[] = {syncer->id, NULL};
    return database_query(syncer->database, "SELECT dismiss($1)", parameters, NULL, NULL, error);
}

Status syncer_close(Syncer *syncer, Error *error) {
    Error cause = {0};
    leave(syncer, &cause);
    SpoolLoad left = spool_waiting(syncer->spool);
    Status status = STATUS_OK;
    if (left.lines > 0 && spool_is_failing(syncer->spool)) {
        status =
            error_set(error, STATUS_SYSTEM,
                      "up to %" PRId64 " rows are lost, since --state-dir cannot be written: %s",
                      left.lines, cause.message);
    } else if (left.lines > 0) {
        log_warning(&syncer->settings->log,
                    "%" PRId64 " rows wait for the next server with this --state-dir: %s",
                    left.lines, cause.message);
    }
    spool_close(syncer->spool);
    free_syncer(syncer);
    return status;
}
