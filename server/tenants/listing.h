// Tenants and prices as the commands and the routes show them: as the file has them, less the keys'
// digests, and with each key's `role` and `last_used`. `uses` is as key_uses_read gives it.
#pragma once

#include "config/tenants.h"

// The caller releases each result.
json_t *listing_of_tenant(const TenantsFile *file, const TenantEntry *tenant, const json_t *uses);
// A list, in the file's order.
json_t *listing_of_tenants(const TenantsFile *file, const json_t *uses);
// A list with each `model` that has a price, and its `input`, `cached` and `output`.
json_t *listing_of_prices(const TenantsFile *file);

// Removes from a tenant's fields what only a listing has, so that it can be sent back.
void listing_forget_uses(json_t *fields);
