// The keywords that apply to every type: references, combinations, enums and `type` itself.
#include "engine/text/grammar/schema.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/characters.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/keywords.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"

enum {
    TYPE_NULL = 1 << 0,
    TYPE_BOOLEAN = 1 << 1,
    TYPE_INTEGER = 1 << 2,
    TYPE_NUMBER = 1 << 3,
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_ANY = (1 << 7) - 1,

    SHOWN_PATH_BYTES = 200,
    MAX_REFERENCE_BYTES = 1024,
    SCHEMA_WORK = 20, // Of looking at one.
};

static const char *const type_names[] = {"null",   "boolean", "integer", "number",
                                         "string", "array",   "object"};

// With the type that each one is about.
static const struct {
    const char *name;
    int type;
    const char *reads; // A neighbour on which its meaning depends.
} enforced[] = {
    {"$ref", 0, NULL},
    {"allOf", 0, NULL},
    {"anyOf", 0, NULL},
    {"oneOf", 0, NULL},
    {"type", 0, NULL},
    {"enum", 0, NULL},
    {"const", 0, NULL},
    {"minimum", TYPE_NUMBER, NULL},
    {"maximum", TYPE_NUMBER, NULL},
    {"exclusiveMinimum", TYPE_NUMBER, NULL},
    {"exclusiveMaximum", TYPE_NUMBER, NULL},
    {"multipleOf", TYPE_NUMBER, NULL},
    {"pattern", TYPE_STRING, NULL},
    {"format", TYPE_STRING, NULL},
    {"minLength", TYPE_STRING, NULL},
    {"maxLength", TYPE_STRING, NULL},
    {"items", TYPE_ARRAY, "prefixItems"},
    {"prefixItems", TYPE_ARRAY, "items"},
    {"minItems", TYPE_ARRAY, NULL},
    {"maxItems", TYPE_ARRAY, NULL},
    {"properties", TYPE_OBJECT, "additionalProperties"},
    {"additionalProperties", TYPE_OBJECT, "properties"},
    {"required", TYPE_OBJECT, NULL},
};

// Any keyword in neither table is an annotation, as the standard says.
static const char *const refused[] = {
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "maxProperties",
    "minProperties",
    "not",
    "patternProperties",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
};

// For the other files.

Status keyword_blame(const SchemaCompiler *compiler, const char *keyword, Status status) {
    if (status == STATUS_OK) {
        return status;
    }
    const char *path = bytes_slice(&compiler->path).data;
    size_t hidden = MAX(compiler->path.length, SHOWN_PATH_BYTES) - SHOWN_PATH_BYTES;
    Error fault = *compiler->error;
    return error_set(compiler->error, status, "'%s' at %s%s %.200s", keyword,
                     hidden > 0 ? "..." : "#", path + hidden, fault.message);
}

Status keyword_refuse(const SchemaCompiler *compiler, const char *keyword, const char *fault) {
    return keyword_blame(compiler, keyword,
                         error_set(compiler->error, STATUS_INVALID, "%s", fault));
}

json_t *keyword_get(const json_t *schema, const char *keyword) {
    json_t *value = json_object_get(schema, keyword);
    return json_is_null(value) && strcmp(keyword, "const") != 0 ? NULL : value;
}

static bool is_whole_number(const json_t *value) {
    return json_is_number(value) && json_number_value(value) == floor(json_number_value(value));
}

Status keyword_count(const SchemaCompiler *compiler, const json_t *schema, const char *keyword,
                     int32_t *count) {
    const json_t *value = keyword_get(schema, keyword);
    if (value != NULL && (!is_whole_number(value) || json_number_value(value) < 0)) {
        return keyword_refuse(compiler, keyword, "must be a whole number, from 0");
    }
    if (value != NULL) {
        *count = (int32_t)fmin(json_number_value(value), EXPRESSION_UNBOUNDED);
    }
    return STATUS_OK;
}

// Types and enums.

static int type_named(const json_t *name) {
    for (size_t i = 0; i < COUNT_OF(type_names); i++) {
        if (json_is_string(name) && slice_equal(keyword_text(name), slice_of(type_names[i]))) {
            return 1 << i == TYPE_NUMBER ? TYPE_NUMBER | TYPE_INTEGER : 1 << i;
        }
    }
    return 0;
}

// Leaves `types` alone if the schema names none.
static Status read_types(const SchemaCompiler *compiler, const json_t *schema, int *types) {
    const json_t *field = keyword_get(schema, "type");
    size_t count = json_is_array(field) ? json_array_size(field) : field != NULL;
    *types = field != NULL ? 0 : *types;
    compiler->all->work += (int64_t)count;
    for (size_t i = 0; i < count; i++) {
        int type = type_named(json_is_array(field) ? json_array_get(field, i) : field);
        if (type == 0) {
            return keyword_refuse(compiler, "type", "must be a JSON type, or a list of them");
        }
        *types |= type;
    }
    return STATUS_OK;
}

static int types_with_keywords(const json_t *schema) {
    int types = 0;
    for (size_t i = 0; i < COUNT_OF(enforced); i++) {
        types |= keyword_get(schema, enforced[i].name) != NULL ? enforced[i].type : 0;
    }
    return types;
}

static int type_of(const json_t *value) {
    static const int types[] = {
        [JSON_OBJECT] = TYPE_OBJECT, [JSON_ARRAY] = TYPE_ARRAY,  [JSON_STRING] = TYPE_STRING,
        [JSON_REAL] = TYPE_NUMBER,   [JSON_TRUE] = TYPE_BOOLEAN, [JSON_FALSE] = TYPE_BOOLEAN,
        [JSON_NULL] = TYPE_NULL,
    };
    return is_whole_number(value) ? TYPE_NUMBER | TYPE_INTEGER : types[json_typeof(value)];
}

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
    TRY(read_types(compiler, schema, &types));
    int narrowed =
        types_with_keywords(schema) & (types & TYPE_INTEGER ? types | TYPE_NUMBER : types);
    Expression allowed = EXPRESSION_NOTHING;
    TRY(compile_types(compiler, schema, narrowed, depth, &allowed));
    ExpressionList kept = {0};
    for (size_t i = 0; i < (values != NULL ? json_array_size(values) : 1); i++) {
        const json_t *value = values != NULL ? json_array_get(values, i) : only;
        char *text = write_value(value);
        Expression spelled = expression_literal(all, text);
        Expression rest = type_of(value) & narrowed
                              ? edges_follow_text(all, allowed, slice_of(text))
                              : EXPRESSION_EMPTY;
        if (type_of(value) & types && all->terms[rest].matches_empty &&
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

// Takes one step of a JSON pointer in a URI's fragment, and returns what it names.
static const json_t *follow_segment(const json_t *parent, const char **pointer) {
    char name[MAX_REFERENCE_BYTES + 1];
    size_t length = 0;
    const char *next = *pointer + 1;
    for (; *next != '\0' && *next != '/'; next++) {
        if (next[0] == '%' && isxdigit((uint8_t)next[1]) && isxdigit((uint8_t)next[2])) {
            name[length++] = (char)strtol((char[]){next[1], next[2], '\0'}, NULL, 16);
            next += 2;
        } else if (next[0] == '~' && (next[1] == '0' || next[1] == '1')) {
            name[length++] = *++next == '0' ? '~' : '/';
        } else {
            name[length++] = *next;
        }
    }
    name[length] = '\0';
    *pointer = next;
    bool is_index = json_is_array(parent) && length > 0 && strspn(name, "0123456789") == length;
    return is_index ? json_array_get(parent, strtoul(name, NULL, 10))
                    : json_object_getn(parent, name, length);
}

// NULL if there is no such schema.
static const json_t *follow_reference(const SchemaCompiler *compiler, const json_t *reference) {
    const char *pointer = json_string_value(reference);
    if (pointer == NULL || *pointer++ != '#' ||
        json_string_length(reference) > MAX_REFERENCE_BYTES) {
        return NULL;
    }
    const json_t *schema = compiler->root;
    while (*pointer == '/') {
        schema = follow_segment(schema, &pointer);
    }
    return *pointer == '\0' ? schema : NULL;
}

static Status check_keywords(const SchemaCompiler *compiler, const json_t *schema) {
    if (!json_is_object(schema) && !json_is_boolean(schema)) {
        return keyword_refuse(compiler, "schema", "must be an object");
    }
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        const json_t *value = keyword_get(schema, refused[i]);
        bool asks_nothing = strcmp(refused[i], "uniqueItems") == 0 && json_is_false(value);
        if (value != NULL && !asks_nothing) {
            return keyword_refuse(compiler, refused[i], "cannot be enforced");
        }
    }
    return STATUS_OK;
}

// Makes `*schema` one that also has the keywords of `outer`, other than `keyword`. That means the
// same as both, as long as the two do not speak of the same thing.
static Status merge(SchemaCompiler *compiler, const json_t *outer, const char *keyword,
                    const json_t **schema) {
    const json_t *inner = *schema;
    json_t *merged = json_object();
    json_array_append_new(compiler->merged, merged);
    compiler->all->work += SCHEMA_WORK;
    for (size_t i = 0; i < COUNT_OF(enforced); i++) {
        const char *name = enforced[i].name;
        json_t *own = keyword_get(inner, name);
        json_t *added = strcmp(name, keyword) != 0 ? keyword_get(outer, name) : NULL;
        bool is_same = type_named(own) != 0 && json_equal(own, added);
        bool is_read = enforced[i].reads != NULL && keyword_get(inner, enforced[i].reads) != NULL;
        if (added != NULL && ((own != NULL && !is_same) || is_read)) {
            Status status = error_set(compiler->error, STATUS_UNSUPPORTED,
                                      "cannot be enforced together with the one in '%s'", keyword);
            return keyword_blame(compiler, name, status);
        }
        json_object_set(merged, name, added != NULL ? added : own);
        *schema = added != NULL && !json_is_false(inner) ? merged : *schema;
    }
    return *schema == merged ? check_keywords(compiler, inner) : STATUS_OK;
}

static Status compile(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                      Expression *expression);

static Status compile_reference(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                                Expression *expression) {
    const json_t *reference = keyword_get(schema, "$ref");
    const json_t *target = follow_reference(compiler, reference);
    if (target == NULL) {
        return keyword_refuse(compiler, "$ref",
                              "must point into this schema, as #/$defs/name does");
    }
    TRY(merge(compiler, schema, "$ref", &target));
    Bytes path = compiler->path;
    compiler->path = (Bytes){0};
    bytes_format(&compiler->path, "%s", json_string_value(reference) + 1);
    Status status = compile(compiler, target, depth, expression);
    bytes_free(&compiler->path);
    compiler->path = path;
    return status;
}

static const json_t *look_through(const SchemaCompiler *compiler, const json_t *schema) {
    const json_t *reference = keyword_get(schema, "$ref");
    return reference != NULL ? follow_reference(compiler, reference) : schema;
}

// Whether the branches are objects that one required property, a different constant string in each,
// tells apart. Then no value can match two, and `oneOf` is `anyOf`.
static bool is_tagged(const SchemaCompiler *compiler, const json_t *branches, const json_t *tag) {
    json_t *seen = json_object();
    for (size_t i = 0; i < json_array_size(branches) && json_object_size(seen) == i; i++) {
        const json_t *branch = look_through(compiler, json_array_get(branches, i));
        const json_t *property = json_object_getn(keyword_get(branch, "properties"),
                                                  json_string_value(tag), json_string_length(tag));
        const json_t *value = keyword_get(property, "const");
        const json_t *required = keyword_get(branch, "required");
        compiler->all->work +=
            SCHEMA_WORK + (int64_t)(json_array_size(required) + json_string_length(value));
        for (size_t j = 0; j < json_array_size(required); j++) {
            if (json_equal(json_array_get(required, j), tag) && json_is_string(value) &&
                type_named(keyword_get(branch, "type")) == TYPE_OBJECT) {
                json_object_setn(seen, json_string_value(value), json_string_length(value),
                                 json_true());
            }
        }
    }
    bool is_distinct = json_object_size(seen) == json_array_size(branches);
    json_decref(seen);
    return is_distinct;
}

static Status check_branches(const SchemaCompiler *compiler, const char *keyword,
                             const json_t *branches) {
    if (json_array_size(branches) == 0) {
        return keyword_refuse(compiler, keyword, "must be a list of schemas");
    }
    if (json_array_size(branches) == 1 || strcmp(keyword, "anyOf") == 0) {
        return STATUS_OK;
    }
    if (strcmp(keyword, "allOf") == 0) {
        return keyword_refuse(compiler, keyword, "cannot be enforced with more than one schema");
    }
    const json_t *tags =
        keyword_get(look_through(compiler, json_array_get(branches, 0)), "required");
    for (size_t i = 0; i < json_array_size(tags) && compiler->all->work <= GRAMMAR_MAX_WORK; i++) {
        const json_t *tag = json_array_get(tags, i);
        if (json_is_string(tag) && is_tagged(compiler, branches, tag)) {
            return STATUS_OK;
        }
    }
    return keyword_refuse(compiler, keyword,
                          "cannot be enforced unless a required 'const' property tells its objects "
                          "apart; use 'anyOf'");
}

static Status compile_branches(SchemaCompiler *compiler, const json_t *schema, const char *keyword,
                               int32_t depth, Expression *expression) {
    const json_t *branches = keyword_get(schema, keyword);
    TRY(check_branches(compiler, keyword, branches));
    *expression = EXPRESSION_NOTHING;
    for (size_t i = 0; i < json_array_size(branches); i++) {
        const json_t *branch = json_array_get(branches, i);
        char index[24];
        snprintf(index, sizeof index, "%zu", i);
        Expression one = EXPRESSION_NOTHING;
        TRY(merge(compiler, schema, keyword, &branch));
        TRY(keyword_descend(compiler, branch, keyword, index, depth, &one));
        *expression = expression_or(compiler->all, one, *expression);
    }
    return STATUS_OK;
}

static Status compile_afresh(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                             Expression *expression) {
    static const char *const combinations[] = {"allOf", "anyOf", "oneOf"};
    TRY(check_keywords(compiler, schema));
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
    int types = types_with_keywords(schema);
    types = types == 0 && !json_is_false(schema) ? TYPE_ANY : types;
    TRY(read_types(compiler, schema, &types));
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
