#include "server/protocols/responses/renderer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "config/base/calendar.h"
#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/protocols/openai/values.h"
#include "server/protocols/responses/custom_input.h"
#include "server/protocols/responses/history.h"
#include "server/protocols/responses/store.h"

typedef struct {
    const char *type;
    const char *id_prefix;
    const char *subject; // Of its events response.SUBJECT.delta and .done. NULL for a record.
    const char *key;     // Of its text.
    const char *members; // That never change, each with a comma before it.
    bool has_part;       // Its text is in a part of its `content`, whose type is the subject.
} OutputItemForm;

static const OutputItemForm message_form = {
    "message", "msg", "output_text", "text", ",\"role\":\"assistant\"", true};
static const OutputItemForm reasoning_form = {"reasoning",       "rs", "reasoning_text", "text",
                                              ",\"summary\":[]", true};
static const OutputItemForm function_form = {"function_call", "fc", "function_call_arguments",
                                             "arguments",     "",   false};
static const OutputItemForm custom_form = {
    "custom_tool_call", "ctc", "custom_tool_call_input", "input", "", false};

// A record is the call of a tool that has no name. Its text is an object, so it is sent only whole.
static const struct {
    const char *tool;
    OutputItemForm form;
} records[] = {
    {"tool_search",
     {"tool_search_call", "tsc", NULL, "arguments", ",\"execution\":\"client\"", false}},
    {"shell", {"shell_call", "sh", NULL, "action", "", false}},
    {"local_shell", {"local_shell_call", "lsh", NULL, "action", "", false}},
    {"apply_patch", {"apply_patch_call", "apc", NULL, "operation", "", false}},
};

typedef struct {
    const OutputItemForm *form; // NULL between items.
    Bytes id;
    Bytes names; // A call's members that say which it is, each with a comma before it.
    Bytes text;
    Bytes logprobs; // Of a message, as JSON with commas between them.
    CustomInput input;
} OutputItem;

typedef struct {
    ReplyContext context;
    const ResponseNotes *notes;
    intmax_t created;
    size_t event_count;
    Bytes output;        // The items that are done, as JSON with commas between them.
    Bytes stored_output; // Without logprobs, which a later turn would have to parse.
    size_t item_count;
    OutputItem item;
    Bytes logprobs;  // Of tokens that have yet to give any text.
    bool has_answer; // Or a call.
    bool is_cut_off;
} ResponseRenderer;

static void append(Bytes *out, const Bytes *piece) {
    bytes_append(out, piece->data, piece->length);
}

// Objects.

static void write_text(const char *key, Slice text, const Bytes *logprobs, Bytes *out) {
    bytes_format(out, ",\"%s\":", key);
    json_text_string(out, text);
    if (logprobs != NULL) {
        json_text_literal(out, ",\"logprobs\":[");
        append(out, logprobs);
        json_text_literal(out, "]");
    }
}

static void write_item_text(const OutputItem *item, Bytes *out) {
    const Bytes *logprobs = item->form == &message_form ? &item->logprobs : NULL;
    write_text(item->form->key, bytes_slice(&item->text), logprobs, out);
}

static void write_part(const OutputItem *item, Bytes *out) {
    bytes_format(out, "{\"type\":\"%s\"", item->form->subject);
    write_item_text(item, out);
    json_text_literal(out, item->form == &message_form ? ",\"annotations\":[]}" : "}");
}

static bool is_record(const OutputItemForm *form) {
    return form->subject == NULL;
}

static void write_record(const OutputItem *item, Bytes *out) {
    json_t *arguments = NULL;
    body_parse(bytes_slice(&item->text), &body_inner_limits, &arguments, &(ApiError){0});
    bytes_format(out, ",\"%s\":", item->form->key);
    json_text_value(out, arguments != NULL ? arguments : json_object());
}

static void write_item(const OutputItem *item, const char *status, bool is_done, Bytes *out) {
    bytes_format(out, "{\"type\":\"%s\",\"id\":\"%s\",\"status\":\"%s\"%s", item->form->type,
                 item->id.data, status, item->form->members);
    append(out, &item->names);
    if (item->form->has_part) {
        json_text_literal(out, ",\"content\":[");
        if (is_done) {
            write_part(item, out);
        }
        json_text_literal(out, "]");
    } else {
        (is_record(item->form) ? write_record : write_item_text)(item, out);
    }
    json_text_literal(out, "}");
}

static void write_usage(const TokenCounts *usage, Bytes *out) {
    bytes_format(out,
                 "{\"input_tokens\":%" PRId64
                 ",\"input_tokens_details\":{\"cached_tokens\":%" PRId64
                 ",\"cache_write_tokens\":0},\"output_tokens\":%" PRId64
                 ",\"output_tokens_details\":{\"reasoning_tokens\":%" PRId64
                 "},\"total_tokens\":%" PRId64 "}",
                 usage->prompt, usage->cached, usage->completion, usage->reasoning,
                 usage->prompt + usage->completion);
}

// Its `code` is one of a few that the API lists.
static void write_failure(const ApiError *error, Bytes *out) {
    bytes_format(out, "{\"code\":\"%s\",\"message\":",
                 error->status >= 500   ? "server_error"
                 : error->status == 429 ? "rate_limit_exceeded"
                                        : "invalid_prompt");
    json_text_string(out, slice_of(error->cause.message));
    json_text_literal(out, "}");
}

// `end` is the reply's last event, or NULL before it.
static const char *status_of(const ResponseRenderer *renderer, const OutputEvent *end) {
    return end == NULL                 ? "in_progress"
           : end->kind == OUTPUT_ERROR ? "failed"
           : renderer->is_cut_off      ? "incomplete"
                                       : "completed";
}

static void write_response(const ResponseRenderer *renderer, const OutputEvent *end, bool is_stored,
                           Bytes *out) {
    bool has_failed = end != NULL && end->kind == OUTPUT_ERROR;
    bool has_usage = end != NULL && !has_failed;
    bytes_format(out,
                 "{\"id\":\"%s\",\"object\":\"response\",\"created_at\":%jd,\"status\":\"%s\",",
                 renderer->context.id, renderer->created, status_of(renderer, end));
    append(out, &renderer->notes->settings);
    bytes_format(out, "\"store\":%s,\"incomplete_details\":%s,\"output\":[",
                 is_stored ? "true" : "false",
                 has_usage && renderer->is_cut_off ? "{\"reason\":\"max_output_tokens\"}" : "null");
    // The end of a reply is held back for the ledger, and a failure must not give it away.
    if (has_usage) {
        append(out, &renderer->output);
    }
    json_text_literal(out, "],\"error\":");
    has_failed ? write_failure(end->error, out) : json_text_literal(out, "null");
    json_text_literal(out, ",\"usage\":");
    has_usage ? write_usage(&end->usage, out) : json_text_literal(out, "null");
    json_text_literal(out, "}");
}

// Events. Each is written only in a stream.

static Bytes *begin_event(ResponseRenderer *renderer, const char *subject, const char *verb) {
    Bytes *out = renderer->context.out;
    const char *dot = *verb != '\0' ? "." : "";
    bytes_format(
        out, "event: response.%s%s%s\ndata: {\"type\":\"response.%s%s%s\",\"sequence_number\":%zu",
        subject, dot, verb, subject, dot, verb, renderer->event_count++);
    return out;
}

static void end_event(Bytes *out) {
    json_text_literal(out, "}\n\n");
}

static Bytes *begin_text_event(ResponseRenderer *renderer, const char *subject, const char *verb) {
    Bytes *out = begin_event(renderer, subject, verb);
    bytes_format(out, ",\"item_id\":\"%s\",\"output_index\":%zu%s", renderer->item.id.data,
                 renderer->item_count, renderer->item.form->has_part ? ",\"content_index\":0" : "");
    return out;
}

static void send_part(ResponseRenderer *renderer, const char *verb) {
    if (renderer->item.form->has_part) {
        Bytes *out = begin_text_event(renderer, "content_part", verb);
        json_text_literal(out, ",\"part\":");
        write_part(&renderer->item, out);
        end_event(out);
    }
}

static void send_item(ResponseRenderer *renderer, const char *status, bool is_done) {
    Bytes *out = begin_event(renderer, "output_item", is_done ? "done" : "added");
    bytes_format(out, ",\"output_index\":%zu,\"item\":", renderer->item_count);
    write_item(&renderer->item, status, is_done, out);
    end_event(out);
}

static void send_response(ResponseRenderer *renderer, const char *subject, const OutputEvent *end) {
    Bytes *out = begin_event(renderer, subject, "");
    json_text_literal(out, ",\"response\":");
    write_response(renderer, end, renderer->notes->is_stored && end == NULL, out);
    end_event(out);
}

// OpenAI's SDKs raise an error for an event that has the member `error`, as a refusal's body does.
// Codex waits for the response that failed.
static void send_error(ResponseRenderer *renderer, const OutputEvent *event) {
    Bytes *out = renderer->context.out;
    const ApiError *error = event->error;
    json_text_literal(out, "event: error\ndata: ");
    openai_write_error(error, out);
    out->length--; // The object has more members.
    bytes_format(out,
                 ",\"type\":\"error\",\"sequence_number\":%zu,\"code\":", renderer->event_count++);
    json_text_value(out, json_pack("s?", error->code));
    write_text("message", slice_of(error->cause.message), NULL, out);
    end_event(out);
    send_response(renderer, "failed", event);
}

// Items.

static bool is_streamed(const ResponseRenderer *renderer) {
    return renderer->context.request->stream;
}

// The item's text has grown from `length`.
static void send_delta(ResponseRenderer *renderer, size_t length) {
    const OutputItem *item = &renderer->item;
    if (is_streamed(renderer) && !is_record(item->form) && item->text.length > length) {
        Bytes *out = begin_text_event(renderer, item->form->subject, "delta");
        write_text("delta", (Slice){item->text.data + length, item->text.length - length},
                   item->form == &message_form ? &renderer->logprobs : NULL, out);
        end_event(out);
    }
}

static void free_item(OutputItem *item) {
    bytes_free(&item->id);
    bytes_free(&item->names);
    bytes_free(&item->text);
    bytes_free(&item->logprobs);
    bytes_free(&item->input.unread);
    *item = (OutputItem){0};
}

static void end_item(ResponseRenderer *renderer) {
    OutputItem *item = &renderer->item;
    if (item->form == NULL || (is_record(item->form) && renderer->is_cut_off)) {
        free_item(item);
        return;
    }
    size_t length = item->text.length;
    if (item->form == &custom_form) {
        custom_input_finish(&item->input, &item->text);
        send_delta(renderer, length);
    }
    const char *status = renderer->is_cut_off ? "incomplete" : "completed";
    if (is_streamed(renderer) && is_record(item->form)) {
        send_item(renderer, "in_progress", false);
    } else if (is_streamed(renderer)) {
        Bytes *out = begin_text_event(renderer, item->form->subject, "done");
        write_item_text(item, out);
        end_event(out);
    }
    if (is_streamed(renderer)) {
        send_part(renderer, "done");
        send_item(renderer, status, true);
    }
    json_text_separate(&renderer->output);
    write_item(item, status, true, &renderer->output);
    if (renderer->notes->is_stored) {
        bytes_clear(&item->logprobs);
        json_text_separate(&renderer->stored_output);
        write_item(item, status, true, &renderer->stored_output);
    }
    renderer->item_count++;
    free_item(item);
}

// Takes `names`.
static void begin_item(ResponseRenderer *renderer, const OutputItemForm *form, Bytes names) {
    end_item(renderer);
    renderer->item = (OutputItem){form, .names = names};
    history_write_item_id(form->id_prefix, renderer->context.id, renderer->item_count,
                          &renderer->item.id);
    renderer->has_answer = renderer->has_answer || form != &reasoning_form;
    if (is_streamed(renderer) && !is_record(form)) {
        send_item(renderer, "in_progress", false);
        send_part(renderer, "added");
    }
}

static const OutputItemForm *form_of_call(const json_t *tool) {
    for (size_t i = 0; i < COUNT_OF(records); i++) {
        if (field_is_text(tool, records[i].tool)) {
            return &records[i].form;
        }
    }
    return field_is_text(tool, "custom") ? &custom_form : &function_form;
}

static void begin_call(ResponseRenderer *renderer, const OutputEvent *call) {
    const json_t *origin =
        json_object_getn(renderer->notes->origins, call->text.data, call->text.length);
    const OutputItemForm *form = form_of_call(field_get(origin, "type"));
    Bytes names = {0};
    write_text("call_id", call->call_id, NULL, &names);
    if (!is_record(form)) {
        Slice name = origin != NULL ? field_slice(field_get(origin, "name")) : call->text;
        write_text("name", name, NULL, &names);
    }
    if (field_get(origin, "namespace") != NULL) {
        write_text("namespace", field_slice(field_get(origin, "namespace")), NULL, &names);
    }
    begin_item(renderer, form, names);
}

// To an item of this form, which is begun unless it is the open one.
static void add_text(ResponseRenderer *renderer, const OutputItemForm *form, Slice text) {
    OutputItem *item = &renderer->item;
    if (item->form != form) {
        begin_item(renderer, form, (Bytes){0});
    }
    size_t length = item->text.length;
    if (form == &custom_form) {
        custom_input_add(&item->input, text, &item->text);
    } else {
        bytes_append(&item->text, text.data, text.length);
    }
    send_delta(renderer, length);
    if (form == &message_form && renderer->logprobs.length > 0) {
        json_text_separate(&item->logprobs);
        append(&item->logprobs, &renderer->logprobs);
    }
    bytes_clear(&renderer->logprobs);
}

// The reply.

static bool store(const ResponseRenderer *renderer, const Bytes *body) {
    const ResponseNotes *notes = renderer->notes;
    const Slice parts[STORED_PART_COUNT] = {
        [STORED_ID] = slice_of(renderer->context.id),
        [STORED_PREVIOUS] = bytes_slice(&notes->previous),
        [STORED_INPUT] = bytes_slice(&notes->input),
        [STORED_OUTPUT] = bytes_slice(&renderer->stored_output),
        [STORED_BODY] = bytes_slice(body),
    };
    return response_store_add(notes->context.store, notes->context.tenant, parts);
}

// Its `store` says whether the store took it.
static void finish(ResponseRenderer *renderer, const OutputEvent *end) {
    Bytes body = {0};
    write_response(renderer, end, renderer->notes->is_stored, &body);
    if (renderer->notes->is_stored && !store(renderer, &body)) {
        bytes_clear(&body);
        write_response(renderer, end, false, &body);
    }
    if (is_streamed(renderer)) {
        json_text_literal(begin_event(renderer, status_of(renderer, end), ""), ",\"response\":");
        end_event(&body);
    }
    append(renderer->context.out, &body);
    bytes_free(&body);
}

void response_renderer_render(void *state, const OutputEvent *event) {
    ResponseRenderer *renderer = state;
    const Request *request = renderer->context.request;
    if (request->stream && renderer->event_count == 0) {
        send_response(renderer, "created", NULL);
        send_response(renderer, "in_progress", NULL);
    }
    switch (event->kind) {
    case OUTPUT_TOKEN:
        if (request->top_logprobs >= 0) {
            json_text_separate(&renderer->logprobs);
            openai_write_token_logprobs(renderer->context.model->info->tokenizer, request, event,
                                        &renderer->logprobs);
        }
        break;
    case OUTPUT_TEXT:
        add_text(renderer, &message_form, event->text);
        break;
    case OUTPUT_REASONING:
        if (!request->turn.hides_reasoning) {
            add_text(renderer, &reasoning_form, event->text);
        }
        bytes_clear(&renderer->logprobs);
        break;
    case OUTPUT_CALL:
        begin_call(renderer, event);
        break;
    case OUTPUT_ARGUMENTS:
        add_text(renderer, renderer->item.form, event->text);
        break;
    case OUTPUT_END:
        renderer->is_cut_off = event->finish == FINISH_LENGTH;
        if (!renderer->has_answer && !renderer->is_cut_off) { // An agent waits for a message.
            begin_item(renderer, &message_form, (Bytes){0});
        }
        end_item(renderer);
        break;
    case OUTPUT_USAGE:
        finish(renderer, event);
        break;
    case OUTPUT_ERROR:
        send_error(renderer, event);
        break;
    default:
        break;
    }
}

void *response_renderer_open(ReplyContext context) {
    ResponseRenderer *renderer = memory_allocate(1, sizeof *renderer);
    *renderer = (ResponseRenderer){context, context.request->notes,
                                   .created = (intmax_t)calendar_seconds()};
    return renderer;
}

size_t response_renderer_size(const void *state) {
    const ResponseRenderer *renderer = state;
    const OutputItem *item = &renderer->item;
    return renderer->notes->settings.length + renderer->notes->input.length +
           renderer->output.length + renderer->stored_output.length + renderer->logprobs.length +
           item->text.length + item->logprobs.length + item->input.unread.length;
}

void response_renderer_close(void *state) {
    ResponseRenderer *renderer = state;
    free_item(&renderer->item);
    bytes_free(&renderer->output);
    bytes_free(&renderer->stored_output);
    bytes_free(&renderer->logprobs);
    free(renderer);
}
