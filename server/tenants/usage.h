// Reports of the ledger's requests, tokens and costs, for `pagoda usage` and /v1/usage.
#pragma once

#include "config/base/bytes.h"
#include "config/base/memory.h"
#include "config/money.h"
#include "server/tenants/ledger.h"

// In the order in which rows are sorted by them.
typedef enum {
    USAGE_TENANT,
    USAGE_KEY,
    USAGE_MODEL,
    USAGE_ADAPTER,
    USAGE_MONTH,
    USAGE_DAY,
    USAGE_OUTCOME,
    USAGE_GROUP_COUNT,
} UsageGroup;

typedef enum {
    USAGE_REQUESTS,
    USAGE_PROMPT_TOKENS,
    USAGE_CACHED_TOKENS,
    USAGE_COMPLETION_TOKENS,
    USAGE_OUTCOMES, // The requests of the first Outcome. Those of the others follow.
    USAGE_SUM_COUNT = USAGE_OUTCOMES + OUTCOME_COUNT,
} UsageSum;

const char *usage_group_name(UsageGroup group);
const char *usage_sum_name(UsageSum sum);

// NULL is no restriction. Dates are YYYY-MM-DD in UTC, and both ends count.
typedef struct {
    const char *tenant;
    const char *since;
    const char *until;
    const char *group_by; // Names of groups, with commas between. NULL is by tenant.
} UsageQuery;

typedef struct {
    char *values; // Of the report's groups, in their order, each ended by a NUL.
    size_t length;
    int64_t sums[USAGE_SUM_COUNT];
    Money cost;
} UsageRow;

typedef struct {
    UsageQuery query;
    bool groups[USAGE_GROUP_COUNT];
    size_t most_rows;
    size_t merged_count;     // Of the rows, when they were last put in order.
    ARRAY_OF(UsageRow) rows; // In the order of their values.
} UsageReport;

// Makes an empty report, which borrows the query's strings. `*field` becomes the name of the one at
// fault, which the message leaves out.
Status usage_begin(const UsageQuery *query, size_t most_rows, UsageReport *report,
                   const char **field, Error *error);
// Adds what a ledger holds. STATUS_TOO_LARGE if that makes too many rows. It reads the database, on
// any thread but the loop's.
Status usage_add_ledger(UsageReport *report, const char *location, Error *error);
void usage_free(UsageReport *report);
