// What the files that compile a JSON Schema share. Each adds the values of one type that a schema
// allows; `depth` is how many objects and arrays may still be opened.
#pragma once

#include <jansson.h>

#include "config/base/status.h"
#include "engine/text/grammar/expression.h"

typedef struct {
    Expressions *all;
    const json_t *root;
    json_t *compiled; // Expressions, by a schema's address and depth.
    json_t *merged;   // Schemas that were put together, kept so that no address comes up twice.
    Bytes path;       // Of the schema at hand, as a JSON pointer.
    int32_t nesting;
    Expression gap;       // The white space that may stand after a comma or inside a bracket.
    Expression character; // Of a string that has no pattern.
    Error *error;
} SchemaCompiler;

// Compiles `schema`, which is found under `keyword` and then, if that is not NULL, under `name`.
Status keyword_descend(SchemaCompiler *compiler, const json_t *schema, const char *keyword,
                       const char *name, int32_t depth, Expression *expression);
// Fails, with the keyword's name and place before `fault`.
Status keyword_refuse(const SchemaCompiler *compiler, const char *keyword, const char *fault);
// The same for a call that has written its fault in the error. STATUS_OK passes through.
Status keyword_blame(const SchemaCompiler *compiler, const char *keyword, Status status);
// NULL if it is absent or null.
json_t *keyword_get(const json_t *schema, const char *keyword);
// Leaves `count` alone if the keyword is absent.
Status keyword_count(const SchemaCompiler *compiler, const json_t *schema, const char *keyword,
                     int32_t *count);

Status keywords_of_string(SchemaCompiler *compiler, const json_t *schema, Expression *expression);
Status keywords_of_number(SchemaCompiler *compiler, const json_t *schema, bool is_integer,
                          Expression *expression);
Status keywords_of_array(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                         Expression *expression);
Status keywords_of_object(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                          Expression *expression);

static inline Slice keyword_text(const json_t *string) {
    return (Slice){json_string_value(string), json_string_length(string)};
}

// A JSON string with these insides, of at most `most` characters.
Expression keyword_quote(Expressions *all, Expression insides, int32_t most);
