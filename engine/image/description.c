// Defaults are those of transformers, which leaves a field out of a file if it has its default.
#include "engine/image/description.h"

#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/architecture/fields.h"

#define KEY(name) "clip.vision." name

enum {
    MAX_PATCH = 64,
    MAX_MERGE = 16,
    TILES_A_SIDE = 4, // Of a scaled image, by default.
};

// A size, as config.json's vision_config and a GGUF name it.
typedef struct {
    const char *in_config;
    const char *in_gguf;
    int32_t most;
    int32_t *value; // NULL if the family has no such size.
} SizeField;

const VisionFamily *description_find(const Family *const *families, const json_t *config) {
    while (*families != NULL &&
           !field_is_text(field_get(config, "model_type"), (*families)->name)) {
        families++;
    }
    return *families != NULL ? (*families)->vision : NULL;
}

static Status read_sizes(const json_t *object, bool is_gguf, EncoderDescription *description,
                         Error *error) {
    Processor *processor = &description->processor;
    bool has_layers = description->layers > 0;
    const SizeField fields[] = {
        {field_either(object, "depth", "num_hidden_layers"), KEY("block_count"), ENCODER_MAX_LAYERS,
         has_layers ? &description->layers : NULL},
        {field_either(object, "mm_embed_dim", "hidden_size"), KEY("embedding_length"),
         ENCODER_MAX_WIDTH, &description->hidden},
        {"intermediate_size", KEY("feed_forward_length"), ENCODER_MAX_WIDTH,
         has_layers ? &description->feed_forward : NULL},
        {field_either(object, "num_heads", "num_attention_heads"), KEY("attention.head_count"),
         ENCODER_MAX_WIDTH, has_layers ? &description->heads : NULL},
        {"patch_size", KEY("patch_size"), MAX_PATCH, &processor->patch},
        {"image_size", KEY("image_size"), ENCODER_MAX_SIDE,
         processor->has_only_squares ? &processor->tile : NULL},
    };
    for (const SizeField *field = fields; field < fields + COUNT_OF(fields); field++) {
        const char *key = is_gguf ? field->in_gguf : field->in_config;
        TRY(field->value != NULL ? field_integer(object, key, 1, field->most, field->value, error)
                                 : STATUS_OK);
    }
    processor->longest_side = MIN(TILES_A_SIDE * processor->tile, ENCODER_MAX_SIDE);
    const char *epsilon = field_either(object, "rms_norm_eps", "layer_norm_eps");
    return field_positive(object, is_gguf ? KEY("attention.layer_norm_epsilon") : epsilon,
                          &description->norm_epsilon, error);
}

static Status read_activation(const json_t *object, const char *key, Activation *activation,
                              Error *error) {
    const char *name = NULL;
    TRY(field_string(object, key, &name, error));
    if (name == NULL) {
        return STATUS_OK;
    }
    bool is_exact = strcmp(name, "gelu") == 0;
    if (!is_exact && strcmp(name, "gelu_pytorch_tanh") != 0 && strcmp(name, "gelu_new") != 0) {
        return error_set(error, STATUS_UNSUPPORTED, "%s \"%.64s\" is not a GELU", key, name);
    }
    *activation = is_exact ? ACTIVATION_GELU : ACTIVATION_GELU_TANH;
    return STATUS_OK;
}

// One number for all the channels, or a list of one each.
static Status read_channel(const json_t *object, const char *key, int channel, double *value,
                           Error *error) {
    const json_t *field = field_get(object, key);
    bool is_list = json_array_size(field) == BITMAP_CHANNELS;
    const json_t *number = is_list ? json_array_get(field, channel) : field;
    if (field != NULL && !json_is_number(number)) {
        return error_set(error, STATUS_INVALID, "%s must be a number, or a list of three", key);
    }
    *value = field != NULL ? json_number_value(number) : *value;
    return STATUS_OK;
}

static Status read_levels(const json_t *object, const char *mean_key, const char *deviation_key,
                          EncoderDescription *description, Error *error) {
    const VisionFamily *family = description->family;
    bool normalizes = !family->keeps_levels;
    double scale = 1.0 / UINT8_MAX;
    TRY(field_boolean(object, "do_normalize", &normalizes, error));
    TRY(field_positive(object, "rescale_factor", &scale, error));
    for (int channel = 0; channel < BITMAP_CHANNELS; channel++) {
        double mean = family->keeps_levels ? 0 : 0.5;
        double deviation = family->keeps_levels ? 1 : 0.5;
        TRY(read_channel(object, mean_key, channel, &mean, error));
        TRY(read_channel(object, deviation_key, channel, &deviation, error));
        if (deviation <= 0) {
            return error_set(error, STATUS_INVALID, "%s must be positive", deviation_key);
        }
        for (int byte = 0; byte <= UINT8_MAX; byte++) {
            double level = normalizes ? (byte * scale - mean) / deviation : byte * scale;
            description->processor.levels[channel][byte] =
                (float)(family->centers_levels ? 2 * level - 1 : level);
        }
    }
    return STATUS_OK;
}

Status description_expect(const json_t *object, const char *key, int32_t expected, Error *error) {
    const json_t *field = field_get(object, key);
    if (field != NULL && json_number_value(field) != expected) {
        return error_set(error, STATUS_INVALID, "%s must be %d, to suit the model", key, expected);
    }
    return STATUS_OK;
}

static Status read_settings(const json_t *settings, EncoderDescription *description, Error *error) {
    static const char *const stages[] = {"do_resize", "do_rescale"};
    Processor *processor = &description->processor;
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        if (json_is_false(field_get(settings, stages[i]))) {
            return error_set(error, STATUS_UNSUPPORTED, "%s must be true", stages[i]);
        }
    }
    int32_t filter = processor->filter;
    TRY(field_integer(settings, "resample", FILTER_LANCZOS, FILTER_BICUBIC, &filter, error));
    processor->filter = (Filter)filter;
    TRY(field_boolean(settings, "do_image_splitting", &processor->splits, error));
    TRY(read_levels(settings, "image_mean", "image_std", description, error));
    return description->family->read_settings(settings, processor, error);
}

static Status check_layers(const EncoderDescription *description, Error *error) {
    int32_t head_size = description->hidden / description->heads;
    if (description->hidden % description->heads != 0 || head_size % BACKEND_WIDTH_UNIT != 0 ||
        head_size > BACKEND_MAX_HEAD_SIZE || description->feed_forward % BACKEND_WIDTH_UNIT != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "the encoder's feed-forward and heads must be multiples of %d wide, and "
                         "its heads at most %d",
                         BACKEND_WIDTH_UNIT, BACKEND_MAX_HEAD_SIZE);
    }
    return STATUS_OK;
}

static Status check_sizes(const EncoderDescription *description, Error *error) {
    const Processor *processor = &description->processor;
    TRY(description->layers > 0 ? check_layers(description, error) : STATUS_OK);
    int32_t side = processor->tile / processor->patch;
    int32_t square = processor->merge * processor->merge;
    if (processor->tile > 0 && (side == 0 || side % processor->merge != 0)) {
        return error_set(error, STATUS_INVALID,
                         "a tile has %d patches a side, which cannot be merged %d at a time", side,
                         processor->merge);
    }
    if (processor_most_tile_rows(processor) > ENCODER_MAX_PATCHES / square ||
        description_merged_width(description) > ENCODER_MAX_WIDTH) {
        return error_set(error, STATUS_TOO_LARGE,
                         "a tile may have %d patches, and merged patches %d numbers",
                         ENCODER_MAX_PATCHES, ENCODER_MAX_WIDTH);
    }
    return STATUS_OK;
}

// A config.json lists their indices, and a GGUF has a flag for every layer.
static Status read_inner_layers(const json_t *object, const char *key,
                                EncoderDescription *description, Error *error) {
    const json_t *list = description->family->inner_tensors != NULL ? field_get(object, key) : NULL;
    int32_t *count = &description->processor.inner_rows;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (json_is_false(item)) {
            continue;
        }
        json_int_t layer = json_is_true(item)      ? (json_int_t)i
                           : json_is_integer(item) ? json_integer_value(item)
                                                   : -1;
        if (*count == ENCODER_MAX_INNER || layer >= description->layers ||
            layer <= (*count > 0 ? description->inner_layers[*count - 1] : -1)) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "%s must name at most %d of the encoder's layers, in order", key,
                             ENCODER_MAX_INNER);
        }
        description->inner_layers[(*count)++] = (int32_t)layer;
    }
    return STATUS_OK;
}

static Status complete(const json_t *config, EncoderDescription *description, Error *error) {
    const VisionFamily *family = description->family;
    return family->complete != NULL ? family->complete(config, description, error) : STATUS_OK;
}

static Status read_config(const json_t *config, EncoderDescription *description, Error *error) {
    Processor *processor = &description->processor;
    const json_t *vision = field_get(config, "vision_config");
    TRY(error_wrap(error, read_sizes(vision, false, description, error), "vision_config"));
    TRY(error_wrap(error, read_activation(vision, "hidden_act", &description->activation, error),
                   "vision_config"));
    TRY(read_activation(config, "projector_hidden_act", &description->projector_activation, error));
    TRY(read_inner_layers(vision, "deepstack_visual_indexes", description, error));
    const char *key = description->family->merge_key;
    if (key != NULL) {
        TRY(field_integer(field_get(vision, key) != NULL ? vision : config, key, 1, MAX_MERGE,
                          &processor->merge, error));
    }
    return complete(config, description, error);
}

Status description_read_folder(const VisionFamily *family, const json_t *config,
                               const json_t *settings, int32_t row_width,
                               EncoderDescription *description, Error *error) {
    *description = family->defaults;
    description->family = family;
    description->processor.row_width = row_width;
    TRY(error_wrap(error, read_config(config, description, error), "config.json"));
    TRY(error_wrap(error, read_settings(settings, description, error), "the image processor"));
    return check_sizes(description, error);
}

static Status find_projector(const Family *const *families, const char *type,
                             const VisionFamily **found, Error *error) {
    AUTO_FREE Bytes types = {0};
    for (*found = NULL; *families != NULL; families++) {
        const VisionFamily *vision = (*families)->vision;
        if (vision != NULL && strstr(bytes_slice(&types).data, vision->projector_type) == NULL) {
            bytes_format(&types, "%s%s", types.length > 0 ? " or " : "", vision->projector_type);
        }
        *found = vision != NULL && strcmp(type, vision->projector_type) == 0 ? vision : *found;
    }
    if (*found == NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "clip.projector_type \"%.64s\" is not %s", type,
                         types.data);
    }
    return STATUS_OK;
}

// A GGUF holds few of the processor's settings. The defaults are those of the published models.
Status description_read_gguf(const Family *const *families, const json_t *metadata,
                             int32_t row_width, EncoderDescription *description, Error *error) {
    const char *projector = "";
    const VisionFamily *family = NULL;
    // A file that holds an encoder for sound too has the first.
    TRY(field_string(metadata, field_either(metadata, KEY("projector_type"), "clip.projector_type"),
                     &projector, error));
    TRY(find_projector(families, projector, &family, error));
    *description = family->defaults;
    description->family = family;
    Processor *processor = &description->processor;
    processor->row_width = row_width;
    TRY(description_expect(metadata, KEY("projection_dim"), row_width, error));
    TRY(read_sizes(metadata, true, description, error));
    TRY(read_inner_layers(metadata, KEY("is_deepstack_layers"), description, error));
    TRY(field_integer(
        metadata, field_either(metadata, KEY("spatial_merge_size"), KEY("projector.scale_factor")),
        1, MAX_MERGE, &processor->merge, error));
    TRY(field_integer(metadata, KEY("preproc_image_size"), 1, ENCODER_MAX_SIDE,
                      &processor->longest_side, error));
    TRY(read_levels(metadata, KEY("image_mean"), KEY("image_std"), description, error));
    TRY(complete(NULL, description, error));
    return check_sizes(description, error);
}
