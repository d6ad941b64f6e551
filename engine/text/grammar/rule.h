// Describes the replies that a request allows, for grammar_compile.
//
// A rule is a JSON value, so that it can key a cache. Making one is cheap and cannot fail: faults
// come to light when it is compiled. Each function takes over the rules that it is given and
// returns a new one, which json_incref shares and json_decref frees. Text is UTF-8.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "config/base/bytes.h"
#include "engine/text/grammar/notation.h"

typedef json_t Rule;

enum {
    RULE_UNBOUNDED = -1,
};

// Exactly this text, in whichever tokens the model likes.
Rule *rule_text(Slice text);
// Text from a chat template. Where it spells a control token, it means that token.
Rule *rule_markup(Slice markup);
// Text that the regular expression matches from end to end.
Rule *rule_regex(Slice pattern);
// Text that the rule `root` of a grammar in GBNF matches.
Rule *rule_gbnf(Slice grammar);
// One JSON value, with no space around it, that is valid under `schema`. The schema is shared and
// not taken over. `name` begins any message about it, and may be NULL.
Rule *rule_schema(const json_t *schema, const char *name);
// The same for an object in a notation. It fails to compile where that cannot say all that JSON
// can.
Rule *rule_schema_in(const json_t *schema, const Notation *notation);

// Free text up to the first `marker`, and the marker: one control token's spelling, or plain text.
Rule *rule_through(Slice marker);
// Free text in which `marker` does not occur. It may be empty.
Rule *rule_without(Slice marker);

// Each takes over a JSON array of rules, as from RULES.
Rule *rule_sequence(json_t *rules);
Rule *rule_choice(json_t *rules);
// From `least` to `most` times over. `most` may be RULE_UNBOUNDED.
Rule *rule_repeat(Rule *rule, int32_t least, int32_t most);

// `preferred`, or `fallback` if that cannot be compiled.
Rule *rule_or_else(Rule *preferred, Rule *fallback);
// For a reply that is a text of its own, from whose start some tokenizers drop a space.
Rule *rule_opening(Rule *rule);

#define RULES(...) rule_list((Rule *[]){__VA_ARGS__, NULL})
json_t *rule_list(Rule *const *rules);
