#include "engine/text/grammar/values.h"

#include <stdlib.h>

#include "engine/text/grammar/branches.h"
#include "engine/text/grammar/containers.h"
#include "engine/text/grammar/numbers.h"
#include "engine/text/grammar/strings.h"

Expression values_of_options(SchemaCompiler *compiler, Constraint clause, Constraint choice,
                             ConstraintList *options, int type, int32_t depth) {
    Constraint rest = constraint_replace(compiler, clause, choice, CONSTRAINT_TRUE);
    for (size_t i = 0; i < options->count && !compiler_has_stopped(compiler); i++) {
        options->items[i] = constraint_replace(compiler, clause, choice, options->items[i]);
        if (options->items[i] == rest) { // It holds already, and the others would add nothing.
            options->items[0] = rest;
            options->count = 1;
        }
    }
    for (size_t i = 0; i < options->count; i++) {
        options->items[i] = values_of_type(compiler, options->items[i], type, depth);
    }
    Expression result = expression_choice(compiler->all, options->items, options->count);
    free(options->items);
    return result;
}

// Where there are several choices, whether the claims beside them leave anything to choose from.
static bool may_be_met(SchemaCompiler *compiler, Constraint clause, int type, int32_t depth) {
    ConstraintList claims = {0};
    int32_t choices = 0;
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        bool is_choice = constraint_is_choice(compiler, part);
        expression_list_append(&claims, is_choice ? CONSTRAINT_TRUE : part);
        choices += is_choice;
    }
    Constraint plain = constraint_all(compiler, &claims);
    return choices == 1 || values_of_type(compiler, plain, type, depth) != EXPRESSION_NOTHING;
}

static Expression compile_clause(SchemaCompiler *compiler, Constraint clause, int type,
                                 int32_t depth) {
    Constraint choice = CONSTRAINT_NONE;
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        ConstraintClaim claim = claim_of(compiler, part);
        if (claim.kind == CLAIM_FAULT) {
            compiler_refuse(compiler, claim.source, json_string_value(claim.value));
        }
        choice = choice == CONSTRAINT_NONE && constraint_is_choice(compiler, part) ? part : choice;
    }
    if (choice != CONSTRAINT_NONE && type != TYPE_OBJECT) {
        if (!may_be_met(compiler, clause, type, depth)) {
            return EXPRESSION_NOTHING;
        }
        ConstraintList options = {0};
        FOR_EACH_OPTION(option, compiler, choice) {
            expression_list_append(&options, option);
        }
        return values_of_options(compiler, clause, choice, &options, type, depth);
    }
    switch (type) {
    case TYPE_NUMBER:
        return numbers_compile(compiler, clause);
    case TYPE_STRING:
        return strings_compile(compiler, clause);
    case TYPE_ARRAY:
        return arrays_compile(compiler, clause, depth);
    case TYPE_OBJECT:
        return objects_compile(compiler, clause, depth);
    default:
        return expression_literal(compiler->all, type == TYPE_NULL   ? "null"
                                                 : type == TYPE_TRUE ? "true"
                                                                     : "false");
    }
}

// The first choice in a clause, or else the clause itself.
static Source source_of(const SchemaCompiler *compiler, Constraint clause) {
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        if (constraint_is_choice(compiler, part)) {
            return claim_of(compiler, part).source;
        }
    }
    return (Source){claim_of(compiler, clause).source.schema, "schema"};
}

// A number for each way in which the value at hand may have to be spelled.
static int32_t style_of(const SchemaCompiler *compiler) {
    const Quoting *quoting = compiler->quoting;
    return quoting == NULL ? compiler->is_compared : 2 + (quoting == &compiler->notation->name);
}

Expression values_of_type(SchemaCompiler *compiler, Constraint clause, int type, int32_t depth) {
    bool is_container = type & (TYPE_ARRAY | TYPE_OBJECT);
    if (clause == CONSTRAINT_FALSE || (is_container && depth == 0)) {
        return EXPRESSION_NOTHING;
    }
    MemoKey key = {"type", {clause, type, 4 * (is_container ? depth : 0) + style_of(compiler)}};
    Expression result = EXPRESSION_NOTHING;
    if (compiler_recall(compiler, key, &result)) {
        return result;
    }
    Source outer = compiler->source;
    Source source = source_of(compiler, clause);
    if (!compiler_descend(compiler, source)) {
        return EXPRESSION_NOTHING;
    }
    int64_t work = compiler->all->work;
    compiler->source = source;
    result = compile_clause(compiler, clause, type, depth);
    compiler_blame_work(compiler, source, work);
    compiler->source = outer;
    compiler->nesting--;
    return compiler_remember(compiler, key, result);
}

bool values_are_scalar(SchemaCompiler *compiler, Constraint constraint) {
    return branches_narrow(compiler, constraint, TYPE_OBJECT) == CONSTRAINT_FALSE &&
           branches_narrow(compiler, constraint, TYPE_ARRAY) == CONSTRAINT_FALSE;
}

Expression values_compile(SchemaCompiler *compiler, Constraint constraint, int32_t depth) {
    MemoKey key = {"value", {constraint, style_of(compiler), -1}};
    Expression result = EXPRESSION_NOTHING;
    if (compiler_recall(compiler, key, &result)) {
        return result;
    }
    key.arguments[2] = values_are_scalar(compiler, constraint) ? -1 : depth;
    if (compiler_recall(compiler, key, &result)) {
        return result;
    }
    for (int type = 1; type & TYPE_ANY; type <<= 1) {
        Constraint clause = branches_narrow(compiler, constraint, type);
        result =
            expression_or(compiler->all, values_of_type(compiler, clause, type, depth), result);
    }
    return compiler_remember(compiler, key, result);
}

Expression values_compile_json(SchemaCompiler *compiler, Constraint constraint, int32_t depth,
                               bool is_compared) {
    const Quoting *outer = compiler->quoting;
    bool was_compared = compiler->is_compared;
    compiler->quoting = NULL;
    compiler->is_compared = is_compared;
    Expression result = values_compile(compiler, constraint, depth);
    compiler->quoting = outer;
    compiler->is_compared = was_compared;
    return result;
}

static Constraint of_types(SchemaCompiler *compiler, Constraint constraint, int types) {
    return constraint_and(
        compiler, constraint,
        constraint_claim(compiler, (ConstraintClaim){CLAIM_TYPE, .count = types}));
}

// Nothing marks a string here, so a reader takes any value but null for one, if it may be one.
Expression values_compile_flat(SchemaCompiler *compiler, Constraint constraint, int32_t depth) {
    Expression strings =
        values_compile(compiler, of_types(compiler, constraint, TYPE_STRING), depth);
    if (constraint == CONSTRAINT_TRUE) {
        return strings; // Any JSON is such a text too.
    }
    Expression others = values_compile_json(
        compiler, of_types(compiler, constraint, TYPE_ANY & ~TYPE_STRING), depth, false);
    if (strings != EXPRESSION_NOTHING && others != EXPRESSION_NOTHING &&
        others != expression_literal(compiler->all, "null")) {
        compiler_refuse(compiler, compiler->source,
                        "needs quotes to tell a string from other values");
    }
    return expression_or(compiler->all, strings,
                         expression_then(compiler->all, others, compiler->quoting->closing));
}
