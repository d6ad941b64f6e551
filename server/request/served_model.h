// The routes that describe the model or use only its tokenizer. Each appends a JSON reply to `out`.
#pragma once

#include "server/base/api_error.h"
#include "server/chat/model.h"

// Of two kinds that can serve one route, the later does it better.
typedef enum {
    MODEL_GENERATOR = 1 << 0,
    MODEL_EMBEDDER = 1 << 1,
    MODEL_RERANKER = 1 << 2,
    MODEL_CLASSIFIER = 1 << 3,
} ModelKind;

ModelKind served_model_kind(const ServedModel *model);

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
