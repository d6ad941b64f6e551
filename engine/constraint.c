#include "engine/constraint.h"

static bool is_empty(const uint32_t *mask, int32_t vocabulary) {
    for (size_t i = 0; i < STEP_MASK_WORDS(vocabulary); i++) {
        if (mask[i] != 0) {
            return false;
        }
    }
    return true;
}

void constraint_mask(const Generation *generation, int32_t vocabulary, uint32_t *mask) {
    Matcher *matcher = generation->matcher;
    bool is_too_soon = generation->usage.output_tokens < generation->min_tokens;
    bool may_end = matcher_status(matcher) == MATCH_MAY_END;
    matcher_mask(matcher, mask);
    for (int32_t i = 0; i < generation->stop_token_count; i++) {
        int32_t token = generation->stop_tokens[i];
        if (is_too_soon) {
            lexicon_forbid(mask, token);
        } else if (may_end) {
            lexicon_allow(mask, token);
        }
    }
    if (is_too_soon && is_empty(mask, vocabulary)) {
        matcher_mask(matcher, mask);
    }
}

Finish constraint_advance(Generation *generation, int32_t token) {
    if (!matcher_advance(generation->matcher, token)) {
        return FINISH_LENGTH; // Only a faulty device chooses outside its mask.
    }
    MatchStatus status = matcher_status(generation->matcher);
    return status == MATCH_ENDED       ? FINISH_STOP
           : status == MATCH_EXHAUSTED ? FINISH_LENGTH
                                       : FINISH_NONE;
}
