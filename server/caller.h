// Who is asking. The key alone decides this, before the request's body is read.
#pragma once

#include "server/service.h"

typedef struct {
    TenantShare share;
} Caller;

// Fails with a 401 if the server has a key and the request does not carry it.
Status caller_identify(const Service *service, const HttpExchange *exchange, Caller *caller,
                       ApiError *error);
