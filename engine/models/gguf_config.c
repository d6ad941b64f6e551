// Values pass through unchecked: the reader of the configuration judges them.
#include "engine/models/gguf_config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/numbers.h"
#include "engine/load/gguf/vocabulary.h"
#include "engine/models/registry.h"

#define ROPE_SECTION "rope_parameters"
#define DEFAULT_ROPE_THETA 1e4 // In every architecture.

typedef struct {
    char text[128];
} GgufKey;

static GgufKey make_key(const char *architecture, const char *name) {
    GgufKey key;
    snprintf(key.text, sizeof key.text, "%s.%s", architecture, name);
    return key;
}

static GgufKey key_in(const json_t *metadata, const char *name) {
    return make_key(json_string_value(json_object_get(metadata, "general.architecture")), name);
}

static json_t *value_in(const json_t *metadata, const char *name) {
    return json_object_get(metadata, key_in(metadata, name).text);
}

static bool is_number(const json_t *value, double number) {
    return json_is_boolean(value) ? json_is_true(value) == number
                                  : json_is_number(value) && json_number_value(value) == number;
}

// NULL if no family has the file's architecture.
static const Family *find_family(const json_t *metadata) {
    const json_t *name = field_get(metadata, "general.architecture");
    const Family *found = NULL;
    for (const Family *const *family = FAMILIES; *family != NULL; family++) {
        const GgufFamily *gguf = &(*family)->gguf;
        if (gguf->name != NULL && field_is_text(name, gguf->name)) {
            const json_t *mark = gguf->marker != NULL ? value_in(metadata, gguf->marker) : NULL;
            found = gguf->marker == NULL || (mark != NULL && !is_number(mark, 0)) ? *family : found;
        }
    }
    return found;
}

Status gguf_config_require(const json_t *metadata, const char *name, double value, Error *error) {
    const json_t *found = value_in(metadata, name);
    if (found != NULL && !is_number(found, value)) {
        return error_set(error, STATUS_UNSUPPORTED, "%s other than %g is not supported",
                         key_in(metadata, name).text, value);
    }
    return STATUS_OK;
}

// Replaces a list by the one value that all its layers have. In a hybrid, a layer that lacks the
// part has 0.
static Status reduce_list(const Family *family, const json_t *config, const char *key,
                          json_t **value, Error *error) {
    const json_t *list = *value;
    size_t layers = json_array_size(list);
    if (layers == 0 || !is_number(field_get(config, "num_hidden_layers"), (double)layers)) {
        return error_set(error, STATUS_INVALID, "%s lists %zu layers, which is not the block_count",
                         key, layers);
    }
    *value = NULL;
    for (size_t layer = 0; layer < layers; layer++) {
        json_t *own = json_array_get(list, layer);
        if (family->gguf.recurrent_type != NULL && is_number(own, 0)) {
            continue;
        }
        if (*value != NULL && !json_equal(*value, own)) {
            return error_set(
                error, STATUS_UNSUPPORTED,
                "%s must list the layers with one value for all, but layer %zu has another", key,
                layer);
        }
        *value = own;
    }
    return STATUS_OK;
}

// No file has more layers than tensors.
static size_t count_layers(const Checkpoint *checkpoint) {
    size_t layers = (size_t)json_integer_value(field_get(checkpoint->config, "num_hidden_layers"));
    return MIN(layers, checkpoint->tensor_count);
}

static bool layer_has(const Checkpoint *checkpoint, size_t layer, const char *name) {
    GgufKey whole;
    snprintf(whole.text, sizeof whole.text, "blk.%zu.%s", layer, name);
    return checkpoint_has(checkpoint, whole.text);
}

static bool any_layer_has(const Checkpoint *checkpoint, const char *name) {
    bool is_found = false;
    for (size_t layer = 0; layer < count_layers(checkpoint) && !is_found; layer++) {
        is_found = layer_has(checkpoint, layer, name);
    }
    return is_found;
}

static Status copy_key(const Family *family, const Checkpoint *checkpoint, const ConfigKey *row,
                       Error *error) {
    json_t *config = checkpoint->config;
    GgufKey key = key_in(checkpoint->metadata, row->gguf);
    json_t *value = row->flags & KEY_IS_TENSOR ? json_boolean(any_layer_has(checkpoint, row->gguf))
                                               : json_object_get(checkpoint->metadata, key.text);
    if (json_is_array(value) && (row->flags & KEY_BY_LAYER)) {
        TRY(reduce_list(family, config, key.text, &value, error));
    }
    if (value == NULL && (row->flags & KEY_REQUIRED)) {
        return error_set(error, STATUS_INVALID, "%s is missing", key.text);
    }
    json_t *section = row->flags & KEY_IN_ROPE ? field_get(config, ROPE_SECTION) : config;
    if (value != NULL && !((row->flags & KEY_ZERO_IS_ABSENT) && is_number(value, 0))) {
        json_object_set(section, row->name, value);
    }
    return STATUS_OK;
}

static Status copy_keys(const Family *family, const Checkpoint *checkpoint, Error *error) {
    // With any other value, these say that the model does something that Pagoda does not.
    TRY(gguf_config_require(checkpoint->metadata, "attention.causal", 1, error));
    TRY(gguf_config_require(checkpoint->metadata, "nextn_predict_layers", 0, error));
    TRY(gguf_config_require(checkpoint->metadata, "rope.scaling.yarn_log_multiplier", 0, error));
    for (const ConfigKey *row = NULL; (row = keys_next(family->keys, row)) != NULL;) {
        TRY(row->gguf != NULL ? copy_key(family, checkpoint, row, error) : STATUS_OK);
    }
    return STATUS_OK;
}

static void set_default(json_t *object, const char *field, json_t *value) {
    if (json_object_get(object, field) == NULL) {
        json_object_set(object, field, value);
    }
    json_decref(value);
}

// A hybrid has a count of KV heads for each layer, which is 0 where the layer has state instead.
static Status read_mixers(const json_t *metadata, const char *recurrent, json_t *config,
                          Error *error) {
    const json_t *counts = value_in(metadata, "attention.head_count_kv");
    if (!json_is_array(counts) || field_get(config, "num_key_value_heads") == NULL) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "num_key_value_heads must list the layers, with one count for those that "
                         "attend, of which there must be some, and 0 for the others");
    }
    json_t *types = json_array();
    for (size_t i = 0; i < json_array_size(counts); i++) {
        bool attends = !is_number(json_array_get(counts, i), 0);
        json_array_append_new(types, json_string(attends ? "full_attention" : recurrent));
    }
    json_object_set_new(config, "layer_types", types);
    return gguf_config_require(metadata, "attention.sliding_window", 0, error);
}

// The file gives a head's whole key, and the part of it that all heads share.
static Status read_latent_heads(const json_t *metadata, json_t *config, Error *error) {
    int32_t key_size = 0;
    int32_t shared_size = 0;
    TRY(field_integer(metadata, key_in(metadata, "attention.key_length_mla").text, 1, INT32_MAX,
                      &key_size, error));
    TRY(field_integer(metadata, key_in(metadata, "rope.dimension_count").text, 1, INT32_MAX,
                      &shared_size, error));
    if (shared_size == 0 || key_size <= shared_size) {
        return error_set(error, STATUS_INVALID, "%s must be given, and %s must be greater",
                         key_in(metadata, "rope.dimension_count").text,
                         key_in(metadata, "attention.key_length_mla").text);
    }
    json_object_set_new(config, "qk_rope_head_dim", json_integer(shared_size));
    json_object_set_new(config, "qk_nope_head_dim", json_integer(key_size - shared_size));
    return STATUS_OK;
}

// GGUF's defaults for heads are the same in every family, and transformers' are not.
static Status read_heads(const Family *family, const json_t *metadata, json_t *config,
                         Error *error) {
    if (family->gguf.recurrent_type != NULL) {
        TRY(read_mixers(metadata, family->gguf.recurrent_type, config, error));
    }
    if (family->defaults.latent_size > 0) {
        return read_latent_heads(metadata, config, error);
    }
    int32_t hidden = 0;
    int32_t heads = 1;
    TRY(field_integer(config, "hidden_size", 1, INT32_MAX, &hidden, error));
    TRY(field_integer(config, "num_attention_heads", 1, INT32_MAX, &heads, error));
    int32_t head_size = hidden / heads;
    TRY(field_integer(config, "head_dim", 1, INT32_MAX, &head_size, error));
    set_default(config, "head_dim", json_integer(head_size));
    set_default(config, "num_key_value_heads", json_integer(heads));
    set_default(config, "attention_multiplier", json_real(1 / sqrt(head_size)));
    TRY(gguf_config_require(metadata, "attention.value_length", head_size, error));
    return gguf_config_require(metadata, "rope.dimension_count", head_size, error);
}

// A factor with no type is linear, and the oldest files give it another key.
static void read_rope_type(const json_t *metadata, json_t *rope) {
    json_t *old_factor = value_in(metadata, "rope.scale_linear");
    set_default(rope, "factor", is_number(old_factor, 0) ? NULL : json_incref(old_factor));
    set_default(rope, "factor", json_real(1));
    set_default(rope, "rope_type", json_string("linear"));
    if (field_is_text(field_get(rope, "rope_type"), "none")) {
        json_object_clear(rope);
    }
}

static void read_rope(const json_t *metadata, json_t *config) {
    json_t *rope = field_get(config, ROPE_SECTION);
    set_default(config, "rope_theta", json_real(DEFAULT_ROPE_THETA));
    read_rope_type(metadata, rope);
    // llama.cpp's converter copies either of two unlike fields to this key, and llama.cpp never
    // reads it. Only the first `quantize` is known to have meant the whole scale.
    if (gguf_is_from_first_quantize(metadata)) {
        json_object_set(rope, "attention_factor",
                        value_in(metadata, "rope.scaling.yarn_attn_factor"));
    }
}

// The pattern says of each layer whether it has the window. Or it is a period, whose last layer
// alone has none.
static bool layer_slides(const json_t *pattern, size_t layer) {
    size_t period = (size_t)json_integer_value(pattern);
    return json_is_array(pattern) ? !is_number(json_array_get(pattern, layer), 0)
                                  : period == 0 || (layer + 1) % period != 0;
}

static void read_windows(const Checkpoint *checkpoint) {
    json_t *config = checkpoint->config;
    if (field_get(config, "sliding_window") == NULL) {
        return;
    }
    const json_t *pattern = value_in(checkpoint->metadata, "attention.sliding_window_pattern");
    if (pattern != NULL) {
        json_t *types = json_array();
        size_t layers =
            json_is_integer(pattern) ? count_layers(checkpoint) : json_array_size(pattern);
        for (size_t layer = 0; layer < layers; layer++) {
            bool slides = layer_slides(pattern, layer);
            json_array_append_new(types,
                                  json_string(slides ? "sliding_attention" : "full_attention"));
        }
        json_object_set_new(config, "layer_types", types);
        json_object_set_new(config, "use_sliding_window", json_true());
    }
}

static Status read_experts(const Family *family, const Checkpoint *checkpoint, Error *error) {
    json_t *config = checkpoint->config;
    if (family->defaults.experts == 0) {
        return gguf_config_require(checkpoint->metadata, "expert_count", 0, error);
    }
    json_t *types = json_array();
    bool is_all_dense = true;
    for (size_t layer = 0; layer < count_layers(checkpoint); layer++) {
        bool is_dense = layer_has(checkpoint, layer, "ffn_down.weight");
        is_all_dense = is_all_dense && is_dense;
        json_array_append_new(types, json_string(is_dense ? "dense" : "sparse"));
    }
    json_object_set_new(config, "mlp_layer_types", types);
    if (is_all_dense && json_array_size(types) > 0 && field_get(config, "num_experts") != NULL) {
        return error_set(error, STATUS_INVALID, "%s is not 0, but no layer has experts",
                         key_in(checkpoint->metadata, "expert_count").text);
    }
    set_default(config, "norm_topk_prob", json_true());
    set_default(config, "routed_scaling_factor", json_real(1));
    bool is_sigmoid = family->defaults.router.scoring == SCORING_SIGMOID;
    return gguf_config_require(checkpoint->metadata, "expert_gating_func",
                               is_sigmoid ? GGUF_GATING_SIGMOID : GGUF_GATING_SOFTMAX, error);
}

Status gguf_config_read(Checkpoint *checkpoint, Error *error) {
    const json_t *metadata = checkpoint->metadata;
    const char *name = "";
    TRY(field_string(metadata, "general.architecture", &name, error));
    TRY(family_check_gguf(name, error));
    const Family *family = find_family(metadata);
    json_t *config = checkpoint->config = json_pack(
        "{s:s, s:{}, s:[], s:b}", "model_type", family->name, ROPE_SECTION, "eos_token_id",
        "tie_word_embeddings", !checkpoint_has(checkpoint, "output.weight"));
    TRY(copy_keys(family, checkpoint, error));
    Status status = read_heads(family, metadata, config, error);
    if (status != STATUS_OK) {
        gguf_config_respell(metadata, error);
        return status;
    }
    read_rope(metadata, config);
    read_windows(checkpoint);
    TRY(family->gguf.read != NULL ? family->gguf.read(metadata, config, error) : STATUS_OK);
    TRY(read_experts(family, checkpoint, error));
    return gguf_vocabulary_read(metadata, config, error);
}

static bool is_entry(const ConfigKey *row) {
    return row->gguf != NULL && !(row->flags & KEY_IS_TENSOR);
}

void gguf_config_respell(const json_t *metadata, Error *error) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzL_.";
    const Family *family = find_family(metadata);
    Bytes message = {0};
    for (const char *rest = error->message; *rest != '\0';) {
        Slice word = {rest, MAX(strspn(rest, letters), 1)};
        rest += word.length;
        GgufKey key;
        for (const ConfigKey *row = NULL; (row = keys_next(family->keys, row)) != NULL;) {
            if (is_entry(row) && slice_equal(word, slice_of(row->name))) {
                key = key_in(metadata, row->gguf);
                word = slice_of(key.text);
            }
        }
        bytes_append(&message, word.data, word.length);
    }
    error_set(error, STATUS_INVALID, "%s", bytes_slice(&message).data);
    bytes_free(&message);
}

void gguf_config_write(const Family *family, const json_t *fields, json_t *entries,
                       GgufHeader *header) {
    static const GgufType types[] = {
        [KEY_INTEGER] = GGUF_U32,  [KEY_COUNT] = GGUF_U32,       [KEY_WIDTH] = GGUF_U32,
        [KEY_POSITIVE] = GGUF_F32, [KEY_BOOLEAN] = GGUF_BOOLEAN, [KEY_WORD] = GGUF_STRING,
    };
    const char *name = family->gguf.name;
    gguf_header_add(header, "general.architecture", GGUF_STRING, json_string(name));
    gguf_header_add(header, "general.type", GGUF_STRING, json_string("model"));
    for (const ConfigKey *row = NULL; (row = keys_next(family->keys, row)) != NULL;) {
        if (is_entry(row)) {
            gguf_header_add(header, make_key(name, row->gguf).text, types[row->type],
                            json_incref(field_get(fields, row->name)));
        }
    }
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(entries, key, value) {
        GgufType type = json_is_array(value) ? GGUF_BOOLEAN : GGUF_U32;
        gguf_header_add(header, make_key(name, key).text, type, json_incref(value));
    }
}

void gguf_config_write_rope_gain(const json_t *metadata, json_t *gain, GgufHeader *header) {
    gguf_header_add(header, key_in(metadata, GGUF_ROPE_GAIN_KEY).text, GGUF_F32, gain);
}
