#include "engine/text/tokenizer/characters.h"

#include <utf8proc.h>

Character character_at(Slice text, size_t offset) {
    const uint8_t *start = (const uint8_t *)text.data + offset;
    if (*start < 0x80) {
        return (Character){*start, 1};
    }
    int32_t code = 0;
    utf8proc_ssize_t length =
        utf8proc_iterate(start, (utf8proc_ssize_t)(text.length - offset), &code);
    return (Character){code, length > 0 ? (size_t)length : 0};
}

Character character_before(Slice text, size_t offset) {
    do {
        offset--;
    } while (offset > 0 && byte_is_continuation(text.data[offset]));
    return character_at(text, offset);
}

void character_append(Bytes *bytes, int32_t code) {
    uint8_t encoded[4];
    bytes_append(bytes, encoded, (size_t)utf8proc_encode_char(code, encoded));
}

static bool within(int32_t code, int32_t first, int32_t last) {
    return code >= first && code <= last;
}

bool character_is_space(int32_t code) {
    return within(code, '\t', '\r') || code == 0x85 ||
           within(utf8proc_category(code), UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

size_t characters_skip_space_back(Slice text, size_t offset, size_t limit) {
    while (offset > limit && character_is_space(character_before(text, offset).code)) {
        offset -= character_before(text, offset).length;
    }
    return offset;
}

size_t characters_skip_space(Slice text, size_t offset) {
    while (offset < text.length && character_is_space(character_at(text, offset).code)) {
        offset += character_at(text, offset).length;
    }
    return offset;
}

bool character_is_word(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool joiner = within(code, 0x200C, 0x200D);
    bool enclosed_letter = within(code, 0x24B6, 0x24E9) || within(code, 0x1F130, 0x1F149) ||
                           within(code, 0x1F150, 0x1F169) || within(code, 0x1F170, 0x1F189);
    // LU to NL are the letters, the marks, the decimal digits and the letter numbers.
    return within(category, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || joiner || enclosed_letter;
}

// A byte that is visible in Latin-1 stands for itself. The rest take the codes from U+0100 in turn:
// 0x00 to 0x20, then 0x7F to 0xA0, then 0xAD.
enum {
    FIRST_RUN = 0x100,
    SECOND_RUN = 0x121,
    SOFT_HYPHEN = 0x143
};

int32_t character_of_byte(uint8_t byte) {
    if (byte <= 0x20) {
        return FIRST_RUN + byte;
    }
    if (within(byte, 0x7F, 0xA0)) {
        return SECOND_RUN + byte - 0x7F;
    }
    return byte == 0xAD ? SOFT_HYPHEN : byte;
}

int character_to_byte(int32_t code) {
    if (code < FIRST_RUN) {
        return character_of_byte((uint8_t)code) == code ? code : -1;
    }
    if (code < SECOND_RUN) {
        return code - FIRST_RUN;
    }
    if (code < SOFT_HYPHEN) {
        return code - SECOND_RUN + 0x7F;
    }
    return code == SOFT_HYPHEN ? 0xAD : -1;
}
