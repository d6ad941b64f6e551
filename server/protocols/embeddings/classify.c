// vLLM's classification: texts or token ids in, and each class's probability out.
#include "config/base/field.h"
#include "server/base/json_text.h"
#include "server/protocols/embeddings/vectors.h"

static void write_item(const VectorReply *reply, size_t index, Bytes *out) {
    const float *probabilities = vectors_get(reply, index);
    size_t best = 0;
    for (size_t i = 1; i < reply->form->width; i++) {
        best = probabilities[i] > probabilities[best] ? i : best;
    }
    const json_t *label = json_array_get(reply->context.model->info->pooler->labels, best);
    json_text_literal(out, ",\"label\":");
    if (label != NULL) {
        json_text_string(out, field_slice(label));
    } else {
        json_text_literal(out, "null");
    }
    bytes_format(out, ",\"num_classes\":%zu,\"probs\":", reply->form->width);
    vectors_write_one(reply, index, VECTOR_FLOAT, out);
}

static void write_classes(const VectorReply *reply, Bytes *out) {
    vectors_write_list(reply, reply->count, write_item, out);
}

static Status parse(ParseContext context, const json_t *body, Request *request, ApiError *error) {
    InputReader reader;
    InputField field;
    TRY(input_reader_open(context.model, body, request, &reader, error));
    TRY(input_field_read(&reader, body, "input", &field, error));
    vector_form_create(&reader, write_classes)->encodings[VECTOR_FLOAT] = true;
    inputs_expect(&reader, &field, field.count);
    TRY(inputs_add_all(&reader, &field, 0, error));
    return vector_form_check(request, error);
}

const Protocol classify_protocol =
    VECTOR_PROTOCOL("/classify", "classify-", MODEL_CLASSIFIER | MODEL_RERANKER, parse);
