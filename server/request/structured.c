#include "server/request/structured.h"

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/base/limits.h"

// What one field asks for: a schema or else a rule. It owns them.
typedef struct {
    json_t *schema;
    Rule *rule;
} OutputConstraint;

typedef struct {
    OutputConstraint (*read)(const json_t *value); // It is empty for a value of the wrong shape.
    const char *shape;
} Form;

typedef struct {
    OutputConstraint constraint;
    const char *field; // That gave it.
    ApiError *error;
} ConstraintReader;

// Forms.

static OutputConstraint any_object(void) {
    return (OutputConstraint){.schema = json_pack("{ss}", "type", "object")};
}

// Some clients wrap a schema as OpenAI's json_schema does. As it stands, that would allow anything.
static json_t *unwrap(const json_t *value) {
    size_t labels = (json_object_get(value, "name") != NULL) +
                    (json_object_get(value, "description") != NULL) +
                    (json_object_get(value, "strict") != NULL);
    json_t *inner = field_get(value, "schema");
    bool is_wrapped = json_is_object(inner) && json_object_size(value) == labels + 1;
    return is_wrapped ? inner : (json_t *)value;
}

static OutputConstraint read_schema(const json_t *value) {
    json_t *parsed = NULL;
    if (json_is_string(value) &&
        body_parse(field_slice(value), &body_inner_limits, &parsed, &(ApiError){0}) == STATUS_OK) {
        value = parsed;
    }
    json_t *schema = json_is_object(value) ? json_incref(unwrap(value)) : NULL;
    json_decref(parsed);
    return (OutputConstraint){.schema = schema};
}

static OutputConstraint read_json_object(const json_t *value) {
    return json_is_true(value) ? any_object() : (OutputConstraint){0};
}

static OutputConstraint read_format(const json_t *value) {
    return field_is_text(value, "json") ? any_object() : read_schema(value);
}

static OutputConstraint read_regex(const json_t *value) {
    return (OutputConstraint){.rule =
                                  json_is_string(value) ? rule_regex(field_slice(value)) : NULL};
}

static OutputConstraint read_gbnf(const json_t *value) {
    return (OutputConstraint){.rule = json_is_string(value) ? rule_gbnf(field_slice(value)) : NULL};
}

static OutputConstraint read_choice(const json_t *value) {
    if (json_array_size(value) > LIMIT_RULE_CHOICES) {
        return (OutputConstraint){0};
    }
    json_t *rules = json_array();
    for (size_t i = 0; json_is_string(json_array_get(value, i)); i++) {
        json_array_append_new(rules, rule_text(field_slice(json_array_get(value, i))));
    }
    if (json_array_size(rules) > 0 && json_array_size(rules) == json_array_size(value)) {
        return (OutputConstraint){.rule = rule_choice(rules)};
    }
    json_decref(rules);
    return (OutputConstraint){0};
}

static const Form schema_form = {read_schema, "a schema, as an object or as its text"};
static const Form json_object_form = {read_json_object, "true"};
static const Form format_form = {read_format, "\"json\" or a schema"};
static const Form regex_form = {read_regex, "a string"};
static const Form gbnf_form = {read_gbnf, "a string, in GBNF"};
static const Form choice_form = {read_choice, "a list of at least one string, and at most 100000"};

// Fields.

typedef struct {
    const char *name;
    const Form *form; // NULL if it is not supported.
} Field;

static const Field top_fields[] = {
    {"json_schema", &schema_form}, // llama.cpp's and SGLang's.
    {"grammar", &gbnf_form},       {"regex", &regex_form},          {"ebnf", &gbnf_form},
    {"format", &format_form},      // Ollama's.
    {"guided_json", &schema_form}, // vLLM's, before structured_outputs.
    {"guided_regex", &regex_form}, {"guided_choice", &choice_form}, {"guided_grammar", &gbnf_form},
};

static const Field structured_outputs[] = {
    {"json", &schema_form},
    {"json_object", &json_object_form},
    {"regex", &regex_form},
    {"choice", &choice_form},
    {"grammar", &gbnf_form},
    {"structural_tag", NULL},
    {"whitespace_pattern", NULL},
    {"disable_any_whitespace", NULL},
    {"disable_additional_properties", NULL},
};

static void constraint_free(OutputConstraint constraint) {
    json_decref(constraint.schema);
    json_decref(constraint.rule);
}

// Whether whatever meets `narrow` is sure to meet `wide`.
static bool implies(OutputConstraint narrow, OutputConstraint wide) {
    bool is_any_object = json_object_size(wide.schema) == 1 &&
                         field_is_text(field_get(wide.schema, "type"), "object");
    return json_equal(narrow.rule, wide.rule) || json_equal(narrow.schema, wide.schema) ||
           (is_any_object && field_is_text(field_get(narrow.schema, "type"), "object"));
}

// A client that writes for several servers may say the same thing in the field of each.
static Status add(ConstraintReader *reader, const char *field, OutputConstraint added) {
    if (reader->field == NULL || implies(added, reader->constraint)) {
        constraint_free(reader->constraint);
        reader->constraint = added;
        reader->field = field;
        return STATUS_OK;
    }
    bool adds_nothing = implies(reader->constraint, added);
    constraint_free(added);
    return adds_nothing ? STATUS_OK
                        : api_error_invalid(reader->error, field,
                                            "is a second constraint, after one in %s, and only "
                                            "one may be given",
                                            reader->field);
}

// `part` names the value's place in the field, or is empty.
static Status read_value(ConstraintReader *reader, const char *field, const char *part,
                         const Form *form, const json_t *value) {
    OutputConstraint constraint = form->read(value);
    if (constraint.schema == NULL && constraint.rule == NULL) {
        return api_error_invalid(reader->error, field, "%s%smust be %s", part,
                                 *part != '\0' ? " " : "", form->shape);
    }
    return add(reader, field, constraint);
}

// OpenAI's response_format, with llama.cpp's `schema` and TGI's types and `value`.
static Status read_typed(ConstraintReader *reader, const char *field, const json_t *format) {
    const json_t *type = field_get(format, "type");
    const char *part = body_either(format, "schema", "value");
    const json_t *value = field_get(format, part);
    const json_t *openai = field_get(field_get(format, "json_schema"), "schema");
    if (openai != NULL || value == NULL) {
        part = "json_schema.schema";
        value = openai;
    }
    bool is_object = field_is_text(type, "json_object") || field_is_text(type, "json");
    bool is_untyped = json_is_object(format) && type == NULL;
    if (field_is_text(type, "text") || (is_untyped && json_object_size(format) == 0)) {
        return STATUS_OK;
    }
    if (is_object && (value == NULL || (json_is_object(value) && json_object_size(value) == 0))) {
        return add(reader, field, any_object());
    }
    if (is_object || is_untyped || field_is_text(type, "json_schema")) {
        return read_value(reader, field, part, &schema_form, value);
    }
    if (field_is_text(type, "regex")) {
        return read_value(reader, field, "value", &regex_form, field_get(format, "value"));
    }
    if (field_is_text(type, "structural_tag")) {
        return api_error_unsupported(reader->error, field, "structural_tag is not supported");
    }
    return api_error_invalid(reader->error, field,
                             "must have a type of text, json_object, json_schema, json or regex");
}

static bool asks_for_nothing(const Field *field, const json_t *value) {
    return value == NULL || json_is_false(value) || field_is_text(value, "") ||
           (json_is_array(value) && json_array_size(value) == 0) ||
           (field->form == &format_form && field_is_text(value, "text"));
}

static Status read_top_fields(ConstraintReader *reader, const json_t *body) {
    for (size_t i = 0; i < COUNT_OF(top_fields); i++) {
        const Field *field = &top_fields[i];
        const json_t *value = field_get(body, field->name);
        if (field->form == &gbnf_form && json_is_object(value)) { // As TGI has it.
            TRY(read_typed(reader, field->name, value));
        } else if (!asks_for_nothing(field, value)) {
            TRY(read_value(reader, field->name, "", field->form, value));
        }
    }
    return STATUS_OK;
}

static bool has_request(const json_t *options) {
    FOR_EACH_MEMBER(name, value, options) {
        if (!json_is_null(value) && !json_is_boolean(value)) {
            return true;
        }
    }
    return false;
}

static Status read_structured_outputs(ConstraintReader *reader, const json_t *options) {
    const char *field = "structured_outputs";
    ApiError *error = reader->error;
    if (options != NULL && !json_is_object(options)) {
        return api_error_invalid(error, field, "must be an object");
    }
    for (size_t i = 0; i < COUNT_OF(structured_outputs); i++) {
        const Field *part = &structured_outputs[i];
        const json_t *value = field_get(options, part->name);
        if (value == NULL || json_is_false(value)) {
            continue;
        }
        if (part->form == NULL) {
            Status status =
                error_set(&error->cause, STATUS_UNSUPPORTED, "%s is not supported", part->name);
            return api_error_blame(error, field, status);
        }
        TRY(read_value(reader, field, part->name, part->form, value));
    }
    // What it holds is meant as a constraint, even under a name that no server knows.
    return reader->field == NULL && has_request(options)
               ? api_error_invalid(error, field,
                                   "must have json, json_object, regex, choice or grammar")
               : STATUS_OK;
}

static Status read_all(ConstraintReader *reader, const json_t *body) {
    const json_t *format = field_get(body, "response_format");
    if (format != NULL) {
        TRY(read_typed(reader, "response_format", format));
    }
    TRY(read_structured_outputs(reader, field_get(body, "structured_outputs")));
    return read_top_fields(reader, body);
}

Status structured_read(const json_t *body, Request *request, ApiError *error) {
    ConstraintReader reader = {.error = error};
    Status status = read_all(&reader, body);
    OutputConstraint found = reader.constraint;
    request->rule =
        found.schema != NULL ? rule_schema(found.schema, NULL) : json_incref(found.rule);
    request->rule_field = reader.field;
    constraint_free(found);
    return status;
}

// Compiling.

static Status compile(const EngineInfo *info, int32_t tenant, Request *request, Rule *rule,
                      Error *error) {
    json_auto_t *whole = request->starts_text ? rule_opening(json_incref(rule)) : json_incref(rule);
    return grammar_cache_get(info->grammars, tenant, whole, &request->grammar, error);
}

Status structured_compile(const EngineInfo *info, int32_t tenant, Request *request,
                          ApiError *error) {
    if (request->rule == NULL) {
        return STATUS_OK;
    }
    Error cause = {0};
    Status status = compile(info, tenant, request, request->rule, &cause);
    if (status != STATUS_OK && status != STATUS_BUSY && request->fallback_rule != NULL) {
        status = compile(info, tenant, request, request->fallback_rule, &cause);
    }
    // They hold part of the body, which a job need not keep.
    json_decref(request->rule);
    json_decref(request->fallback_rule);
    request->rule = request->fallback_rule = NULL;
    if (status == STATUS_BUSY) {
        return api_error_set(error, 429, "rate_limit_exceeded", "%s", cause.message);
    }
    error->cause = cause;
    return api_error_blame(error, request->rule_field, status);
}
