#include "server/pipeline/reload.h"

#include <math.h>

#include "server/pipeline/job.h"

void reload_shares(const Service *service) {
    Tenant *const *tenants;
    size_t count = directory_tenants(service->tenancy.directory, &tenants);
    for (size_t i = 0; service->engine != NULL && i < count; i++) {
        const double *limits = tenants[i]->policy.limits;
        if (tenants[i]->listed) {
            TenantShare share = {
                .id = tenants[i]->id,
                .weight = tenants[i]->policy.weight,
                .max_running =
                    isinf(limits[LIMIT_MAX_RUNNING]) ? 0 : (int32_t)limits[LIMIT_MAX_RUNNING],
                .max_kv_share = fmin(1, limits[LIMIT_MAX_KV_SHARE]),
            };
            engine_set_share(service->engine, share);
        }
    }
}

void reload_tenants(Service *service, bool forced) {
    if (tenancy_reload(&service->tenancy, forced)) {
        reload_shares(service);
        jobs_follow_tenants(service);
        catalog_follow_tenants(&service->catalog);
    }
}
