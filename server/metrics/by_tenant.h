// The series that carry a tenant's name. Only an admin key may see them.
#pragma once

#include "server/tenants/directory.h"

// `shared` holds the labels that every series has.
void by_tenant_write(const Directory *directory, Engine *engine, const Bytes *shared, Bytes *page);
