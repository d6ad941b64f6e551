#include "engine/text/grammar/constraints.h"

#include <stdlib.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"
#include "engine/text/grammar/references.h"

enum {
    SHOWN_PATH_BYTES = 200,
    LOOKUP_WORK = 2,
    STORE_WORK = 4,
    BYTES_PER_WORK = 8,
};

void compiler_refuse(SchemaCompiler *compiler, Source source, const char *fault) {
    if (compiler->status != STATUS_OK) {
        return;
    }
    AUTO_FREE Bytes path = {0};
    references_locate(compiler->root, source.schema, &path);
    const char *shown = bytes_slice(&path).data;
    size_t hidden = MAX(path.length, SHOWN_PATH_BYTES) - SHOWN_PATH_BYTES;
    while (byte_is_continuation(shown[hidden])) {
        hidden++;
    }
    compiler->status = error_set(compiler->error, STATUS_INVALID, "'%s' at %s%s %.200s",
                                 source.keyword, hidden > 0 ? "..." : "#", shown + hidden, fault);
}

bool compiler_has_stopped(const SchemaCompiler *compiler) {
    return compiler->status != STATUS_OK || compiler->all->work > GRAMMAR_MAX_WORK;
}

void compiler_check_work(SchemaCompiler *compiler, Source source) {
    Error fault;
    if (product_check_work(compiler->all, &fault) != STATUS_OK) {
        compiler_refuse(compiler, source, fault.message);
    }
}

void compiler_blame_work(SchemaCompiler *compiler, Source source, int64_t since) {
    if (compiler->all->work - since > GRAMMAR_MAX_WORK / 2) {
        compiler_check_work(compiler, source);
    }
}

bool compiler_descend(SchemaCompiler *compiler, Source source) {
    if (compiler->nesting >= GRAMMAR_MAX_SCHEMA_NESTING) {
        compiler_refuse(compiler, source, "is nested too deeply, or is its own '$ref'");
    }
    bool may_go_on = !compiler_has_stopped(compiler);
    compiler->nesting += may_go_on;
    return may_go_on;
}

static bool recall(SchemaCompiler *compiler, const void *key, size_t length, int32_t *result) {
    const json_t *found = json_object_getn(compiler->known, key, length);
    compiler->all->work += LOOKUP_WORK;
    *result = (int32_t)json_integer_value(found);
    return found != NULL;
}

static int32_t remember(SchemaCompiler *compiler, const void *key, size_t length, int32_t result) {
    json_object_setn_new_nocheck(compiler->known, key, length, json_integer(result));
    compiler->all->work += STORE_WORK;
    return result;
}

bool compiler_recall(SchemaCompiler *compiler, MemoKey key, int32_t *result) {
    return recall(compiler, &key, sizeof key, result);
}

int32_t compiler_remember(SchemaCompiler *compiler, MemoKey key, int32_t result) {
    return remember(compiler, &key, sizeof key, result);
}

// A claim's key is longer than a MemoKey, so the two cannot meet.
static Constraint intern(SchemaCompiler *compiler, ConstraintClaim claim,
                         const ConstraintList *parts) {
    int32_t fields[sizeof(MemoKey) / sizeof(int32_t) + 1] = {claim.kind,  claim.type,  claim.count,
                                                             claim.index, claim.names, claim.inner};
    AUTO_FREE Bytes key = {0};
    bytes_append(&key, fields, sizeof fields);
    if (claim.value != NULL) {
        field_dump(claim.value, 0, &key);
    } else if (parts->count > 0) {
        bytes_append(&key, parts->items, parts->count * sizeof *parts->items);
    }
    compiler->all->work += (int64_t)(key.length - sizeof fields) / BYTES_PER_WORK;
    Constraint found = CONSTRAINT_TRUE;
    if (recall(compiler, key.data, key.length, &found)) {
        json_decref(claim.value);
    } else {
        claim.source = compiler->source;
        claim.first_part = (int32_t)compiler->parts.count;
        claim.part_count = (int32_t)parts->count;
        for (size_t i = 0; i < parts->count; i++) {
            expression_list_append(&compiler->parts, parts->items[i]);
        }
        found = remember(compiler, key.data, key.length, 2 * (int32_t)compiler->claims.count);
        ARRAY_APPEND(&compiler->claims, claim);
    }
    return found;
}

Constraint constraint_claim(SchemaCompiler *compiler, ConstraintClaim claim) {
    return intern(compiler, claim, &(ConstraintList){0});
}

Constraint constraint_conjunct(const SchemaCompiler *compiler, Constraint whole, int32_t index) {
    const ConstraintClaim *claim = &compiler->claims.items[whole / 2];
    if (claim->kind != CLAIM_ALL || constraint_is_denial(whole)) {
        return index == 0 ? whole : CONSTRAINT_NONE;
    }
    return index < claim->part_count ? claim_part(compiler, *claim, index) : CONSTRAINT_NONE;
}

Constraint constraint_option(const SchemaCompiler *compiler, Constraint whole, int32_t index) {
    Constraint part = constraint_conjunct(compiler, constraint_not(whole), index);
    return part == CONSTRAINT_NONE ? part : constraint_not(part);
}

// Marks tell a part that comes twice, or comes with its denial.
static Constraint conjoin(SchemaCompiler *compiler, const Constraint *parts, size_t count) {
    AUTO_FREE ConstraintList flat = {0};
    int64_t mark = compiler->mark += 2;
    bool is_false = false;
    for (size_t i = 0; i < count && !is_false; i++) {
        FOR_EACH_CONJUNCT(part, compiler, parts[i]) {
            ConstraintClaim *claim = &compiler->claims.items[part / 2];
            int64_t own_mark = mark + constraint_is_denial(part);
            is_false |= part == CONSTRAINT_FALSE || claim->mark == (own_mark ^ 1);
            if (claim->mark != own_mark) {
                expression_list_append(&flat, part);
            }
            claim->mark = own_mark;
            compiler->all->work += part_index % 4 == 0;
        }
        is_false |= compiler_has_stopped(compiler);
    }
    return is_false          ? CONSTRAINT_FALSE
           : flat.count == 0 ? CONSTRAINT_TRUE
           : flat.count == 1 ? flat.items[0]
                             : intern(compiler, (ConstraintClaim){.kind = CLAIM_ALL}, &flat);
}

Constraint constraint_all(SchemaCompiler *compiler, ConstraintList *parts) {
    Constraint result = conjoin(compiler, parts->items, parts->count);
    free(parts->items);
    return result;
}

Constraint constraint_any(SchemaCompiler *compiler, ConstraintList *parts) {
    for (size_t i = 0; i < parts->count; i++) {
        parts->items[i] = constraint_not(parts->items[i]);
    }
    return constraint_not(constraint_all(compiler, parts));
}

Constraint constraint_one(SchemaCompiler *compiler, ConstraintList *parts) {
    Constraint result = intern(compiler, (ConstraintClaim){.kind = CLAIM_ONE}, parts);
    free(parts->items);
    return result;
}

Constraint constraint_and(SchemaCompiler *compiler, Constraint one, Constraint other) {
    if (one == CONSTRAINT_TRUE || other == CONSTRAINT_TRUE) {
        return MAX(one, other);
    }
    return one == constraint_not(other) ? CONSTRAINT_FALSE
                                        : conjoin(compiler, (Constraint[]){one, other}, 2);
}

Constraint constraint_replace(SchemaCompiler *compiler, Constraint whole, Constraint removed,
                              Constraint added) {
    ConstraintList parts = {0};
    FOR_EACH_CONJUNCT(part, compiler, whole) {
        expression_list_append(&parts, part == removed ? added : part);
    }
    return constraint_all(compiler, &parts);
}

void constraint_counts(const SchemaCompiler *compiler, Constraint whole, int32_t *least,
                       int32_t *most) {
    *least = 0;
    *most = EXPRESSION_UNBOUNDED;
    FOR_EACH_CONJUNCT(part, compiler, whole) {
        ConstraintClaim claim = claim_of(compiler, part);
        bool is_denied = constraint_is_denial(part);
        if (claim.kind == (is_denied ? CLAIM_AT_MOST : CLAIM_AT_LEAST)) {
            *least = MAX(*least, MIN(claim.count, EXPRESSION_UNBOUNDED - 1) + is_denied);
        } else if (claim.kind == (is_denied ? CLAIM_AT_LEAST : CLAIM_AT_MOST)) {
            *most = MIN(*most, claim.count - is_denied);
        }
    }
}

json_t *constraint_values(SchemaCompiler *compiler, Constraint *whole) {
    json_t *values = NULL;
    FOR_EACH_CONJUNCT(part, compiler, *whole) {
        ConstraintClaim claim = claim_of(compiler, part);
        if (values == NULL && claim.kind == CLAIM_VALUES && !constraint_is_denial(part)) {
            values = json_object();
            FOR_EACH_MEMBER_SLICE(key, value, claim.value) {
                json_object_setn_nocheck(values, key.data, key.length, value);
            }
        }
    }
    if (values == NULL) {
        return NULL;
    }
    ConstraintList others = {0};
    FOR_EACH_CONJUNCT(part, compiler, *whole) {
        ConstraintClaim claim = claim_of(compiler, part);
        if (claim.kind != CLAIM_VALUES) {
            expression_list_append(&others, part);
        } else if (!compiler_has_stopped(compiler)) {
            compiler->all->work += (int64_t)json_object_size(values);
            const char *key;
            size_t length;
            json_t *value;
            void *next;
            json_object_keylen_foreach_safe(values, next, key, length, value) {
                if ((json_object_getn(claim.value, key, length) != NULL) ==
                    constraint_is_denial(part)) {
                    json_object_deln(values, key, length);
                }
            }
        }
    }
    *whole = constraint_all(compiler, &others);
    return values;
}

void constraints_init(SchemaCompiler *compiler) {
    compiler->known = json_object();
    compiler->source = (Source){compiler->root, "schema"};
    constraint_claim(compiler,
                     (ConstraintClaim){.kind = CLAIM_ALL}); // CONSTRAINT_TRUE has no parts.
}

void constraints_free(SchemaCompiler *compiler) {
    for (size_t i = 0; i < compiler->claims.count; i++) {
        json_decref(compiler->claims.items[i].value);
    }
    free(compiler->claims.items);
    free(compiler->parts.items);
    json_decref(compiler->known);
}
