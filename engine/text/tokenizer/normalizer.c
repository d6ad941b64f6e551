#include "engine/text/tokenizer/normalizer.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/tokenizer/characters.h"
#include "engine/text/tokenizer/marks.h"
#include "engine/text/tokenizer/slices.h"

enum {
    FIRST_COMBINING = 0x300,   // NFC neither changes a lower code nor joins it to the one before.
    LONGEST_DECOMPOSITION = 4, // In characters.
    // A vowel that joins nothing, but that utf8proc 2.8 drops after a Hangul syllable.
    HANGUL_O_YAE = 0x11A7,
    DOTTED_CAPITAL_I = 0x130, // The one letter whose lower case is two characters.
    REPLACEMENT_CHARACTER = 0xFFFD,
    LONGEST_WHOLE_GRAPHEME = 5, // In bytes.
};

typedef struct {
    int32_t *codes;
    size_t count;
    size_t capacity;
} Codes;

// Writes a text that differs from another in places, which are met in order.
typedef struct {
    const MarkedText *from;
    Slice text; // Its bytes.
    MarkedText to;
    size_t copied;
} Rewrite;

static void replace(Rewrite *rewrite, size_t start, size_t end, Slice replacement) {
    marks_copy(rewrite->from, (ByteRange){rewrite->copied, start}, &rewrite->to);
    marked_text_append(&rewrite->to, replacement,
                       marks_touch(rewrite->from, (ByteRange){start, end}));
    rewrite->copied = end;
}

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

// NFD. utf8proc's own orders combining marks in quadratic time, so that step is done here.
static void decompose_in_order(Slice text, Codes *codes) {
    decompose(text, codes);
    for (size_t start = 0, end = 0; start < codes->count; start = ++end) {
        while (end < codes->count && combining_class(codes->codes[end]) != 0) {
            end++;
        }
        if (end - start > 1) {
            sort_marks(codes->codes + start, end - start);
        }
    }
}

// The result lies in `codes`.
static Slice encode_codes(Codes *codes, utf8proc_option_t options) {
    // One more, for the NUL that ends the result.
    codes->codes =
        memory_grow(codes->codes, &codes->capacity, codes->count + 1, sizeof *codes->codes);
    utf8proc_ssize_t length =
        utf8proc_reencode(codes->codes, (utf8proc_ssize_t)codes->count, options);
    INVARIANT(length >= 0);
    return (Slice){(const char *)codes->codes, (size_t)length};
}

static Slice compose(Codes *codes) {
    return encode_codes(codes, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
}

static Slice drop_accents(Codes *codes) {
    size_t kept = 0;
    for (size_t i = 0; i < codes->count; i++) {
        codes->codes[kept] = codes->codes[i];
        kept += utf8proc_category(codes->codes[i]) != UTF8PROC_CATEGORY_MN;
    }
    codes->count = kept;
    return encode_codes(codes, 0);
}

// The end of the characters from `start` that NFC and NFD must see together.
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

// Replaces each cluster by what `finish` makes of its NFD.
static void rewrite_clusters(Rewrite *rewrite, Slice (*finish)(Codes *)) {
    Slice text = rewrite->text;
    Codes codes = {0};
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        end = cluster_end(text, start);
        if (end - start == 1) {
            continue;
        }
        Slice cluster = slice_between(text, start, end);
        decompose_in_order(cluster, &codes);
        Slice made = finish(&codes);
        if (slice_equal(cluster, made)) {
            continue;
        }
        // What stays as it was keeps its marks: it may be the end of a control token.
        size_t same = 0;
        while (same + 1 < cluster.length && same < made.length &&
               cluster.data[same] == made.data[same]) {
            same++;
        }
        replace(rewrite, start + same, end, slice_between(made, same, made.length));
    }
    free(codes.codes);
}

// Replaces each run of at least `least` spaces, taking at most `most` at a time.
static void replace_spaces(Rewrite *rewrite, size_t least, size_t most, const char *replacement) {
    Slice text = rewrite->text;
    for (size_t start = 0, count = 0; start < text.length; start += MAX(count, 1)) {
        for (count = 0; count < most && text.data[start + count] == ' ';) {
            count++;
        }
        if (count >= least) {
            replace(rewrite, start, start + count, slice_of(replacement));
        }
    }
}

// Each appends what a character becomes, or returns false if it stays.
typedef bool CharacterRule(int32_t code, Bytes *result);

static bool clean(int32_t code, Bytes *result) {
    if (code >= ' ' && code <= '~') {
        return false;
    }
    utf8proc_category_t category = utf8proc_category(code);
    bool is_control = category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
                      category == UTF8PROC_CATEGORY_CO || code == REPLACEMENT_CHARACTER;
    bool is_space =
        code == '\t' || code == '\n' || code == '\r' || (!is_control && character_is_space(code));
    bytes_append(result, " ", is_space);
    return is_space || is_control;
}

// The blocks are those of `tokenizers`, which leaves out the start of extension E.
static bool space_han(int32_t code, Bytes *result) {
    static const int32_t blocks[][2] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},
                                        {0x20000, 0x2A6DF}, {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF},
                                        {0x2F800, 0x2FA1F}};
    for (size_t i = 0; i < COUNT_OF(blocks) && code >= blocks[i][0]; i++) {
        if (code <= blocks[i][1]) {
            bytes_append(result, " ", 1);
            character_append(result, code);
            bytes_append(result, " ", 1);
            return true;
        }
    }
    return false;
}

static bool lower(int32_t code, Bytes *result) {
    int32_t small = code >= 'a' && code <= 'z' ? code : utf8proc_tolower(code);
    if (small != code) {
        character_append(result, small);
    }
    if (code == DOTTED_CAPITAL_I) {
        character_append(result, 0x307);
    }
    return small != code;
}

static void rewrite_characters(Rewrite *rewrite, CharacterRule *rule) {
    AUTO_FREE Bytes result = {0};
    for (size_t offset = 0; offset < rewrite->text.length;) {
        Character character = character_at(rewrite->text, offset);
        if (rule(character.code, &result)) {
            replace(rewrite, offset, offset + character.length, bytes_slice(&result));
            bytes_clear(&result);
        }
        offset += character.length;
    }
}

static size_t grapheme_end(Slice text, size_t start) {
    Character last = character_at(text, start);
    size_t end = start + last.length;
    for (int32_t state = 0; end < text.length; end += last.length) {
        Character next = character_at(text, end);
        bool are_plain = last.length == 1 && next.length == 1 && last.code != '\r';
        if (are_plain || utf8proc_grapheme_break_stateful(last.code, next.code, &state)) {
            break;
        }
        last = next;
    }
    return end;
}

static bool replace_by_rule(Rewrite *rewrite, const Charsmap *map, size_t start, size_t end) {
    Slice replacement;
    bool found = charsmap_find(map, slice_between(rewrite->text, start, end), &replacement);
    if (found) {
        replace(rewrite, start, end, replacement);
    }
    return found;
}

// As in `tokenizers`, and unlike SentencePiece itself: a short grapheme is replaced whole if any
// beginning of it has a rule, and every other a character at a time.
static void rewrite_by_charsmap(Rewrite *rewrite, const Charsmap *map) {
    for (size_t start = 0, end = 0; start < rewrite->text.length; start = end) {
        end = grapheme_end(rewrite->text, start);
        if (end - start <= LONGEST_WHOLE_GRAPHEME &&
            (replace_by_rule(rewrite, map, start, end) || end - start == 1)) {
            continue;
        }
        for (size_t offset = start, length = 0; offset < end; offset += length) {
            length = character_at(rewrite->text, offset).length;
            replace_by_rule(rewrite, map, offset, offset + length);
        }
    }
}

static void run_step(Normalizer step, const Charsmap *charsmap, Rewrite *rewrite) {
    Slice text = rewrite->text;
    switch (step) {
    case NORMALIZER_NFC:
        rewrite_clusters(rewrite, compose);
        break;
    case NORMALIZER_PREPEND_MARK:
        marked_text_append(&rewrite->to, slice_of(SPACE_MARK), false);
        break;
    case NORMALIZER_MARK_SPACES:
        replace_spaces(rewrite, 1, 1, SPACE_MARK);
        break;
    case NORMALIZER_JOIN_SPACES:
        replace_spaces(rewrite, 2, SIZE_MAX, " ");
        break;
    case NORMALIZER_MARK_RUNS:
        replace_spaces(rewrite, 2, SIZE_MAX, SPACE_MARK);
        break;
    case NORMALIZER_STRIP_LEFT:
        rewrite->copied = characters_skip_space(text, 0);
        break;
    case NORMALIZER_STRIP_RIGHT:
        replace(rewrite, characters_skip_space_back(text, text.length, 0), text.length,
                slice_of(""));
        break;
    case NORMALIZER_PRECOMPILED:
        rewrite_by_charsmap(rewrite, charsmap);
        break;
    case NORMALIZER_CLEAN:
        rewrite_characters(rewrite, clean);
        break;
    case NORMALIZER_SPACE_HAN:
        rewrite_characters(rewrite, space_han);
        break;
    case NORMALIZER_STRIP_ACCENTS:
        rewrite_clusters(rewrite, drop_accents);
        break;
    case NORMALIZER_LOWERCASE:
        rewrite_characters(rewrite, lower);
        break;
    }
}

Status normalization_build(const TokenizerDescription *description, Normalization *normalization,
                           Error *error) {
    memcpy(normalization->steps, description->normalizers, sizeof normalization->steps);
    normalization->step_count = description->normalizer_count;
    if (description->charsmap.data == NULL) {
        return STATUS_OK;
    }
    return error_wrap(error, charsmap_read(description->charsmap, &normalization->charsmap, error),
                      "normalizer: precompiled_charsmap");
}

void normalization_free(Normalization *normalization) {
    bytes_free(&normalization->charsmap.table);
}

void normalization_run(const Normalization *normalization, MarkedText *text) {
    for (size_t i = 0; i < normalization->step_count && text->bytes.length > 0; i++) {
        Rewrite rewrite = {.from = text, .text = bytes_slice(&text->bytes)};
        run_step(normalization->steps[i], &normalization->charsmap, &rewrite);
        marks_copy(text, (ByteRange){rewrite.copied, text->bytes.length}, &rewrite.to);
        marked_text_free(text);
        *text = rewrite.to;
    }
}
