// One file's way from the hub into the cache.
#pragma once

#include "engine/load/hub/cache.h"
#include "engine/load/hub/client.h"

// Puts `name` in the commit's snapshot. It carries on from where an earlier try stopped, waits for
// another process that is fetching the same bytes, and keeps only what matches the checksum.
Status hub_download(HubClient *client, const HubCache *cache, const char *commit, const char *name,
                    const Log *log, Error *error);
