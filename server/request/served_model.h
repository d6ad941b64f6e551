// The routes that describe the model or use only its tokenizer. Each appends a JSON reply to `out`.
#pragma once

#include "server/base/api_error.h"
#include "server/chat/model.h"

Status served_model_check_settings(const Settings *settings, Error *error);
// For settings that have passed that. Logs what it finds. Both arguments must outlive the result.
ServedModel served_model_describe(const Settings *settings, const EngineInfo *info);

// The tokens of the `messages` of `body`, or else of its `prompt`, however many there are.
Status served_model_encode(const ServedModel *model, const json_t *body, TokenList *tokens,
                           ApiError *error);

void served_model_write_tokenizer_info(const ServedModel *model, Bytes *out);
Status served_model_tokenize(const ServedModel *model, const json_t *body, Bytes *out,
                             ApiError *error);
// About the size of /detokenize's reply, found far more cheaply. 0 if the tokens are invalid.
size_t served_model_measure_text(const ServedModel *model, const json_t *body);
Status served_model_detokenize(const ServedModel *model, const json_t *body, Bytes *out,
                               ApiError *error);
