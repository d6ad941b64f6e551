#include "config/base/numbers.h"
#include "engine/text/grammar/sets.h"

// The members that may come when `count` have been written, the named ones being `used`.
static Expression go_on(Expressions *all, int32_t index, int32_t count, Expression used,
                        bool *may_close) {
    SetShape shape = all->sets.items[index];
    const Expression *members = all->definitions.items + shape.first_slot;
    all->visit++;
    for (Expression rest = used; rest != EXPRESSION_NOTHING;) {
        Term term = all->terms[rest];
        all->terms[term.kind == TERM_CHOICE ? term.left : rest].visit = all->visit;
        rest = term.kind == TERM_CHOICE ? term.right : EXPRESSION_NOTHING;
    }
    int32_t missing = 0;
    int64_t length = 1; // Of the shortest ending, if `shape.least` asks for no more.
    for (int32_t i = 0; i < shape.required; i++) {
        const Term *member = &all->terms[members[i]];
        missing += member->visit != all->visit;
        length += member->visit != all->visit ? (int64_t)member->shortest + 1 : 0;
    }
    AUTO_FREE ExpressionList options = {0};
    for (int32_t i = 0; i < (count + missing < shape.most ? shape.slot_count : shape.required);
         i++) {
        if (all->terms[members[i]].visit != all->visit) {
            Expression added = i < shape.slot_count - 1 ? members[i] : EXPRESSION_NOTHING;
            Expression after =
                expression_intern(all, TERM_UNORDERED, used, added, index * SET_COUNTS + count + 1);
            int64_t own = i < shape.required ? (int64_t)all->terms[members[i]].shortest + 1 : 0;
            all->terms[after].shortest = (int32_t)MIN(length - own, EXPRESSION_UNBOUNDED - 1);
            expression_list_append(&options, expression_then(all, members[i], after));
        }
    }
    *may_close = missing == 0 && count >= shape.least;
    return expression_choice(all, options.items, options.count);
}

Expression unordered_members(Expressions *all, SetShape shape, const Expression *members) {
    bool may_close = false;
    return go_on(all, expression_add_shape(all, shape, members), 0, EXPRESSION_NOTHING, &may_close);
}

Expression unordered_expand(Expressions *all, const Term *term) {
    SetShape shape = all->sets.items[term->extra / SET_COUNTS];
    bool may_close = false;
    Expression more = go_on(all, term->extra / SET_COUNTS, term->extra % SET_COUNTS,
                            expression_or(all, term->left, term->right), &may_close);
    Expression bracket = expression_literal(all, shape.is_object ? "}" : "]");
    return expression_or(all,
                         EXPRESSION_SEQUENCE(all, expression_literal(all, ","), shape.gap, more),
                         may_close ? expression_then(all, shape.gap, bracket) : EXPRESSION_NOTHING);
}
