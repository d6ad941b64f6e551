// Arrays whose items differ, and objects whose names do. No finite automaton can follow those.
//
// After each comma stands a TERM_SET, which sets_follow_token replaces: it reads the last member
// from the reply's text, and takes every spelling of it out of those that may follow. A comma is
// offered only where some member is sure to be left. A mask cannot know the text, so to it a
// TERM_SET is a preview: the few beginnings of a member that are safe whatever the last one was.
//
// A set of few values needs none of that, and is left to unordered.c. That matters most inside
// another set, which must see where it can still differ from those before it.
#pragma once

#include "engine/text/grammar/expression.h"

// One member or more, and the closing bracket. The last slot repeats. Members must spell a string
// in one way only, and a number with no exponent. EXPRESSION_NOTHING if the slots may run out
// before `shape.least`.
Expression sets_members(Expressions *all, SetShape shape, const Expression *slots, bool is_in_set);

// edges_follow_token, for any expression. `reply` is the text so far, kept only if there are sets.
Expression sets_follow_token(Expressions *all, Expression state, int32_t id, Slice text,
                             Bytes *reply);

// A decimal with no exponent, and the others that differ from it only in zeros.
Expression sets_spell_number(Expressions *all, Slice decimal);

// unordered.c: objects whose properties may come in any order, and sets of a few values. There is a
// state for each subset of the members that has been written, so the states are made only as a
// reply reaches them.

// One member or more, and the closing bracket. Of the `shape.slot_count` the first `shape.required`
// must come, the last may come many times, and the rest once. Only the last may be a choice, or
// EXPRESSION_NOTHING.
Expression unordered_members(Expressions *all, SetShape shape, const Expression *members);
// What a TERM_UNORDERED stands for.
Expression unordered_expand(Expressions *all, const Term *term);
