#include "server/request/truncation.h"

#include <string.h>

#include "server/base/body.h"

Status truncation_read(const json_t *body, int32_t context, int32_t ceiling, Truncation *truncation,
                       ApiError *error) {
    const char *field = "truncate_prompt_tokens";
    if (field_get(body, field) == NULL) {
        return STATUS_OK;
    }
    int32_t most = 0;
    TRY(body_int32(body, field, -1, context, &most, error));
    if (most == 0) {
        return api_error_invalid(error, field, "would leave the prompt no tokens");
    }
    const json_t *side = field_get(body, "truncation_side");
    if (side != NULL && !field_is_text(side, "left") && !field_is_text(side, "right")) {
        return api_error_invalid(error, "truncation_side", "must be \"left\" or \"right\"");
    }
    int32_t room = ceiling >= 0 && ceiling < context ? ceiling : 1;
    *truncation =
        (Truncation){(size_t)(most > 0 ? most : context - room), field_is_text(side, "right")};
    return STATUS_OK;
}

// The empty text has only the tokens that are put before and after any.
static void measure_frame(const Tokenizer *framer, const TokenList *tokens, size_t most,
                          size_t *before, size_t *after) {
    TokenList frame = {0};
    tokenizer_encode(framer, slice_of(""), true, &frame, &(Error){0});
    if (frame.count <= most) {
        while (*before < frame.count && frame.ids[*before] == tokens->ids[*before]) {
            ++*before;
        }
        *after = frame.count - *before;
    }
    token_list_free(&frame);
}

bool truncation_apply(Truncation truncation, const Tokenizer *framer, TokenList *tokens) {
    size_t most = truncation.most;
    if (most == 0 || tokens->count <= most) {
        return false;
    }
    size_t before = 0;
    size_t after = 0;
    if (framer != NULL) {
        measure_frame(framer, tokens, most, &before, &after);
    }
    size_t head = truncation.cuts_end ? most - after : before;
    size_t tail = most - head;
    memmove(tokens->ids + head, tokens->ids + tokens->count - tail, tail * sizeof *tokens->ids);
    tokens->count = most;
    return true;
}
