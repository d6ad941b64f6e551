// Embeddings: texts or token ids in, and a vector for each out, in OpenAI's shape or Cohere's.
#include "config/base/numbers.h"
#include "config/base/words.h"
#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/protocols/embeddings/vectors.h"

static Status open_reader(ParseContext context, const json_t *body, Request *request,
                          InputReader *reader, ApiError *error) {
    TRY(input_reader_open(context.model, body, request, reader, error));
    TRY(input_reader_set_prompt(reader, body, error));
    return input_reader_set_dimensions(reader, body,
                                       body_either(body, "dimensions", "output_dimension"), error);
}

static Status add_inputs(InputReader *reader, const InputField *field, ApiError *error) {
    inputs_expect(reader, field, field->count);
    TRY(inputs_add_all(reader, field, 0, error));
    return vector_form_check(reader->request, error);
}

// OpenAI's.

static void write_item(const VectorReply *reply, size_t index, Bytes *out) {
    json_text_literal(out, ",\"object\":\"embedding\",\"embedding\":");
    vectors_write_one(reply, index,
                      reply->form->encodings[VECTOR_BASE64] ? VECTOR_BASE64 : VECTOR_FLOAT, out);
}

static void write_openai(const VectorReply *reply, Bytes *out) {
    vectors_write_list(reply, reply->count, write_item, out);
}

static Status check_word(const json_t *body, const char *name, const char *words,
                         const char *refusal, ApiError *error) {
    const json_t *value = field_get(body, name);
    return value == NULL || words_have(words, field_slice(value))
               ? STATUS_OK
               : api_error_unsupported(error, name, refusal);
}

static Status parse_openai(ParseContext context, const json_t *body, Request *request,
                           ApiError *error) {
    InputReader reader;
    InputField field;
    TRY(open_reader(context, body, request, &reader, error));
    TRY(check_word(body, "encoding_format", "float base64", "must be float or base64", error));
    TRY(check_word(body, "embed_dtype", "float32", "must be float32", error));
    TRY(check_word(body, "endianness", "native little", "must be native or little", error));
    bool is_base64 = field_is_text(field_get(body, "encoding_format"), "base64");
    VectorForm *form = vector_form_create(&reader, write_openai);
    form->encodings[is_base64 ? VECTOR_BASE64 : VECTOR_FLOAT] = true;
    TRY(input_field_read(&reader, body, "input", &field, error));
    return add_inputs(&reader, &field, error);
}

// Cohere's.

static void write_cohere_head(const VectorReply *reply, const char *type, Bytes *out) {
    vectors_write_head(reply, out);
    vectors_write_meta(reply, out);
    json_text_literal(out, "\"texts\":[");
    for (size_t i = 0; i < reply->count; i++) {
        bytes_append(out, ",", i > 0);
        vectors_write_echo(reply, i, out);
    }
    bytes_format(out, "],\"response_type\":\"%s\",\"embeddings\":", type);
}

static void write_all(const VectorReply *reply, VectorEncoding encoding, Bytes *out) {
    for (size_t i = 0; i < reply->count; i++) {
        json_text_literal(out, i > 0 ? "," : "[");
        vectors_write_one(reply, i, encoding, out);
    }
    json_text_literal(out, "]");
}

static void write_floats(const VectorReply *reply, Bytes *out) {
    write_cohere_head(reply, "embeddings_floats", out);
    write_all(reply, VECTOR_FLOAT, out);
    json_text_literal(out, "}");
}

static void write_by_type(const VectorReply *reply, Bytes *out) {
    write_cohere_head(reply, "embeddings_by_type", out);
    char before = '{';
    for (VectorEncoding encoding = 0; encoding < VECTOR_ENCODING_COUNT; encoding++) {
        if (reply->form->encodings[encoding]) {
            bytes_format(out, "%c\"%s\":", before, vector_encoding_names[encoding]);
            write_all(reply, encoding, out);
            before = ',';
        }
    }
    json_text_literal(out, "}}");
}

static Status read_types(const json_t *body, VectorForm *form, ApiError *error) {
    const char *name = "embedding_types";
    const json_t *types = field_get(body, name);
    if (types != NULL && !json_is_array(types)) {
        return api_error_invalid(error, name, "must be a list");
    }
    form->encodings[VECTOR_FLOAT] = json_array_size(types) == 0;
    for (size_t i = 0; i < json_array_size(types); i++) {
        VectorEncoding encoding = 0;
        while (!field_is_text(json_array_get(types, i), vector_encoding_names[encoding])) {
            if (++encoding == VECTOR_ENCODING_COUNT) {
                return api_error_unsupported(error, name,
                                             "may hold only float, base64, binary and ubinary");
            }
        }
        form->encodings[encoding] = true;
    }
    return STATUS_OK;
}

static Status parse_cohere(ParseContext context, const json_t *body, VectorWriter *write,
                           Request *request, ApiError *error) {
    InputReader reader;
    InputField field;
    TRY(open_reader(context, body, request, &reader, error));
    int32_t most = 0;
    TRY(body_capped_int32(body, "max_tokens", 1, &most, error));
    if (most > 0 && !field_is_text(field_get(body, "truncate"), "NONE")) {
        request->truncation.most = (size_t)MIN(most, context.model->info->max_model_len);
    }
    VectorForm *form = vector_form_create(&reader, write);
    TRY(read_types(body, form, error));
    TRY(input_field_read(&reader, body, "texts", &field, error));
    TRY(vector_form_echo(form, &field, error));
    return add_inputs(&reader, &field, error);
}

static Status parse_cohere_1(ParseContext context, const json_t *body, Request *request,
                             ApiError *error) {
    bool has_types = json_array_size(field_get(body, "embedding_types")) > 0;
    return parse_cohere(context, body, has_types ? write_by_type : write_floats, request, error);
}

static Status parse_cohere_2(ParseContext context, const json_t *body, Request *request,
                             ApiError *error) {
    return parse_cohere(context, body, write_by_type, request, error);
}

const Protocol embeddings_protocol =
    VECTOR_PROTOCOL("/v1/embeddings", "embd-", MODEL_EMBEDDER, parse_openai);
const Protocol embed_1_protocol =
    VECTOR_PROTOCOL("/v1/embed", "embd-", MODEL_EMBEDDER, parse_cohere_1);
const Protocol embed_2_protocol =
    VECTOR_PROTOCOL("/v2/embed", "embd-", MODEL_EMBEDDER, parse_cohere_2);
