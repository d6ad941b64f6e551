// Holds a reply to a rule, by telling the sampler which tokens may come next.
//
// Any thread may compile a grammar, and share or release it. A grammar makes its states as they are
// reached and keeps them for later replies, so all its matchers belong to one thread.
#pragma once

#include "engine/text/grammar/rule.h"
#include "engine/text/grammar/token_trie.h"

typedef struct Grammar Grammar;
typedef struct Matcher Matcher; // One reply's place in a grammar.

// The rule must allow some text that is not empty. A failure is the rule's fault. The trie must
// outlive the grammar.
Status grammar_compile(const TokenTrie *trie, const Rule *rule, Grammar **grammar, Error *error);
Grammar *grammar_share(Grammar *grammar);
// Does nothing for NULL.
void grammar_release(Grammar *grammar);
// From now on a release that leaves one holder, which is the keeper, calls this afterwards.
void grammar_set_keeper(Grammar *grammar, void (*on_idle)(void *keeper), void *keeper);
bool grammar_is_shared(const Grammar *grammar);
size_t grammar_bytes(const Grammar *grammar);

typedef enum {
    MATCH_UNFINISHED,
    MATCH_MAY_END,
    MATCH_ENDED,     // No token can follow.
    MATCH_EXHAUSTED, // A mask would take more than GRAMMAR_MAX_MASK_WORK, or a state than its own.
} MatchStatus;

// The grammar must outlive it.
Matcher *matcher_create(Grammar *grammar);
// At the same place, with no search begun.
Matcher *matcher_copy(const Matcher *matcher);
void matcher_free(Matcher *matcher);

// A match that has ended may show as MATCH_MAY_END until its next mask is searched for.
MatchStatus matcher_status(Matcher *matcher);
// Tells the two apart now, which may take as long as GRAMMAR_MAX_STATE_WORK.
bool matcher_has_ended(Matcher *matcher);
// Works towards the tokens that may come next, for about `work`, and returns how much it took.
// Each call for one token must have the same `mask`. The model's end tokens are left to the caller.
int64_t matcher_search(Matcher *matcher, int64_t work, uint32_t *mask);
// Whether that search is over. Unless the match is exhausted, the mask then has just the tokens
// that fit, of which there is at least one if the match has not ended.
bool matcher_has_mask(const Matcher *matcher);
// A whole search, at once.
void matcher_mask(Matcher *matcher, uint32_t *mask);
// Returns false, and stays where it was, if the token may not come next.
bool matcher_advance(Matcher *matcher, int32_t token);

// The first step of grammar_compile.
Status compile_rule(Expressions *all, const TokenTrie *trie, const Rule *rule,
                    Expression *expression, Error *error);
