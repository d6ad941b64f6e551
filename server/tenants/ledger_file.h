// The ledger as a stored format: an SQLite database in WAL mode. Each release opens those of every
// earlier one.
#pragma once

#include <sqlite3.h>

#include "config/base/log.h"
#include "config/base/status.h"

// Creates the file, with mode 0600, and its tables if need be. It reads the whole file, and refuses
// one that is damaged. Messages begin with the path.
Status ledger_file_open_to_write(const char *path, const Log *log, sqlite3 **database,
                                 Error *error);
// Another connection that writes, to a file that is open to write already.
Status ledger_file_join(const char *path, sqlite3 **database, Error *error);
// Safe beside a running server. Whatever the file's version, it has the tables of ledger_tables.h.
Status ledger_file_open_to_read(const char *path, sqlite3 **database, Error *error);
// Copies the write-ahead log into the file, and waits for no reader. Returns whether that was all.
bool ledger_file_checkpoint(sqlite3 *database);
// Fails if the file is no longer at the path by which it was opened. Its write-ahead log, which
// stays behind at that path, is then emptied into it, so that it is whole wherever it has gone.
Status ledger_file_check_place(sqlite3 *database, Error *error);

// STATUS_OK if `result` is a success of SQLite's; otherwise puts the cause into words.
Status ledger_file_check(sqlite3 *database, int result, Error *error);
// Runs statements that take no parameters.
Status ledger_file_run(sqlite3 *database, const char *statements, Error *error);
// For AUTO.
void ledger_file_finalize(sqlite3_stmt **statement);

// ledger_schema.c: the ledger's tables, as SQL.

enum {
    LEDGER_VERSION = 3,
};

// Makes a file of version 1, as the first release did. It never changes.
extern const char ledger_schema_first[];
// Comes before either of the next two.
extern const char ledger_schema_sum_earlier[];
// Takes a file of any earlier version to the newest.
extern const char *const ledger_schema_upgrade[2];
// Shows a reader, who cannot upgrade a file, the tables that an upgrade would give.
extern const char ledger_schema_views_of_earlier[];
