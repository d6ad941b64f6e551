// A sequence waits until the images that it will compute rows for are encoded. So it holds no
// slot or block meanwhile, and once it runs it is a prompt like any other. On its turns, the
// encoder gets the rows that its prompt would have had.
#include "config/base/numbers.h"
#include "scheduler/state.h"

// Whether shifts have dropped all of the image that lies beyond the `cached` tokens.
static bool is_dropped(const Sequence *sequence, const ImageSpan *image, int32_t cached) {
    return MAX(image->first, cached) >= sequence->keep &&
           image->end <= sequence->keep + sequence->dropped;
}

int32_t images_next(const Scheduler *scheduler, const Sequence *sequence) {
    if (sequence->unencoded_count == 0) {
        return -1;
    }
    int32_t cached = prefix_match(scheduler, sequence).tokens;
    for (int32_t i = sequence_next_image(sequence, cached); i < sequence->image_count; i++) {
        const ImageSpan *image = &sequence->images[i];
        if (!image->is_encoded && !is_dropped(sequence, image, cached)) {
            return i;
        }
    }
    return -1;
}

// The first of the item's rows that an image may fill, or else its end. All from there on count.
static int32_t first_given(const PlanItem *item) {
    const Sequence *sequence = item->sequence;
    int32_t next = sequence_next_image(sequence, item->start);
    int32_t first = next < sequence->image_count ? sequence->images[next].first : item->end;
    return MIN(MAX(first, item->start), item->end);
}

void images_fit_item(Scheduler *scheduler, PlanItem *item) {
    int32_t first = first_given(item);
    item->end = MIN(item->end, first + scheduler->limits.given_rows - scheduler->given_rows);
    scheduler->given_rows += item->end - first;
}

bool images_have_room(const Scheduler *scheduler, const Sequence *sequence, int32_t room) {
    if (sequence->image_count == 0 || !sequence->images->is_whole) {
        return true;
    }
    int32_t start = sequence->state == SEQUENCE_WAITING
                        ? sequence_skip_dropped(sequence, prefix_match(scheduler, sequence).tokens)
                        : sequence->planned;
    return sequence_rows_ahead(sequence, start, INT32_MAX) < room;
}

int32_t images_round_rows(const Sequence *sequence, int32_t rows, int32_t most) {
    int32_t start = sequence->planned;
    const ImageSpan *image = rows > 0 ? sequence_whole_image(sequence, start + rows - 1) : NULL;
    if (image == NULL) {
        return rows;
    }
    bool meets_gap = sequence->dropped > 0 && start < sequence->keep;
    int32_t end = meets_gap ? MIN(image->end, sequence->keep) : image->end;
    return end - start <= most ? end - start : MAX(image->first - start, 0);
}

void scheduler_mark_encoded(Sequence *sequence, int32_t image) {
    sequence->unencoded_count -= !sequence->images[image].is_encoded;
    sequence->images[image].is_encoded = true;
}
