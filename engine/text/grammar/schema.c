#include "engine/text/grammar/schema.h"

#include <stdio.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "engine/text/grammar/branches.h"
#include "engine/text/grammar/characters.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"

// Types and enums.

static Status compile_types(SchemaCompiler *compiler, const json_t *schema, int types,
                            int32_t depth, Expression *expression) {
    Expressions *all = compiler->all;
    Expression parts[7] = {
        types & TYPE_NULL ? expression_literal(all, "null") : EXPRESSION_NOTHING,
        types & TYPE_BOOLEAN ? expression_literal(all, "true") : EXPRESSION_NOTHING,
        types & TYPE_BOOLEAN ? expression_literal(all, "false") : EXPRESSION_NOTHING,
    };
    if (types & (TYPE_INTEGER | TYPE_NUMBER)) {
        TRY(keywords_of_number(compiler, schema, !(types & TYPE_NUMBER), &parts[3]));
    }
    if (types & TYPE_STRING) {
        TRY(keywords_of_string(compiler, schema, &parts[4]));
    }
    if (types & TYPE_ARRAY && depth > 0) {
        TRY(keywords_of_array(compiler, schema, depth - 1, &parts[5]));
    }
    if (types & TYPE_OBJECT && depth > 0) {
        TRY(keywords_of_object(compiler, schema, depth - 1, &parts[6]));
    }
    *expression = expression_choice(all, parts, COUNT_OF(parts));
    return STATUS_OK;
}

// Compact, and with the fewest digits that keep the value. The caller frees it.
static char *write_value(const json_t *value) {
    for (int digits = 15;; digits++) {
        char *text =
            json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        json_t *read = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
        bool is_kept = json_equal(read, value);
        json_decref(read);
        if (is_kept || digits == 17) {
            return text;
        }
        free(text);
    }
}

// The listed values that also meet the schema's other keywords.
static Status compile_values(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                             Expression *expression) {
    Expressions *all = compiler->all;
    const json_t *only = keyword_get(schema, "const");
    const json_t *values = keyword_get(schema, "enum");
    if (values != NULL && !json_is_array(values)) {
        return keyword_refuse(compiler, "enum", "must be a list");
    }
    int types = TYPE_ANY;
    TRY(keyword_types(compiler, schema, &types));
    int narrowed =
        keyword_implied_types(schema) & (types & TYPE_INTEGER ? types | TYPE_NUMBER : types);
    Expression allowed = EXPRESSION_NOTHING;
    TRY(compile_types(compiler, schema, narrowed, depth, &allowed));
    ExpressionList kept = {0};
    for (size_t i = 0; i < (values != NULL ? json_array_size(values) : 1); i++) {
        const json_t *value = values != NULL ? json_array_get(values, i) : only;
        char *text = write_value(value);
        Expression spelled = expression_literal(all, text);
        Expression rest = keyword_type_of(value) & narrowed
                              ? edges_follow_text(all, allowed, slice_of(text))
                              : EXPRESSION_EMPTY;
        if (keyword_type_of(value) & types && all->terms[rest].matches_empty &&
            (only == NULL || json_equal(value, only))) {
            expression_list_append(&kept, spelled);
        }
        free(text);
        if (all->work > GRAMMAR_MAX_WORK) {
            break;
        }
    }
    *expression = expression_choice(all, kept.items, kept.count);
    free(kept.items);
    return STATUS_OK;
}

// References and combinations.

static Status compile(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                      Expression *expression);

static Status compile_reference(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                                Expression *expression) {
    const json_t *reference = keyword_get(schema, "$ref");
    const json_t *target = branches_follow(compiler, reference);
    if (target == NULL) {
        return keyword_refuse(compiler, "$ref",
                              "must point into this schema, as #/$defs/name does");
    }
    TRY(keyword_merge(compiler, schema, "$ref", &target));
    Bytes path = compiler->path;
    compiler->path = (Bytes){0};
    bytes_format(&compiler->path, "%s", json_string_value(reference) + 1);
    Status status = compile(compiler, target, depth, expression);
    bytes_free(&compiler->path);
    compiler->path = path;
    return status;
}

static Status compile_branches(SchemaCompiler *compiler, const json_t *schema, const char *keyword,
                               int32_t depth, Expression *expression) {
    const json_t *branches = keyword_get(schema, keyword);
    TRY(branches_check(compiler, keyword, branches));
    *expression = EXPRESSION_NOTHING;
    for (size_t i = 0; i < json_array_size(branches); i++) {
        const json_t *branch = json_array_get(branches, i);
        char index[24];
        snprintf(index, sizeof index, "%zu", i);
        Expression one = EXPRESSION_NOTHING;
        TRY(keyword_merge(compiler, schema, keyword, &branch));
        TRY(keyword_descend(compiler, branch, keyword, index, depth, &one));
        *expression = expression_or(compiler->all, one, *expression);
    }
    return STATUS_OK;
}

static Status compile_afresh(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                             Expression *expression) {
    static const char *const combinations[] = {"allOf", "anyOf", "oneOf"};
    TRY(keyword_check_all(compiler, schema));
    if (keyword_get(schema, "$ref") != NULL) {
        return compile_reference(compiler, schema, depth, expression);
    }
    for (size_t i = 0; i < COUNT_OF(combinations); i++) {
        if (keyword_get(schema, combinations[i]) != NULL) {
            return compile_branches(compiler, schema, combinations[i], depth, expression);
        }
    }
    if (keyword_get(schema, "enum") != NULL || keyword_get(schema, "const") != NULL) {
        return compile_values(compiler, schema, depth, expression);
    }
    // Whoever gives properties and no type wants an object, though anything else would be valid.
    int types = keyword_implied_types(schema);
    types = types == 0 && !json_is_false(schema) ? TYPE_ANY : types;
    TRY(keyword_types(compiler, schema, &types));
    return compile_types(compiler, schema, types, depth, expression);
}

static Status compile(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                      Expression *expression) {
    char key[48];
    snprintf(key, sizeof key, "%p %d", (const void *)schema, depth);
    const json_t *known = json_object_get(compiler->compiled, key);
    if (known != NULL) {
        *expression = (Expression)json_integer_value(known);
        return STATUS_OK;
    }
    if (++compiler->nesting > GRAMMAR_MAX_SCHEMA_NESTING) {
        return keyword_refuse(compiler, "schema", "is nested too deeply, or is its own '$ref'");
    }
    compiler->all->work += SCHEMA_WORK;
    TRY(compile_afresh(compiler, schema, depth, expression));
    compiler->nesting--;
    json_object_set_new(compiler->compiled, key, json_integer(*expression));
    return error_wrap(compiler->error, product_check_work(compiler->all, compiler->error),
                      "the schema");
}

Status keyword_descend(SchemaCompiler *compiler, const json_t *schema, const char *keyword,
                       const char *name, int32_t depth, Expression *expression) {
    size_t length = compiler->path.length;
    bytes_format(&compiler->path, "/%s%s%.64s", keyword, name != NULL ? "/" : "",
                 name != NULL ? name : "");
    TRY(compile(compiler, schema, depth, expression));
    compiler->path.data[compiler->path.length = length] = '\0';
    return STATUS_OK;
}

// Models write JSON compactly, with a space after each comma, or on indented lines.
static Expression make_gap(Expressions *all) {
    Expression space = expression_literal(all, " ");
    Expression indent = expression_repeat(
        all, expression_or(all, expression_literal(all, "\t"), space), 0, GRAMMAR_MAX_INDENT);
    Expression line = expression_then(all, expression_literal(all, "\n"), indent);
    return expression_choice(all, (Expression[]){EXPRESSION_EMPTY, space, line}, 3);
}

Status schema_compile(Expressions *all, const json_t *schema, Expression *expression,
                      Error *error) {
    SchemaCompiler compiler = {
        .all = all,
        .root = schema,
        .compiled = json_object(),
        .merged = json_array(),
        .gap = make_gap(all),
        .character = characters_any_in_json(all),
        .error = error,
    };
    Status status = compile(&compiler, schema, GRAMMAR_MAX_DEPTH, expression);
    json_decref(compiler.compiled);
    json_decref(compiler.merged);
    bytes_free(&compiler.path);
    if (status == STATUS_OK && *expression == EXPRESSION_NOTHING) {
        return error_set(error, STATUS_INVALID,
                         "the schema allows no value that this model can write within the limits");
    }
    return status;
}
