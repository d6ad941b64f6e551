#include "engine/text/grammar/regex_classes.h"

#include <ctype.h>
#include <string.h>
#include <utf8proc.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/product.h"

enum {
    NOT_ONE_CHARACTER = -1,
    FIRST_OTHER_DIGIT = 0x660,
    LAST_FOLDED = 0x58F,
    CATEGORY_WORK = 100000, // A look at every character.
};

Status regex_refuse(const RegexParser *parser, const char *fault) {
    return error_set(parser->error, STATUS_INVALID, "has %s", fault);
}

Status regex_refuse_feature(const RegexParser *parser, const char *feature) {
    return error_set(parser->error, STATUS_UNSUPPORTED, "has %s, which cannot be enforced",
                     feature);
}

// After \p: a general category, as in {L} or {Lu}.
static Status parse_category(RegexParser *parser, CharacterSet *set) {
    const char *close =
        memchr(parser->text.next, '}', MIN(parser->text.end - parser->text.next, 4));
    if (close != NULL && scanner_take(&parser->text, "{") && close > parser->text.next) {
        TRY(product_check_work(parser->all, parser->error));
        parser->all->work += CATEGORY_WORK;
        for (int32_t character = 0; character <= CHARACTER_LAST; character++) {
            const char *name = utf8proc_category_string(character);
            if (name[0] != parser->text.next[0] ||
                (parser->text.next[1] != '}' && name[1] != parser->text.next[1])) {
                continue;
            }
            if (set->count > 0 && set->items[set->count - 1].high == character - 1) {
                set->items[set->count - 1].high++;
            } else {
                characters_add(set, character, character);
            }
        }
        parser->text.next = close + 1;
    }
    return set->count > 0 ? STATUS_OK
                          : regex_refuse_feature(parser, "a \\p that is no general category");
}

// After \d, \w, \s or \p. In upper case, each means all the other characters.
static Status parse_named_class(RegexParser *parser, int32_t letter, CharacterSet *set) {
    static const struct {
        char letter;
        int32_t low, high;
    } ranges[] = {
        {'d', '0', '9'},       {'w', '0', '9'},       {'w', 'A', 'Z'},       {'w', '_', '_'},
        {'w', 'a', 'z'},       {'s', '\t', '\r'},     {'s', ' ', ' '},       {'s', 0xA0, 0xA0},
        {'s', 0x1680, 0x1680}, {'s', 0x2000, 0x200A}, {'s', 0x2028, 0x2029}, {'s', 0x202F, 0x202F},
        {'s', 0x205F, 0x205F}, {'s', 0x3000, 0x3000}, {'s', 0xFEFF, 0xFEFF},
    };
    AUTO_FREE CharacterSet named = {0};
    Status status = tolower(letter) == 'p' ? parse_category(parser, &named) : STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        if (ranges[i].letter == tolower(letter)) {
            characters_add(&named, ranges[i].low, ranges[i].high);
        }
    }
    // Whether the class ends up among the matches, or among what they leave out.
    bool is_taken_in = (isupper(letter) != 0) == parser->is_in_inverse;
    if (parser->is_generous && is_taken_in && strchr("dDwW", letter) != NULL) {
        characters_add(&named, tolower(letter) == 'd' ? FIRST_OTHER_DIGIT : 0x80, CHARACTER_LAST);
    }
    if (isupper(letter)) {
        characters_invert(&named);
    }
    for (size_t i = 0; i < named.count; i++) {
        characters_add(set, named.items[i].low, named.items[i].high);
    }
    return status;
}

// After \u: four digits, two such escapes for a surrogate pair, or any number of digits in braces.
static Status parse_code_point(RegexParser *parser, int32_t *character) {
    bool is_whole = scanner_take(&parser->text, "{")
                        ? scanner_take_number(&parser->text, 16, 8, character) > 0 &&
                              scanner_take(&parser->text, "}")
                        : scanner_take_number(&parser->text, 16, 4, character) == 4;
    RegexParser ahead = *parser;
    int32_t low = 0;
    if (*character >> 10 == 0xD800 >> 10 && scanner_take(&ahead.text, "\\u") &&
        scanner_take_number(&ahead.text, 16, 4, &low) == 4 && low >> 10 == 0xDC00 >> 10) {
        *character = 0x10000 + ((*character - 0xD800) << 10) + (low - 0xDC00);
        *parser = ahead;
    }
    return is_whole && *character <= CHARACTER_LAST ? STATUS_OK
                                                    : regex_refuse(parser, "a malformed \\u");
}

// Reads one character, or else adds a named class to `set` and gives NOT_ONE_CHARACTER.
static Status parse_character(RegexParser *parser, CharacterSet *set, int32_t *character) {
    static const char letters[] = "bfnrtv0";
    static const char meanings[] = "\b\f\n\r\t\v";
    bool is_escaped = scanner_take(&parser->text, "\\");
    if (!scanner_take_character(&parser->text, character)) {
        return regex_refuse(parser, "an unfinished class or escape");
    }
    int32_t letter = *character;
    if (!is_escaped || letter >= 0x80 || !isalnum(letter)) {
        return STATUS_OK;
    }
    if (strchr("dDwWsSpP", letter) != NULL) {
        *character = NOT_ONE_CHARACTER;
        return parse_named_class(parser, letter, set);
    }
    if (letter == 'u') {
        return parse_code_point(parser, character);
    }
    if (letter == 'x') {
        return scanner_take_number(&parser->text, 16, 2, character) == 2
                   ? STATUS_OK
                   : regex_refuse(parser, "a malformed \\x");
    }
    if (letter == 'c' && parser->text.next < parser->text.end &&
        isalpha((uint8_t)*parser->text.next)) {
        *character = *parser->text.next++ % 32;
        return STATUS_OK;
    }
    const char *found = strchr(letters, letter);
    bool is_octal = letter == '0' && parser->text.next < parser->text.end &&
                    isdigit((uint8_t)*parser->text.next);
    if (found == NULL || is_octal) {
        return regex_refuse_feature(parser, (char[]){'\\', (char)letter, '\0'});
    }
    *character = (uint8_t)meanings[found - letters];
    return STATUS_OK;
}

static void add_characters(const RegexParser *parser, CharacterSet *set, int32_t low,
                           int32_t high) {
    characters_add(set, low, high);
    for (int32_t i = low; parser->ignores_case && i <= MIN(high, LAST_FOLDED); i++) {
        int32_t other = utf8proc_islower(i) ? utf8proc_toupper(i) : utf8proc_tolower(i);
        if ((other < low || other > high) && (other < 0x80) == (i < 0x80)) {
            characters_add(set, other, other);
        }
        parser->all->work += i % 8 == 0;
    }
}

// After the opening bracket.
static Status parse_class(RegexParser *parser, CharacterSet *set) {
    parser->is_in_inverse = scanner_take(&parser->text, "^");
    while (!scanner_take(&parser->text, "]")) {
        int32_t low = 0;
        TRY(parse_character(parser, set, &low));
        int32_t high = low;
        if (low != NOT_ONE_CHARACTER && !scanner_peek(&parser->text, "-]") &&
            scanner_take(&parser->text, "-")) {
            TRY(parse_character(parser, set, &high));
        }
        if (high == NOT_ONE_CHARACTER && low != high) { // In [a-\d], the dash is itself.
            characters_add(set, '-', '-');
            high = low;
        }
        if (high < low) {
            return regex_refuse(parser, "a range that is out of order");
        }
        if (low != NOT_ONE_CHARACTER) {
            add_characters(parser, set, low, high);
        }
    }
    if (parser->is_in_inverse) {
        characters_invert(set);
    }
    parser->is_in_inverse = false;
    return STATUS_OK;
}

static Status parse_set(RegexParser *parser, CharacterSet *set) {
    if (scanner_take(&parser->text, "[")) {
        return parse_class(parser, set);
    }
    if (scanner_take(&parser->text, ".")) {
        characters_add(set, '\n', '\n');
        if (!parser->is_generous) {
            characters_add(set, '\r', '\r');
            characters_add(set, 0x2028, 0x2029);
        }
        characters_invert(set);
        return STATUS_OK;
    }
    int32_t character = 0;
    TRY(parse_character(parser, set, &character));
    if (character != NOT_ONE_CHARACTER) {
        add_characters(parser, set, character, character);
    }
    return STATUS_OK;
}

Status regex_parse_class(RegexParser *parser, Expression *expression) {
    AUTO_FREE CharacterSet set = {0};
    Status status = parse_set(parser, &set);
    *expression = characters_spell(parser->all, &set, parser->spelling);
    return status;
}

Expression regex_word_character(const RegexParser *parser, bool is_word) {
    const char *text = is_word ? "\\w" : "\\W";
    Expression result = EXPRESSION_NOTHING;
    regex_parse_class(&(RegexParser){parser->all, parser->spelling, .text = {text, text + 2}},
                      &result);
    return result;
}
