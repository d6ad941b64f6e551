// Ministral 3 (arXiv 2601.08584), and Devstral 2: Llama with YaRN, and queries that grow with the
// logarithm of their position, as in Llama 4.
#include "engine/models/decoder.h"
#include "engine/models/gguf_config.h"

#define GROWTH "llama_4_scaling_beta"

static const ConfigKey KEYS[] = {
    {GROWTH, "attention.temperature_scale", NAMED_ONLY(KEY_POSITIVE),
     KEY_IN_ROPE | KEY_ZERO_IS_ABSENT},
    {0},
};

static Status read_layers(const json_t *config, Architecture *architecture, Error *error) {
    const json_t *rope = field_get(config, field_either(config, "rope_scaling", "rope_parameters"));
    TRY(field_option(rope, GROWTH, &architecture->shape.query_growth, error));
    TRY(decoder_repeat_gqa(config, (LayerShape){0}, architecture, error));
    return decoder_add_windows(config, architecture, error);
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    json_t *own =
        field_default(config, "rope_parameters",
                      json_pack("{s:s, s:f, s:i, s:i, s:i, s:i, s:f}", "rope_type", "yarn",
                                "rope_theta", 1e6, "factor", 16, "original_max_position_embeddings",
                                16384, "mscale", 1, "mscale_all_dim", 1, GROWTH, 0.1));
    Status status = read_layers(own, architecture, error);
    json_decref(own);
    return status;
}

// llama.cpp takes mscale to be 1, whatever mscale_all_dim is.
static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    bool has_weight = field_get(checkpoint->config, GGUF_YARN_WEIGHT) != NULL;
    return gguf_config_require(checkpoint->metadata, GGUF_YARN_WEIGHT_KEY, has_weight, error);
}

static Status check_gguf(const Architecture *architecture, Error *error) {
    double weight = architecture->rope.recipe.all_weight;
    if (weight != 0 && weight != 1) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF cannot describe an mscale_all_dim other than 0 or 1 in this family");
    }
    return STATUS_OK;
}

static void describe(const Architecture *architecture, json_t *fields, json_t *entries) {
    (void)entries;
    json_object_update_new(fields, json_pack("{s:f, s:i}", GROWTH, architecture->shape.query_growth,
                                             "original_max_position_embeddings",
                                             architecture->rope.recipe.trained_context));
}

// clang-format off
const Family ministral3_family = {
    .name = "ministral3",
    .defaults = {
        .layers = 34, .hidden = 4096, .feed_forward = 14336, .query_heads = 32, .kv_heads = 8,
        .head_size = 128, .vocabulary = 131072, .context = 262144, .norm_epsilon = 1e-5,
        .rope_theta = 1e4, .uses_window = true,
    },
    .keys = {DECODER_KEYS, WINDOW_KEYS, ROPE_KEYS, KEYS},
    .tensors = {DECODER_TENSORS},
    .list_layers = list_layers,
    .gguf = {"mistral3", .interleaves_pairs = true, .yarn_unit = 1, .read = read_gguf,
             .describe = describe, .check = check_gguf},
};
// clang-format on
