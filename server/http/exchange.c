// One request, from its headers to the last byte of its response.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "server/base/limits.h"
#include "server/base/share.h"
#include "server/http/connection.h"

enum {
    WHOLE_BLOCK_BYTES = 64 * 1024, // The most that the daemon takes at once.
    STREAM_BLOCK_BYTES = 4 * 1024,
};

struct HttpExchange {
    Connection *connection;
    const char *method;
    const char *path;
    const char **header_names; // Each list ends with NULL.
    const char **parameter_names;
    void *tag;
    HttpOwner owner; // Zeroed once the response has ended.

    Bytes body;
    size_t received; // Kept or discarded.
    size_t counted;  // Its part of the total of all bodies.
    bool body_ended;

    int status;    // 0 until the response begins.
    Bytes headers; // Names and values in turn, each with its NUL.
    Bytes output;
    size_t taken; // Of `output`, by the daemon.
    size_t largest_piece;
    size_t reserved; // For what the owner has yet to hand over.
    size_t held;     // Its part of the total of all replies.
    bool output_ended;
};

// The request.

static enum MHD_Result add_name(void *context, enum MHD_ValueKind kind, const char *name,
                                const char *value) {
    (void)kind;
    (void)value;
    const char ***next = context;
    *(*next)++ = name;
    return MHD_YES;
}

static const char **list_names(struct MHD_Connection *native, enum MHD_ValueKind kind) {
    size_t count = (size_t)MHD_get_connection_values(native, kind, NULL, NULL);
    const char **names = memory_allocate(count + 1, sizeof *names);
    const char **next = names;
    MHD_get_connection_values(native, kind, add_name, &next);
    return names;
}

void *http_tag(const HttpExchange *exchange) {
    return exchange->tag;
}

const char *http_method(const HttpExchange *exchange) {
    return exchange->method;
}

const char *http_path(const HttpExchange *exchange) {
    Slice root = exchange->connection->http->root_path;
    const char *path = exchange->path;
    bool is_under = root.length > 0 && *path == '/' &&
                    strncmp(path + 1, root.data, root.length) == 0 && path[root.length + 1] == '/';
    return is_under ? path + root.length + 1 : path;
}

const char *http_header(const HttpExchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->connection->native, MHD_HEADER_KIND, name);
}

int http_header_count(const HttpExchange *exchange, const char *name) {
    int count = 0;
    for (const char **given = exchange->header_names; *given != NULL; given++) {
        count += strcasecmp(*given, name) == 0;
    }
    return count;
}

const char *http_parameter(const HttpExchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->connection->native, MHD_GET_ARGUMENT_KIND, name);
}

const char *http_parameter_name(const HttpExchange *exchange, int index) {
    return exchange->parameter_names[index];
}

void http_trust(HttpExchange *exchange) {
    connection_leave_strangers(exchange->connection);
}

bool http_charge(HttpExchange *exchange, HttpAccount *account) {
    const Http *http = exchange->connection->http;
    connection_charge(exchange->connection, account);
    if (share_is_exceeded(account->connections, http->charged_connections,
                          http->limits.connections)) {
        http_add_header(exchange, MHD_HTTP_HEADER_CONNECTION, "close");
        return false;
    }
    return true;
}

void http_set_owner(HttpExchange *exchange, HttpOwner owner) {
    exchange->owner = owner;
}

static void disown(HttpExchange *exchange) {
    HttpOwner owner = exchange->owner;
    exchange->owner = (HttpOwner){0};
    if (owner.on_lost != NULL) {
        owner.on_lost(owner.context);
    }
}

static void refuse(HttpExchange *exchange, int status, const char *message) {
    disown(exchange);
    bytes_free(&exchange->body);
    exchange->connection->http->handler.refuse(exchange, status, message);
}

static void refuse_large_body(HttpExchange *exchange) {
    char message[64];
    snprintf(message, sizeof message, "the body is over %d bytes",
             exchange->connection->http->limits.body_bytes);
    refuse(exchange, MHD_HTTP_CONTENT_TOO_LARGE, message);
}

static size_t most_to_read(const Http *http) {
    return (size_t)http->limits.body_bytes + LIMIT_DISCARDED_BODY_BYTES;
}

// The daemon takes "Content-Length :" for another header, and so the body for the next request.
static bool has_spaced_name(const HttpExchange *exchange) {
    const char **name = exchange->header_names;
    while (*name != NULL && strpbrk(*name, " \t") == NULL) {
        name++;
    }
    return *name != NULL;
}

// If the body's end can be found in two ways, a proxy in front may find the other one.
static bool is_framed_one_way(const HttpExchange *exchange) {
    int count = http_header_count(exchange, MHD_HTTP_HEADER_CONTENT_LENGTH) +
                http_header_count(exchange, MHD_HTTP_HEADER_TRANSFER_ENCODING);
    const char *encoding = http_header(exchange, MHD_HTTP_HEADER_TRANSFER_ENCODING);
    return count <= 1 && (encoding == NULL || strcasecmp(encoding, "chunked") == 0);
}

// Returns whether to read the body. A response sent without doing so closes the connection, which
// a client that is still writing sees as a broken pipe, and not as the response.
static bool begin(HttpExchange *exchange) {
    Http *http = exchange->connection->http;
    exchange->tag = http->handler.on_begin(http->handler.context, exchange);
    if (has_spaced_name(exchange)) {
        refuse(exchange, MHD_HTTP_BAD_REQUEST, "a header's name may hold no space");
        return false;
    }
    if (!is_framed_one_way(exchange)) {
        refuse(exchange, MHD_HTTP_BAD_REQUEST,
               "a request may have one Content-Length or Transfer-Encoding: chunked, and no more");
        return false;
    }
    const char *declared = http_header(exchange, MHD_HTTP_HEADER_CONTENT_LENGTH);
    uint64_t length = declared != NULL ? strtoull(declared, NULL, 10) : 0;
    if (exchange->connection->surplus) {
        http_add_header(exchange, MHD_HTTP_HEADER_CONNECTION, "close");
        refuse(exchange, MHD_HTTP_SERVICE_UNAVAILABLE, "the server has too many connections");
    } else if (length > (size_t)http->limits.body_bytes) {
        refuse_large_body(exchange);
    } else {
        http->handler.on_request(http->handler.context, exchange);
    }
    bool client_waits = http_header(exchange, MHD_HTTP_HEADER_EXPECT) != NULL;
    return exchange->status == 0 || (!client_waits && length <= most_to_read(http));
}

static void count_body(HttpExchange *exchange, size_t length) {
    Connection *connection = exchange->connection;
    connection->http->body_bytes += length - exchange->counted;
    if (connection->account != NULL) {
        connection->account->body_bytes += length - exchange->counted;
    }
    exchange->counted = length;
}

// `own` and `total` include what is asked for. With no account, only the total is limited.
static HttpRoom find_room(size_t own, size_t total, size_t capacity) {
    if (own > 0 && share_is_exceeded((int64_t)own, (int64_t)total, (int64_t)capacity)) {
        return HTTP_PAST_SHARE;
    }
    return total > capacity ? HTTP_PAST_TOTAL : HTTP_ROOM;
}

// Returns whether to go on reading.
static bool receive(HttpExchange *exchange, const char *piece, size_t length) {
    Http *http = exchange->connection->http;
    HttpAccount *account = exchange->connection->account;
    exchange->received += length;
    if (exchange->status != 0) {
        return exchange->received <= most_to_read(http);
    }
    HttpRoom room = find_room(account != NULL ? account->body_bytes + length : 0,
                              http->body_bytes + length, LIMIT_ALL_BODIES_BYTES);
    if (exchange->received > (size_t)http->limits.body_bytes) {
        refuse_large_body(exchange);
    } else if (room == HTTP_PAST_TOTAL) {
        refuse(exchange, MHD_HTTP_SERVICE_UNAVAILABLE, "the server holds too many large requests");
    } else if (room == HTTP_PAST_SHARE) {
        refuse(exchange, MHD_HTTP_TOO_MANY_REQUESTS,
               "this tenant has too many large requests open");
    } else {
        bytes_append(&exchange->body, piece, length);
        count_body(exchange, exchange->counted + length);
    }
    return true;
}

static void end_body(HttpExchange *exchange) {
    exchange->body_ended = true;
    if (exchange->status == 0) {
        Bytes body = exchange->body;
        exchange->body = (Bytes){0};
        exchange->owner.on_body(exchange->owner.context, body);
    }
}

// The response.

// A small reply counts as none, so that it is never refused and takes no room from the others.
static size_t reply_weight(const HttpExchange *exchange, size_t reserved) {
    size_t bytes = exchange->output.capacity + reserved;
    return bytes > LIMIT_SMALL_REPLY_BYTES ? bytes : 0;
}

// After any change to `output` or `reserved`.
static void count_reply(HttpExchange *exchange) {
    Connection *connection = exchange->connection;
    size_t held = reply_weight(exchange, exchange->reserved);
    connection->http->load.reply_bytes += held - exchange->held;
    if (connection->account != NULL) {
        connection->account->reply_bytes += held - exchange->held;
    }
    exchange->held = held;
}

HttpRoom http_reserve(HttpExchange *exchange, size_t bytes) {
    const HttpAccount *account = exchange->connection->account;
    size_t wanted = reply_weight(exchange, bytes);
    HttpRoom room = HTTP_ROOM;
    if (wanted > exchange->held) {
        size_t more = wanted - exchange->held;
        room =
            find_room(account != NULL ? account->reply_bytes + more : 0,
                      exchange->connection->http->load.reply_bytes + more, LIMIT_ALL_REPLIES_BYTES);
    }
    if (room == HTTP_ROOM) {
        exchange->reserved = bytes;
        count_reply(exchange);
    }
    return room;
}

void http_add_header(HttpExchange *exchange, const char *name, const char *value) {
    bytes_append(&exchange->headers, name, strlen(name) + 1);
    bytes_append(&exchange->headers, value, strlen(value) + 1);
}

static void begin_response(HttpExchange *exchange, int status, const char *content_type) {
    INVARIANT(exchange->status == 0);
    exchange->status = status;
    http_add_header(exchange, MHD_HTTP_HEADER_CONTENT_TYPE, content_type);
    connection_resume(exchange->connection);
}

void http_respond(HttpExchange *exchange, int status, const char *content_type, Bytes body) {
    begin_response(exchange, status, content_type);
    exchange->output = body;
    bytes_shrink(&exchange->output);
    http_stream_end(exchange);
}

void http_stream_begin(HttpExchange *exchange, const char *content_type) {
    http_add_header(exchange, MHD_HTTP_HEADER_CACHE_CONTROL, "no-cache");
    http_add_header(exchange, "X-Accel-Buffering", "no"); // Or nginx holds the pieces back.
    begin_response(exchange, MHD_HTTP_OK, content_type);
}

void http_stream_write(HttpExchange *exchange, Slice piece) {
    size_t unread = exchange->output.length - exchange->taken;
    if (unread > LIMIT_UNREAD_STREAM_BYTES + exchange->largest_piece) {
        connection_drop(exchange->connection);
        return;
    }
    // Waiting until half is taken keeps the cost of moving the rest linear.
    if (exchange->taken >= unread) {
        bytes_consume(&exchange->output, exchange->taken);
        exchange->taken = 0;
    }
    exchange->largest_piece = MAX(exchange->largest_piece, piece.length);
    bytes_append(&exchange->output, piece.data, piece.length);
    exchange->reserved -= MIN(exchange->reserved, piece.length);
    count_reply(exchange);
    connection_resume(exchange->connection);
}

void http_stream_end(HttpExchange *exchange) {
    exchange->output_ended = true;
    exchange->reserved = 0;
    count_reply(exchange);
    exchange->owner = (HttpOwner){0};
    connection_resume(exchange->connection);
}

static ssize_t take_output(void *context, uint64_t position, char *buffer, size_t room) {
    (void)position;
    HttpExchange *exchange = context;
    if (exchange->connection->dropped) {
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    connection_set_deadline(exchange->connection,
                            exchange->connection->http->limits.unread_seconds);
    size_t length = MIN(room, exchange->output.length - exchange->taken);
    if (length > 0) {
        memcpy(buffer, exchange->output.data + exchange->taken, length);
        exchange->taken += length;
    } else if (exchange->output_ended) {
        return MHD_CONTENT_READER_END_OF_STREAM;
    } else {
        // A client that has caught up holds no room.
        bytes_free(&exchange->output);
        exchange->taken = 0;
        count_reply(exchange);
        connection_suspend(exchange->connection);
    }
    return (ssize_t)length;
}

static enum MHD_Result queue_response(HttpExchange *exchange) {
    bool whole = exchange->output_ended;
    size_t length = exchange->output.length;
    struct MHD_Response *response = MHD_create_response_from_callback(
        whole ? length : MHD_SIZE_UNKNOWN,
        whole ? MIN(length + 1, WHOLE_BLOCK_BYTES) : STREAM_BLOCK_BYTES, take_output, exchange,
        NULL);
    INVARIANT(response != NULL);
    const char *end = exchange->headers.data + exchange->headers.length;
    for (const char *name = exchange->headers.data; name < end;) {
        const char *value = name + strlen(name) + 1;
        MHD_add_response_header(response, name, value);
        name = value + strlen(value) + 1;
    }
    enum MHD_Result result =
        MHD_queue_response(exchange->connection->native, (unsigned)exchange->status, response);
    MHD_destroy_response(response);
    return result;
}

// The daemon's callbacks.

// Called for the headers, for each piece of the body, and then whenever the connection is not
// suspended, until a response is queued.
enum MHD_Result exchange_advance(void *context, struct MHD_Connection *native, const char *path,
                                 const char *method, const char *version, const char *upload,
                                 size_t *upload_size, void **state) {
    (void)context;
    (void)version;
    Connection *connection = connection_of(native);
    if (connection->dropped) {
        return MHD_NO;
    }
    HttpExchange *exchange = *state;
    if (exchange == NULL) {
        *state = exchange = memory_allocate(1, sizeof *exchange);
        *exchange = (HttpExchange){.connection = connection, .method = method, .path = path};
        exchange->header_names = list_names(native, MHD_HEADER_KIND);
        exchange->parameter_names = list_names(native, MHD_GET_ARGUMENT_KIND);
        connection->http->load.exchanges++;
        connection_set_deadline(connection, connection->http->limits.body_seconds);
        return begin(exchange) ? MHD_YES : queue_response(exchange);
    }
    if (*upload_size > 0) {
        bool go_on = receive(exchange, upload, *upload_size);
        *upload_size = 0;
        return go_on ? MHD_YES : MHD_NO;
    }
    if (!exchange->body_ended) {
        end_body(exchange);
    }
    if (exchange->status == 0) {
        connection_suspend(connection);
        return MHD_YES;
    }
    return queue_response(exchange);
}

void exchange_complete(void *context, struct MHD_Connection *native, void **state,
                       enum MHD_RequestTerminationCode reason) {
    (void)context;
    (void)native;
    (void)reason;
    HttpExchange *exchange = *state;
    if (exchange == NULL) {
        return;
    }
    disown(exchange);
    Http *http = exchange->connection->http;
    http->handler.on_end(exchange->tag, exchange->status);
    http->load.exchanges--;
    count_body(exchange, 0);
    connection_set_deadline(exchange->connection, http->limits.header_seconds);
    bytes_free(&exchange->body);
    bytes_free(&exchange->headers);
    bytes_free(&exchange->output);
    exchange->reserved = 0;
    count_reply(exchange);
    free(exchange->header_names);
    free(exchange->parameter_names);
    free(exchange);
    *state = NULL;
}
