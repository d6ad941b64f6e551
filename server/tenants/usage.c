#include "server/tenants/usage.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/date.h"
#include "config/location.h"
#include "server/tenants/database.h"

enum {
    LEAST_UNMERGED_ROWS = 1024,
};

static const struct {
    const char *name;
    const char *column; // Of daily_usage.
} groups[USAGE_GROUP_COUNT] = {
    [USAGE_TENANT] = {"tenant", "tenant"},
    [USAGE_KEY] = {"key", "key_id"},
    [USAGE_MODEL] = {"model", "model"},
    [USAGE_ADAPTER] = {"adapter", "adapter"},
    [USAGE_MONTH] = {"month", "substr(day, 1, 7)"},
    [USAGE_DAY] = {"day", "day"},
    [USAGE_OUTCOME] = {"outcome", "outcome"},
};

const char *usage_group_name(UsageGroup group) {
    return groups[group].name;
}

const char *usage_sum_name(UsageSum sum) {
    static const char *const names[USAGE_OUTCOMES] = {"requests", "prompt_tokens", "cached_tokens",
                                                      "completion_tokens"};
    return sum < USAGE_OUTCOMES ? names[sum] : ledger_outcome_name((Outcome)(sum - USAGE_OUTCOMES));
}

// The query.

// Dates are compared as text, so one must be real and spelt in full.
static Status check_date(const char *date, Error *error) {
    if (date != NULL && !date_parse_day(date, &(int64_t){0})) {
        return error_set(error, STATUS_INVALID, "must be a date as YYYY-MM-DD, not '%.40s'", date);
    }
    return STATUS_OK;
}

static Status read_group(Slice name, bool *chosen, Error *error) {
    for (UsageGroup group = 0; group < USAGE_GROUP_COUNT; group++) {
        if (slice_equal(name, slice_of(groups[group].name))) {
            chosen[group] = true;
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_INVALID,
                     "takes tenant, key, model, adapter, month, day and outcome, with commas "
                     "between, not '%.*s'",
                     name.length < 40 ? (int)name.length : 40, name.data);
}

static Status read_groups(const char *text, bool *chosen, Error *error) {
    static const char between[] = ", ";
    do {
        text += strspn(text, between);
        size_t length = strcspn(text, between);
        TRY(read_group((Slice){text, length}, chosen, error));
        text += length;
    } while (text[strspn(text, between)] != '\0');
    chosen[USAGE_TENANT] |= chosen[USAGE_KEY]; // Tenants may give their keys the same ids.
    return STATUS_OK;
}

Status usage_begin(const UsageQuery *query, size_t most_rows, UsageReport *report,
                   const char **field, Error *error) {
    *report = (UsageReport){*query, .most_rows = most_rows};
    *field = "group_by";
    TRY(read_groups(query->group_by != NULL ? query->group_by : "tenant", report->groups, error));
    *field = "until";
    TRY(check_date(query->until, error));
    *field = "since";
    TRY(check_date(query->since, error));
    if (query->since != NULL && query->until != NULL && strcmp(query->since, query->until) > 0) {
        return error_set(error, STATUS_INVALID, "%s is after %s", query->since, query->until);
    }
    return STATUS_OK;
}

// The rows.

static int compare_rows(const void *left, const void *right) {
    const UsageRow *one = left;
    const UsageRow *other = right;
    return slice_compare((Slice){one->values, one->length}, (Slice){other->values, other->length});
}

// Sorts the rows, and makes one of those that have the same values.
static Status merge_rows(UsageReport *report, Error *error) {
    UsageRow *rows = report->rows.items;
    if (report->rows.count == 0) {
        return STATUS_OK;
    }
    qsort(rows, report->rows.count, sizeof *rows, compare_rows);
    UsageRow *last = rows;
    for (UsageRow *row = rows + 1; row < rows + report->rows.count; row++) {
        if (compare_rows(last, row) != 0) {
            *++last = *row;
            continue;
        }
        for (UsageSum sum = 0; sum < USAGE_SUM_COUNT; sum++) {
            last->sums[sum] += row->sums[sum];
        }
        last->cost += row->cost;
        free(row->values);
    }
    report->merged_count = report->rows.count = (size_t)(last + 1 - rows);
    if (report->rows.count > report->most_rows) {
        return error_set(error, STATUS_TOO_LARGE,
                         "the report would have over %zu rows: ask for fewer days or groups",
                         report->most_rows);
    }
    return STATUS_OK;
}

// The cells of a statement's row. The values of the report's groups follow them.
enum {
    CELL_OUTCOME = USAGE_OUTCOMES, // The sums come before it.
    CELL_INPUT_PRICE,
    CELL_CACHED_PRICE,
    CELL_OUTPUT_PRICE,
    CELL_COUNT,
};

// A database that is elsewhere adds up first, to send less. SQLite would sort all its rows for
// that.
static char *statement_of(const UsageReport *report, bool adds_up) {
    AUTO_FREE Bytes parts = {0};
    bytes_format(&parts, "outcome, input_price, cached_price, output_price");
    for (UsageGroup group = 0; group < USAGE_GROUP_COUNT; group++) {
        if (report->groups[group]) {
            bytes_format(&parts, ", %s", groups[group].column);
        }
    }
    Bytes text = {0};
    bytes_format(&text, "SELECT ");
    for (UsageSum sum = 0; sum < USAGE_OUTCOMES; sum++) {
        bytes_format(&text, adds_up ? "sum(%s), " : "%s, ", usage_sum_name(sum));
    }
    // A row that was counted again under another outcome leaves sums of nothing behind.
    bytes_format(&text,
                 "%s FROM daily_usage WHERE day BETWEEN $1 AND $2 %s AND (requests <> 0 OR "
                 "prompt_tokens <> 0 OR completion_tokens <> 0)",
                 parts.data, report->query.tenant != NULL ? "AND tenant = $3" : "");
    if (adds_up) {
        bytes_format(&text, " GROUP BY %s", parts.data);
    }
    return text.data;
}

static Status add_row(void *context, const char *const *cells, Error *error) {
    UsageReport *report = context;
    UsageRow row = {0};
    for (UsageSum sum = 0; sum < USAGE_SUM_COUNT; sum++) {
        row.sums[sum] = sum < USAGE_OUTCOMES ? database_integer(cells[sum])
                        : strcmp(cells[CELL_OUTCOME], usage_sum_name(sum)) == 0
                            ? row.sums[USAGE_REQUESTS]
                            : 0;
    }
    Price price = {database_integer(cells[CELL_INPUT_PRICE]),
                   database_integer(cells[CELL_CACHED_PRICE]),
                   database_integer(cells[CELL_OUTPUT_PRICE])};
    row.cost = money_for_tokens(price, row.sums[USAGE_PROMPT_TOKENS], row.sums[USAGE_CACHED_TOKENS],
                                row.sums[USAGE_COMPLETION_TOKENS]);
    Bytes values = {0};
    const char *const *cell = cells + CELL_COUNT;
    for (UsageGroup group = 0; group < USAGE_GROUP_COUNT; group++) {
        if (report->groups[group]) {
            bytes_append(&values, *cell, strlen(*cell) + 1);
            cell++;
        }
    }
    row.values = values.data;
    row.length = values.length;
    ARRAY_APPEND(&report->rows, row);
    return report->rows.count > 2 * report->merged_count + LEAST_UNMERGED_ROWS
               ? merge_rows(report, error)
               : STATUS_OK;
}

Status usage_add_ledger(UsageReport *report, const char *location, Error *error) {
    const UsageQuery *query = &report->query;
    AUTO(database_close) Database *database = NULL;
    TRY(database_open(location, false, &database, error));
    AUTO_FREE char *statement = statement_of(report, location_is_url(location));
    const char *parameters[] = {query->since != NULL ? query->since : "0000-01-01",
                                query->until != NULL ? query->until : "9999-12-31", query->tenant,
                                NULL};
    TRY(database_query(database, statement, parameters, add_row, report, error));
    return merge_rows(report, error);
}

void usage_free(UsageReport *report) {
    for (size_t i = 0; i < report->rows.count; i++) {
        free(report->rows.items[i].values);
    }
    free(report->rows.items);
}
