#include "engine/text/grammar/grammar.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/compile.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/masks.h"

struct Grammar {
    atomic_int references;
    atomic_size_t bytes;

    Expressions all;
    Masks masks;
    Expression start;
    size_t compiled_terms; // Those after these were learnt, and may be forgotten.
    size_t compiled_edges;
    size_t most_bytes; // Before it next forgets.
    LIST_HEAD(, Matcher) matchers;
};

struct Matcher {
    Grammar *grammar;
    Expression state;
    int64_t allowance; // Of work. Below zero, masks are cut short until it has been earned back.
    LIST_ENTRY(Matcher) link;
};

static size_t measure(Grammar *grammar) {
    size_t bytes = expressions_bytes(&grammar->all) + grammar->masks.bytes;
    atomic_store_explicit(&grammar->bytes, bytes, memory_order_relaxed);
    return bytes;
}

static Status compile(Grammar *grammar, const Lexicon *lexicon, const Rule *rule, Error *error) {
    TRY(compile_rule(&grammar->all, lexicon, rule, &grammar->start, error));
    EdgeRange edges = edges_of(&grammar->all, grammar->start);
    if (edges.first == edges.end) {
        return error_set(error, STATUS_INVALID,
                         "allows no text, or none that this model can write");
    }
    grammar->compiled_terms = grammar->all.term_count;
    grammar->compiled_edges = grammar->all.edges.count;
    grammar->most_bytes = measure(grammar) + GRAMMAR_MAX_LEARNT_BYTES;
    return STATUS_OK;
}

Status grammar_compile(const Lexicon *lexicon, const Rule *rule, Grammar **grammar, Error *error) {
    Grammar *made = memory_allocate(1, sizeof *made);
    made->references = 1;
    expressions_init(&made->all, lexicon->usable_bytes);
    masks_init(&made->masks, lexicon, &made->all);
    Status status = compile(made, lexicon, rule, error);
    if (status != STATUS_OK) {
        grammar_release(made);
        return status;
    }
    *grammar = made;
    return STATUS_OK;
}

Grammar *grammar_share(Grammar *grammar) {
    grammar->references++;
    return grammar;
}

void grammar_release(Grammar *grammar) {
    if (grammar != NULL && --grammar->references == 0) {
        INVARIANT(LIST_EMPTY(&grammar->matchers));
        masks_forget(&grammar->masks);
        expressions_free(&grammar->all);
        free(grammar);
    }
}

bool grammar_is_shared(const Grammar *grammar) {
    return grammar->references > 1;
}

size_t grammar_bytes(const Grammar *grammar) {
    return grammar->bytes;
}

// Keeps only what was compiled, and the states that matchers are in.
static void forget(Grammar *grammar) {
    ExpressionList live = {0};
    Matcher *matcher;
    LIST_FOREACH(matcher, &grammar->matchers, link) {
        expression_list_append(&live, matcher->state);
    }
    masks_forget(&grammar->masks);
    expressions_collect(&grammar->all, grammar->compiled_terms, grammar->compiled_edges, &live);
    const Expression *moved = live.items;
    LIST_FOREACH(matcher, &grammar->matchers, link) {
        matcher->state = *moved++;
    }
    free(live.items);
    grammar->most_bytes = measure(grammar) + GRAMMAR_MAX_LEARNT_BYTES;
}

Matcher *matcher_create(Grammar *grammar) {
    Matcher *matcher = memory_allocate(1, sizeof *matcher);
    *matcher = (Matcher){grammar, grammar->start, .allowance = GRAMMAR_WORK_ALLOWANCE};
    LIST_INSERT_HEAD(&grammar->matchers, matcher, link);
    return matcher;
}

void matcher_free(Matcher *matcher) {
    measure(matcher->grammar);
    LIST_REMOVE(matcher, link);
    free(matcher);
}

MatchStatus matcher_status(Matcher *matcher) {
    Expressions *all = &matcher->grammar->all;
    int64_t before = all->work;
    EdgeRange edges = edges_of(all, matcher->state);
    matcher->allowance -= all->work - before;
    if (edges.first == edges.end) {
        return MATCH_ENDED;
    }
    if (matcher->allowance < -GRAMMAR_WORK_ALLOWANCE) {
        return MATCH_EXHAUSTED;
    }
    return all->terms[matcher->state].matches_empty ? MATCH_MAY_END : MATCH_UNFINISHED;
}

void matcher_mask(Matcher *matcher, uint32_t *mask) {
    Grammar *grammar = matcher->grammar;
    if (measure(grammar) > grammar->most_bytes) {
        forget(grammar);
    }
    int64_t work_limit = grammar->all.work + matcher->allowance;
    masks_find(&grammar->masks, matcher->state, work_limit, mask);
    matcher->allowance = work_limit - grammar->all.work;
}

bool matcher_advance(Matcher *matcher, int32_t token) {
    Expressions *all = &matcher->grammar->all;
    const Tokenizer *tokenizer = matcher->grammar->masks.walk.lexicon->tokenizer;
    Slice bytes = tokenizer_token_bytes(tokenizer, token, false);
    int64_t before = all->work;
    Expression next = tokenizer_is_special(tokenizer, token)
                          ? edges_follow(all, matcher->state, EXPRESSION_FIRST_TOKEN + token)
                          : edges_follow_text(all, matcher->state, bytes);
    int64_t earned = GRAMMAR_WORK_PER_TOKEN - (all->work - before);
    matcher->allowance = MIN(matcher->allowance + earned, GRAMMAR_WORK_ALLOWANCE);
    if (next == EXPRESSION_NOTHING || bytes.length == 0) {
        return false;
    }
    matcher->state = next;
    return true;
}
