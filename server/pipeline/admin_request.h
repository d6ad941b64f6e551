// What a request under /admin asks for, and its answer.
#pragma once

#include "config/tenants_edit.h"
#include "server/pipeline/caller.h"

typedef struct AdminRoute AdminRoute;

typedef struct {
    const AdminRoute *route;
    TenantsEdit edit; // Its names also say what a GET asks for.
    TextPool strings;
} AdminRequest;

// On the loop: from the method and the path. Free the request even if it fails.
Status admin_request_read(HttpExchange *exchange, const Caller *caller, AdminRequest *request,
                          ApiError *error);
bool admin_request_is_edit(const AdminRequest *request);
// On another thread, since it waits for the store.
Status admin_request_answer(AdminRequest *request, const Tenancy *tenancy, Slice body,
                            Bytes *answer, ApiError *error);
void admin_request_free(AdminRequest *request);
