#include "server/tenants/postgres.h"

#include <ctype.h>
#include <libpq-fe.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/location.h"

enum {
    AWAIT_SECONDS = 10,
    AWAIT_STEP_MICROSECONDS = 100000,
};

typedef struct {
    Database base;
    const char *name;
    PGconn *connection;
    int patience;
} PostgresDatabase;

// Messages.

// libpq's have several lines, and end with a line feed.
static Status describe(Status status, const char *text, size_t length, Error *error) {
    size_t size = 0;
    for (size_t i = 0; i < length && size < sizeof error->message - 1; i++) {
        if (!isspace((unsigned char)text[i])) {
            error->message[size++] = text[i];
        } else if (size > 0 && error->message[size - 1] != ' ') {
            error->message[size++] = ' ';
        }
    }
    while (size > 0 && strchr(" :", error->message[size - 1]) != NULL) {
        size--;
    }
    error->message[size] = '\0';
    return status;
}

static Status describe_loss(PGconn *connection, Error *error) {
    const char *text = PQerrorMessage(connection);
    return describe(STATUS_SYSTEM, text, strcspn(text, "\n"), error);
}

static Status check_result(PGconn *connection, const PGresult *result, Error *error) {
    if (PQresultStatus(result) != PGRES_FATAL_ERROR) {
        return STATUS_OK;
    }
    const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    const char *text = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);
    if (state == NULL || text == NULL) {
        return describe_loss(connection, error);
    }
    bool is_of_data = strncmp(state, "22", 2) == 0 || strncmp(state, "23", 2) == 0;
    return describe(is_of_data ? STATUS_INVALID : STATUS_SYSTEM, text, strlen(text), error);
}

// Statements.

// A server that is stopped or cut off would hold libpq's own calls for a quarter of an hour.
static Status await_result(PostgresDatabase *postgres, double deadline, Error *error) {
    PGconn *connection = postgres->connection;
    for (int unsent; (unsent = PQflush(connection)) != 0 || PQisBusy(connection);) {
        double left = deadline - clock_seconds();
        struct pollfd socket = {PQsocket(connection), unsent != 0 ? POLLIN | POLLOUT : POLLIN, 0};
        if (left <= 0) {
            return error_set(error, STATUS_SYSTEM, "it has not answered for %d seconds",
                             postgres->patience);
        }
        if (unsent >= 0) {
            poll(&socket, 1, (int)ceil(1000 * left));
        }
        if (unsent < 0 || !PQconsumeInput(connection)) {
            return describe_loss(connection, error);
        }
    }
    return STATUS_OK;
}

static Status visit_rows(const PGresult *result, DatabaseRowVisit *visit, void *context,
                         Error *error) {
    int count = PQnfields(result);
    AUTO_FREE const char **cells = memory_allocate((size_t)count, sizeof *cells);
    for (int row = 0; visit != NULL && row < PQntuples(result); row++) {
        for (int column = 0; column < count; column++) {
            cells[column] =
                PQgetisnull(result, row, column) ? NULL : PQgetvalue(result, row, column);
        }
        TRY(visit(context, cells, error));
    }
    return STATUS_OK;
}

// A statement is committed only once its last result has come.
static Status take_results(PostgresDatabase *postgres, DatabaseRowVisit *visit, void *context,
                           Error *error) {
    double deadline = clock_seconds() + postgres->patience;
    for (;;) {
        TRY(await_result(postgres, deadline, error));
        PGresult *result = PQgetResult(postgres->connection);
        if (result == NULL) {
            return STATUS_OK;
        }
        Status status = check_result(postgres->connection, result, error);
        if (status == STATUS_OK) {
            status = visit_rows(result, visit, context, error);
        }
        PQclear(result);
        TRY(status);
    }
}

// Rows come one at a time, so that a visitor can refuse a report before it fills the memory.
static Status query(Database *database, const char *statement, const char *const *parameters,
                    DatabaseRowVisit *visit, void *context, Error *error) {
    PostgresDatabase *postgres = (PostgresDatabase *)database;
    PGconn *connection = postgres->connection;
    int count = 0;
    while (parameters != NULL && parameters[count] != NULL) {
        count++;
    }
    bool is_sent = count == 0 ? PQsendQuery(connection, statement)
                              : PQsendQueryParams(connection, statement, count, NULL, parameters,
                                                  NULL, NULL, 0);
    PQsetSingleRowMode(connection);
    Status status =
        is_sent ? take_results(postgres, visit, context, error) : describe_loss(connection, error);
    return error_wrap(error, status, "%s", postgres->name);
}

Status postgres_run(Database *database, const char *statements, Error *error) {
    return query(database, statements, NULL, NULL, NULL, error);
}

static Status copy_cell(void *context, const char *const *cells, Error *error) {
    (void)error;
    char **cell = context;
    free(*cell);
    *cell = cells[0] != NULL ? memory_format("%s", cells[0]) : NULL;
    return STATUS_OK;
}

Status postgres_ask(Database *database, const char *statement, const char *const *parameters,
                    char **cell, Error *error) {
    return query(database, statement, parameters, copy_cell, cell, error);
}

// Connecting.

// The URL overrides those before it.
static const char *const keywords[] = {"connect_timeout", "fallback_application_name", "dbname",
                                       "client_encoding", NULL};
#define VALUES_WITH(url) ((const char *const[]){"5", "pagoda", url, "UTF8", NULL})

// A secret that comes from a file often ends in a line break.
static char *trimmed(const char *url) {
    url += strspn(url, " \t\r\n");
    size_t length = strlen(url);
    while (length > 0 && isspace((unsigned char)url[length - 1])) {
        length--;
    }
    return memory_format("%.*s", (int)length, url);
}

// libpq's message quotes the part that it cannot read, which may be the password.
static Status check_url(const char *url, Error *error) {
    if (!slice_starts_with(slice_of(url), slice_of("postgresql://")) &&
        !slice_starts_with(slice_of(url), slice_of("postgres://"))) {
        return error_set(error, STATUS_INVALID, "its URL must begin with postgresql://");
    }
    char *text = NULL;
    PQconninfoOption *options = PQconninfoParse(url, &text);
    Status status = STATUS_OK;
    if (options == NULL) {
        INVARIANT(text != NULL);
        status = describe(STATUS_INVALID, text, strcspn(text, "\""), error);
    }
    PQconninfoFree(options);
    PQfreemem(text);
    return error_wrap(error, status, "its URL cannot be read");
}

// With a bare '@' or '/' in a password, libpq takes the rest for a host, a port or a database,
// which its message would name. The '@' that was meant to end the password is then left over.
static bool may_split_password(const char *url) {
    const char *authority = strstr(url, "://") + strlen("://");
    const char *last = strrchr(authority, '@');
    const char *colon = strchr(authority, ':');
    const char *named = strstr(authority, "password=");
    bool ends_user = last == authority + strcspn(authority, "@/");
    return last != NULL &&
           ((colon != NULL && colon < last && !ends_user) || (named != NULL && named < last));
}

static void ignore_notice(void *context, const char *notice) {
    (void)context;
    (void)notice;
}

static Status connect_to(const char *url, PGconn **connection, Error *error) {
    TRY(check_url(url, error));
    *connection = PQconnectdbParams(keywords, VALUES_WITH(url), true);
    if (PQstatus(*connection) == CONNECTION_OK) {
        PQsetNoticeProcessor(*connection, ignore_notice, NULL);
        PQsetnonblocking(*connection, true);
        return STATUS_OK;
    }
    if (may_split_password(url)) {
        return error_set(error, STATUS_SYSTEM,
                         "cannot connect; in a URL's password, write @ as %%40 and / as %%2F");
    }
    const char *text = PQerrorMessage(*connection);
    return describe(STATUS_SYSTEM, text, strlen(text), error);
}

static void close_connection(Database *database) {
    PQfinish(((PostgresDatabase *)database)->connection);
    free(database);
}

// The server gives up too, so that a client that is gone holds no lock. A row leaves the spool once
// it is committed, so a commit must reach the disk.
static Status begin_session(Database *database, int patience, Error *error) {
    AUTO_FREE char *statements = memory_format(
        "SET search_path = pagoda; SET jit = off;"
        "SET default_transaction_isolation = 'read committed';"
        "SET statement_timeout = '%ds'; SET idle_in_transaction_session_timeout = '%ds';"
        "SELECT set_config('synchronous_commit', 'on', false) "
        "WHERE current_setting('synchronous_commit') = 'off'",
        patience, patience);
    return postgres_run(database, statements, error);
}

Status postgres_open(const char *url, int patience, Database **database, Error *error) {
    PostgresDatabase *postgres = memory_allocate(1, sizeof *postgres);
    *postgres = (PostgresDatabase){{query, close_connection}, location_name(url), NULL, patience};
    AUTO_FREE char *clean = trimmed(url);
    Status status = connect_to(clean, &postgres->connection, error);
    status = status == STATUS_OK ? begin_session(&postgres->base, patience, error)
                                 : error_wrap(error, status, "%s", postgres->name);
    if (status != STATUS_OK) {
        close_connection(&postgres->base);
        return status;
    }
    *database = &postgres->base;
    return STATUS_OK;
}

void postgres_await(const char *url, const Log *log) {
    AUTO_FREE char *clean = trimmed(url);
    if (check_url(clean, &(Error){0}) != STATUS_OK || may_split_password(clean)) {
        return;
    }
    double deadline = clock_seconds() + AWAIT_SECONDS;
    for (bool is_first = true; clock_seconds() < deadline; is_first = false) {
        PGPing state = PQpingParams(keywords, VALUES_WITH(clean), true);
        if (state != PQPING_REJECT && state != PQPING_NO_RESPONSE) {
            return;
        }
        if (is_first) {
            log_warning(log, "waiting up to %d seconds for %s", AWAIT_SECONDS, location_name(url));
        }
        usleep(AWAIT_STEP_MICROSECONDS);
    }
}
