#include "server/tenants/ledger_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/bytes.h"
#include "config/base/memory.h"

enum {
    APPLICATION_ID = 0x50676461, // "Pgda"
    LOCK_PATIENCE_MILLISECONDS = 2000,
};

// Entry N takes a file from version N to N + 1. A released entry never changes.
static const char *const upgrades[] = {
    "CREATE TABLE requests (\n"
    "    id TEXT NOT NULL UNIQUE,\n"
    "    time TEXT NOT NULL, -- When it ended, in UTC: 2026-01-31T23:59:59.999Z\n"
    "    tenant TEXT NOT NULL,\n"
    "    key_id TEXT NOT NULL,\n"
    "    model TEXT NOT NULL,\n"
    "    prompt_tokens INTEGER NOT NULL, -- Cached ones included.\n"
    "    cached_tokens INTEGER NOT NULL,\n"
    "    completion_tokens INTEGER NOT NULL,\n"
    "    outcome TEXT NOT NULL\n"
    ");\n"
    // Reports and budgets read these sums, so their cost does not grow with the requests.
    "CREATE TABLE days (\n"
    "    day TEXT NOT NULL,\n"
    "    tenant TEXT NOT NULL,\n"
    "    requests INTEGER NOT NULL,\n"
    "    prompt_tokens INTEGER NOT NULL,\n"
    "    cached_tokens INTEGER NOT NULL,\n"
    "    completion_tokens INTEGER NOT NULL,\n"
    "    PRIMARY KEY (day, tenant)\n"
    ") WITHOUT ROWID;\n"
    "CREATE INDEX days_by_tenant ON days (tenant, day);\n"
    "CREATE TRIGGER count_request AFTER INSERT ON requests BEGIN\n"
    "    INSERT INTO days VALUES (substr(new.time, 1, 10), new.tenant, 1, new.prompt_tokens,\n"
    "        new.cached_tokens, new.completion_tokens)\n"
    "    ON CONFLICT (day, tenant) DO UPDATE SET requests = requests + 1,\n"
    "        prompt_tokens = prompt_tokens + new.prompt_tokens,\n"
    "        cached_tokens = cached_tokens + new.cached_tokens,\n"
    "        completion_tokens = completion_tokens + new.completion_tokens;\n"
    "END;\n",
};

static const int newest_version = COUNT_OF(upgrades);

Status ledger_file_check(sqlite3 *database, int result, Error *error) {
    if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) {
        return STATUS_OK;
    }
    if ((result == SQLITE_IOERR || result == SQLITE_CANTOPEN) &&
        sqlite3_system_errno(database) != 0) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", sqlite3_errmsg(database),
                         strerror(sqlite3_system_errno(database)));
    }
    return error_set(error, STATUS_SYSTEM, "%s", sqlite3_errmsg(database));
}

Status ledger_file_run(sqlite3 *database, const char *statements, Error *error) {
    return ledger_file_check(database, sqlite3_exec(database, statements, NULL, NULL, NULL), error);
}

Status ledger_file_check_place(sqlite3 *database, Error *error) {
    int has_moved = 0;
    sqlite3_file_control(database, "main", SQLITE_FCNTL_HAS_MOVED, &has_moved);
    if (!has_moved) {
        return STATUS_OK;
    }
    TRY(ledger_file_run(database, "PRAGMA wal_checkpoint(TRUNCATE)", error));
    return error_set(error, STATUS_NOT_FOUND,
                     "it was moved or deleted; put it back, or restart the server");
}

// 0 for a database with nothing in it.
static Status read_version(sqlite3 *database, int *version, Error *error) {
    static const char query[] =
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version";
    sqlite3_stmt *row = NULL;
    TRY(ledger_file_check(database, sqlite3_prepare_v2(database, query, -1, &row, NULL), error));
    Status status = ledger_file_check(database, sqlite3_step(row), error);
    bool is_known = false;
    if (status == STATUS_OK) {
        *version = sqlite3_column_int(row, 1);
        is_known = *version > 0 ? sqlite3_column_int(row, 0) == APPLICATION_ID
                                : *version == 0 && sqlite3_column_int(row, 2) == 0;
    }
    sqlite3_finalize(row);
    TRY(status);
    if (!is_known) {
        return error_set(error, STATUS_INVALID, "it is a database, but not a Pagoda ledger");
    }
    if (*version > newest_version) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "version %d needs a newer Pagoda; this one reads up to version %d",
                         *version, newest_version);
    }
    return STATUS_OK;
}

static Status prepare_to_write(sqlite3 *database, Error *error) {
    // The version is read under the lock, so that servers that start together upgrade once.
    TRY(ledger_file_run(database, "BEGIN IMMEDIATE", error));
    int version = 0;
    TRY(read_version(database, &version, error));
    for (; version < newest_version; version++) {
        TRY(ledger_file_run(database, upgrades[version], error));
    }
    // Written every time, so that a file that cannot be written is found out at the start.
    char *finish = memory_format("PRAGMA application_id = %d; PRAGMA user_version = %d; COMMIT;"
                                 "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL",
                                 APPLICATION_ID, newest_version);
    Status status = ledger_file_run(database, finish, error);
    free(finish);
    return status;
}

static Status prepare_to_read(sqlite3 *database, Error *error) {
    int version = 0;
    TRY(read_version(database, &version, error));
    return version > 0 ? STATUS_OK : error_set(error, STATUS_INVALID, "it holds no ledger yet");
}

// A ledger with no write-ahead log beside it is open nowhere. SQLite would make one even to read
// it, which it cannot do in an archive or on a read-only volume.
static bool is_archived(const char *absolute) {
    char *log = memory_format("%s-wal", absolute);
    bool archived = access(log, F_OK) != 0 && access(dirname(log), W_OK) != 0;
    free(log);
    return archived;
}

static char *uri_of(const char *absolute, const char *query) {
    Bytes uri = {0};
    bytes_format(&uri, "file://");
    for (; *absolute != '\0'; absolute++) {
        bytes_format(&uri, strchr("%?#", *absolute) != NULL ? "%%%02X" : "%c", *absolute);
    }
    bytes_format(&uri, "%s", query);
    return uri.data;
}

static Status open_file(const char *path, bool writing, sqlite3 **database, Error *error) {
    char *absolute = realpath(path, NULL);
    if (absolute == NULL) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", path, strerror(errno));
    }
    int flags = writing ? SQLITE_OPEN_READWRITE : SQLITE_OPEN_READONLY;
    char *uri = uri_of(absolute, !writing && is_archived(absolute) ? "?immutable=1" : "");
    int result = sqlite3_open_v2(uri, database, flags | SQLITE_OPEN_URI, NULL);
    free(uri);
    free(absolute);
    Status status = ledger_file_check(*database, result, error);
    if (status == STATUS_OK) {
        sqlite3_busy_timeout(*database, LOCK_PATIENCE_MILLISECONDS);
        status = writing ? prepare_to_write(*database, error) : prepare_to_read(*database, error);
    }
    if (status != STATUS_OK) {
        sqlite3_close(*database);
        *database = NULL;
    }
    return error_wrap(error, status, "%s", path);
}

Status ledger_file_open_to_write(const char *path, sqlite3 **database, Error *error) {
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file >= 0) {
        close(file);
    } else if (errno != EEXIST) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", path, strerror(errno));
    }
    return open_file(path, true, database, error);
}

Status ledger_file_open_to_read(const char *path, sqlite3 **database, Error *error) {
    return open_file(path, false, database, error);
}
