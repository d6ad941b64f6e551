#include "server/request/stop_strings.h"

#include <stdlib.h>
#include <string.h>

// Both return the text's length if there is none.
static size_t find_whole(const StopStrings *stops, Slice text, const Bytes **match) {
    size_t earliest = text.length;
    for (size_t i = 0; i < stops->count; i++) {
        const Bytes *stop = &stops->strings[i];
        const char *found = memmem(text.data, text.length, stop->data, stop->length);
        if (found != NULL && (size_t)(found - text.data) < earliest) {
            earliest = (size_t)(found - text.data);
            *match = stop;
        }
    }
    return earliest;
}

static size_t find_unfinished(const StopStrings *stops, Slice text) {
    for (size_t start = 0; start < text.length; start++) {
        size_t length = text.length - start;
        for (size_t i = 0; i < stops->count; i++) {
            const Bytes *stop = &stops->strings[i];
            if (stop->length > length && memcmp(stop->data, text.data + start, length) == 0) {
                return start;
            }
        }
    }
    return text.length;
}

const Bytes *stop_strings_release(const StopStrings *stops, Bytes *held, Bytes *released) {
    Slice text = bytes_slice(held);
    const Bytes *match = NULL;
    size_t whole = find_whole(stops, text, &match);
    size_t length = match != NULL ? whole : find_unfinished(stops, text);
    bytes_append(released, text.data,
                 length + (match != NULL && stops->are_kept ? match->length : 0));
    bytes_consume(held, match != NULL ? text.length : length);
    return match;
}

void stop_strings_free(StopStrings *stops) {
    for (size_t i = 0; i < stops->count; i++) {
        bytes_free(&stops->strings[i]);
    }
    free(stops->strings);
    *stops = (StopStrings){0};
}
