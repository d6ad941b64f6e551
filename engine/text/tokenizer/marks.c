#include "engine/text/tokenizer/marks.h"

#include <string.h>

#include "config/base/numbers.h"
#include "engine/text/tokenizer/slices.h"

// The index of the first untrusted range that ends past `offset`.
static size_t first_mark_past(const MarkedText *text, size_t offset) {
    size_t low = 0;
    size_t high = text->untrusted_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (text->untrusted[middle].end <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

bool marks_touch(const MarkedText *text, ByteRange range) {
    size_t index = first_mark_past(text, range.start);
    return index < text->untrusted_count && text->untrusted[index].start < range.end;
}

bool marks_find_trusted(const MarkedText *text, Slice word, ByteRange *range) {
    Slice all = bytes_slice(&text->bytes);
    const char *found;
    do {
        found = memmem(all.data + range->end, all.length - range->end, word.data, word.length);
        range->start = found != NULL ? (size_t)(found - all.data) : all.length;
        range->end = MIN(range->start + word.length, all.length);
    } while (found != NULL && marks_touch(text, *range));
    return found != NULL;
}

void marks_copy(const MarkedText *from, ByteRange range, MarkedText *to) {
    Slice text = bytes_slice(&from->bytes);
    size_t copied = range.start;
    for (size_t i = first_mark_past(from, range.start);
         i < from->untrusted_count && from->untrusted[i].start < range.end; i++) {
        size_t start = MAX(from->untrusted[i].start, copied);
        size_t end = MIN(from->untrusted[i].end, range.end);
        marked_text_append(to, slice_between(text, copied, start), false);
        marked_text_append(to, slice_between(text, start, end), true);
        copied = end;
    }
    marked_text_append(to, slice_between(text, copied, range.end), false);
}
