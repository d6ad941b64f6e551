#include "server/protocols/openai/envelope.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/protocols/openai/values.h"

Status envelope_read_fields(const json_t *body, Request *request, ApiError *error) {
    const char *field = "prompt_logprobs";
    TRY(body_int32(body, field, 0, STEP_MAX_TOP_LOGPROBS, &request->prompt_logprobs, error));
    if (request->stream && request->prompt_logprobs > 0) {
        return api_error_invalid(error, field, "cannot be streamed");
    }
    // As in vLLM, a stream takes 0 and has none.
    request->prompt_logprobs = request->stream ? -1 : request->prompt_logprobs;
    TRY(body_boolean(body, "return_token_ids", &request->returns_token_ids, error));
    return body_boolean(body, "return_tokens_as_token_ids", &request->spells_ids, error);
}

// A report counts once for each time that it is still to be written.
static void count_report(Envelope *envelope, const PromptReport *report, size_t size_before) {
    const Request *request = envelope->request;
    bool is_repeated = envelope->format->holds_prompt || request->stream;
    envelope->size += (prompt_report_size(report) - size_before) *
                      (is_repeated ? (size_t)request->choices_a_prompt : 1);
}

static PromptReport *report_of(const Envelope *envelope, size_t choice) {
    return &envelope->reports[choice / (size_t)envelope->request->choices_a_prompt];
}

static void write_report(Envelope *envelope, size_t choice) {
    prompt_report_write(report_of(envelope, choice), envelope->out);
    envelope->size -= prompt_report_size(report_of(envelope, choice));
}

Envelope *envelope_open(const ChoiceFormat *format, ReplyContext context) {
    const Request *request = context.request;
    Envelope *envelope = memory_allocate(1, sizeof *envelope);
    *envelope = (Envelope){format, request, context.model->info->tokenizer, .out = context.out};
    bytes_format(
        &envelope->opening, "%s{\"id\":\"%s\",\"object\":\"%s\",\"created\":%jd,\"model\":",
        request->stream ? "data: " : "", context.id,
        request->stream ? format->streamed_object : format->whole_object, (intmax_t)time(NULL));
    json_text_string(&envelope->opening, slice_of(context.model->name));
    json_text_literal(&envelope->opening, ",\"choices\":[");
    envelope->drafts = memory_allocate(request->choice_count, sizeof *envelope->drafts);
    if (request->echo && request->choices_a_prompt > 1) {
        envelope->scores = memory_allocate(request->prompt_count, sizeof *envelope->scores);
    }
    envelope->reports = memory_allocate(request->prompt_count, sizeof *envelope->reports);
    for (size_t i = 0; i < request->prompt_count; i++) {
        envelope->reports[i] = prompt_report_open(request, &request->prompts[i]);
        count_report(envelope, &envelope->reports[i], 0);
    }
    return envelope;
}

static void free_drafts(ChoiceDraft *drafts, size_t count) {
    for (size_t i = 0; drafts != NULL && i < count; i++) {
        bytes_free(&drafts[i].text);
        bytes_free(&drafts[i].reasoning);
        bytes_free(&drafts[i].calls);
        bytes_free(&drafts[i].arguments);
        bytes_free(&drafts[i].token_ids);
        for (int list = 0; list < DRAFT_LOGPROB_LISTS; list++) {
            bytes_free(&drafts[i].logprobs[list]);
        }
    }
    free(drafts);
}

void envelope_close(void *renderer) {
    Envelope *envelope = renderer;
    free_drafts(envelope->drafts, envelope->request->choice_count);
    free_drafts(envelope->scores, envelope->request->prompt_count);
    for (size_t i = 0; i < envelope->request->prompt_count; i++) {
        prompt_report_free(&envelope->reports[i]);
    }
    free(envelope->reports);
    bytes_free(&envelope->opening);
    free(envelope);
}

size_t envelope_size(const void *renderer) {
    return ((const Envelope *)renderer)->size;
}

static void recount(Envelope *envelope, ChoiceDraft *draft) {
    size_t size = draft->text.length + draft->reasoning.length + draft->calls.length +
                  draft->arguments.length + draft->token_ids.length;
    for (int list = 0; list < DRAFT_LOGPROB_LISTS; list++) {
        size += draft->logprobs[list].length;
    }
    envelope->size += size - draft->counted;
    draft->counted = size;
}

static void write_logprobs(const ChoiceFormat *format, ChoiceDraft *draft, Bytes *out) {
    for (int list = 0; list < DRAFT_LOGPROB_LISTS && format->logprob_keys[list] != NULL; list++) {
        json_text_literal(out, format->logprob_keys[list]);
        bytes_append(out, draft->logprobs[list].data, draft->logprobs[list].length);
        bytes_free(&draft->logprobs[list]);
    }
    json_text_literal(out, "]}");
}

static void write_choice(Envelope *envelope, size_t index) {
    ChoiceDraft *draft = &envelope->drafts[index];
    Bytes *out = envelope->out;
    json_text_literal(out, "{\"index\":");
    json_text_count(out, index);
    envelope->format->write(envelope->request, draft, out);
    if (envelope->request->top_logprobs < 0) {
        json_text_literal(out, ",\"logprobs\":null");
    } else {
        write_logprobs(envelope->format, draft, out);
    }
    if (envelope->request->returns_token_ids) {
        bytes_format(out, ",\"token_ids\":[%s]", bytes_slice(&draft->token_ids).data);
        bytes_clear(&draft->token_ids);
    }
    if (envelope->format->holds_prompt && !draft->begun) {
        write_report(envelope, index);
    }
    json_text_literal(out, draft->ending != NULL ? draft->ending : ",\"finish_reason\":null}");
    draft->begun = true;
    recount(envelope, draft);
}

// Leaves the object open.
static void write_usage(int64_t prompt_tokens, int64_t completion_tokens, Bytes *out) {
    bytes_format(out,
                 ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                 ",\"total_tokens\":%" PRId64,
                 prompt_tokens, completion_tokens, prompt_tokens + completion_tokens);
}

static void write_chunk(Envelope *envelope, size_t index) {
    const Request *request = envelope->request;
    Bytes *out = envelope->out;
    bytes_append(out, envelope->opening.data, envelope->opening.length);
    bool is_first = !envelope->drafts[index].begun;
    write_choice(envelope, index);
    json_text_literal(out, "]");
    if (is_first && !envelope->format->holds_prompt) {
        write_report(envelope, index);
    }
    if (request->include_usage && request->continuous_usage) {
        write_usage((int64_t)request_prompt(request, index)->tokens.count,
                    envelope->drafts[index].output_tokens, out);
        json_text_literal(out, "}");
    } else if (request->include_usage) {
        json_text_literal(out, ",\"usage\":null");
    }
    json_text_literal(out, "}\n\n");
}

// Clients time the first token by the first chunk, so a choice sends none before it.
static bool has_output(const ChoiceDraft *draft) {
    return draft->output_tokens > 0 || draft->ending != NULL;
}

// Clients also need indices to first appear in order, so a choice waits for those before it.
static void flush(Envelope *envelope, size_t changed) {
    if (envelope->drafts[changed].begun) {
        write_chunk(envelope, changed);
        return;
    }
    recount(envelope, &envelope->drafts[changed]);
    while (envelope->request->stream && envelope->begun_count < envelope->request->choice_count &&
           has_output(&envelope->drafts[envelope->begun_count])) {
        write_chunk(envelope, envelope->begun_count++);
    }
}

static void write_end(Envelope *envelope, TokenCounts usage) {
    const Request *request = envelope->request;
    Bytes *out = envelope->out;
    if (!request->stream || request->include_usage) {
        bytes_append(out, envelope->opening.data, envelope->opening.length);
        for (size_t i = envelope->begun_count; i < request->choice_count; i++) {
            json_text_literal(out, i > 0 ? "," : "");
            write_choice(envelope, i);
        }
        json_text_literal(out, "]");
        if (!request->stream && !envelope->format->holds_prompt) {
            write_report(envelope, 0);
        }
        write_usage(usage.prompt, usage.completion, out);
        bytes_format(out,
                     ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}"
                     ",\"completion_tokens_details\":{\"reasoning_tokens\":%" PRId64 "}}}%s",
                     usage.cached, usage.reasoning, request->stream ? "\n\n" : "");
    }
    json_text_literal(out, request->stream ? "data: [DONE]\n\n" : "");
}

// Only a prompt's first choice is scored. Each of the others takes a copy as its output begins.
static void share_scores(Envelope *envelope, size_t index) {
    size_t choices = (size_t)envelope->request->choices_a_prompt;
    ChoiceDraft *draft = &envelope->drafts[index];
    ChoiceDraft *scores = &envelope->scores[index / choices];
    const Bytes *from = (index % choices == 0 ? draft : scores)->logprobs;
    Bytes *to = (index % choices == 0 ? scores : draft)->logprobs;
    for (int list = 0; list < DRAFT_LOGPROB_LISTS; list++) {
        bytes_free(&to[list]);
        bytes_append(&to[list], from[list].data, from[list].length);
    }
    recount(envelope, scores);
}

static void add_prompt_token(Envelope *envelope, ChoiceDraft *draft, const OutputEvent *event) {
    const Request *request = envelope->request;
    if (request->echo && request->top_logprobs >= 0) {
        envelope->format->add_logprobs(envelope, event, draft->logprobs);
    }
    if (request->prompt_logprobs >= 0 && event->is_scored) {
        PromptReport *report = report_of(envelope, event->choice);
        size_t size = prompt_report_size(report);
        prompt_report_add(report, envelope->tokenizer, request->prompt_logprobs, event);
        count_report(envelope, report, size);
    }
}

static void add_token(const Envelope *envelope, ChoiceDraft *draft, const OutputEvent *event) {
    draft->output_tokens++;
    if (envelope->request->top_logprobs >= 0) {
        envelope->format->add_logprobs(envelope, event, draft->logprobs);
    }
    if (envelope->request->returns_token_ids) {
        json_text_separate(&draft->token_ids);
        json_text_count(&draft->token_ids, (size_t)event->token.token);
    }
}

void envelope_render(void *renderer, const OutputEvent *event) {
    Envelope *envelope = renderer;
    ChoiceDraft *draft = &envelope->drafts[event->choice];
    bool is_output = event->kind == OUTPUT_TOKEN || event->kind == OUTPUT_END;
    if (envelope->scores != NULL && is_output && !has_output(draft)) {
        share_scores(envelope, event->choice);
    }
    switch (event->kind) {
    case OUTPUT_PROMPT_TOKEN:
        add_prompt_token(envelope, draft, event);
        break;
    case OUTPUT_TOKEN:
        add_token(envelope, draft, event);
        break;
    case OUTPUT_TEXT:
        bytes_append(&draft->text, event->text.data, event->text.length);
        break;
    case OUTPUT_REASONING:
        bytes_append(&draft->reasoning, event->text.data, event->text.length);
        break;
    case OUTPUT_CALL:
        envelope->format->begin_call(envelope->request, draft, event);
        break;
    case OUTPUT_ARGUMENTS:
        bytes_append(&draft->arguments, event->text.data, event->text.length);
        break;
    case OUTPUT_END:
        draft->ending = event->ends_in_calls           ? ",\"finish_reason\":\"tool_calls\"}"
                        : event->finish == FINISH_STOP ? ",\"finish_reason\":\"stop\"}"
                                                       : ",\"finish_reason\":\"length\"}";
        break;
    case OUTPUT_FLUSH:
        flush(envelope, event->choice);
        break;
    case OUTPUT_USAGE:
        write_end(envelope, event->usage);
        break;
    case OUTPUT_ERROR: // A client would take a bare close for success.
        json_text_literal(envelope->out, "data: ");
        openai_write_error(event->error, envelope->out);
        json_text_literal(envelope->out, "\n\ndata: [DONE]\n\n");
        break;
    case OUTPUT_VECTOR:
        break;
    }
}
