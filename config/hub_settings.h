#pragma once

#include "config/settings.h"

// Reads the Hugging Face variables as its own tools do, so that the two share one cache. What
// a flag has set stays.
void hub_settings_read(HubSettings *hub, char *const *environment, TextPool *pool);
