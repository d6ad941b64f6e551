#include "server/metrics/metrics.h"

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
static const double step_bounds[] = {1,   8,    16,   32,   64,   128,   256,
                                     512, 1024, 2048, 4096, 8192, 16384, INFINITY};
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

struct Metrics {
    const Settings *settings;
    const EngineInfo *info;
    Bytes labels; // Those that every series has.
    double length_bounds[HISTOGRAM_MAX_BOUNDS];
    Histogram histograms[HISTOGRAM_COUNT];
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    uint64_t output_tokens;
    uint64_t finishes[COUNT_OF(finish_labels)];
    uint64_t queue_refusals;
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

Metrics *metrics_create(const Settings *settings, const EngineInfo *info) {
    Metrics *metrics = memory_allocate(1, sizeof *metrics);
    metrics->settings = settings;
    metrics->info = info;
    prometheus_add_label(&metrics->labels, "engine", "0");
    prometheus_add_label(&metrics->labels, "model_name", settings->served_model_names[0]);
    fill_length_bounds(metrics->length_bounds, info->max_model_len);
    for (size_t i = 0; i < HISTOGRAM_COUNT; i++) {
        const double *bounds = histograms[i].bounds;
        metrics->histograms[i].bounds = bounds != NULL ? bounds : metrics->length_bounds;
    }
    return metrics;
}

void metrics_free(Metrics *metrics) {
    bytes_free(&metrics->labels);
    free(metrics);
}

const Bytes *metrics_labels(const Metrics *metrics) {
    return &metrics->labels;
}

TenantCounts metrics_tenant_counts(void) {
    return (TenantCounts){.first_token_time.bounds = tenant_first_token_bounds,
                          .token_gap.bounds = tenant_gap_bounds};
}

static void count_prompt(Metrics *metrics, TenantCounts *tenant, int32_t tokens) {
    metrics->prompt_tokens += (uint64_t)tokens;
    tenant->prompt_tokens += (uint64_t)tokens;
}

static void observe(Metrics *metrics, HistogramName name, double value) {
    histogram_observe(&metrics->histograms[name], value);
}

void metrics_count_token(Metrics *metrics, Progress *progress, double now) {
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
    metrics->output_tokens++;
}

void metrics_count_end(Metrics *metrics, const Progress *progress, Finish finish,
                       GenerationUsage usage, double now) {
    metrics->finishes[finish]++;
    metrics->cached_tokens += (uint64_t)usage.cached_tokens;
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

void metrics_count_choices(Metrics *metrics, int32_t choices, int32_t most_tokens) {
    observe(metrics, CHOICES, choices);
    observe(metrics, LONGEST_CHOICE, most_tokens);
}

void metrics_count_queue_refusal(Metrics *metrics) {
    metrics->queue_refusals++;
}

static void write_plain(const Metrics *metrics, const MetricsSnapshot *snapshot, Bytes *page) {
    const SchedulerStats *engine = &snapshot->engine;
    double kv_usage = (double)engine->load.blocks_held / metrics->info->block_count;
    const struct {
        const char *name;
        const char *type;
        double value;
        const char *help;
    } series[] = {
        {"vllm:num_requests_running", "gauge", engine->load.running, "Requests in the batch."},
        {"vllm:num_requests_waiting", "gauge", engine->load.waiting, "Requests in the queue."},
        {"vllm:kv_cache_usage_perc", "gauge", kv_usage,
         "The share of the KV pool that requests hold, from 0 to 1."},
        {"vllm:gpu_cache_usage_perc", "gauge", kv_usage,
         "The older name of vllm:kv_cache_usage_perc."},
        {"vllm:num_preemptions_total", "counter", (double)engine->preemptions,
         "Times that a request gave up its blocks, to be recomputed later."},
        {"vllm:prefix_cache_queries_total", "counter", (double)engine->prefix_queried_tokens,
         "Prompt tokens looked for in the prefix cache."},
        {"vllm:prefix_cache_hits_total", "counter", (double)engine->prefix_hit_tokens,
         "Prompt tokens found in the prefix cache."},
        {"vllm:prompt_tokens_total", "counter", (double)metrics->prompt_tokens,
         "Prompt tokens, computed or cached."},
        {"vllm:prompt_tokens_cached_total", "counter", (double)metrics->cached_tokens,
         "Prompt tokens that came from the prefix cache, counted as a request ends."},
        {"vllm:generation_tokens_total", "counter", (double)metrics->output_tokens,
         "Output tokens."},
        {"pagoda_engine_steps_total", "counter", (double)engine->steps, "Batches run."},
        {"pagoda_requests_in_flight", "gauge", snapshot->generations,
         "Requests admitted and not yet ended."},
        {"pagoda_queue_refusals_total", "counter", (double)metrics->queue_refusals,
         "Requests answered with 429 because a queue was full."},
        {"pagoda_http_connections", "gauge", snapshot->http.connections, "Open connections."},
        {"pagoda_unsent_reply_bytes", "gauge", (double)snapshot->http.reply_bytes,
         "Memory of large replies that are being built, or wait for their clients."},
        {"pagoda_log_lines_dropped_total", "counter", (double)snapshot->dropped_log_lines,
         "Lines of the log that standard error did not take."},
        {"pagoda_keys_reload_failing", "gauge", snapshot->keys_reload_failing,
         "1 while the file of keys and limits cannot be read, so that an older one is in force."},
        {"pagoda_spending_save_failing", "gauge", snapshot->spending_save_failing,
         "1 while the day's spending cannot be saved, so that a restart would lose it."},
    };
    for (size_t i = 0; i < COUNT_OF(series); i++) {
        prometheus_write_family(page, series[i].name, series[i].type, series[i].help);
        prometheus_write_value(page, series[i].name, &metrics->labels, series[i].value);
    }
}

static void write_counter(const Metrics *metrics, Bytes *page, const char *name, uint64_t value,
                          const char *help) {
    prometheus_write_family(page, name, "counter", help);
    prometheus_write_value(page, name, &metrics->labels, (double)value);
}

static void write_speculation(const Metrics *metrics, const SchedulerStats *engine, Bytes *page) {
    const char *name = "vllm:spec_decode_num_accepted_tokens_per_pos_total";
    prometheus_write_family(page, name, "counter", "Right guesses, by their place in a draft.");
    uint64_t accepted = 0;
    for (int32_t position = 0; position < NGRAM_MAX_DRAFT_TOKENS; position++) {
        Bytes labels = {0};
        bytes_format(&labels, "%s,position=\"%d\"", metrics->labels.data, position);
        prometheus_write_value(page, name, &labels, (double)engine->accepted_at[position]);
        bytes_free(&labels);
        accepted += engine->accepted_at[position];
    }
    write_counter(metrics, page, "vllm:spec_decode_num_drafts_total", engine->drafts,
                  "Times that a step checked guesses for a request.");
    write_counter(metrics, page, "vllm:spec_decode_num_draft_tokens_total", engine->draft_tokens,
                  "Tokens guessed.");
    write_counter(metrics, page, "vllm:spec_decode_num_accepted_tokens_total", accepted,
                  "Tokens guessed right.");
}

static void write_finishes(const Metrics *metrics, Bytes *page) {
    const char *name = "vllm:request_success_total";
    prometheus_write_family(page, name, "counter", "Requests that have ended, by how.");
    for (size_t finish = FINISH_STOP; finish < COUNT_OF(finish_labels); finish++) {
        Bytes labels = {0};
        bytes_format(&labels, "%s,finished_reason=\"%s\"", metrics->labels.data,
                     finish_labels[finish]);
        prometheus_write_value(page, name, &labels, (double)metrics->finishes[finish]);
        bytes_free(&labels);
    }
}

static void write_cache_config(const Metrics *metrics, Bytes *page) {
    const char *name = "vllm:cache_config_info";
    prometheus_write_family(page, name, "gauge", "The KV pool's shape, in the labels.");
    Bytes labels = {0};
    bytes_format(&labels, "engine=\"0\",block_size=\"%d\",num_gpu_blocks=\"%d\"",
                 metrics->info->block_size, metrics->info->block_count);
    prometheus_add_label(&labels, "cache_dtype", metrics->info->kv_format);
    prometheus_add_label(&labels, "enable_prefix_caching",
                         metrics->settings->enable_prefix_caching ? "True" : "False");
    prometheus_write_value(page, name, &labels, 1);
    bytes_free(&labels);
}

static void write_steps(const Metrics *metrics, const SchedulerStats *engine, Bytes *page) {
    const char *name = "vllm:iteration_tokens_total";
    Histogram steps = {step_bounds, .sum = (double)engine->rows};
    size_t bucket = 0;
    for (int size = 0; size < SCHEDULER_STEP_SIZES; size++) {
        bucket += 1 << size > step_bounds[bucket];
        steps.counts[bucket] += engine->steps_by_size[size];
    }
    prometheus_write_family(page, name, "histogram", "Tokens computed in a step.");
    prometheus_write_histogram(page, name, &metrics->labels, &steps);
}

void metrics_write(const Metrics *metrics, const MetricsSnapshot *snapshot, Bytes *page) {
    write_plain(metrics, snapshot, page);
    if (metrics->settings->speculation != SPECULATION_NONE) {
        write_speculation(metrics, &snapshot->engine, page);
    }
    write_finishes(metrics, page);
    write_cache_config(metrics, page);
    write_steps(metrics, &snapshot->engine, page);
    for (size_t i = 0; i < HISTOGRAM_COUNT; i++) {
        prometheus_write_family(page, histograms[i].name, "histogram", histograms[i].help);
        prometheus_write_histogram(page, histograms[i].name, &metrics->labels,
                                   &metrics->histograms[i]);
    }
}
