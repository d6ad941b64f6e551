#include "server/chat/loose_schema.h"

#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/words.h"
#include "engine/text/grammar/references.h"
#include "server/chat/argument_types.h"

#define RARE                                                                                       \
    "not if then else contains minContains maxContains uniqueItems multipleOf format "             \
    "dependencies dependentRequired dependentSchemas propertyNames unevaluatedItems "              \
    "unevaluatedProperties minProperties maxProperties $dynamicRef $recursiveRef"
#define BOUNDS                                                                                     \
    "pattern patternProperties allOf minLength maxLength minItems maxItems minimum maximum "       \
    "exclusiveMinimum exclusiveMaximum"
#define MAPS_OF_SCHEMAS "properties patternProperties $defs definitions"
#define SCHEMAS "items prefixItems additionalProperties anyOf oneOf allOf"

static bool is_malformed(const json_t *root, const char *keyword, const json_t *value) {
    if (strcmp(keyword, "$ref") == 0) {
        return references_follow_pointer(root, value) == NULL;
    }
    return (strcmp(keyword, "type") == 0 && argument_kinds_named(value) == KIND_ANY) ||
           (words_have("required enum", slice_of(keyword)) && json_array_size(value) == 0);
}

// A copy of a schema, or of a list of them, without the keywords that are `dropped`.
static json_t *loosen(const json_t *root, json_t *schema, const char *dropped) {
    if (json_is_array(schema)) {
        json_t *list = json_array();
        for (size_t i = 0; i < json_array_size(schema); i++) {
            json_array_append_new(list, loosen(root, json_array_get(schema, i), dropped));
        }
        return list;
    }
    json_t *loose = json_is_boolean(schema) ? schema : json_object();
    FOR_EACH_MEMBER(keyword, value, schema) {
        if (words_have(dropped, slice_of(keyword)) || is_malformed(root, keyword, value)) {
            continue;
        }
        bool is_map = words_have(MAPS_OF_SCHEMAS, slice_of(keyword));
        json_t *kept = words_have(SCHEMAS, slice_of(keyword)) ? loosen(root, value, dropped)
                       : is_map                               ? json_object()
                                                              : json_incref(value);
        FOR_EACH_MEMBER(name, member, is_map ? value : NULL) {
            json_object_set_new(kept, name, loosen(root, member, dropped));
        }
        json_object_set_new(loose, strcmp(keyword, "oneOf") == 0 ? "anyOf" : keyword, kept);
    }
    return loose;
}

Rule *loose_schema_rule(json_t *schema) {
    json_t *steps[] = {
        json_incref(schema),
        loosen(schema, schema, RARE),
        loosen(schema, schema, RARE " " BOUNDS),
        json_pack("{ss}", "type", "object"),
    };
    Rule *rule = rule_schema(steps[COUNT_OF(steps) - 1], NULL);
    for (size_t i = COUNT_OF(steps) - 1; i-- > 0;) {
        if (!json_equal(steps[i], steps[i + 1])) {
            rule = rule_or_else(rule_schema(steps[i], NULL), rule);
        }
        json_decref(steps[i + 1]);
    }
    json_decref(steps[0]);
    return rule;
}
