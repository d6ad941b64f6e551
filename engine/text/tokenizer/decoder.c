#include "engine/text/tokenizer/decoder.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/text/tokenizer/characters.h"

// A spelling with a letter from outside the alphabet, as an added token may have, is plain text.
static bool write_from_alphabet(Slice spelling, Bytes *text) {
    for (size_t offset = 0; offset < spelling.length;) {
        Character letter = character_at(spelling, offset);
        int value = character_to_byte(letter.code);
        if (letter.length == 0 || value < 0) {
            bytes_clear(text);
            return false;
        }
        bytes_append(text, &(uint8_t){(uint8_t)value}, 1);
        offset += letter.length;
    }
    return true;
}

// Reads a spelling such as <0x0A>.
static bool write_fallback_byte(Slice spelling, Bytes *text) {
    const char *data = spelling.data;
    if (spelling.length != strlen("<0x00>") || memcmp(data, "<0x", 3) != 0 ||
        !isxdigit((uint8_t)data[3]) || !isxdigit((uint8_t)data[4]) || data[5] != '>') {
        return false;
    }
    bytes_append(text, &(uint8_t){(uint8_t)strtoul(data + 3, NULL, 16)}, 1);
    return true;
}

static void write_replacing_marks(Slice spelling, Slice replacement, Bytes *text) {
    Slice mark = slice_of(SPACE_MARK);
    for (const char *found = NULL;
         (found = memmem(spelling.data, spelling.length, mark.data, mark.length)) != NULL;) {
        size_t offset = (size_t)(found - spelling.data);
        bytes_append(text, spelling.data, offset);
        bytes_append(text, replacement.data, replacement.length);
        spelling = slice_between(spelling, offset + mark.length, spelling.length);
    }
    bytes_append(text, spelling.data, spelling.length);
}

static void write_word_piece(Slice spelling, bool cleans_up, Bytes *text) {
    static const char *const unspaced[] = {".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"};
    Slice prefix = slice_of(WORD_PIECE_PREFIX);
    bool continues = slice_starts_with(spelling, prefix);
    bool is_spaced = !continues && spelling.length > 0;
    for (size_t i = 0; i < COUNT_OF(unspaced) && cleans_up; i++) {
        is_spaced &= !slice_starts_with(spelling, slice_of(unspaced[i]));
    }
    size_t start = continues ? prefix.length : 0;
    bytes_append(text, " ", is_spaced);
    bytes_append(text, spelling.data + start, spelling.length - start);
}

static void write_token(const Decoder *decoder, Slice spelling, bool starts_text, Bytes *text) {
    if ((decoder->byte_alphabet && write_from_alphabet(spelling, text)) ||
        (decoder->byte_fallback && write_fallback_byte(spelling, text))) {
        return;
    }
    if (decoder->word_pieces && !starts_text) {
        write_word_piece(spelling, decoder->cleans_up, text);
    } else if (decoder->space_marks) {
        bool dropped = starts_text && decoder->drops_first_marks;
        write_replacing_marks(spelling, slice_of(dropped ? "" : " "), text);
    } else {
        bytes_append(text, spelling.data, spelling.length);
    }
}

void decoder_run(const Decoder *decoder, const Slice *spellings, size_t count, bool starts_text,
                 SliceList *texts) {
    Bytes text = {0};
    for (size_t id = 0; id < count; id++) {
        write_token(decoder, spellings[id], starts_text, &text);
        if (starts_text && decoder->drops_first_space && text.length > 0 && text.data[0] == ' ') {
            bytes_consume(&text, 1);
        }
        slice_list_append(texts, bytes_slice(&text));
        bytes_clear(&text);
    }
    bytes_free(&text);
}
