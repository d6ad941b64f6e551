#include "server/protocols/table.h"

#include <string.h>

#include "config/base/memory.h"
#include "server/protocols/openai/values.h"

extern const Protocol completions_protocol, chat_protocol, responses_protocol, messages_protocol,
    embeddings_protocol, embed_1_protocol, embed_2_protocol, classify_protocol, rerank_protocol,
    score_protocol;

static const Protocol *const protocols[] = {
    &completions_protocol, &chat_protocol,    &responses_protocol, &messages_protocol,
    &embeddings_protocol,  &embed_1_protocol, &embed_2_protocol,   &classify_protocol,
    &rerank_protocol,      &score_protocol};

static const char *const aliases[][2] = {
    {"/rerank", "/v1/rerank"}, {"/v2/rerank", "/v1/rerank"}, {"/score", "/v1/score"}};

const Protocol *protocols_find(const char *path) {
    for (size_t i = 0; i < COUNT_OF(aliases); i++) {
        path = strcmp(aliases[i][0], path) == 0 ? aliases[i][1] : path;
    }
    for (size_t i = 0; i < COUNT_OF(protocols); i++) {
        if (strcmp(protocols[i]->path, path) == 0) {
            return protocols[i];
        }
    }
    return NULL;
}

void protocols_write_error(const char *path, const ApiError *error, Bytes *out) {
    for (size_t i = 0; i < COUNT_OF(protocols); i++) {
        if (slice_starts_with(slice_of(path), slice_of(protocols[i]->path))) {
            protocols[i]->write_error(error, out);
            return;
        }
    }
    openai_write_error(error, out);
}
