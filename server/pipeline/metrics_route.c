#include "server/pipeline/metrics_route.h"

#include <stdlib.h>

#include "config/base/numbers.h"
#include "server/pipeline/job.h"
#include "server/pipeline/tenant_metrics.h"

typedef ARRAY_OF(MetricsRow) MetricsRows;

static bool is_shown(const Offer *offer, const Caller *caller) {
    return offer != NULL && offer_is_primary(offer) &&
           (caller->key.role == ROLE_ADMIN || offer_is_open_to(offer, caller_viewer(caller)));
}

// It labels the server's own series, which are the same for every reader.
static const char *first_public_name(const ModelListing *listing) {
    FOR_EACH_OFFER(offer, listing) {
        if (offer_is_primary(offer) && offer->is_public && offer->deployment->base == NULL) {
            return offer->name;
        }
    }
    return "";
}

// Also brings each version's counts up to date, since a replaced one may still be running.
static int32_t count_versions(const Catalog *catalog) {
    int32_t count = 0;
    Deployment *one;
    TAILQ_FOREACH(one, &catalog->deployments, link) {
        deployment_count(one);
        count += one->state == DEPLOYMENT_READY;
    }
    return count;
}

static MetricsSnapshot take_snapshot(const Service *service) {
    const Catalog *catalog = &service->catalog;
    const Replica *replica = service->tenancy.replica;
    ReplicaState sharing = replica != NULL ? replica_state(replica) : (ReplicaState){.count = 1};
    return (MetricsSnapshot){
        .engine = engine_stats(service->engine),
        .http = http_load(service->http),
        .generations = service->generation_count,
        .queue_refusals = service->queue_refusals,
        .dropped_log_lines = log_queue_dropped(service->log_queue),
        .keys_reload_failing = service->tenancy.watch.is_failing,
        .spending_save_failing = tenancy_is_losing_spending(&service->tenancy),
        .database_failing = sharing.is_failing,
        .replicas = sharing.count,
        .waiting_rows = sharing.waiting_rows,
        .models_reload_failing = catalog->watch.is_failing || catalog->failed != NULL,
        .pending_loads = catalog->pending_count,
        .versions = count_versions(catalog),
    };
}

// Routers take the pool's shape from one series, so it is as the first model that generates has it.
static void write_cache_config(const ModelListing *listing, Bytes *page) {
    const Offer *chosen = NULL;
    FOR_EACH_OFFER(offer, listing) {
        if (offer->is_ready &&
            (chosen == NULL || (chosen->deployment->served.info->pooler != NULL &&
                                offer->deployment->served.info->pooler == NULL))) {
            chosen = offer;
        }
    }
    if (chosen != NULL) {
        const ServedModel *model = &chosen->deployment->served;
        metrics_write_cache_config(model->info, model->settings, page);
    }
}

static MetricsRow row_of(const Deployment *deployment) {
    const ServedModel *model = &deployment->served;
    MetricsRow row = {metrics_labels(model->base_name), deployment->metrics,
                      model->settings->speculation != SPECULATION_NONE,
                      deployment->counted.is_on_device};
    if (model->adapter_name != NULL) {
        prometheus_add_label(&row.labels, "adapter", model->adapter_name);
    }
    return row;
}

static void free_rows(MetricsRows *rows) {
    for (size_t i = 0; i < rows->count; i++) {
        bytes_free(&rows->items[i].labels);
    }
    free(rows->items);
}

// A job counts as running from its first token.
static void write_lora_requests(const Service *service, const Caller *caller, int32_t max_loras,
                                Bytes *page) {
    json_auto_t *running = json_object();
    json_auto_t *waiting = json_object();
    const Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        const char *name = job->model->adapter_name;
        if (name != NULL && job->running_count > 0 &&
            is_shown(listing_get(service->catalog.listing, name), caller)) {
            bool has_begun = job->subrequests[0].progress.output_tokens > 0;
            json_object_set_new(has_begun ? running : waiting, name, json_true());
        }
    }
    metrics_write_lora_requests(max_loras, running, waiting, page);
}

static void write_models(const Service *service, const Caller *caller, Bytes *page) {
    AUTO(free_rows) MetricsRows models = {0};
    AUTO(free_rows) MetricsRows adapters = {0};
    int32_t max_loras = 0;
    FOR_EACH_OFFER(offer, service->catalog.listing) {
        if (is_shown(offer, caller)) {
            MetricsRows *rows = offer->deployment->base != NULL ? &adapters : &models;
            ARRAY_APPEND(rows, row_of(offer->deployment));
            max_loras = MAX(max_loras, offer->deployment->served.info->max_loras);
        }
    }
    model_metrics_write(models.items, models.count, page);
    if (engine_stats(service->engine).has_host_tier) {
        model_metrics_write_host_tier(models.items, models.count, page);
    }
    if (max_loras > 0) {
        model_metrics_write_adapters(adapters.items, adapters.count, page);
        write_lora_requests(service, caller, max_loras, page);
    }
}

void metrics_route_write(const Service *service, const Caller *caller, Bytes *page) {
    AUTO_FREE Bytes labels = metrics_labels(first_public_name(service->catalog.listing));
    MetricsSnapshot snapshot = take_snapshot(service);
    metrics_write(&snapshot, &labels, page);
    write_cache_config(service->catalog.listing, page);
    write_models(service, caller, page);
    if (caller->key.role == ROLE_ADMIN) {
        tenant_metrics_write(service, &labels, page);
    }
}
