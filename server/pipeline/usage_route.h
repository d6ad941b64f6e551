// GET /v1/usage.
#pragma once

#include "server/pipeline/caller.h"
#include "server/tenants/usage.h"

typedef struct {
    UsageQuery query;
    const char *format; // As it was given, or NULL.
} UsageRequest;

// On the loop: reads the query, and confines it to what the caller may see. `strings` holds its
// text.
Status usage_route_read(const Service *service, const HttpExchange *exchange, const Caller *caller,
                        UsageRequest *request, TextPool *strings, ApiError *error);
// In the work pool. `tenant` is the id of the caller's.
Status usage_route_answer(const Settings *settings, int32_t tenant, const UsageRequest *request,
                          Bytes *answer, ApiError *error);
// Of that answer. Any other request's is JSON.
const char *usage_route_content_type(const UsageRequest *request);
