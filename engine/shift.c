#include "engine/shift.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

Status shift_check_settings(const Settings *settings, const Runner *runner, Error *error) {
    int32_t block_size = runner->limits.block_size;
    int32_t least =
        ROUND_UP(MAX(settings->keep, 0), block_size) + SEQUENCE_SHIFT_BLOCKS * block_size;
    if (settings->context_shift && runner->max_model_len < least) {
        return error_set(error, STATUS_INVALID,
                         "--context-shift with --keep %d and blocks of %d needs a context of %d "
                         "tokens, but max-model-len is %d",
                         settings->keep, block_size, least, runner->max_model_len);
    }
    return STATUS_OK;
}

int32_t shift_kept_tokens(const EngineInfo *info, int32_t keep, int32_t prompt_count) {
    if (keep != SETTINGS_KEEP_PROMPT) {
        return ROUND_UP(keep, info->block_size);
    }
    // A prompt that filled the context would leave the model no sight of its own words.
    int32_t blocks = info->max_model_len / info->block_size;
    int32_t most = MIN(blocks / 2, blocks - SEQUENCE_SHIFT_BLOCKS);
    return MIN(DIVIDE_UP(prompt_count, info->block_size), most) * info->block_size;
}

void shift_move_blocks(Runner *runner, const Shift *shift) {
    BlockMove *moves = memory_allocate(shift->count, sizeof *moves);
    for (int32_t i = 0; i < shift->count; i++) {
        moves[i] = (BlockMove){shift->pairs[i].from, shift->pairs[i].to, shift->distance};
    }
    runner_move_blocks(runner, moves, shift->count);
    free(moves);
}
