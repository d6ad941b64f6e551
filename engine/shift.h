// The engine's side of --context-shift. The scheduler decides when a sequence shifts.
#pragma once

#include "engine/engine.h"
#include "engine/runner.h"
#include "scheduler/scheduler.h"

enum {
    SHIFT_MAX_TOKENS = 1 << 20, // Of output, unless the context is longer.
};

// Refuses a context that --keep leaves no room in. Call it once the pool is sized.
Status shift_check_settings(const Settings *settings, const Runner *runner, Error *error);

// What a setting of --keep comes to for a prompt, in tokens of whole blocks.
int32_t shift_kept_tokens(const EngineInfo *info, int32_t keep, int32_t prompt_count);

// Queues the moves of a shift.
void shift_move_blocks(Runner *runner, const Shift *shift);
