#include "server/protocols/openai/prompt_report.h"

#include "server/base/json_text.h"
#include "server/protocols/openai/values.h"
#include "server/request/prompt.h"

PromptReport prompt_report_open(const Request *request, const Prompt *prompt) {
    PromptReport report = {0};
    if (request->returns_token_ids) {
        json_text_literal(&report.ids, ",\"prompt_token_ids\":");
        prompt_write_ids(&prompt->tokens, &report.ids);
    }
    if (request->prompt_logprobs >= 0) { // Nothing predicts the first token.
        json_text_literal(&report.logprobs, ",\"prompt_logprobs\":[null");
    }
    return report;
}

static void write_entry(const Tokenizer *tokenizer, TokenLogprob entry, int32_t rank, Bytes *out) {
    bytes_format(out, "\"%d\":{\"logprob\":", entry.token);
    openai_write_logprob(out, entry.logprob);
    bytes_format(out, ",\"rank\":%d,\"decoded_token\":", rank);
    openai_write_spelling(out, tokenizer_token_bytes(tokenizer, entry.token, false));
    json_text_literal(out, "}");
}

// Clients find the prompt's own token by its being first.
void prompt_report_add(PromptReport *report, const Tokenizer *tokenizer, int32_t count,
                       const OutputEvent *event) {
    Bytes *out = &report->logprobs;
    json_text_literal(out, ",{");
    write_entry(tokenizer, event->token, event->rank, out);
    for (int32_t i = 0; i < count; i++) {
        if (event->top[i].token != event->token.token) {
            json_text_literal(out, ",");
            write_entry(tokenizer, event->top[i], i + 1, out);
        }
    }
    json_text_literal(out, "}");
}

size_t prompt_report_size(const PromptReport *report) {
    return report->ids.length + report->logprobs.length;
}

void prompt_report_write(const PromptReport *report, Bytes *out) {
    bytes_append(out, report->ids.data, report->ids.length);
    if (report->logprobs.length > 0) {
        bytes_append(out, report->logprobs.data, report->logprobs.length);
        json_text_literal(out, "]");
    }
}

void prompt_report_free(PromptReport *report) {
    bytes_free(&report->ids);
    bytes_free(&report->logprobs);
}
