#include "engine/text/grammar/properties.h"

#include <stdlib.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/text/grammar/branches.h"
#include "engine/text/grammar/strings.h"
#include "engine/text/grammar/values.h"

enum {
    PROPERTY_WORK = 4,
};

bool properties_name_meets(SchemaCompiler *compiler, const json_t *name, Constraint names) {
    return strings_meet(compiler, field_slice(name),
                        branches_narrow_test(compiler, names, TYPE_STRING));
}

Property *properties_find(Properties *properties, json_t *name) {
    SchemaCompiler *compiler = properties->compiler;
    Slice text = field_slice(name);
    const json_t *place = json_object_getn(properties->places, text.data, text.length);
    compiler->all->work += 1 + (int64_t)text.length / 64;
    if (place != NULL) {
        return &properties->items[json_integer_value(place)];
    }
    compiler->all->work += PROPERTY_WORK;
    Property added = {name, .is_listed = properties_name_meets(compiler, name, properties->listed)};
    for (size_t i = 0; i < properties->members.count && !compiler_has_stopped(compiler); i++) {
        ConstraintClaim claim = claim_of(compiler, properties->members.items[i]);
        if (!properties_name_meets(compiler, name, constraint_not(claim.names))) {
            added.value = constraint_and(compiler, added.value, claim.inner);
        }
    }
    json_object_setn_new_nocheck(properties->places, text.data, text.length,
                                 json_integer((json_int_t)properties->count));
    ARRAY_APPEND(properties, added);
    return &properties->items[properties->count - 1];
}

static void add_claim(Properties *properties, ConstraintClaim claim, bool is_denied) {
    Property *property = properties_find(properties, claim.value);
    bool is_presence = claim.kind == CLAIM_REQUIRED;
    Constraint value = (is_presence ? CONSTRAINT_TRUE : claim.inner) ^ is_denied;
    property->value = constraint_and(properties->compiler, property->value, value);
    property->is_required |= is_presence != is_denied;
}

Properties properties_read(SchemaCompiler *compiler, Constraint clause, int32_t depth) {
    Properties properties = {compiler, depth, .places = json_object()};
    ConstraintList listed = {0};
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        ConstraintClaim claim = claim_of(compiler, part);
        if (claim.kind == CLAIM_LISTED) {
            expression_list_append(&listed, claim.names);
        } else if (claim.kind == CLAIM_MEMBERS && !constraint_is_denial(part)) {
            expression_list_append(&properties.members, part);
        }
    }
    // Whoever lists properties wants those, unless they ask for others.
    properties.listed = listed.count > 0 ? constraint_any(compiler, &listed) : CONSTRAINT_TRUE;
    for (int is_declaration = 1; is_declaration >= 0; is_declaration--) {
        FOR_EACH_CONJUNCT(part, compiler, clause) {
            ConstraintClaim claim = claim_of(compiler, part);
            bool is_denied = constraint_is_denial(part);
            if ((claim.kind == CLAIM_PROPERTY || claim.kind == CLAIM_REQUIRED) &&
                is_declaration == (claim.kind == CLAIM_PROPERTY && !is_denied)) {
                add_claim(&properties, claim, is_denied);
            }
        }
    }
    return properties;
}

void properties_free(Properties *properties) {
    free(properties->items);
    free(properties->members.items);
    json_decref(properties->places);
}

bool properties_is_empty(const Properties *properties, Constraint value) {
    return value == CONSTRAINT_FALSE ||
           values_compile_json(properties->compiler, value, properties->depth,
                               properties->compiler->is_compared) == EXPRESSION_NOTHING;
}

Expression properties_member(const Properties *properties, Expression name, Constraint value) {
    SchemaCompiler *compiler = properties->compiler;
    Expressions *all = compiler->all;
    if (name == EXPRESSION_NOTHING) {
        return EXPRESSION_NOTHING;
    }
    if (compiler->quoting != NULL) { // The name's closing is its colon.
        return expression_then(all, name,
                               compiler_is_flat(compiler)
                                   ? values_compile_flat(compiler, value, properties->depth)
                                   : values_compile(compiler, value, properties->depth));
    }
    Expression colon = expression_then(all, expression_literal(all, ":"),
                                       expression_optional(all, expression_literal(all, " ")));
    return EXPRESSION_SEQUENCE(all, name, colon,
                               values_compile(compiler, value, properties->depth));
}

// Splits `names` by the claims from `index` on, since each part has values of its own.
static Expression split_names(Properties *properties, size_t index, Constraint names,
                              Constraint value) {
    SchemaCompiler *compiler = properties->compiler;
    if (value == CONSTRAINT_FALSE || names == CONSTRAINT_FALSE) {
        return EXPRESSION_NOTHING;
    }
    const ConstraintList *members = &properties->members;
    Expression texts = strings_names(compiler, branches_narrow_test(compiler, names, TYPE_STRING));
    if (index == members->count || texts == EXPRESSION_NOTHING) {
        return properties_member(properties, texts, value);
    }
    if (!compiler_descend(compiler, compiler->source)) {
        return EXPRESSION_NOTHING;
    }
    ConstraintClaim claim = claim_of(compiler, members->items[index]);
    Expression inside =
        split_names(properties, index + 1, constraint_and(compiler, names, claim.names),
                    constraint_and(compiler, value, claim.inner));
    Expression outside = split_names(
        properties, index + 1, constraint_and(compiler, names, constraint_not(claim.names)), value);
    compiler->nesting--;
    return expression_or(compiler->all, inside, outside);
}

bool properties_have_others(const Properties *properties) {
    return properties->other_names != CONSTRAINT_FALSE;
}

void properties_close(Properties *properties) {
    SchemaCompiler *compiler = properties->compiler;
    ConstraintList options = {0};
    FOR_EACH_OPTION(option, compiler, properties->listed) {
        if (claim_of(compiler, option).kind != CLAIM_VALUES) {
            expression_list_append(&options, option);
        }
    }
    properties->other_names = constraint_any(compiler, &options);
    if (properties_have_others(properties) && properties->count > 0) {
        ConstraintClaim named = {CLAIM_VALUES, TYPE_STRING,
                                 .value = json_incref(properties->places)};
        properties->not_named = constraint_not(constraint_claim(compiler, named));
    }
}

// Of many patterns each overlaps few others, so they are split one by one.
Expression properties_other(Properties *properties, Constraint names, Constraint value) {
    SchemaCompiler *compiler = properties->compiler;
    Expression result = EXPRESSION_NOTHING;
    FOR_EACH_OPTION(option, compiler, properties->other_names) {
        Constraint own = constraint_and(compiler, option,
                                        constraint_and(compiler, names, properties->not_named));
        result = expression_or(compiler->all, split_names(properties, 0, own, value), result);
    }
    return result;
}
