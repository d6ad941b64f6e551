// Compiles a JSON Schema. Recursion is unrolled to GRAMMAR_MAX_DEPTH.
#pragma once

#include <jansson.h>

#include "config/base/status.h"
#include "engine/text/grammar/constraints.h"

// `notation` is NULL for JSON.
Status schema_compile(Expressions *all, const json_t *schema, const Quotings *notation,
                      Expression *expression, Error *error);
