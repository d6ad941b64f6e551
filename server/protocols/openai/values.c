#include "server/protocols/openai/values.h"

#include <math.h>

#include "server/base/json_text.h"

static const char *type_of(int status) {
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 429:
        return "rate_limit_error";
    default:
        return status >= 500 ? "server_error" : "invalid_request_error";
    }
}

void openai_write_error(const ApiError *error, Bytes *out) {
    json_text_literal(out, "{\"error\":{\"message\":");
    json_text_string(out, slice_of(error->cause.message));
    bytes_format(out, ",\"type\":\"%s\",\"param\":", type_of(error->status));
    json_text_value(out, json_pack("s?", error->param));
    json_text_literal(out, ",\"code\":");
    json_text_value(out, json_pack("s?", error->code));
    json_text_literal(out, "}}");
}

// A token that is not whole characters is spelt "bytes:\xe2\x82", as OpenAI does. With U+FFFD,
// different tokens would share one key.
void openai_write_spelling(Bytes *out, Slice token) {
    json_t *spelling = json_stringn(token.data, token.length);
    if (spelling != NULL) {
        json_text_value(out, spelling);
        return;
    }
    json_text_literal(out, "\"bytes:");
    for (size_t i = 0; i < token.length; i++) {
        bytes_format(out, "\\\\x%02x", (uint8_t)token.data[i]);
    }
    json_text_literal(out, "\"");
}

void openai_write_token(const Tokenizer *tokenizer, const Request *request, int32_t token,
                        Bytes *out) {
    if (request->spells_ids) {
        bytes_format(out, "\"token_id:%d\"", token);
    } else {
        openai_write_spelling(out, tokenizer_token_bytes(tokenizer, token, false));
    }
}

// Nine digits tell any two floats apart. fmaxf also turns NaN, which JSON lacks, into the floor.
void openai_write_logprob(Bytes *out, float logprob) {
    bytes_format(out, "%#.9g", (double)fmaxf(logprob, STEP_LOGPROB_FLOOR));
}

// Leaves the object open.
static void write_entry(const Tokenizer *tokenizer, const Request *request, TokenLogprob entry,
                        Bytes *out) {
    Slice token = tokenizer_token_bytes(tokenizer, entry.token, false);
    json_text_literal(out, "{\"token\":");
    openai_write_token(tokenizer, request, entry.token, out);
    json_text_literal(out, ",\"logprob\":");
    openai_write_logprob(out, entry.logprob);
    json_text_literal(out, ",\"bytes\":[");
    for (size_t i = 0; i < token.length; i++) {
        bytes_format(out, "%s%d", i > 0 ? "," : "", (uint8_t)token.data[i]);
    }
    json_text_literal(out, "]");
}

void openai_write_token_logprobs(const Tokenizer *tokenizer, const Request *request,
                                 const OutputEvent *event, Bytes *out) {
    write_entry(tokenizer, request, event->token, out);
    json_text_literal(out, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < request->top_logprobs; i++) {
        json_text_literal(out, i > 0 ? "," : "");
        write_entry(tokenizer, request, event->top[i], out);
        json_text_literal(out, "}");
    }
    json_text_literal(out, "]}");
}
