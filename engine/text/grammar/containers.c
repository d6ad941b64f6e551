// A schema's arrays and objects. Both are built from the closing bracket back.
#include <stdio.h>
#include <stdlib.h>

#include "config/base/numbers.h"
#include "engine/text/grammar/characters.h"
#include "engine/text/grammar/keywords.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"

// The end of a container, from some member on.
typedef struct {
    Expression members; // At least one of them, and the closing bracket.
    bool may_close;     // With none.
    Expression bracket;
} Ending;

// What may follow a member, or with `is_first` the opening bracket.
static Expression after(const SchemaCompiler *compiler, Ending ending, bool is_first) {
    Expressions *all = compiler->all;
    Expression close = ending.may_close ? ending.bracket : EXPRESSION_NOTHING;
    if (is_first) {
        return expression_then(all, compiler->gap, expression_or(all, close, ending.members));
    }
    Expression more =
        EXPRESSION_SEQUENCE(all, expression_literal(all, ","), compiler->gap, ending.members);
    return expression_or(all, more, expression_then(all, compiler->gap, close));
}

// From `least` to `most` alike.
static Ending end_with(const SchemaCompiler *compiler, Expression member, int32_t least,
                       int32_t most, const char *bracket) {
    Expressions *all = compiler->all;
    Ending ending = {.may_close = least <= 0, .bracket = expression_literal(all, bracket)};
    if (most > 0) {
        Expression next =
            EXPRESSION_SEQUENCE(all, expression_literal(all, ","), compiler->gap, member);
        Expression others =
            expression_repeat(all, next, MAX(least - 1, 0), most - (most != EXPRESSION_UNBOUNDED));
        ending.members = EXPRESSION_SEQUENCE(all, member, others, compiler->gap, ending.bracket);
    }
    return ending;
}

// An absent schema allows any value.
static Status compile_under(SchemaCompiler *compiler, const json_t *schema, const char *keyword,
                            int32_t depth, Expression *expression) {
    const json_t *inner = keyword_get(schema, keyword);
    return keyword_descend(compiler, inner != NULL ? inner : json_true(), keyword, NULL, depth,
                           expression);
}

Status keywords_of_array(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                         Expression *expression) {
    Expressions *all = compiler->all;
    int32_t least = 0;
    int32_t most = EXPRESSION_UNBOUNDED;
    TRY(keyword_count(compiler, schema, "minItems", &least));
    TRY(keyword_count(compiler, schema, "maxItems", &most));
    const json_t *prefix = keyword_get(schema, "prefixItems");
    if (prefix != NULL && !json_is_array(prefix)) {
        return keyword_refuse(compiler, "prefixItems", "must be a list of schemas");
    }
    int32_t fixed = MIN((int32_t)json_array_size(prefix), most);
    Expression item = EXPRESSION_NOTHING;
    if (most > fixed) {
        TRY(compile_under(compiler, schema, "items", depth, &item));
    }
    int32_t most_others = most == EXPRESSION_UNBOUNDED ? most : most - fixed;
    Ending ending = end_with(compiler, item, least - fixed, most_others, "]");
    for (int32_t i = fixed - 1; i >= 0; i--) {
        char index[16];
        snprintf(index, sizeof index, "%d", i);
        TRY(keyword_descend(compiler, json_array_get(prefix, i), "prefixItems", index, depth,
                            &item));
        ending.members = expression_then(all, item, after(compiler, ending, false));
        ending.may_close = i >= least;
    }
    *expression = expression_then(all, expression_literal(all, "["), after(compiler, ending, true));
    return STATUS_OK;
}

// The properties that a schema names, in its order.
typedef struct {
    json_t *required; // A set.
    ExpressionList names;
    ExpressionList members;
    ExpressionList are_required;
} Properties;

static Expression make_member(Expressions *all, Expression quoted_name, Expression value) {
    return EXPRESSION_SEQUENCE(all, quoted_name, expression_literal(all, ":"),
                               expression_optional(all, expression_literal(all, " ")), value);
}

static void add_property(Expressions *all, Properties *properties, Slice name, Expression value) {
    Expression spelled = characters_spell_in_json(all, name);
    Expression quote = expression_literal(all, "\"");
    expression_list_append(&properties->names, spelled);
    expression_list_append(
        &properties->members,
        make_member(all, EXPRESSION_SEQUENCE(all, quote, spelled, quote), value));
    expression_list_append(&properties->are_required,
                           json_object_getn(properties->required, name.data, name.length) != NULL);
}

static Status read_required(const SchemaCompiler *compiler, const json_t *schema, json_t *set) {
    const json_t *names = keyword_get(schema, "required");
    bool is_list = names == NULL || json_is_array(names);
    for (size_t i = 0; is_list && i < json_array_size(names); i++) {
        Slice name = field_slice(json_array_get(names, i));
        is_list = json_is_string(json_array_get(names, i));
        json_object_setn(set, name.data, name.length, json_true());
        compiler->all->work += 1 + (int64_t)name.length;
    }
    return is_list ? STATUS_OK : keyword_refuse(compiler, "required", "must be a list of names");
}

static Status read_properties(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                              Properties *properties) {
    json_t *declared = keyword_get(schema, "properties");
    if (declared != NULL && !json_is_object(declared)) {
        return keyword_refuse(compiler, "properties", "must be an object");
    }
    TRY(read_required(compiler, schema, properties->required));
    const char *name;
    size_t length;
    json_t *inner;
    Expression value = EXPRESSION_NOTHING;
    json_object_keylen_foreach(declared, name, length, inner) {
        TRY(keyword_descend(compiler, inner, "properties", name, depth, &value));
        add_property(compiler->all, properties, (Slice){name, length}, value);
    }
    json_object_keylen_foreach(properties->required, name, length, inner) {
        if (json_object_getn(declared, name, length) == NULL) {
            TRY(compile_under(compiler, schema, "additionalProperties", depth, &value));
            add_property(compiler->all, properties, (Slice){name, length}, value);
        }
    }
    return STATUS_OK;
}

// A property under any other name, which would otherwise overwrite a named one.
static Status compile_other(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                            const ExpressionList *names, Expression *member) {
    Expressions *all = compiler->all;
    Expression value = EXPRESSION_NOTHING;
    // Whoever lists properties wants those, unless they ask for others.
    if (keyword_get(schema, "additionalProperties") != NULL ||
        keyword_get(schema, "properties") == NULL) {
        TRY(compile_under(compiler, schema, "additionalProperties", depth, &value));
    }
    Expression name = expression_any_number(all, compiler->character);
    if (value != EXPRESSION_NOTHING && names->count > 0) {
        Expression character = characters_spell_range(all, 0, CHARACTER_LAST, SPELLING_JSON);
        name = product_minus(all, expression_any_number(all, character),
                             expression_choice(all, names->items, names->count));
    }
    *member = make_member(all, keyword_quote(all, name, EXPRESSION_UNBOUNDED), value);
    return STATUS_OK;
}

Status keywords_of_object(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                          Expression *expression) {
    Expressions *all = compiler->all;
    Properties properties = {.required = json_object()};
    Expression other = EXPRESSION_NOTHING;
    Status status = read_properties(compiler, schema, depth, &properties);
    if (status == STATUS_OK) {
        status = compile_other(compiler, schema, depth, &properties.names, &other);
    }
    Ending ending = end_with(compiler, other, 0, GRAMMAR_MAX_OTHER_PROPERTIES, "}");
    for (size_t i = properties.members.count; i-- > 0 && all->work <= GRAMMAR_MAX_WORK;) {
        bool is_required = properties.are_required.items[i];
        Expression with =
            expression_then(all, properties.members.items[i], after(compiler, ending, false));
        ending.members = is_required ? with : expression_or(all, with, ending.members);
        ending.may_close = ending.may_close && !is_required;
    }
    *expression = expression_then(all, expression_literal(all, "{"), after(compiler, ending, true));
    json_decref(properties.required);
    free(properties.names.items);
    free(properties.members.items);
    free(properties.are_required.items);
    return status;
}
