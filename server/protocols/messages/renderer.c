#include "server/protocols/messages/renderer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "server/base/json_text.h"

// Nothing checks it, but some clients send a block of thinking back only if it has one.
#define SIGNATURE "\"signature\":\"pagoda\""

typedef struct {
    const char *type;
    const char *member; // That holds its value.
    const char *empty;  // The value, as a stream begins it.
    const char *delta;  // The type of a delta, and the member that holds its piece.
} BlockForm;

static const BlockForm text_form = {"text", "text", "\"\"", "\"text_delta\",\"text\""};
static const BlockForm thinking_form = {"thinking", "thinking", "\"\"",
                                        "\"thinking_delta\",\"thinking\""};
static const BlockForm call_form = {"tool_use", "input", "{}",
                                    "\"input_json_delta\",\"partial_json\""};

typedef struct {
    ReplyContext context;
    bool has_begun;
    const BlockForm *form; // Of the open block, or NULL.
    size_t index;          // Of that block, or else of the next.
    int32_t output_tokens;
    Bytes ending; // `stop_reason` and `stop_sequence`, as JSON.

    // Of a whole reply.
    Bytes content; // Its blocks as JSON, as far as the value of the open one.
    Bytes value;
} MessageRenderer;

// Errors.

static const char *error_type(int status) {
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 413:
        return "request_too_large";
    case 429:
        return "rate_limit_error";
    case 503:
        return "overloaded_error";
    default:
        return status >= 500 ? "api_error" : "invalid_request_error";
    }
}

// Agents compact their history when they see the words that begin the error for a long prompt.
void message_write_error(const ApiError *error, Bytes *out) {
    bool is_too_long = api_error_has_code(error, "context_length_exceeded");
    char *message =
        memory_format("%s%s", is_too_long ? "prompt is too long: " : "", error->cause.message);
    bytes_format(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":",
                 error_type(error->status));
    json_text_string(out, slice_of(message));
    if (api_error_has_code(error, MESSAGE_NO_THREADS)) {
        json_text_literal(out, ",\"details\":{\"error_code\":\"" MESSAGE_NO_THREADS "\"}");
    }
    json_text_literal(out, "}}");
    free(message);
}

// Events.

static Bytes *begin_event(const MessageRenderer *renderer, const char *type) {
    bytes_format(renderer->context.out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
    return renderer->context.out;
}

static Bytes *begin_block_event(const MessageRenderer *renderer, const char *type) {
    Bytes *out = begin_event(renderer, type);
    json_text_literal(out, ",\"index\":");
    json_text_count(out, renderer->index);
    return out;
}

// Blocks.

// It must be an object. What is none, as the text of a call that was cut off, goes inside one.
static void write_input(Slice arguments, Bytes *out) {
    arguments = arguments.length > 0 ? arguments : slice_of("{}");
    size_t flags = JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL;
    json_t *parsed = json_loadb(arguments.data, arguments.length, flags, NULL);
    if (json_is_object(parsed)) {
        bytes_append(out, arguments.data, arguments.length);
    } else {
        json_text_literal(out, "{\"arguments\":");
        json_text_string(out, arguments);
        json_text_literal(out, "}");
    }
    json_decref(parsed);
}

static void end_whole_block(MessageRenderer *renderer) {
    Slice value = bytes_slice(&renderer->value);
    if (renderer->form == &call_form) {
        write_input(value, &renderer->content);
    } else {
        json_text_string(&renderer->content, value);
    }
    json_text_literal(&renderer->content,
                      renderer->form == &thinking_form ? "," SIGNATURE "}" : "}");
    bytes_clear(&renderer->value);
}

static void end_streamed_block(const MessageRenderer *renderer) {
    if (renderer->form == &thinking_form) {
        json_text_literal(begin_block_event(renderer, "content_block_delta"),
                          ",\"delta\":{\"type\":\"signature_delta\"," SIGNATURE "}}\n\n");
    }
    json_text_literal(begin_block_event(renderer, "content_block_stop"), "}\n\n");
}

static void end_block(MessageRenderer *renderer) {
    if (renderer->form == NULL) {
        return;
    }
    if (renderer->context.request->stream) {
        end_streamed_block(renderer);
    } else {
        end_whole_block(renderer);
    }
    renderer->form = NULL;
    renderer->index++;
}

static void begin_block(MessageRenderer *renderer, const BlockForm *form,
                        const OutputEvent *event) {
    end_block(renderer);
    renderer->form = form;
    bool streams = renderer->context.request->stream;
    Bytes *out = streams ? begin_block_event(renderer, "content_block_start") : &renderer->content;
    json_text_separate(out);
    bytes_format(out, "%s{\"type\":\"%s\",", streams ? "\"content_block\":" : "", form->type);
    if (form == &call_form) {
        json_text_literal(out, "\"id\":");
        json_text_string(out, event->call_id);
        json_text_literal(out, ",\"name\":");
        json_text_string(out, event->text);
        json_text_literal(out, ",");
    }
    bytes_format(out, "\"%s\":", form->member);
    if (streams) {
        bytes_format(out, "%s%s}}\n\n", form->empty,
                     form == &thinking_form ? ",\"signature\":\"\"" : "");
    }
}

static void add_piece(MessageRenderer *renderer, const BlockForm *form, const OutputEvent *event) {
    if (renderer->form != form) {
        begin_block(renderer, form, event);
    }
    if (!renderer->context.request->stream) {
        bytes_append(&renderer->value, event->text.data, event->text.length);
        return;
    }
    Bytes *out = begin_block_event(renderer, "content_block_delta");
    bytes_format(out, ",\"delta\":{\"type\":%s:", form->delta);
    json_text_string(out, event->text);
    json_text_literal(out, "}}\n\n");
}

// The message.

// Leaves it open, in its list of blocks.
static void write_opening(const MessageRenderer *renderer) {
    Bytes *out = renderer->context.out;
    bytes_format(out, "{\"id\":\"%s\",\"type\":\"message\",\"role\":\"assistant\",\"model\":",
                 renderer->context.id);
    json_text_string(out, slice_of(renderer->context.model->name));
    json_text_literal(out, ",\"content\":[");
}

// Anthropic's input_tokens leave out those that were cached. Writing to the cache is not told
// apart, since it costs nothing more.
static void write_usage(TokenCounts usage, Bytes *out) {
    bytes_format(out,
                 ",\"usage\":{\"input_tokens\":%" PRId64 ",\"cache_creation_input_tokens\":0"
                 ",\"cache_read_input_tokens\":%" PRId64 ",\"output_tokens\":%" PRId64
                 ",\"output_tokens_details\":{\"thinking_tokens\":%" PRId64 "}}",
                 usage.prompt - usage.cached, usage.cached, usage.completion, usage.reasoning);
}

// How much of the prompt was cached is known only at the end, whose usage replaces this.
static void begin_stream(const MessageRenderer *renderer) {
    const Prompt *prompt = renderer->context.request->prompts;
    Bytes *out = begin_event(renderer, "message_start");
    json_text_literal(out, ",\"message\":");
    write_opening(renderer);
    json_text_literal(out, "],\"stop_reason\":null,\"stop_sequence\":null");
    write_usage((TokenCounts){.prompt = (int64_t)prompt->tokens.count}, out);
    json_text_literal(out, "}}\n\n");
}

static const char *stop_reason(const MessageRenderer *renderer, const OutputEvent *end) {
    const Request *request = renderer->context.request;
    if (end->ends_in_calls) {
        return "tool_use";
    }
    if (end->finish == FINISH_STOP) {
        return end->text.length > 0 ? "stop_sequence" : "end_turn";
    }
    bool is_full = renderer->output_tokens == request->prompts->max_tokens &&
                   renderer->output_tokens != request->ceiling &&
                   renderer->output_tokens != renderer->context.model->most_tokens;
    return is_full ? "model_context_window_exceeded" : "max_tokens";
}

static void note_ending(MessageRenderer *renderer, const OutputEvent *end) {
    Bytes *out = &renderer->ending;
    bytes_format(out, "\"stop_reason\":\"%s\",\"stop_sequence\":", stop_reason(renderer, end));
    if (end->text.length > 0 && !end->ends_in_calls) {
        json_text_string(out, end->text);
    } else {
        json_text_literal(out, "null");
    }
}

static void write_end(const MessageRenderer *renderer, TokenCounts usage) {
    Bytes *out = renderer->context.out;
    if (renderer->context.request->stream) {
        bytes_format(begin_event(renderer, "message_delta"), ",\"delta\":{%s}",
                     renderer->ending.data);
        write_usage(usage, out);
        json_text_literal(out, "}\n\n");
        json_text_literal(begin_event(renderer, "message_stop"), "}\n\n");
        return;
    }
    write_opening(renderer);
    bytes_append(out, renderer->content.data, renderer->content.length);
    bytes_format(out, "],%s", renderer->ending.data);
    write_usage(usage, out);
    json_text_literal(out, "}");
}

void message_renderer_render(void *state, const OutputEvent *event) {
    MessageRenderer *renderer = state;
    const Request *request = renderer->context.request;
    if (request->stream && !renderer->has_begun && event->kind != OUTPUT_ERROR) {
        begin_stream(renderer);
        renderer->has_begun = true;
    }
    switch (event->kind) {
    case OUTPUT_TOKEN:
        renderer->output_tokens++;
        break;
    case OUTPUT_TEXT:
        add_piece(renderer, &text_form, event);
        break;
    case OUTPUT_REASONING:
        if (!request->turn.hides_reasoning) {
            add_piece(renderer, &thinking_form, event);
        }
        break;
    case OUTPUT_CALL:
        begin_block(renderer, &call_form, event);
        break;
    case OUTPUT_ARGUMENTS:
        if (renderer->form == &call_form) {
            add_piece(renderer, &call_form, event);
        }
        break;
    case OUTPUT_END:
        end_block(renderer);
        note_ending(renderer, event);
        break;
    case OUTPUT_USAGE:
        write_end(renderer, event->usage);
        break;
    case OUTPUT_ERROR:
        json_text_literal(renderer->context.out, "event: error\ndata: ");
        message_write_error(event->error, renderer->context.out);
        json_text_literal(renderer->context.out, "\n\n");
        break;
    case OUTPUT_PROMPT_TOKEN:
    case OUTPUT_VECTOR:
    case OUTPUT_FLUSH:
        break;
    }
}

void *message_renderer_open(ReplyContext context) {
    MessageRenderer *renderer = memory_allocate(1, sizeof *renderer);
    renderer->context = context;
    return renderer;
}

size_t message_renderer_size(const void *state) {
    const MessageRenderer *renderer = state;
    return renderer->content.length + renderer->value.length;
}

void message_renderer_close(void *state) {
    MessageRenderer *renderer = state;
    bytes_free(&renderer->ending);
    bytes_free(&renderer->content);
    bytes_free(&renderer->value);
    free(renderer);
}
