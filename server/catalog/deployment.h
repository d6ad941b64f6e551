// One version of a model or of an adapter, from when it is first wanted until nothing holds it.
#pragma once

#include <sys/queue.h>

#include "config/models.h"
#include "server/metrics/model_metrics.h"
#include "server/request/served_model.h"

typedef enum {
    DEPLOYMENT_REMOTE, // Its files may have to be downloaded.
    DEPLOYMENT_FETCHING,
    DEPLOYMENT_QUEUED,
    DEPLOYMENT_LOADING,
    DEPLOYMENT_READY,
    DEPLOYMENT_FAILED,
} DeploymentState;

typedef struct Deployment {
    // These never change, so any thread may read them.
    const char *name;
    struct Deployment *base; // An adapter's model, which it holds. NULL for a model.
    json_t *recipe;          // Two of one base and one recipe would load the same.

    // A worker's while it fetches or loads, and then fixed.
    Settings settings; // A model's. A load changes only the names of its parsers.
    Status status;
    Error error;
    ServedModel served;

    // The loop's.
    DeploymentState state;
    int32_t holders;
    ModelMetrics *metrics; // Once it is ready. The versions of one name share them.
    ModelStats counted;    // What they have had from the engine.
    TAILQ_ENTRY(Deployment) link;
} Deployment;

// Adds to the entry's recipe what its files are, so that other weights at one path make another.
void deployment_complete_recipe(ModelEntry *entry);
json_t *deployment_adapter_recipe(const char *name, const char *path);

// Takes all that the entry has, and leaves it zeroed.
Deployment *deployment_of_model(ModelEntry *entry);
Deployment *deployment_of_adapter(Deployment *base, json_t *recipe);

// Each blocks, and leaves its result in `status`.
void deployment_fetch(Deployment *deployment, Engine *engine);
void deployment_load(Deployment *deployment, Engine *engine);

// The catalog frees those that nothing holds.
Deployment *deployment_hold(Deployment *deployment);
void deployment_release(Deployment *deployment);
// Gives back what the engine holds for it, if anything.
void deployment_unload(Deployment *deployment);
void deployment_free(Deployment *deployment);

// Itself, or an adapter's base.
const Deployment *deployment_model(const Deployment *deployment);
// Whether it is ready or has failed.
bool deployment_is_settled(const Deployment *deployment);
// Brings a model's metrics up to date with what the engine counts.
void deployment_count(Deployment *deployment);
