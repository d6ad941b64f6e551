// A model as it lies on disk: a configuration and named tensors. Whatever the files' format, the
// configuration is as transformers spells it. Tensors have the names that the files give them.
// A tensor's last dimension is its columns, and all the others together are its rows.
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "engine/load/mapping.h"
#include "kernels/quant/format.h"

// What a quantised checkpoint keeps its codes in.
typedef enum {
    INTEGERS_NONE,
    INTEGERS_I8,
    INTEGERS_U8,
    INTEGERS_I32,
} IntegerType;

typedef struct {
    HostTensor host; // Owns its name. Its data lies in one of the checkpoint's files.
    size_t bytes;
    char *unsupported;    // Why no backend could take it, or NULL. Harmless until a model needs it.
    IntegerType integers; // If it has one, it is unsupported, but `host` has its shape.
} CheckpointTensor;

// `(Checkpoint){0}` is empty.
typedef struct {
    json_t *config;
    json_t *generation_config; // May be NULL.
    json_t *metadata;          // A GGUF file's, or NULL.
    CheckpointTensor *tensors; // In order of name, once sorted.
    size_t tensor_count;
    size_t tensor_capacity;
    Mapping **files;
    size_t file_count;
    size_t file_capacity;
} Checkpoint;

// Unmaps the files, and leaves `checkpoint` empty.
void checkpoint_close(Checkpoint *checkpoint);

// Ends any work on the files' bytes, whose outcome was `status`. If a file has changed under it,
// that is the failure, whatever the work made of it.
Status checkpoint_confirm(const Checkpoint *checkpoint, Status status, Error *error);

bool checkpoint_has(const Checkpoint *checkpoint, const char *name);
// In any dtype, or NULL.
const CheckpointTensor *checkpoint_entry(const Checkpoint *checkpoint, const char *name);
// The tensor of this name. It lasts until the checkpoint is closed.
Status checkpoint_find(const Checkpoint *checkpoint, const char *name, HostTensor *tensor,
                       Error *error);
// NULL unless there is a tensor of integers by this name.
const CheckpointTensor *checkpoint_integers(const Checkpoint *checkpoint, const char *name);
// As checkpoint_find, for a tensor that must have this shape.
Status checkpoint_tensor(const Checkpoint *checkpoint, const char *name, int32_t rows,
                         int32_t columns, HostTensor *tensor, Error *error);

// For the reader of a format, which maps files, adds their tensors, and lastly sorts.
Status checkpoint_map(Checkpoint *checkpoint, const char *path, MappedFile *file, Error *error);
// Returns a tensor that is zeroed but for its name, and valid until the next is added.
CheckpointTensor *checkpoint_add(Checkpoint *checkpoint, const char *name);
// Makes `size` the tensor's columns, and folds those that it had into its rows.
Status checkpoint_add_dimension(HostTensor *tensor, int32_t size, Error *error);
// Refuses tensors that share a name or any bytes.
Status checkpoint_sort(Checkpoint *checkpoint, Error *error);

// Tells two embeddings apart, whichever plain formats they are in, by a few numbers of every row.
// Training changes all of a row or none. 0 for one that is quantised, or has no data.
uint64_t checkpoint_fingerprint(const HostTensor *tensor);
