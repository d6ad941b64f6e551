#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/gbnf.h"
#include "engine/text/grammar/product.h"
#include "kernels/batch.h"

enum {
    LONGEST_SPELLING = 256,
    IDS_A_STEP = 16, // That can be looked at in one step of work.
};

// After `<[`.
static Status parse_ids(Scanner *scanner, int32_t vocabulary, CharacterSet *ids, Error *error) {
    do {
        int32_t low = 0;
        bool is_whole = scanner_take_number(scanner, 10, INT32_MAX, &low) > 0;
        int32_t high = low;
        if (is_whole && scanner_take(scanner, "-")) {
            is_whole = scanner_take_number(scanner, 10, INT32_MAX, &high) > 0;
        }
        if (!is_whole || low > high || high >= vocabulary) {
            return error_set(error, STATUS_INVALID, "token ids must be in order, from 0 to %d",
                             vocabulary - 1);
        }
        characters_add(ids, low, high);
    } while (scanner_take(scanner, ","));
    return scanner_take(scanner, "]>") ? STATUS_OK
                                       : error_set(error, STATUS_INVALID, "a '<[' is never closed");
}

static Status parse_spelling(Scanner *scanner, const Tokenizer *tokenizer, CharacterSet *ids,
                             Error *error) {
    const char *close =
        memchr(scanner->next, '>', MIN(scanner->end - scanner->next, LONGEST_SPELLING));
    if (close == NULL) {
        return error_set(error, STATUS_INVALID, "a '<' is never closed");
    }
    Slice spelling = {scanner->next, close + 1 - scanner->next};
    int32_t id = tokenizer_find(tokenizer, spelling);
    if (id < 0) {
        return error_set(error, STATUS_INVALID, "%.*s is not one token of this model",
                         (int)spelling.length, spelling.data);
    }
    scanner->next = close + 1;
    characters_add(ids, id, id);
    return STATUS_OK;
}

static void find_tokens(TokenSets *sets) {
    const TokenTrie *trie = sets->trie;
    sets->shown = memory_allocate(trie->mask_words, sizeof *sets->shown);
    for (int32_t i = 0, count = 1; i < count; i++) {
        const TrieNode *node = &trie->nodes[i];
        count += node->child_count;
        if (i > 0 && node->token >= 0) {
            token_trie_allow(sets->shown, node->token);
        }
    }
    sets->written = memory_copy(sets->shown, trie->mask_words, sizeof *sets->shown);
    for (size_t i = 0; i < trie->control_tokens.count; i++) {
        token_trie_allow(sets->written, trie->control_tokens.ids[i]);
    }
}

// Adds a symbol for each run of `ids` that `mask` has.
static void add_runs(TokenSets *sets, CharacterRange ids, const uint32_t *mask,
                     ExpressionList *runs) {
    int32_t last = MIN(ids.high, (int32_t)sets->trie->mask_words * 32 - 1);
    sets->all->work += MAX(last - ids.low, 0) / IDS_A_STEP;
    for (int32_t low = ids.low, end = low; low <= last; low = ++end) {
        while (end <= last && STEP_MASK_ALLOWS(mask, end)) {
            end++;
        }
        if (end > low) {
            expression_list_append(runs, expression_intern(sets->all, TERM_SYMBOLS,
                                                           EXPRESSION_FIRST_TOKEN + low,
                                                           EXPRESSION_FIRST_TOKEN + end - 1, true));
        }
    }
}

Status token_sets_parse(TokenSets *sets, Scanner *scanner, Expression *expression, Error *error) {
    const Tokenizer *tokenizer = sets->trie->tokenizer;
    if (sets->shown == NULL) {
        find_tokens(sets);
    }
    bool is_inverted = scanner_take(scanner, "!");
    AUTO_FREE CharacterSet ids = {0};
    Status status = scanner_take(scanner, "<[")
                        ? parse_ids(scanner, tokenizer_size(tokenizer), &ids, error)
                        : parse_spelling(scanner, tokenizer, &ids, error);
    if (is_inverted) {
        characters_invert(&ids);
    }
    AUTO_FREE ExpressionList runs = {0};
    for (size_t i = 0; i < ids.count && status == STATUS_OK; i++) {
        add_runs(sets, ids.items[i], is_inverted ? sets->shown : sets->written, &runs);
        status = error_wrap(error, product_check_work(sets->all, error), "the grammar");
    }
    *expression = expression_choice(sets->all, runs.items, runs.count);
    return status;
}

void token_sets_free(TokenSets *sets) {
    free(sets->shown);
    free(sets->written);
}
