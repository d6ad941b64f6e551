#include "engine/core/token_filter.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

typedef enum {
    REASONING_MAY_BEGIN,
    REASONING_GOES_ON,
    REASONING_IS_OVER, // Or it has no budget.
} ReasoningStage;

struct TokenFilter {
    const Tokenizer *tokenizer;
    size_t mask_words;
    uint32_t *allowed;
    int32_t *phrases;
    size_t phrase_ids;
    TokenList output;

    // Reasoning is followed by its text, since a marker may be spelt with any tokens.
    ReasoningBudget budget;
    ReasoningStage stage;
    Bytes text; // The last of it, which may begin a marker.
    int32_t reasoning_tokens;
    TokenList closing;
    size_t forced_count; // Of `closing`, the tokens that have just been chosen.
};

TokenFilter *token_filter_create(const TokenRules *rules, const EngineInfo *info,
                                 int32_t max_tokens) {
    const ReasoningBudget *budget = &rules->budget;
    bool has_budget = budget->closing != NULL && budget->tokens < max_tokens;
    if (rules->allowed == NULL && rules->phrases.count == 0 && !has_budget) {
        return NULL;
    }
    size_t words = STEP_MASK_WORDS(info->vocabulary);
    TokenFilter *filter = memory_allocate(1, sizeof *filter);
    *filter = (TokenFilter){
        .tokenizer = info->tokenizer,
        .mask_words = words,
        .allowed =
            rules->allowed != NULL ? memory_copy(rules->allowed, words, sizeof(uint32_t)) : NULL,
        .phrases = memory_copy(rules->phrases.ids, rules->phrases.count, sizeof(int32_t)),
        .phrase_ids = rules->phrases.count,
        .budget = *budget,
        .stage = !has_budget               ? REASONING_IS_OVER
                 : budget->opening != NULL ? REASONING_MAY_BEGIN
                                           : REASONING_GOES_ON,
    };
    if (has_budget) {
        tokenizer_encode(info->tokenizer, slice_of(budget->closing), false, &filter->closing,
                         &(Error){0});
    }
    return filter;
}

static TokenList copy_list(const TokenList *list) {
    return (TokenList){.ids = memory_copy(list->ids, list->count, sizeof *list->ids),
                       .count = list->count,
                       .capacity = list->count};
}

TokenFilter *token_filter_copy(const TokenFilter *filter) {
    TokenFilter *copy = memory_copy(filter, 1, sizeof *filter);
    if (filter->allowed != NULL) {
        copy->allowed = memory_copy(filter->allowed, filter->mask_words, sizeof *filter->allowed);
    }
    copy->phrases = memory_copy(filter->phrases, filter->phrase_ids, sizeof *filter->phrases);
    copy->output = copy_list(&filter->output);
    copy->closing = copy_list(&filter->closing);
    copy->text = (Bytes){0};
    bytes_append(&copy->text, filter->text.data, filter->text.length);
    return copy;
}

void token_filter_free(TokenFilter *filter) {
    if (filter != NULL) {
        free(filter->allowed);
        free(filter->phrases);
        token_list_free(&filter->output);
        bytes_free(&filter->text);
        token_list_free(&filter->closing);
        free(filter);
    }
}

// The token that closing the reasoning needs next, or -1 while the budget lasts.
static int32_t forced_token(const TokenFilter *filter) {
    bool is_spent =
        filter->stage == REASONING_GOES_ON && filter->reasoning_tokens >= filter->budget.tokens;
    int32_t token = is_spent && filter->forced_count < filter->closing.count
                        ? filter->closing.ids[filter->forced_count]
                        : -1;
    // A tokenizer may know tokens that its model cannot choose.
    return (size_t)token < 32 * filter->mask_words ? token : -1;
}

static bool output_ends_with(const TokenList *output, const int32_t *ids, size_t count) {
    return count == 0 || (count <= output->count && memcmp(output->ids + output->count - count, ids,
                                                           count * sizeof *ids) == 0);
}

static void forbid_phrases(const TokenFilter *filter, uint32_t *mask) {
    const int32_t *ids = filter->phrases;
    for (size_t first = 0, end = 0; end < filter->phrase_ids; end++) {
        if (ids[end] == ENGINE_PHRASE_END) {
            if (output_ends_with(&filter->output, ids + first, end - 1 - first)) {
                token_trie_forbid(mask, ids[end - 1]);
            }
            first = end + 1;
        }
    }
}

void token_filter_apply(const TokenFilter *filter, uint32_t *mask) {
    // A grammar may first need the rest of a character.
    int32_t forced = forced_token(filter);
    if (forced >= 0 && STEP_MASK_ALLOWS(mask, forced)) {
        memset(mask, 0, filter->mask_words * sizeof *mask);
        token_trie_allow(mask, forced);
        return;
    }
    for (size_t i = 0; filter->allowed != NULL && i < filter->mask_words; i++) {
        mask[i] &= filter->allowed[i];
    }
    forbid_phrases(filter, mask);
}

// Only white space may come before the opening marker.
static void look_for_opening(TokenFilter *filter) {
    Bytes *text = &filter->text;
    size_t space = 0;
    while (space < text->length && isspace((unsigned char)text->data[space])) {
        space++;
    }
    bytes_consume(text, space);
    Slice opening = slice_of(filter->budget.opening);
    if (slice_starts_with(bytes_slice(text), opening)) {
        bytes_consume(text, opening.length);
        filter->stage = REASONING_GOES_ON;
    } else if (!slice_starts_with(opening, bytes_slice(text))) {
        filter->stage = REASONING_IS_OVER;
    }
}

static void look_for_closing(TokenFilter *filter) {
    Bytes *text = &filter->text;
    Slice closing = slice_of(filter->budget.closing);
    if (memmem(text->data, text->length, closing.data, closing.length) != NULL) {
        filter->stage = REASONING_IS_OVER;
    }
    bytes_consume(text, text->length - MIN(text->length, closing.length));
}

void token_filter_advance(TokenFilter *filter, int32_t token) {
    if (filter->phrase_ids > 0) {
        token_list_append(&filter->output, token);
    }
    if (filter->stage == REASONING_IS_OVER) {
        return;
    }
    filter->forced_count = token == forced_token(filter) ? filter->forced_count + 1 : 0;
    filter->reasoning_tokens += filter->stage == REASONING_GOES_ON;
    Slice bytes = tokenizer_token_bytes(filter->tokenizer, token, false);
    bytes_append(&filter->text, bytes.data, bytes.length);
    if (filter->stage == REASONING_MAY_BEGIN) {
        look_for_opening(filter);
    }
    if (filter->stage == REASONING_GOES_ON) {
        look_for_closing(filter);
    }
}
