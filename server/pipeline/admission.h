// Whether a job may join the queue: the server's room for it, and then its caller's limits.
#pragma once

#include "server/pipeline/caller.h"

// Fails with a 503 while the ledger cannot be written.
Status admission_check_ledger(const Service *service, ApiError *error);

// The 429 for want of room in the server. `limit` names what is full, and the message follows.
Status admission_refuse_full(Service *service, const char *limit, const char *message,
                             ApiError *error);

// Fails with a 429 if there is no room for images that hold so much memory.
Status admission_check_images(Service *service, const Tenant *tenant, int64_t bytes,
                              ApiError *error);

// A refusal by a tenant's or a key's limit, below, gives the response its x-ratelimit headers.

// Before a body of so many bytes is prepared: fails with a 429 or a 503 if no completion at all
// could be admitted.
Status admission_screen(Service *service, const Caller *caller, size_t bytes,
                        HttpExchange *exchange, ApiError *error);
// Fails with a 429 if the tenant or the key has spent the day's budget.
Status admission_check_budget(const Caller *caller, HttpExchange *exchange, ApiError *error);
// Fails with a 429 if the allowance is in debt for longer than a call may wait.
Status admission_check_allowance(Tenant *tenant, const Allowance *allowance, HttpExchange *exchange,
                                 ApiError *error);

// Charges the caller for a job of `count` generations, and gives the response those headers, or
// fails with a 429 or a 503.
Status admission_request(Service *service, const Caller *caller, const Deployment *deployment,
                         int32_t count, Charge demand, HttpExchange *exchange, ApiError *error);
