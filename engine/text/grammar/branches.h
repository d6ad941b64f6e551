// The schemas that `$ref`, `allOf`, `anyOf` and `oneOf` lead to.
#pragma once

#include "engine/text/grammar/keywords.h"

// What the value of a `$ref` points to, or NULL.
const json_t *branches_follow(const SchemaCompiler *compiler, const json_t *reference);
// Fails unless the list under `keyword` means that a value must match any one of its schemas.
Status branches_check(const SchemaCompiler *compiler, const char *keyword, const json_t *branches);
