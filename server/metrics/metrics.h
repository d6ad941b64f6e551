// The series of /metrics that the server has once, whatever its models. Series that vLLM has keep
// its names, labels, buckets and meanings.
#pragma once

#include "server/http/http.h"
#include "server/metrics/model_metrics.h"

// What is read at the moment of a scrape.
typedef struct {
    SchedulerStats engine;
    HttpLoad http;
    int32_t generations;
    uint64_t queue_refusals;
    uint64_t dropped_log_lines;
    bool keys_reload_failing;
    bool spending_save_failing;
    bool database_failing;
    int32_t replicas;
    int64_t waiting_rows;
    bool models_reload_failing;
    int32_t pending_loads;
    int32_t versions; // Of models and adapters, in memory.
} MetricsSnapshot;

// Those that every series has. The caller frees them.
Bytes metrics_labels(const char *model_name);
void metrics_write(const MetricsSnapshot *snapshot, const Bytes *labels, Bytes *page);
void metrics_write_cache_config(const EngineInfo *info, const Settings *settings, Bytes *page);
// Each of the two is a set of names.
void metrics_write_lora_requests(int32_t max_loras, const json_t *running, const json_t *waiting,
                                 Bytes *page);
