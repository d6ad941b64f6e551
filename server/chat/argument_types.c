// A summary is a tree of nodes. A node is the integer of its kinds, or an object with `kinds` and:
//
//     members, rest   the nodes of an object's declared properties, and of any other
//     tuple, items    the same for an array
//     all             a list of lists of nodes. The value fits one node of each list
//     ref             a key in the root's `refs`, whose node the value fits too
#include "server/chat/argument_types.h"

#include <math.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/text/grammar/references.h"

enum {
    MOST_VISITS = 256, // For one value. References may loop, and the event loop does the looking.
};

Kind argument_kind(const json_t *value) {
    if (json_is_number(value)) {
        double number = json_number_value(value);
        return number == floor(number) ? KIND_INTEGER : KIND_FRACTION;
    }
    return json_is_object(value)    ? KIND_OBJECT
           : json_is_array(value)   ? KIND_ARRAY
           : json_is_string(value)  ? KIND_STRING
           : json_is_boolean(value) ? KIND_BOOLEAN
                                    : KIND_NULL;
}

// Summarising.

Kinds argument_kinds_named(const json_t *type) {
    static const struct {
        const char *name;
        Kinds kinds;
    } types[] = {
        {"null", KIND_NULL},       {"boolean", KIND_BOOLEAN},
        {"integer", KIND_INTEGER}, {"number", KIND_INTEGER | KIND_FRACTION},
        {"string", KIND_STRING},   {"array", KIND_ARRAY},
        {"object", KIND_OBJECT},
    };
    Kinds kinds = 0;
    for (size_t i = 0; i < json_array_size(type); i++) {
        kinds |= argument_kinds_named(json_array_get(type, i));
    }
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        kinds |= field_is_text(type, types[i].name) ? types[i].kinds : 0;
    }
    return kinds != 0 ? kinds : KIND_ANY;
}

static Kinds own_kinds(const json_t *schema) {
    const json_t *constant = json_object_get(schema, "const");
    const json_t *choices = field_get(schema, "enum");
    Kinds kinds = constant != NULL ? argument_kind(constant) : 0;
    for (size_t i = 0; i < json_array_size(choices); i++) {
        kinds |= argument_kind(json_array_get(choices, i));
    }
    kinds = kinds != 0 ? kinds : argument_kinds_named(field_get(schema, "type"));
    return kinds | (json_is_true(field_get(schema, "nullable")) ? KIND_NULL : 0);
}

typedef struct {
    json_t *pointers; // The references that have been met.
    int64_t *budget;
} Summary;

static json_t *summarise(const json_t *schema, Summary *summary);

static json_t *summarise_list(const json_t *schemas, Summary *summary) {
    json_t *nodes = json_array_size(schemas) > 0 ? json_array() : NULL;
    for (size_t i = 0; i < json_array_size(schemas); i++) {
        json_array_append_new(nodes, summarise(json_array_get(schemas, i), summary));
    }
    return nodes;
}

static json_t *summarise_members(json_t *properties, Summary *summary) {
    json_t *nodes = json_object_size(properties) > 0 ? json_object() : NULL;
    FOR_EACH_MEMBER(key, schema, properties) {
        json_object_set_new(nodes, key, summarise(schema, summary));
    }
    return nodes;
}

static json_t *summarise_branches(const json_t *schema, Summary *summary) {
    json_t *all = json_array();
    json_array_append_new(all, summarise_list(field_get(schema, "anyOf"), summary));
    json_array_append_new(all, summarise_list(field_get(schema, "oneOf"), summary));
    const json_t *parts = field_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        json_array_append_new(all, json_pack("[o]", summarise(json_array_get(parts, i), summary)));
    }
    if (json_array_size(all) == 0) {
        json_decref(all);
        return NULL;
    }
    return all;
}

static json_t *summarise_rest(const json_t *schema, Summary *summary) {
    const json_t *rest = field_get(schema, "additionalProperties");
    if (field_get(schema, "patternProperties") != NULL || json_is_true(rest)) {
        return json_integer(KIND_ANY);
    }
    return json_is_object(rest) ? summarise(rest, summary) : NULL;
}

static json_t *summarise(const json_t *schema, Summary *summary) {
    *summary->budget -= 1 + (int64_t)json_array_size(field_get(schema, "enum")) +
                        (int64_t)json_array_size(field_get(schema, "type"));
    if (*summary->budget < 0) {
        return json_integer(KIND_ANY);
    }
    const json_t *items = field_get(schema, "items");
    const json_t *tuple = json_is_array(items) ? items : field_get(schema, "prefixItems");
    json_t *pointer =
        json_is_string(field_get(schema, "$ref")) ? json_copy(field_get(schema, "$ref")) : NULL;
    json_array_append(summary->pointers, pointer);
    json_t *node =
        json_pack("{so* so* so* so* so* so*}", "members",
                  summarise_members(field_get(schema, "properties"), summary), "rest",
                  summarise_rest(schema, summary), "tuple", summarise_list(tuple, summary), "items",
                  json_is_object(items) ? summarise(items, summary) : NULL, "all",
                  summarise_branches(schema, summary), "ref", pointer);
    json_t *kinds = json_integer(own_kinds(schema));
    if (json_object_size(node) == 0) {
        json_decref(node);
        return kinds;
    }
    json_object_set_new(node, "kinds", kinds);
    return node;
}

json_t *argument_types_summarise(const json_t *schema, int64_t *budget) {
    json_t *pointers = json_pack("[s]", "#");
    Summary summary = {pointers, budget};
    json_t *refs = json_object();
    for (size_t i = 0; i < json_array_size(pointers); i++) {
        const json_t *pointer = json_array_get(pointers, i);
        if (json_object_get(refs, json_string_value(pointer)) == NULL) {
            json_object_set_new(refs, json_string_value(pointer),
                                summarise(references_follow_pointer(schema, pointer), &summary));
        }
    }
    json_decref(pointers);
    return json_pack("{ssso}", "ref", "#", "refs", refs);
}

// Looking up. Here 0 means that a node says nothing of the place.

typedef struct {
    const json_t *refs;
    const json_t *path;
    int visits;
} TypeSearch;

static Kinds both(Kinds left, Kinds right) {
    return (left & right) != 0 ? left & right : left | right;
}

static Kinds search_node(TypeSearch *search, const json_t *node, size_t depth);

static Kinds search_inside(TypeSearch *search, const json_t *node, size_t depth) {
    const json_t *number = json_is_integer(node) ? node : json_object_get(node, "kinds");
    Kinds kinds = number != NULL ? (Kinds)json_integer_value(number) : KIND_ANY;
    const json_t *step = json_array_get(search->path, depth);
    if (step == NULL) {
        return kinds;
    }
    bool is_key = json_is_string(step);
    if ((kinds & (is_key ? KIND_OBJECT : KIND_ARRAY)) == 0) {
        return 0;
    }
    const json_t *listed = json_object_get(node, is_key ? "members" : "tuple");
    const json_t *inner =
        is_key ? json_object_getn(listed, json_string_value(step), json_string_length(step))
               : json_array_get(listed, (size_t)json_integer_value(step));
    inner = inner != NULL ? inner : json_object_get(node, is_key ? "rest" : "items");
    if (inner != NULL) {
        return search_node(search, inner, depth + 1);
    }
    bool is_free = (listed == NULL || !is_key) && json_object_get(node, "all") == NULL &&
                   json_object_get(node, "ref") == NULL;
    return is_free ? KIND_ANY : 0;
}

static Kinds search_node(TypeSearch *search, const json_t *node, size_t depth) {
    if (++search->visits > MOST_VISITS) {
        return KIND_ANY;
    }
    Kinds kinds = search_inside(search, node, depth);
    const char *pointer = json_string_value(json_object_get(node, "ref"));
    if (pointer != NULL) {
        kinds = both(kinds, search_node(search, json_object_get(search->refs, pointer), depth));
    }
    const json_t *all = json_object_get(node, "all");
    for (size_t i = 0; i < json_array_size(all) && search->visits <= MOST_VISITS; i++) {
        const json_t *branches = json_array_get(all, i);
        Kinds any = 0;
        for (size_t j = 0; j < json_array_size(branches) && any != KIND_ANY; j++) {
            any |= search_node(search, json_array_get(branches, j), depth);
        }
        kinds = both(kinds, any);
    }
    return kinds;
}

Kinds argument_types_at(const json_t *types, const json_t *path) {
    if (types != NULL && json_array_size(path) == 0) {
        return KIND_OBJECT;
    }
    Kinds kinds = search_node(&(TypeSearch){json_object_get(types, "refs"), path, 0}, types, 0);
    return kinds != 0 ? kinds : KIND_ANY;
}

Kinds argument_types_of(const json_t *types, Slice parameter) {
    json_auto_t *path = json_pack("[o]", json_stringn_nocheck(parameter.data, parameter.length));
    return search_node(&(TypeSearch){json_object_get(types, "refs"), path, 0}, types, 0);
}
