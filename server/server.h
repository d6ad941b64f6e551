// The HTTP server behind `pagoda serve`.
#pragma once

#include "config/settings.h"

// Listens, loads the model and serves it until SIGTERM or SIGINT, then lets running requests finish
// for at most the shutdown timeout. It fails if it cannot listen or load, or if the device fails.
Status server_run(const Settings *settings, Error *error);
