// The pieces of engine_open and engine_load, for a caller that opens or loads the parts itself.
#pragma once

#include "engine/engine.h"
#include "engine/executor/runner.h"

typedef struct {
    Runner runner;
    Tokenizer *tokenizer;
    ChatTemplate *chat_template; // May be NULL.
} EngineParts;

// Takes over the devices, and starts the thread.
Engine *engine_start(const SharedDevices *shared, const Settings *settings, EngineWake *wake,
                     void *context);

// One model loads at a time. Its runner is to be opened on the devices that this returns.
SharedDevices *engine_begin_load(Engine *engine);
// Whether steps of other models may be running meanwhile.
bool engine_has_models(const Engine *engine);
// Takes over the parts, even if it fails, and returns once the model can serve.
Status engine_end_load(Engine *engine, EngineParts *parts, const Settings *settings,
                       EngineModel **model, Error *error);
// Frees the parts.
void engine_abandon_load(Engine *engine, EngineParts *parts);

void engine_parts_free(EngineParts *parts);
