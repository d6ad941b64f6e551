#include "server/http/connection.h"

#include <math.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "server/limits.h"

// Short, since few connections past the limit can be open at once.
enum {
    SURPLUS_HEADER_SECONDS = 2,
};

static Connection *open_connection(Http *http, struct MHD_Connection *native) {
    Connection *connection = memory_allocate(1, sizeof *connection);
    *connection = (Connection){
        .http = http,
        .native = native,
        .socket = MHD_get_connection_info(native, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        .surplus = http->load.connections >= http->connection_limit,
    };
    connection_set_deadline(connection,
                            connection->surplus ? SURPLUS_HEADER_SECONDS : LIMIT_HEADER_SECONDS);
    LIST_INSERT_HEAD(&http->connections, connection, link);
    http->load.connections++;
    return connection;
}

void connection_notify(void *context, struct MHD_Connection *native, void **state,
                       enum MHD_ConnectionNotificationCode code) {
    Http *http = context;
    if (code == MHD_CONNECTION_NOTIFY_STARTED) {
        *state = open_connection(http, native);
        return;
    }
    Connection *connection = *state;
    LIST_REMOVE(connection, link);
    free(connection);
    http->load.connections--;
    // A daemon that was full listens again only when it next runs.
    http_run_soon(http);
}

Connection *connection_of(struct MHD_Connection *native) {
    return MHD_get_connection_info(native, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

void connection_set_deadline(Connection *connection, double seconds) {
    connection->deadline = clock_seconds() + seconds;
}

void connection_suspend(Connection *connection) {
    if (!connection->watched) {
        struct epoll_event event = {.events = EPOLLRDHUP | EPOLLONESHOT, .data.ptr = connection};
        connection->watched =
            epoll_ctl(connection->http->hang_ups, EPOLL_CTL_ADD, connection->socket, &event) == 0;
    }
    connection->deadline = INFINITY;
    connection->suspended = true;
    MHD_suspend_connection(connection->native);
}

void connection_resume(Connection *connection) {
    if (connection->suspended) {
        connection->suspended = false;
        connection_set_deadline(connection, LIMIT_UNREAD_SECONDS);
        MHD_resume_connection(connection->native);
        http_run_soon(connection->http);
    }
}

void connection_end_exchange(Connection *connection) {
    if (connection->watched) {
        epoll_ctl(connection->http->hang_ups, EPOLL_CTL_DEL, connection->socket, NULL);
        connection->watched = false;
    }
    connection_set_deadline(connection, LIMIT_HEADER_SECONDS);
}

void connection_drop(Connection *connection) {
    connection->dropped = true;
    // The daemon sees this as it would the client's leaving.
    shutdown(connection->socket, SHUT_RDWR);
    connection_resume(connection);
}
