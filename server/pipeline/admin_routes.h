// The routes under /admin. Their calls are answered one at a time, in order, on a thread that is
// not the work pool's, and a change is in force before its answer leaves.
#pragma once

#include "server/pipeline/caller.h"

// Takes over an exchange whose headers have just arrived, unless it fails.
Status admin_routes_take(Service *service, HttpExchange *exchange, const Caller *caller,
                         ApiError *error);
