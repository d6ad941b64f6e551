// The grammar of a whole turn: free reasoning, and then an answer or calls.
#pragma once

#include "engine/text/grammar/rule.h"
#include "server/chat/turn_form.h"

// Takes over `answer`, which is NULL if the answer is free. Returns NULL if the whole turn is.
// Sets `form->is_bound`. `*fallback` becomes a cheaper rule for when that one passes a limit, or
// NULL: its arguments are all in JSON, and only strict tools are held to their schemas.
Rule *turn_rule(TurnForm *form, Rule *answer, Rule **fallback);
