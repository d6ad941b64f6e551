// engine.h has engine_load itself.
#pragma once

#include "engine/load/hub/hub.h"

// Refuses what engine_load would, as far as a model's small files or first bytes can show it.
extern const HubCheck engine_hub_check;

// Each downloads what a load would, and gives its path, which the caller frees. The first leaves it
// NULL if the settings name no drafter that can be used.
Status engine_fetch_drafter(const Settings *settings, char **path, Error *error);
Status adapter_fetch(const Settings *settings, const char *source, char **path, Error *error);
