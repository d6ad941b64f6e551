// GET /v1/limits: each limit that the caller may see, how near it is, and what has been refused.
#pragma once

#include "server/pipeline/caller.h"

void limits_route_write(const Service *service, const Caller *caller, Bytes *answer);
