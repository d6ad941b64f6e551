// Reading a JSON Schema's keywords, and all else that the files which compile one share.
// Throughout, `depth` is how many objects and arrays may still be opened.
#pragma once

#include <jansson.h>

#include "config/base/field.h"
#include "config/base/status.h"
#include "engine/text/grammar/expression.h"

enum {
    TYPE_NULL = 1 << 0,
    TYPE_BOOLEAN = 1 << 1,
    TYPE_INTEGER = 1 << 2,
    TYPE_NUMBER = 1 << 3,
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_ANY = (1 << 7) - 1,

    SCHEMA_WORK = 20, // Of looking at one.
};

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

// Fails on a keyword that cannot be enforced.
Status keyword_check_all(const SchemaCompiler *compiler, const json_t *schema);
// Makes `*schema` one that also has the keywords of `outer`, other than `keyword`. That means the
// same as both, as long as the two do not speak of the same thing.
Status keyword_merge(SchemaCompiler *compiler, const json_t *outer, const char *keyword,
                     const json_t **schema);

// Types are sets of TYPE_ bits. This leaves `types` alone if the schema names none.
Status keyword_types(const SchemaCompiler *compiler, const json_t *schema, int *types);
// Those that the schema's keywords are about.
int keyword_implied_types(const json_t *schema);
int keyword_type_named(const json_t *name);
int keyword_type_of(const json_t *value);

// The values of one type that the schema allows.
Status keywords_of_string(SchemaCompiler *compiler, const json_t *schema, Expression *expression);
Status keywords_of_number(SchemaCompiler *compiler, const json_t *schema, bool is_integer,
                          Expression *expression);
Status keywords_of_array(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                         Expression *expression);
Status keywords_of_object(SchemaCompiler *compiler, const json_t *schema, int32_t depth,
                          Expression *expression);

// A JSON string with these insides, of at most `most` characters.
Expression keyword_quote(Expressions *all, Expression insides, int32_t most);
