// Whether a job may join the queue: the server's room for it, and then its tenant's limits.
#pragma once

#include "server/service.h"

// Fails with a 503 while the ledger cannot be written.
Status admission_check_ledger(const Service *service, ApiError *error);

// Fails with a 429 if there is no room for pictures that hold so much memory.
Status admission_check_pictures(Service *service, const Tenant *tenant, int64_t bytes,
                                ApiError *error);

// Charges the tenant for a job of `count` generations, or fails with a 429 or a 503. The response
// gets the tenant's x-ratelimit headers if it was admitted, or refused by one of its own limits.
Status admission_request(Service *service, Tenant *tenant, int32_t count, Demand demand,
                         HttpExchange *exchange, ApiError *error);
