// Who is asking. The key alone decides this, before the request's body is read.
#pragma once

#include "server/pipeline/service.h"

typedef struct {
    Key key; // Where the server has no keys, a user's with an empty id.
    // The key's own, or the one that a gateway named. The work pool may read its id.
    Tenant *tenant;
    Payer payer; // That tenant, and the key.
} Caller;

// Fails with a 401 if the server has keys and the request carries none that is in force, or with a
// 403 if it names a tenant that it may not.
Status caller_identify(const Service *service, const HttpExchange *exchange, Caller *caller,
                       ApiError *error);
// With no tenant, it is someone with no key. It lasts until the tenants change.
Viewer caller_viewer(const Caller *caller);
// Fails with a 401 if the tenants file no longer lets the caller's key act for its tenant.
Status caller_confirm(const Service *service, const Caller *caller, ApiError *error);
