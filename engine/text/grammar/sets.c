#include "engine/text/grammar/sets.h"

#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"

enum {
    FEW_VALUES = 16,
    LONGEST_EXAMPLE = 16384, // Bytes.
};

// How far a set has come.
typedef struct {
    int32_t shape;
    int32_t count;
    Expression seen; // The beginnings that the next member may not have.
    bool has_many;   // An example has passed a place where more than a few bytes would do.
} Set;

// The spellings of a value. Its text came through the automaton, so it is well formed, and it is
// read from the end.

Expression sets_spell_number(Expressions *all, Slice decimal) {
    bool has_point = memchr(decimal.data, '.', decimal.length) != NULL;
    while (has_point && strchr("0.", decimal.data[decimal.length - 1]) != NULL) {
        has_point = decimal.data[--decimal.length] != '.';
    }
    Expression zeros = expression_any_number(all, expression_literal(all, "0"));
    if (!has_point) {
        zeros = expression_optional(all, expression_then(all, expression_literal(all, "."), zeros));
    }
    bool is_zero = slice_equal(decimal, slice_of("0")) || slice_equal(decimal, slice_of("-0"));
    Expression digits =
        is_zero ? expression_or(all, expression_literal(all, "-0"), expression_literal(all, "0"))
                : expression_text(all, decimal);
    return expression_then(all, digits, zeros);
}

// Drops any of `bytes` from the end, and returns the byte that is then last.
static char drop_last(Slice *text, const char *bytes) {
    while (strchr(bytes, text->data[text->length - 1]) != NULL) {
        text->length--;
    }
    return text->data[text->length - 1];
}

// Takes a string, a number or a word off the end of `text`.
static Slice take_scalar(Slice *text) {
    const char *end = text->data + text->length;
    const char *start = end - 1;
    if (*start == '"') {
        for (start--; *start != '"' || start[-1] == '\\';) {
            start--;
        }
    }
    while (strchr("{[,: \t\n", start[-1]) == NULL) {
        start--;
    }
    text->length = start - text->data;
    return (Slice){start, end - start};
}

static Expression take_value(Expressions *all, Expression gap, Slice *text);

static Expression take_name(Expressions *all, Slice *text) {
    drop_last(text, ": ");
    return expression_text(all, take_scalar(text));
}

static Expression take_array(Expressions *all, Expression gap, Slice *text) {
    Expression rest = expression_then(all, gap, expression_literal(all, "]"));
    for (text->length--; drop_last(text, ", \t\n") != '[';) {
        Expression item = take_value(all, gap, text);
        Expression comma = expression_literal(all, drop_last(text, " \t\n") == ',' ? "," : "");
        rest = EXPRESSION_SEQUENCE(all, comma, gap, item, rest);
    }
    text->length--;
    return expression_then(all, expression_literal(all, "["), rest);
}

// An object's names differ, so as many of its members as it has are those members in some order.
static Expression take_object(Expressions *all, Expression gap, Slice *text) {
    Expression comma = expression_optional(all, expression_literal(all, ","));
    Expression members = EXPRESSION_NOTHING;
    int32_t count = 0;
    for (text->length--; drop_last(text, ", \t\n") != '{'; count++) {
        Expression value = take_value(all, gap, text);
        Expression name = take_name(all, text);
        Expression member =
            EXPRESSION_SEQUENCE(all, comma, gap, name, expression_literal(all, ":"), gap, value);
        members = expression_or(all, member, members);
    }
    text->length--;
    return EXPRESSION_SEQUENCE(all, expression_literal(all, "{"),
                               expression_repeat(all, members, count, count), gap,
                               expression_literal(all, "}"));
}

static Expression take_value(Expressions *all, Expression gap, Slice *text) {
    char last = text->data[text->length - 1];
    if (last == ']' || last == '}') {
        return (last == ']' ? take_array : take_object)(all, gap, text);
    }
    Slice scalar = take_scalar(text);
    return strchr("\"tfn", scalar.data[0]) != NULL ? expression_text(all, scalar)
                                                   : sets_spell_number(all, scalar);
}

// Rules out the member that `text` ends with, but for one last byte. Returns the spellings of its
// value, or in an object of its name.
static Expression add_member(Expressions *all, Set *set, Slice text) {
    SetShape shape = all->sets.items[set->shape];
    text.length--;
    Expression spellings = take_value(all, shape.gap, &text);
    spellings = shape.is_object ? take_name(all, &text) : spellings;
    Expression close = expression_then(all, shape.gap, expression_literal(all, "]"));
    Expression end = shape.is_object ? EXPRESSION_EMPTY
                                     : expression_or(all, expression_literal(all, ","), close);
    // As a unit, the earlier ones keep the edges that have been found for them.
    set->seen =
        expression_or(all, expression_then(all, spellings, end), expression_unit(all, set->seen));
    return spellings;
}

// What is left.

static Expression slot_of(const Expressions *all, Set set) {
    const SetShape *shape = &all->sets.items[set.shape];
    return all->definitions.items[shape->first_slot + MIN(set.count, shape->slot_count - 1)];
}

static Expression follow_byte(Expressions *all, Expression state, char byte, Bytes *reply);

static char way_to_end(Expressions *all, Set *set, Expression state) {
    Edge best = {0};
    for (EdgeRange edges = edges_of(all, state); edges.first < edges.end; edges.first++) {
        Edge edge = all->edges.items[edges.first];
        set->has_many |=
            edge.high - edge.low > FEW_VALUES && !all->sets.items[set->shape].is_object;
        best = all->terms[edge.target].shortest < all->terms[best.target].shortest ? edge : best;
    }
    return (char)best.low;
}

// Finds a member that could come next and begins with `opening`, and returns what add_member does.
static Expression use_example(Expressions *all, Set *set, const char *opening) {
    Expression member = expression_then(all, slot_of(all, *set), expression_literal(all, "]"));
    Expression state = edges_except(all, member, set->seen);
    AUTO_FREE Bytes text = {0};
    bytes_append(&text, "[", 1);
    while (state > EXPRESSION_EMPTY && text.length < LONGEST_EXAMPLE) {
        state = follow_byte(all, state, *opening != '\0' ? *opening++ : way_to_end(all, set, state),
                            &text);
    }
    return state == EXPRESSION_EMPTY ? add_member(all, set, bytes_slice(&text))
                                     : EXPRESSION_NOTHING;
}

static bool has_examples(Expressions *all, Set set, const char *opening, int32_t count) {
    int64_t work_limit = all->work + GRAMMAR_MAX_WORK;
    while (count > 0 && all->work <= work_limit &&
           use_example(all, &set, opening) != EXPRESSION_NOTHING) {
        count--;
    }
    return count == 0;
}

static Expression make_set(Expressions *all, Set set, Expression preview) {
    return expression_intern(all, TERM_SET, set.seen, preview, set.shape * SET_COUNTS + set.count);
}

// A comma and more members, after one that is not yet known. Of two examples, one will be left.
static Expression more_members(Expressions *all, Set set) {
    static const char *const openings[] = {"\"", "{\"", "{\n", "[", "[\"", "-"};
    Expression safe = EXPRESSION_NOTHING;
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        if (has_examples(all, set, openings[i], 2)) {
            safe = expression_or(all, expression_literal(all, openings[i]), safe);
        }
    }
    SetShape shape = all->sets.items[set.shape];
    if (safe == EXPRESSION_NOTHING && set.count >= shape.least && !has_examples(all, set, "", 2)) {
        return EXPRESSION_NOTHING;
    }
    Expression preview = EXPRESSION_SEQUENCE(all, shape.gap, expression_optional(all, safe),
                                             make_set(all, set, EXPRESSION_NOTHING));
    return expression_then(all, expression_literal(all, ","), make_set(all, set, preview));
}

static Expression members_from(Expressions *all, Set set) {
    SetShape shape = all->sets.items[set.shape];
    Expression member = slot_of(all, set);
    Expression bracket = expression_literal(all, shape.is_object ? "}" : "]");
    set.count++;
    Expression close =
        set.count >= shape.least ? expression_then(all, shape.gap, bracket) : EXPRESSION_NOTHING;
    Expression more = set.count < shape.most ? more_members(all, set) : EXPRESSION_NOTHING;
    return edges_except(all, expression_then(all, member, expression_or(all, more, close)),
                        set.seen);
}

static Expression with_name(Expressions *all, Expression member, Expression name) {
    for (Expression rest = name; rest != EXPRESSION_EMPTY && member != EXPRESSION_NOTHING;) {
        int32_t first = edges_of(all, rest).first;
        Edge edge = all->edges.items[first];
        member = edges_follow(all, member, edge.low);
        rest = edge.target;
    }
    return expression_then(all, name, member);
}

// Lists the members if there are few, and returns how many. Otherwise -1.
static int32_t list_members(Expressions *all, Set set, Expression members[FEW_VALUES + 1]) {
    Expression slot = slot_of(all, set);
    for (int32_t count = 0; count <= FEW_VALUES && !set.has_many && all->work <= GRAMMAR_MAX_WORK;
         count++) {
        members[count] = use_example(all, &set, "");
        if (members[count] == EXPRESSION_NOTHING) {
            for (int32_t i = 0; i < count; i++) {
                members[i] = all->sets.items[set.shape].is_object
                                 ? with_name(all, slot, members[i])
                                 : product_and(all, slot, members[i]);
                if (members[i] == EXPRESSION_NOTHING) {
                    return -1; // It has a TERM_SET inside.
                }
            }
            return count > 0 ? count : -1;
        }
    }
    return -1;
}

Expression sets_members(Expressions *all, SetShape shape, const Expression *slots, bool is_in_set) {
    if (shape.most < MAX(shape.least, 1)) {
        return EXPRESSION_NOTHING;
    }
    Set set = {.shape = expression_add_shape(all, shape, slots)};
    Expression members[FEW_VALUES + 1];
    bool may_be_few = is_in_set || all->terms[slots[0]].longest < EXPRESSION_UNBOUNDED;
    int32_t count = shape.slot_count == 1 && may_be_few ? list_members(all, set, members) : -1;
    if (count >= 0) {
        shape.slot_count = count + 1;
        return count >= shape.least ? unordered_members(all, shape, members) : EXPRESSION_NOTHING;
    }
    all->needs_text = true;
    // A member that must come needs more values than there are members before it.
    for (int32_t i = 1; i < shape.least; i++) {
        bool is_last_alike = i < shape.slot_count - 1 || i == shape.least - 1;
        if (is_last_alike && (all->work > GRAMMAR_MAX_WORK ||
                              !has_examples(all, (Set){set.shape, .count = i}, "", i + 1))) {
            return EXPRESSION_NOTHING;
        }
    }
    return members_from(all, set);
}

// Following a reply.

// Replaces the sets that `state` begins with. `reply` ends with their comma.
static Expression resolve(Expressions *all, Expression state, Slice reply) {
    Expression others = EXPRESSION_NOTHING;
    Term term = all->terms[state];
    for (; term.awaits_member && term.kind == TERM_CHOICE; term = all->terms[state = term.right]) {
        others = expression_or(all, resolve(all, term.left, reply), others);
    }
    if (term.awaits_member && term.kind == TERM_SEQUENCE) {
        state = expression_then(all, resolve(all, term.left, reply), term.right);
    } else if (term.awaits_member && term.kind == TERM_EXCEPT) {
        state = edges_except(all, resolve(all, term.left, reply), term.right);
    } else if (term.awaits_member) {
        Set set = {term.extra / SET_COUNTS, term.extra % SET_COUNTS, .seen = term.left};
        add_member(all, &set, reply);
        state = expression_then(all, all->sets.items[set.shape].gap, members_from(all, set));
    }
    return expression_or(all, state, others);
}

static Expression follow_byte(Expressions *all, Expression state, char byte, Bytes *reply) {
    bytes_append(reply, &byte, 1);
    return resolve(all, edges_follow(all, state, (uint8_t)byte), bytes_slice(reply));
}

Expression sets_follow_token(Expressions *all, Expression state, int32_t id, Slice text,
                             Bytes *reply) {
    if (!all->needs_text || text.length == 0) {
        return edges_follow_token(all, state, id, text);
    }
    for (size_t i = 0; i < text.length; i++) {
        state = follow_byte(all, state, text.data[i], reply);
    }
    return state;
}
