#include "server/chat/turn_rule.h"

#include "config/base/field.h"
#include "server/chat/loose_schema.h"

static Rule *markup(const char *text) {
    return rule_markup(slice_of(text != NULL ? text : ""));
}

static Rule *pattern(const char *text) {
    return rule_regex(slice_of(text));
}

static Rule *optional(Rule *rule) {
    return rule_repeat(rule, 0, 1);
}

// Arguments are an object, even if their schema does not say so.
static Rule *arguments_rule(const char *name, const json_t *function, bool holds_all) {
    json_t *parameters = field_get(function, "parameters");
    bool is_strict = tools_is_strict(function);
    json_t *schema =
        (is_strict || holds_all) && parameters != NULL ? json_copy(parameters) : json_object();
    if (parameters == NULL) {
        json_object_set_new(schema, "additionalProperties", json_false());
    }
    json_object_set_new(schema, "type", json_string("object"));
    Rule *rule = is_strict ? rule_schema(schema, name) : loose_schema_rule(schema);
    json_decref(schema);
    return rule;
}

static Rule *call_rule(const TurnForm *form, bool holds_all) {
    const CallLayout *layout = &form->calls->layout;
    json_t *functions = json_array();
    const char *name;
    const json_t *function;
    json_object_foreach(form->tools.callable, name, function) {
        Rule *number = pattern(form->calls->id_style == CALL_ID_NUMBERED ? ":[0-9]{1,5}" : "");
        json_array_append_new(
            functions,
            rule_sequence(RULES(rule_text(slice_of(name)), number, markup(layout->before_arguments),
                                arguments_rule(name, function, holds_all))));
    }
    return rule_sequence(
        RULES(markup(layout->before_name), rule_choice(functions), markup(layout->after)));
}

// `opening` is the rule for all that comes up to the end of the opening marker.
static Rule *calls_rule(const TurnForm *form, Rule *opening, bool holds_all) {
    const CallLayout *layout = &form->calls->layout;
    Rule *call = call_rule(form, holds_all);
    json_t *parts = RULES(opening, markup(layout->first), call);
    if (form->tools.parallel) {
        Rule *another = rule_sequence(RULES(markup(layout->between), json_incref(call)));
        json_array_append_new(parts, rule_repeat(another, 0, RULE_UNBOUNDED));
    }
    json_array_append_new(parts, markup(layout->last));
    return rule_sequence(parts);
}

// Where calls have no marker, an answer is told from them, and from reasoning, by how it begins.
static Rule *unmarked_answer_rule(const TurnForm *form) {
    Bytes text = {0};
    bytes_format(&text, "[ \\t\\r\\n\\[\\],;]*([^ \\t\\r\\n\\[\\],;{\\x%02x][\\s\\S]*)?",
                 form->reasoning != NULL ? form->reasoning->opening[0] : '{');
    Rule *rule = rule_regex(bytes_slice(&text));
    bytes_free(&text);
    return rule;
}

static Rule *answer_or_calls_rule(const TurnForm *form, Rule *answer) {
    if (form->calls == NULL || (answer == NULL && !form->tools.held)) {
        return answer;
    }
    const char *opening = form->calls->opening;
    if (answer == NULL && opening != NULL) {
        return rule_choice(RULES(rule_without(slice_of(opening)),
                                 calls_rule(form, rule_through(slice_of(opening)), false)));
    }
    return rule_choice(RULES(answer != NULL ? answer : unmarked_answer_rule(form),
                             calls_rule(form, markup(opening), false)));
}

static Rule *after_reasoning(const TurnForm *form, Rule *rest) {
    if (rest == NULL || form->reasoning == NULL) {
        return rest;
    }
    Rule *reasoning = rule_sequence(
        RULES(rule_through(slice_of(form->reasoning->closing)), pattern("[ \\n]{0,4}")));
    // No space may come first: a model that wrote one would be left with no choice but to reason.
    if (!form->starts_in_reasoning) {
        reasoning = optional(rule_sequence(RULES(markup(form->reasoning->opening), reasoning)));
    }
    return rule_sequence(RULES(reasoning, rest));
}

Rule *turn_rule(TurnForm *form, Rule *answer) {
    form->is_bound = answer != NULL || form->tools.required;
    if (!form->tools.required) {
        return after_reasoning(form, answer_or_calls_rule(form, answer));
    }
    json_decref(answer);
    return after_reasoning(form, calls_rule(form, markup(form->calls->opening), true));
}

Rule *turn_fallback_rule(const TurnForm *form) {
    return form->tools.required
               ? after_reasoning(form, calls_rule(form, markup(form->calls->opening), false))
               : NULL;
}
