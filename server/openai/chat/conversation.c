#include "server/openai/chat/conversation.h"

#include <ctype.h>
#include <string.h>

#include "server/openai/body.h"
#include "server/openai/chat/call_writer.h"
#include "server/openai/chat/content.h"
#include "server/openai/chat/messages.h"
#include "server/openai/chat/scan.h"

// Follows a message that is to be continued, to show where the template puts its end. Some
// templates look for this very word, which is transformers'.
#define CONTINUATION_TAG "CONTINUE_FINAL_MESSAGE_TAG"

static Status read_own_variables(const json_t *body, json_t *variables, ApiError *error) {
    json_t *documents = field_get(body, "documents");
    if (documents != NULL && !json_is_array(documents)) {
        return api_error_invalid(error, "documents", "must be a list");
    }
    if (json_array_size(documents) > 0) {
        json_object_set(variables, "documents", documents);
    }
    Slice effort = {0};
    TRY(body_string(body, "reasoning_effort", &effort, error));
    if (effort.length > 0) {
        json_object_set(variables, "reasoning_effort", field_get(body, "reasoning_effort"));
        json_object_set_new(variables, "enable_thinking",
                            json_boolean(!slice_equal(effort, slice_of("none"))));
    }
    json_t *own = field_get(body, "chat_template_kwargs");
    if (own != NULL && json_object_update(variables, own) != 0) {
        return api_error_invalid(error, "chat_template_kwargs", "must be an object");
    }
    return STATUS_OK;
}

static Status read_ending(const json_t *body, json_t *variables, bool *continues, ApiError *error) {
    TRY(body_boolean(body, "continue_final_message", continues, error));
    bool opens_turn = !*continues;
    TRY(body_boolean(body, "add_generation_prompt", &opens_turn, error));
    if (*continues && opens_turn) {
        return api_error_invalid(error, "continue_final_message",
                                 "cannot be true if add_generation_prompt is");
    }
    json_object_set_new(variables, "add_generation_prompt", json_boolean(opens_turn));
    return STATUS_OK;
}

// Just past the last `marker`, or 0.
static size_t find_last(Slice text, const char *marker) {
    Slice rest = text;
    size_t end = 0;
    for (size_t offset; scan_find(rest, marker, &offset) == SCAN_WHOLE;) {
        scan_take(&rest, offset + strlen(marker));
        end = text.length - rest.length;
    }
    return end;
}

static Slice without_last_space(Slice text) {
    while (text.length > 0 && isspace((unsigned char)text.data[text.length - 1])) {
        text.length--;
    }
    return text;
}

static bool ends_with(Slice text, const char *marker) {
    size_t length = strlen(marker);
    return text.length >= length && memcmp(text.data + text.length - length, marker, length) == 0;
}

static Status render_new_turn(const ChatTemplate *chat_template, const json_t *variables,
                              MarkedText *text, TurnForm *form, Error *error) {
    TRY(chat_template_render(chat_template, variables, text, error));
    if (form->reasoning != NULL) {
        Slice prompt = without_last_space(bytes_slice(&text->bytes));
        form->starts_in_reasoning = ends_with(prompt, form->reasoning->opening);
        form->reasoning = ends_with(prompt, form->reasoning->closing) ? NULL : form->reasoning;
    }
    return STATUS_OK;
}

static void tag_last_message(json_t *messages, TurnForm *form) {
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    Slice begun = field_slice(field_get(last, "content"));
    if (form->reasoning != NULL) {
        form->starts_in_reasoning =
            find_last(begun, form->reasoning->opening) > find_last(begun, form->reasoning->closing);
        form->reasoning = form->starts_in_reasoning ? form->reasoning : NULL;
    }
    Bytes tagged = {0};
    bytes_append(&tagged, begun.data, begun.length);
    bytes_format(&tagged, CONTINUATION_TAG " ");
    content_set(last, bytes_slice(&tagged));
    bytes_free(&tagged);
}

static Status render_open_turn(const ChatTemplate *chat_template, const json_t *variables,
                               MarkedText *text, Error *error) {
    TRY(chat_template_render(chat_template, variables, text, error));
    Slice rest = bytes_slice(&text->bytes);
    size_t end = find_last(rest, CONTINUATION_TAG);
    if (end == 0) {
        return error_set(error, STATUS_INVALID,
                         "the template leaves out the last one, so it cannot be continued");
    }
    Slice kept = scan_take(&rest, end);
    kept.length -= strlen(CONTINUATION_TAG);
    // A template that trimmed the tag's space would have trimmed the message's.
    marked_text_truncate(text, (scan_skip(&rest, " ") ? kept : without_last_space(kept)).length);
    return STATUS_OK;
}

static Status open_pictures(const ServedModel *model, json_t *messages, PictureList *pictures,
                            Error *error) {
    json_t *urls = json_array();
    content_split_all(messages, model->dialect.needs_parts, urls);
    Status status = pictures_open(model, urls, pictures, error);
    json_decref(urls);
    return status;
}

static Status encode(const ServedModel *model, const json_t *variables, TokenList *tokens,
                     PictureList *pictures, TurnForm *form, Error *error) {
    const EngineInfo *info = model->info;
    if (info->chat_template == NULL) {
        return error_set(error, STATUS_INVALID,
                         "the model has no chat template; the server needs --chat-template");
    }
    json_t *messages = field_get(variables, "messages");
    CallWriter writer = {0};
    if (model->dialect.calls_are_content && form->earlier_calls > 0) {
        writer = call_writer_create(model->dialect.calls);
        call_writer_write(&writer, messages);
    }
    if (form->continues) {
        tag_last_message(messages, form);
    }
    TRY(open_pictures(model, messages, pictures, error));
    MarkedText text = {0};
    Status status = form->continues
                        ? render_open_turn(info->chat_template, variables, &text, error)
                        : render_new_turn(info->chat_template, variables, &text, form, error);
    if (writer.syntax != NULL) {
        call_writer_restore_markup(&writer, &text);
    }
    if (status == STATUS_OK) {
        status = tokenizer_encode_marked(info->tokenizer, &text, tokens, error);
    }
    marked_text_free(&text);
    TRY(status);
    return pictures_place(info->tokenizer, pictures, tokens, error);
}

static Status read_and_encode(const ServedModel *model, const json_t *body, json_t *variables,
                              TokenList *tokens, PictureList *pictures, TurnForm *form,
                              ApiError *error) {
    TRY(read_own_variables(body, variables, error));
    TRY(read_ending(body, variables, &form->continues, error));
    if (form->tools.offered != NULL) {
        json_object_set(variables, "tools", form->tools.offered);
    }
    json_t *messages = json_array();
    json_object_set_new(variables, "messages", messages);
    Status status = messages_normalise(field_get(body, "messages"), &model->dialect, messages,
                                       &form->earlier_calls, &error->cause);
    if (status == STATUS_OK) {
        status = encode(model, variables, tokens, pictures, form, &error->cause);
    }
    return api_error_blame(error, "messages", status);
}

Status conversation_encode(const ServedModel *model, const json_t *body, TokenList *tokens,
                           PictureList *pictures, TurnForm *form, ApiError *error) {
    const Dialect *dialect = &model->dialect;
    *form = (TurnForm){.reasoning = dialect->reasoning};
    bool includes_reasoning = true;
    TRY(body_boolean(body, "include_reasoning", &includes_reasoning, error));
    form->hides_reasoning = !includes_reasoning;
    TRY(tools_read(body, &form->tools, error));
    form->calls = json_object_size(form->tools.callable) > 0 ? dialect->calls : NULL;

    json_t *variables = json_object();
    Status status = read_and_encode(model, body, variables, tokens, pictures, form, error);
    json_decref(variables);
    return status;
}
