// engine.h has engine_load itself.
#pragma once

#include "engine/load/hub/hub.h"

// Refuses what engine_load would, as far as a model's small files or first bytes can show it.
extern const HubCheck engine_hub_check;
// The same for adapter_load.
extern const HubCheck adapter_hub_check;
