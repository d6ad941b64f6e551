#include "server/chat/conversation.h"

#include <string.h>

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/chat/content.h"
#include "server/chat/messages.h"
#include "server/chat/scan.h"

// Follows a message that is to be continued, to show where the template puts its end. Some
// templates look for this very word, which is transformers'.
#define CONTINUATION_TAG "CONTINUE_FINAL_MESSAGE_TAG"

// Ollama and SGLang have spellings of their own, over which OpenAI's prevails.
static void read_thinking(const json_t *body, Efforts known, json_t *variables) {
    const json_t *reasoning = field_get(body, "reasoning");
    json_t *switches[] = {field_get(body, "think"), field_get(reasoning, "enabled"),
                          field_get(reasoning, "effort"), field_get(body, "reasoning_effort")};
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        effort_set(variables, switches[i], known);
    }
}

static Status read_own_variables(const Dialect *dialect, const json_t *body, json_t *variables,
                                 ApiError *error) {
    json_t *documents = field_get(body, "documents");
    if (documents != NULL && !json_is_array(documents)) {
        return api_error_invalid(error, "documents", "must be a list");
    }
    if (json_array_size(documents) > 0) {
        json_object_set(variables, "documents", documents);
    }
    TRY(body_string(body, "reasoning_effort", &(Slice){0}, error));
    read_thinking(body, dialect->efforts, variables);
    json_t *own = field_get(body, "chat_template_kwargs");
    if (own != NULL && json_object_update(variables, own) != 0) {
        return api_error_invalid(error, "chat_template_kwargs", "must be an object");
    }
    return STATUS_OK;
}

// DeepSeek's, Granite's and Kimi's templates have another name for the switch.
static void spell_thinking(json_t *variables) {
    if (field_get(variables, "thinking") == NULL) {
        json_object_set(variables, "thinking", field_get(variables, "enable_thinking"));
    }
}

// The request's switch prevails over the operator's, whichever name that has.
static void add_defaults(const json_t *defaults, json_t *variables) {
    spell_thinking(variables);
    json_object_update_missing_new(variables, json_deep_copy(defaults));
    spell_thinking(variables);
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

static void pass_reasoning(TurnForm *form) {
    form->has_reasoned = true;
    form->reasoning = form->reasoning->recurs ? form->reasoning : NULL;
}

static Status render_new_turn(const ChatTemplate *chat_template, const json_t *variables,
                              MarkedText *text, TurnForm *form, Error *error) {
    TRY(chat_template_render(chat_template, variables, text, error));
    if (form->reasoning != NULL) {
        Slice prompt = scan_without_last_space(bytes_slice(&text->bytes));
        form->starts_in_reasoning = scan_ends_with(prompt, form->reasoning->opening);
        if (scan_ends_with(prompt, form->reasoning->closing)) {
            pass_reasoning(form);
        }
    }
    return STATUS_OK;
}

static void tag_last_message(json_t *messages, TurnForm *form) {
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    Slice begun = content_get(last);
    if (form->reasoning != NULL) {
        form->starts_in_reasoning =
            find_last(begun, form->reasoning->opening) > find_last(begun, form->reasoning->closing);
        if (!form->starts_in_reasoning) {
            pass_reasoning(form);
        }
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
    marked_text_truncate(text,
                         (scan_skip(&rest, " ") ? kept : scan_without_last_space(kept)).length);
    return STATUS_OK;
}

// A chat on its way to becoming text.
typedef struct {
    const ServedModel *model;
    const json_t *messages;  // The request's.
    const json_t *variables; // All but the messages.
    TurnForm *form;
    MarkedText text;
    json_t *urls; // Of its images.
} Rendering;

static Status repair_and_render(Rendering *rendering, Repairs repairs, json_t *variables,
                                Error *error) {
    const EngineInfo *info = rendering->model->info;
    TurnForm *form = rendering->form;
    json_t *messages = field_get(variables, "messages");
    TRY(messages_normalise(rendering->messages, messages, &form->earlier_calls, error));
    if (form->continues) {
        repairs &= ~(Repairs)REPAIR_DROP_LAST_SILENCE;
    }
    repairs_apply(repairs, rendering->model->dialect.calls, variables);
    if (form->continues) {
        tag_last_message(messages, form);
    }
    messages_trust_assistant(info->tokenizer, messages);
    repairs_split_content(repairs, messages, rendering->urls);
    return form->continues
               ? render_open_turn(info->chat_template, variables, &rendering->text, error)
               : render_new_turn(info->chat_template, variables, &rendering->text, form, error);
}

static Status try_rendering(Rendering *rendering, Repairs repairs, Error *error) {
    marked_text_free(&rendering->text);
    json_array_clear(rendering->urls);
    json_t *variables = json_copy((json_t *)rendering->variables);
    json_object_set_new(variables, "messages", json_array());
    Status status = repair_and_render(rendering, repairs, variables, error);
    json_decref(variables);
    return status;
}

// A template may refuse what no probe foresaw, such as a keyword in a tool's schema. It is then
// offered ever plainer chats, down to one of users and assistants by turns. If it refuses them all,
// its first words are the ones that explain.
static Status render(Rendering *rendering, Error *error) {
    const Repairs orderly =
        REPAIR_SHORT_IDS | REPAIR_MISSING_IDS | REPAIR_MISSING_NAMES | REPAIR_ORPHANS_AS_USER |
        REPAIR_LATE_SYSTEM_AS_USER | REPAIR_SYSTEM_IN_TURN_AS_USER | REPAIR_DROP_SILENCES |
        REPAIR_JOIN_SYSTEMS | REPAIR_JOIN_USERS | REPAIR_JOIN_ANSWERS | REPAIR_FILL_NO_USER |
        REPAIR_FILL_BEFORE_FIRST_ANSWER | REPAIR_FILL_BEFORE_FIRST_CALL;
    const Repairs plain = orderly | REPAIR_JOIN_CALLS | REPAIR_TOOLS_AS_TEXT |
                          REPAIR_CALLS_AS_TEXT | REPAIR_RESULTS_AS_USER | REPAIR_FILL_EMPTY |
                          REPAIR_SYSTEM_AS_USER;
    const Dialect *dialect = &rendering->model->dialect;
    bool has_tools = json_is_array(field_get(rendering->variables, "tools"));
    Repairs usual = has_tools ? dialect->repairs_with_tools : dialect->repairs;
    const Repairs attempts[] = {
        has_tools ? usual | REPAIR_TOOL_FIELDS : usual,
        usual | orderly,
        has_tools ? dialect->repairs | REPAIR_TOOLS_AS_TEXT : usual,
        (dialect->repairs & REPAIR_PARTS) | plain,
    };
    Status first = try_rendering(rendering, usual, error);
    Status status = first;
    Repairs tried = usual;
    for (size_t i = 0; i < COUNT_OF(attempts) && status != STATUS_OK; i++) {
        // A macro may recurse without end on a schema. Nothing else that passed a limit gets
        // smaller.
        bool spares_tools = has_tools && (attempts[i] & ~tried & REPAIR_TOOLS_AS_TEXT);
        if (attempts[i] != usual && (status != STATUS_TOO_LARGE || spares_tools)) {
            tried = attempts[i];
            status = try_rendering(rendering, tried, &(Error){0});
        }
    }
    return status == STATUS_OK ? status : first;
}

static Status encode(Rendering *rendering, TokenList *tokens, ImageList *images, Error *error) {
    const EngineInfo *info = rendering->model->info;
    if (info->chat_template == NULL) {
        return error_set(error, STATUS_INVALID,
                         "the model has no chat template; the server needs --chat-template");
    }
    Status status = render(rendering, error);
    // A model that takes no images says so more clearly than its template does.
    TRY(images_open(rendering->model, rendering->urls, images, error));
    TRY(status);
    TRY(images_place(info->processor, images, &rendering->text, error));
    return tokenizer_encode_marked(info->tokenizer, &rendering->text, tokens, error);
}

static Status read_and_encode(const ServedModel *model, const json_t *body, json_t *variables,
                              TokenList *tokens, ImageList *images, TurnForm *form,
                              ApiError *error) {
    TRY(read_own_variables(&model->dialect, body, variables, error));
    add_defaults(model->settings->template_variables, variables);
    TRY(read_ending(body, variables, &form->continues, error));
    if (form->tools.offered != NULL) {
        json_object_set(variables, "tools", form->tools.offered);
    }
    Rendering rendering = {model, field_get(body, "messages"), variables, form,
                           .urls = json_array()};
    Status status = encode(&rendering, tokens, images, &error->cause);
    marked_text_free(&rendering.text);
    json_decref(rendering.urls);
    return api_error_blame(error, "messages", status);
}

Status conversation_encode(const ServedModel *model, const json_t *body, TokenList *tokens,
                           ImageList *images, TurnForm *form, ApiError *error) {
    const Dialect *dialect = &model->dialect;
    *form = (TurnForm){.is_harmony = dialect->calls->body == CALL_BODY_HARMONY,
                       .reasoning = dialect->reasoning};
    bool includes_reasoning = true;
    TRY(body_boolean(body, "include_reasoning", &includes_reasoning, error));
    form->hides_reasoning = !includes_reasoning;
    TRY(tools_read(body, &form->tools, error));
    form->calls = json_object_size(form->tools.callable) > 0 ? dialect->calls : NULL;

    json_t *variables = json_object();
    Status status = read_and_encode(model, body, variables, tokens, images, form, error);
    json_decref(variables);
    return status;
}
