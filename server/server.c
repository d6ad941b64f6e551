// The server's life: listen, load, serve, drain, stop. Each stage turns the loop until it is over.
#include "server/server.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "server/pipeline/adapter_routes.h"
#include "server/pipeline/call.h"
#include "server/pipeline/job.h"
#include "server/pipeline/reload.h"
#include "server/routes.h"

enum {
    TICK_MILLISECONDS = 250, // The longest that one turn of the loop waits.
    FAREWELL_SECONDS = 2,    // For clients to take their error events.
};

static const int stop_signals[] = {SIGTERM, SIGINT};

typedef struct {
    Service service;
    Settings settings; // A copy, whose log goes to the queue.
    uv_async_t wake;
    uv_timer_t tick;
    uv_signal_t signals[COUNT_OF(stop_signals)];
    int32_t signal_count;
    uv_signal_t hang_up;
    uint64_t steps_seen;
    int64_t stalled_ticks; // Ticks and not time, so that a process that was paused is not stuck.
} Server;

typedef struct {
    Server *server;
    Engine *engine;
    Status status;
    Error *error;
    bool ended;
} Opening;

static void wake_loop(void *wake) {
    uv_async_send(wake);
}

static void resume_waiting(Service *service) {
    calls_resume(service);
    adapter_routes_resume(service);
}

static void on_wake(uv_async_t *wake) {
    Service *service = wake->data;
    if (service->engine == NULL) {
        return;
    }
    jobs_advance(service);
    if (catalog_advance(&service->catalog)) {
        resume_waiting(service);
    }
}

static void reload_files(Service *service, bool forced) {
    reload_tenants(service, forced);
    if (service->phase == PHASE_SERVING) {
        catalog_poll(&service->catalog, forced);
    }
}

// An engine that has any generation takes steps, unless it waits for weights.
static void watch_engine(Server *server) {
    Service *service = &server->service;
    uint64_t steps = service->generation_count > 0 ? engine_stats(service->engine).steps : 0;
    bool stalled = service->generation_count > 0 && steps == server->steps_seen &&
                   !engine_is_idle(service->engine);
    server->steps_seen = steps;
    server->stalled_ticks = stalled ? server->stalled_ticks + 1 : 0;
    double seconds = 1e-3 * TICK_MILLISECONDS * (double)server->stalled_ticks;
    bool was_stuck = service->is_stuck;
    service->is_stuck = seconds >= service->settings->step_timeout;
    if (service->is_stuck && !was_stuck) {
        log_error(&service->settings->log, "a step has taken %g seconds, and has not ended",
                  seconds);
        jobs_abort(service);
    } else if (was_stuck && !service->is_stuck) {
        log_warning(&service->settings->log, "the stuck step has ended");
    }
}

static void on_tick(uv_timer_t *tick) {
    Server *server = tick->data;
    watch_engine(server);
    jobs_expire(&server->service);
    jobs_keep_alive(&server->service);
    response_store_expire(server->service.store);
    reload_files(&server->service, false);
    resume_waiting(&server->service);
}

static void on_hang_up(uv_signal_t *handle, int number) {
    (void)number;
    reload_files(handle->data, true);
}

static void on_signal(uv_signal_t *handle, int number) {
    (void)number;
    Server *server = handle->data;
    server->signal_count++;
    if (server->service.phase == PHASE_LOADING) {
        // A load cannot be interrupted, and leaves nothing to save: a download resumes.
        log_info(&server->service.settings->log, "stopped while loading");
        log_queue_flush(server->service.log_queue);
        _exit(EXIT_SUCCESS);
    }
}

static bool has_terminal(void) {
    int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);
    return terminal >= 0 && close(terminal) == 0;
}

static void open_loop(Server *server) {
    uv_loop_t *loop = &server->service.loop;
    INVARIANT(uv_loop_init(loop) == 0);
    INVARIANT(uv_async_init(loop, &server->wake, on_wake) == 0);
    server->wake.data = &server->service;
    uv_timer_init(loop, &server->tick);
    server->tick.data = server;
    uv_timer_start(&server->tick, on_tick, TICK_MILLISECONDS, TICK_MILLISECONDS);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        uv_signal_init(loop, &server->signals[i]);
        server->signals[i].data = server;
        uv_signal_start(&server->signals[i], on_signal, stop_signals[i]);
    }
    uv_signal_init(loop, &server->hang_up);
    server->hang_up.data = &server->service;
    // SIGHUP asks for a reload, unless there is no file to read and it may mean a closed terminal.
    if (server->settings.tenants != NULL || server->settings.models != NULL || !has_terminal()) {
        uv_signal_start(&server->hang_up, on_hang_up, SIGHUP);
    }
    // Either comes with a failed write, which the writer deals with.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

static void close_loop(Server *server) {
    uv_close((uv_handle_t *)&server->wake, NULL);
    uv_close((uv_handle_t *)&server->tick, NULL);
    uv_close((uv_handle_t *)&server->hang_up, NULL);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        uv_close((uv_handle_t *)&server->signals[i], NULL);
    }
    uv_run(&server->service.loop, UV_RUN_DEFAULT);
    INVARIANT(uv_loop_close(&server->service.loop) == 0);
}

static void turn(Service *service) {
    uv_run(&service->loop, UV_RUN_ONCE);
    tenancy_keep_up(&service->tenancy);
}

static void open_engine(uv_work_t *work) {
    Opening *opening = work->data;
    Server *server = opening->server;
    opening->status = engine_open(server->service.settings, wake_loop, &server->wake,
                                  &opening->engine, opening->error);
}

static void on_engine_opened(uv_work_t *work, int cancelled) {
    (void)cancelled;
    Opening *opening = work->data;
    opening->ended = true;
}

// On other threads, so that probes are answered meanwhile.
static Status load(Server *server, Error *error) {
    Service *service = &server->service;
    Opening opening = {.server = server, .error = error};
    uv_work_t work = {.data = &opening};
    uv_queue_work(&service->loop, &work, open_engine, on_engine_opened);
    while (!opening.ended) {
        turn(service);
    }
    TRY(opening.status);
    service->engine = opening.engine;
    catalog_start(&service->catalog, service->engine);
    while (service->catalog.is_starting) {
        TRY(catalog_check(&service->catalog, error));
        turn(service);
    }
    reload_shares(service);
    return STATUS_OK;
}

// Until a signal, or until the device fails.
static void serve(Server *server, double started) {
    Service *service = &server->service;
    const Settings *settings = service->settings;
    bool is_ipv6 = strchr(settings->host, ':') != NULL;
    log_info(&settings->log, "serving %s at %s://%s%s%s:%d, ready in %.1f s",
             settings->models != NULL ? settings->models : settings->served_model_names[0],
             settings->ssl_certfile != NULL ? "https" : "http", is_ipv6 ? "[" : "", settings->host,
             is_ipv6 ? "]" : "", http_port(service->http), clock_seconds() - started);
    service->phase = PHASE_SERVING;
    while (server->signal_count == 0 && engine_failure(service->engine) == NULL) {
        turn(service);
    }
}

static bool has_clients_until(const Service *service, double deadline) {
    return http_load(service->http).exchanges > 0 && clock_seconds() < deadline;
}

// Lets requests finish until the timeout or a second signal, and sends the rest an error.
static void drain(Server *server) {
    Service *service = &server->service;
    const Settings *settings = service->settings;
    log_info(&settings->log, "stopping; requests in flight: %d", service->generation_count);
    service->phase = PHASE_DRAINING;
    double deadline = clock_seconds() + settings->shutdown_timeout;
    while (has_clients_until(service, deadline) && server->signal_count < 2 &&
           engine_failure(service->engine) == NULL) {
        turn(service);
    }
    service->phase = PHASE_STOPPING;
    jobs_abort(service);
    resume_waiting(service);
    deadline = clock_seconds() + FAREWELL_SECONDS;
    while (has_clients_until(service, deadline)) {
        turn(service);
    }
}

// For a thread that cannot be joined, which the device's library might wait for in exit().
static _Noreturn void exit_at_once(Service *service, bool has_failed) {
    Error error;
    if (tenancy_close(&service->tenancy, &error) != STATUS_OK) {
        log_error(&service->settings->log, "%s", error.message);
        has_failed = true;
    }
    log_queue_flush(service->log_queue);
    _exit(has_failed ? EXIT_FAILURE : EXIT_SUCCESS);
}

static Status finish(Service *service, Error *error) {
    const Log *log = &service->settings->log;
    while (service->preparing_count > 0 || (!LIST_EMPTY(&service->jobs) && !service->is_stuck)) {
        turn(service);
    }
    if (!LIST_EMPTY(&service->jobs)) {
        jobs_record_stuck(service);
        log_error(log, "stopped with a step still stuck");
        exit_at_once(service, true);
    }
    const char *failure = engine_failure(service->engine);
    Status status = failure != NULL
                        ? error_set(error, STATUS_SYSTEM, "the device failed: %s", failure)
                        : STATUS_OK;
    if (catalog_is_busy(&service->catalog)) {
        log_write(log, failure != NULL ? LOG_LEVEL_ERROR : LOG_LEVEL_INFO, "%s",
                  failure != NULL ? error->message : "stopped while loading");
        exit_at_once(service, failure != NULL);
    }
    return status;
}

static Status listen_and_serve(Server *server, Error *error) {
    Service *service = &server->service;
    double started = clock_seconds();
    // First, so that a port in use is reported before a long download and not after it.
    TRY(http_open(&service->loop, service->settings, routes_handler(service), &service->http,
                  error));
    Status status = load(server, error);
    if (status == STATUS_OK) {
        serve(server, started);
        drain(server);
    }
    http_close(service->http);
    return status == STATUS_OK ? finish(service, error) : status;
}

static Status run(Server *server, Error *error) {
    Service *service = &server->service;
    Status status = catalog_open(&service->catalog, service->settings, service->tenancy.directory,
                                 wake_loop, &server->wake, error);
    if (status == STATUS_OK) {
        status = listen_and_serve(server, error);
    }
    catalog_close(&service->catalog);
    if (service->engine != NULL) {
        engine_close(service->engine);
        service->engine = NULL;
    }
    return status;
}

static Status run_with_tenants(Server *server, Error *error) {
    Service *service = &server->service;
    TRY(tenancy_open(service->settings, wake_loop, &server->wake, &service->tenancy, error));
    Status status = run(server, error);
    Status closed = tenancy_close(&service->tenancy, status == STATUS_OK ? error : &(Error){0});
    return status != STATUS_OK ? status : closed;
}

Status server_run(const Settings *settings, Error *error) {
    Server server = {.service.settings = &server.settings, .settings = *settings};
    server.service.log_queue = log_queue_open(&server.settings.log);
    server.service.store = response_store_create(settings->limits.stored_bytes);
    TAILQ_INIT(&server.service.parked_calls);
    TAILQ_INIT(&server.service.admin_calls);
    open_loop(&server);
    Status status = run_with_tenants(&server, error);
    close_loop(&server);
    response_store_free(server.service.store);
    log_queue_close(server.service.log_queue);
    return status;
}
