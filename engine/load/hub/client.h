// The hub's HTTP interface, for one model. The token goes to the endpoint's own host alone.
#pragma once

#include <jansson.h>

#include "config/settings.h"

enum {
    HUB_ETAG_CAPACITY = 72
};

typedef struct HubClient HubClient;

typedef enum {
    HUB_PATIENT, // Waits out the hub's rate limit.
    HUB_HURRIED, // For a cached model that would run without an answer.
} HubPatience;

// What the hub says of a file. The etag is a SHA-256 for a file in LFS, else git's SHA-1.
typedef struct {
    char etag[HUB_ETAG_CAPACITY];
    int64_t size;
} HubFile;

// Takes the bytes of a download as they come. A failure ends the download.
typedef Status HubReceiver(void *context, const char *data, size_t length, Error *error);

// Before the program has a second thread.
void hub_client_start(void);
// `hub`, `model` and `log` must outlive the client.
Status hub_client_open(const HubSettings *hub, const char *model, HubPatience patience,
                       const Log *log, HubClient **client, Error *error);
void hub_client_close(HubClient *client);

// The hub's record of a revision: "sha", its commit, and "siblings", its files. The caller
// releases `*record`, and must check every name in it.
Status hub_client_list(HubClient *client, const char *revision, json_t **record, Error *error);

Status hub_client_describe(HubClient *client, const char *commit, const char *name, HubFile *file,
                           Error *error);

// Asks for `count` bytes from `offset`, or with 0 for all that follow. More may come. STATUS_BUSY
// means that another try may get further, and STATUS_UNSUPPORTED that the server can only start
// from byte 0.
Status hub_client_download(HubClient *client, const char *commit, const char *name, int64_t offset,
                           int64_t count, HubReceiver *receive, void *context, Error *error);
