// The series of monthly costs and budgets, by tenant and by key. Only an admin sees them.
#pragma once

#include "server/tenants/directory.h"

// `shared` are the labels that every series has.
void budget_metrics_write(const Directory *directory, const Bytes *shared, Bytes *page);
