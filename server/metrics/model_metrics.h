// The series of /metrics that each model has for itself, and those of each adapter.
#pragma once

#include "engine/engine.h"
#include "server/base/token_counts.h"
#include "server/metrics/prometheus.h"

typedef struct ModelMetrics ModelMetrics;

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

// The histograms of lengths reach to `max_model_len`.
ModelMetrics *model_metrics_create(int32_t max_model_len);
ModelMetrics *model_metrics_hold(ModelMetrics *metrics);
void model_metrics_release(ModelMetrics *metrics); // It may be NULL.

void metrics_count_start(ModelMetrics *metrics, int32_t generations);
int32_t metrics_in_flight(const ModelMetrics *metrics);
// Counts one output token, and adds it to `progress`.
void metrics_count_token(ModelMetrics *metrics, Progress *progress, double now);
void metrics_count_end(ModelMetrics *metrics, const Progress *progress, Finish finish,
                       GenerationUsage usage, double now);
// Once all of a prompt's choices have ended. `most_tokens` is the longest's length.
void metrics_count_choices(ModelMetrics *metrics, int32_t choices, int32_t most_tokens);
// What the engine has counted for one version of the model, between two readings.
void metrics_count_engine(ModelMetrics *metrics, const ModelStats *before, const ModelStats *after);
// All that an adapter's own metrics count: a call that has ended.
void metrics_count_adapter(ModelMetrics *metrics, TokenCounts usage);

// One model or adapter at the moment of a scrape. A family's series must stand together, so the
// page is written by family and not by row.
typedef struct {
    Bytes labels;
    const ModelMetrics *metrics;
    bool speculates;
    bool is_on_device;
} MetricsRow;

void model_metrics_write(const MetricsRow *rows, size_t count, Bytes *page);
void model_metrics_write_host_tier(const MetricsRow *rows, size_t count, Bytes *page);
void model_metrics_write_adapters(const MetricsRow *rows, size_t count, Bytes *page);
