#include "engine/models/weights.h"

#include <string.h>

#include "config/base/memory.h"
#include "engine/layers/pooling_head.h"
#include "engine/layers/positions.h"

enum {
    MAX_STATE_SIZE = 1 << 28, // Floats: 1 GiB a sequence.
};

static Status load_ends(WeightLoader *loader, Weights *weights) {
    const Architecture *architecture = loader->architecture;
    bool begins = weights->first_layer == 0;
    if (begins) {
        TRY(loader_linear(loader, ROLE_EMBEDDING, &weights->embedding));
        TRY(architecture->shape.positions > 0 ? positions_load(loader, &weights->positions)
                                              : STATUS_OK);
    }
    if (weights->first_layer + weights->layer_count < architecture->shape.layers) {
        return STATUS_OK;
    }
    if (architecture->pooler.task != POOLER_NONE) {
        TRY(pooling_head_load(loader, &weights->pooling));
    } else if (begins && architecture->tied_embeddings) {
        weights->head = weights->embedding;
    } else {
        TRY(loader_linear(loader, architecture->tied_embeddings ? ROLE_EMBEDDING : ROLE_HEAD,
                          &weights->head));
    }
    TRY(loader->sizes[DIM_PLE] > 0 ? per_layer_load(loader, &weights->per_layer) : STATUS_OK);
    int32_t last = architecture->shape.layers - 1;
    return architecture->layers[last].has_post_norms
               ? layer_load_post_norm(loader, last, &weights->final_norm)
               : loader_norm(loader, ROLE_FINAL_NORM, &weights->final_norm);
}

// A fine-tuned model may have a head of its own under a configuration that still says "tied".
// transformers then uses that head. A head that only repeats the embedding is not loaded.
static Status untie_own_head(const WeightLoader *loader, Architecture *architecture) {
    if (!architecture->tied_embeddings || !loader_has(loader, ROLE_HEAD)) {
        return STATUS_OK;
    }
    HostTensor embedding;
    HostTensor head;
    TRY(loader_peek(loader, ROLE_EMBEDDING, &embedding));
    TRY(loader_peek(loader, ROLE_HEAD, &head));
    size_t bytes = format_bytes(head.format, (size_t)head.rows * head.columns);
    // A coded matrix has no data to compare, and is its own.
    architecture->tied_embeddings =
        head.data != NULL && embedding.data != NULL && head.format == embedding.format &&
        (head.data == embedding.data || memcmp(head.data, embedding.data, bytes) == 0);
    return STATUS_OK;
}

static Format loaded_format(const Architecture *architecture, const UsedTensor *item) {
    return architecture->to_fp8 && item->rounds_to_fp8 ? FORMAT_FP8 : item->host.format;
}

static size_t loaded_bytes(const Architecture *architecture, const UsedTensor *item) {
    return format_bytes(loaded_format(architecture, item),
                        (size_t)item->host.rows * item->host.columns);
}

// The embedding is the first tensor, and a head of its own is the second.
static void count_uses(const UsedTensors *used, Architecture *architecture) {
    ModelShape *shape = &architecture->shape;
    bool pools = architecture->pooler.task != POOLER_NONE;
    size_t head = architecture->tied_embeddings && !pools ? 0 : 1;
    architecture->embedding_bytes = loaded_bytes(architecture, &used->items[0]);
    architecture->head_bytes = pools ? 0 : loaded_bytes(architecture, &used->items[head]);
    shape->active_parameters = 0;
    shape->active_bytes = 0;
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        architecture->layers[layer].weight_bytes = 0;
    }
    for (size_t i = head; i < used->count; i++) {
        const UsedTensor *item = &used->items[i];
        size_t bytes = loaded_bytes(architecture, item);
        if (item->spec->role == ROLE_PLE_TABLE || item->spec->role == ROLE_POSITIONS) {
            architecture->embedding_bytes += bytes;
            continue;
        }
        double share = role_is_expert(item->spec->role)
                           ? (double)shape->experts_per_token / shape->experts
                           : 1;
        shape->active_parameters += (int64_t)(share * item->host.rows * item->host.columns);
        shape->active_bytes += (size_t)(share * (double)bytes);
        if (item->layer != LOADER_NO_LAYER) {
            architecture->layers[item->layer].weight_bytes += bytes;
        }
    }
}

static void count_weights(const UsedTensors *used, Architecture *architecture) {
    ModelShape *shape = &architecture->shape;
    int64_t parameters[FORMAT_COUNT] = {0};
    for (size_t i = 0; i < used->count; i++) {
        const UsedTensor *item = &used->items[i];
        parameters[loaded_format(architecture, item)] +=
            (int64_t)item->host.rows * item->host.columns;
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
    shape->format = shape->plain_format;
    int64_t most = 0;
    for (Format format = FORMAT_FP8; (int)format < FORMAT_COUNT; format++) {
        bool counts =
            format == FORMAT_FP8 || architecture->quantization.method != QUANT_METHOD_NONE;
        if (counts && parameters[format] > most) {
            most = parameters[format];
            shape->format = format;
        }
    }
    count_uses(used, architecture);
}

static Status check_model(WeightLoader *loader, Architecture *architecture) {
    ModelShape *shape = &architecture->shape;
    TRY(untie_own_head(loader, architecture));
    TRY(load_ends(loader, &(Weights){.layer_count = shape->layers}));
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        TRY(layer_load(loader, layer, &(Layer){0}));
        if (loader->needs.state_size > MAX_STATE_SIZE) {
            return error_set(loader->error, STATUS_UNSUPPORTED,
                             "a sequence's state would take more than 1 GiB");
        }
        int32_t size = (int32_t)loader->needs.state_size;
        architecture->layers[layer].state_size = size - shape->state_size;
        shape->state_size = size;
    }
    count_weights(loader->used, architecture);
    return STATUS_OK;
}

// What comes before the names of a text model's tensors depends on the class that saved it: none
// for one without its head, and one of several for one inside a wrapper. With no tensors to tell
// by, it is the last that the quantization_config uses, whose names dummy weights must match.
static void find_prefix(WeightLoader *loader) {
    static const struct {
        const char *body;
        const char *top;
    } prefixes[] = {
        {"", NULL},
        {"model.", NULL},
        {"model.language_model.", NULL},
        {"model.text_model.", NULL},
        {"language_model.model.", "language_model."},
        {"backbone.", NULL},
        {"bert.", NULL},
        {"roberta.", NULL},
    };
    const char *likeliest = "model.";
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        loader->prefix = prefixes[i].body;
        if (loader_has(loader, ROLE_FINAL_NORM) || loader_has(loader, ROLE_EMBEDDING_NORM)) {
            loader->top_prefix = prefixes[i].top;
            return;
        }
        if (loader->architecture->dummy_recipe != NULL && loader->prefix[0] != '\0' &&
            quantization_names_layers(&loader->architecture->quantization, loader->prefix)) {
            likeliest = loader->prefix;
        }
    }
    loader->prefix = likeliest;
}

WeightLoader weights_loader(const Checkpoint *checkpoint, const Architecture *architecture,
                            Error *error) {
    const Family *family = architecture->family;
    bool is_gguf = checkpoint->metadata != NULL;
    WeightLoader loader = {
        .checkpoint = checkpoint,
        .architecture = architecture,
        .error = error,
        .tables = family->tensors,
        .aliases = family->aliases,
        .prefix = "",
        .layer_prefix = is_gguf ? "blk" : family_layer_prefix(family),
    };
    loader_enter(&loader, LOADER_NO_LAYER);
    if (!is_gguf) {
        find_prefix(&loader);
    }
    return loader;
}

Status weights_check(const Checkpoint *checkpoint, Architecture *architecture, UsedTensors *used,
                     Error *error) {
    WeightLoader loader = weights_loader(checkpoint, architecture, error);
    loader.used = used;
    Status status = check_model(&loader, architecture);
    loader_free(&loader);
    return status;
}

Status weights_choose_fp8(const UsedTensors *used, Architecture *architecture, Error *error) {
    bool is_published_so = false;
    for (size_t i = 0; i < used->count; i++) {
        const HostTensor *tensor = &used->items[i].host;
        is_published_so |= tensor->format == FORMAT_FP8;
        if (used->items[i].rounds_to_fp8 && format_is_quantized(tensor->format)) {
            return error_set(error, STATUS_UNSUPPORTED, "tensor %s is already in %s", tensor->name,
                             format_name(tensor->format));
        }
    }
    architecture->to_fp8 = !is_published_so;
    count_weights(used, architecture);
    return STATUS_OK;
}

static Status load_run(WeightLoader *loader, Weights *weights) {
    TRY(loader_rope(loader, &loader->architecture->rope, &weights->rope));
    TRY(loader_rope(loader, &loader->architecture->window_rope, &weights->window_rope));
    TRY(load_ends(loader, weights));
    for (int32_t i = 0; i < weights->layer_count; i++) {
        TRY(layer_load(loader, weights->first_layer + i, &weights->layers[i]));
    }
    weights->needs = loader->needs;
    return STATUS_OK;
}

Status weights_load(const Checkpoint *checkpoint, const Architecture *architecture,
                    Instance *instance, Weights *weights, Error *error) {
    WeightLoader loader = weights_loader(checkpoint, architecture, error);
    loader.instance = instance;
    loader.named = architecture->takes_adapters ? &weights->named : NULL;
    weights->layers = memory_allocate(weights->layer_count, sizeof *weights->layers);
    Status status = load_run(&loader, weights);
    loader_free(&loader);
    return status;
}
