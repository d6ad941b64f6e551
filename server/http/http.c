// Drives libmicrohttpd, which has no thread of its own, from the loop.
#include "server/http/http.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "server/base/limits.h"
#include "server/http/connection.h"

enum {
    SURPLUS_CONNECTIONS = 64, // Accepted past the limit, so that they are told of it.
    OTHER_FILES = 192,        // Left for the model, the device and the loop.
    SWEEP_MILLISECONDS = 250,
};

static void run_daemon(Http *http) {
    uv_idle_stop(&http->rerun);
    MHD_run(http->daemon);
    MHD_UNSIGNED_LONG_LONG timeout;
    if (MHD_get_timeout(http->daemon, &timeout) == MHD_YES && timeout == 0) {
        http_run_soon(http);
    }
}

static void on_rerun(uv_idle_t *idle) {
    run_daemon(idle->data);
}

void http_run_soon(Http *http) {
    uv_idle_start(&http->rerun, on_rerun);
}

static void on_activity(uv_poll_t *poll, int status, int events) {
    (void)status;
    (void)events;
    run_daemon(poll->data);
}

static void on_hang_ups(uv_poll_t *poll, int status, int events) {
    (void)status;
    (void)events;
    Http *http = poll->data;
    struct epoll_event hang_ups[256];
    int count = epoll_wait(http->hang_ups, hang_ups, COUNT_OF(hang_ups), 0);
    for (int i = 0; i < count; i++) {
        connection_hang_up(hang_ups[i].data.ptr);
    }
}

static void on_sweep(uv_timer_t *timer) {
    Http *http = timer->data;
    double now = clock_seconds();
    Connection *connection;
    LIST_FOREACH(connection, &http->connections, link) {
        if (now > connection->deadline) {
            connection_drop(connection);
        }
    }
}

// Raises the limit on open files as far as is allowed, and returns the connections that fit.
static int32_t reserve_connections(int32_t limit) {
    struct rlimit files;
    INVARIANT(getrlimit(RLIMIT_NOFILE, &files) == 0);
    rlim_t wanted = (rlim_t)limit + SURPLUS_CONNECTIONS + OTHER_FILES;
    rlim_t allowed = MIN(wanted, files.rlim_max);
    files.rlim_cur = MAX(files.rlim_cur, allowed);
    INVARIANT(setrlimit(RLIMIT_NOFILE, &files) == 0);
    return MAX(1, (int32_t)allowed - SURPLUS_CONNECTIONS - OTHER_FILES);
}

// Decoded, "%00" would end the string early. Left as it is, it matches no path.
static size_t unescape(void *context, struct MHD_Connection *native, char *text) {
    (void)context;
    (void)native;
    return strstr(text, "%00") != NULL ? strlen(text) : MHD_http_unescape(text);
}

static struct MHD_Daemon *start_daemon(Http *http, int listener) {
    struct MHD_OptionItem numbers[] = {
        {MHD_OPTION_LISTEN_SOCKET, listener, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, http->limits.connections + SURPLUS_CONNECTIONS, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, LIMIT_HEADER_BYTES, NULL},
        {MHD_OPTION_END, 0, NULL},
    };
    bool secure = http->tls.chain.data != NULL;
    struct MHD_OptionItem tls[] = {
        {secure ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0, http->tls.chain.data},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, http->tls.key.data},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
        {MHD_OPTION_END, 0, NULL},
    };
    unsigned flags = MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | (secure ? MHD_USE_TLS : 0);
    // clang-format off
    return MHD_start_daemon(flags, 0, NULL, NULL,
                            exchange_advance, NULL,
                            MHD_OPTION_NOTIFY_COMPLETED, exchange_complete, NULL,
                            MHD_OPTION_NOTIFY_CONNECTION, connection_notify, http,
                            MHD_OPTION_UNESCAPE_CALLBACK, unescape, NULL,
                            MHD_OPTION_ARRAY, numbers,
                            MHD_OPTION_ARRAY, tls,
                            MHD_OPTION_END);
    // clang-format on
}

static void watch(Http *http, uv_loop_t *loop, uv_poll_t *poll, int epoll, uv_poll_cb callback) {
    INVARIANT(uv_poll_init(loop, poll, epoll) == 0);
    poll->data = http;
    uv_poll_start(poll, UV_READABLE, callback);
}

static Slice trim_slashes(const char *path) {
    Slice trimmed = slice_of(path + strspn(path, "/"));
    while (trimmed.length > 0 && trimmed.data[trimmed.length - 1] == '/') {
        trimmed.length--;
    }
    return trimmed;
}

static Status start(Http *http, const Settings *settings, Error *error) {
    if (settings->ssl_certfile != NULL) {
        TRY(tls_read(settings->ssl_certfile, settings->ssl_keyfile, &http->tls, error));
    }
    int listener;
    Status status = listener_open(settings->host, settings->port, &listener, error);
    TRY(error_wrap(error, status, "cannot listen on %s port %d", settings->host, settings->port));
    http->root_path = trim_slashes(settings->root_path != NULL ? settings->root_path : "");
    http->limits = settings->limits;
    http->limits.connections = reserve_connections(settings->limits.connections);
    http->hang_ups = epoll_create1(EPOLL_CLOEXEC);
    http->daemon = http->hang_ups >= 0 ? start_daemon(http, listener) : NULL;
    if (http->daemon == NULL) {
        status = error_set(error, STATUS_SYSTEM, "cannot start serving: %s", strerror(errno));
        close(http->hang_ups);
    }
    return status;
}

static void free_http(Http *http) {
    bytes_free(&http->tls.chain);
    bytes_free(&http->tls.key);
    free(http);
}

Status http_open(uv_loop_t *loop, const Settings *settings, HttpHandler handler, Http **opened,
                 Error *error) {
    Http *http = memory_allocate(1, sizeof *http);
    http->handler = handler;
    http->has_keys = settings_have_keys(settings);
    TAILQ_INIT(&http->strangers);
    Status status = start(http, settings, error);
    if (status != STATUS_OK) {
        free_http(http);
        return status;
    }
    int activity = MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    watch(http, loop, &http->activity, activity, on_activity);
    watch(http, loop, &http->hang_up_activity, http->hang_ups, on_hang_ups);
    uv_idle_init(loop, &http->rerun);
    http->rerun.data = http;
    uv_timer_init(loop, &http->sweep);
    http->sweep.data = http;
    uv_timer_start(&http->sweep, on_sweep, SWEEP_MILLISECONDS, SWEEP_MILLISECONDS);
    http_run_soon(http);
    *opened = http;
    return STATUS_OK;
}

static void on_handle_closed(uv_handle_t *handle) {
    Http *http = handle->data;
    if (--http->closing_handles == 0) {
        free_http(http);
    }
}

void http_close(Http *http) {
    uv_poll_stop(&http->activity);
    uv_poll_stop(&http->hang_up_activity);
    int listener = MHD_quiesce_daemon(http->daemon);
    // The daemon aborts if it is stopped with a connection still suspended.
    Connection *connection;
    LIST_FOREACH(connection, &http->connections, link) {
        connection_drop(connection);
    }
    MHD_run(http->daemon);
    MHD_stop_daemon(http->daemon);
    close(listener);
    close(http->hang_ups);

    void *handles[] = {&http->activity, &http->hang_up_activity, &http->rerun, &http->sweep};
    http->closing_handles = COUNT_OF(handles);
    for (size_t i = 0; i < COUNT_OF(handles); i++) {
        uv_close(handles[i], on_handle_closed);
    }
}

int32_t http_port(const Http *http) {
    return MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_BIND_PORT)->port;
}

HttpLoad http_load(const Http *http) {
    return http->load;
}
