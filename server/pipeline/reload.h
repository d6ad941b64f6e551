// Puts the tenants in force in the engine, the jobs and the catalog.
#pragma once

#include "server/pipeline/service.h"

// Gives the engine each tenant's weight and limits, once there is one.
void reload_shares(const Service *service);
// If their file has changed, or if `forced`.
void reload_tenants(Service *service, bool forced);
