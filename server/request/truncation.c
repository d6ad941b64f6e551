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

bool truncation_apply(Truncation truncation, const Tokenizer *framer, TokenList *tokens) {
    size_t most = truncation.most;
    if (most == 0 || tokens->count <= most) {
        return false;
    }
    FrameSizes frame = framer != NULL ? tokenizer_frame_sizes(framer) : (FrameSizes){0};
    frame = frame.before + frame.after <= most ? frame : (FrameSizes){0};
    size_t head = truncation.cuts_end ? most - frame.after : frame.before;
    size_t tail = most - head;
    memmove(tokens->ids + head, tokens->ids + tokens->count - tail, tail * sizeof *tokens->ids);
    tokens->count = most;
    return true;
}
