// The renderer that these protocols share. It gathers each input's vector, and has the protocol's
// writer make the whole reply from them.
#pragma once

#include "engine/text/tokenizer/slices.h"
#include "server/protocols/embeddings/inputs.h"
#include "server/protocols/openai/values.h"
#include "server/request/served_model.h"

typedef enum {
    VECTOR_FLOAT,
    VECTOR_BASE64,
    VECTOR_BINARY,  // A bit for each sign, in signed bytes.
    VECTOR_UBINARY, // In unsigned bytes.
    VECTOR_ENCODING_COUNT,
} VectorEncoding;

extern const char *const vector_encoding_names[VECTOR_ENCODING_COUNT];

typedef struct VectorReply VectorReply;
typedef void VectorWriter(const VectorReply *reply, Bytes *out);

// What a parser leaves in the request's notes.
typedef struct {
    VectorWriter *write;
    size_t width;
    bool encodings[VECTOR_ENCODING_COUNT]; // Those in which the reply holds the vectors.
    size_t query_count; // Of the inputs, which come first, if scores are cosines.
    size_t top_n;       // Or 0 for all.
    SliceList echoes;   // Texts that the reply repeats, as JSON.
} VectorForm;

struct VectorReply {
    ReplyContext context;
    const VectorForm *form;
    size_t count;
    float *numbers;
    TokenCounts usage;
};

// For a parser. The request owns the result.
VectorForm *vector_form_create(const InputReader *reader, VectorWriter *write);
// Keeps the field's texts in `echoes`.
Status vector_form_echo(VectorForm *form, const InputField *field, ApiError *error);
// Once the request has its inputs: refuses it if the reply could be too large.
Status vector_form_check(const Request *request, ApiError *error);

// For a writer.
const float *vectors_get(const VectorReply *reply, size_t index);
void vectors_write_one(const VectorReply *reply, size_t index, VectorEncoding encoding, Bytes *out);
void vectors_write_echo(const VectorReply *reply, size_t index, Bytes *out);
// Opens the reply's object with its id, model and usage. More members must follow.
void vectors_write_head(const VectorReply *reply, Bytes *out);
// What Cohere's clients read the usage from, and a comma.
void vectors_write_meta(const VectorReply *reply, Bytes *out);
// The whole reply in OpenAI's shape of a list. `write_item` adds members after an item's index.
void vectors_write_list(const VectorReply *reply, size_t count,
                        void (*write_item)(const VectorReply *, size_t, Bytes *), Bytes *out);

void *vectors_open(ReplyContext context);
void vectors_render(void *renderer, const OutputEvent *event);
size_t vectors_size(const void *renderer);
void vectors_close(void *renderer);

#define VECTOR_PROTOCOL(at, prefix, kinds, parser)                                                 \
    {                                                                                              \
        .path = (at), .id_prefix = (prefix), .pools_with = (kinds), .parse = (parser),             \
        .write_error = openai_write_error, .open = vectors_open, .render = vectors_render,         \
        .size = vectors_size, .close = vectors_close,                                              \
    }
