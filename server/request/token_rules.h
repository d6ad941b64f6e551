// The fields that rule tokens out: allowed_token_ids, bad_words and a budget for reasoning.
#pragma once

#include "server/base/api_error.h"
#include "server/chat/turn_form.h"

// Whether or not this succeeds, the caller frees the zeroed `rules`.
Status token_rules_read(const EngineInfo *info, const json_t *body, TokenRules *rules,
                        ApiError *error);
// Puts the budget that was read in force, if there is one and the turn can have reasoning.
void token_rules_fit_turn(const TurnForm *turn, TokenRules *rules);
void token_rules_free(TokenRules *rules);
