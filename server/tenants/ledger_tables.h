// The tables that reports read, in SQL that every kind of database understands. `text` is the
// database's type for text that sorts by its bytes.
#pragma once

// What stands for the key, model and outcome of requests whose rows an earlier version had lost.
#define LEDGER_UNKNOWN "unknown"

// Requests that agree in all of these are summed together. No cost is stored, since a sum of costs
// could pass 64 bits: a report multiplies the sums of tokens by their prices.
#define LEDGER_USAGE_KEY                                                                           \
    "day, tenant, key_tenant, key_id, model, adapter, outcome, "                                   \
    "input_price, cached_price, output_price"

// Reports read these sums, so their time does not grow with the requests.
#define LEDGER_USAGE_COLUMNS(text)                                                                 \
    "    day " text " NOT NULL, -- In UTC: 2026-01-31\n"                                           \
    "    tenant " text " NOT NULL,\n"                                                              \
    "    key_tenant " text " NOT NULL,\n"                                                          \
    "    key_id " text " NOT NULL,\n"                                                              \
    "    model " text " NOT NULL,\n"                                                               \
    "    adapter " text " NOT NULL,\n"                                                             \
    "    outcome " text " NOT NULL,\n"                                                             \
    "    input_price BIGINT NOT NULL, -- In millionths, for a million tokens.\n"                   \
    "    cached_price BIGINT NOT NULL,\n"                                                          \
    "    output_price BIGINT NOT NULL,\n"                                                          \
    "    requests BIGINT NOT NULL,\n"                                                              \
    "    prompt_tokens BIGINT NOT NULL, -- Those that are billed, as are the next two.\n"          \
    "    cached_tokens BIGINT NOT NULL,\n"                                                         \
    "    completion_tokens BIGINT NOT NULL,\n"                                                     \
    "    PRIMARY KEY (" LEDGER_USAGE_KEY ")\n"

// Of the table `key_uses`.
#define LEDGER_KEY_USE_COLUMNS(text)                                                               \
    "    tenant " text " NOT NULL, -- Whose key it is.\n"                                          \
    "    key_id " text " NOT NULL,\n"                                                              \
    "    time " text " NOT NULL, -- Of its last use, in UTC: 2026-01-31T23:59:59Z\n"               \
    "    PRIMARY KEY (tenant, key_id)\n"
