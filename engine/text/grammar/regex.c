#include "engine/text/grammar/regex.h"

#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"
#include "engine/text/grammar/regex_classes.h"

enum {
    AT_START = 1,
    AT_END = 2,
    IS_COMPLETE = 4, // It takes in the rest of the pattern and of the text, as a lookahead must.
    ANCHORINGS = 8,
};

// What part of a pattern matches, by the ends of the text that the match must touch.
typedef struct {
    Expression where[ANCHORINGS];
} Piece;

static Expression only_empty(const Expressions *all, Expression expression) {
    return all->terms[expression].matches_empty ? EXPRESSION_EMPTY : EXPRESSION_NOTHING;
}

static void add_matches(Expressions *all, Piece *piece, int anchoring, Expression added) {
    piece->where[anchoring] = expression_or(all, added, piece->where[anchoring]);
}

static void add_piece(Expressions *all, Piece *piece, Piece added) {
    for (int i = 0; i < ANCHORINGS; i++) {
        add_matches(all, piece, i, added.where[i]);
    }
}

// Nothing can come before a match at the start, or after one at the end.
static Piece join(Expressions *all, Piece first, Piece second) {
    Piece joined = {0};
    for (int i = 0; i < ANCHORINGS; i++) {
        if (i & IS_COMPLETE) {
            add_matches(all, &joined, i, first.where[i]);
            continue;
        }
        for (int j = 0; j < ANCHORINGS && first.where[i] != EXPRESSION_NOTHING; j++) {
            Expression left = j & AT_START ? only_empty(all, first.where[i]) : first.where[i];
            Expression right = i & AT_END ? only_empty(all, second.where[j]) : second.where[j];
            add_matches(all, &joined, i | j, expression_then(all, left, right));
        }
    }
    return joined;
}

// The texts, to their end, that begin with a match. With `is_start`, where the whole text begins.
static Expression complete(const RegexParser *parser, Piece piece, Expression after,
                           bool is_start) {
    Expressions *all = parser->all;
    Expression end =
        parser->is_generous
            ? expression_optional(all, characters_spell_range(all, '\n', '\n', parser->spelling))
            : EXPRESSION_EMPTY;
    Expression result = EXPRESSION_NOTHING;
    for (int i = 0; i < ANCHORINGS; i += is_start ? 1 : 2) {
        Expression rest = i & IS_COMPLETE ? EXPRESSION_EMPTY : i & AT_END ? end : after;
        result = expression_or(all, expression_then(all, piece.where[i], rest), result);
    }
    return result;
}

static Expression any_text(const RegexParser *parser) {
    return expression_any_number(
        parser->all, characters_spell_range(parser->all, 0, CHARACTER_LAST, parser->spelling));
}

static Status parse_alternatives(RegexParser *parser, Piece *piece);

static Status parse_inside(RegexParser *parser, Piece *piece) {
    if (++parser->depth > GRAMMAR_MAX_GROUP_NESTING) {
        return error_set(parser->error, STATUS_INVALID, "has groups over %d deep",
                         GRAMMAR_MAX_GROUP_NESTING);
    }
    TRY(parse_alternatives(parser, piece));
    parser->depth--;
    return scanner_take(&parser->text, ")") ? STATUS_OK : regex_refuse(parser, "an unclosed group");
}

// After the opening parenthesis.
static Status parse_group(RegexParser *parser, Piece *piece) {
    if (scanner_peek(&parser->text, "?<=") || scanner_peek(&parser->text, "?<!")) {
        return regex_refuse_feature(parser, "a lookbehind");
    }
    if (scanner_take(&parser->text, "?<") || scanner_take(&parser->text, "?P<")) {
        const char *close = memchr(parser->text.next, '>', parser->text.end - parser->text.next);
        parser->text.next = close != NULL ? close + 1 : parser->text.end;
    } else if (!scanner_take(&parser->text, "?:") && scanner_peek(&parser->text, "?")) {
        return regex_refuse_feature(parser, "a flag or special group");
    }
    return parse_inside(parser, piece);
}

// A brace that begins no count is an ordinary character.
static bool take_count(RegexParser *parser, int32_t *least, int32_t *most) {
    RegexParser ahead = *parser;
    if (!scanner_take(&ahead.text, "{")) {
        return false;
    }
    int32_t digits = scanner_take_number(&ahead.text, 10, INT32_MAX, least);
    *most = *least;
    if (scanner_take(&ahead.text, ",")) {
        int32_t more_digits = scanner_take_number(&ahead.text, 10, INT32_MAX, most);
        *most = more_digits > 0 ? *most : EXPRESSION_UNBOUNDED;
        digits += more_digits;
    }
    if (digits == 0 || !scanner_take(&ahead.text, "}")) {
        return false;
    }
    *parser = ahead;
    return true;
}

// A lazy quantifier allows the same texts.
static bool take_quantifier(RegexParser *parser, int32_t *least, int32_t *most) {
    *least = scanner_peek(&parser->text, "+");
    *most = scanner_peek(&parser->text, "?") ? 1 : EXPRESSION_UNBOUNDED;
    bool is_found = scanner_take(&parser->text, "*") || scanner_take(&parser->text, "+") ||
                    scanner_take(&parser->text, "?") || take_count(parser, least, most);
    if (is_found) {
        scanner_take(&parser->text, "?");
    }
    return is_found;
}

static Status parse_atom(RegexParser *parser, Piece *piece) {
    int32_t count = 0;
    *piece = (Piece){0};
    if (scanner_take(&parser->text, "^") || scanner_take(&parser->text, "\\A")) {
        piece->where[AT_START] = EXPRESSION_EMPTY;
    } else if (scanner_take(&parser->text, "$") || scanner_take(&parser->text, "\\Z") ||
               scanner_take(&parser->text, "\\z")) {
        piece->where[AT_END] = EXPRESSION_EMPTY;
    } else if (scanner_take(&parser->text, "(")) {
        return parse_group(parser, piece);
    } else if (take_quantifier(parser, &count, &count)) {
        return regex_refuse(parser, "a quantifier with nothing to repeat");
    } else {
        return regex_parse_class(parser, &piece->where[0]);
    }
    return STATUS_OK;
}

static Piece repeat_anchored(Expressions *all, Piece body, int32_t least, int32_t most) {
    Piece optional = body;
    add_matches(all, &optional, 0, EXPRESSION_EMPTY);
    Piece result = {{EXPRESSION_EMPTY}};
    int32_t count = most < EXPRESSION_UNBOUNDED ? most : least + 1;
    for (int32_t i = 0; i < count && ++all->work <= GRAMMAR_MAX_WORK; i++) {
        result = join(all, result, i < least ? body : optional);
    }
    // Of any number more, only the last can be at the end.
    Piece middle = {{expression_any_number(all, body.where[0])}};
    return most < EXPRESSION_UNBOUNDED ? result : join(all, join(all, result, middle), optional);
}

static Status parse_repeated(RegexParser *parser, Piece *piece) {
    int32_t least = 0;
    int32_t most = 0;
    TRY(parse_atom(parser, piece));
    if (!take_quantifier(parser, &least, &most)) {
        return STATUS_OK;
    }
    if (least > most) {
        return regex_refuse(parser, "a count that is out of order");
    }
    Piece plain = {{piece->where[0]}};
    if (memcmp(&plain, piece, sizeof plain) == 0) {
        piece->where[0] = expression_repeat(parser->all, piece->where[0], least, most);
    } else {
        *piece = repeat_anchored(parser->all, *piece, least, most);
    }
    return STATUS_OK;
}

// Assertions.

static Status parse_sequence(RegexParser *parser, bool is_first, Piece *piece);

// Reads the rest of the sequence, and joins on what follows the groups around it.
static Status parse_rest(RegexParser *parser, Piece *rest) {
    TRY(product_check_work(parser->all, parser->error));
    TRY(parse_sequence(parser, false, rest));
    for (RegexParser ahead = *parser; ahead.depth > ahead.floor;) {
        Piece next;
        int32_t least = 0;
        int32_t most = 1;
        if (scanner_take(&ahead.text, "|")) {
            TRY(parse_alternatives(&ahead, &next));
        }
        if (!scanner_take(&ahead.text, ")")) {
            return regex_refuse(parser, "an unclosed group");
        }
        if (take_quantifier(&ahead, &least, &most) && most != 1) {
            return regex_refuse_feature(parser, "a lookahead or \\b in a group that repeats");
        }
        ahead.depth--;
        TRY(parse_sequence(&ahead, false, &next));
        *rest = join(parser->all, *rest, next);
    }
    return STATUS_OK;
}

// The matches of `rest` that begin with a text of `test`, or that do not. `test` is indexed by
// whether that is at the start.
static Piece look_ahead(const RegexParser *parser, Piece rest, const Expression test[2],
                        bool is_negative) {
    Piece result = {0};
    for (int is_start = 0; is_start < 2; is_start++) {
        Expression texts = complete(parser, rest, parser->around, is_start);
        // What is not known to be at the start may be there all the same.
        Expression tested = test[is_start || (is_negative && !parser->is_generous)];
        result.where[IS_COMPLETE | is_start] =
            (is_negative ? product_minus : product_and)(parser->all, texts, tested);
    }
    if (result.where[IS_COMPLETE] == result.where[IS_COMPLETE | AT_START]) {
        result.where[IS_COMPLETE | AT_START] = EXPRESSION_NOTHING;
    }
    return result;
}

// After "(?=" or "(?!".
static Status parse_lookahead(RegexParser *parser, bool is_negative, Piece *piece) {
    RegexParser inner = *parser;
    inner.floor = parser->depth + 1;
    inner.around = any_text(parser);
    inner.is_generous = parser->is_generous && !is_negative;
    TRY(parse_inside(&inner, piece));
    Expression test[] = {complete(&inner, *piece, inner.around, false),
                         complete(&inner, *piece, inner.around, true)};
    parser->text.next = inner.text.next;
    TRY(parse_rest(parser, piece));
    *piece = look_ahead(parser, *piece, test, is_negative);
    return STATUS_OK;
}

// After \b. `piece` is the sequence so far, which with `is_first` begins the pattern.
static Status parse_boundary(RegexParser *parser, bool is_first, Piece *piece) {
    Expressions *all = parser->all;
    Expression text = any_text(parser);
    Expression kinds[] = {regex_word_character(parser, false), regex_word_character(parser, true)};
    if (is_first) { // What stands before the match becomes a part of it.
        *piece = join(all, (Piece){{[AT_START] = parser->around}}, *piece);
    }
    if (only_empty(all, piece->where[0]) || only_empty(all, piece->where[AT_END])) {
        return regex_refuse_feature(parser, "a \\b that may begin a group");
    }
    Piece rest;
    TRY(parse_rest(parser, &rest));
    Expression word = expression_then(all, kinds[true], text);
    Piece result = {0};
    for (int is_word = 0; is_word < 2; is_word++) {
        Piece before = *piece;
        Expression ending = expression_then(all, text, kinds[is_word]);
        for (int i = 0; i < IS_COMPLETE; i++) {
            before.where[i] = product_and(all, before.where[i],
                                          is_word ? ending : expression_optional(all, ending));
        }
        add_piece(all, &result,
                  join(all, before, look_ahead(parser, rest, (Expression[]){word, word}, is_word)));
    }
    *piece = result;
    return STATUS_OK;
}

static Status parse_sequence(RegexParser *parser, bool is_first, Piece *piece) {
    *piece = (Piece){{EXPRESSION_EMPTY}};
    while (parser->text.next < parser->text.end && !scanner_peek(&parser->text, "|") &&
           !scanner_peek(&parser->text, ")")) {
        if (scanner_take(&parser->text, "\\b")) {
            return parse_boundary(parser, is_first, piece);
        }
        Piece next;
        bool is_negative = scanner_take(&parser->text, "(?!");
        TRY(is_negative || scanner_take(&parser->text, "(?=")
                ? parse_lookahead(parser, is_negative, &next)
                : parse_repeated(parser, &next));
        *piece = join(parser->all, *piece, next);
    }
    return product_check_work(parser->all, parser->error);
}

static Status parse_alternatives(RegexParser *parser, Piece *piece) {
    *piece = (Piece){0};
    do {
        Piece sequence;
        TRY(parse_sequence(parser, parser->depth == 0, &sequence));
        add_piece(parser->all, piece, sequence);
    } while (scanner_take(&parser->text, "|"));
    return STATUS_OK;
}

// Whole patterns.

static bool has_one_length(const Term *term) {
    return term->shortest == term->longest;
}

// Where one counted class is all that varies in length, as in [A-Z][a-z ]{0,500}, its count is the
// same as a limit on the whole. Without it there are few states, and each needs a traversal.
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

// Adds the pattern's matches to `matches`.
static Status parse_pattern(RegexParser parser, Slice pattern, Piece *matches) {
    if (pattern.length > GRAMMAR_MAX_PATTERN_BYTES) {
        return error_set(parser.error, STATUS_INVALID, "is over %d bytes",
                         GRAMMAR_MAX_PATTERN_BYTES);
    }
    parser.text = (Scanner){pattern.data, pattern.data + pattern.length};
    parser.ignores_case = scanner_take(&parser.text, "(?i)");
    Piece piece;
    TRY(parse_alternatives(&parser, &piece));
    add_piece(parser.all, matches, piece);
    return parser.text.next < parser.text.end
               ? regex_refuse(&parser, "a parenthesis that closes no group")
               : STATUS_OK;
}

static Expression whole_texts(const RegexParser *parser, Piece matches, int32_t *most) {
    Expressions *all = parser->all;
    Expression around = parser->around;
    Expression found =
        expression_or(all, expression_then(all, around, matches.where[0]), matches.where[AT_START]);
    // A search ends at its first match, which leaves it far fewer states.
    if (around != EXPRESSION_EMPTY && matches.where[0] != EXPRESSION_NOTHING) {
        found = expression_unit(all, found);
    }
    matches.where[0] = matches.where[AT_START] = EXPRESSION_NOTHING;
    Expression parts[] = {expression_then(all, found, around), EXPRESSION_NOTHING,
                          expression_then(all, around, complete(parser, matches, around, false))};
    for (int i = 0; i < ANCHORINGS; i += 2) {
        matches.where[i] = EXPRESSION_NOTHING;
    }
    parts[1] = complete(parser, matches, around, true);
    Expression whole = expression_choice(all, parts, COUNT_OF(parts));
    Term term = all->terms[whole];
    if (!has_one_length(&term) && term.longest < EXPRESSION_UNBOUNDED) {
        Expression uncounted = remove_count(all, whole);
        *most = uncounted != whole ? MIN(*most, term.longest) : *most;
        whole = uncounted;
    }
    return whole;
}

Status regex_compile(Expressions *all, Slice pattern, Spelling spelling, Expression *expression,
                     int32_t *most, Error *error) {
    RegexParser parser = {all, spelling, .around = EXPRESSION_EMPTY, .error = error};
    Piece matches = {0};
    TRY(parse_pattern(parser, pattern, &matches));
    *expression = product_tabulate(all, whole_texts(&parser, matches, most));
    return product_check_work(all, error);
}

Status regex_compile_search(Expressions *all, const json_t *patterns, Spelling spelling,
                            bool is_generous, Expression *expression, int32_t *most, Error *error) {
    RegexParser parser = {all, spelling, .is_generous = is_generous, .error = error};
    parser.around = any_text(&parser);
    Piece matches = {0};
    for (size_t i = 0; i < json_array_size(patterns); i++) {
        TRY(parse_pattern(parser, field_slice(json_array_get(patterns, i)), &matches));
    }
    *expression = whole_texts(&parser, matches, most);
    // Several patterns may have too many states between them to be made in advance.
    if (json_array_size(patterns) == 1) {
        *expression = product_tabulate(all, *expression);
    }
    return product_check_work(all, error);
}
