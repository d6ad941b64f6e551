// The operations of speculation, for the backends that work in host memory.
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "kernels/host.h"
#include "kernels/sampling.h"

static void move_rows(Host *host, int32_t index, int32_t distance) {
    StepSequence *sequence = &host->sequences[index];
    INVARIANT(distance <= sequence->slack);
    sequence->length += distance;
    sequence->slack -= distance;
    HostRow *rows = &host->rows[sequence->first_row];
    for (HostRow *row = rows; row < rows + sequence->row_count; row++) {
        row->position += distance;
        row->place = step_text_place(row->place.time + distance);
    }
}

void host_plan_speculation(Host *host, const StepBatch *batch) {
    free(host->speculation);
    host->speculation = NULL;
    if (batch->speculation == NULL) {
        return;
    }
    host->speculation =
        memory_copy(batch->speculation, batch->sequence_count, sizeof(StepSpeculation));
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSpeculation *own = &batch->speculation[i];
        if (!own->lags) {
            continue;
        }
        move_rows(host, i, host->accepted[own->slot]);
        for (int32_t j = 0; own->first_choice != STEP_NO_SAMPLE && j <= own->draft_count; j++) {
            StepSample *sample = &host->samples[own->first_choice + j];
            sample->output_index += host->accepted[own->slot];
            sample->ban_count = sample->output_index < own->bans_until ? sample->ban_count : 0;
        }
    }
}

void host_advance(Instance *instance) {
    Host *host = (Host *)instance;
    for (int32_t i = 0; i < host->sequence_count; i++) {
        move_rows(host, i, 1);
    }
}

static const StepSpeculation *speculation_of(const Host *host, int32_t row) {
    return &host->speculation[host->rows[row].sequence - host->sequences];
}

void host_checkpoint(const Host *host, int32_t row, int32_t offset, int32_t count) {
    const StepSequence *sequence = host->rows[row].sequence;
    int32_t index = row - sequence->first_row;
    if (host->speculation != NULL && index < speculation_of(host, row)->draft_count) {
        memcpy(host_state(host, speculation_of(host, row)->checkpoint + index, offset),
               host_state(host, sequence->state_slot, offset), count * sizeof(float));
    }
}

void host_checkpoint_channels(const Host *host, int32_t row, const Convolution *convolution,
                              int32_t first, int32_t end) {
    for (int32_t tap = 0; tap < convolution->taps - 1; tap++) {
        host_checkpoint(host, row, convolution->state + tap * convolution->width + first,
                        end - first);
    }
}

static void normalize(const Norm *norm, float *values, int32_t count) {
    const float *weights = view_address(norm->weight);
    double squares = 0;
    for (int32_t i = 0; i < count; i++) {
        squares += (double)values[i] * values[i];
    }
    float factor = (float)(1 / sqrt(squares / count + norm->epsilon));
    for (int32_t i = 0; i < count; i++) {
        values[i] *= factor * weights[i];
    }
}

void host_copy_rows(Instance *instance, const RowCopy *copy) {
    const Host *host = (Host *)instance;
    AUTO_FREE float *values = memory_allocate(copy->width, sizeof *values);
    const char *input = view_address(copy->input);
    char *output = view_address(copy->output);
    for (int32_t row = 0; row < host->row_count; row++) {
        size_t from =
            (size_t)(copy->is_by_slot ? speculation_of(host, row)->slot : row) * copy->width;
        size_t to = (size_t)row * copy->output_width + copy->column;
        format_unpack(copy->input_format, input + format_bytes(copy->input_format, from),
                      copy->width, values);
        if (copy->norm.weight.buffer != NULL) {
            normalize(&copy->norm, values, copy->width);
        }
        format_pack(copy->output_format, values, copy->width,
                    output + format_bytes(copy->output_format, to));
    }
}

void host_draft(Instance *instance, View logits, int32_t width, View ids, int32_t index) {
    Host *host = (Host *)instance;
    const float *own = view_address(logits);
    const int32_t *tokens = view_address(ids);
    for (int32_t row = 0; row < host->row_count; row++, own += width) {
        int32_t best = 0;
        for (int32_t i = 1; i < width; i++) {
            best = own[i] > own[best] ? i : best;
        }
        int32_t name = STEP_DRAFTED(instance->limits.sequences, host->speculation[row].slot, index);
        host->rows[row].token = tokens != NULL ? tokens[best] : best;
        host->last_tokens[STEP_LAST_SAMPLED(name)] = host->rows[row].token;
    }
}

const int32_t *host_drafts(Instance *instance, int32_t slot) {
    return &((Host *)instance)
                ->last_tokens[STEP_LAST_SAMPLED(STEP_DRAFTED(instance->limits.sequences, slot, 0))];
}

void host_void_draft(Instance *instance, int32_t sample) {
    ((Host *)instance)->samples[sample].draft_token = STEP_FIRST_GIVEN; // No token.
}

static int32_t draft_token(const Host *host, int32_t sample) {
    int32_t token = host->samples[sample].draft_token;
    return token < 0 ? host->last_tokens[STEP_LAST_SAMPLED(token)] : token;
}

// Returns the last row that stands.
static int32_t accept_sequence(Host *host, const StepSequence *sequence,
                               const StepSpeculation *own) {
    int32_t row = sequence->first_row + sequence->row_count - 1 - own->draft_count;
    StepResult *choices = &host->results[own->first_choice];
    int32_t count = 0;
    while (count < own->draft_count &&
           choices[count].chosen.token == draft_token(host, own->first_choice + count)) {
        count++;
    }
    for (int32_t i = 0; i < own->draft_count; i++) {
        choices[i].is_accepted = i < count;
    }
    if (sampling_has_penalties(&host->samples[own->first_choice].sampling)) {
        for (int32_t i = count + 1; i <= own->draft_count; i++) {
            host_history(host, own->slot)[choices[i].chosen.token]--;
        }
    }
    host->accepted[own->slot] = count;
    host->last_tokens[own->slot] = choices[count].chosen.token;
    int32_t size = host->base.limits.state_size;
    if (count < own->draft_count && size > 0) {
        memcpy(host_state(host, sequence->state_slot, 0),
               host_state(host, own->checkpoint + count, 0), size * sizeof(float));
    }
    return row + count;
}

void host_accept(Instance *instance, const DraftFeatures *features) {
    Host *host = (Host *)instance;
    for (int32_t i = 0; i < host->sequence_count; i++) {
        const StepSequence *sequence = &host->sequences[i];
        const StepSpeculation *own = &host->speculation[i];
        bool chooses = own->first_choice != STEP_NO_SAMPLE;
        int32_t last = chooses ? accept_sequence(host, sequence, own)
                               : sequence->first_row + sequence->row_count - 1;
        if (features == NULL) {
            continue;
        }
        int32_t token = chooses ? host->last_tokens[own->slot] : own->next_token;
        for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->row_count;
             row++) {
            host->rows[row].token = row < last ? host->rows[row + 1].token : token;
        }
        size_t bytes = features->rows.row_bytes;
        memcpy((char *)view_address(features->by_slot) + own->slot * bytes,
               (char *)view_address(features->rows.view) + last * bytes, bytes);
    }
}
