// A connection to PostgreSQL, in the schema `pagoda`. No message holds any part of a password.
#pragma once

#include "config/base/log.h"
#include "server/tenants/database.h"

// Each statement fails after `patience` seconds, whatever has become of the server or the network.
// One whose data is at fault fails with STATUS_INVALID. After any failure, close the connection.
Status postgres_open(const char *url, int patience, Database **database, Error *error);

// Runs statements that take no parameters.
Status postgres_run(Database *database, const char *statements, Error *error);
// Gives a copy of the first cell, which the caller frees. It is left alone if there is no row.
Status postgres_ask(Database *database, const char *statement, const char *const *parameters,
                    char **cell, Error *error);

// Gives a server that does not answer, or is itself starting, some seconds to do so.
void postgres_await(const char *url, const Log *log);
