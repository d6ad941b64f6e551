// A text encoder's attention, which sees both ways and keeps no KV.
#include "config/base/numbers.h"
#include "engine/layers/layer.h"

static Status load_attention(WeightLoader *loader, Layer *layer) {
    const Architecture *architecture = loader->architecture;
    const LayerShape *shape = loader_layer(loader);
    EncoderAttention *attention = &layer->encoder;
    *attention = (EncoderAttention){shape->query_heads, shape->head_size, shape->window,
                                    .scale = (float)shape->scale};
    loader->needs.encoder_head_size = MAX(loader->needs.encoder_head_size, shape->head_size);
    TRY(loader_rope(loader, shape->window > 0 ? &architecture->window_rope : &architecture->rope,
                    &attention->rope));
    TRY(shape->fuses_qkv ? loader_linear(loader, ROLE_QKV, &layer->input)
                         : loader_matrix(loader, MATRIX_STACKED, ROLE_QUERY, 3, &layer->input));
    return layer_load_output(loader, ROLE_OUTPUT, layer);
}

static void run_attention(Instance *instance, const Layer *layer, const Activations *activations) {
    op_attend_encoder(instance, activations->normed, layer->input, &layer->encoder,
                      activations->mixed);
}

const Mixer encoder_mixer = {load_attention, run_attention};
