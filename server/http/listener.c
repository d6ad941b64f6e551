#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/http/connection.h"

enum {
    UNSENT_SOCKET_BYTES = 128 * 1024,
};

static Status listen_at(const struct addrinfo *address, int *listener, Error *error) {
    *listener = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*listener < 0) {
        return error_set(error, STATUS_SYSTEM, "%s", strerror(errno));
    }
    // Connections inherit this. Without it each could park megabytes of an unread reply in the
    // kernel, where no tenant is charged for them.
    int unsent = UNSENT_SOCKET_BYTES;
    setsockopt(*listener, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent, sizeof unsent);
    // Lets a restart bind while the last run's connections linger.
    int reuse = 1;
    if (setsockopt(*listener, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) != 0 ||
        bind(*listener, address->ai_addr, address->ai_addrlen) != 0 ||
        listen(*listener, SOMAXCONN) != 0) {
        Status status = error_set(error, STATUS_SYSTEM, "%s", strerror(errno));
        close(*listener);
        return status;
    }
    return STATUS_OK;
}

Status listener_open(const char *host, int32_t port, int *listener, Error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int failure =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (failure != 0) {
        return error_set(error, STATUS_INVALID, "%s", gai_strerror(failure));
    }
    // A name such as localhost may have both families. Every client can reach IPv4.
    const struct addrinfo *address = addresses;
    while (address->ai_family != AF_INET && address->ai_next != NULL) {
        address = address->ai_next;
    }
    Status status = listen_at(address, listener, error);
    freeaddrinfo(addresses);
    return status;
}
