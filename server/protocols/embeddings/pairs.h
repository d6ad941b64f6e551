// A reranker reads a query and a document as one input. They are joined by the model's template if
// it has one for that, and else as its tokenizer joins a pair.
#pragma once

#include "server/protocols/embeddings/inputs.h"

// There is one query, or one for each document.
typedef struct {
    InputField queries;
    InputField documents;
    size_t query_tokens; // That each keeps at most, or 0 for all.
    size_t document_tokens;
} PairFields;

// Adds an input for each document. What the pairs repeat may have at most `most_bytes` in all.
Status pairs_add_all(InputReader *reader, const json_t *body, const PairFields *fields,
                     size_t most_bytes, ApiError *error);
