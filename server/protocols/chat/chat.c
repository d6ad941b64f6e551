// OpenAI's chat completions: a conversation in, and the assistant's turn out.
#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/protocols/openai/envelope.h"
#include "server/protocols/openai/values.h"

static Status read_fields(const ServedModel *model, const json_t *body, Request *request,
                          ApiError *error) {
    bool wanted = false;
    int32_t top = 0;
    TRY(body_boolean(body, "logprobs", &wanted, error));
    TRY(body_int32(body, "top_logprobs", 0, STEP_MAX_TOP_LOGPROBS, &top, error));
    if (top > 0 && !wanted) {
        return api_error_invalid(error, "top_logprobs", "needs logprobs to be true");
    }
    request->top_logprobs = wanted ? top : -1;
    TRY(envelope_read_fields(body, request, error));
    return request_read_conversation(model, body, request, error);
}

static void add_logprobs(const Envelope *envelope, const OutputEvent *event, Bytes *out) {
    json_text_separate(out);
    openai_write_token_logprobs(envelope->tokenizer, envelope->request, event, out);
}

static void close_last_call(ChoiceDraft *draft) {
    if (draft->calls.length == 0 && draft->arguments.length > 0) { // Its name has been sent.
        bytes_format(&draft->calls, "{\"index\":%zu,\"function\":{", draft->call_count - 1);
    }
    if (draft->calls.length > 0) {
        json_text_literal(&draft->calls, "\"arguments\":");
        json_text_string(&draft->calls, bytes_slice(&draft->arguments));
        json_text_literal(&draft->calls, "}}");
        bytes_clear(&draft->arguments);
    }
}

static void begin_call(const Request *request, ChoiceDraft *draft, const OutputEvent *call) {
    Bytes *out = &draft->calls;
    close_last_call(draft);
    json_text_separate(out);
    json_text_literal(out, "{");
    if (request->stream) {
        bytes_format(out, "\"index\":%zu,", draft->call_count);
    }
    json_text_literal(out, "\"id\":");
    json_text_string(out, call->call_id);
    json_text_literal(out, ",\"type\":\"function\",\"function\":{\"name\":");
    json_text_string(out, call->text);
    json_text_literal(out, ",");
    draft->call_count++;
}

// A turn that is, or may yet be, only reasoning and calls has null for its content.
static bool lacks_content(const Request *request, const ChoiceDraft *draft) {
    bool may_have_more = request->turn.reasoning != NULL || request->turn.calls != NULL;
    bool has_more = draft->reasoning.length > 0 || draft->call_count > 0;
    return draft->text.length == 0 && (request->stream ? may_have_more : has_more);
}

static void write_message(const Request *request, ChoiceDraft *draft, Bytes *out) {
    json_text_literal(out, request->stream ? ",\"delta\":{" : ",\"message\":{");
    json_text_literal(out, draft->begun ? "\"content\":" : "\"role\":\"assistant\",\"content\":");
    if (lacks_content(request, draft)) {
        json_text_literal(out, "null");
    } else {
        json_text_string(out, bytes_slice(&draft->text));
    }
    if (draft->reasoning.length > 0 && !request->turn.hides_reasoning) {
        json_text_literal(out, ",\"reasoning_content\":");
        json_text_string(out, bytes_slice(&draft->reasoning));
        json_text_literal(out, ",\"reasoning\":");
        json_text_string(out, bytes_slice(&draft->reasoning));
    }
    close_last_call(draft);
    if (draft->calls.length > 0) {
        json_text_literal(out, ",\"tool_calls\":[");
        bytes_append(out, draft->calls.data, draft->calls.length);
        json_text_literal(out, "]");
    }
    json_text_literal(out, "}");
    bytes_clear(&draft->text);
    bytes_clear(&draft->reasoning);
    bytes_clear(&draft->calls);
}

static const ChoiceFormat format = {
    .whole_object = "chat.completion",
    .streamed_object = "chat.completion.chunk",
    .add_logprobs = add_logprobs,
    .begin_call = begin_call,
    .write = write_message,
    .logprob_keys = {",\"logprobs\":{\"content\":["},
};

static Status parse(ParseContext context, const json_t *body, Request *request, ApiError *error) {
    return request_read(context.model, body, read_fields, request, error);
}

static void *open_renderer(ReplyContext context) {
    return envelope_open(&format, context);
}

const Protocol chat_protocol = {
    .path = "/v1/chat/completions",
    .id_prefix = "chatcmpl-",
    .parse = parse,
    .write_error = openai_write_error,
    .open = open_renderer,
    .render = envelope_render,
    .size = envelope_size,
    .close = envelope_close,
};
