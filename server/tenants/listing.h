// Tenants and prices as the commands and the routes show them: as the file has them, less the keys'
// digests, and with each key's `role` and `last_used`. `uses` is as key_uses_read gives it.
#pragma once

#include "config/tenants.h"

// The caller releases each result.
json_t *listing_of_tenant(const TenantsFile *file, const TenantEntry *tenant, const json_t *uses);
// A list, in the file's order.
json_t *listing_of_tenants(const TenantsFile *file, const json_t *uses);
// Its `model`, `input`, `cached` and `output`, or NULL if it has no price.
json_t *listing_of_price(const TenantsFile *file, const char *model);
// A list of those.
json_t *listing_of_prices(const TenantsFile *file);

// Removes what only a listing has from the fields of a tenant, a key or the price of `model`, so
// that they can be sent back. `model` may be NULL.
void listing_forget(json_t *fields, const char *model);
