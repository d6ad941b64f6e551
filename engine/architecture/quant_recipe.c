#include "engine/architecture/quant_recipe.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/base/bytes.h"
#include "config/base/memory.h"

enum {
    DEEP_MODEL_LAYERS = 80, // As in those of 70 billion parameters.
    MIXTRAL_EXPERTS = 8,
};

static const QuantRecipe RECIPES[] = {
    {"Q2_K", 10, FORMAT_Q2_K},   {"Q3_K_M", 12, FORMAT_Q3_K}, {"Q4_0", 2, FORMAT_Q4_0},
    {"Q4_K_M", 15, FORMAT_Q4_K}, {"Q5_K_M", 17, FORMAT_Q5_K}, {"Q6_K", 18, FORMAT_Q6_K},
    {"Q8_0", 7, FORMAT_Q8_0},    {"BF16", 32, FORMAT_BF16},   {"F16", 1, FORMAT_F16},
    {"F32", 0, FORMAT_F32},
};

// For rows that are no multiple of 256: a format with blocks of 32, and at least as many bits.
static const Format NARROW_FORMATS[FORMAT_COUNT] = {
    [FORMAT_Q2_K] = FORMAT_Q4_0, [FORMAT_Q3_K] = FORMAT_Q4_0, [FORMAT_Q4_K] = FORMAT_Q5_0,
    [FORMAT_Q5_K] = FORMAT_Q5_1, [FORMAT_Q6_K] = FORMAT_Q8_0, [FORMAT_Q4_0] = FORMAT_Q4_0,
    [FORMAT_Q8_0] = FORMAT_Q8_0,
};

Status quant_recipe_find(const char *name, const QuantRecipe **recipe, Error *error) {
    for (size_t i = 0; i < COUNT_OF(RECIPES); i++) {
        if (strcasecmp(name, RECIPES[i].name) == 0) {
            *recipe = &RECIPES[i];
            return STATUS_OK;
        }
    }
    Bytes names = {0};
    for (size_t i = 0; i < COUNT_OF(RECIPES); i++) {
        bytes_format(&names, "%s%s", i > 0 ? ", " : "", RECIPES[i].name);
    }
    error_set(error, STATUS_UNSUPPORTED, "TYPE \"%.64s\" is not one of %s", name, names.data);
    bytes_free(&names);
    return STATUS_UNSUPPORTED;
}

// The first and last eighths, and every third layer between.
static bool is_favoured(int32_t layer, int32_t layers) {
    return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

// Only those with a projection to values, among the first `end`.
static int32_t count_value_layers(const Architecture *architecture, int32_t end) {
    int32_t count = 0;
    for (int32_t layer = 0; layer < end; layer++) {
        MixerKind mixer = architecture->layers[layer].mixer;
        count += mixer == MIXER_ATTENTION || mixer == MIXER_KDA;
    }
    return count;
}

static Format choose_for_values(Format format, int32_t layer, const Architecture *architecture) {
    const ModelShape *shape = &architecture->shape;
    int32_t place = count_value_layers(architecture, layer);
    // A model is judged by its first layer.
    const LayerShape *first = architecture->layers;
    int32_t group = layer_has_kv(first) ? first->query_heads / first->kv_heads : 0;
    if (format == FORMAT_Q2_K) {
        format = group >= 4 ? FORMAT_Q4_K : FORMAT_Q3_K;
    } else if (format == FORMAT_Q3_K) {
        format = place < 2 ? FORMAT_Q5_K : FORMAT_Q4_K;
    } else if (format == FORMAT_Q4_K || format == FORMAT_Q5_K) {
        int32_t places = count_value_layers(architecture, shape->layers);
        format = is_favoured(place, places) ? FORMAT_Q6_K : format;
    }
    // There, values are so small a share of the weights that more bits cost next to nothing.
    bool is_deep = shape->layers == DEEP_MODEL_LAYERS && group > 1;
    return is_deep && (format == FORMAT_Q3_K || format == FORMAT_Q4_K) ? FORMAT_Q5_K : format;
}

static Format choose_for_output(Format format, const ModelShape *shape) {
    bool is_coarse = format == FORMAT_Q2_K || format == FORMAT_Q3_K || format == FORMAT_Q4_K;
    if (shape->experts == MIXTRAL_EXPERTS && is_coarse) {
        return FORMAT_Q5_K;
    }
    return format == FORMAT_Q2_K ? FORMAT_Q3_K : format == FORMAT_Q3_K ? FORMAT_Q4_K : format;
}

static Format choose_for_down(Format format, int32_t layer, const ModelShape *shape) {
    switch (format) {
    case FORMAT_Q2_K:
        return FORMAT_Q3_K;
    case FORMAT_Q3_K:
        return layer < shape->layers / 16 ? FORMAT_Q5_K : FORMAT_Q4_K;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K:
        return is_favoured(layer, shape->layers) ? FORMAT_Q6_K : format;
    default:
        return format;
    }
}

static Format choose_by_role(Format format, const Architecture *architecture, const char *name) {
    if (strcmp(name, architecture->tied_embeddings ? "token_embd.weight" : "output.weight") == 0) {
        return format == FORMAT_Q8_0 ? FORMAT_Q8_0 : FORMAT_Q6_K;
    }
    if (strcmp(name, "per_layer_model_proj.weight") == 0) {
        return FORMAT_BF16;
    }
    char *role = NULL;
    int32_t layer = (int32_t)strtol(name + strlen("blk."), &role, 10);
    bool is_values = strcmp(role, ".attn_v.weight") == 0;
    bool is_keys = strcmp(role, ".attn_k.weight") == 0;
    if ((is_values || is_keys) && architecture->shape.experts == MIXTRAL_EXPERTS) {
        return FORMAT_Q8_0;
    }
    if (is_values) {
        return choose_for_values(format, layer, architecture);
    }
    if (strcmp(role, ".ffn_gate_inp.weight") == 0) {
        return FORMAT_F32; // A router.
    }
    if (strncmp(role, ".ffn_down", strlen(".ffn_down")) == 0) {
        return choose_for_down(format, layer, &architecture->shape);
    }
    if (strcmp(role, ".attn_output.weight") == 0) {
        return choose_for_output(format, &architecture->shape);
    }
    return format;
}

Format quant_recipe_choose(const QuantRecipe *recipe, const Architecture *architecture,
                           const HostTensor *tensor) {
    if (tensor->rows == 1) {
        return FORMAT_F32;
    }
    if (!format_is_quantized(recipe->format)) {
        return recipe->format;
    }
    Format format = choose_by_role(recipe->format, architecture, tensor->name);
    if (tensor->columns % format_block_size(format) != 0) {
        format = NARROW_FORMATS[format];
    }
    return tensor->columns % format_block_size(format) == 0 ? format : FORMAT_F16;
}
