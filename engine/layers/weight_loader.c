#include "engine/layers/weight_loader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/architecture/coded_matrix.h"
#include "engine/architecture/quant_recipe.h"
#include "engine/layers/dummy_weights.h"

void loader_enter(WeightLoader *loader, int32_t layer) {
    const ModelShape *model = &loader->architecture->shape;
    int32_t *sizes = loader->sizes;
    loader->layer = layer;
    sizes[DIM_ONE] = 1;
    sizes[DIM_TWO] = 2;
    sizes[DIM_THREE] = 3;
    sizes[DIM_HIDDEN] = model->hidden;
    sizes[DIM_VOCABULARY] = model->vocabulary;
    sizes[DIM_QUERY_RANK] = model->query_rank;
    sizes[DIM_TAPS] = model->taps;
    sizes[DIM_EXPERTS] = model->experts;
    sizes[DIM_EXPERT] = model->expert_width;
    sizes[DIM_EXPERT_INPUT] = model->expert_latent > 0 ? model->expert_latent : model->hidden;
    sizes[DIM_PLE] = model->layer_embedding_size;
    sizes[DIM_ALL_PLE] = model->layers * model->layer_embedding_size;
    if (layer == LOADER_NO_LAYER) {
        return;
    }
    const LayerShape *shape = loader_layer(loader);
    sizes[DIM_HEADS] = shape->query_heads;
    sizes[DIM_KV_HEADS] = shape->kv_heads;
    sizes[DIM_QKV_HEADS] = shape->query_heads + 2 * shape->kv_heads;
    sizes[DIM_HEAD] = shape->head_size;
    sizes[DIM_QUERY] = (shape->gates_output ? 2 : 1) * shape->head_size;
    sizes[DIM_MIXED] =
        shape->query_heads > 0 ? shape->query_heads * shape->value_size : model->hidden;
    sizes[DIM_LATENT] = shape->latent_size;
    sizes[DIM_OWN_KEY] = shape->own_key_size;
    sizes[DIM_MLA_QUERY] = shape->own_key_size + shape->head_size - shape->latent_size;
    sizes[DIM_VALUE] = shape->value_size;
    sizes[DIM_KEY_VALUE] = shape->own_key_size + shape->value_size;
    sizes[DIM_MLP] = shape->mlp_width;
}

static void *hold(WeightLoader *loader, void *memory) {
    loader->held =
        memory_grow(loader->held, &loader->held_capacity, loader->held_count + 1, sizeof memory);
    return loader->held[loader->held_count++] = memory;
}

void *loader_allocate(WeightLoader *loader, size_t count, size_t size) {
    return hold(loader, memory_allocate(count, size));
}

void loader_release(WeightLoader *loader) {
    while (loader->held_count > 0) {
        free(loader->held[--loader->held_count]);
    }
}

void loader_free(WeightLoader *loader) {
    loader_release(loader);
    free(loader->held);
    if (loader->threads != NULL) {
        thread_pool_destroy(loader->threads);
    }
    for (size_t part = 0; part < LOADER_MAX_PARTS; part++) {
        bytes_free(&loader->reordered[part][0]);
        bytes_free(&loader->reordered[part][1]);
    }
}

static bool is_dummy(const WeightLoader *loader) {
    return loader->architecture->dummy_recipe != NULL;
}

static bool is_gguf(const WeightLoader *loader) {
    return loader->checkpoint->metadata != NULL;
}

static const TensorSpec *spec_of(const WeightLoader *loader, TensorRole role) {
    const TensorSpec *spec = tensors_find(loader->tables, role);
    INVARIANT(spec != NULL);
    return spec;
}

static TensorName with_suffix(const char *name, const char *suffix) {
    TensorName whole;
    snprintf(whole.text, sizeof whole.text, "%s%s", name,
             name[strlen(name) - 1] == '.' ? suffix : "");
    return whole;
}

// The name within a layer is `start`, which may have an expert's #, and then `rest`.
static TensorName join_name(const WeightLoader *loader, const char *start, const char *rest) {
    char layer[48] = "";
    char expert[16] = "";
    int before = (int)strcspn(start, "#");
    if (loader->layer != LOADER_NO_LAYER) {
        snprintf(layer, sizeof layer, "%s.%d.", loader->layer_prefix, loader->layer);
    }
    if (start[before] == '#') {
        snprintf(expert, sizeof expert, "%d", loader->expert);
    }
    TensorName whole;
    INVARIANT(snprintf(whole.text, sizeof whole.text, "%s%s%.*s%s%s%s", loader->prefix, layer,
                       before, start, expert, start + before + (start[before] == '#'),
                       rest) < (int)sizeof whole.text);
    return whole;
}

TensorName loader_gguf_name(const TensorSpec *spec, int32_t layer, const char *suffix) {
    WeightLoader place = {.prefix = "", .layer_prefix = "blk", .layer = layer};
    return join_name(&place, with_suffix(spec->gguf, suffix).text, "");
}

static TensorName top_name(const WeightLoader *loader, const char *name) {
    const char *prefix = loader->top_prefix != NULL ? loader->top_prefix : "";
    return join_name(&(WeightLoader){.prefix = prefix, .layer = LOADER_NO_LAYER}, name, "");
}

static bool is_coded(const WeightLoader *loader, const char *name) {
    return coded_matrix_exists(loader->checkpoint, &loader->architecture->quantization, name);
}

static bool is_stored(const WeightLoader *loader, const char *name) {
    return checkpoint_has(loader->checkpoint, name) || is_coded(loader, name);
}

// By the first alias that matches, or else as it is.
static TensorName aliased_name(const WeightLoader *loader, const char *name) {
    for (const TensorAlias *rule = loader->aliases; rule != NULL && rule->usual != NULL; rule++) {
        if (strncmp(name, rule->usual, strlen(rule->usual)) == 0) {
            return join_name(loader, rule->own, name + strlen(rule->usual));
        }
    }
    return join_name(loader, name, "");
}

TensorName loader_module_name(const Family *family, const TensorSpec *spec, int32_t layer,
                              bool is_aliased) {
    WeightLoader place = {.aliases = is_aliased ? family->aliases : NULL,
                          .prefix = "",
                          .layer_prefix = family_layer_prefix(family),
                          .layer = layer};
    TensorName name = aliased_name(&place, spec->name);
    name.text[strlen(name.text) - 1] = '\0'; // The dot before "weight".
    return name;
}

bool loader_tiles_heads(const WeightLoader *loader) {
    return is_gguf(loader) && loader->architecture->family->gguf.tiles_heads;
}

// A folder has the family's own names, unless transformers saved it as it lay in memory.
static TensorName spell(const WeightLoader *loader, const TensorSpec *spec, const char *suffix) {
    TensorName name = with_suffix(is_gguf(loader) ? spec->gguf : spec->name, suffix);
    TensorName usual = spec->flags & TENSOR_AT_TOP ? top_name(loader, name.text)
                                                   : join_name(loader, name.text, "");
    if (is_gguf(loader) || is_stored(loader, usual.text)) {
        return usual;
    }
    // Of two tensors that are tied, a file may keep either.
    if (spec->role == ROLE_EMBEDDING && loader->architecture->tied_embeddings) {
        TensorName head =
            top_name(loader, with_suffix(spec_of(loader, ROLE_HEAD)->name, suffix).text);
        return checkpoint_has(loader->checkpoint, head.text) ? head : usual;
    }
    return spec->flags & TENSOR_AT_TOP ? usual : aliased_name(loader, name.text);
}

static bool has(const WeightLoader *loader, const TensorSpec *spec, const char *suffix) {
    return spec != NULL && !is_dummy(loader) && is_stored(loader, spell(loader, spec, suffix).text);
}

static bool is_fused(const WeightLoader *loader, const TensorSpec *spec, const char *suffix) {
    return is_gguf(loader) && spec->role >= ROLE_QUERY && spec->role <= ROLE_VALUE &&
           has(loader, tensors_find(loader->tables, ROLE_QKV), suffix);
}

bool loader_has(const WeightLoader *loader, TensorRole role) {
    return has(loader, tensors_find(loader->tables, role), "weight");
}

static bool is_offset(const WeightLoader *loader, const TensorSpec *spec) {
    bool by_role = loader->architecture->shape.offset_norms && role_may_be_offset(spec->role);
    return (by_role || (spec->flags & TENSOR_OFFSET)) && !is_gguf(loader);
}

static bool has_bias(const WeightLoader *loader, const TensorSpec *spec) {
    unsigned by_layer = TENSOR_INPUT_BIAS | TENSOR_OUTPUT_BIAS | TENSOR_MLP_BIAS;
    bool goes_by_file = is_gguf(loader) && !is_dummy(loader) && (spec->flags & by_layer);
    if (goes_by_file || (spec->flags & TENSOR_STORED_BIAS)) {
        return has(loader, spec, "bias") || is_fused(loader, spec, "bias");
    }
    return (spec->flags & TENSOR_BIAS) ||
           ((spec->flags & TENSOR_INPUT_BIAS) && loader_layer(loader)->input_bias) ||
           ((spec->flags & TENSOR_OUTPUT_BIAS) && loader_layer(loader)->output_bias) ||
           ((spec->flags & TENSOR_MLP_BIAS) && loader_layer(loader)->mlp_bias);
}

// With no name or data.
static HostTensor shape_of(const WeightLoader *loader, const TensorSpec *spec) {
    HostTensor shape = {.format = FORMAT_F32, .rows = 1, .columns = 1};
    for (size_t i = 0; i < COUNT_OF(spec->shape) && spec->shape[i] != DIM_NONE; i++) {
        shape.rows *= shape.columns;
        shape.columns = loader->sizes[spec->shape[i]];
    }
    return shape;
}

bool loader_is_woven(const WeightLoader *loader, TensorRole role) {
    const TensorSpec *spec = spec_of(loader, role);
    if (is_gguf(loader) || is_dummy(loader)) {
        return false;
    }
    HostTensor stored;
    return (spec->flags & TENSOR_WOVEN) ||
           ((spec->flags & TENSOR_MAY_BE_TRANSPOSED) &&
            checkpoint_find(loader->checkpoint, spell(loader, spec, "weight").text, &stored,
                            &(Error){0}) == STATUS_OK &&
            stored.columns != shape_of(loader, spec).columns);
}

Status loader_find(const WeightLoader *loader, TensorRole role, HostTensor *tensor) {
    TensorName name = spell(loader, spec_of(loader, role), "weight");
    return checkpoint_find(loader->checkpoint, name.text, tensor, loader->error);
}

// `part` comes with its shape. A bias is one row, so its outputs are its columns.
static Status cut_fused(const WeightLoader *loader, TensorRole role, const char *suffix,
                        HostTensor *part) {
    TensorName name = spell(loader, spec_of(loader, ROLE_QKV), suffix);
    bool is_bias = part->rows == 1;
    int32_t outputs = 0;
    size_t before = 0;
    for (TensorRole each = ROLE_QUERY; each <= ROLE_VALUE; each++) {
        before = each == role ? (size_t)outputs : before;
        outputs += shape_of(loader, spec_of(loader, each)).rows;
    }
    HostTensor whole;
    TRY(checkpoint_find(loader->checkpoint, name.text, &whole, loader->error));
    if ((is_bias ? whole.columns : whole.rows) != outputs) {
        return error_set(loader->error, STATUS_INVALID,
                         "tensor %s: has %d outputs, but the configuration calls for %d", name.text,
                         is_bias ? whole.columns : whole.rows, outputs);
    }
    TRY(checkpoint_tensor(loader->checkpoint, name.text, is_bias ? 1 : outputs,
                          is_bias ? outputs : part->columns, &whole, loader->error));
    // The queries come first, so a quantised bias is refused before any offset into it is needed.
    *part = (HostTensor){whole.name, whole.format, part->rows, part->columns,
                         tensor_address(&whole, is_bias ? before : before * part->columns)};
    return STATUS_OK;
}

// `shape` is the one that it must have.
static Status find_coded(const WeightLoader *loader, const char *name, const HostTensor *shape,
                         CodedMatrix *coded) {
    *coded = (CodedMatrix){.weights = {.rows = shape->rows, .columns = shape->columns}};
    return coded_matrix_find(loader->checkpoint, &loader->architecture->quantization, name, coded,
                             loader->error);
}

// `tensor` comes with the shape that it must have. A coded matrix gets no data.
static Status look_up(const WeightLoader *loader, const TensorSpec *spec, const char *suffix,
                      HostTensor *tensor) {
    if (is_fused(loader, spec, suffix)) {
        return cut_fused(loader, spec->role, suffix, tensor);
    }
    TensorName name = spell(loader, spec, suffix);
    if (is_coded(loader, name.text)) {
        CodedMatrix coded;
        Status status = find_coded(loader, name.text, tensor, &coded);
        free(coded.input_order);
        *tensor = coded.weights;
        return status;
    }
    TRY(coded_matrix_refuse_stray(loader->checkpoint, name.text, loader->error));
    HostTensor found;
    TRY(checkpoint_find(loader->checkpoint, name.text, &found, loader->error));
    if (loader_is_woven(loader, spec->role) && !format_is_quantized(found.format)) {
        int32_t experts = loader->sizes[DIM_EXPERTS];
        TRY(checkpoint_tensor(loader->checkpoint, name.text, experts * tensor->columns,
                              tensor->rows / experts, &found, loader->error));
        *tensor = (HostTensor){found.name, found.format, tensor->rows, tensor->columns, found.data};
        return STATUS_OK;
    }
    if ((spec->flags & TENSOR_ANY_SHAPE) &&
        (int64_t)found.rows * found.columns == (int64_t)tensor->rows * tensor->columns) {
        *tensor = (HostTensor){found.name, found.format, tensor->rows, tensor->columns, found.data};
        return STATUS_OK;
    }
    return checkpoint_tensor(loader->checkpoint, name.text, tensor->rows, tensor->columns, tensor,
                             loader->error);
}

Status loader_peek(const WeightLoader *loader, TensorRole role, HostTensor *tensor) {
    *tensor = shape_of(loader, spec_of(loader, role));
    return look_up(loader, spec_of(loader, role), "weight", tensor);
}

static bool rounds_to_fp8(const WeightLoader *loader, const TensorSpec *spec) {
    return loader->layer != LOADER_NO_LAYER &&
           !(spec->flags & (TENSOR_UNROUNDED | TENSOR_NEVER_FP8));
}

// A recipe that quantises overrides the configuration. `tensor` has its GGUF name.
static Format dummy_format(const WeightLoader *loader, const TensorSpec *spec, HostTensor tensor) {
    const Architecture *architecture = loader->architecture;
    tensor.format = quant_recipe_choose(architecture->dummy_recipe, architecture, &tensor);
    if (format_is_quantized(architecture->dummy_recipe->format) || !rounds_to_fp8(loader, spec)) {
        return tensor.format;
    }
    TensorName name = spell(loader, spec, "weight");
    tensor.name = name.text;
    return quantization_dummy_format(&architecture->quantization, &tensor,
                                     role_is_expert(spec->role));
}

// As look_up, for a tensor that will be used.
static Status take(WeightLoader *loader, const TensorSpec *spec, const char *suffix, bool is_matrix,
                   HostTensor *tensor) {
    TensorName gguf_name = loader_gguf_name(spec, loader->layer, suffix);
    if (is_dummy(loader)) {
        tensor->name = gguf_name.text;
        tensor->format = is_matrix ? dummy_format(loader, spec, *tensor) : tensor->format;
        tensor->name = "of dummy weights";
    } else {
        TRY(look_up(loader, spec, suffix, tensor));
    }
    if (!is_matrix && format_is_quantized(tensor->format)) {
        return error_set(loader->error, STATUS_UNSUPPORTED, "tensor %s: a vector cannot be in %s",
                         tensor->name, format_name(tensor->format));
    }
    if (tensor->format == FORMAT_FP8 &&
        (!is_matrix || loader->layer == LOADER_NO_LAYER || (spec->flags & TENSOR_NEVER_FP8))) {
        return error_set(
            loader->error, STATUS_UNSUPPORTED,
            "tensor %s: only the layers' matrices can be in FP8, and no router or picture encoder",
            tensor->name);
    }
    UsedTensors *used = loader->used;
    if (used != NULL) {
        used->items =
            memory_grow(used->items, &used->capacity, used->count + 1, sizeof(UsedTensor));
        used->items[used->count++] = (UsedTensor){
            .host = *tensor,
            .spec = spec,
            .gguf_name = gguf_name,
            .layer = loader->layer,
            .is_matrix = is_matrix,
            .rounds_to_fp8 = is_matrix && rounds_to_fp8(loader, spec),
            .is_offset = is_offset(loader, spec),
            .is_woven = loader_is_woven(loader, spec->role),
        };
    }
    return STATUS_OK;
}

int32_t loader_take_state(WeightLoader *loader, int64_t size) {
    int64_t offset = loader->needs.state_size;
    loader->needs.state_size += size;
    return (int32_t)offset;
}

// Where a file of TENSOR_AXIAL has the output that RotaryEmbedding wants at `output`.
static int32_t axial_row(int32_t output, int32_t head_size) {
    static const int32_t quarters[] = {2, 0, 3, 1};
    int32_t size = head_size / 4;
    int32_t quarter = output % head_size / size;
    return output + (quarters[quarter] - quarter) * size;
}

// Points `tensor` at a copy whose outputs are in the order that RoPE wants.
static void reorder(HostTensor *tensor, int32_t outputs, int32_t head_size,
                    __typeof__(axial_row) *stored_row, Bytes *copy) {
    if (tensor->data == NULL) {
        return;
    }
    size_t bytes = format_bytes(tensor->format, (size_t)tensor->rows * tensor->columns / outputs);
    const char *source = tensor->data;
    bytes_clear(copy);
    for (int32_t output = 0; output < outputs; output++) {
        bytes_append(copy, source + stored_row(output, head_size) * bytes, bytes);
    }
    tensor->data = copy->data;
}

static Status read_numbers(WeightLoader *loader, const TensorSpec *spec, const char *suffix,
                           float **values, size_t *count) {
    HostTensor tensor = shape_of(loader, spec);
    if (strcmp(suffix, "bias") == 0) { // It has a number for each of the first dimension's.
        tensor = (HostTensor){.format = FORMAT_F32, 1, loader->sizes[spec->shape[0]]};
    }
    TRY(take(loader, spec, suffix, false, &tensor));
    *count = (size_t)tensor.rows * tensor.columns;
    *values = loader_allocate(loader, *count, sizeof **values);
    if (loader->instance != NULL && is_dummy(loader)) {
        dummy_fill(loader->architecture, with_suffix(spec->name, suffix).text, loader->layer,
                   (int32_t)*count, *values);
    } else if (loader->instance != NULL) {
        if (spec->flags & TENSOR_AXIAL) {
            reorder(&tensor, tensor.columns, tensor.columns, axial_row, &loader->reordered[0][0]);
        }
        format_unpack(tensor.format, tensor.data, *count, *values);
        for (size_t i = 0; i < *count && is_offset(loader, spec); i++) {
            (*values)[i] += 1;
        }
    }
    return STATUS_OK;
}

Status loader_read(WeightLoader *loader, TensorRole role, float **values, size_t *count) {
    return read_numbers(loader, spec_of(loader, role), "weight", values, count);
}

Status loader_upload(WeightLoader *loader, const float *values, size_t count, View *view) {
    Instance *instance = loader->instance;
    if (instance != NULL) {
        TRY(instance_allocate(instance, count * sizeof *values, view, loader->error));
        instance_upload(instance, *view, values, count * sizeof *values);
    }
    return STATUS_OK;
}

static Status load_vector(WeightLoader *loader, const TensorSpec *spec, const char *suffix,
                          View *view) {
    float *values = NULL;
    size_t count = 0;
    TRY(read_numbers(loader, spec, suffix, &values, &count));
    return loader_upload(loader, values, count, view);
}

Status loader_vector(WeightLoader *loader, TensorRole role, View *view) {
    return load_vector(loader, spec_of(loader, role), "weight", view);
}

Status loader_vectors(WeightLoader *loader, TensorRole role, View *weight, View *bias) {
    const TensorSpec *spec = spec_of(loader, role);
    TRY(load_vector(loader, spec, "weight", weight));
    if (has_bias(loader, spec)) {
        return load_vector(loader, spec, "bias", bias);
    }
    size_t width = shape_of(loader, spec).columns;
    return spec->flags & TENSOR_CENTERED
               ? loader_upload(loader, loader_allocate(loader, width, sizeof(float)), width, bias)
               : STATUS_OK;
}

Status loader_rope(WeightLoader *loader, const Rope *rope, RotaryEmbedding *loaded) {
    if (rope->pairs == 0) {
        return STATUS_OK;
    }
    *loaded = (RotaryEmbedding){.scale = rope->scale, .pairs = rope->pairs};
    for (int32_t pair = 0; pair < 64; pair++) {
        uint64_t bit = (uint64_t)(pair / 3 < rope->sections[pair % 3]) << pair;
        loaded->row_pairs |= pair % 3 == 1 ? bit : 0;
        loaded->column_pairs |= pair % 3 == 2 ? bit : 0;
    }
    return loader_upload(loader, rope->frequencies, rope->pairs, &loaded->frequencies);
}

Status loader_norm(WeightLoader *loader, TensorRole role, Norm *norm) {
    norm->epsilon = (float)loader->architecture->shape.norm_epsilon;
    return loader_vectors(loader, role, &norm->weight, &norm->bias);
}

Status loader_even_norm(WeightLoader *loader, int32_t width, float weight, Norm *norm) {
    float *weights = loader_allocate(loader, width, sizeof *weights);
    for (int32_t i = 0; i < width; i++) {
        weights[i] = weight;
    }
    norm->epsilon = (float)loader->architecture->shape.norm_epsilon;
    return loader_upload(loader, weights, width, &norm->weight);
}

Status loader_scaled_norm(WeightLoader *loader, TensorRole role, float scale, Norm *norm) {
    float *weights = NULL;
    size_t width = 0;
    TRY(loader_read(loader, role, &weights, &width));
    for (size_t i = 0; i < width; i++) {
        weights[i] *= scale;
    }
    norm->epsilon = (float)loader->architecture->shape.norm_epsilon;
    return loader_upload(loader, weights, width, &norm->weight);
}

// A file has each channel's taps together, and a device has each tap's channels together.
Status loader_convolution(WeightLoader *loader, TensorRole first, int32_t count, int32_t width,
                          Convolution *convolution) {
    int32_t taps = loader->sizes[DIM_TAPS];
    size_t size = (size_t)width * taps;
    float *by_channel = loader_allocate(loader, size, sizeof(float));
    float *by_tap = loader_allocate(loader, size, sizeof(float));
    for (int32_t i = 0; i < count; i++) {
        float *part = NULL;
        size_t part_size = 0;
        TRY(loader_read(loader, first + i, &part, &part_size));
        memcpy(by_channel + i * part_size, part, part_size * sizeof *part);
    }
    for (size_t i = 0; i < size; i++) {
        by_tap[i % taps * width + i / taps] = by_channel[i];
    }
    convolution->taps = taps;
    convolution->width = width;
    convolution->state = loader_take_state(loader, (int64_t)size - width);
    return loader_upload(loader, by_tap, size, &convolution->weights);
}

static Status transcode(WeightLoader *loader, const char *name, MatrixPart *part) {
    CodedMatrix coded;
    Status status = find_coded(loader, name, &part->weights, &coded);
    part->input_order = hold(loader, coded.input_order);
    if (status != STATUS_OK || loader->instance == NULL) {
        return status;
    }
    if (loader->threads == NULL) {
        loader->threads = thread_pool_create(MAX(loader->instance->device->options.threads, 1));
    }
    size_t row_bytes = format_bytes(coded.weights.format, coded.weights.columns);
    void *blocks = loader_allocate(loader, coded.weights.rows, row_bytes);
    part->weights.data = blocks;
    return coded_matrix_transcode(&coded, loader->threads, blocks, loader->error);
}

Status loader_part(WeightLoader *loader, TensorRole role, MatrixPart *part) {
    const Architecture *architecture = loader->architecture;
    const TensorSpec *spec = spec_of(loader, role);
    *part = (MatrixPart){
        .weights = shape_of(loader, spec),
        .to_fp8 = architecture->to_fp8 && rounds_to_fp8(loader, spec),
    };
    TRY(take(loader, spec, "weight", true, &part->weights));
    if (has_bias(loader, spec)) {
        part->bias = (HostTensor){.format = FORMAT_F32, .rows = 1, .columns = part->weights.rows};
        TRY(take(loader, spec, "bias", false, &part->bias));
    }
    TensorName name = spell(loader, spec, "weight");
    if (is_coded(loader, name.text)) {
        return transcode(loader, name.text, part);
    }
    if (!is_dummy(loader)) {
        Status status = quantization_scales(loader->checkpoint, &architecture->quantization,
                                            &part->weights, &part->scales, loader->error);
        hold(loader, (float *)part->scales.values);
        return status;
    }
    part->random_deviation =
        dummy_deviation(architecture, role, loader->layer, part->weights.columns);
    part->weights.format = part->to_fp8 ? FORMAT_FP8 : part->weights.format;
    part->to_fp8 = false;
    // A backend may multiply by other means where each block has a scale, though all of these
    // are 1.
    part->scales.outputs = architecture->quantization.block_outputs;
    part->scales.inputs = architecture->quantization.block_inputs;
    if (has_bias(loader, spec)) {
        part->bias.data = loader_allocate(loader, part->weights.rows, sizeof(float));
    }
    return STATUS_OK;
}

bool loader_is_like(const WeightLoader *loader, TensorRole role, const MatrixPart *other) {
    WeightLoader probe = *loader;
    probe.instance = NULL;
    probe.used = NULL;
    probe.error = &(Error){0};
    probe.held = NULL;
    probe.held_count = probe.held_capacity = 0;
    MatrixPart part;
    bool is_like = loader_part(&probe, role, &part) == STATUS_OK &&
                   part.weights.format == other->weights.format && part.to_fp8 == other->to_fp8 &&
                   part.scales.inputs == other->scales.inputs &&
                   part.bias.columns == other->bias.columns;
    loader_release(&probe);
    free(probe.held);
    return is_like;
}

static void note_width(WeightLoader *loader, const MatrixPart *parts, int32_t count) {
    int32_t outputs = 0;
    for (int32_t i = 0; i < count && loader->layer != LOADER_NO_LAYER; i++) {
        outputs += parts[i].weights.rows;
    }
    loader->needs.width = MAX(loader->needs.width, MAX(outputs, parts[0].weights.columns));
}

// One matrix's input is put in one order.
static Status check_orders(const WeightLoader *loader, const MatrixPart *parts, int32_t count) {
    const MatrixPart *first = NULL;
    for (const MatrixPart *part = parts; part < parts + count; part++) {
        if (!format_is_quantized(part->weights.format)) {
            continue;
        }
        first = first != NULL ? first : part;
        const int32_t *order = part->input_order;
        if (order != first->input_order &&
            (order == NULL || first->input_order == NULL ||
             memcmp(order, first->input_order, part->weights.columns * sizeof *order) != 0)) {
            return error_set(loader->error, STATUS_UNSUPPORTED,
                             "tensors %s and %s take one input, so they must have the same g_idx",
                             first->weights.name, part->weights.name);
        }
    }
    return STATUS_OK;
}

// If any of a group's parts has an order, gives a copy in which all that are quantised have one.
static const MatrixPart *complete_orders(WeightLoader *loader, const MatrixPart *parts,
                                         int32_t count) {
    bool has_order = false;
    for (int32_t i = 0; i < count; i++) {
        has_order |= parts[i].input_order != NULL;
    }
    if (!has_order) {
        return parts;
    }
    int32_t *plain_order = loader_allocate(loader, parts->weights.columns, sizeof *plain_order);
    for (int32_t input = 0; input < parts->weights.columns; input++) {
        plain_order[input] = input;
    }
    MatrixPart *copy = hold(loader, memory_copy(parts, count, sizeof *parts));
    for (MatrixPart *part = copy; part < copy + count; part++) {
        if (part->input_order == NULL && format_is_quantized(part->weights.format)) {
            part->input_order = plain_order;
        }
    }
    return copy;
}

static Status read_bounds(WeightLoader *loader, const TensorSpec *spec, bool of_input,
                          Bounds *bounds) {
    const char *suffixes[][2] = {{"output_min", "output_max"}, {"input_min", "input_max"}};
    float *ends[] = {&bounds->low, &bounds->high};
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        HostTensor tensor = {.rows = 1, .columns = 1};
        TRY(take(loader, spec, suffixes[of_input][i], false, &tensor));
        format_unpack(tensor.format, tensor.data, 1, ends[i]);
    }
    return STATUS_OK;
}

static Status read_clipping(WeightLoader *loader, TensorRole first, int32_t count,
                            Clipping *clipping) {
    const TensorSpec *spec = spec_of(loader, first);
    clipping->parts = (spec->flags & TENSOR_CLIPPED) && has(loader, spec, "input_min") ? count : 0;
    for (int32_t i = 0; i < clipping->parts; i++) {
        Bounds input;
        TRY(read_bounds(loader, spec_of(loader, first + i), true, &input));
        TRY(read_bounds(loader, spec_of(loader, first + i), false, &clipping->outputs[i]));
        if (i > 0 && (input.low != clipping->input.low || input.high != clipping->input.high)) {
            return error_set(loader->error, STATUS_UNSUPPORTED,
                             "tensors %s and %s take one input, so they must have the same bounds",
                             spell(loader, spec, "weight").text,
                             spell(loader, spec_of(loader, first + i), "weight").text);
        }
        clipping->input = input;
    }
    return STATUS_OK;
}

static Status join(WeightLoader *loader, MatrixKind kind, const MatrixPart *parts, int32_t count,
                   Clipping clipping, const Matrix **matrix) {
    Instance *instance = loader->instance;
    TRY(check_orders(loader, parts, count));
    note_width(loader, parts, count);
    Matrix *loaded = NULL;
    if (instance != NULL) {
        TRY(instance_load_matrix(instance, kind, parts, count, &loaded, loader->error));
        loaded->clipping = clipping;
    }
    *matrix = loaded;
    return STATUS_OK;
}

void loader_name(WeightLoader *loader, const Matrix *matrix, const MatrixPart *parts,
                 const TensorRole *roles) {
    if (loader->named != NULL) {
        NamedMatrix named = {*matrix, loader->layer, .is_tiled = loader_tiles_heads(loader)};
        memcpy(named.roles, roles, matrix->part_count * sizeof *roles);
        if (loader->layer == LOADER_NO_LAYER) {
            named.fingerprint = checkpoint_fingerprint(&parts->weights);
        }
        ARRAY_APPEND(loader->named, named);
    }
}

void loader_name_members(WeightLoader *loader, const MatrixGroup *group, TensorRole role) {
    for (int32_t i = 0; loader->named != NULL && i < group->count; i++) {
        ARRAY_APPEND(loader->named,
                     (NamedMatrix){matrix_member(group, i), loader->layer, {role}, .member = i});
    }
}

Status loader_matrix(WeightLoader *loader, MatrixKind kind, TensorRole first, int32_t count,
                     const Matrix **matrix) {
    int32_t head_size = loader->sizes[DIM_HEAD];
    MatrixPart parts[LOADER_MAX_PARTS] = {0};
    for (int32_t i = 0; i < count; i++) {
        TRY(loader_part(loader, first + i, &parts[i]));
        unsigned flags = spec_of(loader, first + i)->flags;
        bool is_interleaved = is_gguf(loader) && (flags & TENSOR_PAIRED) &&
                              loader->architecture->family->gguf.interleaves_pairs;
        if (loader->instance != NULL && (is_interleaved || (flags & TENSOR_AXIAL))) {
            int32_t outputs = parts[i].weights.rows;
            __typeof__(axial_row) *stored_row = is_interleaved ? gguf_interleaved_row : axial_row;
            reorder(&parts[i].weights, outputs, head_size, stored_row, &loader->reordered[i][0]);
            reorder(&parts[i].bias, outputs, head_size, stored_row, &loader->reordered[i][1]);
        }
    }
    Clipping clipping = {0};
    TRY(read_clipping(loader, first, count, &clipping));
    TRY(join(loader, kind, parts, count, clipping, matrix));
    loader_name(loader, *matrix, parts, (TensorRole[]){first, first + 1, first + 2});
    return STATUS_OK;
}

Status loader_join(WeightLoader *loader, MatrixKind kind, const MatrixPart *parts, int32_t count,
                   const Matrix **matrix) {
    return join(loader, kind, parts, count, (Clipping){0}, matrix);
}

Status loader_linear(WeightLoader *loader, TensorRole role, const Matrix **matrix) {
    return loader_matrix(loader, MATRIX_STACKED, role, 1, matrix);
}

Status loader_slice(WeightLoader *loader, const MatrixPart *whole, int32_t first_row, int32_t rows,
                    MatrixPart *slice) {
    const HostTensor *weights = &whole->weights;
    const Fp8Scales *scales = &whole->scales;
    *slice = *whole;
    slice->weights.rows = rows;
    if (weights->data != NULL) {
        slice->weights.data = tensor_address(weights, (size_t)first_row * weights->columns);
    }
    if (whole->bias.data != NULL) {
        slice->bias.columns = rows;
        slice->bias.data = tensor_address(&whole->bias, first_row);
    }
    if (scales->values == NULL || scales->outputs >= weights->rows) {
        return STATUS_OK;
    }
    if (first_row % scales->outputs != 0) {
        return error_set(loader->error, STATUS_UNSUPPORTED,
                         "tensor %s: its matrices of %d rows share blocks of %d rows' scales",
                         weights->name, rows, scales->outputs);
    }
    slice->scales.values +=
        (size_t)(first_row / scales->outputs) * DIVIDE_UP(weights->columns, scales->inputs);
    return STATUS_OK;
}

Status loader_group(WeightLoader *loader, MatrixKind kind, const MatrixPart *parts, int32_t count,
                    const MatrixGroup **group) {
    int32_t part_count = kind == MATRIX_GATE_UP ? 2 : 1;
    for (int32_t i = part_count; i < count * part_count; i++) {
        const HostTensor *first = &parts[i % part_count].weights;
        if (parts[i].weights.format != first->format) {
            return error_set(loader->error, STATUS_UNSUPPORTED,
                             "tensors %s and %s must be in the same format", first->name,
                             parts[i].weights.name);
        }
    }
    for (int32_t i = 0; i < count; i++) {
        TRY(check_orders(loader, parts + i * part_count, part_count));
    }
    parts = complete_orders(loader, parts, count * part_count);
    note_width(loader, parts, part_count);
    Instance *instance = loader->instance;
    MatrixGroup *loaded = NULL;
    if (instance != NULL) {
        TRY(instance_load_matrix_group(instance, kind, parts, part_count, count, &loaded,
                                       loader->error));
    }
    *group = loaded;
    return STATUS_OK;
}
