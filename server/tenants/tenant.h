// All that the server keeps for one tenant. Only the loop's thread touches it.
#pragma once

#include <sys/queue.h>

#include "server/http/http.h"
#include "server/metrics/metrics.h"
#include "server/tenants/quota.h"

typedef struct {
    int32_t id; // The engine's name for it, and so the root of its cached blocks.
    char name[TENANTS_NAME_SIZE];
    bool listed; // It is in the tenants file now. One that was removed keeps its counts.
    bool has_called;
    TenantPolicy policy;
    Quota quota;
    TenantCounts counts;

    HttpAccount account;
    TAILQ_HEAD(, Call) waiting_calls; // For a turn in the work pool.
    int32_t pooled_count;             // Calls in it.
    int32_t preparing_count;          // Both together.
    int32_t generation_count;
    int64_t picture_bytes;
} Tenant;
