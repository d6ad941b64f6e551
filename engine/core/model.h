// A loaded model inside the engine.
#pragma once

#include "engine/core/batch.h"
#include "engine/core/mask_finder.h"
#include "engine/core/parts.h"
#include "scheduler/dispatcher.h"

struct EngineModel {
    Engine *engine;
    const Settings *settings; // Until it is unloaded.
    char *name;               // For the log.
    EngineParts parts;
    GenerationRules rules;
    SchedulerLimits limits;
    ModelMemory memory;
    BlockKey key; // Random, so that no other model or version has its blocks' keys.
    int64_t seed; // As in the settings.
    atomic_uint_least64_t seeds_drawn;
    atomic_uint_least64_t adapters_loaded;
    ModelStats stats; // Under the mailbox's lock.
    bool is_pinned;   // The mover has counted its copy on the host.

    // The rest belongs to the engine's thread.
    ModelQueue *queue;
    GenerationTracker tracker;
    MaskFinder mask_finder;
    BatchBuffers buffers;
    ItemOutcome *outcomes; // [slots], by item of the plan that is being committed.
};

typedef ARRAY_OF(EngineModel *) ModelList;

// Takes over the parts.
EngineModel *engine_model_create(Engine *engine, const EngineParts *parts,
                                 const Settings *settings);
void engine_model_free(EngineModel *model);

uint64_t engine_model_draw_seed(EngineModel *model);
// What the roots of the prefix cache are made from, until it is reset.
BlockKey engine_cache_key(const EngineModel *model);
// The longest sequence that the tenant's share of the pool holds.
int32_t engine_tenant_max_tokens(const EngineModel *model, int32_t tenant);
