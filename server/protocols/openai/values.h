// What several of OpenAI's protocols write alike.
#pragma once

#include "server/output/event.h"
#include "server/request/request.h"

void openai_write_error(const ApiError *error, Bytes *out);
void openai_write_spelling(Bytes *out, Slice token);
// Its spelling, or its id if the request asks for that.
void openai_write_token(const Tokenizer *tokenizer, const Request *request, int32_t token,
                        Bytes *out);
void openai_write_logprob(Bytes *out, float logprob);
// An item of a chat's `logprobs.content`.
void openai_write_token_logprobs(const Tokenizer *tokenizer, const Request *request,
                                 const OutputEvent *event, Bytes *out);
