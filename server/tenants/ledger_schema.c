#include "server/tenants/ledger_file.h"

// Version 1 summed no outcomes, so they are counted from such rows of `requests` as remain.
#define OUTCOMES_OF_FIRST                                                                          \
    "(SELECT substr(time, 1, 10) AS day, tenant, sum(outcome = 'completed') AS completed, "        \
    "sum(outcome = 'cancelled') AS cancelled, sum(outcome = 'revoked') AS revoked, "               \
    "sum(outcome = 'failed') AS failed FROM requests GROUP BY 1, 2)"

// Adds the trigger's `row` to the sums, or takes it away. A budget starts afresh only on a day
// later than any that its tenant has had, so setting the clock back renews nothing.
#define COUNT_ROW(row, sign)                                                                       \
    "    INSERT INTO days SELECT substr(" row ".time, 1, 10), " row ".tenant, one,\n"              \
    "        billed * " row ".prompt_tokens, billed * " row ".cached_tokens,\n"                    \
    "        billed * " row ".completion_tokens, one * (outcome = 'completed'),\n"                 \
    "        one * (outcome = 'cancelled'), one * (outcome = 'revoked'), one - billed\n"           \
    "    FROM (SELECT " row ".outcome AS outcome, " sign "1 AS one,\n"                             \
    "        " sign "(" row ".outcome != 'failed') AS billed) WHERE true\n"                        \
    "    ON CONFLICT (day, tenant) DO UPDATE SET requests = requests + excluded.requests,\n"       \
    "        prompt_tokens = prompt_tokens + excluded.prompt_tokens,\n"                            \
    "        cached_tokens = cached_tokens + excluded.cached_tokens,\n"                            \
    "        completion_tokens = completion_tokens + excluded.completion_tokens,\n"                \
    "        completed = completed + excluded.completed,\n"                                        \
    "        cancelled = cancelled + excluded.cancelled,\n"                                        \
    "        revoked = revoked + excluded.revoked, failed = failed + excluded.failed;\n"           \
    "    INSERT INTO budgets VALUES (" row ".tenant, substr(" row ".time, 1, 10),\n"               \
    "        " sign "(" row ".outcome != 'failed') *\n"                                            \
    "        (" row ".prompt_tokens + " row ".completion_tokens))\n"                               \
    "    ON CONFLICT (tenant) DO UPDATE SET day = max(day, excluded.day),\n"                       \
    "        tokens = excluded.tokens + tokens * (excluded.day <= day);\n"

// clang-format off
const char *const ledger_schema_upgrades[LEDGER_VERSION] = {
    "CREATE TABLE requests (\n"
    "    id TEXT NOT NULL UNIQUE,\n"
    "    time TEXT NOT NULL, -- When it ended, in UTC: 2026-01-31T23:59:59.999Z\n"
    "    tenant TEXT NOT NULL,\n"
    "    key_id TEXT NOT NULL,\n"
    "    model TEXT NOT NULL,\n"
    "    prompt_tokens INTEGER NOT NULL, -- Cached ones included.\n"
    "    cached_tokens INTEGER NOT NULL,\n"
    "    completion_tokens INTEGER NOT NULL,\n"
    "    outcome TEXT NOT NULL\n"
    ");\n"
    // Reports and budgets read these sums, so their cost does not grow with the requests.
    "CREATE TABLE days (\n"
    "    day TEXT NOT NULL,\n"
    "    tenant TEXT NOT NULL,\n"
    "    requests INTEGER NOT NULL,\n"
    "    prompt_tokens INTEGER NOT NULL,\n"
    "    cached_tokens INTEGER NOT NULL,\n"
    "    completion_tokens INTEGER NOT NULL,\n"
    "    PRIMARY KEY (day, tenant)\n"
    ") WITHOUT ROWID;\n"
    "CREATE INDEX days_by_tenant ON days (tenant, day);\n"
    "CREATE TRIGGER count_request AFTER INSERT ON requests BEGIN\n"
    "    INSERT INTO days VALUES (substr(new.time, 1, 10), new.tenant, 1, new.prompt_tokens,\n"
    "        new.cached_tokens, new.completion_tokens)\n"
    "    ON CONFLICT (day, tenant) DO UPDATE SET requests = requests + 1,\n"
    "        prompt_tokens = prompt_tokens + new.prompt_tokens,\n"
    "        cached_tokens = cached_tokens + new.cached_tokens,\n"
    "        completion_tokens = completion_tokens + new.completion_tokens;\n"
    "END;\n",

    // Failed requests leave the sums of tokens from here on. What is already summed stays.
    "ALTER TABLE days ADD COLUMN completed INTEGER NOT NULL DEFAULT 0;\n"
    "ALTER TABLE days ADD COLUMN cancelled INTEGER NOT NULL DEFAULT 0;\n"
    "ALTER TABLE days ADD COLUMN revoked INTEGER NOT NULL DEFAULT 0;\n"
    "ALTER TABLE days ADD COLUMN failed INTEGER NOT NULL DEFAULT 0;\n"
    "UPDATE days SET completed = counts.completed, cancelled = counts.cancelled,\n"
    "    revoked = counts.revoked, failed = counts.failed\n"
    "FROM " OUTCOMES_OF_FIRST " AS counts\n"
    "WHERE counts.day = days.day AND counts.tenant = days.tenant;\n"
    "CREATE TABLE budgets (\n"
    "    tenant TEXT NOT NULL PRIMARY KEY,\n"
    "    day TEXT NOT NULL, -- The latest that it has had.\n"
    "    tokens INTEGER NOT NULL -- Billed since that day began.\n"
    ") WITHOUT ROWID;\n"
    "INSERT INTO budgets\n"
    "SELECT tenant, max(day), prompt_tokens + completion_tokens FROM days GROUP BY tenant;\n"
    "DROP TRIGGER count_request;\n"
    "CREATE TRIGGER count_request AFTER INSERT ON requests BEGIN\n"
    COUNT_ROW("new", "+")
    "END;\n"
    // A commit that reported failure may have reached the disk, and its row is then made `failed`.
    "CREATE TRIGGER recount_request AFTER UPDATE OF outcome ON requests BEGIN\n"
    COUNT_ROW("old", "-")
    COUNT_ROW("new", "+")
    "END;\n",
};

const char ledger_schema_view_of_first[] =
    "CREATE TEMP VIEW days AS SELECT * FROM main.days\n"
    "LEFT JOIN " OUTCOMES_OF_FIRST " USING (day, tenant)";
// clang-format on
