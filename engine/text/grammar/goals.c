#include <stdlib.h>

#include "engine/text/grammar/branches.h"
#include "engine/text/grammar/properties.h"
#include "engine/text/grammar/values.h"

bool goals_is_fact(const SchemaCompiler *compiler, Constraint option) {
    ClaimKind kind = claim_of(compiler, option).kind;
    return kind == CLAIM_REQUIRED ||
           (constraint_is_denial(option) && (kind == CLAIM_PROPERTY || kind == CLAIM_MEMBERS));
}

bool goals_is_open(const SchemaCompiler *compiler, Constraint part) {
    return constraint_is_choice(compiler, part) ||
           (goals_is_fact(compiler, part) && claim_of(compiler, part).kind == CLAIM_MEMBERS);
}

ConstraintList goals_ways(Properties *properties, Constraint goal) {
    SchemaCompiler *compiler = properties->compiler;
    ConstraintList ways = {0};
    FOR_EACH_OPTION(fact, compiler, goal) {
        ConstraintClaim claim = claim_of(compiler, fact);
        if (claim.kind != CLAIM_MEMBERS) {
            expression_list_append(&ways, fact);
        }
        for (size_t i = 0; claim.kind == CLAIM_MEMBERS && i < properties->count; i++) {
            Property property = properties->items[i];
            if (property.is_listed && properties_name_meets(compiler, property.name, claim.names)) {
                ConstraintClaim named = {CLAIM_PROPERTY, TYPE_OBJECT, .inner = claim.inner,
                                         .value = json_incref(property.name)};
                expression_list_append(&ways, constraint_not(constraint_claim(compiler, named)));
            }
        }
    }
    return ways;
}

// Settling choices by what the claims say already. To keep fewer options never lets a wrong value
// through, so these tests need only be right about what is worth keeping.

typedef enum {
    VERDICT_NEVER,
    VERDICT_MAYBE,
    VERDICT_ALWAYS,
} Verdict;

// Without `is_thorough`, it compiles nothing but scalars.
static Verdict judge(Properties *properties, Constraint fact, bool is_thorough) {
    SchemaCompiler *compiler = properties->compiler;
    ConstraintClaim claim = claim_of(compiler, fact);
    if (claim.kind == CLAIM_MEMBERS) {
        for (size_t i = 0; i < properties->count && claim.inner == CONSTRAINT_FALSE; i++) {
            Property property = properties->items[i];
            if (property.is_required &&
                properties_name_meets(compiler, property.name, claim.names)) {
                return VERDICT_ALWAYS;
            }
        }
        return VERDICT_MAYBE;
    }
    Property property = *properties_find(properties, claim.value);
    bool is_absent = property.value == CONSTRAINT_FALSE;
    if (claim.kind == CLAIM_REQUIRED && constraint_is_denial(fact)) {
        return property.is_required               ? VERDICT_NEVER
               : is_absent || !property.is_listed ? VERDICT_ALWAYS
                                                  : VERDICT_MAYBE;
    }
    if (claim.kind == CLAIM_REQUIRED) {
        return property.is_required ? VERDICT_ALWAYS : is_absent ? VERDICT_NEVER : VERDICT_MAYBE;
    }
    if (is_absent || property.value == claim.inner) {
        return VERDICT_NEVER;
    }
    Constraint passing = constraint_and(compiler, property.value, claim.inner);
    if (property.is_required && (is_thorough || values_are_scalar(compiler, passing)) &&
        properties_is_empty(properties, passing)) {
        return VERDICT_ALWAYS;
    }
    Constraint failing = constraint_and(compiler, property.value, constraint_not(claim.inner));
    return is_thorough && properties_is_empty(properties, failing) ? VERDICT_NEVER : VERDICT_MAYBE;
}

// `option` holds anyway, so the others are worth keeping only for the properties that they list.
static Constraint keep_only(SchemaCompiler *compiler, Constraint choice, Constraint option) {
    // A required name that the other side forbids needs nothing more.
    Constraint kept = claim_of(compiler, option).kind == CLAIM_MEMBERS ? CONSTRAINT_TRUE : option;
    FOR_EACH_OPTION(other, compiler, choice) {
        if (branches_list_anything(compiler, other)) {
            kept = constraint_or(compiler, kept, other);
        }
    }
    return kept;
}

static Constraint settle(Properties *properties, Constraint choice) {
    SchemaCompiler *compiler = properties->compiler;
    ConstraintList kept = {0};
    // Presence is the cheapest to judge, and then scalars.
    for (int pass = 0; pass < 3; pass++) {
        FOR_EACH_OPTION(option, compiler, choice) {
            bool is_judged = goals_is_fact(compiler, option) && !compiler_has_stopped(compiler) &&
                             (pass > 0 || claim_of(compiler, option).kind == CLAIM_REQUIRED);
            Verdict verdict = is_judged ? judge(properties, option, pass == 2) : VERDICT_MAYBE;
            if (verdict == VERDICT_ALWAYS) {
                free(kept.items);
                return keep_only(compiler, choice, option);
            }
            if (verdict == VERDICT_MAYBE && pass == 2) {
                expression_list_append(&kept, option);
            }
        }
    }
    return constraint_any(compiler, &kept);
}

Constraint goals_settle(Properties *properties, Constraint clause) {
    ConstraintList parts = {0};
    FOR_EACH_CONJUNCT(part, properties->compiler, clause) {
        expression_list_append(
            &parts, goals_is_open(properties->compiler, part) ? settle(properties, part) : part);
        if (parts.items[parts.count - 1] == CONSTRAINT_FALSE) {
            break;
        }
    }
    return constraint_all(properties->compiler, &parts);
}
