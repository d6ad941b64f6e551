#include "server/tenants/ledger_file.h"
#include "server/tenants/ledger_tables.h"

// clang-format off
const char ledger_schema_first[] =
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
    "END;\n";

// Earlier versions summed only by day and tenant, so their rows are summed again. GROUP BY would
// sort them all in memory.
const char ledger_schema_sum_earlier[] =
    "CREATE TEMP TABLE remaining (day, tenant, key_id, model, outcome, count, prompt, cached,\n"
    "    completion, latest, PRIMARY KEY (day, tenant, key_id, model, outcome)) WITHOUT ROWID;\n"
    "INSERT INTO remaining SELECT substr(time, 1, 10), tenant, key_id, model, outcome, 1,\n"
    "    prompt_tokens, cached_tokens, completion_tokens, time FROM requests WHERE true\n"
    "ON CONFLICT DO UPDATE SET count = count + 1, prompt = prompt + excluded.prompt,\n"
    "    cached = cached + excluded.cached, completion = completion + excluded.completion,\n"
    "    latest = max(latest, excluded.latest);\n";

// Rows may have been deleted. Those that remain divide each day's sum, and the rest of it is
// unknown. Version 1 billed failed requests, and version 2 did not: their tokens count where the
// day's sum has room for them.
#define USAGE_OF_EARLIER                                                                           \
    "WITH parts AS MATERIALIZED (\n"                                                               \
    "    SELECT day, tenant, key_id, model, outcome, count, billed * prompt AS prompt,\n"          \
    "        billed * cached AS cached, billed * completion AS completion\n"                       \
    "    FROM (SELECT *, outcome != 'failed' OR (sum(prompt) OVER whole <= prompt_tokens AND\n"    \
    "            sum(completion) OVER whole <= completion_tokens) AS billed\n"                     \
    "        FROM remaining JOIN main.days USING (day, tenant)\n"                                  \
    "        WINDOW whole AS (PARTITION BY day, tenant)))\n"                                       \
    "SELECT day, tenant, '', key_id, model, '', outcome, 0, 0, 0,\n"                               \
    "    count, prompt, cached, completion FROM parts\n"                                           \
    "UNION ALL SELECT day, tenant, '', '" LEDGER_UNKNOWN "', '" LEDGER_UNKNOWN "', '',\n"          \
    "    '" LEDGER_UNKNOWN "', 0, 0, 0, sum(count), sum(prompt), sum(cached), sum(completion)\n"   \
    "FROM (SELECT day, tenant, requests AS count, prompt_tokens AS prompt,\n"                      \
    "        cached_tokens AS cached, completion_tokens AS completion FROM main.days\n"            \
    "    UNION ALL SELECT day, tenant, -count, -prompt, -cached, -completion FROM parts)\n"        \
    "GROUP BY day, tenant HAVING sum(count) OR sum(prompt) OR sum(cached) OR sum(completion);\n"

// Earlier versions kept only the uses that made a row.
#define KEY_USES_OF_EARLIER                                                                        \
    "SELECT tenant, key_id, substr(max(latest), 1, 19) || 'Z' FROM remaining GROUP BY 1, 2;\n"

// Adds the trigger's `row` to the sums, or takes it away. A budget starts afresh only on a day
// later than any that its tenant has had, so setting the clock back renews nothing.
#define COUNT_ROW(row, sign)                                                                       \
    "    INSERT INTO daily_usage SELECT substr(" row ".time, 1, 10), " row ".tenant,\n"            \
    "        " row ".key_tenant, " row ".key_id, " row ".model, " row ".adapter,\n"                \
    "        " row ".outcome, " row ".input_price, " row ".cached_price, " row ".output_price,\n"  \
    "        " sign "1, billed * " row ".prompt_tokens, billed * " row ".cached_tokens,\n"         \
    "        billed * " row ".completion_tokens\n"                                                 \
    "    FROM (SELECT " sign "(" row ".outcome != 'failed') AS billed) WHERE true\n"               \
    "    ON CONFLICT DO UPDATE SET requests = requests + excluded.requests,\n"                     \
    "        prompt_tokens = prompt_tokens + excluded.prompt_tokens,\n"                            \
    "        cached_tokens = cached_tokens + excluded.cached_tokens,\n"                            \
    "        completion_tokens = completion_tokens + excluded.completion_tokens;\n"                \
    "    INSERT INTO budgets VALUES (" row ".tenant, substr(" row ".time, 1, 10),\n"               \
    "        " sign "(" row ".outcome != 'failed') *\n"                                            \
    "        (" row ".prompt_tokens + " row ".completion_tokens))\n"                               \
    "    ON CONFLICT (tenant) DO UPDATE SET day = max(day, excluded.day),\n"                       \
    "        tokens = excluded.tokens + tokens * (excluded.day <= day);\n"

// In two parts, since C promises no longer string.
const char *const ledger_schema_upgrade[2] = {
    "DROP TRIGGER count_request;\n"
    "DROP TRIGGER IF EXISTS recount_request;\n"
    "CREATE TABLE daily_usage (\n" LEDGER_USAGE_COLUMNS("TEXT") ") WITHOUT ROWID;\n"
    "INSERT INTO daily_usage " USAGE_OF_EARLIER
    "CREATE INDEX daily_usage_by_tenant ON daily_usage (tenant, day);\n"
    "CREATE TABLE IF NOT EXISTS budgets (\n"
    "    tenant TEXT NOT NULL PRIMARY KEY,\n"
    "    day TEXT NOT NULL, -- The latest that it has had.\n"
    "    tokens INTEGER NOT NULL -- Billed since that day began.\n"
    ") WITHOUT ROWID;\n"
    "INSERT OR IGNORE INTO budgets\n"
    "SELECT tenant, max(day), prompt_tokens + completion_tokens FROM days GROUP BY tenant;\n"
    "CREATE TABLE key_uses (\n" LEDGER_KEY_USE_COLUMNS("TEXT") ") WITHOUT ROWID;\n"
    "INSERT INTO key_uses " KEY_USES_OF_EARLIER
    "DROP TABLE remaining;\n"
    "DROP TABLE days;\n",

    "CREATE VIEW days AS SELECT day, tenant, sum(requests) AS requests,\n"
    "    sum(prompt_tokens) AS prompt_tokens, sum(cached_tokens) AS cached_tokens,\n"
    "    sum(completion_tokens) AS completion_tokens,\n"
    "    sum(requests * (outcome = 'completed')) AS completed,\n"
    "    sum(requests * (outcome = 'cancelled')) AS cancelled,\n"
    "    sum(requests * (outcome = 'revoked')) AS revoked,\n"
    "    sum(requests * (outcome = 'failed')) AS failed\n"
    "FROM daily_usage GROUP BY day, tenant;\n"
    "ALTER TABLE requests ADD COLUMN adapter TEXT NOT NULL DEFAULT '';\n"
    "ALTER TABLE requests ADD COLUMN key_tenant TEXT NOT NULL DEFAULT '';\n"
    "ALTER TABLE requests ADD COLUMN input_price INTEGER NOT NULL DEFAULT 0;\n"
    "ALTER TABLE requests ADD COLUMN cached_price INTEGER NOT NULL DEFAULT 0;\n"
    "ALTER TABLE requests ADD COLUMN output_price INTEGER NOT NULL DEFAULT 0;\n"
    "CREATE TRIGGER count_request AFTER INSERT ON requests BEGIN\n"
    COUNT_ROW("new", "+")
    "END;\n"
    // A commit that reported failure may have reached the disk, and its row is then made `failed`.
    "CREATE TRIGGER recount_request AFTER UPDATE OF outcome ON requests BEGIN\n"
    COUNT_ROW("old", "-")
    COUNT_ROW("new", "+")
    "END;\n",
};

const char ledger_schema_views_of_earlier[] =
    "CREATE TEMP VIEW daily_usage (" LEDGER_USAGE_KEY ",\n"
    "    requests, prompt_tokens, cached_tokens, completion_tokens) AS " USAGE_OF_EARLIER
    "CREATE TEMP VIEW key_uses (tenant, key_id, time) AS " KEY_USES_OF_EARLIER;
// clang-format on
