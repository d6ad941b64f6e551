// The series that carry a tenant's name. Only an admin key may see them.
// A tenant has none until it calls, so a page grows with those in use and not with the file.
#pragma once

#include "server/pipeline/service.h"

void tenant_metrics_write(const Service *service, const Bytes *labels, Bytes *page);
