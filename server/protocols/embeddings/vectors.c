#include "server/protocols/embeddings/vectors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/base64.h"
#include "config/base/calendar.h"
#include "config/base/memory.h"
#include "server/base/json_text.h"
#include "server/base/limits.h"

enum {
    ITEM_BYTES = 128, // More than the keys, index and score of one input take.
};

const char *const vector_encoding_names[] = {"float", "base64", "binary", "ubinary"};

static void free_form(void *notes) {
    VectorForm *form = notes;
    slice_list_free(&form->echoes);
    free(form);
}

VectorForm *vector_form_create(const InputReader *reader, VectorWriter *write) {
    int32_t dimensions = reader->pooling.dimensions;
    VectorForm *form = memory_allocate(1, sizeof *form);
    form->write = write;
    form->width = (size_t)(dimensions > 0 ? dimensions : reader->model->info->pooler->width);
    reader->request->notes = form;
    reader->request->free_notes = free_form;
    return form;
}

Status vector_form_echo(VectorForm *form, const InputField *field, ApiError *error) {
    for (size_t i = 0; i < field->count; i++) {
        Slice text;
        TRY(input_field_text(field, i, &text, error));
        json_text_string(&form->echoes.bytes, text);
        slice_list_close_item(&form->echoes);
    }
    return STATUS_OK;
}

// Of the vectors and the reply together, at most.
static size_t bytes_needed(const Request *request) {
    static const size_t bytes_a_number[] = {JSON_TEXT_FLOAT_BYTES + 1, 6, 1, 1};
    const VectorForm *form = request->notes;
    size_t each = sizeof(float);
    for (size_t i = 0; i < VECTOR_ENCODING_COUNT; i++) {
        each += form->encodings[i] ? bytes_a_number[i] : 0;
    }
    return request->prompt_count * (ITEM_BYTES + each * form->width) + form->echoes.bytes.length;
}

Status vector_form_check(const Request *request, ApiError *error) {
    if (bytes_needed(request) > LIMIT_REPLY_BYTES) {
        return api_error_set(error, 400, "reply_too_large",
                             "the reply could be over %d bytes; send fewer inputs",
                             LIMIT_REPLY_BYTES);
    }
    return STATUS_OK;
}

const float *vectors_get(const VectorReply *reply, size_t index) {
    return reply->numbers + index * reply->form->width;
}

// The first dimension is the highest bit, as NumPy packs them. It is set for a positive number.
static void write_bits(const float *vector, size_t width, bool is_signed, Bytes *out) {
    for (size_t first = 0; first < width; first += 8) {
        int byte = 0;
        for (size_t i = first; i < first + 8; i++) {
            byte = byte << 1 | (i < width && vector[i] > 0);
        }
        byte -= is_signed ? 128 : 0;
        json_text_literal(out, first > 0 ? "," : "");
        json_text_literal(out, byte < 0 ? "-" : "");
        json_text_count(out, (size_t)abs(byte));
    }
}

void vectors_write_one(const VectorReply *reply, size_t index, VectorEncoding encoding,
                       Bytes *out) {
    const float *vector = vectors_get(reply, index);
    size_t width = reply->form->width;
    json_text_literal(out, encoding == VECTOR_BASE64 ? "\"" : "[");
    if (encoding == VECTOR_BASE64) {
        base64_encode((Slice){(const char *)vector, width * sizeof *vector}, out);
    } else if (encoding == VECTOR_FLOAT) {
        for (size_t i = 0; i < width; i++) {
            bytes_append(out, ",", i > 0);
            json_text_float(out, vector[i]);
        }
    } else {
        write_bits(vector, width, encoding == VECTOR_BINARY, out);
    }
    json_text_literal(out, encoding == VECTOR_BASE64 ? "\"" : "]");
}

void vectors_write_echo(const VectorReply *reply, size_t index, Bytes *out) {
    Slice echo = slice_list_get(&reply->form->echoes, index);
    bytes_append(out, echo.data, echo.length);
}

void vectors_write_head(const VectorReply *reply, Bytes *out) {
    bytes_format(out, "{\"id\":\"%s\",\"model\":", reply->context.id);
    json_text_string(out, slice_of(reply->context.model->name));
    bytes_format(out, ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"total_tokens\":%" PRId64 "},",
                 reply->usage.prompt, reply->usage.prompt);
}

void vectors_write_meta(const VectorReply *reply, Bytes *out) {
    bytes_format(out, "\"meta\":{\"billed_units\":{\"input_tokens\":%" PRId64 "}},",
                 reply->usage.prompt);
}

void vectors_write_list(const VectorReply *reply, size_t count,
                        void (*write_item)(const VectorReply *, size_t, Bytes *), Bytes *out) {
    vectors_write_head(reply, out);
    bytes_format(out, "\"object\":\"list\",\"created\":%" PRId64 ",\"data\":[",
                 (int64_t)calendar_seconds());
    for (size_t i = 0; i < count; i++) {
        json_text_literal(out, i > 0 ? ",{\"index\":" : "{\"index\":");
        json_text_count(out, i);
        write_item(reply, i, out);
        json_text_literal(out, "}");
    }
    json_text_literal(out, "]}");
}

void *vectors_open(ReplyContext context) {
    VectorReply *reply = memory_allocate(1, sizeof *reply);
    *reply = (VectorReply){context, context.request->notes, .count = context.request->prompt_count};
    reply->numbers = memory_allocate(reply->count * reply->form->width, sizeof(float));
    return reply;
}

void vectors_render(void *renderer, const OutputEvent *event) {
    VectorReply *reply = renderer;
    size_t width = reply->form->width;
    if (event->kind == OUTPUT_VECTOR) {
        INVARIANT((size_t)event->width == width);
        memcpy(reply->numbers + event->choice * width, event->vector, width * sizeof(float));
    } else if (event->kind == OUTPUT_USAGE) {
        reply->usage = event->usage;
        reply->form->write(reply, reply->context.out);
    }
}

size_t vectors_size(const void *renderer) {
    return bytes_needed(((const VectorReply *)renderer)->context.request);
}

void vectors_close(void *renderer) {
    VectorReply *reply = renderer;
    free(reply->numbers);
    free(reply);
}
