// From a rule to an expression.
#pragma once

#include "engine/text/grammar/lexicon.h"
#include "engine/text/grammar/rule.h"

Status compile_rule(Expressions *all, const Lexicon *lexicon, const Rule *rule,
                    Expression *expression, Error *error);
