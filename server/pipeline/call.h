// A request with a JSON body. The body is parsed, rendered and tokenized in libuv's work pool, so
// that a large one never holds up the loop. The call then responds, or becomes a job.
#pragma once

#include "server/pipeline/caller.h"

typedef enum {
    CALL_GENERATE, // In the protocol that has the path.
    CALL_TOKENIZE,
    CALL_DETOKENIZE,
    CALL_COUNT_TOKENS, // Of Anthropic's messages.
    CALL_USAGE,        // The one GET: it has no body, and reads the ledger.
} CallKind;

// Takes over an exchange whose headers have just arrived.
void call_begin(Service *service, HttpExchange *exchange, const Caller *caller, CallKind kind);
// Several times a second, and when the catalog has changed: tries again the calls that wait for
// their tenants' allowances, or for their models.
void calls_resume(Service *service);
