// The grammar of a whole turn: free reasoning, and then an answer or calls.
#pragma once

#include "engine/text/grammar/rule.h"
#include "server/openai/chat/turn.h"

// Takes over `answer`, which is NULL if the answer is free. Returns NULL if the whole turn is.
Rule *turn_rule(const TurnForm *form, Rule *answer);
