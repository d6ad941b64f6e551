// The batches that a replay is put through, from the plainest on, so that the first failure says
// the most.
#include "tests/unit/kernels/replay.h"

static void token_by_token(Replay *replay) {
    replay_restart(replay, 2, 0);
    while (replay_rows_left(replay, 2) > 0) {
        replay_add_rows(replay, 2, 1);
        replay_step(replay, "token by token");
    }
}

// Shorter and longer than a convolution, and than a kernel's own chunks.
static void in_chunks(Replay *replay) {
    static const int32_t sizes[] = {2, 1, 3, 17, 1, 2, 16, 15, 33, 64, 65};
    replay_restart(replay, 3, 0);
    for (size_t i = 0; replay_rows_left(replay, 3) > 0; i++) {
        replay_add_rows(replay, 3, sizes[i % COUNT_OF(sizes)]);
        replay_step(replay, "in chunks");
    }
}

// Most of a text, in a slot and blocks that hold the other text or NaN.
static void after_another_owner(Replay *replay) {
    static const struct {
        int32_t last_text;
        int32_t first_rows;
    } turns[] = {{1, 1}, {1, 2}, {REPLAY_NAN_TEXT, 1}, {REPLAY_NAN_TEXT, 2}, {REPLAY_NAN_TEXT, 9}};
    for (size_t i = 0; i < COUNT_OF(turns); i++) {
        replay_restart(replay, 0, turns[i].last_text);
        replay_add_rows(replay, 0, replay->length);
        replay_step(replay, "a slot's last owner");
        replay_restart(replay, 0, 0);
        replay_add_rows(replay, 0, turns[i].first_rows);
        replay_step(replay, "first in a reused slot");
        replay_add_rows(replay, 0, 4);
        replay_step(replay, "second in a reused slot");
    }
}

static void copy_stream(Replay *replay, int32_t from, int32_t to) {
    Rig *rig = replay->rig;
    const Stream *source = &replay->streams[from];
    Stream *copy = &replay->streams[to];
    copy->text = source->text;
    copy->position = source->position;
    if (rig->limits.state_size > 0) {
        op_copy_state(rig->instance, from + 1, to + 1);
    }
    for (int32_t i = 0; i < DIVIDE_UP(source->position, rig->limits.block_size); i++) {
        BlockMove move = {source->blocks[i], copy->blocks[i], 0};
        op_move_blocks(rig->instance, &move, 1);
    }
}

// A snapshot, and a copy of that at once. Each goes on later, and in its own way.
static void from_copies(Replay *replay) {
    int32_t last = replay->stream_count - 1;
    replay_restart(replay, 1, 0);
    replay_add_rows(replay, 1, replay->length / 2);
    replay_step(replay, "before a copy");
    copy_stream(replay, 1, last);
    copy_stream(replay, last, 0);
    replay_add_rows(replay, 1, 3);
    replay_step(replay, "the source of a copy");
    replay_add_rows(replay, last, 1);
    replay_step(replay, "a copy");
    replay_add_rows(replay, 0, replay->length);
    replay_add_rows(replay, last, 1);
    replay_step(replay, "a copy, and a copy of it");
}

// Adds at most `rows` of the next stream that the batch lacks. One that has ended begins a new
// text.
static void add_next(Replay *replay, int32_t first, int32_t rows, int32_t new_text) {
    int32_t stream = (first + replay->batch.step.sequence_count) % replay->stream_count;
    if (replay_rows_left(replay, stream) == 0) {
        replay_restart(replay, stream, new_text);
    }
    replay_add_rows(replay, stream, rows);
}

static bool has_room(const Replay *replay, int32_t rows) {
    const StepBatch *step = &replay->batch.step;
    return step->row_count < rows && step->sequence_count < replay->stream_count;
}

// As the longest chunks, and as decodes twice: a recording meets other slots, lengths and inputs.
static void at_every_row_count(Replay *replay) {
    for (int i = 0; i < RIG_ROW_COUNTS && rig_row_counts[i] <= replay->most_rows; i++) {
        int32_t rows = rig_row_counts[i];
        for (int32_t stream = 0; has_room(replay, rows); stream++) {
            replay_restart(replay, stream, 0);
            replay_add_rows(replay, stream, rows - replay->batch.step.row_count);
        }
        replay_step(replay, "chunks of each row count");
        for (int32_t turn = 0; turn < 2 && rows <= replay->stream_count; turn++) {
            while (has_room(replay, rows)) {
                add_next(replay, 5 * turn, 1, (int32_t)rig_random(replay->rig, REPLAY_TEXTS));
            }
            replay_step(replay, "decodes of each row count");
        }
    }
}

// Decodes and chunks in any order, some of them NaN. Every third step has decodes alone.
static void in_a_crowd(Replay *replay) {
    Rig *rig = replay->rig;
    int32_t most_rows = MIN(replay->most_rows, 300);
    for (int32_t step = 0; step < (rig_tests_gpu() ? 36 : 9); step++) {
        int32_t first = (int32_t)rig_random(rig, 8);
        int32_t sequences = 2 + (int32_t)(rig_random(rig, replay->stream_count) >> step % 4);
        replay_restart(replay, first + 1, step % (REPLAY_TEXTS + 1));
        while (has_room(replay, most_rows) && replay->batch.step.sequence_count < sequences) {
            bool decodes = step % 3 == 0 || rig_random(rig, 3) > 0;
            int32_t rows = decodes ? 1 : 2 + (int32_t)(rig_random(rig, 80) >> step % 5);
            int32_t text = (int32_t)rig_random(rig, REPLAY_TEXTS + 1);
            add_next(replay, first, MIN(rows, most_rows - replay->batch.step.row_count), text);
        }
        replay_step(replay, "in a crowd");
    }
}

void replay_perform(Replay *replay) {
    const Rig *rig = replay->rig;
    if (replay_begin(replay)) {
        if (rig->limits.state_size > 0 || rig->kv_numbers > 0) {
            token_by_token(replay);
            in_chunks(replay);
            after_another_owner(replay);
            from_copies(replay);
        }
        at_every_row_count(replay);
        in_a_crowd(replay);
    }
    replay_destroy(replay);
}
