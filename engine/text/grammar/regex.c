#include "engine/text/grammar/regex.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"

enum {
    AT_START = 1,
    AT_END = 2,
    ANCHORINGS = 4,
    NOT_ONE_CHARACTER = -1,
    CATEGORY_WORK = 100000, // A look at every character.
};

// What part of a pattern matches, by the ends of the text that the match must touch.
typedef struct {
    Expression where[ANCHORINGS];
} Piece;

typedef struct {
    Expressions *all;
    Spelling spelling;
    const char *next;
    const char *end;
    int32_t depth;
    Error *error;
} Parser;

static Status refuse(const Parser *parser, const char *fault) {
    return error_set(parser->error, STATUS_INVALID, "has %s", fault);
}

static Status refuse_feature(const Parser *parser, const char *feature) {
    return error_set(parser->error, STATUS_UNSUPPORTED, "has %s, which cannot be enforced",
                     feature);
}

static bool peek(const Parser *parser, const char *text) {
    size_t length = strlen(text);
    return length <= (size_t)(parser->end - parser->next) &&
           memcmp(parser->next, text, length) == 0;
}

static bool take(Parser *parser, const char *text) {
    bool found = peek(parser, text);
    parser->next += found ? strlen(text) : 0;
    return found;
}

// Reads up to `most` digits, and returns how many. The value stops short of overflowing.
static int32_t take_number(Parser *parser, int32_t base, int32_t most, int32_t *value) {
    int32_t count = 0;
    for (*value = 0; count < most && parser->next < parser->end; count++, parser->next++) {
        int letter = tolower((uint8_t)*parser->next);
        if (base == 16 ? !isxdigit(letter) : !isdigit(letter)) {
            break;
        }
        int64_t next =
            (int64_t)*value * base + (isdigit(letter) ? letter - '0' : letter - 'a' + 10);
        *value = (int32_t)MIN(next, EXPRESSION_UNBOUNDED - 1);
    }
    return count;
}

// Characters.

static Status take_character(Parser *parser, int32_t *character) {
    utf8proc_ssize_t length =
        utf8proc_iterate((const uint8_t *)parser->next, parser->end - parser->next, character);
    if (length <= 0) {
        return refuse(parser, "an unfinished class or escape");
    }
    parser->next += length;
    return STATUS_OK;
}

// After \p: a general category, as in {L} or {Lu}.
static Status parse_category(Parser *parser, CharacterSet *set) {
    const char *close = memchr(parser->next, '}', MIN(parser->end - parser->next, 4));
    if (close != NULL && take(parser, "{") && close > parser->next) {
        TRY(product_check_work(parser->all, parser->error));
        parser->all->work += CATEGORY_WORK;
        for (int32_t character = 0; character <= CHARACTER_LAST; character++) {
            const char *name = utf8proc_category_string(character);
            if (name[0] != parser->next[0] ||
                (parser->next[1] != '}' && name[1] != parser->next[1])) {
                continue;
            }
            if (set->count > 0 && set->ranges[set->count - 1].high == character - 1) {
                set->ranges[set->count - 1].high++;
            } else {
                characters_add(set, character, character);
            }
        }
        parser->next = close + 1;
    }
    return set->count > 0 ? STATUS_OK : refuse_feature(parser, "a \\p that is no general category");
}

// After \d, \w, \s or \p. In upper case, each means all the other characters.
static Status parse_named_class(Parser *parser, int32_t letter, CharacterSet *set) {
    static const struct {
        char letter;
        int32_t low, high;
    } ranges[] = {
        {'d', '0', '9'},       {'w', '0', '9'},       {'w', 'A', 'Z'},       {'w', '_', '_'},
        {'w', 'a', 'z'},       {'s', '\t', '\r'},     {'s', ' ', ' '},       {'s', 0xA0, 0xA0},
        {'s', 0x1680, 0x1680}, {'s', 0x2000, 0x200A}, {'s', 0x2028, 0x2029}, {'s', 0x202F, 0x202F},
        {'s', 0x205F, 0x205F}, {'s', 0x3000, 0x3000}, {'s', 0xFEFF, 0xFEFF},
    };
    CharacterSet named = {0};
    Status status = tolower(letter) == 'p' ? parse_category(parser, &named) : STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        if (ranges[i].letter == tolower(letter)) {
            characters_add(&named, ranges[i].low, ranges[i].high);
        }
    }
    if (isupper(letter)) {
        characters_invert(&named);
    }
    for (size_t i = 0; i < named.count; i++) {
        characters_add(set, named.ranges[i].low, named.ranges[i].high);
    }
    free(named.ranges);
    return status;
}

// After \u: four digits, two such escapes for a surrogate pair, or any number of digits in braces.
static Status parse_code_point(Parser *parser, int32_t *character) {
    bool is_whole = take(parser, "{")
                        ? take_number(parser, 16, 8, character) > 0 && take(parser, "}")
                        : take_number(parser, 16, 4, character) == 4;
    Parser ahead = *parser;
    int32_t low = 0;
    if (*character >> 10 == 0xD800 >> 10 && take(&ahead, "\\u") &&
        take_number(&ahead, 16, 4, &low) == 4 && low >> 10 == 0xDC00 >> 10) {
        *character = 0x10000 + ((*character - 0xD800) << 10) + (low - 0xDC00);
        *parser = ahead;
    }
    return is_whole && *character <= CHARACTER_LAST ? STATUS_OK : refuse(parser, "a malformed \\u");
}

// Reads one character, or else adds a named class to `set` and gives NOT_ONE_CHARACTER.
static Status parse_character(Parser *parser, CharacterSet *set, int32_t *character) {
    static const char letters[] = "bfnrtv0";
    static const char meanings[] = "\b\f\n\r\t\v";
    bool is_escaped = take(parser, "\\");
    TRY(take_character(parser, character));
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
        return take_number(parser, 16, 2, character) == 2 ? STATUS_OK
                                                          : refuse(parser, "a malformed \\x");
    }
    const char *found = strchr(letters, letter);
    bool is_octal = letter == '0' && parser->next < parser->end && isdigit((uint8_t)*parser->next);
    if (found == NULL || is_octal) {
        return refuse_feature(parser, (char[]){'\\', (char)letter, '\0'});
    }
    *character = (uint8_t)meanings[found - letters];
    return STATUS_OK;
}

// After the opening bracket.
static Status parse_class(Parser *parser, CharacterSet *set) {
    bool is_inverted = take(parser, "^");
    while (!take(parser, "]")) {
        int32_t low = 0;
        TRY(parse_character(parser, set, &low));
        int32_t high = low;
        if (low != NOT_ONE_CHARACTER && !peek(parser, "-]") && take(parser, "-")) {
            TRY(parse_character(parser, set, &high));
        }
        if (high < low) {
            return refuse(parser, "a range that is out of order");
        }
        if (low != NOT_ONE_CHARACTER) {
            characters_add(set, low, high);
        }
    }
    if (is_inverted) {
        characters_invert(set);
    }
    return STATUS_OK;
}

static Status parse_set(Parser *parser, CharacterSet *set) {
    if (take(parser, "[")) {
        return parse_class(parser, set);
    }
    if (take(parser, ".")) {
        characters_add(set, '\n', '\n');
        characters_add(set, '\r', '\r');
        characters_add(set, 0x2028, 0x2029);
        characters_invert(set);
        return STATUS_OK;
    }
    int32_t character = 0;
    TRY(parse_character(parser, set, &character));
    if (character != NOT_ONE_CHARACTER) {
        characters_add(set, character, character);
    }
    return STATUS_OK;
}

// Structure.

static Expression only_empty(const Expressions *all, Expression expression) {
    return all->terms[expression].matches_empty ? EXPRESSION_EMPTY : EXPRESSION_NOTHING;
}

// Nothing can come before a match at the start, or after one at the end.
static Piece join(Expressions *all, Piece first, Piece second) {
    Piece joined = {0};
    for (int i = 0; i < ANCHORINGS; i++) {
        for (int j = 0; j < ANCHORINGS; j++) {
            Expression left = j & AT_START ? only_empty(all, first.where[i]) : first.where[i];
            Expression right = i & AT_END ? only_empty(all, second.where[j]) : second.where[j];
            joined.where[i | j] =
                expression_or(all, expression_then(all, left, right), joined.where[i | j]);
        }
    }
    return joined;
}

static Status parse_alternatives(Parser *parser, Piece *piece);

// After the opening parenthesis.
static Status parse_group(Parser *parser, Piece *piece) {
    if (peek(parser, "?=") || peek(parser, "?!") || peek(parser, "?<=") || peek(parser, "?<!")) {
        return refuse_feature(parser, "a lookahead or lookbehind");
    }
    if (take(parser, "?<") || take(parser, "?P<")) {
        const char *close = memchr(parser->next, '>', parser->end - parser->next);
        parser->next = close != NULL ? close + 1 : parser->end;
    } else if (!take(parser, "?:") && peek(parser, "?")) {
        return refuse_feature(parser, "a flag or special group");
    }
    if (++parser->depth > GRAMMAR_MAX_GROUP_NESTING) {
        return error_set(parser->error, STATUS_INVALID, "has groups over %d deep",
                         GRAMMAR_MAX_GROUP_NESTING);
    }
    TRY(parse_alternatives(parser, piece));
    parser->depth--;
    return take(parser, ")") ? STATUS_OK : refuse(parser, "an unclosed group");
}

// A brace that begins no count is an ordinary character.
static bool take_quantifier(Parser *parser, int32_t *least, int32_t *most) {
    *least = peek(parser, "+");
    *most = peek(parser, "?") ? 1 : EXPRESSION_UNBOUNDED;
    if (take(parser, "*") || take(parser, "+") || take(parser, "?")) {
        return true;
    }
    Parser ahead = *parser;
    if (!take(&ahead, "{")) {
        return false;
    }
    int32_t digits = take_number(&ahead, 10, INT32_MAX, least);
    *most = *least;
    if (take(&ahead, ",")) {
        int32_t more_digits = take_number(&ahead, 10, INT32_MAX, most);
        *most = more_digits > 0 ? *most : EXPRESSION_UNBOUNDED;
        digits += more_digits;
    }
    if (digits == 0 || !take(&ahead, "}")) {
        return false;
    }
    *parser = ahead;
    return true;
}

static Status parse_atom(Parser *parser, Piece *piece) {
    int32_t count = 0;
    *piece = (Piece){0};
    if (take(parser, "^") || take(parser, "\\A")) {
        piece->where[AT_START] = EXPRESSION_EMPTY;
    } else if (take(parser, "$") || take(parser, "\\Z") || take(parser, "\\z")) {
        piece->where[AT_END] = EXPRESSION_EMPTY;
    } else if (take(parser, "(")) {
        return parse_group(parser, piece);
    } else if (peek(parser, "\\b")) {
        return refuse_feature(parser, "\\b");
    } else if (take_quantifier(parser, &count, &count)) {
        return refuse(parser, "a quantifier with nothing to repeat");
    } else {
        CharacterSet set = {0};
        Status status = parse_set(parser, &set);
        piece->where[0] = characters_spell(parser->all, &set, parser->spelling);
        free(set.ranges);
        return status;
    }
    return STATUS_OK;
}

static Status parse_repeated(Parser *parser, Piece *piece) {
    int32_t least = 0;
    int32_t most = 0;
    TRY(parse_atom(parser, piece));
    if (!take_quantifier(parser, &least, &most)) {
        return STATUS_OK;
    }
    take(parser, "?"); // A lazy quantifier allows the same texts.
    if (least > most) {
        return refuse(parser, "a count that is out of order");
    }
    for (int i = 1; i < ANCHORINGS; i++) {
        if (piece->where[i] != EXPRESSION_NOTHING && most != 1) {
            return refuse_feature(parser, "an anchor that repeats");
        }
    }
    piece->where[0] = expression_repeat(parser->all, piece->where[0], least, most);
    return STATUS_OK;
}

static Status parse_alternatives(Parser *parser, Piece *piece) {
    *piece = (Piece){0};
    do {
        Piece sequence = {{EXPRESSION_EMPTY}};
        while (parser->next < parser->end && !peek(parser, "|") && !peek(parser, ")")) {
            Piece next;
            TRY(parse_repeated(parser, &next));
            sequence = join(parser->all, sequence, next);
        }
        for (int i = 0; i < ANCHORINGS; i++) {
            piece->where[i] = expression_or(parser->all, sequence.where[i], piece->where[i]);
        }
    } while (take(parser, "|"));
    return STATUS_OK;
}

static bool has_one_length(const Term *term) {
    return term->shortest == term->longest;
}

// Where one counted class is all that varies in length, as in [A-Z][a-z ]{0,500}, its count is the
// same as a limit on the whole. Without it there are few states, and each needs a walk.
static Expression remove_count(Expressions *all, Expression expression) {
    Term term = all->terms[expression];
    if (term.kind == TERM_SEQUENCE && has_one_length(&all->terms[term.right])) {
        return expression_then(all, remove_count(all, term.left), term.right);
    }
    if (term.kind == TERM_SEQUENCE && has_one_length(&all->terms[term.left])) {
        return expression_then(all, term.left, remove_count(all, term.right));
    }
    if (term.kind == TERM_REPEAT && has_one_length(&all->terms[term.left])) {
        return expression_repeat(all, term.left, term.right, EXPRESSION_UNBOUNDED);
    }
    return expression;
}

Status regex_compile(Expressions *all, Slice pattern, RegexReach reach, Spelling spelling,
                     Expression *expression, int32_t *most, Error *error) {
    if (pattern.length > GRAMMAR_MAX_PATTERN_BYTES) {
        return error_set(error, STATUS_INVALID, "is over %d bytes", GRAMMAR_MAX_PATTERN_BYTES);
    }
    Parser parser = {all, spelling, pattern.data, pattern.data + pattern.length, 0, error};
    Piece piece;
    TRY(parse_alternatives(&parser, &piece));
    if (parser.next < parser.end) {
        return refuse(&parser, "a parenthesis that closes no group");
    }
    Expression around =
        reach == REGEX_WHOLE
            ? EXPRESSION_EMPTY
            : expression_any_number(all, characters_spell_range(all, 0, CHARACTER_LAST, spelling));
    for (int i = 0; i < ANCHORINGS; i++) {
        piece.where[i] =
            EXPRESSION_SEQUENCE(all, i & AT_START ? EXPRESSION_EMPTY : around, piece.where[i],
                                i & AT_END ? EXPRESSION_EMPTY : around);
    }
    Expression whole = expression_choice(all, piece.where, ANCHORINGS);
    Term term = all->terms[whole];
    if (!has_one_length(&term) && term.longest < EXPRESSION_UNBOUNDED) {
        Expression uncounted = remove_count(all, whole);
        *most = uncounted != whole ? MIN(*most, term.longest) : *most;
        whole = uncounted;
    }
    *expression = product_tabulate(all, whole);
    return product_check_work(all, error);
}
