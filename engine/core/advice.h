// For `pagoda inspect`: what a refused model has that Pagoda lacks, and the nearest thing that
// works. Each appends lines to the report, or none if it has nothing to add to the refusal.
#pragma once

#include "engine/executor/runner.h"

// For the folder in `path`, which was refused as unsupported.
void advice_on_model(const char *path, const Settings *settings, Bytes *report);
// For an open model that does not fit a device with `room` bytes.
void advice_on_size(const char *path, const Settings *settings, size_t room, Bytes *report);
