#include "server/catalog/catalog.h"

#include <string.h>

#include "config/adapters.h"
#include "config/base/field.h"
#include "config/base/numbers.h"

// What is wanted.

static Deployment *keep(Catalog *catalog, Deployment *deployment) {
    TAILQ_INSERT_TAIL(&catalog->deployments, deployment, link);
    return deployment;
}

// One that failed is not found, so that it is tried again.
static Deployment *find_same(Catalog *catalog, const char *name, const Deployment *base,
                             const json_t *recipe) {
    Deployment *one;
    TAILQ_FOREACH_REVERSE(one, &catalog->deployments, Deployments, link) {
        if (one->base == base && one->state != DEPLOYMENT_FAILED && strcmp(one->name, name) == 0 &&
            json_equal(one->recipe, recipe)) {
            return one;
        }
    }
    return NULL;
}

static Deployment *obtain_adapter(Catalog *catalog, Deployment *base, const char *name,
                                  json_t *recipe) {
    Deployment *same = find_same(catalog, name, base, recipe);
    return same != NULL ? same : keep(catalog, deployment_of_adapter(base, recipe));
}

static void want_entry(Catalog *catalog, ModelEntry *entry, ModelListing *wanted) {
    const Settings *settings = &entry->settings;
    deployment_complete_recipe(entry);
    Deployment *model = find_same(catalog, settings->served_model_names[0], NULL, entry->recipe);
    if (model == NULL) {
        model = keep(catalog, deployment_of_model(entry));
        settings = &model->settings;
    }
    for (const char *const *name = settings->served_model_names; *name != NULL; name++) {
        listing_put(wanted, (Offer){*name, .deployment = model});
    }
    FOR_EACH_MEMBER(name, adapter, settings->adapters) {
        json_auto_t *recipe =
            deployment_adapter_recipe(name, json_string_value(field_get(adapter, "path")));
        listing_put(wanted, (Offer){name, json_string_value(field_get(adapter, "tenant")),
                                    .deployment = obtain_adapter(catalog, model, name, recipe)});
    }
}

// An adapter that came by the route follows its model to each new version, unless the file takes
// its name.
static void want_added(Catalog *catalog, Offer offer, ModelListing *wanted) {
    const Offer *model = listing_get(wanted, offer.deployment->base->name);
    if (model != NULL && model->deployment->base == NULL &&
        model->deployment->settings.enable_lora && listing_get(wanted, offer.name) == NULL) {
        offer.deployment =
            obtain_adapter(catalog, model->deployment, offer.name, offer.deployment->recipe);
        listing_put(wanted, offer);
    }
}

static Status read_wanted(void *context, Error *error) {
    Catalog *catalog = context;
    AUTO(models_free) ModelEntries entries = {0};
    TRY(models_read(catalog->settings, &entries, error));
    ModelListing *wanted = listing_create();
    for (size_t i = 0; i < entries.count; i++) {
        want_entry(catalog, &entries.items[i], wanted);
    }
    FOR_EACH_OFFER(offer, catalog->wanted) {
        if (offer->is_added) {
            want_added(catalog, *offer, wanted);
        }
    }
    listing_release(catalog->wanted);
    catalog->wanted = wanted;
    return STATUS_OK;
}

// What is in force.

static bool is_open_to_all(const Catalog *catalog, const Offer *offer) {
    Tenant *const *tenants;
    size_t count = directory_tenants(catalog->directory, &tenants);
    bool is_open = offer->tenant == NULL;
    for (size_t i = 0; is_open && i < count; i++) {
        is_open = !tenants[i]->listed ||
                  offer_is_open_to(offer, (Viewer){tenants[i]->name, tenants[i]->models});
    }
    return is_open;
}

// A model comes before its other names, which spares asking every tenant of each.
static void survey_listing(Catalog *catalog) {
    catalog->sequence_count = 0;
    const Deployment *public_model = NULL;
    FOR_EACH_OFFER(offer, catalog->listing) {
        const Deployment *model = deployment_model(offer->deployment);
        offer->is_public =
            model == public_model ? offer->tenant == NULL : is_open_to_all(catalog, offer);
        if (offer_is_primary(offer) && offer->deployment == model) {
            public_model = offer->is_public ? model : NULL;
            catalog->sequence_count += model->served.info->max_num_seqs;
        }
    }
}

static void survey_wanted(Catalog *catalog) {
    catalog->pending_count = 0;
    catalog->failed = NULL;
    FOR_EACH_OFFER(offer, catalog->wanted) {
        const Deployment *deployment = offer->deployment;
        catalog->pending_count +=
            !deployment_is_settled(deployment) && strcmp(offer->name, deployment->name) == 0;
        if (deployment->state == DEPLOYMENT_FAILED && catalog->failed == NULL) {
            catalog->failed = deployment;
        }
    }
}

// Requests wait while a model's weights load, so that the old ones can finish. They do not wait for
// a download if there is an older version to serve them.
static void put_wanted(const Catalog *catalog, ModelListing *listing, Offer offer) {
    const Deployment *next = offer.deployment;
    const Offer *older = listing_get(listing, offer.name);
    offer.is_ready = next->state == DEPLOYMENT_READY;
    if (!offer.is_ready && older != NULL) {
        offer = *older;
        bool is_changing = next->state == DEPLOYMENT_LOADING && next->base == NULL;
        offer.next_load = is_changing ? catalog->load_count : 0;
    }
    if (next->state != DEPLOYMENT_FAILED) {
        listing_put(listing, offer);
    }
}

static void publish(Catalog *catalog) {
    survey_wanted(catalog);
    bool is_whole = catalog->pending_count == 0 && catalog->failed == NULL;
    ModelListing *listing = listing_create();
    FOR_EACH_OFFER(offer, catalog->listing) {
        Offer kept = *offer;
        kept.next_load = 0;
        if (!is_whole && kept.is_ready) {
            listing_put(listing, kept);
        }
    }
    FOR_EACH_OFFER(offer, catalog->wanted) {
        put_wanted(catalog, listing, *offer);
    }
    listing_release(catalog->listing);
    catalog->listing = listing;
    survey_listing(catalog);
    catalog->is_starting = catalog->is_starting && !is_whole;
}

// Loading and unloading.

static const char *noun_of(const Deployment *deployment) {
    return deployment->base != NULL ? "adapter" : "model";
}

// The engine's own lines do not say which model they are about.
static void announce(const Catalog *catalog, const Deployment *deployment, const char *news) {
    if (catalog->settings->models != NULL || deployment->base != NULL) {
        log_info(&catalog->settings->log, "%s '%s' %s", noun_of(deployment), deployment->name,
                 news);
    }
}

// An adapter that the route could not load is no longer wanted, and any that it was to replace is.
static void end_trial(Catalog *catalog, const Deployment *deployment) {
    const Offer *offer = listing_get(catalog->wanted, deployment->name);
    if (offer == NULL || offer->deployment != deployment || !offer->is_on_trial) {
        return;
    }
    const Offer *older = listing_get(catalog->listing, deployment->name);
    if (deployment->state == DEPLOYMENT_READY) {
        Offer passed = *offer;
        passed.is_on_trial = false;
        listing_put(catalog->wanted, passed);
    } else if (older != NULL && older->is_ready) {
        listing_put(catalog->wanted, *older);
    } else {
        catalog->wanted = listing_without(catalog->wanted, deployment->name);
    }
}

static void fail(Catalog *catalog, Deployment *deployment) {
    deployment->state = DEPLOYMENT_FAILED;
    deployment_unload(deployment);
    if (!catalog->is_starting) {
        log_error(&catalog->settings->log, "%s '%s' did not load, so what was serving stays: %s",
                  noun_of(deployment), deployment->name, deployment->error.message);
    }
    end_trial(catalog, deployment);
}

static ModelMetrics *metrics_for(const Catalog *catalog, const Deployment *deployment) {
    const Offer *older = listing_get(catalog->listing, deployment->name);
    if (older != NULL && offer_is_primary(older) &&
        (older->deployment->base == NULL) == (deployment->base == NULL)) {
        return model_metrics_hold(older->deployment->metrics);
    }
    return model_metrics_create(deployment->served.info->max_model_len);
}

// A model whose entry has changed again serves until the next has loaded. Otherwise a file that
// changes faster than it loads would never take effect.
static void stand_in(Catalog *catalog, Deployment *model) {
    ModelListing *listing = listing_create();
    FOR_EACH_OFFER(offer, catalog->listing) {
        listing_put(listing, *offer);
    }
    FOR_EACH_OFFER(offer, catalog->wanted) {
        const Deployment *next = offer->deployment;
        if (next->base == NULL && !deployment_is_settled(next) &&
            strcmp(next->name, model->name) == 0) {
            listing_put(listing, (Offer){offer->name, .deployment = model, .is_ready = true});
        }
    }
    listing_release(catalog->listing);
    catalog->listing = listing;
}

static void succeed(Catalog *catalog, Deployment *deployment) {
    deployment->state = DEPLOYMENT_READY;
    deployment->metrics = metrics_for(catalog, deployment);
    announce(catalog, deployment, "is ready");
    if (deployment->base == NULL) {
        stand_in(catalog, deployment);
    } else {
        end_trial(catalog, deployment);
    }
}

static Status check_memory(const Catalog *catalog, const Deployment *adapter, Error *error) {
    size_t bytes = adapter_bytes(adapter->served.adapter);
    const Deployment *one;
    TAILQ_FOREACH(one, &catalog->deployments, link) {
        if (one->base == adapter->base && one->state == DEPLOYMENT_READY) {
            bytes += adapter_bytes(one->served.adapter);
        }
    }
    uint64_t limit = uv_get_constrained_memory(); // 0 if there is none.
    uint64_t most = MIN(uv_get_total_memory(), limit > 0 ? limit : UINT64_MAX) / 2;
    return bytes <= most
               ? STATUS_OK
               : error_set(error, STATUS_TOO_LARGE,
                           "the model's adapters would take %zu bytes, which is over half "
                           "of the host's memory",
                           bytes);
}

static bool collect(Catalog *catalog, Worker *worker) {
    if (!worker->has_ended) {
        return false;
    }
    Deployment *deployment = worker_finish(worker);
    if (deployment->served.adapter != NULL) {
        deployment->status = check_memory(catalog, deployment, &deployment->error);
    }
    if (deployment->status != STATUS_OK) {
        fail(catalog, deployment);
    } else if (deployment->state == DEPLOYMENT_FETCHING) {
        deployment->state = DEPLOYMENT_QUEUED;
    } else {
        succeed(catalog, deployment);
    }
    return true;
}

// From the newest, so that a model goes in the same pass as its last adapter.
static void unload_unheld(Catalog *catalog) {
    Deployment *one = TAILQ_LAST(&catalog->deployments, Deployments);
    while (one != NULL) {
        Deployment *earlier = TAILQ_PREV(one, Deployments, link);
        if (one->holders == 0) {
            TAILQ_REMOVE(&catalog->deployments, one, link);
            deployment_free(one);
        }
        one = earlier;
    }
}

// A model loads alone, so that the adapters before it have let go of their old weights.
static Worker *find_loader(Catalog *catalog, const Deployment *one) {
    Worker *idle = NULL;
    for (Worker *loader = catalog->loaders; loader < catalog->loaders + CATALOG_LOADERS; loader++) {
        if (loader->deployment == NULL) {
            idle = loader;
        } else if (one->base == NULL || loader->deployment->base == NULL) {
            return NULL;
        }
    }
    return idle;
}

// Returns whether it has begun.
static bool start_load(Catalog *catalog, Deployment *one) {
    Worker *loader = find_loader(catalog, one);
    if (loader != NULL) {
        one->state = DEPLOYMENT_LOADING;
        catalog->load_count++;
        announce(catalog, one, "is loading");
        worker_start(loader, deployment_load, one, catalog->engine);
    }
    return loader != NULL;
}

// One that is held but not wanted is still loaded, since a route waits for it. No load passes one
// that waits for a loader.
static void start_next(Catalog *catalog) {
    bool may_load = true;
    Deployment *one;
    TAILQ_FOREACH(one, &catalog->deployments, link) {
        DeploymentState base = one->base != NULL ? one->base->state : DEPLOYMENT_READY;
        if ((one->state != DEPLOYMENT_REMOTE && one->state != DEPLOYMENT_QUEUED) ||
            base < DEPLOYMENT_READY) {
            continue;
        }
        if (base == DEPLOYMENT_FAILED) {
            one->status = error_set(&one->error, STATUS_INVALID, "its model did not load");
            fail(catalog, one);
        } else if (one->state == DEPLOYMENT_QUEUED || catalog->is_starting) {
            // At the start nothing is serving, and a load fetches for itself.
            may_load = may_load && start_load(catalog, one);
        } else if (catalog->fetcher.deployment == NULL) {
            one->state = DEPLOYMENT_FETCHING;
            worker_start(&catalog->fetcher, deployment_fetch, one, catalog->engine);
        }
    }
}

// The first listing lets go of the versions that are past, which then make room for the next load.
static void proceed(Catalog *catalog) {
    publish(catalog);
    unload_unheld(catalog);
    if (catalog->is_starting && catalog->failed != NULL) {
        return;
    }
    start_next(catalog);
    publish(catalog);
}

Status catalog_open(Catalog *catalog, const Settings *settings, const Directory *directory,
                    EngineWake *wake, void *context, Error *error) {
    *catalog = (Catalog){
        .settings = settings,
        .directory = directory,
        .watch = watch_begin(settings->models, "models file", &settings->log),
        .wanted = listing_create(),
        .listing = listing_create(),
        .fetcher = {.wake = wake, .context = context},
        .is_starting = true,
    };
    for (size_t i = 0; i < CATALOG_LOADERS; i++) {
        catalog->loaders[i] = (Worker){.wake = wake, .context = context};
    }
    TAILQ_INIT(&catalog->deployments);
    return read_wanted(catalog, error);
}

void catalog_start(Catalog *catalog, Engine *engine) {
    catalog->engine = engine;
    proceed(catalog);
}

Status catalog_check(const Catalog *catalog, Error *error) {
    const Deployment *failed = catalog->failed;
    if (failed == NULL || catalog_is_busy(catalog)) {
        return STATUS_OK;
    }
    *error = failed->error;
    return catalog->settings->models == NULL && failed->base == NULL
               ? failed->status
               : error_wrap(error, failed->status, "%s '%s'", noun_of(failed), failed->name);
}

bool catalog_is_busy(const Catalog *catalog) {
    bool is_busy = catalog->fetcher.deployment != NULL;
    for (size_t i = 0; i < CATALOG_LOADERS; i++) {
        is_busy |= catalog->loaders[i].deployment != NULL;
    }
    return is_busy;
}

void catalog_close(Catalog *catalog) {
    listing_release(catalog->wanted);
    listing_release(catalog->listing);
    unload_unheld(catalog);
    INVARIANT(TAILQ_EMPTY(&catalog->deployments));
}

bool catalog_advance(Catalog *catalog) {
    bool has_ended = collect(catalog, &catalog->fetcher);
    for (size_t i = 0; i < CATALOG_LOADERS; i++) {
        has_ended |= collect(catalog, &catalog->loaders[i]);
    }
    if (has_ended) {
        proceed(catalog);
    }
    return has_ended;
}

void catalog_poll(Catalog *catalog, bool forced) {
    if (watch_poll(&catalog->watch, forced, read_wanted, catalog)) {
        log_info(&catalog->settings->log, "%s has been read", catalog->settings->models);
        proceed(catalog);
    }
    unload_unheld(catalog);
}

void catalog_follow_tenants(Catalog *catalog) {
    if (catalog->engine != NULL) {
        publish(catalog);
    }
}

// The routes for adapters.

// A name that is not wanted may still be in force.
static const Offer *find_name(const Catalog *catalog, const char *name) {
    const Offer *offer = listing_get(catalog->wanted, name);
    return offer != NULL ? offer : listing_get(catalog->listing, name);
}

// If a model's next version has failed, it is the one that serves.
static Status find_base(const Catalog *catalog, const char *name, Deployment **base,
                        ApiError *error) {
    FOR_EACH_OFFER(offer, catalog->wanted) {
        const Offer *serving = listing_get(catalog->listing, offer->name);
        bool has_failed = offer->deployment->state == DEPLOYMENT_FAILED;
        Deployment *model = (has_failed && serving != NULL ? serving : offer)->deployment;
        if (model->settings.enable_lora && (name == NULL || strcmp(offer->name, name) == 0)) {
            *base = model;
            return STATUS_OK;
        }
    }
    return api_error_invalid(error, "model",
                             "names no model that takes adapters; see --enable-lora");
}

static Status check_order(const Catalog *catalog, const AdapterOrder *order, const Offer *same,
                          ApiError *error) {
    if (same != NULL && same->deployment->base == NULL) {
        return api_error_invalid(error, "lora_name", "is the name of a model");
    }
    if (same != NULL && !order->may_replace) {
        return api_error_invalid(error, "lora_name",
                                 "has already been loaded; load_inplace would replace it");
    }
    // Or the first could be told that it had loaded, and never serve.
    if (same != NULL && same->is_on_trial) {
        return api_error_set(error, 409, "adapter_loading",
                             "lora_name: another load of '%s' has not ended", order->name);
    }
    int32_t count = 0;
    const Deployment *one;
    TAILQ_FOREACH(one, &catalog->deployments, link) {
        count += one->base != NULL;
    }
    return count < ADAPTERS_MAX + (same != NULL)
               ? STATUS_OK
               : api_error_set(error, 400, "too_many_adapters", "a server has at most %d adapters",
                               ADAPTERS_MAX);
}

Status catalog_add_adapter(Catalog *catalog, const AdapterOrder *order, Deployment **deployment,
                           ApiError *error) {
    // A replacement that does not say stays with its model and its tenant.
    const Offer *same = find_name(catalog, order->name);
    bool inherits = same != NULL && same->deployment->base != NULL;
    const char *model =
        order->model == NULL && inherits ? same->deployment->base->name : order->model;
    const char *tenant = order->tenant == NULL && inherits ? same->tenant : order->tenant;
    Deployment *base = NULL;
    TRY(check_order(catalog, order, same, error));
    TRY(find_base(catalog, model, &base, error));
    json_auto_t *recipe = deployment_adapter_recipe(order->name, order->path);
    *deployment = deployment_hold(keep(catalog, deployment_of_adapter(base, recipe)));
    listing_put(catalog->wanted,
                (Offer){order->name, tenant, *deployment, .is_added = true, .is_on_trial = true});
    proceed(catalog);
    return STATUS_OK;
}

Status catalog_remove_adapter(Catalog *catalog, const char *name, ApiError *error) {
    const Offer *offer = find_name(catalog, name);
    if (offer == NULL || offer->deployment->base == NULL) {
        Status status = api_error_set(error, 404, "model_not_found",
                                      "lora_name: there is no adapter '%s'", name);
        error->param = "lora_name";
        return status;
    }
    catalog->wanted = listing_without(catalog->wanted, name);
    catalog->listing = listing_without(catalog->listing, name);
    log_info(&catalog->settings->log, "adapter '%s' is removed", name);
    proceed(catalog);
    return STATUS_OK;
}
