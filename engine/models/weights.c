// Checking and loading are one walk over the model, so that the two cannot disagree.
#include "engine/models/weights.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/load/gguf/tensors.h"

enum {
    MAX_PARTS = 3,
};

typedef struct {
    const Checkpoint *checkpoint;
    const Architecture *architecture;
    Backend *backend;  // NULL when only checking.
    UsedTensors *used; // NULL when loading.
    Error *error;
    char prefix[32]; // Of the names that are asked for.

    Bytes reordered[MAX_PARTS][2]; // Room for a part's weights and bias, used by layer after layer.
} Walk;

// A linear map, named as in the checkpoint less ".weight" and ".bias".
typedef struct {
    const char *name;
    int32_t outputs;
    int32_t inputs;
    bool has_bias;
    bool is_rotated;
} Linear;

static bool is_in_layer(const Walk *walk) {
    return walk->prefix[0] != '\0';
}

static Status find_tensor(Walk *walk, const char *name, const char *suffix, int32_t rows,
                          int32_t columns, HostTensor *tensor) {
    char whole_name[128];
    snprintf(whole_name, sizeof whole_name, "%s%s.%s", walk->prefix, name, suffix);
    TRY(checkpoint_tensor(walk->checkpoint, whole_name, rows, columns, tensor, walk->error));
    if (rows == 1 && format_is_quantized(tensor->format)) {
        return error_set(walk->error, STATUS_UNSUPPORTED, "tensor %s: a vector cannot be in %s",
                         tensor->name, format_name(tensor->format));
    }
    bool may_be_fp8 = rows > 1 && is_in_layer(walk);
    if (tensor->format == FORMAT_FP8 && !may_be_fp8) {
        return error_set(walk->error, STATUS_UNSUPPORTED,
                         "tensor %s: only the layers' matrices can be in FP8", tensor->name);
    }
    UsedTensors *used = walk->used;
    if (used != NULL) {
        used->items =
            memory_grow(used->items, &used->capacity, used->count + 1, sizeof(UsedTensor));
        used->items[used->count++] = (UsedTensor){.host = *tensor, .may_be_fp8 = may_be_fp8};
    }
    return STATUS_OK;
}

// Points `tensor` at a copy in which the two halves of each head are apart.
static void separate_pairs(HostTensor *tensor, int32_t outputs, int32_t head_size, Bytes *copy) {
    size_t bytes = format_bytes(tensor->format, (size_t)tensor->rows * tensor->columns / outputs);
    const char *source = tensor->data;
    bytes_consume(copy, copy->length);
    for (int32_t output = 0; output < outputs; output++) {
        bytes_append(copy, source + gguf_interleaved_row(output, head_size) * bytes, bytes);
    }
    tensor->data = copy->data;
}

static Status find_outputs(Walk *walk, const Linear *linear, bool is_bias, Bytes *room,
                           HostTensor *tensor) {
    TRY(is_bias
            ? find_tensor(walk, linear->name, "bias", 1, linear->outputs, tensor)
            : find_tensor(walk, linear->name, "weight", linear->outputs, linear->inputs, tensor));
    if (walk->used != NULL) {
        walk->used->items[walk->used->count - 1].is_rotated = linear->is_rotated;
    } else if (linear->is_rotated && walk->checkpoint->interleaves_pairs) {
        separate_pairs(tensor, linear->outputs, walk->architecture->shape.head_size, room);
    }
    return STATUS_OK;
}

static Status upload_floats(Walk *walk, const float *values, int32_t count, View *view) {
    const BackendOperations *operations = walk->backend->operations;
    TRY(operations->allocate(walk->backend, count * sizeof *values, view, walk->error));
    operations->upload(walk->backend, *view, values, count * sizeof *values);
    return STATUS_OK;
}

static Status walk_norm(Walk *walk, const char *name, int32_t width, Norm *norm) {
    HostTensor tensor;
    TRY(find_tensor(walk, name, "weight", 1, width, &tensor));
    if (walk->backend == NULL) {
        return STATUS_OK;
    }
    float *values = memory_allocate(width, sizeof *values);
    format_unpack(tensor.format, tensor.data, width, values);
    norm->epsilon = (float)walk->architecture->norm_epsilon;
    Status status = upload_floats(walk, values, width, &norm->weight);
    free(values);
    return status;
}

static Status find_part(Walk *walk, const Linear *linear, Bytes rooms[2], MatrixPart *part) {
    TRY(find_outputs(walk, linear, false, &rooms[0], &part->weights));
    if (linear->has_bias) {
        TRY(find_outputs(walk, linear, true, &rooms[1], &part->bias));
    }
    part->to_fp8 = walk->architecture->to_fp8 && is_in_layer(walk);
    return quantization_scales(walk->checkpoint, &walk->architecture->quantization, &part->weights,
                               &part->scales, walk->error);
}

static Status walk_matrix(Walk *walk, MatrixKind kind, const Linear *linears, int32_t count,
                          Matrix **matrix) {
    MatrixPart parts[MAX_PARTS] = {0};
    Status status = STATUS_OK;
    for (int32_t i = 0; i < count && status == STATUS_OK; i++) {
        status = find_part(walk, &linears[i], walk->reordered[i], &parts[i]);
    }
    if (status == STATUS_OK && walk->backend != NULL) {
        status = walk->backend->operations->load_matrix(walk->backend, kind, parts, count, matrix,
                                                        walk->error);
    }
    for (int32_t i = 0; i < count; i++) {
        free((float *)parts[i].scales.values);
    }
    return status;
}

static Status walk_attention(Walk *walk, LayerWeights *layer) {
    const Architecture *architecture = walk->architecture;
    const ModelShape *shape = &architecture->shape;
    int32_t query_width = shape->query_heads * shape->head_size;
    int32_t kv_width = shape->kv_heads * shape->head_size;
    Linear qkv[] = {
        {"self_attn.q_proj", query_width, shape->hidden, architecture->qkv_bias, true},
        {"self_attn.k_proj", kv_width, shape->hidden, architecture->qkv_bias, true},
        {"self_attn.v_proj", kv_width, shape->hidden, architecture->qkv_bias, false},
    };
    Linear output = {"self_attn.o_proj", shape->hidden, query_width, architecture->output_bias,
                     false};

    TRY(walk_norm(walk, "input_layernorm", shape->hidden, &layer->attention_norm));
    TRY(walk_matrix(walk, MATRIX_STACKED, qkv, COUNT_OF(qkv), &layer->qkv));
    if (architecture->qk_norm) {
        TRY(walk_norm(walk, "self_attn.q_norm", shape->head_size, &layer->query_norm));
        TRY(walk_norm(walk, "self_attn.k_norm", shape->head_size, &layer->key_norm));
    }
    return walk_matrix(walk, MATRIX_STACKED, &output, 1, &layer->output);
}

static Status walk_feed_forward(Walk *walk, LayerWeights *layer) {
    const ModelShape *shape = &walk->architecture->shape;
    bool has_bias = walk->architecture->mlp_bias;
    Linear gate_up[] = {
        {"mlp.gate_proj", shape->feed_forward, shape->hidden, has_bias, false},
        {"mlp.up_proj", shape->feed_forward, shape->hidden, has_bias, false},
    };
    Linear down = {"mlp.down_proj", shape->hidden, shape->feed_forward, has_bias, false};

    TRY(walk_norm(walk, "post_attention_layernorm", shape->hidden, &layer->feed_forward_norm));
    TRY(walk_matrix(walk, MATRIX_GATED, gate_up, COUNT_OF(gate_up), &layer->gate_up));
    return walk_matrix(walk, MATRIX_STACKED, &down, 1, &layer->down);
}

static Status walk_vocabulary(Walk *walk, Weights *weights) {
    const ModelShape *shape = &walk->architecture->shape;
    Linear embedding = {"model.embed_tokens", shape->vocabulary, shape->hidden, false, false};
    Linear head = {"lm_head", shape->vocabulary, shape->hidden, false, false};
    TRY(walk_matrix(walk, MATRIX_STACKED, &embedding, 1, &weights->embedding));
    if (walk->architecture->tied_embeddings) {
        weights->head = weights->embedding;
        return STATUS_OK;
    }
    return walk_matrix(walk, MATRIX_STACKED, &head, 1, &weights->head);
}

static Status walk_model(Walk *walk, Weights *weights) {
    const ModelShape *shape = &walk->architecture->shape;
    TRY(walk_vocabulary(walk, weights));
    TRY(walk_norm(walk, "model.norm", shape->hidden, &weights->final_norm));
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        snprintf(walk->prefix, sizeof walk->prefix, "model.layers.%d.", layer);
        TRY(walk_attention(walk, &weights->layers[layer]));
        TRY(walk_feed_forward(walk, &weights->layers[layer]));
    }
    return STATUS_OK;
}

// A fine-tuned model may have a head of its own under a configuration that still says "tied".
// transformers then uses that head. A head that only repeats the embedding is not loaded.
static Status untie_own_head(const Checkpoint *checkpoint, Architecture *architecture,
                             Error *error) {
    if (!architecture->tied_embeddings || !checkpoint_has(checkpoint, "lm_head.weight")) {
        return STATUS_OK;
    }
    int32_t rows = architecture->shape.vocabulary;
    int32_t columns = architecture->shape.hidden;
    HostTensor embedding;
    HostTensor head;
    TRY(checkpoint_tensor(checkpoint, "model.embed_tokens.weight", rows, columns, &embedding,
                          error));
    TRY(checkpoint_tensor(checkpoint, "lm_head.weight", rows, columns, &head, error));
    size_t bytes = format_bytes(head.format, (size_t)rows * columns);
    architecture->tied_embeddings =
        head.format == embedding.format && memcmp(head.data, embedding.data, bytes) == 0;
    return STATUS_OK;
}

static void count_weights(const UsedTensors *used, Architecture *architecture) {
    ModelShape *shape = &architecture->shape;
    int64_t parameters[FORMAT_COUNT] = {0};
    for (size_t i = 0; i < used->count; i++) {
        const UsedTensor *item = &used->items[i];
        Format format = architecture->to_fp8 && item->may_be_fp8 ? FORMAT_FP8 : item->host.format;
        parameters[format] += (int64_t)item->host.rows * item->host.columns;
    }
    shape->parameters = 0;
    shape->weight_bytes = 0;
    shape->plain_format = FORMAT_F32;
    for (Format format = 0; (int)format < FORMAT_COUNT; format++) {
        shape->parameters += parameters[format];
        shape->bytes_by_format[format] = format_bytes(format, parameters[format]);
        shape->weight_bytes += shape->bytes_by_format[format];
        if (format != FORMAT_FP8 && parameters[format] > parameters[shape->plain_format]) {
            shape->plain_format = format;
        }
    }
    // In a small model, the embedding may outnumber the matrices.
    shape->format = parameters[FORMAT_FP8] > 0 ? FORMAT_FP8 : shape->plain_format;
}

Status weights_check(const Checkpoint *checkpoint, Architecture *architecture, UsedTensors *used,
                     Error *error) {
    TRY(untie_own_head(checkpoint, architecture, error));
    Walk walk = {
        .checkpoint = checkpoint, .architecture = architecture, .used = used, .error = error};
    Weights *unused = memory_allocate(1, sizeof *unused);
    Status status = walk_model(&walk, unused);
    free(unused);
    count_weights(used, architecture);
    return status;
}

Status weights_choose_fp8(const UsedTensors *used, Architecture *architecture, Error *error) {
    for (size_t i = 0; i < used->count; i++) {
        const HostTensor *tensor = &used->items[i].host;
        if (used->items[i].may_be_fp8 && format_is_quantized(tensor->format)) {
            return error_set(error, STATUS_UNSUPPORTED, "tensor %s is already in %s", tensor->name,
                             format_name(tensor->format));
        }
    }
    architecture->to_fp8 = architecture->shape.format != FORMAT_FP8;
    count_weights(used, architecture);
    return STATUS_OK;
}

Status weights_load(const Checkpoint *checkpoint, const Architecture *architecture,
                    Backend *backend, Weights *weights, Error *error) {
    Walk walk = {
        .checkpoint = checkpoint,
        .architecture = architecture,
        .backend = backend,
        .error = error,
    };
    const Rope *rope = &architecture->rope;
    weights->rotation.scale = rope->scale;
    TRY(upload_floats(&walk, rope->frequencies, rope->pairs, &weights->rotation.frequencies));
    Status status = walk_model(&walk, weights);
    for (size_t part = 0; part < MAX_PARTS; part++) {
        bytes_free(&walk.reordered[part][0]);
        bytes_free(&walk.reordered[part][1]);
    }
    return status;
}
