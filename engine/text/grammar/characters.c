#include "engine/text/grammar/characters.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

enum {
    ESCAPE_BYTES = 8,
};

void characters_add(CharacterSet *set, int32_t low, int32_t high) {
    ARRAY_APPEND(set, (CharacterRange){low, high});
}

static int compare_ranges(const void *left, const void *right) {
    return ((const CharacterRange *)left)->low - ((const CharacterRange *)right)->low;
}

void characters_invert(CharacterSet *set) {
    characters_add(set, CHARACTER_LAST + 1, CHARACTER_LAST + 1);
    qsort(set->items, set->count, sizeof *set->items, compare_ranges);
    size_t count = 0;
    int32_t low = 0;
    for (size_t i = 0; i < set->count; i++) {
        CharacterRange range = set->items[i];
        if (range.low > low) {
            set->items[count++] = (CharacterRange){low, range.low - 1};
        }
        low = MAX(low, range.high + 1);
    }
    set->count = count;
}

// A number from `low` to `high` in base 64: `prefix` plus its first digit, and `more` bytes.
static Expression spell_utf8(Expressions *all, int32_t low, int32_t high, int32_t prefix,
                             int32_t more) {
    const int32_t continuation = 0x80;
    int32_t unit = 1 << 6 * more;
    if (low > high) {
        return EXPRESSION_NOTHING;
    }
    // A first digit whose block is not whole goes by itself.
    if (low / unit < high / unit && (low % unit > 0 || high % unit < unit - 1)) {
        int32_t cut = low % unit > 0 ? ROUND_UP(low, unit) : high - high % unit;
        Expression below = spell_utf8(all, low, cut - 1, prefix, more);
        return expression_or(all, spell_utf8(all, cut, high, prefix, more), below);
    }
    Expression first =
        expression_bytes(all, prefix + low / unit, prefix + high / unit, prefix != continuation);
    return more == 0
               ? first
               : expression_then(all, first,
                                 spell_utf8(all, low % unit, high % unit, continuation, more - 1));
}

// One of `letters`, after the first byte of an escape.
static Expression one_of(Expressions *all, const char *letters) {
    Expression result = EXPRESSION_NOTHING;
    for (; *letters != '\0'; letters++) {
        result = expression_or(all, expression_bytes(all, *letters, *letters, false), result);
    }
    return result;
}

static Slice write_escape(int32_t character, char escape[ESCAPE_BYTES]) {
    static const char meanings[] = "\"\\\b\f\n\r\t";
    static const char letters[] = "\"\\bfnrt";
    const char *found = character != 0 ? strchr(meanings, character) : NULL;
    if (found != NULL) {
        snprintf(escape, ESCAPE_BYTES, "\\%c", letters[found - meanings]);
    } else {
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", (uint8_t)character);
    }
    return slice_of(escape);
}

static Expression spell_escape(Expressions *all, int32_t character) {
    char escape[ESCAPE_BYTES];
    Expression result = EXPRESSION_EMPTY;
    for (size_t i = write_escape(character, escape).length; i-- > 0;) {
        result = expression_then(all, expression_bytes(all, escape[i], escape[i], i == 0), result);
    }
    return result;
}

Expression characters_spell_range(Expressions *all, int32_t low, int32_t high, Spelling spelling) {
    static const struct {
        int32_t low, high, prefix, more;
        bool is_escaped;
    } blocks[] = {
        {0, 0x1F, 0, 0, true},
        {' ', '!', 0, 0, false},
        {'"', '"', 0, 0, true},
        {'#', '[', 0, 0, false},
        {'\\', '\\', 0, 0, true},
        {']', 0x7F, 0, 0, false},
        {0x80, 0x7FF, 0xC0, 1, false},
        {0x800, 0xD7FF, 0xE0, 2, false},
        {0xE000, 0xFFFF, 0xE0, 2, false},
        {0x10000, CHARACTER_LAST, 0xF0, 3, false},
    };
    Expression parts[COUNT_OF(blocks) + ' '];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        int32_t first = MAX(low, blocks[i].low);
        int32_t last = MIN(high, blocks[i].high);
        for (; first <= last && blocks[i].is_escaped && spelling == SPELLING_JSON; first++) {
            parts[count++] = spell_escape(all, first);
        }
        if (first <= last) {
            parts[count++] = spell_utf8(all, first, last, blocks[i].prefix, blocks[i].more);
        }
    }
    return expression_choice(all, parts, count);
}

Expression characters_spell(Expressions *all, const CharacterSet *set, Spelling spelling) {
    AUTO_FREE Expression *parts = memory_allocate(set->count, sizeof *parts);
    for (size_t i = 0; i < set->count; i++) {
        parts[i] = characters_spell_range(all, set->items[i].low, set->items[i].high, spelling);
    }
    return expression_choice(all, parts, set->count);
}

Expression characters_any_in_json(Expressions *all) {
    Expression hex = one_of(all, "0123456789ABCDEFabcdef");
    Expression d = one_of(all, "Dd");
    Expression basic = expression_or(
        all, EXPRESSION_SEQUENCE(all, one_of(all, "0123456789ABCEFabcef"), hex, hex, hex),
        EXPRESSION_SEQUENCE(all, d, one_of(all, "01234567"), hex, hex));
    Expression pair =
        EXPRESSION_SEQUENCE(all, d, one_of(all, "89ABab"), hex, hex, one_of(all, "\\"),
                            one_of(all, "u"), d, one_of(all, "CDEFcdef"), hex, hex);
    Expression coded = expression_then(all, one_of(all, "u"), expression_or(all, basic, pair));
    Expression escape = expression_then(all, expression_literal(all, "\\"),
                                        expression_or(all, coded, one_of(all, "\"\\/bfnrt")));
    return expression_or(all, escape,
                         characters_spell_range(all, ' ', CHARACTER_LAST, SPELLING_JSON));
}

void characters_quote(Slice text, Bytes *quoted) {
    bytes_append(quoted, "\"", 1);
    for (size_t i = 0; i < text.length; i++) {
        char escape[ESCAPE_BYTES];
        bool is_escaped = (uint8_t)text.data[i] < ' ' || strchr("\"\\", text.data[i]) != NULL;
        Slice spelled = is_escaped ? write_escape(text.data[i], escape) : (Slice){text.data + i, 1};
        bytes_append(quoted, spelled.data, spelled.length);
    }
    bytes_append(quoted, "\"", 1);
}
