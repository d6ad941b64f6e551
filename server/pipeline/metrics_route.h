// /metrics, as one caller may see it.
#pragma once

#include "server/pipeline/caller.h"

void metrics_route_write(const Service *service, const Caller *caller, Bytes *page);
