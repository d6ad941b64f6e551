#include "server/tenants/ledger.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "config/base/deadline.h"
#include "config/base/memory.h"
#include "server/tenants/ledger_file.h"
#include "server/tenants/postgres_rows.h"

enum {
    CHORE_SECONDS = 1, // Until a commit is tried again, or is checkpointed.
    MOST_SPOOLED_BYTES = 1 << 30,
};

// A commit that reported failure may still have reached the disk, so a second try must be harmless.
static const char insert_row[] =
    "INSERT INTO requests (id, time, tenant, key_id, model, prompt_tokens, cached_tokens, "
    "completion_tokens, outcome, adapter, key_tenant, input_price, cached_price, output_price) "
    "VALUES (?, strftime('%Y-%m-%dT%H:%M:%fZ', ?, 'unixepoch'), ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, "
    "?) "
    "ON CONFLICT (id) DO UPDATE SET outcome = excluded.outcome";

typedef struct {
    LedgerRow row; // Owns its strings.
    void *owner;
} LedgerEntry;

typedef ARRAY_OF(LedgerEntry) LedgerEntries;
typedef ARRAY_OF(LedgerReceipt) Receipts;

struct Ledger {
    const char *path;
    const Log *log;
    LedgerWake *wake;
    void *context;
    Spool *spool; // In place of the file, or NULL.
    pthread_t thread;
    atomic_bool failing;

    // The ledger thread's.
    sqlite3 *database;
    sqlite3_stmt *insert;
    LedgerEntries unwritten;
    Error failure;
    bool has_chore;
    struct timespec chore_time;

    // The client thread's.
    Receipts taken;
    int64_t taken_count;

    pthread_mutex_t lock; // Guards the rest, and is never held over a commit.
    pthread_cond_t changed;
    LedgerEntries arrived;
    Receipts receipts;
    bool closing;
};

const char *ledger_outcome_name(Outcome outcome) {
    static const char *const names[OUTCOME_COUNT] = {"completed", "cancelled", "revoked", "failed"};
    return names[outcome];
}

static void discard_entries(LedgerEntries *entries) {
    for (size_t i = 0; i < entries->count; i++) {
        const LedgerRow *row = &entries->items[i].row;
        free((char *)row->id);
        free((char *)row->tenant);
        free((char *)row->key_id);
        free((char *)row->model);
        free((char *)row->adapter);
        free((char *)row->key_tenant);
    }
    entries->count = 0;
}

static Status insert(Ledger *ledger, const LedgerRow *row) {
    sqlite3_stmt *statement = ledger->insert;
    sqlite3_bind_text(statement, 1, row->id, -1, SQLITE_STATIC);
    sqlite3_bind_double(statement, 2, row->time);
    sqlite3_bind_text(statement, 3, row->tenant, -1, SQLITE_STATIC);
    sqlite3_bind_text(statement, 4, row->key_id, -1, SQLITE_STATIC);
    sqlite3_bind_text(statement, 5, row->model, -1, SQLITE_STATIC);
    sqlite3_bind_int64(statement, 6, row->tokens.prompt);
    sqlite3_bind_int64(statement, 7, row->tokens.cached);
    sqlite3_bind_int64(statement, 8, row->tokens.completion);
    sqlite3_bind_text(statement, 9, ledger_outcome_name(row->outcome), -1, SQLITE_STATIC);
    sqlite3_bind_text(statement, 10, row->adapter, -1, SQLITE_STATIC);
    sqlite3_bind_text(statement, 11, row->key_tenant, -1, SQLITE_STATIC);
    sqlite3_bind_int64(statement, 12, row->price.input);
    sqlite3_bind_int64(statement, 13, row->price.cached);
    sqlite3_bind_int64(statement, 14, row->price.output);
    Status status = ledger_file_check(ledger->database, sqlite3_step(statement), &ledger->failure);
    sqlite3_reset(statement);
    return status;
}

static Status commit_unwritten(Ledger *ledger) {
    TRY(ledger_file_check_place(ledger->database, &ledger->failure));
    TRY(ledger_file_run(ledger->database, "BEGIN IMMEDIATE", &ledger->failure));
    for (size_t i = 0; i < ledger->unwritten.count; i++) {
        TRY(insert(ledger, &ledger->unwritten.items[i].row));
    }
    return ledger_file_run(ledger->database, "COMMIT", &ledger->failure);
}

static void issue_receipts(Ledger *ledger, size_t first, bool committed) {
    pthread_mutex_lock(&ledger->lock);
    for (size_t i = first; i < ledger->unwritten.count; i++) {
        LedgerEntry *entry = &ledger->unwritten.items[i];
        if (!committed && entry->row.outcome == OUTCOME_COMPLETED) {
            entry->row.outcome = OUTCOME_FAILED;
        }
        ARRAY_APPEND(&ledger->receipts,
                     (LedgerReceipt){entry->owner, committed, entry->row.outcome});
    }
    pthread_mutex_unlock(&ledger->lock);
    ledger->wake(ledger->context);
}

// The rows before `first_new` have had their receipts.
static void write_unwritten(Ledger *ledger, size_t first_new) {
    bool committed = commit_unwritten(ledger) == STATUS_OK;
    if (!sqlite3_get_autocommit(ledger->database)) {
        ledger_file_run(ledger->database, "ROLLBACK", &(Error){0});
    }
    if (committed && ledger->failing) {
        log_info(ledger->log, "the ledger %s can be written again", ledger->path);
    } else if (!committed && !ledger->failing) {
        log_error(ledger->log, "new requests get 503, since the ledger %s cannot be written: %s",
                  ledger->path, ledger->failure.message);
    }
    ledger->failing = !committed;
    if (first_new < ledger->unwritten.count) {
        issue_receipts(ledger, first_new, committed);
    }
    if (committed) {
        discard_entries(&ledger->unwritten);
    }
}

static void plan_chore(Ledger *ledger) {
    if (!ledger->has_chore) {
        ledger->chore_time = deadline_in(CHORE_SECONDS);
        ledger->has_chore = true;
    }
}

static bool is_chore_due(const Ledger *ledger) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    const struct timespec *due = &ledger->chore_time;
    return ledger->has_chore &&
           (now.tv_sec != due->tv_sec ? now.tv_sec > due->tv_sec : now.tv_nsec >= due->tv_nsec);
}

// Waits for rows, for the time of a chore, or for the end. Returns false at the end.
static bool collect_rows(Ledger *ledger) {
    pthread_mutex_lock(&ledger->lock);
    for (int late = 0; !late && !ledger->closing && ledger->arrived.count == 0;) {
        late = ledger->has_chore ? pthread_cond_clockwait(&ledger->changed, &ledger->lock,
                                                          CLOCK_MONOTONIC, &ledger->chore_time)
                                 : pthread_cond_wait(&ledger->changed, &ledger->lock);
    }
    for (size_t i = 0; i < ledger->arrived.count; i++) {
        ARRAY_APPEND(&ledger->unwritten, ledger->arrived.items[i]);
    }
    ledger->arrived.count = 0;
    bool open = !ledger->closing;
    pthread_mutex_unlock(&ledger->lock);
    return open;
}

static void *run_writer(void *argument) {
    Ledger *ledger = argument;
    plan_chore(ledger); // A crash may have left rows in the write-ahead log.
    for (bool open = true; open;) {
        size_t first_new = ledger->unwritten.count;
        open = collect_rows(ledger);
        if (ledger->unwritten.count > 0) {
            write_unwritten(ledger, first_new);
            plan_chore(ledger);
        }
        if (is_chore_due(ledger)) {
            ledger->has_chore = false;
            if (!ledger_file_checkpoint(ledger->database) || ledger->failing) {
                plan_chore(ledger);
            }
        }
    }
    return NULL;
}

static void *run_spooler(void *argument) {
    Ledger *ledger = argument;
    AUTO_FREE Bytes lines = {0};
    for (bool open = true; open;) {
        open = collect_rows(ledger);
        bytes_clear(&lines);
        for (size_t i = 0; i < ledger->unwritten.count; i++) {
            postgres_rows_write(&lines, &ledger->unwritten.items[i].row);
        }
        if (lines.length > 0) {
            spool_append(ledger->spool, bytes_slice(&lines), (int64_t)ledger->unwritten.count);
            issue_receipts(ledger, 0, true);
            discard_entries(&ledger->unwritten);
        }
    }
    return NULL;
}

static void free_ledger(Ledger *ledger) {
    sqlite3_finalize(ledger->insert);
    sqlite3_close(ledger->database);
    discard_entries(&ledger->unwritten);
    free(ledger->unwritten.items);
    free(ledger->arrived.items);
    free(ledger->receipts.items);
    free(ledger->taken.items);
    free(ledger);
}

static Status start(Ledger *ledger, Error *error) {
    TRY(ledger_file_open_to_write(ledger->path, ledger->log, &ledger->database, error));
    int result = sqlite3_prepare_v2(ledger->database, insert_row, -1, &ledger->insert, NULL);
    TRY(error_wrap(error, ledger_file_check(ledger->database, result, error), "%s", ledger->path));
    result = pthread_create(&ledger->thread, NULL, run_writer, ledger);
    if (result != 0) {
        return error_set(error, STATUS_SYSTEM, "the ledger's thread: %s", strerror(result));
    }
    return STATUS_OK;
}

Status ledger_open(const char *path, const Log *log, LedgerWake *wake, void *context,
                   Ledger **ledger, Error *error) {
    Ledger *opened = memory_allocate(1, sizeof *opened);
    *opened = (Ledger){path,
                       log,
                       wake,
                       context,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .changed = PTHREAD_COND_INITIALIZER};
    Status status = start(opened, error);
    if (status != STATUS_OK) {
        free_ledger(opened);
        return status;
    }
    *ledger = opened;
    return STATUS_OK;
}

Ledger *ledger_open_spooled(Spool *spool, LedgerWake *wake, void *context) {
    Ledger *ledger = memory_allocate(1, sizeof *ledger);
    *ledger = (Ledger){.wake = wake,
                       context,
                       spool,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .changed = PTHREAD_COND_INITIALIZER};
    INVARIANT(pthread_create(&ledger->thread, NULL, run_spooler, ledger) == 0);
    return ledger;
}

Status ledger_close(Ledger *ledger, Error *error) {
    pthread_mutex_lock(&ledger->lock);
    ledger->closing = true;
    pthread_cond_signal(&ledger->changed);
    pthread_mutex_unlock(&ledger->lock);
    pthread_join(ledger->thread, NULL);
    // SQLite does not complete a file that has moved as it closes it.
    if (ledger->spool == NULL) {
        ledger_file_check_place(ledger->database, &(Error){0});
    }
    Status status = STATUS_OK;
    if (ledger->unwritten.count > 0) {
        status = error_set(error, STATUS_SYSTEM, "%s: %zu unfinished replies were not recorded: %s",
                           ledger->path, ledger->unwritten.count, ledger->failure.message);
    }
    free_ledger(ledger);
    return status;
}

void ledger_append(Ledger *ledger, const LedgerRow *row, void *owner) {
    LedgerEntry entry = {*row, owner};
    entry.row.id = memory_format("%s", row->id);
    entry.row.tenant = memory_format("%s", row->tenant);
    entry.row.key_id = memory_format("%s", row->key_id);
    entry.row.model = memory_format("%s", row->model);
    entry.row.adapter = memory_format("%s", row->adapter);
    entry.row.key_tenant = memory_format("%s", row->key_tenant);
    pthread_mutex_lock(&ledger->lock);
    ARRAY_APPEND(&ledger->arrived, entry);
    pthread_cond_signal(&ledger->changed);
    pthread_mutex_unlock(&ledger->lock);
}

size_t ledger_take_receipts(Ledger *ledger, const LedgerReceipt **receipts) {
    Receipts spare = ledger->taken;
    spare.count = 0;
    pthread_mutex_lock(&ledger->lock);
    ledger->taken = ledger->receipts;
    ledger->receipts = spare;
    pthread_mutex_unlock(&ledger->lock);
    *receipts = ledger->taken.items;
    ledger->taken_count += (int64_t)ledger->taken.count;
    return ledger->taken.count;
}

int64_t ledger_count_receipts(const Ledger *ledger) {
    return ledger->taken_count;
}

bool ledger_is_failing(const Ledger *ledger) {
    return ledger->spool != NULL ? spool_waiting(ledger->spool).bytes > MOST_SPOOLED_BYTES
                                 : ledger->failing;
}
