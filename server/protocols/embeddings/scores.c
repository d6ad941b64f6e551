// How well each document answers its query: in their own order as vLLM's scores, or best first as
// Cohere's reranking. A reranker scores the pair, and an embedder gives the cosine of the two.
#include <math.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/protocols/embeddings/pairs.h"
#include "server/protocols/embeddings/vectors.h"

// Either one asks for truncation, so a pair that is still too long is cut further.
static Status read_ceilings(const InputReader *reader, const json_t *body, PairFields *fields,
                            ApiError *error) {
    int32_t query = 0;
    int32_t document = 0;
    TRY(body_capped_int32(body, "max_tokens_per_query", 0, &query, error));
    TRY(body_capped_int32(body, "max_tokens_per_doc", 0, &document, error));
    fields->query_tokens = (size_t)query;
    fields->document_tokens = (size_t)document;
    Truncation *truncation = &reader->request->truncation;
    if (truncation->most == 0 && (query > 0 || document > 0)) {
        truncation->most = (size_t)reader->model->info->max_model_len;
    }
    return STATUS_OK;
}

static Status add_inputs(ParseContext context, InputReader *reader, const json_t *body,
                         PairFields *fields, ApiError *error) {
    VectorForm *form = reader->request->notes;
    TRY(read_ceilings(reader, body, fields, error));
    bool embeds = context.model->info->pooler->task == POOLER_EMBED;
    form->query_count = embeds ? fields->queries.count : 0;
    inputs_expect(reader, &fields->documents, form->query_count + fields->documents.count);
    if (!embeds) {
        TRY(pairs_add_all(reader, body, fields, (size_t)context.stored_bytes, error));
    } else if (field_get(body, "instruction") != NULL) {
        return api_error_unsupported(error, "instruction", "is only for a reranker");
    } else {
        TRY(inputs_add_all(reader, &fields->queries, fields->query_tokens, error));
        TRY(inputs_add_all(reader, &fields->documents, fields->document_tokens, error));
    }
    return vector_form_check(reader->request, error);
}

static float score_of(const VectorReply *reply, size_t document) {
    size_t queries = reply->form->query_count;
    const float *vector = vectors_get(reply, queries + document);
    if (queries == 0) {
        return vector[0];
    }
    const float *query = vectors_get(reply, queries > 1 ? document : 0);
    double product = 0;
    double squares[2] = {0};
    for (size_t i = 0; i < reply->form->width; i++) {
        product += (double)query[i] * (double)vector[i];
        squares[0] += (double)query[i] * (double)query[i];
        squares[1] += (double)vector[i] * (double)vector[i];
    }
    return product != 0 ? (float)(product / sqrt(squares[0] * squares[1])) : 0;
}

// Scores.

static void write_score(const VectorReply *reply, size_t index, Bytes *out) {
    json_text_literal(out, ",\"object\":\"score\",\"score\":");
    json_text_float(out, score_of(reply, index));
}

static void write_scores(const VectorReply *reply, Bytes *out) {
    vectors_write_list(reply, reply->count - reply->form->query_count, write_score, out);
}

static Status parse_scores(ParseContext context, const json_t *body, Request *request,
                           ApiError *error) {
    InputReader reader;
    PairFields fields;
    TRY(input_reader_open(context.model, body, request, &reader, error));
    vector_form_create(&reader, write_scores);
    const char *first = body_either(body, body_either(body, "queries", "text_1"), "data_1");
    const char *second = body_either(body, body_either(body, "documents", "items"),
                                     body_either(body, "text_2", "data_2"));
    TRY(input_field_read(&reader, body, first, &fields.queries, error));
    TRY(input_field_read(&reader, body, second, &fields.documents, error));
    if (fields.queries.count > 1 && fields.queries.count != fields.documents.count) {
        return api_error_invalid(error, first, "has %zu items, but must have one, or the %zu of %s",
                                 fields.queries.count, fields.documents.count, second);
    }
    return add_inputs(context, &reader, body, &fields, error);
}

// Reranking.

typedef struct {
    float score;
    size_t index;
} RankedDocument;

// Equals keep their order.
static int compare_ranks(const void *left, const void *right) {
    const RankedDocument *first = left;
    const RankedDocument *second = right;
    int order = (first->score < second->score) - (first->score > second->score);
    return order != 0 ? order : (first->index > second->index) - (first->index < second->index);
}

static void write_ranking(const VectorReply *reply, Bytes *out) {
    const VectorForm *form = reply->form;
    size_t count = reply->count - form->query_count;
    AUTO_FREE RankedDocument *ranked = memory_allocate(count, sizeof *ranked);
    for (size_t i = 0; i < count; i++) {
        ranked[i] = (RankedDocument){score_of(reply, i), i};
    }
    qsort(ranked, count, sizeof *ranked, compare_ranks);
    vectors_write_head(reply, out);
    vectors_write_meta(reply, out);
    json_text_literal(out, "\"results\":[");
    for (size_t i = 0; i < count && (form->top_n == 0 || i < form->top_n); i++) {
        bytes_format(out, "%s{\"index\":%zu,\"relevance_score\":", i > 0 ? "," : "",
                     ranked[i].index);
        json_text_float(out, ranked[i].score);
        if (form->echoes.count > 0) {
            json_text_literal(out, ",\"document\":{\"text\":");
            vectors_write_echo(reply, ranked[i].index, out);
            json_text_literal(out, "}");
        }
        json_text_literal(out, "}");
    }
    json_text_literal(out, "]}");
}

static Status read_ranking_form(const json_t *body, const InputField *documents, VectorForm *form,
                                ApiError *error) {
    const json_t *keys = field_get(body, "rank_fields");
    if (json_array_size(keys) > field_is_text(json_array_get(keys, 0), "text")) {
        return api_error_unsupported(error, "rank_fields", "only a document's text is ranked");
    }
    int32_t top_n = 0;
    bool returns_documents = true;
    TRY(body_capped_int32(body, body_either(body, "top_n", "top_k"), 0, &top_n, error));
    TRY(body_boolean(body, "return_documents", &returns_documents, error));
    form->top_n = (size_t)top_n;
    return returns_documents ? vector_form_echo(form, documents, error) : STATUS_OK;
}

static Status parse_ranking(ParseContext context, const json_t *body, Request *request,
                            ApiError *error) {
    InputReader reader;
    PairFields fields;
    TRY(input_reader_open(context.model, body, request, &reader, error));
    TRY(input_field_read(&reader, body, "query", &fields.queries, error));
    TRY(input_field_read(&reader, body, "documents", &fields.documents, error));
    if (fields.queries.is_list) {
        return api_error_invalid(error, "query", "must be one text");
    }
    VectorForm *form = vector_form_create(&reader, write_ranking);
    TRY(read_ranking_form(body, &fields.documents, form, error));
    return add_inputs(context, &reader, body, &fields, error);
}

const Protocol rerank_protocol =
    VECTOR_PROTOCOL("/v1/rerank", "rerank-", MODEL_RERANKER | MODEL_EMBEDDER, parse_ranking);
const Protocol score_protocol =
    VECTOR_PROTOCOL("/v1/score", "score-", MODEL_RERANKER | MODEL_EMBEDDER, parse_scores);
