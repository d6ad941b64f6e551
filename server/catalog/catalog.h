// The models and adapters that the server has, and the changes to them. It is the loop's.
//
// The settings say what is wanted, and the listing what is in force. A name passes to its new
// version once that has loaded, and a name that is not wanted goes once all that is wanted has
// loaded. So a load that fails takes nothing away. A version is unloaded when nothing holds it.
#pragma once

#include "config/watch.h"
#include "server/catalog/listing.h"
#include "server/catalog/worker.h"
#include "server/tenants/directory.h"

enum {
    CATALOG_LOADERS = 4, // So many adapters load at once.
};

typedef struct {
    const Settings *settings;
    const Directory *directory;
    Engine *engine; // NULL until loading starts.
    FileWatch watch;
    ModelListing *wanted;
    ModelListing *listing;
    TAILQ_HEAD(Deployments, Deployment) deployments; // The oldest first.
    Worker fetcher;                                  // So that a download holds up no other change.
    Worker loaders[CATALOG_LOADERS];
    uint64_t load_count; // Of those begun, so it numbers that of a model, which loads alone.
    bool is_starting;    // Until all that was first wanted has loaded.

    // Of what is wanted, as of the listing.
    int32_t pending_count;
    const Deployment *failed; // The first, or NULL.
    int32_t sequence_count;   // That the listing's models can run at once.
} Catalog;

// Reads what is wanted, and loads nothing yet. `wake` asks for a call of catalog_advance. Call
// catalog_close even if it fails.
Status catalog_open(Catalog *catalog, const Settings *settings, const Directory *directory,
                    EngineWake *wake, void *context, Error *error);
void catalog_start(Catalog *catalog, Engine *engine);
// While it starts: fails once a load has, and those beside it have ended.
Status catalog_check(const Catalog *catalog, Error *error);
// Whether a download or a load is under way. Neither can be interrupted.
bool catalog_is_busy(const Catalog *catalog);
// It must not be busy, and nothing else may hold its listings or deployments.
void catalog_close(Catalog *catalog);

// Takes up the loads that have ended, and starts the next. Returns whether any had.
bool catalog_advance(Catalog *catalog);
// Several times a second: reads the models file again if it has changed, or if `forced`, and
// unloads what nothing holds.
void catalog_poll(Catalog *catalog, bool forced);
// After the tenants have changed.
void catalog_follow_tenants(Catalog *catalog);

typedef struct {
    const char *name;
    const char *path;
    const char *tenant; // Or NULL.
    const char *model;  // NULL for the first that takes adapters.
    bool may_replace;
} AdapterOrder;

// Starts to load it. The caller holds `*deployment`, whose state will show how that ends. If it
// fails, the name is left as it was.
Status catalog_add_adapter(Catalog *catalog, const AdapterOrder *order, Deployment **deployment,
                           ApiError *error);
Status catalog_remove_adapter(Catalog *catalog, const char *name, ApiError *error);
