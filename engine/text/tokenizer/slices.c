#include "engine/text/tokenizer/slices.h"

#include <stdlib.h>

#include "config/base/memory.h"

void slice_list_close_item(SliceList *list) {
    MEMORY_APPEND(list->ends, list->count, list->capacity, list->bytes.length);
}

void slice_list_append(SliceList *list, Slice item) {
    bytes_append(&list->bytes, item.data, item.length);
    slice_list_close_item(list);
}

Slice slice_list_get(const SliceList *list, size_t index) {
    size_t start = index > 0 ? list->ends[index - 1] : 0;
    return slice_between(bytes_slice(&list->bytes), start, list->ends[index]);
}

void slice_list_clear(SliceList *list) {
    bytes_clear(&list->bytes);
    list->count = 0;
}

void slice_list_free(SliceList *list) {
    bytes_free(&list->bytes);
    free(list->ends);
    *list = (SliceList){0};
}
