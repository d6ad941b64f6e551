#include "engine/load/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/sampling.h"

void checkpoint_close(Checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        free((char *)checkpoint->tensors[i].host.name);
        free(checkpoint->tensors[i].unsupported);
    }
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        mapping_close(checkpoint->files[i]);
    }
    free(checkpoint->tensors);
    free(checkpoint->files);
    json_decref(checkpoint->config);
    json_decref(checkpoint->generation_config);
    json_decref(checkpoint->metadata);
    *checkpoint = (Checkpoint){0};
}

Status checkpoint_confirm(const Checkpoint *checkpoint, Status status, Error *error) {
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        TRY(mapping_confirm(checkpoint->files[i], error));
    }
    return status;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const CheckpointTensor *)left)->host.name,
                  ((const CheckpointTensor *)right)->host.name);
}

const CheckpointTensor *checkpoint_entry(const Checkpoint *checkpoint, const char *name) {
    if (checkpoint->tensor_count == 0) { // As when only the configuration has been read.
        return NULL;
    }
    CheckpointTensor key = {.host.name = name};
    return bsearch(&key, checkpoint->tensors, checkpoint->tensor_count, sizeof key, compare_names);
}

bool checkpoint_has(const Checkpoint *checkpoint, const char *name) {
    return checkpoint_entry(checkpoint, name) != NULL;
}

const CheckpointTensor *checkpoint_integers(const Checkpoint *checkpoint, const char *name) {
    const CheckpointTensor *found = checkpoint_entry(checkpoint, name);
    return found != NULL && found->integers != INTEGERS_NONE ? found : NULL;
}

Status checkpoint_find(const Checkpoint *checkpoint, const char *name, HostTensor *tensor,
                       Error *error) {
    const CheckpointTensor *found = checkpoint_entry(checkpoint, name);
    if (found == NULL) {
        return error_set(error, STATUS_INVALID, "tensor %s is missing", name);
    }
    if (found->unsupported != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "tensor %s: %s", name, found->unsupported);
    }
    *tensor = found->host;
    return STATUS_OK;
}

Status checkpoint_tensor(const Checkpoint *checkpoint, const char *name, int32_t rows,
                         int32_t columns, HostTensor *tensor, Error *error) {
    TRY(checkpoint_find(checkpoint, name, tensor, error));
    if (tensor->rows != rows || tensor->columns != columns) {
        return error_set(error, STATUS_INVALID,
                         "tensor %s is %d x %d, but the configuration calls for %d x %d",
                         tensor->name, tensor->rows, tensor->columns, rows, columns);
    }
    return STATUS_OK;
}

Status checkpoint_map(Checkpoint *checkpoint, const char *path, MappedFile *file, Error *error) {
    Mapping *mapping = NULL;
    TRY(mapping_open(path, &mapping, error));
    MEMORY_APPEND(checkpoint->files, checkpoint->file_count, checkpoint->file_capacity, mapping);
    *file = mapping_bytes(mapping);
    return STATUS_OK;
}

CheckpointTensor *checkpoint_add(Checkpoint *checkpoint, const char *name) {
    checkpoint->tensors = memory_grow(checkpoint->tensors, &checkpoint->tensor_capacity,
                                      checkpoint->tensor_count + 1, sizeof(CheckpointTensor));
    CheckpointTensor *tensor = &checkpoint->tensors[checkpoint->tensor_count++];
    *tensor = (CheckpointTensor){.host.name = memory_format("%s", name)};
    return tensor;
}

Status checkpoint_add_dimension(HostTensor *tensor, int32_t size, Error *error) {
    if (__builtin_mul_overflow(tensor->rows, tensor->columns, &tensor->rows)) {
        return error_set(error, STATUS_INVALID, "shape has more than %d rows", INT32_MAX);
    }
    tensor->columns = size;
    return STATUS_OK;
}

static uintptr_t start_of(const CheckpointTensor *tensor) {
    return (uintptr_t)tensor->host.data;
}

// An empty tensor goes before a full one that starts at the same place.
static int compare_places(const void *left_tensor, const void *right_tensor) {
    const CheckpointTensor *left = left_tensor;
    const CheckpointTensor *right = right_tensor;
    if (start_of(left) != start_of(right)) {
        return start_of(left) < start_of(right) ? -1 : 1;
    }
    return (left->bytes > right->bytes) - (left->bytes < right->bytes);
}

Status checkpoint_sort(Checkpoint *checkpoint, Error *error) {
    CheckpointTensor *tensors = checkpoint->tensors;
    if (checkpoint->tensor_count == 0) {
        return error_set(error, STATUS_INVALID, "the model has no tensors");
    }
    // With no overlaps, a model cannot take more memory than its files' size accounts for.
    qsort(tensors, checkpoint->tensor_count, sizeof *tensors, compare_places);
    for (size_t i = 1; i < checkpoint->tensor_count; i++) {
        if (start_of(&tensors[i - 1]) + tensors[i - 1].bytes > start_of(&tensors[i])) {
            return error_set(error, STATUS_INVALID, "tensors %s and %s overlap",
                             tensors[i - 1].host.name, tensors[i].host.name);
        }
    }
    qsort(tensors, checkpoint->tensor_count, sizeof *tensors, compare_names);
    for (size_t i = 1; i < checkpoint->tensor_count; i++) {
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0) {
            return error_set(error, STATUS_INVALID, "tensor %s appears twice",
                             tensors[i].host.name);
        }
    }
    return STATUS_OK;
}

uint64_t checkpoint_fingerprint(const HostTensor *tensor) {
    if (tensor->data == NULL || tensor->format == FORMAT_FP8 ||
        format_is_quantized(tensor->format)) {
        return 0;
    }
    uint64_t fingerprint = tensor->columns;
    for (size_t row = 0; row < (size_t)tensor->rows; row++) {
        uint64_t rounded = 0;
        float values[sizeof rounded / sizeof(uint16_t)] = {0};
        format_unpack(tensor->format, tensor_address(tensor, row * tensor->columns),
                      MIN(COUNT_OF(values), (size_t)tensor->columns), values);
        format_pack(FORMAT_BF16, values, COUNT_OF(values), &rounded);
        fingerprint = sampling_mix(fingerprint + rounded);
    }
    return fingerprint | 1;
}
