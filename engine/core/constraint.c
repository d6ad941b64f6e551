#include "engine/core/constraint.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"

enum {
    FILTER_WORK = 100, // For a mask with no grammar, in the units of a search.
};

static void ban_stop_tokens(const Generation *generation, int32_t vocabulary, uint32_t *mask) {
    int32_t banned[GENERATION_MAX_STOP_TOKENS];
    int32_t count = 0;
    for (int32_t i = 0; i < generation->stop_token_count; i++) {
        if (STEP_MASK_ALLOWS(mask, generation->stop_tokens[i])) {
            banned[count++] = generation->stop_tokens[i];
            token_trie_forbid(mask, generation->stop_tokens[i]);
        }
    }
    if (token_trie_allows_none(mask, STEP_MASK_WORDS(vocabulary))) {
        while (count > 0) {
            token_trie_allow(mask, banned[--count]);
        }
    }
}

static void finish_mask(const Generation *generation, int32_t vocabulary, uint32_t *mask) {
    Matcher *matcher = generation->constraint.matcher;
    bool may_stop = generation->usage.output_tokens >= generation->min_tokens;
    if (may_stop && matcher != NULL && matcher_status(matcher) == MATCH_MAY_END) {
        for (int32_t i = 0; i < generation->stop_token_count; i++) {
            token_trie_allow(mask, generation->stop_tokens[i]);
        }
    }
    if (generation->filter != NULL) {
        token_filter_apply(generation->filter, mask);
    }
    if (!may_stop) {
        ban_stop_tokens(generation, vocabulary, mask);
    }
}

static void allow_all(int32_t vocabulary, uint32_t *mask) {
    size_t words = STEP_MASK_WORDS(vocabulary);
    memset(mask, 0xFF, words * sizeof *mask);
    mask[words - 1] >>= 32 * words - (size_t)vocabulary;
}

bool constraint_applies(const Generation *generation) {
    return generation->grammar != NULL || generation->filter != NULL;
}

bool constraint_has_mask(const Generation *generation) {
    const MaskState *constraint = &generation->constraint;
    return constraint->matcher != NULL ? matcher_has_mask(constraint->matcher)
                                       : constraint->work > 0;
}

int64_t constraint_search(Generation *generation, int32_t vocabulary, int64_t work) {
    MaskState *constraint = &generation->constraint;
    if (constraint->mask == NULL) {
        constraint->mask = memory_allocate(STEP_MASK_WORDS(vocabulary), sizeof *constraint->mask);
    }
    int64_t spent = FILTER_WORK;
    if (constraint->matcher != NULL) {
        spent = matcher_search(constraint->matcher, work, constraint->mask);
    } else {
        allow_all(vocabulary, constraint->mask);
    }
    constraint->work += spent;
    if (constraint_has_mask(generation)) {
        finish_mask(generation, vocabulary, constraint->mask);
    }
    return spent;
}

Finish constraint_dead_end(Generation *generation, int32_t vocabulary) {
    const MaskState *constraint = &generation->constraint;
    MatchStatus status =
        constraint->matcher != NULL ? matcher_status(constraint->matcher) : MATCH_UNFINISHED;
    if (status == MATCH_EXHAUSTED || status == MATCH_ENDED) {
        return status == MATCH_ENDED ? FINISH_STOP : FINISH_FAILED;
    }
    if (generation->filter == NULL || !constraint_has_mask(generation) ||
        !token_trie_allows_none(constraint->mask, STEP_MASK_WORDS(vocabulary))) {
        return FINISH_NONE;
    }
    return status == MATCH_MAY_END ? FINISH_STOP : FINISH_LENGTH;
}

Finish constraint_advance(Generation *generation, int32_t token, bool is_last) {
    MaskState *constraint = &generation->constraint;
    constraint->work = 0;
    if (generation->filter != NULL) {
        token_filter_advance(generation->filter, token);
    }
    if (constraint->matcher == NULL) {
        return FINISH_NONE;
    }
    if (!matcher_advance(constraint->matcher, token)) {
        return FINISH_LENGTH; // Only a faulty device chooses outside its mask.
    }
    bool has_ended = is_last ? matcher_has_ended(constraint->matcher)
                             : matcher_status(constraint->matcher) == MATCH_ENDED;
    return has_ended ? FINISH_STOP : FINISH_NONE;
}

void constraint_free(MaskState *constraint) {
    if (constraint->matcher != NULL) {
        matcher_free(constraint->matcher);
    }
    free(constraint->mask);
    *constraint = (MaskState){0};
}
