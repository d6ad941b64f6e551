// Reads the keywords of every draft of JSON Schema, and OpenAPI's, as constraints.
#include <math.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/text/grammar/constraints.h"
#include "engine/text/grammar/formats.h"
#include "engine/text/grammar/numbers.h"
#include "engine/text/grammar/references.h"

typedef struct {
    SchemaCompiler *compiler;
    References references;
    bool is_old; // A draft in which `$ref` hides the keywords beside it.
} Reader;

typedef struct Keyword Keyword;

// A keyword where it stands.
typedef struct {
    Reader *reader;
    SchemaCompiler *compiler;
    const Keyword *keyword;
    const json_t *schema;
    json_t *value;
} Use;

struct Keyword {
    const char *name;
    Constraint (*read)(Use use);
    int type; // That it is about, or 0 for all.
    ClaimKind kind;
};

static Constraint read_schema(Reader *reader, const json_t *schema);

static Constraint claim(Use use, ConstraintClaim made) {
    made.type = made.type != 0 ? made.type : use.keyword->type;
    return constraint_claim(use.compiler, made);
}

// Each fault is a claim of its own, so that it keeps its place.
static Constraint fault(Use use, const char *message) {
    return claim(use, (ConstraintClaim){CLAIM_FAULT, .type = use.keyword->type != 0 ? 0 : TYPE_ANY,
                                        .index = (int32_t)use.compiler->claims.count,
                                        .value = json_string(message)});
}

static Constraint of_type(Use use, int types) {
    return constraint_claim(use.compiler, (ConstraintClaim){CLAIM_TYPE, .count = types});
}

static Constraint wrap(Use use, ClaimKind kind, Constraint inner) {
    return inner <= CONSTRAINT_FALSE
               ? inner
               : constraint_claim(use.compiler, (ConstraintClaim){kind, .inner = inner});
}

// Makes `inner` true of other types, as a claim about the keyword's own type is.
static Constraint about_type(Use use, Constraint inner) {
    Constraint guarded =
        constraint_or(use.compiler, constraint_not(of_type(use, use.keyword->type)), inner);
    return constraint_and(use.compiler, claim(use, (ConstraintClaim){.kind = CLAIM_AT_LEAST}),
                          guarded);
}

static Constraint subschema(Use use, const json_t *schema) {
    if (schema == NULL || json_is_object(schema) || json_is_boolean(schema)) {
        return schema != NULL ? read_schema(use.reader, schema) : CONSTRAINT_TRUE;
    }
    return claim(use,
                 (ConstraintClaim){CLAIM_FAULT, .type = TYPE_ANY,
                                   .index = (int32_t)use.compiler->claims.count,
                                   .value = json_string("has a schema that is not an object")});
}

// Takes over `name`.
static Constraint require(Use use, json_t *name) {
    return claim(use, (ConstraintClaim){CLAIM_REQUIRED, .type = TYPE_OBJECT, .value = name});
}

// Types and values.

static Constraint read_type_name(Use use, const json_t *name) {
    static const struct {
        const char *name;
        int types;
    } names[] = {
        {"null", TYPE_NULL},     {"boolean", TYPE_TRUE | TYPE_FALSE},
        {"number", TYPE_NUMBER}, {"integer", TYPE_NUMBER},
        {"string", TYPE_STRING}, {"array", TYPE_ARRAY},
        {"object", TYPE_OBJECT}, {"any", TYPE_ANY},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (field_is_text(name, names[i].name)) {
            bool is_integer = strcmp(names[i].name, "integer") == 0;
            return constraint_and(
                use.compiler, of_type(use, names[i].types),
                is_integer ? claim(use, (ConstraintClaim){CLAIM_INTEGER, .type = TYPE_NUMBER})
                           : CONSTRAINT_TRUE);
        }
    }
    return json_is_object(name) ? subschema(use, name) // As in draft 3.
                                : fault(use, "must be a JSON type, or a list of them");
}

// Reads one element, or each of a list of them.
static ConstraintList read_each(Use use, const json_t *list,
                                Constraint (*read)(Use, const json_t *)) {
    ConstraintList parts = {0};
    size_t count = json_is_array(list) ? json_array_size(list) : 1;
    for (size_t i = 0; i < count && !compiler_has_stopped(use.compiler); i++) {
        expression_list_append(&parts,
                               read(use, json_is_array(list) ? json_array_get(list, i) : list));
    }
    return parts;
}

static Constraint read_type(Use use) {
    ConstraintList types = read_each(use, use.value, read_type_name);
    if (json_is_true(json_object_get(use.schema, "nullable"))) {
        expression_list_append(&types, of_type(use, TYPE_NULL));
    }
    return constraint_any(use.compiler, &types);
}

static Constraint read_disallow(Use use) {
    ConstraintList types = read_each(use, use.value, read_type_name);
    Constraint any = wrap(use, CLAIM_HIDDEN, constraint_any(use.compiler, &types));
    return wrap(use, CLAIM_UNSURE, constraint_not(any));
}

static Constraint read_values(Use use, json_t *const *values, size_t count);

static Constraint read_container(Use use, json_t *value) {
    int type = json_is_array(value) ? TYPE_ARRAY : TYPE_OBJECT;
    int32_t size = (int32_t)(json_array_size(value) + json_object_size(value));
    ConstraintList parts = {0};
    expression_list_append(&parts, of_type(use, type));
    FOR_EACH_MEMBER(name, inner, value) {
        expression_list_append(
            &parts, claim(use, (ConstraintClaim){CLAIM_PROPERTY, type, .value = json_string(name),
                                                 .inner = read_values(use, &inner, 1)}));
        expression_list_append(&parts, require(use, json_string(name)));
    }
    for (size_t index = 0; index < json_array_size(value); index++) {
        json_t *inner = json_array_get(value, index);
        expression_list_append(
            &parts, claim(use, (ConstraintClaim){CLAIM_ITEM, type, .index = (int32_t)index,
                                                 .inner = read_values(use, &inner, 1)}));
    }
    if (type == TYPE_ARRAY) {
        expression_list_append(&parts,
                               claim(use, (ConstraintClaim){CLAIM_AT_LEAST, type, .count = size}));
    }
    expression_list_append(&parts,
                           claim(use, (ConstraintClaim){CLAIM_AT_MOST, type, .count = size}));
    return constraint_all(use.compiler, &parts);
}

// Takes over `set`.
static Constraint among(Use use, int type, json_t *set) {
    if (json_object_size(set) == 0) {
        json_decref(set);
        return CONSTRAINT_FALSE;
    }
    return constraint_and(use.compiler, of_type(use, type),
                          claim(use, (ConstraintClaim){CLAIM_VALUES, type, .value = set}));
}

static Constraint read_values(Use use, json_t *const *values, size_t count) {
    if (!compiler_descend(use.compiler, use.compiler->source)) {
        return CONSTRAINT_FALSE;
    }
    json_t *strings = json_object();
    json_t *numbers = json_object();
    ConstraintList options = {0};
    for (size_t i = 0; i < count && !compiler_has_stopped(use.compiler); i++) {
        json_t *value = values[i];
        if (json_is_string(value)) {
            json_object_setn(strings, json_string_value(value), json_string_length(value),
                             json_true());
        } else if (json_is_number(value)) {
            AUTO_FREE char *decimal = numbers_write(value);
            json_object_set(numbers, decimal, value);
            use.compiler->all->work += (int64_t)strlen(decimal);
        } else if (json_is_boolean(value) || json_is_null(value)) {
            int type = json_is_null(value)   ? TYPE_NULL
                       : json_is_true(value) ? TYPE_TRUE
                                             : TYPE_FALSE;
            expression_list_append(&options, of_type(use, type));
        } else {
            expression_list_append(&options, read_container(use, value));
        }
    }
    expression_list_append(&options, among(use, TYPE_STRING, strings));
    expression_list_append(&options, among(use, TYPE_NUMBER, numbers));
    use.compiler->nesting--;
    return constraint_any(use.compiler, &options);
}

static Constraint read_const(Use use) {
    return read_values(use, &use.value, 1);
}

static Constraint read_enum(Use use) {
    if (!json_is_array(use.value)) {
        return fault(use, "must be a list");
    }
    size_t count = json_array_size(use.value);
    AUTO_FREE json_t **values = memory_allocate(count, sizeof(json_t *));
    for (size_t i = 0; i < count; i++) {
        values[i] = json_array_get(use.value, i);
    }
    return read_values(use, values, count);
}

// References and combinations.

static Constraint read_reference(Use use) {
    const References *references = &use.reader->references;
    if (strcmp(use.keyword->name, "$ref") != 0 && references->resource_count > 0) {
        return fault(use, "cannot be enforced where parts of the schema have an '$id'");
    }
    const json_t *target = references_follow(references, use.schema, use.value);
    use.compiler->all->work += (int64_t)json_string_length(use.value) / 8;
    if (!json_is_object(target) && !json_is_boolean(target)) {
        return fault(use, "must point into this schema, as #/$defs/name does");
    }
    return claim(
        use, (ConstraintClaim){CLAIM_SAME, .value = json_integer((json_int_t)(intptr_t)target)});
}

static Constraint read_branches(Use use, Constraint (*join)(SchemaCompiler *, ConstraintList *)) {
    if (json_array_size(use.value) == 0) {
        return fault(use, "must be a list of schemas");
    }
    ConstraintList parts = read_each(use, use.value, subschema);
    return join(use.compiler, &parts);
}

static Constraint read_all_of(Use use) {
    return read_branches(use, constraint_all);
}

static Constraint read_any_of(Use use) {
    return read_branches(use, constraint_any);
}

static Constraint read_one_of(Use use) {
    return read_branches(use, constraint_one);
}

static Constraint read_extends(Use use) {
    if (!json_is_object(use.value) && !json_is_object(json_array_get(use.value, 0))) {
        return CONSTRAINT_TRUE; // Some other tool's annotation.
    }
    ConstraintList parts = read_each(use, use.value, subschema);
    return wrap(use, CLAIM_UNSURE, constraint_all(use.compiler, &parts));
}

static Constraint read_not(Use use) {
    return constraint_not(wrap(use, CLAIM_HIDDEN, subschema(use, use.value)));
}

static Constraint read_if(Use use) {
    Constraint test = subschema(use, use.value);
    Constraint then = subschema(use, field_get(use.schema, "then"));
    Constraint otherwise = subschema(use, field_get(use.schema, "else"));
    if (then == CONSTRAINT_TRUE && otherwise == CONSTRAINT_TRUE) {
        return CONSTRAINT_TRUE;
    }
    Constraint fails = constraint_not(wrap(use, CLAIM_HIDDEN, test));
    return constraint_or(use.compiler, constraint_and(use.compiler, test, then),
                         constraint_and(use.compiler, fails, otherwise));
}

// Numbers and strings.

static bool get_count(const json_t *value, int32_t *count) {
    double number = json_number_value(value);
    *count = (int32_t)fmax(fmin(number, EXPRESSION_UNBOUNDED), 0);
    return json_is_number(value) && number >= 0 && number == floor(number);
}

static Constraint read_count(Use use) {
    int32_t count = 0;
    return get_count(use.value, &count)
               ? claim(use, (ConstraintClaim){use.keyword->kind, .count = count})
               : fault(use, "must be a whole number, from 0");
}

// Up to draft 4, an exclusive bound is a flag on the plain one.
static Constraint read_bound(Use use) {
    const char *exclusive =
        use.keyword->kind == CLAIM_MINIMUM ? "exclusiveMinimum" : "exclusiveMaximum";
    bool is_own = strcmp(use.keyword->name, exclusive) == 0;
    if (is_own && json_is_boolean(use.value)) {
        return CONSTRAINT_TRUE;
    }
    bool is_exclusive = is_own || json_is_true(json_object_get(use.schema, exclusive));
    return json_is_number(use.value)
               ? claim(use, (ConstraintClaim){use.keyword->kind, .count = is_exclusive,
                                              .value = json_incref(use.value)})
               : fault(use, "must be a number");
}

static Constraint read_multiple(Use use) {
    return json_number_value(use.value) > 0
               ? claim(use, (ConstraintClaim){CLAIM_MULTIPLE, .value = json_incref(use.value)})
               : fault(use, "must be a number above 0");
}

static Constraint match(Use use, Slice pattern) {
    return claim(use, (ConstraintClaim){CLAIM_PATTERN, TYPE_STRING,
                                        .value = json_pack("[s%]", pattern.data, pattern.length)});
}

static Constraint read_pattern(Use use) {
    return json_is_string(use.value) ? match(use, field_slice(use.value))
                                     : fault(use, "must be a string");
}

static Constraint read_format(Use use) {
    int32_t format = formats_find(field_slice(use.value));
    if (format >= 0) {
        return claim(use, (ConstraintClaim){CLAIM_FORMAT, TYPE_STRING, .count = format});
    }
    int64_t least = 0;
    int64_t most = 0;
    if (!formats_find_range(field_slice(use.value), &least, &most)) {
        return CONSTRAINT_TRUE;
    }
    Constraint low =
        claim(use, (ConstraintClaim){CLAIM_MINIMUM, TYPE_NUMBER, .value = json_integer(least)});
    Constraint high =
        claim(use, (ConstraintClaim){CLAIM_MAXIMUM, TYPE_NUMBER, .value = json_integer(most)});
    return wrap(use, CLAIM_UNSURE, constraint_and(use.compiler, low, high));
}

// Arrays.

static Constraint read_tuple(Use use) {
    if (!json_is_array(use.value)) {
        return fault(use, "must be a list of schemas");
    }
    ConstraintList parts = read_each(use, use.value, subschema);
    int32_t count = (int32_t)parts.count;
    for (int32_t i = 0; i < count; i++) {
        parts.items[i] =
            claim(use, (ConstraintClaim){CLAIM_ITEM, .index = i, .inner = parts.items[i]});
    }
    expression_list_append(&parts, claim(use, (ConstraintClaim){CLAIM_LISTED, .count = count}));
    return constraint_all(use.compiler, &parts);
}

static Constraint items_after(Use use, const json_t *tuple) {
    Constraint items =
        claim(use, (ConstraintClaim){CLAIM_ITEMS, .index = (int32_t)json_array_size(tuple),
                                     .inner = subschema(use, use.value)});
    return constraint_and(
        use.compiler, items,
        claim(use, (ConstraintClaim){CLAIM_LISTED, .count = EXPRESSION_UNBOUNDED}));
}

static Constraint read_items(Use use) {
    return json_is_array(use.value) ? read_tuple(use)
                                    : items_after(use, json_object_get(use.schema, "prefixItems"));
}

static Constraint read_additional_items(Use use) {
    const json_t *tuple = json_object_get(use.schema, "items");
    return json_is_array(tuple) ? items_after(use, tuple) : CONSTRAINT_TRUE;
}

static Constraint read_contains(Use use) {
    const json_t *fewest = field_get(use.schema, "minContains");
    const json_t *limit = field_get(use.schema, "maxContains");
    int32_t least = 1;
    int32_t most = EXPRESSION_UNBOUNDED;
    if ((fewest != NULL && !get_count(fewest, &least)) ||
        (limit != NULL && !get_count(limit, &most))) {
        return fault(use, "must have whole numbers, from 0, as its least and most");
    }
    Constraint others = constraint_not(subschema(use, use.value));
    Constraint too_few =
        least > 0 ? claim(use, (ConstraintClaim){CLAIM_ITEMS, .count = least - 1, .inner = others})
                  : CONSTRAINT_FALSE;
    Constraint few_enough =
        most < EXPRESSION_UNBOUNDED
            ? claim(use, (ConstraintClaim){CLAIM_ITEMS, .count = most, .inner = others})
            : CONSTRAINT_TRUE;
    return constraint_and(use.compiler, about_type(use, constraint_not(too_few)), few_enough);
}

static Constraint read_unique(Use use) {
    return !json_is_boolean(use.value) ? fault(use, "must be true or false")
           : json_is_true(use.value)   ? claim(use, (ConstraintClaim){.kind = CLAIM_UNIQUE})
                                       : CONSTRAINT_TRUE;
}

// Objects.

// The names that the schema's `properties` and `patternProperties` are about.
static Constraint listed_names(Use use, bool has_properties, bool has_patterns) {
    json_t *names = json_object();
    ConstraintList options = {0};
    FOR_EACH_MEMBER(name, inner,
                    has_properties ? json_object_get(use.schema, "properties") : NULL) {
        json_object_set(names, name, json_true());
    }
    expression_list_append(
        &options, claim(use, (ConstraintClaim){CLAIM_VALUES, TYPE_STRING, .value = names}));
    FOR_EACH_MEMBER(name, inner,
                    has_patterns ? json_object_get(use.schema, "patternProperties") : NULL) {
        use.compiler->source.keyword = "patternProperties";
        expression_list_append(&options, match(use, slice_of(name)));
    }
    use.compiler->source.keyword = use.keyword->name;
    return constraint_any(use.compiler, &options);
}

static Constraint read_properties(Use use) {
    if (!json_is_object(use.value)) {
        return fault(use, "must be an object");
    }
    bool is_named = use.keyword->kind == CLAIM_PROPERTY;
    ConstraintList parts = {0};
    FOR_EACH_MEMBER(name, inner, use.value) {
        ConstraintClaim made = {use.keyword->kind, .inner = subschema(use, inner)};
        made.value = is_named ? json_string(name) : NULL;
        made.names = is_named ? CONSTRAINT_TRUE : match(use, slice_of(name));
        expression_list_append(&parts, claim(use, made));
        if (is_named && json_is_true(json_object_get(inner, "required"))) { // As in draft 3.
            expression_list_append(&parts, require(use, json_string(name)));
        }
    }
    Constraint names = listed_names(use, is_named, !is_named);
    expression_list_append(&parts, claim(use, (ConstraintClaim){CLAIM_LISTED, .names = names}));
    return constraint_all(use.compiler, &parts);
}

static Constraint read_additional(Use use) {
    Constraint listed = listed_names(use, true, true);
    Constraint inner = subschema(use, use.value);
    Constraint others = claim(
        use, (ConstraintClaim){CLAIM_MEMBERS, .names = constraint_not(listed), .inner = inner});
    Constraint names = inner == CONSTRAINT_FALSE ? listed : CONSTRAINT_TRUE;
    return constraint_and(use.compiler, others,
                          claim(use, (ConstraintClaim){CLAIM_LISTED, .names = names}));
}

static Constraint read_names(Use use) {
    Constraint wrong = constraint_not(subschema(use, use.value));
    return claim(use, (ConstraintClaim){CLAIM_MEMBERS, .names = wrong, .inner = CONSTRAINT_FALSE});
}

static Constraint read_name(Use use, const json_t *name) {
    return json_is_string(name) ? require(use, json_incref((json_t *)name))
                                : fault(use, "must be a list of names");
}

static Constraint read_required(Use use) {
    if (!json_is_array(use.value)) { // Draft 3's flag is read with the properties.
        return json_is_boolean(use.value) ? CONSTRAINT_TRUE : fault(use, "must be a list of names");
    }
    ConstraintList parts = read_each(use, use.value, read_name);
    expression_list_append(&parts, claim(use, (ConstraintClaim){.kind = CLAIM_AT_LEAST}));
    return constraint_all(use.compiler, &parts);
}

static Constraint read_dependencies(Use use) {
    if (!json_is_object(use.value)) {
        return fault(use, "must be an object");
    }
    ConstraintList parts = {0};
    FOR_EACH_MEMBER(name, inner, use.value) {
        Constraint present = require(use, json_string(name));
        bool is_schema = json_is_object(inner) || json_is_boolean(inner);
        AUTO_FREE ConstraintList needs = read_each(use, inner, is_schema ? subschema : read_name);
        for (size_t i = 0; i < needs.count; i++) {
            Constraint need =
                constraint_and(use.compiler, is_schema ? present : CONSTRAINT_TRUE, needs.items[i]);
            expression_list_append(&parts,
                                   constraint_or(use.compiler, constraint_not(present), need));
        }
    }
    return about_type(use, constraint_all(use.compiler, &parts));
}

// Schemas.

// Any other keyword is an annotation, as the standard says, or is read with one of these.
static const Keyword keywords[] = {
    {"type", read_type, 0, 0},
    {"disallow", read_disallow, 0, 0},
    {"enum", read_enum, 0, 0},
    {"const", read_const, 0, 0},
    {"$ref", read_reference, 0, 0},
    {"$dynamicRef", read_reference, 0, 0},
    {"$recursiveRef", read_reference, 0, 0},
    {"allOf", read_all_of, 0, 0},
    {"anyOf", read_any_of, 0, 0},
    {"oneOf", read_one_of, 0, 0},
    {"extends", read_extends, 0, 0},
    {"not", read_not, 0, 0},
    {"if", read_if, 0, 0},
    {"minimum", read_bound, TYPE_NUMBER, CLAIM_MINIMUM},
    {"maximum", read_bound, TYPE_NUMBER, CLAIM_MAXIMUM},
    {"exclusiveMinimum", read_bound, TYPE_NUMBER, CLAIM_MINIMUM},
    {"exclusiveMaximum", read_bound, TYPE_NUMBER, CLAIM_MAXIMUM},
    {"multipleOf", read_multiple, TYPE_NUMBER, 0},
    {"divisibleBy", read_multiple, TYPE_NUMBER, 0},
    {"format", read_format, 0, 0},
    {"pattern", read_pattern, TYPE_STRING, 0},
    {"minLength", read_count, TYPE_STRING, CLAIM_AT_LEAST},
    {"maxLength", read_count, TYPE_STRING, CLAIM_AT_MOST},
    {"items", read_items, TYPE_ARRAY, 0},
    {"prefixItems", read_tuple, TYPE_ARRAY, 0},
    {"additionalItems", read_additional_items, TYPE_ARRAY, 0},
    {"contains", read_contains, TYPE_ARRAY, 0},
    {"uniqueItems", read_unique, TYPE_ARRAY, 0},
    {"minItems", read_count, TYPE_ARRAY, CLAIM_AT_LEAST},
    {"maxItems", read_count, TYPE_ARRAY, CLAIM_AT_MOST},
    {"properties", read_properties, TYPE_OBJECT, CLAIM_PROPERTY},
    {"patternProperties", read_properties, TYPE_OBJECT, CLAIM_MEMBERS},
    {"additionalProperties", read_additional, TYPE_OBJECT, 0},
    {"propertyNames", read_names, TYPE_OBJECT, 0},
    {"required", read_required, TYPE_OBJECT, 0},
    {"dependencies", read_dependencies, TYPE_OBJECT, 0},
    {"dependentRequired", read_dependencies, TYPE_OBJECT, 0},
    {"dependentSchemas", read_dependencies, TYPE_OBJECT, 0},
    {"minProperties", read_count, TYPE_OBJECT, CLAIM_AT_LEAST},
    {"maxProperties", read_count, TYPE_OBJECT, CLAIM_AT_MOST},
};

// These depend on all the others.
static const Keyword last_keywords[] = {
    {"unevaluatedItems", NULL, TYPE_ARRAY, 0},
    {"unevaluatedProperties", NULL, TYPE_OBJECT, 0},
};

static Use begin_use(Reader *reader, const json_t *schema, const Keyword *keyword) {
    reader->compiler->source = (Source){schema, keyword->name};
    json_t *value = json_object_get(schema, keyword->name);
    bool is_absent = json_is_null(value) && keyword->read != read_const;
    return (Use){reader, reader->compiler, keyword, schema, is_absent ? NULL : value};
}

// A `oneOf` may turn out to be a plain union. See branches_are_combined.
static bool combines(Use use) {
    Constraint (*read)(Use) = use.keyword->read;
    return read == read_not || read == read_if || read == read_dependencies ||
           (read == read_all_of && json_array_size(use.value) > 1) ||
           (read == read_properties && use.keyword->kind == CLAIM_MEMBERS);
}

static Constraint read_keyword(Reader *reader, const json_t *schema, const char *name) {
    reader->compiler->all->work++;
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        if (strcmp(name, keywords[i].name) == 0) {
            Use use = begin_use(reader, schema, &keywords[i]);
            Constraint read = use.value != NULL ? keywords[i].read(use) : CONSTRAINT_TRUE;
            reader->compiler->has_any_order |= read > CONSTRAINT_FALSE && combines(use);
            bool is_hidden = reader->is_old && name[0] != '$' && field_get(schema, "$ref") != NULL;
            return is_hidden ? wrap(use, CLAIM_UNSURE, read) : read;
        }
    }
    return CONSTRAINT_TRUE;
}

// Keywords are read in their order, which becomes that of the properties.
static Constraint read_schema(Reader *reader, const json_t *schema) {
    SchemaCompiler *compiler = reader->compiler;
    Source outer = compiler->source;
    if (json_is_boolean(schema) || !compiler_descend(compiler, outer)) {
        return json_is_true(schema) ? CONSTRAINT_TRUE : CONSTRAINT_FALSE;
    }
    ConstraintList parts = {0};
    FOR_EACH_MEMBER(name, value, schema) {
        expression_list_append(&parts, read_keyword(reader, schema, name));
    }
    compiler->source = (Source){schema, "schema"};
    Constraint result = constraint_all(compiler, &parts);
    for (size_t i = 0; i < COUNT_OF(last_keywords); i++) {
        Use use = begin_use(reader, schema, &last_keywords[i]);
        if (use.value != NULL) {
            result = claim(use, (ConstraintClaim){CLAIM_UNLISTED, .names = result,
                                                  .inner = subschema(use, use.value)});
        }
    }
    compiler->source = outer;
    compiler->nesting--;
    return result;
}

Constraint keywords_read(SchemaCompiler *compiler) {
    const json_t *root = compiler->root;
    if (!json_is_object(root) && !json_is_boolean(root)) {
        compiler_refuse(compiler, compiler->source, "must be an object");
        return CONSTRAINT_FALSE;
    }
    const char *draft = json_string_value(json_object_get(root, "$schema"));
    Reader reader = {compiler, references_index(root), draft != NULL && strstr(draft, "draft-0")};
    Constraint result = read_schema(&reader, root);
    for (size_t i = 0; i < compiler->claims.count; i++) {
        if (compiler->claims.items[i].kind == CLAIM_SAME) {
            intptr_t target = (intptr_t)json_integer_value(compiler->claims.items[i].value);
            Constraint inner = read_schema(&reader, (const json_t *)target);
            compiler->claims.items[i].inner = inner;
        }
    }
    references_free(&reader.references);
    return result;
}
