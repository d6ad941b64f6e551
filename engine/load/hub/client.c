#include "engine/load/hub/client.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "config/base/bytes.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/version.h"

enum {
    CONNECT_SECONDS = 15,
    STALL_SECONDS = 60,
    HURRIED_LIST_SECONDS = 2,
    RATE_WINDOW_SECONDS = 300, // The hub counts requests over this long.
    MAX_RATE_WAITS = 3,
    MAX_REDIRECTS = 8,
    MAX_RECORD_BYTES = 16 << 20,
};

struct HubClient {
    const HubSettings *settings;
    const char *model;
    HubPatience patience;
    const Log *log;
    CURL *curl; // Kept between requests, for its open connections.
    struct curl_slist *headers;
};

typedef struct {
    char error_code[32];
    char error_message[200];
    char rate_limit[64]; // As in: "api";r=0;t=55
    char etag[HUB_ETAG_CAPACITY];
} ReplyHeaders;

// One request, through all of its redirects.
typedef struct {
    CURL *curl;
    HubReceiver *receive; // NULL asks for the headers alone.
    void *context;
    int64_t offset;
    const char *range;    // NULL for the whole.
    long timeout_seconds; // 0 for none.
    Error *error;

    Status received;
    ReplyHeaders last;
    HubFile linked; // What a redirect says of the file that it leads to.
} Exchange;

// Copies the header's value, as far as it is printable, if its name is `name`.
static bool read_header(const char *line, const char *name, char *value, size_t capacity) {
    if (strncasecmp(line, name, strlen(name)) != 0) {
        return false;
    }
    line += strlen(name);
    line += strspn(line, " \t");
    int length = 0;
    while (isprint((unsigned char)line[length])) {
        length++;
    }
    snprintf(value, capacity, "%.*s", length, line);
    return true;
}

// A header's value, less quotes and the mark of a weak ETag.
static void read_etag(const char *line, const char *name, char etag[HUB_ETAG_CAPACITY]) {
    char value[HUB_ETAG_CAPACITY];
    if (read_header(line, name, value, sizeof value)) {
        const char *start = value + (strncmp(value, "W/", 2) == 0 ? 2 : 0);
        start += *start == '"';
        snprintf(etag, HUB_ETAG_CAPACITY, "%.*s", (int)strcspn(start, "\""), start);
    }
}

static bool is_described(const HubFile *file) {
    return file->etag[0] != '\0' && file->size >= 0;
}

static size_t on_header(char *data, size_t size, size_t count, void *context) {
    Exchange *exchange = context;
    char line[256];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), data);
    ReplyHeaders *last = &exchange->last;
    if (strncmp(line, "HTTP/", strlen("HTTP/")) == 0) {
        *last = (ReplyHeaders){0};
    }
    read_header(line, "x-error-code:", last->error_code, sizeof last->error_code);
    read_header(line, "x-error-message:", last->error_message, sizeof last->error_message);
    read_header(line, "ratelimit:", last->rate_limit, sizeof last->rate_limit);
    read_etag(line, "etag:", last->etag);
    read_etag(line, "x-linked-etag:", exchange->linked.etag);
    char number[24];
    if (read_header(line, "x-linked-size:", number, sizeof number)) {
        exchange->linked.size = strtoll(number, NULL, 10);
    }
    // The storage behind a redirect has nothing to add, and its links may be signed for GET alone.
    bool enough = exchange->receive == NULL && is_described(&exchange->linked);
    return enough ? 0 : size * count;
}

static long http_status(CURL *curl) {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t on_body(char *data, size_t size, size_t count, void *context) {
    Exchange *exchange = context;
    long status = http_status(exchange->curl);
    if (status >= 300) {
        return 0;
    }
    exchange->received =
        exchange->offset > 0 && status != 206
            ? error_set(exchange->error, STATUS_UNSUPPORTED, "the server cannot resume a download")
            : exchange->receive(exchange->context, data, size * count, exchange->error);
    return exchange->received == STATUS_OK ? size * count : 0;
}

// The seconds for which the last reply says to send no more, or 0 if it names none.
static long rate_wait(const Exchange *exchange) {
    if (http_status(exchange->curl) != 429) {
        return 0;
    }
    const char *reset = strstr(exchange->last.rate_limit, "t=");
    // That header is on every reply, and is the cause only if no request remains.
    if (reset != NULL && strstr(exchange->last.rate_limit, "r=0") != NULL) {
        return 1 + (long)MIN(strtoul(reset + strlen("t="), NULL, 10), INT32_MAX);
    }
    curl_off_t seconds = 0;
    curl_easy_getinfo(exchange->curl, CURLINFO_RETRY_AFTER, &seconds);
    return (long)MAX(seconds, 0);
}

static Status explain_refusal(const HubClient *client, const Exchange *exchange, long status) {
    const char *endpoint = client->settings->endpoint;
    Error *error = exchange->error;
    if (strcmp(exchange->last.error_code, "GatedRepo") == 0) {
        return error_set(error, STATUS_INVALID,
                         "the model is gated: accept its terms at %s/%s and set HF_TOKEN to a "
                         "token of that account",
                         endpoint, client->model);
    }
    if (strcmp(exchange->last.error_code, "RevisionNotFound") == 0) {
        return error_set(error, STATUS_NOT_FOUND, "the model has no such revision");
    }
    if (strcmp(exchange->last.error_code, "EntryNotFound") == 0) {
        return error_set(error, STATUS_NOT_FOUND, "%s has no such file", endpoint);
    }
    const char *message = exchange->last.error_message;
    if (status == 401 && strstr(message, "Invalid credentials") != NULL) {
        return error_set(error, STATUS_INVALID,
                         "%s rejects the token in HF_TOKEN, or the saved one", endpoint);
    }
    if (rate_wait(exchange) > 0) {
        return error_set(error, STATUS_SYSTEM, "%s takes no more requests for %ld s%s", endpoint,
                         rate_wait(exchange),
                         client->headers != NULL ? "" : "; it allows more with HF_TOKEN");
    }
    // The hub answers 401 for a model that does not exist, so as not to reveal private ones.
    if (status == 401 || status == 404) {
        return error_set(error, STATUS_NOT_FOUND, "no such folder, and no such model at %s (%s)",
                         endpoint,
                         client->headers != NULL ? "or HF_TOKEN does not give access to it"
                                                 : "a private one needs HF_TOKEN");
    }
    return error_set(error, status == 429 || status >= 500 ? STATUS_BUSY : STATUS_SYSTEM,
                     "%s answered with HTTP status %ld%s%s", endpoint, status,
                     message[0] != '\0' ? ": " : "", message);
}

static CURLcode perform(HubClient *client, const char *url, Exchange *exchange, char *cause) {
    CURL *curl = exchange->curl = client->curl;
    exchange->linked = (HubFile){.size = -1};
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(exchange->receive == NULL));
    curl_easy_setopt(curl, CURLOPT_RANGE, exchange->range);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, exchange->timeout_seconds);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);
    return code;
}

// Frees `url`.
static Status request(HubClient *client, char *url, Exchange *exchange) {
    char cause[CURL_ERROR_SIZE] = "";
    CURLcode code = perform(client, url, exchange, cause);
    for (int waits = 0; client->patience == HUB_PATIENT && waits < MAX_RATE_WAITS; waits++) {
        long seconds = rate_wait(exchange);
        if (seconds == 0 || seconds > RATE_WINDOW_SECONDS + 1) {
            break;
        }
        explain_refusal(client, exchange, 429);
        log_warning(client->log, "waiting, since %s", exchange->error->message);
        sleep((unsigned)seconds);
        code = perform(client, url, exchange, cause);
    }
    free(url);

    TRY(exchange->received);
    long status = http_status(client->curl);
    if (status >= 400) {
        return explain_refusal(client, exchange, status);
    }
    if (code == CURLE_OK || (exchange->receive == NULL && is_described(&exchange->linked))) {
        return STATUS_OK;
    }
    return error_set(exchange->error, STATUS_BUSY, "cannot get it from %s: %s",
                     client->settings->endpoint,
                     cause[0] != '\0' ? cause : curl_easy_strerror(code));
}

void hub_client_start(void) {
    // If this fails, so does the first client.
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

Status hub_client_open(const HubSettings *hub, const char *model, HubPatience patience,
                       const Log *log, HubClient **client, Error *error) {
    // A token that came from a file or a Secret often has a line break after it.
    static const char space[] = " \t\r\n";
    const char *token = hub->token != NULL ? hub->token + strspn(hub->token, space) : "";
    size_t length = strcspn(token, space);
    if (token[length + strspn(token + length, space)] != '\0') {
        return error_set(error, STATUS_INVALID, "HF_TOKEN holds more than one word");
    }
    CURL *curl = curl_easy_init();
    if (curl == NULL) {
        return error_set(error, STATUS_SYSTEM, "libcurl could not start");
    }
    struct curl_slist *headers = NULL;
    if (length > 0) {
        // libcurl drops this header when a redirect changes the host, the port or the scheme.
        AUTO_FREE char *authorization =
            memory_format("Authorization: Bearer %.*s", (int)length, token);
        headers = curl_slist_append(NULL, authorization);
    }
    if (hub->certificates != NULL) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, hub->certificates);
    }
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "pagoda/" PAGODA_VERSION);
    // Otherwise an endpoint with no scheme would be sent the token in the clear.
    curl_easy_setopt(curl, CURLOPT_DEFAULT_PROTOCOL, "https");
    // With no such header a server may compress, and then sizes and ranges are not the file's.
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    *client =
        memory_copy(&(HubClient){hub, model, patience, log, curl, headers}, 1, sizeof **client);
    return STATUS_OK;
}

void hub_client_close(HubClient *client) {
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->headers);
    free(client);
}

static Status receive_record(void *context, const char *data, size_t length, Error *error) {
    Bytes *text = context;
    if (text->length + length > MAX_RECORD_BYTES) {
        return error_set(error, STATUS_TOO_LARGE, "the hub's list of files is over %d bytes",
                         MAX_RECORD_BYTES);
    }
    bytes_append(text, data, length);
    return STATUS_OK;
}

Status hub_client_list(HubClient *client, const char *revision, json_t **record, Error *error) {
    char *escaped = curl_easy_escape(client->curl, revision, 0);
    char *url = memory_format("%s/api/models/%s/revision/%s", client->settings->endpoint,
                              client->model, escaped);
    curl_free(escaped);
    AUTO_FREE Bytes text = {0};
    Exchange exchange = {.receive = receive_record,
                         .context = &text,
                         .timeout_seconds =
                             client->patience == HUB_HURRIED ? HURRIED_LIST_SECONDS : STALL_SECONDS,
                         .error = error};
    TRY(request(client, url, &exchange));
    *record = json_loadb(bytes_slice(&text).data, text.length, 0, NULL);
    if (*record == NULL) {
        return error_set(error, STATUS_SYSTEM, "%s did not answer with JSON, as a hub does",
                         client->settings->endpoint);
    }
    return STATUS_OK;
}

static char *file_url(const HubClient *client, const char *commit, const char *name) {
    return memory_format("%s/%s/resolve/%s/%s", client->settings->endpoint, client->model, commit,
                         name);
}

Status hub_client_describe(HubClient *client, const char *commit, const char *name, HubFile *file,
                           Error *error) {
    Exchange exchange = {.timeout_seconds = STALL_SECONDS, .error = error};
    TRY(request(client, file_url(client, commit, name), &exchange));
    *file = exchange.linked;
    if (file->etag[0] == '\0') {
        memcpy(file->etag, exchange.last.etag, sizeof file->etag);
    }
    if (file->size < 0) {
        curl_off_t length = -1;
        curl_easy_getinfo(client->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
        file->size = length;
    }
    if (!is_described(file)) {
        return error_set(error, STATUS_SYSTEM, "the hub gave no checksum or no size");
    }
    return STATUS_OK;
}

Status hub_client_download(HubClient *client, const char *commit, const char *name, int64_t offset,
                           int64_t count, HubReceiver *receive, void *context, Error *error) {
    char range[48];
    int length = snprintf(range, sizeof range, "%" PRId64 "-", offset);
    if (count > 0) {
        snprintf(range + length, sizeof range - (size_t)length, "%" PRId64, offset + count - 1);
    }
    Exchange exchange = {.receive = receive,
                         .context = context,
                         .offset = offset,
                         .range = offset > 0 || count > 0 ? range : NULL,
                         .error = error};
    return request(client, file_url(client, commit, name), &exchange);
}
