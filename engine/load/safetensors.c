// A safetensors file is a little-endian 64-bit length, a JSON header of that length, and the data.
// The header maps each tensor's name to its dtype, its shape and its offsets within the data.
#include "engine/load/safetensors.h"

#include <dirent.h>
#include <endian.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/load/model_json.h"

typedef struct {
    const char *name;
    Format format; // For integers, one of the same size.
    IntegerType integers;
} Dtype;

static const Dtype DTYPES[] = {
    {"F32", FORMAT_F32, INTEGERS_NONE},   {"F16", FORMAT_F16, INTEGERS_NONE},
    {"BF16", FORMAT_BF16, INTEGERS_NONE}, {"F8_E4M3", FORMAT_FP8, INTEGERS_NONE},
    {"I8", FORMAT_FP8, INTEGERS_I8},      {"U8", FORMAT_FP8, INTEGERS_U8},
    {"F8_E8M0", FORMAT_FP8, INTEGERS_U8}, {"I32", FORMAT_F32, INTEGERS_I32},
};

static const Dtype *find_dtype(const char *name) {
    for (size_t i = 0; i < COUNT_OF(DTYPES); i++) {
        if (strcmp(name, DTYPES[i].name) == 0) {
            return &DTYPES[i];
        }
    }
    return NULL;
}

static Status read_place(json_t *entry, MappedFile data, CheckpointTensor *tensor, Error *error) {
    json_int_t begin = 0;
    json_int_t end = 0;
    if (json_unpack(entry, "{s:[II!]}", "data_offsets", &begin, &end) != 0 || begin < 0 ||
        end < begin) {
        return error_set(error, STATUS_INVALID, "data_offsets must be a beginning and an end");
    }
    if ((uint64_t)end > data.length) {
        return error_set(error, STATUS_INVALID,
                         "data_offsets end at byte %lld of %zu: the file may be cut short", end,
                         data.length);
    }
    tensor->host.data = data.data + begin;
    tensor->bytes = (size_t)(end - begin);
    return STATUS_OK;
}

static Status read_size(const json_t *value, int32_t *size, Error *error) {
    json_int_t number = json_is_integer(value) ? json_integer_value(value) : -1;
    if (number < 0 || number > INT32_MAX) {
        return error_set(error, STATUS_INVALID, "shape must hold integers from 0 to %d", INT32_MAX);
    }
    *size = (int32_t)number;
    return STATUS_OK;
}

static Status read_tensor(json_t *entry, MappedFile data, CheckpointTensor *tensor, Error *error) {
    TRY(read_place(entry, data, tensor, error));
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    if (dtype == NULL || !json_is_array(shape)) {
        return error_set(error, STATUS_INVALID, "dtype must be a string, and shape a list");
    }
    const Dtype *known = find_dtype(dtype);
    if (known == NULL || known->integers != INTEGERS_NONE) {
        tensor->unsupported = memory_format("dtype %s is not BF16, F16, F32 or F8_E4M3", dtype);
    }
    if (known == NULL) {
        return STATUS_OK;
    }
    HostTensor *host = &tensor->host;
    host->format = known->format;
    tensor->integers = known->integers;
    host->rows = host->columns = 1;
    for (size_t i = 0; i < json_array_size(shape); i++) {
        int32_t size = 0;
        TRY(read_size(json_array_get(shape, i), &size, error));
        TRY(checkpoint_add_dimension(host, size, error));
    }
    // Two sizes of 31 bits, at four bytes a number, cannot overflow.
    size_t needed = format_bytes(host->format, (size_t)host->rows * (size_t)host->columns);
    if (needed != tensor->bytes) {
        return error_set(error, STATUS_INVALID, "shape takes %zu bytes, but data_offsets span %zu",
                         needed, tensor->bytes);
    }
    return STATUS_OK;
}

static Status read_tensors(json_t *header, MappedFile data, Checkpoint *checkpoint, Error *error) {
    if (!json_is_object(header)) {
        return error_set(error, STATUS_INVALID, "the header is not a JSON object");
    }
    FOR_EACH_MEMBER(name, entry, header) {
        if (strcmp(name, "__metadata__") != 0) {
            Status status = read_tensor(entry, data, checkpoint_add(checkpoint, name), error);
            TRY(error_wrap(error, status, "tensor %s", name));
        }
    }
    return STATUS_OK;
}

static Status read_header(MappedFile file, Checkpoint *checkpoint, Error *error) {
    uint64_t length = 0;
    if (file.length < sizeof length) {
        return error_set(error, STATUS_INVALID, "cut short before the header's length");
    }
    memcpy(&length, file.data, sizeof length);
    length = le64toh(length);
    if (length > SAFETENSORS_MAX_JSON_BYTES) {
        return error_set(error, STATUS_INVALID,
                         "the header's length, %" PRIu64 ", is over %d bytes: this may not be a "
                         "safetensors file, but a Git LFS pointer or an error page",
                         length, SAFETENSORS_MAX_JSON_BYTES);
    }
    size_t data_start = sizeof length + length;
    if (data_start > file.length) {
        return error_set(error, STATUS_INVALID, "cut short within the header");
    }
    json_error_t cause;
    const char *text = (const char *)file.data + sizeof length;
    json_auto_t *header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &cause);
    if (header == NULL) {
        return error_set(error, STATUS_INVALID, "header: %s", cause.text);
    }
    MappedFile data = {file.data + data_start, file.length - data_start};
    return read_tensors(header, data, checkpoint, error);
}

static Status read_file(const char *folder, const char *name, Checkpoint *checkpoint,
                        Error *error) {
    AUTO_FREE char *path = memory_format("%s/%s", folder, name);
    MappedFile file;
    TRY(checkpoint_map(checkpoint, path, &file, error));
    return error_wrap(error, read_header(file, checkpoint, error), "%s", path);
}

static Status read_shards(const char *folder, json_t *weight_map, Checkpoint *checkpoint,
                          Error *error) {
    if (json_object_size(weight_map) == 0) {
        return error_set(error, STATUS_INVALID,
                         SAFETENSORS_INDEX ": weight_map is missing or empty");
    }
    json_auto_t *done = json_object(); // The set of shards read so far.
    FOR_EACH_MEMBER(tensor, value, weight_map) {
        const char *shard = json_string_value(value);
        if (shard == NULL || strchr(shard, '/') != NULL) {
            return error_set(error, STATUS_INVALID,
                             SAFETENSORS_INDEX
                             ": weight_map: %s must name a file in the model's folder",
                             tensor);
        }
        if (json_object_get(done, shard) == NULL) {
            json_object_set_new(done, shard, json_true());
            TRY(read_file(folder, shard, checkpoint, error));
        }
    }
    return STATUS_OK;
}

static bool exists(const char *folder, const char *name) {
    AUTO_FREE char *path = memory_format("%s/%s", folder, name);
    return access(path, F_OK) == 0;
}

// As in transformers, a single file wins over an index.
static Status read_weights(const char *folder, Checkpoint *checkpoint, Error *error) {
    if (exists(folder, SAFETENSORS_FILE) || !exists(folder, SAFETENSORS_INDEX)) {
        return read_file(folder, SAFETENSORS_FILE, checkpoint, error);
    }
    json_auto_t *index = NULL;
    TRY(model_json_read_in(folder, SAFETENSORS_INDEX, SAFETENSORS_MAX_JSON_BYTES, &index, error));
    return read_shards(folder, json_object_get(index, "weight_map"), checkpoint, error);
}

static int is_gguf_entry(const struct dirent *entry) {
    return fnmatch("*.gguf", entry->d_name, FNM_CASEFOLD | FNM_PERIOD) == 0;
}

// A folder often holds several GGUF models, so none is chosen for the user.
static Status refuse_gguf_folder(const char *folder, Error *error) {
    AUTO_FREE struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_gguf_entry, alphasort);
    Status status = STATUS_OK;
    if (count > 0) {
        status =
            error_set(error, STATUS_INVALID,
                      "%s: has no " SAFETENSORS_FILE ": name one of its GGUF files, such as %s",
                      folder, entries[0]->d_name);
    }
    for (int i = 0; i < count; i++) {
        free(entries[i]);
    }
    return status;
}

// ModelOpt's older checkpoints say how they are quantised only in a file of their own.
static Status read_modelopt_file(const char *folder, json_t *config, Error *error) {
    if (field_get(config, "quantization_config") != NULL || !exists(folder, MODELOPT_FILE)) {
        return STATUS_OK;
    }
    json_t *own = NULL;
    TRY(model_json_read_in(folder, MODELOPT_FILE, SAFETENSORS_MAX_JSON_BYTES, &own, error));
    json_object_set_new(own, "quant_method", json_string("modelopt"));
    json_object_set_new(config, "quantization_config", own);
    return STATUS_OK;
}

Status safetensors_open_configuration(const char *folder, Checkpoint *checkpoint, Error *error) {
    TRY(model_json_read_in(folder, "config.json", SAFETENSORS_MAX_JSON_BYTES, &checkpoint->config,
                           error));
    TRY(read_modelopt_file(folder, checkpoint->config, error));
    if (exists(folder, "generation_config.json")) {
        return model_json_read_in(folder, "generation_config.json", SAFETENSORS_MAX_JSON_BYTES,
                                  &checkpoint->generation_config, error);
    }
    // Older models have their defaults for sampling here, where transformers still looks for them.
    checkpoint->generation_config = json_incref(checkpoint->config);
    return STATUS_OK;
}

Status safetensors_open(const char *folder, Checkpoint *checkpoint, Error *error) {
    if (!exists(folder, SAFETENSORS_FILE) && !exists(folder, SAFETENSORS_INDEX)) {
        TRY(refuse_gguf_folder(folder, error));
    }
    TRY(safetensors_open_configuration(folder, checkpoint, error));
    TRY(read_weights(folder, checkpoint, error));
    return checkpoint_sort(checkpoint, error);
}

Status safetensors_open_file(const char *folder, const char *name, Checkpoint *checkpoint,
                             Error *error) {
    TRY(read_file(folder, name, checkpoint, error));
    return checkpoint_sort(checkpoint, error);
}
