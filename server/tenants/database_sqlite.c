#include "server/tenants/database_sqlite.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "server/tenants/ledger_file.h"

typedef struct {
    Database base;
    const char *path;
    sqlite3 *connection;
} SqliteDatabase;

// To SQLite $1 is a name, whose place is that of its first use.
static void bind_parameters(sqlite3_stmt *statement, const char *const *parameters) {
    for (int place = 1; place <= sqlite3_bind_parameter_count(statement); place++) {
        long number = strtol(sqlite3_bind_parameter_name(statement, place) + 1, NULL, 10);
        sqlite3_bind_text(statement, place, parameters[number - 1], -1, SQLITE_STATIC);
    }
}

static Status run(sqlite3 *connection, const char *text, const char *const *parameters,
                  DatabaseRowVisit *visit, void *context, Error *error) {
    AUTO(ledger_file_finalize) sqlite3_stmt *statement = NULL;
    int result = sqlite3_prepare_v2(connection, text, -1, &statement, NULL);
    TRY(ledger_file_check(connection, result, error));
    bind_parameters(statement, parameters);
    int count = sqlite3_column_count(statement);
    AUTO_FREE const char **cells = memory_allocate((size_t)count, sizeof *cells);
    while ((result = sqlite3_step(statement)) == SQLITE_ROW) {
        for (int column = 0; column < count; column++) {
            cells[column] = (const char *)sqlite3_column_text(statement, column);
        }
        TRY(visit(context, cells, error));
    }
    return ledger_file_check(connection, result, error);
}

static Status query(Database *database, const char *statement, const char *const *parameters,
                    DatabaseRowVisit *visit, void *context, Error *error) {
    SqliteDatabase *file = (SqliteDatabase *)database;
    Status status = run(file->connection, statement, parameters, visit, context, error);
    return error_wrap(error, status, "%s", file->path);
}

static void close_file(Database *database) {
    sqlite3_close(((SqliteDatabase *)database)->connection);
    free(database);
}

Status database_sqlite_open(const char *path, bool writing, Database **database, Error *error) {
    SqliteDatabase file = {{query, close_file}, path, NULL};
    TRY(writing ? ledger_file_join(path, &file.connection, error)
                : ledger_file_open_to_read(path, &file.connection, error));
    *database = memory_copy(&file, 1, sizeof file);
    return STATUS_OK;
}
