// Each rule is an array: its kind, and then its arguments.
#include "engine/text/grammar/rule.h"

static Rule *rule_of_text(const char *kind, Slice text) {
    return json_pack("[so]", kind,
                     json_stringn_nocheck(text.length > 0 ? text.data : "", text.length));
}

Rule *rule_text(Slice text) {
    return rule_of_text("text", text);
}

Rule *rule_markup(Slice markup) {
    return rule_of_text("markup", markup);
}

Rule *rule_regex(Slice pattern) {
    return rule_of_text("regex", pattern);
}

Rule *rule_gbnf(Slice grammar) {
    return rule_of_text("gbnf", grammar);
}

Rule *rule_schema(const json_t *schema, const char *name) {
    return json_pack("[sOo]", "schema", schema,
                     name != NULL ? json_string_nocheck(name) : json_null());
}

Rule *rule_schema_in(const json_t *schema, const Notation *notation) {
    return json_pack("[sO[sssssb]]", "notation", schema, notation->before_name,
                     notation->after_name, notation->before_string, notation->after_value,
                     notation->reserved, notation->nests);
}

Rule *rule_through(Slice marker) {
    return rule_of_text("through", marker);
}

Rule *rule_without(Slice marker) {
    return rule_of_text("without", marker);
}

Rule *rule_sequence(json_t *rules) {
    return json_pack("[so]", "sequence", rules);
}

Rule *rule_choice(json_t *rules) {
    return json_pack("[so]", "choice", rules);
}

Rule *rule_repeat(Rule *rule, int32_t least, int32_t most) {
    return json_pack("[soii]", "repeat", rule, least, most);
}

Rule *rule_or_else(Rule *preferred, Rule *fallback) {
    return json_pack("[soo]", "or else", preferred, fallback);
}

Rule *rule_opening(Rule *rule) {
    return json_pack("[so]", "opening", rule);
}

json_t *rule_list(Rule *const *rules) {
    json_t *list = json_array();
    for (; *rules != NULL; rules++) {
        json_array_append_new(list, *rules);
    }
    return list;
}
