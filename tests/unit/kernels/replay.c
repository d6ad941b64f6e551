#include "tests/unit/kernels/replay.h"

#include <math.h>
#include <string.h>

enum {
    MOST_FAILURES = 4, // That one replay reports.
};

static int32_t text_length(const Replay *replay, int32_t text) {
    return text == 0 ? replay->length : DIVIDE_UP(replay->length, 3);
}

Replay *replay_create(Rig *rig, StepLimits limits, int32_t kv_layers, int32_t length) {
    Replay *replay = memory_allocate(1, sizeof *replay);
    replay->rig = rig;
    replay->length = length;
    replay->places = length + text_length(replay, 1);
    // The largest states are copied to the device in NaN, which takes time.
    int32_t most_streams = limits.state_size > 1 << 18 ? 72 : REPLAY_MAX_STREAMS;
    replay->stream_count = rig_tests_gpu() ? most_streams : 17;
    replay->most_rows = rig_tests_gpu() ? RIG_MAX_ROWS : 130;
    limits.rows =
        MIN(ROUND_UP(MAX(replay->most_rows, 2 * length), BACKEND_WIDTH_UNIT), RIG_MAX_ROWS);
    limits.sequences = replay->stream_count;
    limits.length = length;
    limits.block_size = MAX(limits.block_size, 16);
    limits.given_rows = limits.given_rows > 0 ? limits.rows : 0;
    rig_prepare(rig, limits, kv_layers, limits.sequences * DIVIDE_UP(length, limits.block_size));
    for (int32_t i = 0; i < replay->stream_count; i++) {
        replay->streams[i].blocks = rig_take_blocks(rig, length);
    }
    return replay;
}

void replay_destroy(Replay *replay) {
    if (!replay->rig->is_reference && !replay->rig->is_deterministic) {
        cr_log_info("%s: %d steps, at worst %.2f of the tolerance", replay->rig->label,
                    replay->steps, replay->worst);
    }
    for (int32_t i = 0; i < REPLAY_MAX_VIEWS; i++) {
        free(replay->inputs[i].values);
        free(replay->outputs[i].values);
    }
    free(replay);
}

View replay_allocate(const Replay *replay, int32_t width) {
    Rig *rig = replay->rig;
    return rig_allocate(rig, rig->instance->activation_format, (size_t)rig->limits.rows * width);
}

void replay_add_input(Replay *replay, View view, Format format, int32_t width, float *values) {
    replay->inputs[replay->input_count++] = (ReplayedRows){view, format, width, .values = values};
}

static View add_activations(Replay *replay, int32_t width, float *values) {
    View view = replay_allocate(replay, width);
    replay_add_input(replay, view, replay->rig->instance->activation_format, width, values);
    return view;
}

View replay_add_uniform(Replay *replay, int32_t width, float size) {
    size_t count = (size_t)replay->places * width;
    return add_activations(replay, width, rig_uniform(replay->rig, count, -size, size));
}

View replay_add_inputs_of(Replay *replay, const MatrixShape *shape) {
    return add_activations(replay, shape->inputs, rig_inputs(replay->rig, shape, replay->places));
}

void replay_add_output(Replay *replay, ReplayedRows output) {
    output.values = memory_allocate((size_t)replay->places * output.width, sizeof(float));
    replay->outputs[replay->output_count++] = output;
}

void replay_add_update(Replay *replay, const ResidualUpdate *update, int32_t hidden,
                       float tolerance) {
    Format format = replay->rig->instance->activation_format;
    replay_add_output(replay, (ReplayedRows){update->residual, FORMAT_F32, hidden, NULL, "residual",
                                             0, tolerance});
    ReplayedRows normed = {
        update->normed, format, hidden, NULL, "normed", 1, 1.5f * tolerance + rig_roundoff(format)};
    if (update->norm.weight.buffer == NULL) {
        normed.name = "normed, which an absent norm leaves alone";
        normed.tolerance = 0;
    }
    replay_add_output(replay, normed);
}

void replay_restart(Replay *replay, int32_t stream, int32_t text) {
    replay->streams[stream].text = text;
    replay->streams[stream].position = 0;
}

int32_t replay_rows_left(const Replay *replay, int32_t stream) {
    return text_length(replay, replay->streams[stream].text) - replay->streams[stream].position;
}

void replay_add_rows(Replay *replay, int32_t index, int32_t rows) {
    Stream *stream = &replay->streams[index];
    Batch *batch = &replay->batch;
    rows = MIN(rows, replay_rows_left(replay, index));
    for (int32_t i = 0; i < rows; i++) {
        int32_t place = stream->text * replay->length + stream->position++;
        replay->row_places[batch->step.row_count + i] =
            stream->text == REPLAY_NAN_TEXT ? -1 : place;
    }
    batch_add_sequence(batch, rows, stream->position, stream->blocks);
    batch->sequences[batch->step.sequence_count - 1].state_slot = BACKEND_NULL_STATE + 1 + index;
}

// The rows that a backend may pad the batch with are NaN too.
static void upload(const Replay *replay, const ReplayedRows *input) {
    int32_t rows = replay->batch.step.row_count;
    size_t width = input->width;
    size_t count = ROUND_UP(rows, BACKEND_WIDTH_UNIT) * width;
    float *values = memset(memory_allocate(count, sizeof *values), 0xFF, count * sizeof *values);
    for (int32_t row = 0; row < rows; row++) {
        if (replay->row_places[row] >= 0) {
            memcpy(values + row * width, input->values + replay->row_places[row] * width,
                   width * sizeof *values);
        }
    }
    rig_upload(replay->rig, input->view, input->format, values, count);
    free(values);
}

// How one output of one step departs from one standard.
typedef struct {
    const char *standard;
    int32_t wrong_rows;
    size_t wrong_numbers;
    double worst;
    // The first wrong number.
    int32_t first_row;
    int32_t last_row;
    size_t column;
    float got;
    float wanted;
} Departure;

static void compare_row(Departure *departure, int32_t row, Numbers got, float *wanted,
                        float tolerance) {
    Mismatch bad = numbers_compare(got, (Numbers){wanted, got.count}, tolerance);
    if (bad.count == 0) {
        return;
    }
    if (departure->wrong_rows++ == 0) {
        departure->first_row = row;
        departure->column = bad.first;
        departure->got = got.values[bad.first];
        departure->wanted = wanted[bad.first];
    }
    departure->last_row = row;
    departure->wrong_numbers += bad.count;
    departure->worst = fmax(departure->worst, bad.worst);
}

static void report(Replay *replay, const char *schedule, const ReplayedRows *output,
                   const Departure *departure) {
    if (departure->wrong_rows == 0 || replay->failures++ >= MOST_FAILURES) {
        return;
    }
    const StepSequence *sequence = replay->batch.sequences;
    while (departure->first_row >= sequence->first_row + sequence->row_count) {
        sequence++;
    }
    int32_t start = sequence->length - sequence->row_count;
    cr_expect_fail(
        "%s: %s, step %d (%d rows in %d sequences): %s is not %s. %zu numbers in %d rows "
        "from %d to %d are wrong, by up to %.3g tolerances. The first is column %zu of %d "
        "at position %d, in a piece of %d from position %d in slot %d: %.9g, not %.9g",
        replay->rig->label, schedule, replay->steps, replay->batch.step.row_count,
        replay->batch.step.sequence_count, output->name, departure->standard,
        departure->wrong_numbers, departure->wrong_rows, departure->first_row, departure->last_row,
        departure->worst, departure->column, output->width,
        start + departure->first_row - sequence->first_row, sequence->row_count, start,
        sequence->state_slot, departure->got, departure->wanted);
}

static void note_worst(Replay *replay, Numbers got, const float *wanted, float tolerance) {
    for (size_t i = 0; tolerance > 0 && i < got.count; i++) {
        float error = fabsf(got.values[i] - wanted[i]) / (tolerance * (1 + fabsf(wanted[i])));
        replay->worst = MAX(replay->worst, error);
    }
}

static void check(Replay *replay, const char *schedule, const ReplayedRows *output) {
    Rig *rig = replay->rig;
    const Batch *batch = &replay->batch;
    int32_t count = batch->step.sample_count > 0 ? batch->step.sample_count : batch->step.row_count;
    size_t width = output->width;
    Numbers all = rig_download(rig, output->view, output->format, count * width);
    Departure from_reference = {.standard = "the reference's"};
    Departure from_whole = {.standard = "bit for bit that of the whole text"};
    Departure from_nan = {.standard = "NaN after NaN inputs"};
    for (int32_t i = 0; i < count; i++) {
        int32_t row = batch->step.sample_count > 0 ? batch->samples[i].row : i;
        int32_t place = replay->row_places[row];
        Numbers got = {all.values + i * width, width};
        if (place < 0) {
            if (!isnan(got.values[0])) {
                compare_row(&from_nan, row, (Numbers){got.values, 1}, &(float){NAN}, 0);
            }
            continue;
        }
        if (!replay->has_begun) {
            memcpy(output->values + place * width, got.values, width * sizeof(float));
        }
        if (rig->is_deterministic || !rig->instance->device->is_accelerator) {
            compare_row(&from_whole, row, got, output->values + place * width, 0);
        }
        if (!rig->is_deterministic && !rig->is_reference) {
            float *wanted = rig->expected[output->key].values + place * width;
            compare_row(&from_reference, row, got, wanted, output->tolerance);
            note_worst(replay, got, wanted, output->tolerance);
        }
    }
    report(replay, schedule, output, &from_reference);
    report(replay, schedule, output, &from_whole);
    report(replay, schedule, output, &from_nan);
    free(all.values);
}

void replay_step(Replay *replay, const char *schedule) {
    Rig *rig = replay->rig;
    if (replay->before_plan != NULL) {
        replay->before_plan(replay);
    }
    for (int32_t i = 0; i < replay->output_count; i++) {
        const ReplayedRows *output = &replay->outputs[i];
        rig_spoil(rig, output->view, output->format,
                  (size_t)replay->batch.step.row_count * output->width);
    }
    for (int32_t i = 0; i < replay->input_count; i++) {
        upload(replay, &replay->inputs[i]);
    }
    rig_plan(rig, &replay->batch);
    instance_run(rig->instance, replay->pass, replay->context);
    if (replay->after_pass != NULL) {
        replay->after_pass(replay);
    }
    rig_finish(rig);
    for (int32_t i = 0; i < replay->output_count; i++) {
        check(replay, schedule, &replay->outputs[i]);
    }
    replay->batch.step = (StepBatch){0};
    replay->steps++;
}

bool replay_begin(Replay *replay) {
    Rig *rig = replay->rig;
    for (int32_t text = 0; text < REPLAY_TEXTS; text++) {
        replay_restart(replay, text, text);
        replay_add_rows(replay, text, replay->length);
        replay_step(replay, "a whole text");
    }
    replay->has_begun = true;
    for (int32_t i = 0; rig->is_reference && i < replay->output_count; i++) {
        ReplayedRows *output = &replay->outputs[i];
        rig->expected[output->key] =
            (Numbers){output->values, (size_t)replay->places * output->width};
        output->values = NULL;
    }
    return !rig->is_reference;
}
