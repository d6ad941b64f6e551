// HTTP/1.1 on a libuv loop: connections, deadlines, hang-ups and streamed responses. It knows
// nothing of what the requests mean. Everything here runs on the loop's thread, and no function
// calls back into its caller, except http_close.
#pragma once

#include <stdint.h>
#include <uv.h>

#include "config/base/bytes.h"
#include "config/settings.h"

typedef struct Http Http;
// One request and its response.
typedef struct HttpExchange HttpExchange;

typedef struct {
    void *context;
    // The headers have arrived, and nothing has been decided. Returns the exchange's tag.
    void *(*on_begin)(void *context, HttpExchange *exchange);
    // Follows, unless `refuse` does. Either responds, which discards the body, or names an owner.
    void (*on_request)(void *context, HttpExchange *exchange);
    // Responds to a request that breaks a rule or a limit of this layer.
    void (*refuse)(HttpExchange *exchange, int status, const char *message);
    // The response has been sent, or never will be. `status` is 0 if none was begun.
    void (*on_end)(void *tag, int status);
} HttpHandler;

// Whoever will respond. It may use the exchange until it ends the response or hears of its loss.
typedef struct {
    void *context;
    // The whole body has arrived, and is now the owner's.
    void (*on_body)(void *context, Bytes body);
    // The client left, or passed a limit.
    void (*on_lost)(void *context);
} HttpOwner;

typedef struct {
    int32_t connections;
    int32_t exchanges;  // Begun, and not yet sent in full.
    size_t reply_bytes; // Of large responses that are being built, or wait for their clients.
} HttpLoad;

// What one client holds of the room that all share.
typedef struct {
    int32_t connections;
    size_t body_bytes;
    size_t reply_bytes;
} HttpAccount;

typedef enum {
    HTTP_ROOM,
    HTTP_PAST_SHARE, // Of the exchange's account.
    HTTP_PAST_TOTAL,
} HttpRoom;

// Listens at the settings' host and port, with TLS if they name a certificate.
Status http_open(uv_loop_t *loop, const Settings *settings, HttpHandler handler, Http **opened,
                 Error *error);
// Every open exchange is lost. The loop must then run again, to release the memory.
void http_close(Http *http);
HttpLoad http_load(const Http *http);
// The port that it listens on, which the system chose if the settings said 0.
int32_t http_port(const Http *http);

void *http_tag(const HttpExchange *exchange);
const char *http_method(const HttpExchange *exchange);
const char *http_path(const HttpExchange *exchange); // Less any --root-path.
// NULL if the request has none of that name.
const char *http_header(const HttpExchange *exchange, const char *name);
int http_header_count(const HttpExchange *exchange, const char *name);
// From the query string. NULL if it is absent.
const char *http_parameter(const HttpExchange *exchange, const char *name);
// The name of the query's parameter at `index`, or NULL just past the last.
const char *http_parameter_name(const HttpExchange *exchange, int index);
// The request has a good key. Until one has, a full server may close the connection for a newer
// one.
void http_trust(HttpExchange *exchange);
// Before the body arrives: counts it, the response, and the connection until another account takes
// it, against `account`, which must outlive the server. Returns false if that is more than the
// account's share of the connections; this one then closes after its response.
bool http_charge(HttpExchange *exchange, HttpAccount *account);
void http_set_owner(HttpExchange *exchange, HttpOwner owner);

// Sets aside room for `bytes` of response that the owner is building or is about to hand over, in
// place of what was set aside before. What is handed over uses that room up, and is never refused.
HttpRoom http_reserve(HttpExchange *exchange, size_t bytes);

// Before the response begins.
void http_add_header(HttpExchange *exchange, const char *name, const char *value);
// Takes `body`, and ends the response.
void http_respond(HttpExchange *exchange, int status, const char *content_type, Bytes body);

// A response with status 200 whose length is not yet known.
void http_stream_begin(HttpExchange *exchange, const char *content_type);
void http_stream_write(HttpExchange *exchange, Slice piece);
void http_stream_end(HttpExchange *exchange);
