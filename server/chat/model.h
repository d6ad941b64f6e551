// A model, or an adapter on one, as requests see it.
#pragma once

#include "server/chat/dialect.h"

// It never changes, so any thread may read it.
typedef struct {
    const char *name;         // As replies have it: the adapter's, if there is one.
    const char *base_name;    // The model's own, and never an alias.
    const char *adapter_name; // Or NULL.
    const char *root; // Its name on the hub, or else `name`: a path on the server is not shown.
    int64_t loaded;   // Unix time.
    EngineModel *engine_model;
    Adapter *adapter; // Or NULL.
    const EngineInfo *info;
    const Settings *settings;
    const ClientLimits *limits;
    Dialect dialect;
    Sampling sampling;   // What a request starts from.
    int32_t most_tokens; // In a reply, whatever its request asks.
} ServedModel;
