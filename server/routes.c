#include "server/routes.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/words.h"
#include "config/version.h"
#include "server/base/json_text.h"
#include "server/http/cors.h"
#include "server/page/page.h"
#include "server/pipeline/adapter_routes.h"
#include "server/pipeline/admin_routes.h"
#include "server/pipeline/admission.h"
#include "server/pipeline/call.h"
#include "server/pipeline/job.h"
#include "server/pipeline/limits_route.h"
#include "server/pipeline/metrics_route.h"
#include "server/pipeline/request_log.h"
#include "server/pipeline/respond.h"
#include "server/protocols/responses/history.h"
#include "server/protocols/table.h"

// When a route answers. At other times it gives 503.
typedef enum {
    WHEN_SERVING,
    WHEN_LOADED,
    WHEN_ALIVE,
    ALWAYS,
} Availability;

// A request that has no body, and is answered at once, on the loop.
typedef struct {
    const Service *service;
    const Caller *caller;
    HttpExchange *exchange;
    const char *content_type; // JSON, unless the route changes it.
    Bytes body;
    ApiError *error;
} Lookup;

typedef Status Answer(Lookup *lookup);
// Takes over an exchange whose body is still to come, unless it fails.
typedef Status Taker(Service *service, HttpExchange *exchange, const Caller *caller,
                     ApiError *error);

typedef struct {
    const char *path;
    Answer *get, *post, *remove;
    Taker *take;
    CallKind call; // For a route with none of those.
    bool open; // Probes and routers poll it, so it needs no key, and is logged only for debugging.
    Availability availability;
} Route;

static const char model_prefix[] = "/v1/models/";
static const char admin_prefix[] = "/admin/";
static const char response_prefix[] = "/v1/responses/";

static Status get_status(Lookup *lookup) {
    json_text_literal(&lookup->body, "{\"status\":\"ok\"}");
    return STATUS_OK;
}

static Status get_version(Lookup *lookup) {
    json_text_literal(&lookup->body, "{\"version\":\"" PAGODA_VERSION "\"}");
    return STATUS_OK;
}

static Status get_models(Lookup *lookup) {
    listing_write(lookup->service->catalog.listing, caller_viewer(lookup->caller), &lookup->body);
    return STATUS_OK;
}

// `name` may be NULL, for the caller's first. With no body to keep, a lookup does not wait.
static Status find_offer(const Lookup *lookup, const char *name, const Offer **offer) {
    TRY(listing_find(lookup->service->catalog.listing, caller_viewer(lookup->caller),
                     name != NULL ? slice_of(name) : (Slice){0}, 0, offer, lookup->error));
    return (*offer)->is_ready
               ? STATUS_OK
               : api_error_set(lookup->error, 503, "loading", "the model is still loading");
}

static Status get_model(Lookup *lookup) {
    const Offer *offer = NULL;
    TRY(find_offer(lookup, http_path(lookup->exchange) + strlen(model_prefix), &offer));
    offer_write(offer, &lookup->body);
    return STATUS_OK;
}

static Status get_response(Lookup *lookup) {
    const char *stream = http_parameter(lookup->exchange, "stream");
    if (stream != NULL && strcmp(stream, "false") != 0) {
        return api_error_unsupported(lookup->error, "stream", "a stored response is only whole");
    }
    const char *id = http_path(lookup->exchange) + strlen(response_prefix);
    Tenant *tenant = lookup->caller->tenant;
    TRY(admission_check_allowance(tenant, &tenant->lookups, lookup->exchange, lookup->error));
    TRY(history_get(lookup->service->store, tenant->id, id, &lookup->body, lookup->error));
    AllowanceCost cost = {.bytes = (double)lookup->body.length};
    allowance_charge(&tenant->lookups, &tenant->policy, cost, clock_seconds());
    return STATUS_OK;
}

static Status delete_response(Lookup *lookup) {
    const char *id = http_path(lookup->exchange) + strlen(response_prefix);
    return history_delete(lookup->service->store, lookup->caller->tenant->id, id, &lookup->body,
                          lookup->error);
}

static Status get_tokenizer_info(Lookup *lookup) {
    const Offer *offer = NULL;
    TRY(find_offer(lookup, http_parameter(lookup->exchange, "model"), &offer));
    served_model_write_tokenizer_info(&offer->deployment->served, &lookup->body);
    return STATUS_OK;
}

static Status get_metrics(Lookup *lookup) {
    lookup->content_type = "text/plain; version=0.0.4; charset=utf-8";
    metrics_route_write(lookup->service, lookup->caller, &lookup->body);
    return STATUS_OK;
}

static Status get_limits(Lookup *lookup) {
    limits_route_write(lookup->service, lookup->caller, &lookup->body);
    return STATUS_OK;
}

// For vllm-router.
static Status get_load(Lookup *lookup) {
    bytes_format(&lookup->body, "{\"load\":%d}", lookup->service->generation_count);
    return STATUS_OK;
}

// For sglang-router.
static Status get_loads(Lookup *lookup) {
    bytes_format(&lookup->body, "{\"aggregate\":{\"total_tokens\":%" PRId64 "}}",
                 jobs_count_tokens(lookup->service));
    return STATUS_OK;
}

static Status reset_prefix_cache(Lookup *lookup) {
    const Service *service = lookup->service;
    if (service->settings->tenants != NULL && lookup->caller->key.role != ROLE_ADMIN) {
        return api_error_set(lookup->error, 403, "permission_denied",
                             "only an admin's key may reset the prefix cache");
    }
    engine_reset_prefix_cache(service->engine);
    json_text_literal(&lookup->body, "{\"success\":true}");
    return STATUS_OK;
}

static const Route routes[] = {
    {"/tokenize", .call = CALL_TOKENIZE},
    {"/detokenize", .call = CALL_DETOKENIZE},
    {"/v1/messages/count_tokens", .call = CALL_COUNT_TOKENS},
    {"/v1/usage", .call = CALL_USAGE, .availability = WHEN_LOADED},
    {"/v1/limits", .get = get_limits, .availability = WHEN_LOADED},
    {"/tokenizer_info", .get = get_tokenizer_info},
    {"/v1/models", .get = get_models, .open = true},
    {"/health", .get = get_status, .open = true},
    {"/ping", .get = get_status, .post = get_status, .open = true},
    {"/livez", .get = get_status, .open = true, .availability = WHEN_ALIVE},
    {"/metrics", .get = get_metrics, .open = true, .availability = WHEN_LOADED},
    {"/get_load", .get = get_load, .open = true},
    {"/v1/loads", .get = get_loads, .open = true},
    {"/reset_prefix_cache", .post = reset_prefix_cache},
    {"/v1/load_lora_adapter", .take = adapter_routes_load},
    {"/v1/unload_lora_adapter", .take = adapter_routes_unload},
    {"/version", .get = get_version, .availability = ALWAYS},
};

static const Route protocol_route = {.call = CALL_GENERATE};
static const Route model_route = {"/v1/models/NAME", .get = get_model, .open = true};
static const Route response_route = {"/v1/responses/ID", .get = get_response,
                                     .remove = delete_response};
// It has a table of its own, of paths and methods.
static const Route admin_route = {.take = admin_routes_take, .availability = WHEN_LOADED};
static const Route page_route = {"the page", .open = true, .availability = ALWAYS};

static const Route *find_route(const char *path) {
    if (protocols_find(path) != NULL) {
        return &protocol_route;
    }
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        if (strcmp(routes[i].path, path) == 0) {
            return &routes[i];
        }
    }
    if (strncmp(path, model_prefix, strlen(model_prefix)) == 0) {
        return &model_route;
    }
    if (strncmp(path, response_prefix, strlen(response_prefix)) == 0) {
        return history_is_id(path + strlen(response_prefix)) ? &response_route : NULL;
    }
    if (strncmp(path, admin_prefix, strlen(admin_prefix)) == 0) {
        return &admin_route;
    }
    return page_has(path) ? &page_route : NULL;
}

static Answer *find_answer(const Route *route, const char *method) {
    return strcmp(method, "POST") == 0     ? route->post
           : strcmp(method, "DELETE") == 0 ? route->remove
                                           : route->get;
}

static const char *allowed_methods(const Route *route) {
    if (route->get == NULL && route != &page_route && route->call != CALL_USAGE) {
        return "POST";
    }
    return route->post != NULL     ? "GET, HEAD, POST"
           : route->remove != NULL ? "GET, HEAD, DELETE"
                                   : "GET, HEAD";
}

static Status check_method(const Route *route, HttpExchange *exchange, ApiError *error) {
    const char *method = http_method(exchange);
    const char *allowed = allowed_methods(route);
    if (words_have("GET HEAD POST DELETE", slice_of(method)) && strstr(allowed, method) != NULL) {
        return STATUS_OK;
    }
    http_add_header(exchange, "Allow", allowed);
    const char *path = route->path != NULL ? route->path : http_path(exchange);
    return api_error_set(error, 405, NULL, "%s takes only %s", path, allowed);
}

static Status check_availability(const Route *route, const Service *service, ApiError *error) {
    Phase phase = service->phase;
    Availability when = route->availability;
    if (phase == PHASE_LOADING && when != WHEN_ALIVE && when != ALWAYS) {
        return api_error_set(error, 503, "loading", "the model is still loading");
    }
    if ((phase > PHASE_SERVING && when == WHEN_SERVING) ||
        (service->is_stuck && (when == WHEN_SERVING || when == WHEN_ALIVE))) {
        return jobs_describe_stop(service, error);
    }
    return when == WHEN_SERVING ? admission_check_ledger(service, error) : STATUS_OK;
}

// An open route takes a request with no good key for that of a user with no tenant.
static Status check_caller(const Route *route, Service *service, HttpExchange *exchange,
                           Caller *caller, ApiError *error) {
    Status status = caller_identify(service, exchange, caller, error);
    RequestLog *entry = request_log_of(exchange);
    if (status == STATUS_OK) {
        http_trust(exchange);
    }
    bool charged = status == STATUS_OK && service->settings->tenants != NULL;
    bool within_share = !charged || http_charge(exchange, &caller->tenant->account);
    if (route != NULL && route->open) {
        entry->level = LOG_LEVEL_DEBUG;
        return STATUS_OK;
    }
    TRY(status);
    entry->tenant = caller->tenant;
    snprintf(entry->key_id, sizeof entry->key_id, "%s", caller->key.id);
    caller->tenant->has_called = true;
    if (!within_share) {
        status = api_error_set(error, 429, "too_many_connections",
                               "tenant '%s' holds more than its share of the connections",
                               caller->tenant->name);
        error->param = "max_connections";
    }
    return status;
}

static Status dispatch(Service *service, HttpExchange *exchange, ApiError *error) {
    if (cors_is_preflight(exchange)) {
        return cors_answer_preflight(service->settings, exchange, error);
    }
    TRY(cross_site_check(service->settings, exchange, error));
    const Route *route = find_route(http_path(exchange));
    Caller caller = {0};
    TRY(check_caller(route, service, exchange, &caller, error));
    if (route == NULL) {
        return api_error_set(error, 404, NULL, "there is no route %s", http_path(exchange));
    }
    if (route != &admin_route) {
        TRY(check_method(route, exchange, error));
    }
    TRY(check_availability(route, service, error));
    Answer *answer = find_answer(route, http_method(exchange));
    if (answer != NULL) {
        Lookup lookup = {service, &caller, exchange, RESPOND_JSON, .error = error};
        TRY(answer(&lookup));
        return respond_if_room(exchange, lookup.content_type, &lookup.body, error);
    }
    if (route->take != NULL) {
        return route->take(service, exchange, &caller, error);
    }
    if (route == &page_route) {
        page_respond(exchange);
    } else {
        call_begin(service, exchange, &caller, route->call);
    }
    return STATUS_OK;
}

static void *on_begin(void *context, HttpExchange *exchange) {
    const Service *service = context;
    if (service->phase > PHASE_SERVING) {
        // Or a client's pool would keep sending to a server that is about to go.
        http_add_header(exchange, "Connection", "close");
    }
    cors_add_headers(service->settings, exchange);
    return request_log_open(service->settings, exchange);
}

static void on_end(void *tag, int status) {
    RequestLog *entry = tag;
    entry->status = status;
    request_log_release(entry);
}

static void on_request(void *service, HttpExchange *exchange) {
    ApiError error;
    if (dispatch(service, exchange, &error) != STATUS_OK) {
        respond_with_error(exchange, &error);
    }
}

static void refuse(HttpExchange *exchange, int status, const char *message) {
    ApiError error;
    api_error_set(&error, status, NULL, "%s", message);
    // That layer's one 429 is for a tenant's share of the memory for bodies.
    if (status == 429) {
        error.code = "too_many_bodies";
        error.param = "body_memory";
    }
    respond_with_error(exchange, &error);
}

HttpHandler routes_handler(Service *service) {
    return (HttpHandler){service, on_begin, on_request, refuse, on_end};
}
