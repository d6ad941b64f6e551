#include "engine/core/prompt_images.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

static_assert(IMAGE_DIGEST_BYTES == sizeof(BlockKey), "a span holds a digest as a key");

Status prompt_images_check(const GenerationRequest *request, Error *error) {
    if (request->image_count == 0) {
        return STATUS_OK;
    }
    int64_t rows = 0;
    for (int32_t i = 0; i < request->image_count; i++) {
        rows += image_row_count(request->images[i]);
    }
    int32_t places = 0;
    for (int32_t i = 0; i < request->prompt_count; i++) {
        places += request->prompt[i] == request->image_token;
    }
    if (places != rows) {
        return error_set(error, STATUS_INVALID,
                         "the pictures fill %" PRId64 " tokens, but the prompt has places for %d",
                         rows, places);
    }
    return STATUS_OK;
}

ImageSpan *prompt_images_locate(const GenerationRequest *request) {
    ImageSpan *spans = memory_allocate(request->image_count, sizeof *spans);
    int32_t index = 0;
    for (int32_t i = 0; i < request->image_count; i++) {
        while (request->prompt[index] != request->image_token) {
            index++;
        }
        spans[i].first = index;
        for (int32_t rows = image_row_count(request->images[i]); rows > 0; index++) {
            rows -= request->prompt[index] == request->image_token;
        }
        spans[i].end = index;
        spans[i].is_whole = image_is_whole(request->images[i]);
        memcpy(&spans[i].digest, image_digest(request->images[i]), IMAGE_DIGEST_BYTES);
    }
    return spans;
}

PromptImages prompt_images_retain(const GenerationRequest *request) {
    Image **items = memory_allocate(request->image_count, sizeof(Image *));
    for (int32_t i = 0; i < request->image_count; i++) {
        items[i] = image_retain(request->images[i]);
    }
    return (PromptImages){items, request->image_count, request->image_token};
}

void prompt_images_release(PromptImages *images) {
    for (int32_t i = 0; i < images->count; i++) {
        image_release(images->items[i]);
    }
    free(images->items);
}

void prompt_images_report(const PromptImages *images, Sequence *sequence) {
    for (int32_t i = 0; i < images->count; i++) {
        if (image_rows(images->items[i]) != NULL) {
            scheduler_mark_encoded(sequence, i);
        }
    }
}

// An image in rows and columns takes only as much time as its longer side.
void prompt_images_place(const PromptImages *images, const PlanItem *item, StepPlace *places) {
    const ImageSpan *spans = item->sequence->images;
    int32_t count =
        images->count > 0 && image_column_count(images->items[0]) > 0 ? images->count : 0;
    int32_t lag = item->dropped;
    int32_t next = 0;
    for (int32_t index = item->start; index < item->end + item->draft_count; index++) {
        for (; next < count && spans[next].end <= index; next++) {
            int32_t tokens = image_row_count(images->items[next]);
            int32_t columns = image_column_count(images->items[next]);
            lag += tokens - MAX(columns, tokens / columns);
        }
        int32_t within = next < count ? MAX(index - spans[next].first, 0) : 0;
        int32_t columns = within > 0 ? image_column_count(images->items[next]) : 1;
        int32_t time = index - within - lag;
        *places++ = (StepPlace){time, time + within / columns, time + within % columns,
                                sequence_rows_ahead(item->sequence, index, item->end)};
    }
}

void prompt_images_give(const PromptImages *images, const PlanItem *item, int32_t *tokens,
                        float *given, int32_t hidden, StepBatch *batch) {
    const Sequence *sequence = item->sequence;
    for (int32_t i = sequence_next_image(sequence, item->start);
         i < images->count && sequence->images[i].first < item->end; i++) {
        const ImageSpan *span = &sequence->images[i];
        const float *row = image_rows(images->items[i]);
        size_t floats = image_row_floats(images->items[i]);
        INVARIANT(row != NULL);
        for (int32_t index = span->first; index < MIN(span->end, item->end); index++) {
            if (sequence->tokens[index] != images->token) {
                continue;
            }
            if (index >= item->start) {
                memcpy(&given[(size_t)batch->given_count * hidden], row, floats * sizeof *row);
                tokens[index - item->start] = STEP_GIVEN_ROW(batch->given_count);
                batch->given_count += (int32_t)(floats / hidden);
            }
            row += floats;
        }
    }
}
