#pragma once

#include "server/tenants/database.h"

// `path` must outlive the connection.
Status database_sqlite_open(const char *path, bool writing, Database **database, Error *error);
