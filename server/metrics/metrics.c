#include "server/metrics/metrics.h"

#include <math.h>

#include "config/base/calendar.h"
#include "config/base/field.h"
#include "config/base/memory.h"

static const double step_bounds[] = {1,   8,    16,   32,   64,   128,   256,
                                     512, 1024, 2048, 4096, 8192, 16384, INFINITY};

Bytes metrics_labels(const char *model_name) {
    Bytes labels = {0};
    prometheus_add_label(&labels, "engine", "0");
    prometheus_add_label(&labels, "model_name", model_name);
    return labels;
}

static void write_plain(const MetricsSnapshot *snapshot, const Bytes *labels, Bytes *page) {
    const SchedulerStats *engine = &snapshot->engine;
    double kv_usage = engine->load.kv_usage;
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
        {"pagoda_engine_steps_total", "counter", (double)engine->steps, "Batches run."},
        {"pagoda_requests_in_flight", "gauge", snapshot->generations,
         "Requests admitted and not yet ended."},
        {"pagoda_queue_refusals_total", "counter", (double)snapshot->queue_refusals,
         "Requests answered with 429 because a queue was full."},
        {"pagoda_http_connections", "gauge", snapshot->http.connections, "Open connections."},
        {"pagoda_unsent_reply_bytes", "gauge", (double)snapshot->http.reply_bytes,
         "Memory of large replies that are being built, or wait for their clients."},
        {"pagoda_log_lines_dropped_total", "counter", (double)snapshot->dropped_log_lines,
         "Lines of the log that standard error did not take."},
        {"pagoda_keys_reload_failing", "gauge", snapshot->keys_reload_failing,
         "1 while the file of keys and limits cannot be read, so that an older one is in force."},
        {"pagoda_spending_save_failing", "gauge", snapshot->spending_save_failing,
         "1 while --state-dir cannot be written, so that a crash would lose spending or rows."},
        {"pagoda_database_failing", "gauge", snapshot->database_failing,
         "1 while the ledger's PostgreSQL is away, so that this replica has only its slices."},
        {"pagoda_replicas", "gauge", snapshot->replicas,
         "Servers that share the limits, this one included."},
        {"pagoda_ledger_waiting_rows", "gauge", (double)snapshot->waiting_rows,
         "This replica's rows that PostgreSQL does not have yet."},
        {"pagoda_models_reload_failing", "gauge", snapshot->models_reload_failing,
         "1 while the models file cannot be read, or something that it names has failed to load."},
        {"pagoda_models_loading", "gauge", snapshot->pending_loads,
         "Models and adapters that are being fetched or loaded, or wait to be."},
        {"pagoda_models_loaded", "gauge", snapshot->versions,
         "Models and adapters in memory, with replaced ones whose requests have not ended."},
    };
    for (size_t i = 0; i < COUNT_OF(series); i++) {
        prometheus_write_family(page, series[i].name, series[i].type, series[i].help);
        prometheus_write_value(page, series[i].name, labels, series[i].value);
    }
}

void metrics_write_cache_config(const EngineInfo *info, const Settings *settings, Bytes *page) {
    const char *name = "vllm:cache_config_info";
    prometheus_write_family(page, name, "gauge", "The KV pool's shape, in the labels.");
    Bytes labels = {0};
    bytes_format(&labels, "engine=\"0\",block_size=\"%d\",num_gpu_blocks=\"%d\"", info->block_size,
                 info->block_count);
    prometheus_add_label(&labels, "cache_dtype", info->kv_format);
    prometheus_add_label(&labels, "enable_prefix_caching",
                         settings->enable_prefix_caching ? "True" : "False");
    prometheus_write_value(page, name, &labels, 1);
    bytes_free(&labels);
}

static void write_steps(const SchedulerStats *engine, const Bytes *labels, Bytes *page) {
    const char *name = "vllm:iteration_tokens_total";
    Histogram steps = {step_bounds, .sum = (double)engine->rows};
    size_t bucket = 0;
    for (int size = 0; size < SCHEDULER_STEP_SIZES; size++) {
        bucket += 1 << size > step_bounds[bucket];
        steps.counts[bucket] += engine->steps_by_size[size];
    }
    prometheus_write_family(page, name, "histogram", "Tokens computed in a step.");
    prometheus_write_histogram(page, name, labels, &steps);
}

void metrics_write(const MetricsSnapshot *snapshot, const Bytes *labels, Bytes *page) {
    write_plain(snapshot, labels, page);
    write_steps(&snapshot->engine, labels, page);
    if (snapshot->engine.has_host_tier) {
        const char *name = "vllm:kv_offload_cpu_cache_resident_perc";
        prometheus_write_family(page, name, "gauge", "The share of the host tier that is filled.");
        prometheus_write_value(page, name, labels, snapshot->engine.host_usage);
    }
}

static void add_names(Bytes *labels, const char *label, const json_t *names) {
    AUTO_FREE Bytes list = {0};
    FOR_EACH_MEMBER(name, value, names) {
        bytes_format(&list, "%s%s", list.length > 0 ? "," : "", name);
    }
    prometheus_add_label(labels, label, bytes_slice(&list).data);
}

// Of such series a router believes the one with the highest value, which is therefore the time.
void metrics_write_lora_requests(int32_t max_loras, const json_t *running, const json_t *waiting,
                                 Bytes *page) {
    const char *name = "vllm:lora_requests_info";
    prometheus_write_family(page, name, "gauge", "The adapters that have requests, in the labels.");
    AUTO_FREE Bytes labels = {0};
    bytes_format(&labels, "max_lora=\"%d\"", max_loras);
    add_names(&labels, "running_lora_adapters", running);
    add_names(&labels, "waiting_lora_adapters", waiting);
    prometheus_write_value(page, name, &labels, calendar_seconds());
}
