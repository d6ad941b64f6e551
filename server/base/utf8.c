#include "server/base/utf8.h"

// 0 if no character starts with this byte.
static size_t character_length(uint8_t first) {
    if (first < 0xC2) {
        return first < 0x80 ? 1 : 0;
    }
    return first < 0xE0 ? 2 : first < 0xF0 ? 3 : first < 0xF5 ? 4 : 0;
}

// The second byte also rules out overlong forms, surrogates and values past U+10FFFF.
static bool continues(const Utf8Decoder *decoder, uint8_t byte) {
    uint8_t first = decoder->held_count == 1 ? decoder->held[0] : 0;
    uint8_t lowest = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    uint8_t highest = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    return byte >= lowest && byte <= highest;
}

void utf8_decode(Utf8Decoder *decoder, Slice piece, Bytes *text) {
    // Most pieces are all ASCII, which is copied at once.
    size_t plain = 0;
    while (decoder->held_count == 0 && plain < piece.length && (uint8_t)piece.data[plain] < 0x80) {
        plain++;
    }
    if (plain > 0) {
        bytes_append(text, piece.data, plain);
    }
    for (size_t i = plain; i < piece.length; i++) {
        uint8_t byte = (uint8_t)piece.data[i];
        if (!continues(decoder, byte)) {
            utf8_finish(decoder, text);
        }
        decoder->held[decoder->held_count++] = byte;
        size_t length = character_length(decoder->held[0]);
        if (length == 0) {
            utf8_finish(decoder, text);
        } else if (length == decoder->held_count) {
            bytes_append(text, decoder->held, length);
            decoder->held_count = 0;
        }
    }
}

void utf8_finish(Utf8Decoder *decoder, Bytes *text) {
    if (decoder->held_count > 0) {
        bytes_append(text, "\xEF\xBF\xBD", 3);
        decoder->held_count = 0;
    }
}

size_t utf8_count_characters(Slice piece) {
    size_t count = 0;
    for (size_t i = 0; i < piece.length; i++) {
        count += !byte_is_continuation(piece.data[i]);
    }
    return count;
}
