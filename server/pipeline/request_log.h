// A request's id, and its one line in the log. The line is written when the last holder lets go, so
// a request whose client has left is still logged with what it used.
#pragma once

#include "server/chat/model.h"
#include "server/tenants/ledger.h"
#include "server/tenants/tenant.h"

enum {
    REQUEST_ID_SIZE = 129,
};

typedef struct {
    const Log *log;
    LogLevel level;
    int32_t holders;
    double began;
    char id[REQUEST_ID_SIZE];
    char method[16];
    char path[128]; // Without the query.
    int status;     // 0 if the client left before there was one.

    // What does not apply stays zero, and is left out.
    Tenant *tenant; // A tenant lasts as long as the server.
    char key_id[TENANTS_NAME_SIZE];
    char *model;
    char *adapter;
    const char *error; // An ApiError's code.
    const char *limit; // The one that refused the request, or ended its reply.
    const char *outcome;
    char reply_id[64];
    TokenCounts tokens;
    double first_token;
} RequestLog;

// Gives the response an X-Request-Id: the request's own if that is fit to log, or else a new one.
RequestLog *request_log_open(const Settings *settings, HttpExchange *exchange);
// The one that was opened for the exchange, which holds it until the response has been sent.
RequestLog *request_log_of(const HttpExchange *exchange);
void request_log_name_model(RequestLog *entry, const ServedModel *model);
RequestLog *request_log_retain(RequestLog *entry);
void request_log_release(RequestLog *entry);
