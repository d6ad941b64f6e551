#include "engine/models/encoder.h"

#include <math.h>

#include "engine/models/decoder.h"

const ConfigKey ENCODER_KEYS[] = {
    {"num_hidden_layers", NULL, TO_INTEGER(shape.layers, 1, ARCHITECTURE_MAX_LAYERS), 0},
    {"max_position_embeddings", NULL, TO_COUNT(shape.context, 2, ENCODER_MAX_CONTEXT), 0},
    {"hidden_size", NULL, TO_WIDTH(shape.hidden, ENCODER_MAX_HIDDEN), 0},
    {"intermediate_size", NULL, TO_INTEGER(shape.feed_forward, 1, ARCHITECTURE_MAX_WIDTH), 0},
    {"num_attention_heads", NULL, TO_INTEGER(shape.query_heads, 1, ARCHITECTURE_MAX_HEADS), 0},
    {"vocab_size", NULL, TO_INTEGER(shape.vocabulary, 1, MODEL_MAX_VOCABULARY), 0},
    {0},
};

Status encoder_repeat(LayerShape layer, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    if (shape->hidden % shape->query_heads != 0) {
        return error_set(error, STATUS_INVALID,
                         "num_attention_heads (%d) must divide hidden_size (%d)",
                         shape->query_heads, shape->hidden);
    }
    shape->kv_heads = shape->query_heads;
    shape->head_size = shape->hidden / shape->query_heads;
    TRY(field_width(NULL, "the size of a head", ENCODER_MAX_HEAD_SIZE, &shape->head_size, error));
    layer.mixer = MIXER_ENCODER;
    layer.query_heads = layer.kv_heads = shape->query_heads;
    layer.head_size = layer.value_size = shape->head_size;
    layer.scale = 1 / sqrt(shape->head_size);
    return decoder_repeat(layer, architecture, error);
}
