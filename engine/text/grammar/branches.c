#include "engine/text/grammar/branches.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/numbers.h"

// Whoever gives properties and no type wants an object, though anything else would be valid.
typedef enum {
    MODE_UNDECIDED, // Nothing around has spoken of the type at hand.
    MODE_WANTED,
    MODE_HIDDEN, // Wanted, under a CLAIM_HIDDEN.
} Mode;

// The types that a constraint speaks of, with or without looking into its branches.
static int types_spoken_of(SchemaCompiler *compiler, Constraint constraint, bool in_branches) {
    ConstraintClaim claim = claim_of(compiler, constraint);
    bool is_choice = constraint_is_choice(compiler, constraint);
    if ((constraint_is_denial(constraint) && !is_choice) || claim.kind == CLAIM_HIDDEN ||
        ((is_choice || claim.kind == CLAIM_ONE) && !in_branches)) {
        return 0;
    }
    if (claim.kind >= CLAIM_TYPE && claim.kind != CLAIM_UNLISTED) {
        return claim.kind == CLAIM_TYPE ? claim.count : claim.type;
    }
    MemoKey key = {"types", {constraint, in_branches}};
    int32_t types = 0;
    if (compiler_recall(compiler, key, &types) || !compiler_descend(compiler, claim.source)) {
        return types;
    }
    for (int32_t i = 0; i < claim.part_count; i++) {
        types |= types_spoken_of(compiler, claim_part(compiler, claim, i) ^ is_choice, in_branches);
    }
    if (claim.kind != CLAIM_ALL && claim.kind != CLAIM_ONE) {
        Constraint inner = claim.kind == CLAIM_UNLISTED ? claim.names : claim.inner;
        types = claim.type | types_spoken_of(compiler, inner, in_branches);
    }
    compiler->nesting--;
    return compiler_remember(compiler, key, types);
}

static Constraint narrow(SchemaCompiler *compiler, Constraint constraint, int type, Mode mode);

static Constraint narrow_branch(SchemaCompiler *compiler, Constraint branch, int type, Mode mode) {
    int own = mode == MODE_UNDECIDED ? types_spoken_of(compiler, branch, false) : 0;
    if (own != 0 && !(types_spoken_of(compiler, branch, true) & type)) {
        return CONSTRAINT_FALSE;
    }
    return narrow(compiler, branch, type, own & type ? MODE_WANTED : mode);
}

// Choices of patterns.

// The one pattern of `option` that may match anywhere, if all else in it is about lengths.
static Constraint lone_pattern(const SchemaCompiler *compiler, Constraint option) {
    Constraint found = CONSTRAINT_NONE;
    FOR_EACH_CONJUNCT(part, compiler, option) {
        ConstraintClaim claim = claim_of(compiler, part);
        if (claim.kind == CLAIM_PATTERN && !constraint_is_denial(part) &&
            found == CONSTRAINT_NONE &&
            json_string_value(json_array_get(claim.value, 0))[0] != '^') {
            found = part;
        } else if (claim.kind != CLAIM_AT_MOST || constraint_is_denial(part)) {
            return CONSTRAINT_NONE;
        }
    }
    return found;
}

// Makes one search of the options that differ only in their pattern. Apart, each would be followed
// through every character of the string.
static void merge_patterns(SchemaCompiler *compiler, ConstraintList *options) {
    json_auto_t *groups = json_object(); // Of patterns, by what stands beside them.
    size_t kept = 0;
    Source outer = compiler->source;
    for (size_t i = 0; i < options->count; i++) {
        Constraint pattern = lone_pattern(compiler, options->items[i]);
        if (pattern == CONSTRAINT_NONE) {
            options->items[kept++] = options->items[i];
            continue;
        }
        Constraint rest = constraint_replace(compiler, options->items[i], pattern, CONSTRAINT_TRUE);
        if (json_object_getn(groups, (char *)&rest, sizeof rest) == NULL) {
            json_object_setn_new_nocheck(groups, (char *)&rest, sizeof rest, json_array());
        }
        ConstraintClaim claim = claim_of(compiler, pattern);
        json_array_extend(json_object_getn(groups, (char *)&rest, sizeof rest), claim.value);
        compiler->source = claim.source;
    }
    FOR_EACH_MEMBER(key, patterns, groups) {
        Constraint rest = 0;
        memcpy(&rest, key, sizeof rest);
        ConstraintClaim merged = {CLAIM_PATTERN, TYPE_STRING, .value = json_incref(patterns)};
        options->items[kept++] = constraint_and(compiler, rest, constraint_claim(compiler, merged));
    }
    options->count = kept;
    compiler->source = outer;
}

static Constraint narrow_all(SchemaCompiler *compiler, Constraint constraint, int type, Mode mode) {
    ConstraintList parts = {0};
    if (constraint_is_denial(constraint)) {
        FOR_EACH_OPTION(option, compiler, constraint) {
            expression_list_append(&parts, narrow_branch(compiler, option, type, mode));
        }
        if (type == TYPE_STRING && mode != MODE_HIDDEN) {
            merge_patterns(compiler, &parts);
        }
        return constraint_any(compiler, &parts);
    }
    FOR_EACH_CONJUNCT(part, compiler, constraint) {
        expression_list_append(&parts, narrow(compiler, part, type, mode));
        if (parts.items[parts.count - 1] == CONSTRAINT_FALSE) {
            break;
        }
    }
    return constraint_all(compiler, &parts);
}

// Exactly one branch.

// Adds to `seen` the values that `needs` lists. False if it lists none, or one that is there.
static bool add_values(SchemaCompiler *compiler, Constraint needs, int type, json_t *seen) {
    json_auto_t *values = constraint_values(compiler, &needs);
    bool is_new = values != NULL || needs == CONSTRAINT_FALSE;
    AUTO_FREE Bytes key = {0};
    FOR_EACH_MEMBER_SLICE(text, value, values) {
        key.length = 0;
        bytes_append(&key, &type, sizeof type);
        bytes_append(&key, text.data, text.length);
        is_new &= json_object_getn(seen, key.data, key.length) == NULL;
        json_object_setn_nocheck(seen, key.data, key.length, json_true());
    }
    return is_new;
}

// Adds to `seen` the values of the property that `tag` requires.
static bool add_tags(SchemaCompiler *compiler, Constraint needs, Constraint tag, json_t *seen) {
    Constraint value = CONSTRAINT_TRUE;
    bool is_required = false;
    FOR_EACH_CONJUNCT(part, compiler, needs) {
        ConstraintClaim claim = claim_of(compiler, part);
        is_required |= part == tag;
        if (claim.kind == CLAIM_PROPERTY && !constraint_is_denial(part) &&
            json_equal(claim.value, claim_of(compiler, tag).value)) {
            value = constraint_and(compiler, value, claim.inner);
        }
        compiler->all->work++;
    }
    bool is_new = is_required;
    for (int type = 1; type & TYPE_ANY && is_new; type <<= 1) {
        Constraint failure = narrow(compiler, constraint_not(value), type, MODE_HIDDEN);
        is_new = add_values(compiler, constraint_not(failure), type, seen);
    }
    return is_new;
}

// Whether the branches, given by the ways to fail them, have different constants: as their whole
// value, or under `tag` if that is not CONSTRAINT_NONE.
static bool differ_in(SchemaCompiler *compiler, const ConstraintList *failures, int type,
                      Constraint tag) {
    json_auto_t *seen = json_object();
    bool differs = !compiler_has_stopped(compiler);
    for (size_t i = 0; i < failures->count && differs; i++) {
        Constraint needs = constraint_not(failures->items[i]);
        differs = tag == CONSTRAINT_NONE ? add_values(compiler, needs, type, seen)
                                         : add_tags(compiler, needs, tag, seen);
    }
    return differs;
}

// Finds in linear time that most `oneOf` are no more than `anyOf`.
static bool are_exclusive(SchemaCompiler *compiler, const ConstraintList *failures, int type) {
    if (failures->count <= 1 || type != TYPE_OBJECT) {
        return failures->count <= 1 || differ_in(compiler, failures, type, CONSTRAINT_NONE);
    }
    FOR_EACH_CONJUNCT(tag, compiler, constraint_not(failures->items[0])) {
        if (claim_of(compiler, tag).kind == CLAIM_REQUIRED && !constraint_is_denial(tag) &&
            differ_in(compiler, failures, type, tag)) {
            return true;
        }
    }
    return false;
}

// Each option is a branch and the failure of the others. To deny that is to fail all, or meet two.
static Constraint narrow_one(SchemaCompiler *compiler, Constraint constraint, int type, Mode mode) {
    ConstraintClaim claim = claim_of(compiler, constraint);
    bool is_denied = constraint_is_denial(constraint);
    ConstraintList options = {0};
    ConstraintList failures = {0};
    for (int32_t i = 0; i < claim.part_count; i++) {
        Constraint branch = claim_part(compiler, claim, i);
        Constraint failure = narrow(compiler, constraint_not(branch), type, MODE_HIDDEN);
        if (failure != CONSTRAINT_TRUE) {
            expression_list_append(&failures, failure);
            expression_list_append(
                &options, narrow_branch(compiler, branch, type, is_denied ? MODE_HIDDEN : mode));
        }
    }
    bool is_exclusive = are_exclusive(compiler, &failures, type);
    for (size_t i = 0; i < options.count && !is_exclusive && !compiler_has_stopped(compiler); i++) {
        ConstraintList others = {0};
        for (size_t j = is_denied ? i + 1 : 0; j < options.count; j++) {
            if (j != i) {
                expression_list_append(&others, (is_denied ? options : failures).items[j]);
            }
        }
        Constraint rest = (is_denied ? constraint_any : constraint_all)(compiler, &others);
        options.items[i] = constraint_and(compiler, options.items[i], rest);
    }
    if (is_denied) {
        options.count = is_exclusive ? 0 : options.count;
        expression_list_append(&options, constraint_all(compiler, &failures));
    } else {
        free(failures.items);
    }
    return constraint_any(compiler, &options);
}

// `unevaluatedProperties` and `unevaluatedItems`.

bool branches_list_anything(SchemaCompiler *compiler, Constraint constraint) {
    ConstraintClaim claim = claim_of(compiler, constraint);
    bool is_found = claim.kind == CLAIM_LISTED;
    for (int32_t i = 0; i < claim.part_count && !is_found && !compiler_has_stopped(compiler); i++) {
        is_found = branches_list_anything(compiler, claim_part(compiler, claim, i));
        compiler->all->work++;
    }
    return is_found;
}

// What is listed depends on the branches that are taken, so each gets its own claim.
static Constraint limit_unlisted(SchemaCompiler *compiler, Constraint clause,
                                 ConstraintClaim unlisted) {
    Constraint names = CONSTRAINT_FALSE;
    int32_t count = 0;
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        ConstraintClaim claim = claim_of(compiler, part);
        if (claim.kind == CLAIM_LISTED) {
            names = constraint_or(compiler, names, claim.names);
            count = MAX(count, claim.count);
        } else if (branches_list_anything(compiler, part) &&
                   compiler_descend(compiler, unlisted.source)) {
            ConstraintList options = {0};
            FOR_EACH_OPTION(option, compiler, part) {
                Constraint taken = constraint_replace(compiler, clause, part, option);
                expression_list_append(&options, limit_unlisted(compiler, taken, unlisted));
            }
            compiler->nesting--;
            return constraint_any(compiler, &options);
        }
    }
    ConstraintClaim rest = {CLAIM_MEMBERS, TYPE_OBJECT, .names = constraint_not(names),
                            .inner = unlisted.inner};
    ConstraintClaim listed = {.kind = CLAIM_LISTED, TYPE_OBJECT};
    if (unlisted.type == TYPE_ARRAY) {
        rest = (ConstraintClaim){CLAIM_ITEMS, TYPE_ARRAY, .index = count, .inner = unlisted.inner};
        listed = (ConstraintClaim){CLAIM_LISTED, TYPE_ARRAY, .count = EXPRESSION_UNBOUNDED};
    }
    if (count < EXPRESSION_UNBOUNDED) {
        clause = constraint_and(compiler, clause, constraint_claim(compiler, rest));
    }
    return constraint_and(compiler, clause, constraint_claim(compiler, listed));
}

static Constraint narrow_unlisted(SchemaCompiler *compiler, Constraint constraint, int type,
                                  Mode mode) {
    ConstraintClaim claim = claim_of(compiler, constraint);
    bool is_denied = constraint_is_denial(constraint);
    Constraint others = narrow(compiler, claim.names ^ is_denied, type, mode);
    if (type != claim.type) {
        return others;
    }
    if (is_denied || mode == MODE_HIDDEN) {
        compiler->unenforced = claim.source;
    }
    return is_denied ? others : limit_unlisted(compiler, others, claim);
}

// Claims.

static Constraint narrow_claim(SchemaCompiler *compiler, Constraint constraint, int type,
                               Mode mode) {
    ConstraintClaim claim = claim_of(compiler, constraint);
    bool is_denied = constraint_is_denial(constraint);
    if (claim.kind == CLAIM_TYPE) {
        return (claim.count & type ? CONSTRAINT_TRUE : CONSTRAINT_FALSE) ^ is_denied;
    }
    bool has_inner = claim.kind == CLAIM_ITEM || claim.kind == CLAIM_ITEMS ||
                     claim.kind == CLAIM_MEMBERS || (claim.kind == CLAIM_PROPERTY && is_denied);
    bool is_true = !(claim.type & type) || (has_inner && claim.inner == CONSTRAINT_TRUE) ||
                   (claim.kind == CLAIM_AT_LEAST && claim.count == 0) ||
                   (claim.kind == CLAIM_LISTED && (is_denied || mode == MODE_HIDDEN));
    if (!is_true && claim.kind == CLAIM_UNIQUE && is_denied) {
        compiler->unenforced = claim.source;
        return CONSTRAINT_FALSE;
    }
    return is_true ? CONSTRAINT_TRUE ^ is_denied : constraint;
}

static Constraint narrow(SchemaCompiler *compiler, Constraint constraint, int type, Mode mode) {
    ConstraintClaim claim = claim_of(compiler, constraint);
    if (constraint <= CONSTRAINT_FALSE) {
        return constraint;
    }
    if (claim.kind >= CLAIM_TYPE && claim.kind != CLAIM_UNLISTED) {
        return narrow_claim(compiler, constraint, type, mode);
    }
    MemoKey key = {"narrow", {constraint, type, mode}};
    Constraint result = CONSTRAINT_FALSE;
    if (compiler_recall(compiler, key, &result)) {
        return result;
    }
    if (!compiler_descend(compiler, claim.source)) {
        return CONSTRAINT_FALSE;
    }
    Source outer = compiler->source;
    compiler->source = claim.source;
    int64_t work = compiler->all->work;
    bool is_denied = constraint_is_denial(constraint);
    if (claim.kind == CLAIM_ALL) {
        result = narrow_all(compiler, constraint, type, mode);
    } else if (claim.kind == CLAIM_ONE) {
        result = narrow_one(compiler, constraint, type, mode);
    } else if (claim.kind == CLAIM_UNLISTED) {
        result = narrow_unlisted(compiler, constraint, type, mode);
    } else if (claim.kind == CLAIM_UNSURE && is_denied) {
        result = CONSTRAINT_FALSE;
    } else {
        result = narrow(compiler, claim.inner ^ is_denied, type,
                        claim.kind == CLAIM_HIDDEN ? MODE_HIDDEN : mode);
    }
    compiler_blame_work(compiler, claim.source, work);
    compiler->source = outer;
    compiler->nesting--;
    return compiler_remember(compiler, key, result);
}

Constraint branches_narrow(SchemaCompiler *compiler, Constraint constraint, int type) {
    return narrow_branch(compiler, constraint, type, MODE_UNDECIDED);
}

Constraint branches_narrow_test(SchemaCompiler *compiler, Constraint constraint, int type) {
    return narrow(compiler, constraint, type, MODE_HIDDEN);
}

// Whether properties are listed in more than one of its parts. Its own keywords count as one.
static bool has_several_lists(SchemaCompiler *compiler, Constraint whole) {
    bool has_own = false;
    int32_t others = 0;
    FOR_EACH_CONJUNCT(part, compiler, whole) {
        Constraint narrowed = narrow(compiler, part, TYPE_OBJECT, MODE_WANTED);
        bool is_own = claim_of(compiler, part).kind == CLAIM_LISTED;
        has_own |= is_own && narrowed == part;
        others += !is_own && branches_list_anything(compiler, narrowed);
    }
    return has_own + others > 1;
}

static bool is_tagged_union(SchemaCompiler *compiler, ConstraintClaim claim) {
    AUTO_FREE ConstraintList failures = {0};
    for (int32_t i = 0; i < claim.part_count; i++) {
        Constraint failure = constraint_not(claim_part(compiler, claim, i));
        expression_list_append(&failures, narrow(compiler, failure, TYPE_OBJECT, MODE_HIDDEN));
    }
    return are_exclusive(compiler, &failures, TYPE_OBJECT);
}

bool branches_are_combined(SchemaCompiler *compiler) {
    for (size_t i = 0, count = compiler->claims.count; i < count; i++) {
        ConstraintClaim claim = compiler->claims.items[i];
        if (claim.kind == CLAIM_ONE
                ? !is_tagged_union(compiler, claim)
                : claim.part_count > 0 && has_several_lists(compiler, 2 * (Constraint)i)) {
            return true;
        }
    }
    return false;
}
