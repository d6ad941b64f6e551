// One pass over a model's tensors, which either checks them or copies them to a device. Checking
// and loading are the same code, so that the two cannot disagree.
//
// A tensor is asked for by its role. The loader finds its name and shape in the family's tables.
#pragma once

#include "config/base/bytes.h"
#include "config/base/memory.h"
#include "engine/architecture/family.h"
#include "engine/load/gguf_tensors.h"
#include "kernels/thread_pool.h"

enum {
    LOADER_MAX_PARTS = 3,
    LOADER_NO_LAYER = -1,
};

typedef struct {
    HostTensor host;
    const TensorSpec *spec;
    TensorName gguf_name;
    int32_t layer;
    bool is_matrix;
    bool rounds_to_fp8; // When the model does.
    bool is_offset;     // It holds its numbers less 1.
    bool is_woven;      // As TENSOR_WOVEN describes.
} UsedTensor;

// In the order of loading. The caller frees `items`.
typedef struct {
    UsedTensor *items;
    size_t count;
    size_t capacity;
} UsedTensors;

// A loaded matrix, for an adapter to find. A part that was cut from a tensor of several has the
// role that it would have had alone.
typedef struct {
    Matrix shape; // A copy, which any thread may read.
    int32_t layer;
    TensorRole roles[LOADER_MAX_PARTS];
    int32_t member;       // Of a group.
    bool is_tiled;        // As in LinearLayout.
    uint64_t fingerprint; // Of a matrix outside the layers, as checkpoint_fingerprint gives it.
} NamedMatrix;

typedef ARRAY_OF(NamedMatrix) NamedMatrices;

// What the layers loaded so far ask of a backend.
typedef struct {
    int32_t kv_layers;
    int64_t state_size; // In floats.
    int32_t width;      // As in StepLimits.
    int32_t projected;  // The width of Activations.projected.
    int32_t mixed;      // The width of Activations.mixed.
    int32_t gated;      // The width of Activations.gated.
    int32_t encoder_head_size;
    bool has_gates; // In attention.
    bool has_other_norms;
    LinearShape linear;
    LinearRule linear_rule;
    bool has_experts;
    bool has_shared_member;
} LayerNeeds;

typedef struct {
    const Checkpoint *checkpoint;
    const Architecture *architecture;
    Instance *instance; // NULL when only checking.
    UsedTensors *used;  // NULL when loading.
    Error *error;
    const TensorSpec *const *tables;
    const TensorAlias *aliases; // May be NULL.
    const char *prefix;         // Of a name, in these files.
    const char *top_prefix;     // Of one with TENSOR_AT_TOP. May be NULL.
    const char *layer_prefix;   // Between that and a layer's number.

    int32_t layer;
    int32_t expert;
    int32_t sizes[DIM_COUNT];
    LayerNeeds needs;
    NamedMatrices *named; // May be NULL.

    Bytes reordered[LOADER_MAX_PARTS][2]; // A part's weights and bias, used by layer after layer.
    ThreadPool *threads;                  // Once a coded matrix has needed them.
    void **held;
    size_t held_count;
    size_t held_capacity;
} WeightLoader;

// Makes `layer`, which may be LOADER_NO_LAYER, the one that roles and shapes refer to.
void loader_enter(WeightLoader *loader, int32_t layer);
static inline const LayerShape *loader_layer(const WeightLoader *loader) {
    return &loader->architecture->layers[loader->layer];
}

void loader_free(WeightLoader *loader);
// Zeroed memory that lasts until loader_release, which ends each layer.
void *loader_allocate(WeightLoader *loader, size_t count, size_t size);
void loader_release(WeightLoader *loader);

// `suffix` is "weight" or "bias".
TensorName loader_gguf_name(const TensorSpec *spec, int32_t layer, const char *suffix);
// As transformers names the module, less the model's prefix: by the table, or by the family's
// alias.
TensorName loader_module_name(const Family *family, const TensorSpec *spec, int32_t layer,
                              bool is_aliased);
// As LinearLayout.is_tiled says.
bool loader_tiles_heads(const WeightLoader *loader);

// Dummy weights have no tensor that is asked about.
bool loader_has(const WeightLoader *loader, TensorRole role);
// Whether the files hold it as TENSOR_WOVEN describes. It comes in its table's shape all the same.
bool loader_is_woven(const WeightLoader *loader, TensorRole role);
// Only finds it, in any shape.
Status loader_find(const WeightLoader *loader, TensorRole role, HostTensor *tensor);
// Only finds it, and checks its shape.
Status loader_peek(const WeightLoader *loader, TensorRole role, HostTensor *tensor);

// Takes `size` floats of the slot of state, and returns their offset.
int32_t loader_take_state(WeightLoader *loader, int64_t size);

// Small tensors, which a device keeps in float32. `*values` lasts as loader_allocate's memory does.
Status loader_read(WeightLoader *loader, TensorRole role, float **values, size_t *count);
Status loader_upload(WeightLoader *loader, const float *values, size_t count, View *view);
Status loader_vector(WeightLoader *loader, TensorRole role, View *view);
// With any bias that it has.
Status loader_vectors(WeightLoader *loader, TensorRole role, View *weight, View *bias);
// Leaves `loaded` absent if nothing is rotated.
Status loader_rope(WeightLoader *loader, const Rope *rope, RotaryEmbedding *loaded);
Status loader_norm(WeightLoader *loader, TensorRole role, Norm *norm);
// A norm that no file has, whose `width` weights are all `weight`.
Status loader_even_norm(WeightLoader *loader, int32_t width, float weight, Norm *norm);
// A norm whose weights are the file's times `scale`.
Status loader_scaled_norm(WeightLoader *loader, TensorRole role, float scale, Norm *norm);
// The weights of the `count` roles from `first`, side by side and `width` wide, and their state.
Status loader_convolution(WeightLoader *loader, TensorRole first, int32_t count, int32_t width,
                          Convolution *convolution);

// One matrix, whose parts are the `count` roles from `first`.
Status loader_matrix(WeightLoader *loader, MatrixKind kind, TensorRole first, int32_t count,
                     const Matrix **matrix);
Status loader_linear(WeightLoader *loader, TensorRole role, const Matrix **matrix);

// A matrix or a group may also be put together from parts, or slices of them, which last as
// loader_allocate's memory does. When only checking, a quantised part may have no data.
Status loader_part(WeightLoader *loader, TensorRole role, MatrixPart *part);
// Whether that would give a part that can share a group with `other`, which has its shape.
bool loader_is_like(const WeightLoader *loader, TensorRole role, const MatrixPart *other);
Status loader_join(WeightLoader *loader, MatrixKind kind, const MatrixPart *parts, int32_t count,
                   const Matrix **matrix);
// Lists a matrix that has been joined. `roles` has one for each part.
void loader_name(WeightLoader *loader, const Matrix *matrix, const MatrixPart *parts,
                 const TensorRole *roles);
// Lists each member, which has one part.
void loader_name_members(WeightLoader *loader, const MatrixGroup *group, TensorRole role);
Status loader_slice(WeightLoader *loader, const MatrixPart *whole, int32_t first_row, int32_t rows,
                    MatrixPart *slice);
Status loader_group(WeightLoader *loader, MatrixKind kind, const MatrixPart *parts, int32_t count,
                    const MatrixGroup **group);
