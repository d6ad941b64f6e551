#include "engine/text/text.h"

#include <stdlib.h>

#include "config/base/memory.h"

void marked_text_append(MarkedText *text, Slice piece, bool untrusted) {
    ByteRange range = {text->bytes.length, text->bytes.length + piece.length};
    bytes_append(&text->bytes, piece.data, piece.length);
    if (!untrusted || piece.length == 0) {
        return;
    }
    size_t count = text->untrusted_count;
    if (count > 0 && text->untrusted[count - 1].end == range.start) {
        text->untrusted[count - 1].end = range.end;
        return;
    }
    MEMORY_APPEND(text->untrusted, text->untrusted_count, text->untrusted_capacity, range);
}

void marked_text_truncate(MarkedText *text, size_t length) {
    if (length < text->bytes.length) {
        text->bytes.length = length;
        text->bytes.data[length] = '\0';
    }
    while (text->untrusted_count > 0 && text->untrusted[text->untrusted_count - 1].end > length) {
        ByteRange *last = &text->untrusted[text->untrusted_count - 1];
        last->end = length;
        text->untrusted_count -= last->start >= length;
    }
}

void marked_text_free(MarkedText *text) {
    bytes_free(&text->bytes);
    free(text->untrusted);
    *text = (MarkedText){0};
}

void token_list_append(TokenList *list, int32_t id) {
    MEMORY_APPEND(list->ids, list->count, list->capacity, id);
}

void token_list_extend(TokenList *list, const TokenList *more) {
    for (size_t i = 0; i < more->count; i++) {
        token_list_append(list, more->ids[i]);
    }
}

void token_list_free(TokenList *list) {
    free(list->ids);
    *list = (TokenList){0};
}
