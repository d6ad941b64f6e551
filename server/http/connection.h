// What the files of this folder share: the state of the server and of each of its connections.
#pragma once

#include <microhttpd.h>
#include <sys/queue.h>

#include "server/http/http.h"

// The server's certificate and its private key, as PEM text.
typedef struct {
    Bytes chain;
    Bytes key;
} TlsIdentity;

typedef struct Connection {
    Http *http;
    struct MHD_Connection *native;
    LIST_ENTRY(Connection) link;
    int socket;
    double deadline; // Ours, as the library's stops during a suspension and a trickle evades it.
    bool suspended;  // Ours too: a needless resume would cancel the next suspension.
    bool hung_up;    // The client will send no more.
    bool surplus;    // It came past the limit, and only gets a refusal.
    bool dropped;
    HttpAccount *account; // May be NULL.
    double opened;
    bool is_stranger; // The server has keys, and none has come on this connection.
    TAILQ_ENTRY(Connection) stranger_link;
} Connection;

struct Http {
    HttpHandler handler;
    ClientLimits limits; // With the connections that the limit on open files allows.
    Slice root_path;     // With no slash at either end.
    struct MHD_Daemon *daemon;
    TlsIdentity tls;    // Empty for plain HTTP.
    uv_poll_t activity; // Of the daemon's epoll set.
    uv_idle_t rerun;    // Active while the daemon has work that no socket will announce.
    uv_timer_t sweep;
    // A second epoll set. The daemon misses a hang-up on a suspended connection, and one that
    // arrives together with the client's last bytes.
    int hang_ups;
    uv_poll_t hang_up_activity;
    int32_t closing_handles;

    LIST_HEAD(, Connection) connections;
    bool has_keys;
    TAILQ_HEAD(, Connection) strangers; // The oldest first.
    int32_t charged_connections;        // Of all accounts.
    HttpLoad load;
    size_t body_bytes; // Of all open exchanges.
};

// Has the daemon run once in the loop's next turn, however often this is called.
void http_run_soon(Http *http);

// The daemon's MHD_OPTION_NOTIFY_CONNECTION.
void connection_notify(void *context, struct MHD_Connection *native, void **state,
                       enum MHD_ConnectionNotificationCode code);
Connection *connection_of(struct MHD_Connection *native);
void connection_leave_strangers(Connection *connection);
// Moves it to another account, or to none.
void connection_charge(Connection *connection, HttpAccount *account);
void connection_set_deadline(Connection *connection, double seconds);
// Only from one of the daemon's callbacks for this connection.
void connection_suspend(Connection *connection);
void connection_resume(Connection *connection);
// A response that needs no waiting is still sent, since some probes shut their side early.
void connection_hang_up(Connection *connection);
// Closes it in a later turn of the loop, which is when its exchange is lost.
void connection_drop(Connection *connection);

// The daemon's MHD_AccessHandlerCallback and MHD_OPTION_NOTIFY_COMPLETED.
enum MHD_Result exchange_advance(void *context, struct MHD_Connection *native, const char *path,
                                 const char *method, const char *version, const char *upload,
                                 size_t *upload_size, void **state);
void exchange_complete(void *context, struct MHD_Connection *native, void **state,
                       enum MHD_RequestTerminationCode reason);

// Checks that the two belong together. With no `key_path`, the key is in the certificate's file.
// The caller frees both texts, even if it fails.
Status tls_read(const char *chain_path, const char *key_path, TlsIdentity *identity, Error *error);

// Opens a non-blocking listening socket. `host` is a name, or an address of either family.
Status listener_open(const char *host, int32_t port, int *listener, Error *error);
