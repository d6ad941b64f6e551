// OpenAI's Responses: items in, and items out. The body is translated to the chat form.
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/protocols/openai/values.h"
#include "server/protocols/responses/history.h"
#include "server/protocols/responses/items.h"
#include "server/protocols/responses/renderer.h"
#include "server/protocols/translation.h"

// Each is new, and the parser's to release.
typedef struct {
    json_t *chat;    // The body in the chat form. Fields that the two forms share stay as they are.
    json_t *earlier; // Items, from the store.
    json_t *own;     // Items, from `input`.
    Toolbox toolbox;
} TranslatedBody;

// Fields.

static Status check_fields(const json_t *body, ApiError *error) {
    static const char *const refused[] = {"background", "conversation", "prompt", "echo"};
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        const json_t *value = field_get(body, refused[i]);
        if (value != NULL && !json_is_false(value)) {
            return api_error_unsupported(error, refused[i], "is not supported on /v1/responses");
        }
    }
    static const char *const objects[] = {"metadata", "reasoning", "text"};
    for (size_t i = 0; i < COUNT_OF(objects); i++) {
        const json_t *value = field_get(body, objects[i]);
        if (value != NULL && !json_is_object(value)) {
            return api_error_invalid(error, objects[i], "must be an object");
        }
    }
    TRY(body_boolean(body, "store", &(bool){0}, error));
    TRY(body_string(body, "instructions", &(Slice){0}, error));
    TRY(body_string(field_get(body, "reasoning"), "effort", &(Slice){0}, error));
    return body_capped_int32(body, "max_output_tokens", 0, &(int32_t){0}, error);
}

static Status translate(ParseContext context, const json_t *body, TranslatedBody *translated,
                        ApiError *error) {
    json_t *chat = translated->chat;
    Toolbox *toolbox = &translated->toolbox;
    Error *cause = &error->cause;
    TRY(check_fields(body, error));
    // A value that is absent sets nothing.
    json_object_set(chat, "max_completion_tokens", field_get(body, "max_output_tokens"));
    json_object_set(chat, "response_format", field_get(field_get(body, "text"), "format"));
    json_t *instructions = field_get(body, "instructions");
    json_object_set_new(chat, "messages",
                        json_string_length(instructions) > 0
                            ? json_pack("[{ss sO}]", "role", "system", "content", instructions)
                            : json_array());
    json_object_set(chat, "tools", toolbox->functions);
    TRY(api_error_blame(error, "tools", toolbox_add(toolbox, field_get(body, "tools"), cause)));
    TRY(history_gather(context, body, translated->earlier, translated->own, error));
    Status status = items_translate(translated->earlier, translated->own, toolbox, chat, cause);
    TRY(api_error_blame(error, "input", status));
    json_t *choice = NULL;
    status = toolbox_choose(toolbox, body, &choice, cause);
    json_object_set_new(chat, "tool_choice", choice);
    return api_error_blame(error, "tool_choice", status);
}

static Status read_fields(const ServedModel *model, const json_t *chat, Request *request,
                          ApiError *error) {
    const json_t *include = field_get(chat, "include");
    int32_t top = 0;
    TRY(body_int32(chat, "top_logprobs", 0, STEP_MAX_TOP_LOGPROBS, &top, error));
    if (include != NULL && !json_is_array(include)) {
        return api_error_invalid(error, "include", "must be a list");
    }
    bool wants_logprobs = top > 0;
    for (size_t i = 0; i < json_array_size(include); i++) {
        wants_logprobs |= field_is_text(json_array_get(include, i), "message.output_text.logprobs");
    }
    request->top_logprobs = wants_logprobs ? top : -1;
    TRY(request_read_conversation(model, chat, request, error));
    return request->choice_count == 1
               ? STATUS_OK
               : api_error_unsupported(error, "n", "must be 1 on /v1/responses");
}

// The client is told of faults, now or when its schema is compiled, under the names that it used.
static Status read_chat(const ServedModel *model, const json_t *chat, Request *request,
                        ApiError *error) {
    bool has_format = field_get(field_get(chat, "text"), "format") != NULL;
    const char *format = has_format ? "text.format" : "response_format";
    Status status = request_read(model, chat, read_fields, request, error);
    if (status != STATUS_OK) {
        translation_reblame(error, "messages", "input");
        translation_reblame(error, "response_format", format);
    } else if (strcmp(request->rule_field, "response_format") == 0) {
        request->rule_field = format;
    }
    request->prompt_field = "input";
    return status;
}

// Notes.

// Takes `fallback`.
static void write_given(const json_t *body, const char *name, json_t *fallback, Bytes *out) {
    json_t *given = field_get(body, name);
    bytes_format(out, "\"%s\":", name);
    json_text_value(out, json_incref(given != NULL ? given : fallback));
    json_text_literal(out, ",");
    json_decref(fallback);
}

static void write_settings(const ServedModel *model, const json_t *body, const Request *request,
                           Bytes *out) {
    write_given(body, "model", json_string(model->name), out);
    write_given(body, "instructions", json_null(), out);
    write_given(body, "max_output_tokens", json_null(), out);
    write_given(body, "metadata", json_object(), out);
    write_given(body, "parallel_tool_calls", json_true(), out);
    write_given(body, "previous_response_id", json_null(), out);
    write_given(body, "reasoning", json_null(), out);
    write_given(body, "text", json_pack("{s{ss}}", "format", "type", "text"), out);
    write_given(body, "tool_choice", json_string("auto"), out);
    // A hosted tool was not offered, and its settings may hold a secret.
    json_t *tools = json_array();
    size_t index;
    json_t *tool;
    json_array_foreach(field_get(body, "tools"), index, tool) {
        if (!toolbox_is_hosted(tool)) {
            json_array_append(tools, tool);
        }
    }
    write_given(NULL, "tools", tools, out);
    bytes_format(out, "\"temperature\":%g,\"top_p\":%g,\"truncation\":\"disabled\",",
                 (double)request->sampling.temperature, (double)request->sampling.top_p);
}

static void free_notes(void *state) {
    ResponseNotes *notes = state;
    json_decref(notes->origins);
    bytes_free(&notes->settings);
    bytes_free(&notes->previous);
    bytes_free(&notes->input);
    free(notes);
}

static ResponseNotes *take_notes(ParseContext context, const json_t *body,
                                 const TranslatedBody *translated, const Request *request) {
    ResponseNotes *notes = memory_allocate(1, sizeof *notes);
    *notes = (ResponseNotes){context, json_incref(translated->toolbox.origins),
                             .is_stored = !json_is_false(field_get(body, "store"))};
    write_settings(context.model, body, request, &notes->settings);
    if (notes->is_stored) {
        Slice previous = field_slice(field_get(body, "previous_response_id"));
        bytes_append(&notes->previous, previous.data, previous.length);
        for (size_t i = 0; i < json_array_size(translated->own); i++) {
            json_text_separate(&notes->input);
            json_text_value(&notes->input, json_incref(json_array_get(translated->own, i)));
        }
    }
    return notes;
}

static Status parse(ParseContext context, const json_t *body, Request *request, ApiError *error) {
    TranslatedBody translated = {json_copy((json_t *)body), json_array(), json_array(),
                                 toolbox_create()};
    Status status = translate(context, body, &translated, error);
    if (status == STATUS_OK) {
        status = read_chat(context.model, translated.chat, request, error);
    }
    if (status == STATUS_OK) {
        request->notes = take_notes(context, body, &translated, request);
        request->free_notes = free_notes;
    }
    json_decref(translated.chat);
    json_decref(translated.earlier);
    json_decref(translated.own);
    toolbox_free(&translated.toolbox);
    return status;
}

const Protocol responses_protocol = {
    .path = "/v1/responses",
    .id_prefix = RESPONSE_ID_PREFIX,
    .parse = parse,
    .write_error = openai_write_error,
    .open = response_renderer_open,
    .render = response_renderer_render,
    .size = response_renderer_size,
    .close = response_renderer_close,
};
