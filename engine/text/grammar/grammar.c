#include "engine/text/grammar/grammar.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/masks.h"
#include "engine/text/grammar/sets.h"

struct Grammar {
    atomic_int references;
    atomic_size_t bytes;
    void (*on_idle)(void *keeper); // Or NULL.
    void *keeper;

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
    Bytes reply;
    MaskSearch search;
    int64_t search_work;
    bool has_mask;
    bool is_exhausted;
    LIST_ENTRY(Matcher) link;
};

static size_t measure(Grammar *grammar) {
    size_t bytes = expressions_bytes(&grammar->all) + grammar->masks.bytes;
    atomic_store_explicit(&grammar->bytes, bytes, memory_order_relaxed);
    return bytes;
}

static Status compile(Grammar *grammar, const TokenTrie *trie, const Rule *rule, Error *error) {
    TRY(compile_rule(&grammar->all, trie, rule, &grammar->start, error));
    EdgeRange edges = edges_of(&grammar->all, grammar->start);
    if (edges.first == edges.end) {
        return error_set(error, STATUS_INVALID,
                         "allows no text, or none that this model can write");
    }
    grammar->all.most_expansion_work = GRAMMAR_MAX_STATE_WORK;
    grammar->compiled_terms = grammar->all.term_count;
    grammar->compiled_edges = grammar->all.edges.count;
    grammar->most_bytes = measure(grammar) + GRAMMAR_MAX_LEARNT_BYTES;
    return STATUS_OK;
}

Status grammar_compile(const TokenTrie *trie, const Rule *rule, Grammar **grammar, Error *error) {
    Grammar *made = memory_allocate(1, sizeof *made);
    made->references = 1;
    expressions_init(&made->all, trie->usable_bytes);
    masks_init(&made->masks, trie, &made->all);
    Status status = compile(made, trie, rule, error);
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
    if (grammar == NULL) {
        return;
    }
    // Once it is released, another thread may free it.
    void (*on_idle)(void *) = grammar->on_idle;
    void *keeper = grammar->keeper;
    int holders = --grammar->references;
    if (holders == 1 && on_idle != NULL) {
        on_idle(keeper);
    } else if (holders == 0) {
        INVARIANT(LIST_EMPTY(&grammar->matchers));
        masks_forget(&grammar->masks);
        expressions_free(&grammar->all);
        free(grammar);
    }
}

void grammar_set_keeper(Grammar *grammar, void (*on_idle)(void *keeper), void *keeper) {
    grammar->on_idle = on_idle;
    grammar->keeper = keeper;
}

bool grammar_is_shared(const Grammar *grammar) {
    return grammar->references > 1;
}

size_t grammar_bytes(const Grammar *grammar) {
    return grammar->bytes;
}

// Keeps only what was compiled, and the states that matchers are in or have yet to traverse from.
static void forget(Grammar *grammar) {
    AUTO_FREE ExpressionList live = {0};
    Matcher *matcher;
    LIST_FOREACH(matcher, &grammar->matchers, link) {
        expression_list_append(&live, matcher->state);
        for (size_t i = 0; i < matcher->search.traversal.put_off.count; i++) {
            expression_list_append(&live, matcher->search.traversal.put_off.items[i].state);
        }
    }
    masks_forget(&grammar->masks);
    grammar->all.work += (int64_t)grammar->all.term_count;
    expressions_collect(&grammar->all, grammar->compiled_terms, grammar->compiled_edges, &live);
    const Expression *moved = live.items;
    LIST_FOREACH(matcher, &grammar->matchers, link) {
        matcher->state = *moved++;
        for (size_t i = 0; i < matcher->search.traversal.put_off.count; i++) {
            matcher->search.traversal.put_off.items[i].state = *moved++;
        }
    }
    grammar->most_bytes = measure(grammar) + GRAMMAR_MAX_LEARNT_BYTES;
}

Matcher *matcher_create(Grammar *grammar) {
    Matcher *matcher = memory_allocate(1, sizeof *matcher);
    *matcher = (Matcher){.grammar = grammar, .state = grammar->start};
    LIST_INSERT_HEAD(&grammar->matchers, matcher, link);
    return matcher;
}

Matcher *matcher_copy(const Matcher *matcher) {
    Matcher *copy = matcher_create(matcher->grammar);
    copy->state = matcher->state;
    copy->is_exhausted = matcher->is_exhausted;
    bytes_append(&copy->reply, matcher->reply.data, matcher->reply.length);
    return copy;
}

void matcher_free(Matcher *matcher) {
    measure(matcher->grammar);
    LIST_REMOVE(matcher, link);
    masks_end_search(&matcher->search);
    bytes_free(&matcher->reply);
    free(matcher);
}

MatchStatus matcher_status(Matcher *matcher) {
    const Term *term = &matcher->grammar->all.terms[matcher->state];
    if (matcher->is_exhausted) {
        return MATCH_EXHAUSTED;
    }
    if (!term->matches_empty) {
        return MATCH_UNFINISHED;
    }
    return matcher->state == EXPRESSION_EMPTY || term->edge_count == 0 ? MATCH_ENDED
                                                                       : MATCH_MAY_END;
}

// A state that was too costly may lack some edges, which no other reply must be left to find.
static void give_up(Matcher *matcher) {
    matcher->is_exhausted = true;
    masks_end_search(&matcher->search);
    forget(matcher->grammar);
}

bool matcher_has_ended(Matcher *matcher) {
    Expressions *all = &matcher->grammar->all;
    int64_t before = all->work;
    if (matcher_status(matcher) == MATCH_MAY_END) {
        edges_of(all, matcher->state);
    }
    if (all->work - before > GRAMMAR_MAX_STATE_WORK) {
        give_up(matcher);
    }
    return matcher_status(matcher) == MATCH_ENDED;
}

int64_t matcher_search(Matcher *matcher, int64_t work, uint32_t *mask) {
    Grammar *grammar = matcher->grammar;
    int64_t before = grammar->all.work;
    if (measure(grammar) > grammar->most_bytes) {
        forget(grammar);
    }
    matcher->has_mask = masks_search(&grammar->masks, &matcher->search, matcher->state,
                                     grammar->all.work + work, mask);
    matcher->search_work += grammar->all.work - before;
    if (matcher->search.traversal.is_hopeless || matcher->search_work > GRAMMAR_MAX_MASK_WORK) {
        give_up(matcher);
    } else if (matcher->has_mask) {
        masks_end_search(&matcher->search);
        // Only a set of sets can be left with no member to go on with.
        matcher->is_exhausted = matcher_status(matcher) == MATCH_UNFINISHED &&
                                token_trie_allows_none(mask, grammar->masks.trie->mask_words);
    }
    return grammar->all.work - before;
}

bool matcher_has_mask(const Matcher *matcher) {
    return matcher->has_mask || matcher->is_exhausted;
}

void matcher_mask(Matcher *matcher, uint32_t *mask) {
    matcher->search_work = 0;
    do {
        matcher_search(matcher, GRAMMAR_MAX_STATE_WORK, mask);
    } while (!matcher_has_mask(matcher));
}

bool matcher_advance(Matcher *matcher, int32_t token) {
    Expressions *all = &matcher->grammar->all;
    const Tokenizer *tokenizer = matcher->grammar->masks.trie->tokenizer;
    Slice text = tokenizer_is_special(tokenizer, token)
                     ? (Slice){0}
                     : tokenizer_token_bytes(tokenizer, token, false);
    int64_t before = all->work;
    Expression next = sets_follow_token(all, matcher->state, token, text, &matcher->reply);
    if (all->work - before > GRAMMAR_MAX_STATE_WORK) {
        give_up(matcher);
        return true;
    }
    if (next == EXPRESSION_NOTHING) {
        return false;
    }
    matcher->state = next;
    matcher->search_work = 0;
    matcher->has_mask = false;
    return true;
}
