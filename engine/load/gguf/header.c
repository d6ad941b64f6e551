#include "engine/load/gguf/header.h"

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/load/gguf_tensors.h"

enum {
    VERSION = 3
};

static void put_integer(Bytes *bytes, size_t size, uint64_t number) {
    bytes_append(bytes, &number, size);
}

static void put_string(Bytes *bytes, Slice string) {
    put_integer(bytes, 8, string.length);
    bytes_append(bytes, string.data, string.length);
}

static void put_value(Bytes *bytes, GgufType type, const json_t *value) {
    if (type == GGUF_STRING) {
        put_string(bytes, field_slice(value));
    } else if (type == GGUF_BOOLEAN) {
        put_integer(bytes, 1, json_is_true(value));
    } else if (type == GGUF_F32) {
        bytes_append(bytes, &(float){(float)json_number_value(value)}, sizeof(float));
    } else {
        INVARIANT(type == GGUF_U32 || type == GGUF_I32);
        put_integer(bytes, 4, (uint64_t)json_integer_value(value));
    }
}

void gguf_header_add(GgufHeader *header, const char *key, GgufType type, json_t *value) {
    if (value == NULL) {
        return;
    }
    Bytes *bytes = &header->entries;
    header->entry_count++;
    put_string(bytes, slice_of(key));
    if (json_is_array(value)) {
        put_integer(bytes, 4, GGUF_LIST);
        put_integer(bytes, 4, type);
        put_integer(bytes, 8, json_array_size(value));
        for (size_t i = 0; i < json_array_size(value); i++) {
            put_value(bytes, type, json_array_get(value, i));
        }
    } else {
        put_integer(bytes, 4, type);
        put_value(bytes, type, value);
    }
    json_decref(value);
}

Status gguf_header_copy(GgufHeader *header, MappedFile file, bool is_left_out(const char *key),
                        Error *error) {
    GgufCursor cursor = {.file = file};
    uint64_t tensor_count = 0;
    uint64_t entry_count = 0;
    TRY(gguf_take_counts(&cursor, &tensor_count, &entry_count, error));
    json_auto_t *seen = json_object();
    for (uint64_t i = 0; i < entry_count; i++) {
        size_t start = cursor.offset;
        Slice key = slice_of("");
        TRY(gguf_take_entry(&cursor, seen, &key, error));
        AUTO_FREE char *name = memory_format("%.*s", (int)key.length, key.data);
        if (!is_left_out(name)) {
            bytes_append(&header->entries, file.data + start, cursor.offset - start);
            header->entry_count++;
        }
    }
    return STATUS_OK;
}

void gguf_header_add_tensor(GgufHeader *header, const HostTensor *tensor, int32_t matrices) {
    Bytes *bytes = &header->tensors;
    header->tensor_count++;
    put_string(bytes, slice_of(tensor->name));
    const int32_t sizes[] = {tensor->columns, tensor->rows / matrices, matrices};
    int32_t rank = matrices > 1 ? 3 : tensor->rows > 1 ? 2 : 1;
    put_integer(bytes, 4, rank);
    for (int32_t i = 0; i < rank; i++) {
        put_integer(bytes, 8, sizes[i]);
    }
    put_integer(bytes, 4, gguf_number_of_format(tensor->format));
    put_integer(bytes, 8, header->data_bytes);
    size_t size = format_bytes(tensor->format, tensor->columns) * tensor->rows;
    header->data_bytes += ROUND_UP(size, GGUF_DEFAULT_ALIGNMENT);
}

void gguf_header_write(const GgufHeader *header, Bytes *bytes) {
    bytes_format(bytes, GGUF_MAGIC);
    put_integer(bytes, 4, VERSION);
    put_integer(bytes, 8, header->tensor_count);
    put_integer(bytes, 8, header->entry_count);
    bytes_append(bytes, header->entries.data, header->entries.length);
    bytes_append(bytes, header->tensors.data, header->tensors.length);
}

void gguf_header_free(GgufHeader *header) {
    bytes_free(&header->entries);
    bytes_free(&header->tensors);
}
