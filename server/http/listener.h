#pragma once

#include <stdint.h>

#include "config/base/status.h"

// Opens a non-blocking listening socket. `host` is a name, or an address of either family.
Status listener_open(const char *host, int32_t port, int *listener, Error *error);
