#include "server/pipeline/tenant_metrics.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "server/pipeline/budget_metrics.h"

typedef enum {
    PROMPT_TOKENS,
    CACHED_TOKENS,
    OUTPUT_TOKENS,
    REFUSALS,
    DROPPED_LINES,
    RUNNING,
    WAITING,
    BLOCKS,
    PLAIN_COUNT,
} PlainName;

static const struct {
    const char *name;
    const char *type;
    const char *help;
} plain[PLAIN_COUNT] = {
    [PROMPT_TOKENS] = {"pagoda_tenant_prompt_tokens_total", "counter",
                       "Prompt tokens, computed or cached."},
    [CACHED_TOKENS] = {"pagoda_tenant_cached_tokens_total", "counter",
                       "Prompt tokens found in the prefix cache, counted as a request ends."},
    [OUTPUT_TOKENS] = {"pagoda_tenant_generation_tokens_total", "counter", "Output tokens."},
    [REFUSALS] = {"pagoda_tenant_refusals_total", "counter", "Requests answered with 429."},
    [DROPPED_LINES] = {"pagoda_tenant_log_lines_dropped_total", "counter",
                       "Its lines of the log that standard error did not take."},
    [RUNNING] = {"pagoda_tenant_requests_running", "gauge", "Requests in the batch."},
    [WAITING] = {"pagoda_tenant_requests_waiting", "gauge", "Requests in the queue."},
    [BLOCKS] = {"pagoda_tenant_kv_blocks", "gauge", "KV blocks that requests hold."},
};

// One tenant at the moment of the scrape. A family's series must stand together, so the page is
// written by family and not by tenant.
typedef struct {
    Bytes labels;
    const Tenant *tenant;
    double values[PLAIN_COUNT];
} Row;

static Row row_of(const Service *service, const Bytes *shared, const Tenant *tenant) {
    const TenantCounts *counts = &tenant->counts;
    SchedulerLoad load = engine_tenant_load(service->engine, tenant->id);
    Row row = {.tenant = tenant,
               .values = {
                   [PROMPT_TOKENS] = (double)counts->prompt_tokens,
                   [CACHED_TOKENS] = (double)counts->cached_tokens,
                   [OUTPUT_TOKENS] = (double)counts->output_tokens,
                   [REFUSALS] = (double)counts->refusals,
                   [DROPPED_LINES] = (double)log_queue_dropped_of(service->log_queue, tenant->id),
                   [RUNNING] = load.running,
                   [WAITING] = load.waiting,
                   [BLOCKS] = load.blocks_held,
               }};
    bytes_append(&row.labels, shared->data, shared->length);
    prometheus_add_label(&row.labels, "tenant", tenant->name);
    return row;
}

static void write_outcomes(const Row *rows, size_t count, Bytes *page) {
    const char *name = "pagoda_tenant_requests_total";
    prometheus_write_family(page, name, "counter", "Admitted requests that have ended, by how.");
    for (size_t i = 0; i < count; i++) {
        for (Outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++) {
            Bytes labels = {0};
            bytes_append(&labels, rows[i].labels.data, rows[i].labels.length);
            prometheus_add_label(&labels, "outcome", ledger_outcome_name(outcome));
            prometheus_write_value(page, name, &labels, (double)rows[i].tenant->outcomes[outcome]);
            bytes_free(&labels);
        }
    }
}

static void write_histograms(const Row *rows, size_t count, Bytes *page) {
    const char *name = "pagoda_tenant_time_to_first_token_seconds";
    prometheus_write_family(page, name, "histogram",
                            "From a request's arrival to its first token.");
    for (size_t i = 0; i < count; i++) {
        prometheus_write_histogram(page, name, &rows[i].labels,
                                   &rows[i].tenant->counts.first_token_time);
    }
    name = "pagoda_tenant_inter_token_latency_seconds";
    prometheus_write_family(page, name, "histogram", "From one token of a request to the next.");
    for (size_t i = 0; i < count; i++) {
        prometheus_write_histogram(page, name, &rows[i].labels, &rows[i].tenant->counts.token_gap);
    }
}

void tenant_metrics_write(const Service *service, const Bytes *labels, Bytes *page) {
    Tenant *const *tenants = NULL;
    size_t known = directory_tenants(service->tenancy.directory, &tenants);
    Row *rows = memory_allocate(known, sizeof *rows);
    size_t count = 0;
    for (size_t i = 0; i < known; i++) {
        if (tenants[i]->listed && tenants[i]->has_called) {
            rows[count++] = row_of(service, labels, tenants[i]);
        }
    }
    for (PlainName family = 0; family < PLAIN_COUNT; family++) {
        prometheus_write_family(page, plain[family].name, plain[family].type, plain[family].help);
        for (size_t i = 0; i < count; i++) {
            prometheus_write_value(page, plain[family].name, &rows[i].labels,
                                   rows[i].values[family]);
        }
    }
    write_outcomes(rows, count, page);
    write_histograms(rows, count, page);
    budget_metrics_write(service->tenancy.directory, labels, page);
    for (size_t i = 0; i < count; i++) {
        bytes_free(&rows[i].labels);
    }
    free(rows);
}
