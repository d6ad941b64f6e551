#include "server/metrics/model_metrics.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/memory.h"

static const double first_token_bounds[] = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08,    0.1,
                                            0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,     10,
                                            20,    40,    80,   160,  640,  2560, INFINITY};
static const double gap_bounds[] = {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                                    0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80,  INFINITY};
// Fewer, since each is a series for every tenant.
static const double tenant_first_token_bounds[] = {0.04, 0.1, 0.25, 0.5, 1, 2.5, 10, 40, INFINITY};
static const double tenant_gap_bounds[] = {0.01, 0.025, 0.05, 0.075, 0.1, 0.2, 1, INFINITY};
static const double choices_bounds[] = {1, 2, 5, 10, 20, INFINITY};
static const double request_bounds[] = {0.3, 0.5, 0.8, 1,    1.5,  2,       2.5, 5,
                                        10,  15,  20,  30,   40,   50,      60,  120,
                                        240, 480, 960, 1920, 7680, INFINITY};

typedef enum {
    FIRST_TOKEN_TIME,
    TOKEN_GAP,
    MEAN_TOKEN_GAP,
    REQUEST_TIME,
    QUEUE_TIME,
    INFERENCE_TIME,
    PREFILL_TIME,
    DECODE_TIME,
    PROMPT_LENGTH,
    COMPUTED_LENGTH,
    OUTPUT_LENGTH,
    ALLOWED_LENGTH,
    LONGEST_CHOICE,
    CHOICES,
    HISTOGRAM_COUNT,
} HistogramName;

static const struct {
    const char *name;
    const double *bounds; // NULL for those of a length, which depend on the context's.
    const char *help;
} histograms[HISTOGRAM_COUNT] = {
    [FIRST_TOKEN_TIME] = {"vllm:time_to_first_token_seconds", first_token_bounds,
                          "From a request's arrival to its first token."},
    [TOKEN_GAP] = {"vllm:inter_token_latency_seconds", gap_bounds,
                   "From one token of a request to the next."},
    [MEAN_TOKEN_GAP] = {"vllm:request_time_per_output_token_seconds", gap_bounds,
                        "A request's mean time from one token to the next."},
    [REQUEST_TIME] = {"vllm:e2e_request_latency_seconds", request_bounds,
                      "From a request's arrival to its end."},
    [QUEUE_TIME] = {"vllm:request_queue_time_seconds", request_bounds,
                    "From joining the queue to first being scheduled."},
    [INFERENCE_TIME] = {"vllm:request_inference_time_seconds", request_bounds,
                        "From first being scheduled to the last token."},
    [PREFILL_TIME] = {"vllm:request_prefill_time_seconds", request_bounds,
                      "From first being scheduled to the first token."},
    [DECODE_TIME] = {"vllm:request_decode_time_seconds", request_bounds,
                     "From the first token to the last."},
    [PROMPT_LENGTH] = {"vllm:request_prompt_tokens", NULL, "Tokens in a request's prompt."},
    [OUTPUT_LENGTH] = {"vllm:request_generation_tokens", NULL, "Tokens in a request's output."},
    [COMPUTED_LENGTH] = {"vllm:request_prefill_kv_computed_tokens", NULL,
                         "Tokens of a request's prompt that were not in the prefix cache."},
    [ALLOWED_LENGTH] = {"vllm:request_params_max_tokens", NULL,
                        "The most tokens that a request could have had as output."},
    [LONGEST_CHOICE] = {"vllm:request_max_num_generation_tokens", NULL,
                        "Tokens in the longest of a prompt's choices."},
    [CHOICES] = {"vllm:request_params_n", choices_bounds, "Choices for a prompt."},
};

static const char *const finish_labels[] = {
    [FINISH_STOP] = "stop",
    [FINISH_LENGTH] = "length",
    [FINISH_CANCELLED] = "abort",
    [FINISH_FAILED] = "error",
};

typedef enum {
    PROMPT_TOKENS,
    CACHED_TOKENS,
    OUTPUT_TOKENS,
    PREEMPTIONS,
    PREFIX_QUERIES,
    PREFIX_HITS,
    HOST_QUERIES,
    HOST_HITS,
    STORED_BYTES,
    STORE_SECONDS,
    RESTORED_BYTES,
    RESTORE_SECONDS,
    IN_FLIGHT,
    DEVICE_SECONDS,
    FETCHES,
    DRAFTS,
    DRAFT_TOKENS,
    ACCEPTED_TOKENS,
    CALLS,
    VALUE_COUNT,
} ModelValue;

typedef struct {
    ModelValue value;
    const char *name;
    const char *type;
    const char *help;
} ModelFamily;

static const ModelFamily model_families[] = {
    {PREEMPTIONS, "vllm:num_preemptions_total", "counter",
     "Times that a request gave up its blocks, to be recomputed later."},
    {PREFIX_QUERIES, "vllm:prefix_cache_queries_total", "counter",
     "Prompt tokens looked for in the prefix cache."},
    {PREFIX_HITS, "vllm:prefix_cache_hits_total", "counter",
     "Prompt tokens found in the prefix cache."},
    {PROMPT_TOKENS, "vllm:prompt_tokens_total", "counter", "Prompt tokens, computed or cached."},
    {CACHED_TOKENS, "vllm:prompt_tokens_cached_total", "counter",
     "Prompt tokens that came from the prefix cache, counted as a request ends."},
    {OUTPUT_TOKENS, "vllm:generation_tokens_total", "counter", "Output tokens."},
    {IN_FLIGHT, "pagoda_model_requests_in_flight", "gauge",
     "The model's requests that are admitted and have not ended."},
    {DEVICE_SECONDS, "pagoda_model_device_seconds_total", "counter",
     "The time that the model's steps have taken."},
    {FETCHES, "pagoda_model_swaps_total", "counter",
     "Times that the model's weights came back from the host's memory."},
};

static const ModelFamily host_tier_families[] = {
    {HOST_QUERIES, "vllm:external_prefix_cache_queries_total", "counter",
     "Prompt tokens that the device lacked, and that were looked for on the host."},
    {HOST_HITS, "vllm:external_prefix_cache_hits_total", "counter",
     "Prompt tokens found on the host."},
    {STORED_BYTES, "vllm:kv_offload_store_bytes_total", "counter", "Bytes copied to the host."},
    {STORE_SECONDS, "vllm:kv_offload_store_time_total", "counter", "Seconds spent on that."},
    {RESTORED_BYTES, "vllm:kv_offload_load_bytes_total", "counter", "Bytes copied from the host."},
    {RESTORE_SECONDS, "vllm:kv_offload_load_time_total", "counter", "Seconds spent on that."},
};

static const ModelFamily speculation_families[] = {
    {DRAFTS, "vllm:spec_decode_num_drafts_total", "counter",
     "Times that a step checked guesses for a request."},
    {DRAFT_TOKENS, "vllm:spec_decode_num_draft_tokens_total", "counter", "Tokens guessed."},
    {ACCEPTED_TOKENS, "vllm:spec_decode_num_accepted_tokens_total", "counter",
     "Tokens guessed right."},
};

static const ModelFamily adapter_families[] = {
    {CALLS, "pagoda_adapter_requests_total", "counter", "Admitted calls that have ended."},
    {PROMPT_TOKENS, "pagoda_adapter_prompt_tokens_total", "counter", "Their prompt tokens."},
    {OUTPUT_TOKENS, "pagoda_adapter_generation_tokens_total", "counter", "Their output tokens."},
};

struct ModelMetrics {
    int32_t holders;
    double length_bounds[HISTOGRAM_MAX_BOUNDS];
    Histogram histograms[HISTOGRAM_COUNT];
    double values[VALUE_COUNT];
    uint64_t finishes[COUNT_OF(finish_labels)];
    uint64_t accepted_at[NGRAM_MAX_DRAFT_TOKENS];
};

// 1, 2, 5, 10, 20, 50 and so on. Any 32-bit `most` needs at most 30 of them.
static void fill_length_bounds(double *bounds, int32_t most) {
    static const double steps[] = {2, 2.5, 2};
    size_t count = 0;
    double bound = 1;
    while (bound <= most) {
        bounds[count] = bound;
        bound *= steps[count++ % COUNT_OF(steps)];
    }
    bounds[count] = INFINITY;
}

ModelMetrics *model_metrics_create(int32_t max_model_len) {
    ModelMetrics *metrics = memory_allocate(1, sizeof *metrics);
    fill_length_bounds(metrics->length_bounds, max_model_len);
    for (size_t i = 0; i < HISTOGRAM_COUNT; i++) {
        const double *bounds = histograms[i].bounds;
        metrics->histograms[i].bounds = bounds != NULL ? bounds : metrics->length_bounds;
    }
    return model_metrics_hold(metrics);
}

ModelMetrics *model_metrics_hold(ModelMetrics *metrics) {
    metrics->holders++;
    return metrics;
}

void model_metrics_release(ModelMetrics *metrics) {
    if (metrics != NULL && --metrics->holders == 0) {
        free(metrics);
    }
}

TenantCounts metrics_tenant_counts(void) {
    return (TenantCounts){.first_token_time.bounds = tenant_first_token_bounds,
                          .token_gap.bounds = tenant_gap_bounds};
}

static void count_prompt(ModelMetrics *metrics, TenantCounts *tenant, int32_t tokens) {
    metrics->values[PROMPT_TOKENS] += tokens;
    tenant->prompt_tokens += (uint64_t)tokens;
}

static void observe(ModelMetrics *metrics, HistogramName name, double value) {
    histogram_observe(&metrics->histograms[name], value);
}

void metrics_count_start(ModelMetrics *metrics, int32_t generations) {
    metrics->values[IN_FLIGHT] += generations;
}

int32_t metrics_in_flight(const ModelMetrics *metrics) {
    return (int32_t)metrics->values[IN_FLIGHT];
}

void metrics_count_token(ModelMetrics *metrics, Progress *progress, double now) {
    if (progress->output_tokens == 0) {
        progress->first_token = now;
        count_prompt(metrics, progress->tenant,
                     progress->repeats_prompt ? 0 : progress->prompt_tokens);
        observe(metrics, FIRST_TOKEN_TIME, now - progress->arrived);
        histogram_observe(&progress->tenant->first_token_time, now - progress->arrived);
    } else {
        observe(metrics, TOKEN_GAP, now - progress->last_token);
        histogram_observe(&progress->tenant->token_gap, now - progress->last_token);
    }
    progress->last_token = now;
    progress->output_tokens++;
    progress->tenant->output_tokens++;
    metrics->values[OUTPUT_TOKENS]++;
}

void metrics_count_end(ModelMetrics *metrics, const Progress *progress, Finish finish,
                       GenerationUsage usage, double now) {
    metrics->finishes[finish]++;
    metrics->values[IN_FLIGHT]--;
    metrics->values[CACHED_TOKENS] += usage.cached_tokens;
    progress->tenant->cached_tokens += (uint64_t)usage.cached_tokens;
    observe(metrics, REQUEST_TIME, now - progress->arrived);
    observe(metrics, QUEUE_TIME, usage.queue_seconds);
    observe(metrics, PROMPT_LENGTH, progress->prompt_tokens);
    observe(metrics, COMPUTED_LENGTH, usage.prompt_tokens - usage.cached_tokens);
    observe(metrics, ALLOWED_LENGTH, progress->max_tokens);
    observe(metrics, OUTPUT_LENGTH, progress->output_tokens);
    if (progress->output_tokens == 0) {
        count_prompt(metrics, progress->tenant, usage.prompt_tokens);
        return;
    }
    double scheduled = progress->submitted + usage.queue_seconds;
    double decode = progress->last_token - progress->first_token;
    observe(metrics, INFERENCE_TIME, progress->last_token - scheduled);
    observe(metrics, PREFILL_TIME, progress->first_token - scheduled);
    observe(metrics, DECODE_TIME, decode);
    if (progress->output_tokens > 1) {
        observe(metrics, MEAN_TOKEN_GAP, decode / (progress->output_tokens - 1));
    }
}

void metrics_count_choices(ModelMetrics *metrics, int32_t choices, int32_t most_tokens) {
    observe(metrics, CHOICES, choices);
    observe(metrics, LONGEST_CHOICE, most_tokens);
}

void metrics_count_engine(ModelMetrics *metrics, const ModelStats *before,
                          const ModelStats *after) {
    const SchedulerStats *was = &before->scheduler;
    const SchedulerStats *is = &after->scheduler;
    double *values = metrics->values;
    values[DEVICE_SECONDS] += after->device_seconds - before->device_seconds;
    values[FETCHES] += (double)(after->fetches - before->fetches);
    values[PREEMPTIONS] += (double)(is->preemptions - was->preemptions);
    values[PREFIX_QUERIES] += (double)(is->prefix_queried_tokens - was->prefix_queried_tokens);
    values[PREFIX_HITS] += (double)(is->prefix_hit_tokens - was->prefix_hit_tokens);
    values[HOST_QUERIES] += (double)(is->host_queried_tokens - was->host_queried_tokens);
    values[HOST_HITS] += (double)(is->host_hit_tokens - was->host_hit_tokens);
    values[STORED_BYTES] += (double)(is->stored.bytes - was->stored.bytes);
    values[STORE_SECONDS] += is->stored.seconds - was->stored.seconds;
    values[RESTORED_BYTES] += (double)(is->restored.bytes - was->restored.bytes);
    values[RESTORE_SECONDS] += is->restored.seconds - was->restored.seconds;
    values[DRAFTS] += (double)(is->drafts - was->drafts);
    values[DRAFT_TOKENS] += (double)(is->draft_tokens - was->draft_tokens);
    for (int32_t position = 0; position < NGRAM_MAX_DRAFT_TOKENS; position++) {
        uint64_t accepted = is->accepted_at[position] - was->accepted_at[position];
        metrics->accepted_at[position] += accepted;
        values[ACCEPTED_TOKENS] += (double)accepted;
    }
}

void metrics_count_adapter(ModelMetrics *metrics, TokenCounts usage) {
    metrics->values[CALLS]++;
    metrics->values[PROMPT_TOKENS] += (double)usage.prompt;
    metrics->values[OUTPUT_TOKENS] += (double)usage.completion;
}

static void write_families(const ModelFamily *families, size_t family_count, const MetricsRow *rows,
                           size_t count, Bytes *page) {
    for (const ModelFamily *family = families; family < families + family_count; family++) {
        prometheus_write_family(page, family->name, family->type, family->help);
        for (size_t i = 0; i < count; i++) {
            prometheus_write_value(page, family->name, &rows[i].labels,
                                   rows[i].metrics->values[family->value]);
        }
    }
}

static void write_speculation(const MetricsRow *all_rows, size_t all_count, Bytes *page) {
    AUTO_FREE ARRAY_OF(MetricsRow) rows = {0};
    for (size_t i = 0; i < all_count; i++) {
        if (all_rows[i].speculates) {
            ARRAY_APPEND(&rows, all_rows[i]);
        }
    }
    if (rows.count == 0) {
        return;
    }
    const char *name = "vllm:spec_decode_num_accepted_tokens_per_pos_total";
    prometheus_write_family(page, name, "counter", "Right guesses, by their place in a draft.");
    for (const MetricsRow *row = rows.items; row < rows.items + rows.count; row++) {
        for (int32_t position = 0; position < NGRAM_MAX_DRAFT_TOKENS; position++) {
            AUTO_FREE Bytes labels = {0};
            bytes_format(&labels, "%s,position=\"%d\"", row->labels.data, position);
            prometheus_write_value(page, name, &labels,
                                   (double)row->metrics->accepted_at[position]);
        }
    }
    write_families(speculation_families, COUNT_OF(speculation_families), rows.items, rows.count,
                   page);
}

static void write_finishes(const MetricsRow *rows, size_t count, Bytes *page) {
    const char *name = "vllm:request_success_total";
    prometheus_write_family(page, name, "counter", "Requests that have ended, by how.");
    for (size_t i = 0; i < count; i++) {
        for (size_t finish = FINISH_STOP; finish < COUNT_OF(finish_labels); finish++) {
            AUTO_FREE Bytes labels = {0};
            bytes_format(&labels, "%s,finished_reason=\"%s\"", rows[i].labels.data,
                         finish_labels[finish]);
            prometheus_write_value(page, name, &labels, (double)rows[i].metrics->finishes[finish]);
        }
    }
}

static void write_places(const MetricsRow *rows, size_t count, Bytes *page) {
    const char *name = "pagoda_model_on_device";
    prometheus_write_family(page, name, "gauge", "0 while the model waits in the host's memory.");
    for (size_t i = 0; i < count; i++) {
        prometheus_write_value(page, name, &rows[i].labels, rows[i].is_on_device);
    }
}

void model_metrics_write(const MetricsRow *rows, size_t count, Bytes *page) {
    write_families(model_families, COUNT_OF(model_families), rows, count, page);
    write_speculation(rows, count, page);
    write_finishes(rows, count, page);
    write_places(rows, count, page);
    for (HistogramName which = 0; which < HISTOGRAM_COUNT; which++) {
        prometheus_write_family(page, histograms[which].name, "histogram", histograms[which].help);
        for (size_t i = 0; i < count; i++) {
            prometheus_write_histogram(page, histograms[which].name, &rows[i].labels,
                                       &rows[i].metrics->histograms[which]);
        }
    }
}

void model_metrics_write_host_tier(const MetricsRow *rows, size_t count, Bytes *page) {
    write_families(host_tier_families, COUNT_OF(host_tier_families), rows, count, page);
}

void model_metrics_write_adapters(const MetricsRow *rows, size_t count, Bytes *page) {
    write_families(adapter_families, COUNT_OF(adapter_families), rows, count, page);
}
