// ModernBERT (arXiv 2412.13663): an encoder with RoPE, GeGLU and a LayerNorm before each half of a
// layer. Two layers in three see only a window on either side, and have a RoPE of their own.
#include "engine/models/decoder.h"
#include "engine/models/encoder.h"

#define FULL_THETA 160000.0
#define WINDOW_THETA 10000.0

enum {
    NORM = TENSOR_CENTERED | TENSOR_STORED_BIAS,
};

static const ConfigKey KEYS[] = {
    {"norm_eps", NULL, TO_POSITIVE(shape.norm_epsilon), 0},
    {"local_attention", NULL, TO_INTEGER(shape.window, 0, MODEL_MAX_CONTEXT), 0},
    {"global_attn_every_n_layers", NULL, TO_INTEGER(shape.window_period, 1, INT32_MAX), 0},
    {0},
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_EMBEDDING, "embeddings.tok_embeddings.", "token_embd.",
     {DIM_VOCABULARY, DIM_HIDDEN}, DIM_VOCABULARY, 0},
    {ROLE_EMBEDDING_NORM, "embeddings.norm.", "token_embd_norm.", {DIM_HIDDEN}, DIM_NONE, NORM},
    {ROLE_FINAL_NORM, "final_norm.", "output_norm.", {DIM_HIDDEN}, DIM_NONE, NORM},
    {ROLE_MIXER_NORM, "attn_norm.", "attn_norm.", {DIM_HIDDEN}, DIM_NONE, NORM},
    {ROLE_QKV, "attn.Wqkv.", "attn_qkv.",
     {DIM_THREE, DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, TENSOR_INPUT_BIAS},
    {ROLE_OUTPUT, "attn.Wo.", "attn_output.",
     {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, TENSOR_OUTPUT_BIAS},
    {ROLE_FEED_FORWARD_NORM, "mlp_norm.", "ffn_norm.", {DIM_HIDDEN}, DIM_NONE, NORM},
    {ROLE_GATE_UP, "mlp.Wi.", "ffn_up.", {DIM_TWO, DIM_MLP, DIM_HIDDEN}, DIM_MLP, TENSOR_MLP_BIAS},
    {ROLE_DOWN, "mlp.Wo.", "ffn_down.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, TENSOR_MLP_BIAS},
    {ROLE_CLASSIFIER_DENSE, "head.dense.", "cls.",
     {DIM_HIDDEN, DIM_HIDDEN}, DIM_NONE, TENSOR_STORED_BIAS | TENSOR_AT_TOP},
    {ROLE_CLASSIFIER_NORM, "head.norm.", "cls.norm.", {DIM_HIDDEN}, DIM_NONE, NORM | TENSOR_AT_TOP},
    {ROLE_CLASSIFIER, "classifier.", "cls.output.",
     {DIM_LABELS, DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS | TENSOR_AT_TOP},
    {0},
};
// clang-format on

// Older files have no section for each type of layer, but a key for its theta.
static Status read_rope(const json_t *config, const char *type, const char *theta_key, double theta,
                        const ModelShape *shape, Rope *rope, Error *error) {
    TRY(field_positive(config, theta_key, &theta, error));
    json_t *section = json_pack("{s:f}", "rope_theta", theta);
    json_object_update(section, field_get(field_get(config, "rope_parameters"), type));
    json_object_update(section, field_get(config, "rope_scaling"));
    json_auto_t *own = json_pack("{s:o}", "rope_parameters", section);
    return rope_read(own, shape, shape->head_size, rope, error);
}

static Status add_windows(const json_t *config, Architecture *architecture, Error *error) {
    const ModelShape *shape = &architecture->shape;
    bool slides[ARCHITECTURE_MAX_LAYERS];
    for (int32_t i = 0; i < shape->layers; i++) {
        slides[i] = i % shape->window_period != 0;
    }
    if (field_get(config, "layer_types") != NULL) {
        TRY(decoder_read_words(config, "layer_types", "full_attention", "sliding_attention",
                               shape->layers, slides, error));
    }
    for (int32_t i = 0; i < shape->layers; i++) {
        architecture->layers[i].window = slides[i] ? shape->window / 2 + 1 : 0;
    }
    return STATUS_OK;
}

static Status read_activation(const json_t *config, const char *key, bool *is_silu, Error *error) {
    *is_silu = field_is_text(field_get(config, key), "silu");
    return *is_silu ? STATUS_OK : field_only(config, key, "gelu", error);
}

static Status read_head(const json_t *config, Architecture *architecture, Error *error) {
    bool takes_mean = field_is_text(field_get(config, "classifier_pooling"), "mean");
    TRY(takes_mean ? STATUS_OK : field_only(config, "classifier_pooling", "cls", error));
    architecture->head.classifier_pooling = takes_mean ? POOLING_MEAN : POOLING_CLS;
    bool is_silu = false;
    TRY(read_activation(config, "classifier_activation", &is_silu, error));
    architecture->head.classifier_activation = is_silu ? DENSE_SILU : DENSE_GELU;
    return STATUS_OK;
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    const ModelShape *shape = &architecture->shape;
    LayerShape layer = decoder_biases(shape);
    layer.fuses_qkv = layer.has_rope = true;
    bool is_silu = false;
    TRY(read_activation(config, "hidden_activation", &is_silu, error));
    layer.glu = is_silu ? GLU_SWIGLU : GLU_GEGLU_ERF;
    TRY(encoder_repeat(layer, architecture, error));
    TRY(read_rope(config, "full_attention", "global_rope_theta", FULL_THETA, shape,
                  &architecture->rope, error));
    double theta =
        field_is_null(config, "local_rope_theta") ? architecture->rope.recipe.theta : WINDOW_THETA;
    TRY(read_rope(config, "sliding_attention", "local_rope_theta", theta, shape,
                  &architecture->window_rope, error));
    TRY(add_windows(config, architecture, error));
    return read_head(config, architecture, error);
}

// clang-format off
const Family modernbert_family = {
    .name = "modernbert",
    .defaults = {
        .layers = 22, .hidden = 768, .feed_forward = 1152, .query_heads = 12,
        .vocabulary = 50368, .context = 8192, .norm_epsilon = 1e-5,
        .window = 128, .window_period = 3,
    },
    .is_encoder = true,
    .keys = {ENCODER_KEYS, BIAS_KEYS, KEYS},
    .tensors = {TENSORS},
    .list_layers = list_layers,
};
// clang-format on
