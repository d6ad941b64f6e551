// The second half of engine_load, for a caller that has loaded the parts itself.
#pragma once

#include "engine/engine.h"
#include "engine/executor/runner.h"

typedef struct {
    Runner runner;
    Tokenizer *tokenizer;
    ChatTemplate *chat_template; // May be NULL.
} EngineParts;

// Takes over the parts, and returns once the model can serve.
EngineModel *engine_adopt(Engine *engine, const EngineParts *parts, const Settings *settings);

void engine_parts_free(EngineParts *parts);
