#include "server/tenants/ledger_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/file.h"
#include "config/base/memory.h"

enum {
    APPLICATION_ID = 0x50676461, // "Pgda"
    LOCK_PATIENCE_MILLISECONDS = 2000,
};

Status ledger_file_check(sqlite3 *database, int result, Error *error) {
    if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) {
        return STATUS_OK;
    }
    if (result == SQLITE_CORRUPT) {
        return error_set(error, STATUS_INVALID, "it is damaged: %s", sqlite3_errmsg(database));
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

void ledger_file_finalize(sqlite3_stmt **statement) {
    sqlite3_finalize(*statement);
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

bool ledger_file_checkpoint(sqlite3 *database) {
    int logged = 0;
    int copied = 0;
    int result =
        sqlite3_wal_checkpoint_v2(database, "main", SQLITE_CHECKPOINT_PASSIVE, &logged, &copied);
    return result == SQLITE_OK && copied == logged;
}

// Leaves `*row` at the query's first row. The caller finalizes it, whether or not this succeeds.
static Status read_row(sqlite3 *database, const char *query, sqlite3_stmt **row, Error *error) {
    TRY(ledger_file_check(database, sqlite3_prepare_v2(database, query, -1, row, NULL), error));
    return ledger_file_check(database, sqlite3_step(*row), error);
}

// 0 for a database with nothing in it.
static Status read_version(sqlite3 *database, int *version, Error *error) {
    static const char query[] =
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version";
    AUTO(ledger_file_finalize) sqlite3_stmt *row = NULL;
    TRY(read_row(database, query, &row, error));
    *version = sqlite3_column_int(row, 1);
    bool is_known = *version > 0 ? sqlite3_column_int(row, 0) == APPLICATION_ID
                                 : *version == 0 && sqlite3_column_int(row, 2) == 0;
    if (!is_known) {
        return error_set(error, STATUS_INVALID, "it is a database, but not a Pagoda ledger");
    }
    if (*version > LEDGER_VERSION) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "version %d needs a newer Pagoda; this one reads up to version %d",
                         *version, LEDGER_VERSION);
    }
    return STATUS_OK;
}

// SQLite would fill a page that is cut short with zeros, and would take an emptied file for a new
// one and delete its write-ahead log. A page that a full disk cut short is still whole in that log.
static Status check_size(sqlite3 *database, Error *error) {
    const char *path = sqlite3_db_filename(database, "main");
    int64_t size = file_size(path);
    if (file_size(sqlite3_filename_wal(path)) > 0) {
        return size > 0 ? STATUS_OK
                        : error_set(error, STATUS_INVALID,
                                    "it is damaged: it is empty, but its -wal file is not");
    }
    AUTO(ledger_file_finalize) sqlite3_stmt *row = NULL;
    TRY(read_row(database, "SELECT * FROM pragma_page_size", &row, error));
    if (size % sqlite3_column_int(row, 0) != 0) {
        return error_set(error, STATUS_INVALID, "it is damaged: its last page is cut short");
    }
    return STATUS_OK;
}

static Status check_pages(sqlite3 *database, Error *error) {
    AUTO(ledger_file_finalize) sqlite3_stmt *row = NULL;
    TRY(read_row(database, "PRAGMA quick_check(1)", &row, error));
    const char *verdict = (const char *)sqlite3_column_text(row, 0);
    if (strcmp(verdict, "ok") != 0) {
        const char *heading_end = strrchr(verdict, '\n');
        return error_set(error, STATUS_INVALID, "it is damaged: %s",
                         heading_end != NULL ? heading_end + 1 : verdict);
    }
    return STATUS_OK;
}

static Status upgrade(sqlite3 *database, int version, Error *error) {
    if (version == 0) {
        TRY(ledger_file_run(database, ledger_schema_first, error));
    }
    TRY(ledger_file_run(database, ledger_schema_sum_earlier, error));
    for (size_t i = 0; i < COUNT_OF(ledger_schema_upgrade); i++) {
        TRY(ledger_file_run(database, ledger_schema_upgrade[i], error));
    }
    return STATUS_OK;
}

// An upgrade is one transaction, so a crash leaves the file at the old version or at the new.
static Status prepare_to_write(sqlite3 *database, Error *error) {
    TRY(check_size(database, error));
    TRY(check_pages(database, error));
    // The version is read under the lock, so that servers that start together upgrade once.
    TRY(ledger_file_run(database, "BEGIN IMMEDIATE", error));
    int version = 0;
    TRY(read_version(database, &version, error));
    if (version < LEDGER_VERSION) {
        TRY(upgrade(database, version, error));
    }
    // Written every time, so that a file that cannot be written is found out at the start. The
    // last read opens the write-ahead log, or the next connection to close would delete it.
    AUTO_FREE char *finish =
        memory_format("PRAGMA application_id = %d; PRAGMA user_version = %d; COMMIT;"
                      "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA user_version",
                      APPLICATION_ID, LEDGER_VERSION);
    return ledger_file_run(database, finish, error);
}

// The transaction lasts until the file is closed, so that all is read as of one moment.
static Status prepare_to_read(sqlite3 *database, Error *error) {
    TRY(check_size(database, error));
    TRY(ledger_file_run(database, "BEGIN", error));
    int version = 0;
    TRY(read_version(database, &version, error));
    if (version == 0) {
        return error_set(error, STATUS_INVALID, "it is empty, and holds no ledger");
    }
    if (version == LEDGER_VERSION) {
        return STATUS_OK;
    }
    TRY(ledger_file_run(database, ledger_schema_sum_earlier, error));
    return ledger_file_run(database, ledger_schema_views_of_earlier, error);
}

// A ledger with no write-ahead log beside it is open nowhere. SQLite would make one even to read
// it, which it cannot do in an archive or on a read-only volume.
static bool is_archived(const char *absolute) {
    AUTO_FREE char *log = memory_format("%s-wal", absolute);
    return access(log, F_OK) != 0 && access(dirname(log), W_OK) != 0;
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

typedef Status LedgerPreparation(sqlite3 *database, Error *error);

// `prepare` may be NULL.
static Status open_file(const char *path, LedgerPreparation *prepare, sqlite3 **database,
                        Error *error) {
    bool writing = prepare != prepare_to_read;
    AUTO_FREE char *absolute = realpath(path, NULL);
    if (absolute == NULL) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", path, strerror(errno));
    }
    int flags = writing ? SQLITE_OPEN_READWRITE : SQLITE_OPEN_READONLY;
    AUTO_FREE char *uri = uri_of(absolute, !writing && is_archived(absolute) ? "?immutable=1" : "");
    int result = sqlite3_open_v2(uri, database, flags | SQLITE_OPEN_URI, NULL);
    Status status = ledger_file_check(*database, result, error);
    if (status == STATUS_OK) {
        sqlite3_busy_timeout(*database, LOCK_PATIENCE_MILLISECONDS);
        // A container may have no folder for temporary files.
        status = ledger_file_run(*database, "PRAGMA temp_store = MEMORY", error);
    }
    if (status == STATUS_OK && prepare != NULL) {
        status = prepare(*database, error);
    }
    if (status != STATUS_OK) {
        sqlite3_close(*database);
        *database = NULL;
    }
    return error_wrap(error, status, "%s", path);
}

Status ledger_file_open_to_write(const char *path, const Log *log, sqlite3 **database,
                                 Error *error) {
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file >= 0) {
        close(file);
    } else if (errno != EEXIST) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", path, strerror(errno));
    }
    bool was_emptied = file < 0 && file_size(path) == 0;
    TRY(open_file(path, prepare_to_write, database, error));
    if (was_emptied) {
        log_warning(log, "the ledger %s was empty: any usage that it once held is lost", path);
    }
    return STATUS_OK;
}

Status ledger_file_join(const char *path, sqlite3 **database, Error *error) {
    return open_file(path, NULL, database, error);
}

Status ledger_file_open_to_read(const char *path, sqlite3 **database, Error *error) {
    return open_file(path, prepare_to_read, database, error);
}
