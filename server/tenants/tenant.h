// All that the server keeps for one tenant. Only the loop's thread touches it.
#pragma once

#include "server/http/http.h"
#include "server/metrics/metrics.h"
#include "server/tenants/allowance.h"
#include "server/tenants/ledger.h"
#include "server/tenants/quota.h"
#include "server/tenants/work_queue.h"

typedef struct {
    // The engine's name for it, and so the root of its cached blocks. It is new each time that the
    // tenant joins the file.
    int32_t id;
    char name[TENANTS_NAME_SIZE];
    bool listed; // It is in the tenants file now. One that was removed keeps its counts.
    bool has_called;
    TenantPolicy policy;
    json_t *models; // As in its entry. A load replaces it, and nothing edits it.
    Quota quota;
    Allowance lookups; // For calls that ask for no completion.
    Allowance wasted;  // For those that ask for one, and are prepared but not admitted.
    TenantCounts counts;
    json_t *refusals; // An object: how many 429s it has had, by the name of the limit.
    uint64_t outcomes[OUTCOME_COUNT];

    HttpAccount account;
    WorkAccount work;
    int32_t preparing_count; // Calls in the work pool, or waiting for it.
    int32_t generation_count;
    int64_t image_bytes;
} Tenant;
