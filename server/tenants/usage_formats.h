// A report of usage as text. Its fields are the tenant, the sums, the other groups and the cost.
#pragma once

#include <jansson.h>

#include "server/tenants/usage.h"

// {"data": [...]}, with an object for each row.
void usage_write_json(const UsageReport *report, Bytes *out);
// With a line of headings.
void usage_write_csv(const UsageReport *report, Bytes *out);
// A list of the headings and then of each row's cells, with the groups first. The caller releases
// it.
json_t *usage_table(const UsageReport *report);
