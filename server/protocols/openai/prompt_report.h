// What vLLM's replies tell of a prompt: `prompt_token_ids` and `prompt_logprobs`.
#pragma once

#include "server/output/event.h"
#include "server/request/request.h"

// Each is a member of an object, with a comma before it, or empty if it was not asked for.
typedef struct {
    Bytes ids;
    Bytes logprobs; // Its list is still open.
} PromptReport;

PromptReport prompt_report_open(const Request *request, const Prompt *prompt);
// Adds a scored token, with the `count` likeliest in its place.
void prompt_report_add(PromptReport *report, const Tokenizer *tokenizer, int32_t count,
                       const OutputEvent *event);
size_t prompt_report_size(const PromptReport *report);
void prompt_report_write(const PromptReport *report, Bytes *out);
void prompt_report_free(PromptReport *report);
