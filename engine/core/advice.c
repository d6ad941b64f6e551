#include "engine/core/advice.h"

#include <fnmatch.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/load/safetensors.h"
#include "engine/models/overrides.h"
#include "engine/models/registry.h"

enum {
    SHORTEST_STEM = 3, // Letters that two families' names must share to be kin.
};

// Of a device's room, what weights may take and still leave some for the KV cache.
#define WEIGHTS_SHARE 0.85

typedef struct {
    const char *key; // Of the configuration, or of its text_config.
    const char *meaning;
} Sign;

static const Sign lacking_features[] = {
    {"is_encoder_decoder", "an encoder with cross-attention"},
    {"index_topk", "sparse attention by an indexer"},
    {"attention_chunk_size", "attention within chunks"},
    {"hc_mult", "hyper-connections"},
    {"audio_config", "sound"},
};

// The first that a model has gives the family that is built most like it.
static const Sign kindred_families[] = {
    {"kv_lora_rank", "deepseek_v3"},    {"mamba_d_state", "nemotron_h"},
    {"linear_key_head_dim", "qwen3_5"}, {"vision_config", "qwen3_5"},
    {"n_routed_experts", "qwen3_moe"},  {"num_experts", "qwen3_moe"},
    {"num_local_experts", "qwen3_moe"}, {"model_type", "qwen3"},
};

static bool has_sign(const json_t *config, Sign sign) {
    const json_t *value = field_get(config, sign.key);
    value = value != NULL ? value : field_get(field_get(config, "text_config"), sign.key);
    return value != NULL && !json_is_false(value);
}

static bool is_family(const char *name) {
    return family_find(name, &(const Family *){NULL}, &(Error){0}) == STATUS_OK;
}

// By its name, as an older or newer release of a family, or else by its layers. It may be NULL.
static const char *nearest_family(const json_t *config, const char *type) {
    const char *nearest = NULL;
    size_t longest = SHORTEST_STEM - 1;
    for (const Family *const *family = FAMILIES; *family != NULL; family++) {
        size_t length = 0;
        while (type[length] != '\0' && type[length] == (*family)->name[length]) {
            length++;
        }
        if (length > longest && length >= strcspn(type, "0123456789_-")) {
            nearest = (*family)->name;
            longest = length;
        }
    }
    for (size_t i = 0; nearest == NULL && i < COUNT_OF(kindred_families); i++) {
        Sign sign = kindred_families[i];
        nearest = has_sign(config, sign) && is_family(sign.meaning) ? sign.meaning : NULL;
    }
    return nearest;
}

static void advise_on_family(const json_t *config, const char *type, Bytes *report) {
    bytes_format(report, "lacks             a family for its model_type");
    const json_t *class = json_array_get(field_get(config, "architectures"), 0);
    if (fnmatch("*@(Classification|MaskedLM|Embedding*|[Bb]ertModel|RobertaModel)",
                field_slice(class).data, FNM_EXTMATCH) == 0) {
        bytes_format(report,
                     "\nnearest           a model of the family bert, xlm-roberta or modernbert\n");
        return;
    }
    for (size_t i = 0; i < COUNT_OF(lacking_features); i++) {
        if (has_sign(config, lacking_features[i])) {
            bytes_format(report, "; %s", lacking_features[i].meaning);
        }
    }
    const char *nearest = nearest_family(config, type);
    bytes_format(report, nearest != NULL ? "\nnearest           a model of the family %s\n" : "\n",
                 nearest);
}

// Of the weights as `type`, if the model opens so with no quantisation of its own. Or else 0.
static size_t bytes_as(const char *path, const Settings *settings, const char *type) {
    Settings plain = *settings;
    plain.hf_overrides = json_deep_copy(settings->hf_overrides);
    json_object_set_new(plain.hf_overrides, "quantization_config", json_null());
    Model *model = NULL;
    model_open_with(path, type, &plain, &model, &(Error){0});
    size_t bytes = model != NULL ? model_shape(model)->weight_bytes : 0;
    model_free(model);
    json_decref(plain.hf_overrides);
    return bytes;
}

void advice_on_model(const char *path, const Settings *settings, Bytes *report) {
    Checkpoint checkpoint = {0};
    safetensors_open_configuration(path, &checkpoint, &(Error){0});
    json_t *config = checkpoint.config;
    overrides_apply(config, settings->hf_overrides);
    const char *type = field_slice(field_get(config, "model_type")).data;
    const char *text_type =
        field_slice(field_get(field_get(config, "text_config"), "model_type")).data;
    Model *model = NULL;
    if (config == NULL ||
        model_open_with(path, "BF16", settings, &model, &(Error){0}) == STATUS_OK) {
        model_free(model); // The fault is not the configuration's.
    } else if (bytes_as(path, settings, "BF16") > 0) {
        bytes_format(report, "lacks             the format of its weights\n"
                             "nearest           its release in 16 bits, which --quantization fp8 "
                             "or pagoda quantize can shrink\n");
    } else if (is_family(type) || is_family(text_type)) {
        bytes_format(report, "nearest           a model of the family %s that does without that\n",
                     is_family(type) ? type : text_type);
    } else {
        advise_on_family(config, type, report);
    }
    checkpoint_close(&checkpoint);
}

void advice_on_size(const char *path, const Settings *settings, size_t room, Bytes *report) {
    static const char *const types[] = {"Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K"};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        double bytes = (double)bytes_as(path, settings, types[i]);
        if (bytes > 0 && bytes <= WEIGHTS_SHARE * (double)room) {
            bytes_format(report, "nearest           a GGUF file of it in %s, of %.2f GiB\n",
                         types[i], bytes / RUNNER_GIB);
            return;
        }
    }
}
