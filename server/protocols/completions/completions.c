// OpenAI's completions: text or token ids in, and text out.
#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/protocols/completions/infill.h"
#include "server/protocols/openai/envelope.h"
#include "server/protocols/openai/values.h"
#include "server/request/prompt.h"

enum {
    DEFAULT_COMPLETION_TOKENS = 16,
};

static Status read_prompt(const EngineInfo *info, const json_t *body, const json_t *value,
                          Request *request, Prompt *prompt, ApiError *error) {
    if (request_has_suffix(body)) {
        return infill_encode(info, body, value, request, &prompt->tokens, error);
    }
    TRY(prompt_encode(info, body, value, &prompt->tokens, error));
    bool is_text = json_is_string(value);
    bool is_framed = is_text && !json_is_false(field_get(body, "add_special_tokens"));
    bool is_cut =
        truncation_apply(request->truncation, is_framed ? info->tokenizer : NULL, &prompt->tokens);
    // A prompt that comes back as ids is echoed only in the logprobs.
    bool is_echoed = request->echo && !request->returns_token_ids;
    if (is_echoed && is_text && !is_cut) {
        bytes_append(&prompt->echo, json_string_value(value), json_string_length(value));
    } else if (is_echoed) {
        prompt_decode(info->tokenizer, &prompt->tokens, &prompt->echo);
    }
    return STATUS_OK;
}

// A completion makes no calls.
static Status refuse_required_call(const json_t *body, ApiError *error) {
    const json_t *choice = field_get(body, "tool_choice");
    return choice == NULL || field_is_text(choice, "none") || field_is_text(choice, "auto")
               ? STATUS_OK
               : api_error_unsupported(error, "tool_choice", "is only for /v1/chat/completions");
}

static Status read_fields(const ServedModel *model, const json_t *body, Request *request,
                          ApiError *error) {
    const json_t *logprobs = field_get(body, "logprobs");
    request->top_logprobs = json_is_true(logprobs) ? 0 : -1;
    if (!json_is_boolean(logprobs)) {
        TRY(body_int32(body, "logprobs", 0, STEP_MAX_TOP_LOGPROBS, &request->top_logprobs, error));
    }
    TRY(envelope_read_fields(body, request, error));
    request->prompt_field = "prompt";
    const json_t *field = field_get(body, "prompt");
    const json_t *first = json_array_get(field, 0);
    bool several = json_is_string(first) || json_is_array(first);
    TRY(request_add_prompts(model, body, several ? json_array_size(field) : 1, request, error));
    for (size_t i = 0; i < request->prompt_count; i++) {
        Prompt *prompt = &request->prompts[i];
        const json_t *value = several ? json_array_get(field, i) : field;
        TRY(read_prompt(model->info, body, value, request, prompt, error));
        TRY(request_fit_prompt(model, request, DEFAULT_COMPLETION_TOKENS, prompt, error));
    }
    TRY(request_check_totals(request, error));
    return refuse_required_call(body, error);
}

static bool are_spelt_alike(const Envelope *envelope, int32_t one, int32_t other) {
    return envelope->request->spells_ids
               ? one == other
               : slice_equal(tokenizer_token_bytes(envelope->tokenizer, one, false),
                             tokenizer_token_bytes(envelope->tokenizer, other, false));
}

// The likeliest tokens, and then the chosen one. Of those spelt alike, the first keeps the key.
static void write_top_object(const Envelope *envelope, const OutputEvent *event, Bytes *out) {
    int32_t count = envelope->request->top_logprobs;
    int32_t keys[STEP_MAX_TOP_LOGPROBS + 1];
    json_text_literal(out, "{");
    for (int32_t i = 0; i <= count; i++) {
        TokenLogprob entry = i < count ? event->top[i] : event->token;
        keys[i] = entry.token;
        int32_t first = 0;
        while (!are_spelt_alike(envelope, keys[first], keys[i])) {
            first++;
        }
        if (first == i) {
            json_text_literal(out, i > 0 ? "," : "");
            openai_write_token(envelope->tokenizer, envelope->request, keys[i], out);
            json_text_literal(out, ":");
            openai_write_logprob(out, entry.logprob);
        }
    }
    json_text_literal(out, "}");
}

static void add_logprobs(const Envelope *envelope, const OutputEvent *event, Bytes *lists) {
    enum {
        TOKENS,
        VALUES,
        TOPS,
        OFFSETS
    };
    for (int list = TOKENS; list <= OFFSETS; list++) {
        json_text_separate(&lists[list]);
    }
    openai_write_token(envelope->tokenizer, envelope->request, event->token.token, &lists[TOKENS]);
    json_text_count(&lists[OFFSETS], event->offset);
    if (!event->is_scored) {
        json_text_literal(&lists[VALUES], "null");
        json_text_literal(&lists[TOPS], "null");
    } else {
        openai_write_logprob(&lists[VALUES], event->token.logprob);
        write_top_object(envelope, event, &lists[TOPS]);
    }
}

static void write_text(const Request *request, ChoiceDraft *draft, Bytes *out) {
    (void)request;
    json_text_literal(out, ",\"text\":");
    json_text_string(out, bytes_slice(&draft->text));
    bytes_clear(&draft->text);
}

static const ChoiceFormat format = {
    .whole_object = "text_completion",
    .streamed_object = "text_completion",
    .add_logprobs = add_logprobs,
    .write = write_text,
    .holds_prompt = true,
    .logprob_keys = {",\"logprobs\":{\"tokens\":[", "],\"token_logprobs\":[",
                     "],\"top_logprobs\":[", "],\"text_offset\":["},
};

static Status parse(ParseContext context, const json_t *body, Request *request, ApiError *error) {
    return request_read(context.model, body, read_fields, request, error);
}

static void *open_renderer(ReplyContext context) {
    return envelope_open(&format, context);
}

const Protocol completions_protocol = {
    .path = "/v1/completions",
    .id_prefix = "cmpl-",
    .parse = parse,
    .write_error = openai_write_error,
    .open = open_renderer,
    .render = envelope_render,
    .size = envelope_size,
    .close = envelope_close,
};
