// A backend that passes every call on to another, and times the operations on the device's clock.
#pragma once

#include "kernels/backend.h"

// Replaces *backend, which the new one then owns. Closing finishes the trace in `path`, and prints
// a table. On failure *backend is as it was.
Status profile_wrap(const char *path, Backend **backend, Error *error);

// Leaves the steps so far out of the profile.
void profile_restart(Backend *backend);
