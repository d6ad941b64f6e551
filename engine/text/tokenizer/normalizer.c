#include "engine/text/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "config/base/memory.h"
#include "engine/text/tokenizer/characters.h"
#include "engine/text/tokenizer/marks.h"
#include "engine/text/tokenizer/slices.h"

enum {
    FIRST_COMBINING = 0x300,   // NFC neither changes a lower code nor joins it to the one before.
    LONGEST_DECOMPOSITION = 4, // In characters.
    // A vowel that joins nothing, but that utf8proc 2.8 drops after a Hangul syllable.
    HANGUL_O_YAE = 0x11A7,
};

typedef struct {
    int32_t *codes;
    size_t count;
    size_t capacity;
} Codes;

static void decompose(Slice text, Codes *codes) {
    codes->count = 0;
    for (size_t offset = 0; offset < text.length;) {
        Character character = character_at(text, offset);
        offset += character.length;
        codes->codes = memory_grow(codes->codes, &codes->capacity,
                                   codes->count + LONGEST_DECOMPOSITION, sizeof *codes->codes);
        utf8proc_ssize_t count =
            utf8proc_decompose_char(character.code, codes->codes + codes->count,
                                    LONGEST_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
        INVARIANT(count > 0 && count <= LONGEST_DECOMPOSITION);
        codes->count += (size_t)count;
    }
}

static int compare_keys(const void *left, const void *right) {
    uint64_t first = *(const uint64_t *)left;
    uint64_t second = *(const uint64_t *)right;
    return (first > second) - (first < second);
}

static uint64_t combining_class(int32_t code) {
    return (uint64_t)utf8proc_get_property(code)->combining_class;
}

// A stable sort by combining class. A key holds the class, then the place, then the code.
static void sort_marks(int32_t *marks, size_t count) {
    uint64_t *keys = memory_allocate(count, sizeof *keys);
    for (size_t i = 0; i < count; i++) {
        keys[i] = combining_class(marks[i]) << 56 | (uint64_t)i << 24 | (uint64_t)marks[i];
    }
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) {
        marks[i] = (int32_t)(keys[i] & 0xFFFFFF);
    }
    free(keys);
}

// utf8proc's own NFC orders combining marks in quadratic time, so that step is done here. The
// result lies in `codes`.
static Slice compose(Slice text, Codes *codes) {
    decompose(text, codes);
    for (size_t start = 0, end = 0; start < codes->count; start = ++end) {
        while (end < codes->count && combining_class(codes->codes[end]) != 0) {
            end++;
        }
        if (end - start > 1) {
            sort_marks(codes->codes + start, end - start);
        }
    }
    // One more, for the NUL that ends the result.
    codes->codes =
        memory_grow(codes->codes, &codes->capacity, codes->count + 1, sizeof *codes->codes);
    utf8proc_ssize_t length = utf8proc_reencode(codes->codes, (utf8proc_ssize_t)codes->count,
                                                UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    INVARIANT(length >= 0);
    return (Slice){(const char *)codes->codes, (size_t)length};
}

// The end of the characters from `start` that NFC must see together.
static size_t cluster_end(Slice text, size_t start) {
    size_t end = start + character_at(text, start).length;
    while (end < text.length) {
        Character next = character_at(text, end);
        if (next.code < FIRST_COMBINING || next.code == HANGUL_O_YAE) {
            break;
        }
        end += next.length;
    }
    return end;
}

static void write_nfc(const MarkedText *from, MarkedText *to) {
    Slice text = bytes_slice(&from->bytes);
    Codes codes = {0};
    size_t copied = 0;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        end = cluster_end(text, start);
        if (end - start == 1) {
            continue;
        }
        Slice cluster = slice_between(text, start, end);
        Slice composed = compose(cluster, &codes);
        if (slice_equal(cluster, composed)) {
            continue;
        }
        // What stays as it was keeps its marks: it may be the end of a control token.
        size_t same = 0;
        while (same + 1 < cluster.length && same + 1 < composed.length &&
               cluster.data[same] == composed.data[same]) {
            same++;
        }
        marks_copy(from, (ByteRange){copied, start + same}, to);
        marked_text_append(to, slice_between(composed, same, composed.length),
                           marks_touch(from, (ByteRange){start + same, end}));
        copied = end;
    }
    marks_copy(from, (ByteRange){copied, text.length}, to);
    free(codes.codes);
}

static void write_marked_spaces(const MarkedText *from, MarkedText *to) {
    size_t copied = 0;
    for (size_t offset = 0; offset < from->bytes.length; offset++) {
        if (from->bytes.data[offset] == ' ') {
            marks_copy(from, (ByteRange){copied, offset}, to);
            copied = offset + 1;
            marked_text_append(to, slice_of(SPACE_MARK),
                               marks_touch(from, (ByteRange){offset, copied}));
        }
    }
    marks_copy(from, (ByteRange){copied, from->bytes.length}, to);
}

void normalizer_run(const Normalizer *normalizers, size_t count, MarkedText *text) {
    for (size_t i = 0; i < count; i++) {
        MarkedText result = {0};
        switch (normalizers[i]) {
        case NORMALIZER_NFC:
            write_nfc(text, &result);
            break;
        case NORMALIZER_PREPEND_MARK:
            marked_text_append(&result, slice_of(SPACE_MARK), false);
            marks_copy(text, (ByteRange){0, text->bytes.length}, &result);
            break;
        case NORMALIZER_MARK_SPACES:
            write_marked_spaces(text, &result);
            break;
        }
        marked_text_free(text);
        *text = result;
    }
}
