#include "server/chat/turn_rule.h"

#include "config/base/field.h"
#include "config/base/words.h"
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

static Rule *harmony_type(void) {
    return optional(rule_choice(
        RULES(markup(" json"), markup(" <|constrain|>json"), markup("<|constrain|>json"))));
}

// Calls.

// Arguments are an object, even if their schema does not say so.
static json_t *arguments_schema(const json_t *function, bool is_held) {
    json_t *parameters = field_get(function, "parameters");
    json_t *schema = is_held && parameters != NULL ? json_copy(parameters) : json_object();
    if (parameters == NULL) {
        json_object_set_new(schema, "additionalProperties", json_false());
    }
    json_object_set_new(schema, "type", json_string("object"));
    return schema;
}

// Where strings have no quotes, a value is read by its property's type, so that must be plain.
static bool suits_notation(json_t *schema, const Notation *notation) {
    static const char plain[] = "type properties required additionalProperties $defs definitions "
                                "$schema $id $comment title description default examples strict";
    bool is_plain = true;
    const char *keyword;
    const json_t *unused;
    json_object_foreach(schema, keyword, unused) {
        is_plain = is_plain && words_have(plain, slice_of(keyword));
    }
    return is_plain || notation->nests;
}

static Rule *framed(const CallFrame *frame, Rule *name, Rule *arguments) {
    return rule_sequence(RULES(markup(frame->before_name), name, markup(frame->before_arguments),
                               arguments, markup(frame->after)));
}

// The model puts the recipient before the channel or after it, and spells the type in several ways.
static Rule *harmony_call(Rule *name, Rule *arguments) {
    Rule *channel =
        rule_choice(RULES(markup("<|channel|>commentary"), markup("<|channel|>analysis")));
    Rule *recipient = rule_sequence(RULES(markup(" to=functions."), name));
    Rule *header =
        rule_choice(RULES(rule_sequence(RULES(json_incref(channel), json_incref(recipient))),
                          rule_sequence(RULES(recipient, channel))));
    return rule_sequence(RULES(header, harmony_type(), markup("<|message|>"), arguments));
}

static Rule *call_rule(const TurnForm *form, const char *name, const json_t *function,
                       bool is_cheap) {
    const CallSyntax *syntax = form->calls;
    bool is_strict = tools_is_strict(function);
    json_t *schema = arguments_schema(function, is_strict || (form->tools.required && !is_cheap));
    Rule *arguments = is_strict ? rule_schema(schema, name) : loose_schema_rule(schema);
    Rule *id =
        rule_sequence(RULES(rule_text(slice_of(name)),
                            pattern(syntax->id_style == CALL_ID_NUMBERED ? ":[0-9]{1,5}" : "")));
    Rule *call = form->is_harmony ? harmony_call(id, arguments)
                                  : framed(&syntax->layout.call, id, arguments);
    const CallNotation *own = is_cheap ? NULL : syntax->notation;
    if (own != NULL && suits_notation(schema, &own->arguments)) {
        call = rule_or_else(
            framed(&own->call, json_incref(id), rule_schema_in(schema, &own->arguments)), call);
    }
    json_decref(schema);
    return call;
}

// `opening` is the rule for all that comes up to the end of the opening marker.
static Rule *calls_rule(const TurnForm *form, Rule *opening, bool is_cheap) {
    json_t *functions = json_array();
    const char *name;
    const json_t *function;
    json_object_foreach(form->tools.callable, name, function) {
        json_array_append_new(functions, call_rule(form, name, function, is_cheap));
    }
    const CallLayout *layout = &form->calls->layout;
    Rule *call = rule_choice(functions);
    json_t *parts = RULES(opening, markup(layout->first), call);
    if (form->tools.parallel && !form->is_harmony) {
        Rule *another = rule_sequence(RULES(markup(layout->between), json_incref(call)));
        json_array_append_new(parts, rule_repeat(another, 0, RULE_UNBOUNDED));
    }
    json_array_append_new(parts, markup(layout->last));
    return rule_sequence(parts);
}

// Turns.

// Where calls have no marker, an answer is told from them, and from reasoning, by how it begins.
static Rule *unmarked_answer_rule(const TurnForm *form) {
    Bytes text = {0};
    bytes_format(&text, "[ \\t\\r\\n\\[\\],;]*([^ \\t\\r\\n\\[\\],;{\\x%02x][\\s\\S]*)?",
                 form->reasoning != NULL && !form->has_reasoned ? form->reasoning->opening[0]
                                                                : '{');
    Rule *rule = rule_regex(bytes_slice(&text));
    bytes_free(&text);
    return rule;
}

static Rule *answer_or_calls_rule(const TurnForm *form, Rule *answer, bool is_cheap) {
    if (form->calls == NULL) {
        return answer;
    }
    const char *opening = form->calls->opening;
    if (form->tools.required) {
        return calls_rule(form, markup(opening), is_cheap);
    }
    if (answer == NULL && opening != NULL) {
        return rule_choice(RULES(rule_without(slice_of(opening)),
                                 calls_rule(form, rule_through(slice_of(opening)), is_cheap)));
    }
    return rule_choice(RULES(answer != NULL ? answer : unmarked_answer_rule(form),
                             calls_rule(form, markup(opening), is_cheap)));
}

static Rule *after_reasoning(const TurnForm *form, Rule *rest) {
    if (form->reasoning == NULL || form->has_reasoned) {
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

// The rest of a message that is not the turn's last, and the start of the next.
static Rule *harmony_aside(const char *header) {
    return rule_sequence(
        RULES(markup(header), rule_through(slice_of("<|end|>")), markup("<|start|>assistant")));
}

static Rule *harmony_rule(const TurnForm *form, Rule *answer, bool is_cheap) {
    json_t *endings = json_array();
    if (!form->tools.required) {
        Rule *header = form->continues
                           ? markup("")
                           : rule_sequence(RULES(markup("<|channel|>final"), harmony_type(),
                                                 markup("<|message|>")));
        json_array_append_new(
            endings, rule_sequence(RULES(
                         header, answer != NULL ? answer : rule_without(slice_of("<|end|>")))));
    }
    if (form->calls != NULL) {
        Rule *remark = form->continues ? markup("<|end|><|start|>assistant")
                       : form->is_bound
                           ? markup("")
                           : optional(harmony_aside("<|channel|>commentary<|message|>"));
        json_array_append_new(endings, calls_rule(form, remark, is_cheap));
    }
    Rule *reasoning =
        form->continues ? markup("") : optional(harmony_aside("<|channel|>analysis<|message|>"));
    return rule_sequence(RULES(reasoning, rule_choice(endings)));
}

static Rule *whole_rule(const TurnForm *form, Rule *answer, bool is_cheap) {
    answer = form->tools.required ? NULL : json_incref(answer);
    return form->is_harmony ? harmony_rule(form, answer, is_cheap)
                            : after_reasoning(form, answer_or_calls_rule(form, answer, is_cheap));
}

Rule *turn_rule(TurnForm *form, Rule *answer, Rule **fallback) {
    form->is_bound = answer != NULL || form->tools.required;
    if (!form->is_bound && (form->calls == NULL || !form->tools.held)) {
        return NULL;
    }
    bool has_notation = form->calls != NULL && form->calls->notation != NULL;
    *fallback = form->tools.required || has_notation ? whole_rule(form, answer, true) : NULL;
    Rule *rule = whole_rule(form, answer, false);
    json_decref(answer);
    return rule;
}
