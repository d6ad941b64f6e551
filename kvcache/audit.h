#pragma once

#include "config/base/status.h"

// In a function that has an `error`: fails, and quotes `condition`, unless it holds.
#define AUDIT(condition)                                                                           \
    TRY((condition) ? STATUS_OK                                                                    \
                    : error_set(error, STATUS_INVALID, "%s: not so: %s", __func__, #condition))
