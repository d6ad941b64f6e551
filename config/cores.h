#pragma once

#include <stdint.h>

// The cores that this process may use: those of its affinity mask, cut to its cgroup's quota.
int32_t cores_available(void);

// The least CPU quota, in cores, of the cgroup at `path` under `mount` and of those above it.
// Infinite if none has one.
double cores_quota(const char *mount, const char *path);
