#pragma once

#include <stdint.h>

// A tenant's share of the device, over all models. Until it is set, it has weight 1 and no limits.
typedef struct {
    int32_t id; // Small, from 0, and never reused for another tenant.
    double weight;
    int32_t max_running; // 0 is no limit.
    double max_kv_share; // Of the pool; 1 is no limit.
} TenantShare;
