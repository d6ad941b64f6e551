#include "engine/text/grammar/schema.h"

#include "engine/text/grammar/branches.h"
#include "engine/text/grammar/characters.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/values.h"

// Models write JSON compactly, with a space after each comma, or on indented lines.
static Expression make_gap(Expressions *all) {
    Expression space = expression_literal(all, " ");
    Expression indent = expression_repeat(
        all, expression_or(all, expression_literal(all, "\t"), space), 0, GRAMMAR_MAX_INDENT);
    Expression line = expression_then(all, expression_literal(all, "\n"), indent);
    return expression_choice(all, (Expression[]){EXPRESSION_EMPTY, space, line}, 3);
}

Status schema_compile(Expressions *all, const json_t *schema, const Quotings *notation,
                      Expression *expression, Error *error) {
    SchemaCompiler compiler = {
        .all = all,
        .root = schema,
        .gap = make_gap(all),
        .character = characters_any_in_json(all),
        .fixed_character = characters_spell_range(all, 0, CHARACTER_LAST, SPELLING_JSON),
        .notation = notation,
        .quoting = notation != NULL ? &notation->string : NULL,
        .error = error,
    };
    constraints_init(&compiler);
    Constraint root = keywords_read(&compiler);
    // Gemma, whose notation nests, is shown properties in the order of the alphabet.
    compiler.has_any_order = compiler.has_any_order || branches_are_combined(&compiler) ||
                             (notation != NULL && notation->nests);
    *expression = values_compile(&compiler, root, GRAMMAR_MAX_DEPTH);
    compiler_check_work(&compiler, (Source){schema, "schema"});
    if (*expression == EXPRESSION_NOTHING && compiler.unenforced.keyword != NULL) {
        compiler_refuse(&compiler, compiler.unenforced,
                        "cannot be enforced here, or the schema allows no value");
    }
    constraints_free(&compiler);
    if (compiler.status == STATUS_OK && *expression == EXPRESSION_NOTHING) {
        return error_set(error, STATUS_INVALID,
                         "the schema allows no value that this model can write within the limits");
    }
    return compiler.status;
}
