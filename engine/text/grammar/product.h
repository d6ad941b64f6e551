// Intersection and difference. Only a search can tell which of their states are dead ends, so these
// build the whole automaton at once.
//
// Once Expressions.work is past GRAMMAR_MAX_WORK they give up, and what they return means nothing.
#pragma once

#include "config/base/status.h"
#include "engine/text/grammar/expression.h"

Expression product_and(Expressions *all, Expression one, Expression other);
Expression product_minus(Expressions *all, Expression kept, Expression removed);

// The same as `expression`, but with every state made now, so that none is slow to make later.
static inline Expression product_tabulate(Expressions *all, Expression expression) {
    return product_minus(all, expression, EXPRESSION_NOTHING);
}

// Fails if the work is past the limit.
Status product_check_work(const Expressions *all, Error *error);
