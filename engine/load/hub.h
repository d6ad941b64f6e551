// Finds a model's files, and downloads them into the Hugging Face cache when it must.
#pragma once

#include "config/settings.h"

// `model` is a folder or "org/name". The caller frees `*folder`.
Status hub_resolve(const char *model, const HubSettings *hub, const Log *log, char **folder,
                   Error *error);
