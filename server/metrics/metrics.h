// What /metrics reports. Series that vLLM has keep its names, labels, buckets and meanings.
#pragma once

#include "engine/engine.h"
#include "server/http/http.h"
#include "server/metrics/prometheus.h"

typedef struct Metrics Metrics;

typedef struct {
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    uint64_t output_tokens;
    uint64_t refusals;
    Histogram first_token_time;
    Histogram token_gap;
} TenantCounts;

// Those of a tenant that has done nothing.
TenantCounts metrics_tenant_counts(void);

// One generation's progress. Times are from clock_seconds.
typedef struct {
    TenantCounts *tenant;
    double arrived; // The request's body.
    double submitted;
    double first_token;
    double last_token;
    int32_t prompt_tokens;
    int32_t max_tokens;
    int32_t output_tokens;
    bool repeats_prompt; // It is a later choice for a prompt whose tokens are already counted.
} Progress;

// What is read at the moment of a scrape, and not counted here.
typedef struct {
    SchedulerStats engine;
    HttpLoad http;
    int32_t generations;
    uint64_t dropped_log_lines;
    bool keys_reload_failing;
    bool spending_save_failing;
} MetricsSnapshot;

// Both arguments must outlive it.
Metrics *metrics_create(const Settings *settings, const EngineInfo *info);
void metrics_free(Metrics *metrics);

// Counts one output token, and adds it to `progress`.
void metrics_count_token(Metrics *metrics, Progress *progress, double now);
void metrics_count_end(Metrics *metrics, const Progress *progress, Finish finish,
                       GenerationUsage usage, double now);
// Once all of a prompt's choices have ended. `most_tokens` is the longest's length.
void metrics_count_choices(Metrics *metrics, int32_t choices, int32_t most_tokens);
void metrics_count_queue_refusal(Metrics *metrics);

// Those that every series has.
const Bytes *metrics_labels(const Metrics *metrics);
void metrics_write(const Metrics *metrics, const MetricsSnapshot *snapshot, Bytes *page);
