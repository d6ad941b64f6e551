// Follows the tenants in PostgreSQL, on a thread of its own that looks four times a second.
#pragma once

#include "config/base/log.h"
#include "config/tenants.h"

typedef struct TenantsPoller TenantsPoller;

// `url` must outlive the poller. The caller frees `*file`, which is the document as it is.
Status tenants_poller_open(const char *url, const Log *log, TenantsPoller **poller,
                           TenantsFile *file, Error *error);
void tenants_poller_close(TenantsPoller *poller);

// Looks at once, on any thread that may wait for the network.
void tenants_poller_look(TenantsPoller *poller);

// Gives the result of the last look, and never waits. `*file`, which the caller frees, stays empty
// unless there is a document that has not been taken before.
Status tenants_poller_take(TenantsPoller *poller, TenantsFile *file, Error *error);
