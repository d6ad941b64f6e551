#include "engine/load/hub/client.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/base/bytes.h"
#include "config/base/memory.h"
#include "config/version.h"

enum {
    CONNECT_SECONDS = 15,
    STALL_SECONDS = 60,
    MAX_REDIRECTS = 8,
    MAX_RECORD_BYTES = 16 << 20,
};

struct HubClient {
    const HubSettings *settings;
    const char *model;
    CURL *curl; // Kept between requests, for its open connections.
    struct curl_slist *headers;
};

// One request, through all of its redirects.
typedef struct {
    CURL *curl;
    HubReceiver *receive; // NULL asks for the headers alone.
    void *context;
    int64_t offset;
    long timeout_seconds; // 0 for none.
    Error *error;

    Status received;
    char error_code[32];
    char etag[HUB_ETAG_CAPACITY]; // Of the last reply.
    HubFile linked;               // What a redirect says of the file that it leads to.
} Exchange;

// Copies the header's value, less quotes and the mark of a weak ETag, if its name is `name`.
static bool read_header(const char *line, const char *name, char *value, size_t capacity) {
    if (strncasecmp(line, name, strlen(name)) != 0) {
        return false;
    }
    line += strlen(name);
    line += strspn(line, " \t");
    line += strncmp(line, "W/", 2) == 0 ? 2 : 0;
    line += *line == '"';
    snprintf(value, capacity, "%.*s", (int)strcspn(line, "\"\r\n"), line);
    return true;
}

static bool is_described(const HubFile *file) {
    return file->etag[0] != '\0' && file->size >= 0;
}

static size_t on_header(char *data, size_t size, size_t count, void *context) {
    Exchange *exchange = context;
    char line[128];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), data);
    read_header(line, "x-error-code:", exchange->error_code, sizeof exchange->error_code);
    read_header(line, "etag:", exchange->etag, sizeof exchange->etag);
    read_header(line, "x-linked-etag:", exchange->linked.etag, sizeof exchange->linked.etag);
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
    if (http_status(exchange->curl) >= 300) {
        return 0;
    }
    exchange->received = exchange->receive(exchange->context, data, size * count, exchange->error);
    return exchange->received == STATUS_OK ? size * count : 0;
}

static Status explain_refusal(const HubClient *client, const Exchange *exchange, long status) {
    const char *endpoint = client->settings->endpoint;
    Error *error = exchange->error;
    if (strcmp(exchange->error_code, "GatedRepo") == 0) {
        return error_set(error, STATUS_INVALID,
                         "the model is gated: accept its terms at %s/%s and set HF_TOKEN to a "
                         "token of that account",
                         endpoint, client->model);
    }
    if (strcmp(exchange->error_code, "RevisionNotFound") == 0) {
        return error_set(error, STATUS_NOT_FOUND, "the model has no such revision");
    }
    if (strcmp(exchange->error_code, "EntryNotFound") == 0) {
        return error_set(error, STATUS_NOT_FOUND, "%s has no such file", endpoint);
    }
    // The hub answers 401 for a model that does not exist, so as not to reveal private ones.
    if (status == 401 || status == 404) {
        return error_set(error, STATUS_NOT_FOUND, "no such folder, and no such model at %s (%s)",
                         endpoint,
                         client->headers != NULL ? "or HF_TOKEN does not give access to it"
                                                 : "a private one needs HF_TOKEN");
    }
    return error_set(error, status == 429 || status >= 500 ? STATUS_BUSY : STATUS_SYSTEM,
                     "%s answered with HTTP status %ld", endpoint, status);
}

static CURLcode perform(HubClient *client, const char *url, Exchange *exchange, char *cause) {
    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(exchange->receive == NULL));
    curl_easy_setopt(curl, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)exchange->offset);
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
    exchange->curl = client->curl;
    exchange->linked.size = -1;
    char cause[CURL_ERROR_SIZE] = "";
    CURLcode code = perform(client, url, exchange, cause);
    free(url);

    TRY(exchange->received);
    long status = http_status(client->curl);
    if (status >= 400) {
        return explain_refusal(client, exchange, status);
    }
    if (code == CURLE_OK || (exchange->receive == NULL && is_described(&exchange->linked))) {
        return STATUS_OK;
    }
    return error_set(exchange->error, code == CURLE_RANGE_ERROR ? STATUS_UNSUPPORTED : STATUS_BUSY,
                     "cannot get it from %s: %s", client->settings->endpoint,
                     cause[0] != '\0' ? cause : curl_easy_strerror(code));
}

Status hub_client_open(const HubSettings *hub, const char *model, HubClient **client,
                       Error *error) {
    if (hub->token != NULL && strpbrk(hub->token, "\r\n") != NULL) {
        return error_set(error, STATUS_INVALID, "HF_TOKEN holds a line break");
    }
    CURL *curl = curl_easy_init();
    if (curl == NULL) {
        return error_set(error, STATUS_SYSTEM, "libcurl could not start");
    }
    struct curl_slist *headers = NULL;
    if (hub->token != NULL) {
        // libcurl drops this header when a redirect changes the host, the port or the scheme.
        char *authorization = memory_format("Authorization: Bearer %s", hub->token);
        headers = curl_slist_append(NULL, authorization);
        free(authorization);
    }
    if (hub->certificates != NULL) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, hub->certificates);
    }
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "pagoda/" PAGODA_VERSION);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    *client = memory_copy(&(HubClient){hub, model, curl, headers}, 1, sizeof **client);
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

Status hub_client_list(HubClient *client, const char *revision, long timeout_seconds,
                       json_t **record, Error *error) {
    char *escaped = curl_easy_escape(client->curl, revision, 0);
    char *url = memory_format("%s/api/models/%s/revision/%s", client->settings->endpoint,
                              client->model, escaped);
    curl_free(escaped);
    Bytes text = {0};
    Exchange exchange = {.receive = receive_record,
                         .context = &text,
                         .timeout_seconds = timeout_seconds,
                         .error = error};
    Status status = request(client, url, &exchange);
    if (status == STATUS_OK) {
        *record = json_loadb(bytes_slice(&text).data, text.length, 0, NULL);
        if (*record == NULL) {
            status = error_set(error, STATUS_SYSTEM, "%s did not answer with JSON, as a hub does",
                               client->settings->endpoint);
        }
    }
    bytes_free(&text);
    return status;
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
        memcpy(file->etag, exchange.etag, sizeof file->etag);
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
                           HubReceiver *receive, void *context, Error *error) {
    Exchange exchange = {.receive = receive, .context = context, .offset = offset, .error = error};
    return request(client, file_url(client, commit, name), &exchange);
}
