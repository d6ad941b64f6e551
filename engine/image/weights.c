#include <math.h>
#include <stdio.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/image/encoder.h"

// torch.nn.LayerNorm's, which the norms outside a transformer keep.
#define OUTER_NORM_EPSILON 1e-5f

enum {
    BIASED = TENSOR_BIAS | TENSOR_NEVER_FP8,
};

// SigLIP, from which most families' encoders descend. A norm with a bias is a LayerNorm.
// clang-format off
const TensorSpec SIGLIP_TENSORS[] = {
    {ROLE_PATCHES, "embeddings.patch_embedding.", "patch_embd.",
     {DIM_HIDDEN, DIM_PATCH}, DIM_NONE, BIASED | TENSOR_ANY_SHAPE},
    {ROLE_POSITIONS, "embeddings.position_embedding.", "position_embd.",
     {DIM_POSITIONS, DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_FINAL_NORM, "post_layernorm.", "post_ln.", {DIM_HIDDEN}, DIM_NONE, BIASED},
    {ROLE_MIXER_NORM, "layer_norm1.", "ln1.", {DIM_HIDDEN}, DIM_NONE, BIASED},
    {ROLE_QUERY, "self_attn.q_proj.", "attn_q.", {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, BIASED},
    {ROLE_KEY, "self_attn.k_proj.", "attn_k.", {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, BIASED},
    {ROLE_VALUE, "self_attn.v_proj.", "attn_v.", {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, BIASED},
    {ROLE_OUTPUT, "self_attn.out_proj.", "attn_out.", {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, BIASED},
    {ROLE_FEED_FORWARD_NORM, "layer_norm2.", "ln2.", {DIM_HIDDEN}, DIM_NONE, BIASED},
    {ROLE_UP, "mlp.fc1.", "ffn_up.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, BIASED},
    {ROLE_DOWN, "mlp.fc2.", "ffn_down.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, BIASED},
    {0},
};

// The first converters to GGUF gave each the other's name.
static const TensorSpec SWAPPED_TENSORS[] = {
    {ROLE_UP, "mlp.fc1.", "ffn_down.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, BIASED},
    {ROLE_DOWN, "mlp.fc2.", "ffn_up.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, BIASED},
    {0},
};
// clang-format on

static LayerShape shape_of_layers(const EncoderDescription *description) {
    LayerShape layer = description->family->layer;
    layer.query_heads = layer.kv_heads = description->heads;
    layer.head_size = layer.value_size = description->hidden / description->heads;
    layer.scale = layer.scale > 0 ? layer.scale : sqrt(1.0 / layer.head_size);
    layer.is_bidirectional = layer.fuses_qkv = true;
    layer.mlp_width = description->feed_forward;
    layer.activation = description->activation;
    return layer;
}

static bool knows(const WeightLoader *loader, TensorRole role) {
    return tensors_find(loader->tables, role) != NULL;
}

// A picture stands for both frames of a video's patch, so their weights are added. A folder has
// them as [hidden][channel][frame][y][x].
static Status load_frames(WeightLoader *loader, MatrixPart *part) {
    bool are_apart = loader->checkpoint->metadata != NULL;
    size_t count = (size_t)loader->sizes[DIM_HIDDEN] * loader->sizes[DIM_PATCH];
    size_t run = are_apart ? count : (size_t)loader->sizes[DIM_PATCH] / BITMAP_CHANNELS;
    MatrixPart later;
    TRY(are_apart ? loader_part(loader, ROLE_LATER_PATCHES, &later) : STATUS_OK);
    loader->sizes[DIM_PATCH] *= are_apart ? 1 : 2;
    TRY(loader_part(loader, ROLE_PATCHES, part));
    if (format_is_quantized(part->weights.format) ||
        (are_apart && format_is_quantized(later.weights.format))) {
        return error_set(loader->error, STATUS_UNSUPPORTED, "tensor %s cannot be quantised",
                         part->weights.name);
    }
    float *frames = loader_allocate(loader, 2 * count, sizeof *frames);
    quantization_dequantize(part, frames);
    if (are_apart) {
        quantization_dequantize(&later, frames + count);
    }
    for (size_t i = 0; i < count; i++) {
        frames[i] = frames[i + i / run * run] + frames[i + i / run * run + run];
    }
    int32_t rows = part->weights.rows;
    part->weights =
        (HostTensor){part->weights.name, FORMAT_F32, rows, (int32_t)(count / rows), frames};
    return STATUS_OK;
}

// A convolution whose stride is its size is a matrix, with a patch for its input.
static Status load_patches(WeightLoader *loader, EncoderWeights *weights) {
    MatrixPart part;
    TRY(knows(loader, ROLE_LATER_PATCHES) ? load_frames(loader, &part)
                                          : loader_part(loader, ROLE_PATCHES, &part));
    HostTensor *tensor = &part.weights;
    if (format_is_quantized(tensor->format)) {
        return error_set(loader->error, STATUS_UNSUPPORTED, "tensor %s cannot be in %s",
                         tensor->name, format_name(tensor->format));
    }
    weights->format = tensor->format;
    weights->patch_width = ROUND_UP(tensor->columns, BACKEND_WIDTH_UNIT);
    size_t stored_bytes = format_bytes(tensor->format, tensor->columns);
    size_t padded_bytes = format_bytes(tensor->format, weights->patch_width);
    char *padded = loader_allocate(loader, tensor->rows, padded_bytes);
    for (int32_t i = 0; i < tensor->rows; i++) {
        memcpy(padded + i * padded_bytes, (const char *)tensor->data + i * stored_bytes,
               stored_bytes);
    }
    tensor->columns = weights->patch_width;
    tensor->data = padded;
    return loader_join(loader, MATRIX_STACKED, &part, 1, &weights->patches);
}

// There is a position for each patch of a square tile, or else a square of any size is stretched.
static Status load_positions(WeightLoader *loader, const Processor *processor,
                             EncoderWeights *weights) {
    MatrixPart part;
    TRY(loader_find(loader, ROLE_POSITIONS, &part.weights));
    weights->position_side = processor->has_only_squares ? processor->tile / processor->patch
                                                         : MAX((int32_t)sqrt(part.weights.rows), 1);
    loader->sizes[DIM_POSITIONS] = weights->position_side * weights->position_side;
    TRY(loader_part(loader, ROLE_POSITIONS, &part));
    if (loader->instance != NULL) {
        weights->positions =
            memory_allocate((size_t)part.weights.rows * part.weights.columns, sizeof(float));
        quantization_dequantize(&part, weights->positions);
    }
    return STATUS_OK;
}

// Keeps as many of each axis's as the longest tile has patches. A file may have the two axes of
// each position side by side.
static Status load_axes(WeightLoader *loader, const Processor *processor, EncoderWeights *weights) {
    MatrixPart part;
    TRY(loader_find(loader, ROLE_AXIS_POSITIONS, &part.weights));
    int32_t stored = loader->sizes[DIM_POSITIONS] = part.weights.rows / 2;
    int32_t side = weights->position_side = processor->most_rows * processor->merge;
    TRY(loader_part(loader, ROLE_AXIS_POSITIONS, &part));
    if (stored < side) {
        return error_set(loader->error, STATUS_INVALID,
                         "tensor %s has %d positions, but a picture may need %d", part.weights.name,
                         stored, side);
    }
    bool alternates = loader->checkpoint->metadata == NULL &&
                      tensors_find(loader->tables, ROLE_AXIS_POSITIONS)->shape[1] == DIM_TWO;
    size_t hidden = part.weights.columns;
    weights->has_axes = true;
    if (loader->instance == NULL) {
        return STATUS_OK;
    }
    weights->positions = memory_allocate(2 * hidden * side, sizeof(float));
    for (int32_t i = 0; i < 2 * side; i++) {
        size_t row = alternates ? i % side * 2 + i / side : i / side * stored + i % side;
        format_unpack(part.weights.format, tensor_address(&part.weights, row * hidden), hidden,
                      weights->positions + i * hidden);
    }
    return STATUS_OK;
}

// The file's are for a mean that has been multiplied by the root of its width.
static Status load_standards(WeightLoader *loader, EncoderWeights *weights) {
    float *biases = NULL;
    float *scales = NULL;
    size_t hidden = 0;
    TRY(loader_read(loader, ROLE_POOLED_BIAS, &biases, &hidden));
    TRY(loader_read(loader, ROLE_POOLED_SCALE, &scales, &hidden));
    if (loader->instance != NULL) {
        weights->standards = memory_allocate(2 * hidden, sizeof(float));
        for (size_t i = 0; i < hidden; i++) {
            weights->standards[i] = biases[i] / sqrtf((float)hidden);
            weights->standards[hidden + i] = scales[i] * sqrtf((float)hidden);
        }
    }
    return STATUS_OK;
}

static Status load_rope(WeightLoader *loader, const EncoderDescription *description,
                        RotaryEmbedding *rope) {
    int32_t half = description->hidden / description->heads / 4;
    if (half > 32) {
        return error_set(loader->error, STATUS_UNSUPPORTED, "the encoder's heads may be 128 wide");
    }
    float frequencies[64];
    for (int32_t i = 0; i < 2 * half; i++) {
        frequencies[i] = 1 / powf((float)description->rope_theta, (float)(i % half) / (float)half);
    }
    uint64_t first_half = ((uint64_t)1 << half) - 1;
    *rope = (RotaryEmbedding){.scale = 1, 2 * half, first_half, first_half << half};
    return loader_upload(loader, frequencies, rope->pairs, &rope->frequencies);
}

static Status load_transposed(WeightLoader *loader, TensorRole role, const Matrix **matrix) {
    MatrixPart part;
    TRY(loader_part(loader, role, &part));
    HostTensor stored = part.weights;
    size_t count = (size_t)stored.rows * stored.columns;
    float *values = loader_allocate(loader, 2 * count, sizeof *values);
    quantization_dequantize(&part, values + count);
    for (size_t i = 0; i < count; i++) {
        values[i] = values[count + i % stored.rows * stored.columns + i / stored.rows];
    }
    part.weights = (HostTensor){stored.name, FORMAT_F32, stored.columns, stored.rows, values};
    return loader_join(loader, MATRIX_STACKED, &part, 1, matrix);
}

// Where the file has no weights for it, they are ones.
static Status load_pooled_norm(WeightLoader *loader, Norm *norm) {
    int32_t hidden = loader->sizes[DIM_HIDDEN];
    if (knows(loader, ROLE_POOLED_NORM)) {
        return loader_norm(loader, ROLE_POOLED_NORM, norm);
    }
    TRY(loader_even_norm(loader, hidden, 1, norm));
    // A mean that could have been standardised is still to be multiplied by the root of its width.
    bool lacks_root = knows(loader, ROLE_POOLED_SCALE) && !loader_has(loader, ROLE_POOLED_SCALE);
    norm->epsilon /= lacks_root ? (float)hidden : 1;
    return STATUS_OK;
}

static Status load_projector(WeightLoader *loader, int32_t index, EncoderWeights *weights) {
    Projector *projector = &weights->projectors[index];
    if (index > 0 || loader_has(loader, ROLE_PROJECTOR_NORM)) {
        TRY(loader_norm(loader, ROLE_PROJECTOR_NORM, &projector->norm));
        projector->norm.epsilon = index == 0 ? OUTER_NORM_EPSILON : projector->norm.epsilon;
    }
    if (knows(loader, ROLE_PROJECTOR_UP)) {
        HostTensor up;
        TRY(loader_find(loader, ROLE_PROJECTOR_UP, &up));
        if (up.rows == 0 || up.rows > ENCODER_MAX_WIDTH || up.rows % BACKEND_WIDTH_UNIT != 0) {
            return error_set(loader->error, STATUS_UNSUPPORTED,
                             "tensor %s must have a multiple of %d rows, up to %d", up.name,
                             BACKEND_WIDTH_UNIT, ENCODER_MAX_WIDTH);
        }
        loader->sizes[DIM_PROJECTOR] = up.rows;
        weights->projector_width = MAX(weights->projector_width, up.rows);
        TRY(loader_linear(loader, ROLE_PROJECTOR_UP, &projector->up));
    }
    return tensors_find(loader->tables, ROLE_PROJECTOR)->flags & TENSOR_TRANSPOSED
               ? load_transposed(loader, ROLE_PROJECTOR, &projector->down)
               : loader_linear(loader, ROLE_PROJECTOR, &projector->down);
}

// A folder counts them, and a GGUF gives each the number of its layer.
static Status load_inner_projectors(WeightLoader *loader, const EncoderDescription *description,
                                    EncoderWeights *weights) {
    bool is_gguf = loader->checkpoint->metadata != NULL;
    const TensorSpec *const *usual = loader->tables;
    const TensorTables inner = {description->family->inner_tensors};
    loader->tables = inner;
    loader->layer_prefix = is_gguf ? "deepstack" : "deepstack_merger_list";
    Status status = STATUS_OK;
    for (int32_t i = 0; i < description->processor.inner_rows && status == STATUS_OK; i++) {
        loader_enter(loader, is_gguf ? description->inner_layers[i] : i);
        status = load_projector(loader, 1 + i, weights);
    }
    loader->tables = usual;
    return status;
}

static Status load_layer(WeightLoader *loader, int32_t index, EncoderWeights *weights) {
    HostTensor query;
    HostTensor up;
    loader_enter(loader, index);
    TRY(loader_peek(loader, knows(loader, ROLE_QKV) ? ROLE_QKV : ROLE_QUERY, &query));
    TRY(loader_find(loader, ROLE_UP, &up));
    weights->format = query.format;
    const TensorSpec *const *usual = loader->tables;
    const TensorTables swapped = {SWAPPED_TENSORS, usual[0], usual[1]};
    loader->tables = up.rows != loader->sizes[DIM_MLP] && up.rows == query.rows ? swapped : usual;
    Status status = layer_load(loader, index, &weights->layers[index]);
    loader->tables = usual;
    return status;
}

static Status load_norms(WeightLoader *loader, EncoderWeights *weights) {
    if (knows(loader, ROLE_FINAL_NORM)) {
        TRY(loader_norm(loader, ROLE_FINAL_NORM, &weights->final_norm));
    }
    if (knows(loader, ROLE_PATCH_NORM)) {
        TRY(loader_norm(loader, ROLE_PATCH_NORM, &weights->patch_norm));
        weights->patch_norm.epsilon = weights->final_norm.epsilon = OUTER_NORM_EPSILON;
    }
    return loader_has(loader, ROLE_POOLED_SCALE) ? load_standards(loader, weights) : STATUS_OK;
}

static Status load_encoder(WeightLoader *loader, const EncoderDescription *description,
                           EncoderWeights *weights) {
    const Processor *processor = &description->processor;
    loader->sizes[DIM_PATCH] = BITMAP_CHANNELS * processor->patch * processor->patch;
    loader->sizes[DIM_MERGED] = description_merged_width(description);
    loader->sizes[DIM_TEXT] = processor->row_width;
    TRY(load_patches(loader, weights));
    TRY(knows(loader, ROLE_AXIS_POSITIONS) ? load_axes(loader, processor, weights)
                                           : load_positions(loader, processor, weights));
    TRY(description->rope_theta > 0 ? load_rope(loader, description, &weights->rope) : STATUS_OK);
    TRY(load_norms(loader, weights));
    for (int32_t layer = 0; layer < description->layers; layer++) {
        TRY(load_layer(loader, layer, weights));
    }
    loader_enter(loader, LOADER_NO_LAYER);
    TRY(description->family->pools ? load_pooled_norm(loader, &weights->projectors[0].pooled_norm)
                                   : STATUS_OK);
    TRY(load_projector(loader, 0, weights));
    return load_inner_projectors(loader, description, weights);
}

// Takes the first spelling in which the folder has the patches' matrix, and else the first of all.
static void find_prefixes(WeightLoader *loader, const VisionFamily *family, TensorName *prefix) {
    loader->prefix = prefix->text;
    for (int32_t i = 0; i <= 4; i++) {
        const char *own = family->prefixes[family->prefixes[1] != NULL ? i % 2 : 0];
        loader->top_prefix = i / 2 == 1 ? "model." : "";
        snprintf(prefix->text, sizeof prefix->text, "%s%s", loader->top_prefix, own);
        if (loader_has(loader, ROLE_PATCHES)) {
            return;
        }
    }
}

Status encoder_weights_load(const Checkpoint *checkpoint, const EncoderDescription *description,
                            Instance *instance, EncoderWeights *weights, Error *error) {
    const VisionFamily *family = description->family;
    bool is_gguf = checkpoint->metadata != NULL;
    Architecture architecture = {
        .shape = {.hidden = description->hidden, .norm_epsilon = description->norm_epsilon}};
    for (int32_t layer = 0; layer < description->layers; layer++) {
        architecture.layers[layer] = shape_of_layers(description);
    }
    AUTO_FREE UsedTensors used = {0};
    WeightLoader loader = {checkpoint,
                           &architecture,
                           instance,
                           &used,
                           error,
                           .tables = family->tensors,
                           .aliases = family->aliases,
                           .prefix = "v.",
                           .layer_prefix = is_gguf ? "blk" : family->layer_prefix};
    loader_enter(&loader, LOADER_NO_LAYER);
    TensorName prefix;
    if (!is_gguf) {
        find_prefixes(&loader, family, &prefix);
    }
    weights->has_channel_first = is_gguf || family->has_patch_convolution;
    Status status = load_encoder(&loader, description, weights);
    for (size_t i = 0; i < used.count; i++) {
        weights->parameters += (int64_t)used.items[i].host.rows * used.items[i].host.columns;
    }
    loader_free(&loader);
    return status;
}
