// One way to ask for generation or pooling. A protocol reads a body into a Request, and writes a
// reply from its events. Keys, quotas, the ledger and the metrics are the pipeline's, and the same
// for all.
#pragma once

#include "server/output/event.h"
#include "server/request/request.h"

// The code of a parser's error for a body that stands for more than its context's `stored_bytes`.
#define PROTOCOL_TOO_MUCH_STORED "stored_items_too_large"

typedef struct {
    const ServedModel *model;
    struct ResponseStore *store; // Of the conversations that a later request may continue.
    int32_t tenant;              // The id of the caller's.
    int32_t stored_bytes;        // The most that the body may take from the store.
} ParseContext;

typedef struct {
    const ServedModel *model;
    const Request *request;
    const char *id;
    Bytes *out; // In a stream, what is appended is sent after the next OUTPUT_FLUSH.
} ReplyContext;

typedef struct {
    const char *path;
    // The kinds of model that it takes, or 0 if it generates. One that pools writes nothing until
    // OUTPUT_USAGE, which it may get in the work pool, and before the ledger has the row.
    int pools_with;
    const char *id_prefix; // Of a reply.
    // In the work pool. Whether or not this succeeds, the caller frees the zeroed `request`.
    Status (*parse)(ParseContext context, const json_t *body, Request *request, ApiError *error);
    // The body of a response that is not a 200.
    void (*write_error)(const ApiError *error, Bytes *out);

    // Makes a renderer, which is the state of one reply, and writes nothing.
    void *(*open)(ReplyContext context);
    void (*render)(void *renderer, const OutputEvent *event);
    size_t (*size)(const void *renderer); // Bytes gathered and not yet written, as of a flush.
    void (*close)(void *renderer);
} Protocol;

// The kinds of model that it takes, as a set of ModelKind.
int protocol_kinds(const Protocol *protocol);
// Fails for any other with a 400 that names the model's own routes.
Status protocol_check_model(const Protocol *protocol, const ServedModel *model, ApiError *error);
