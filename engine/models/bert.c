// BERT (arXiv 1810.04805): an encoder with learned positions and token types, a plain MLP, and a
// LayerNorm after each half of a layer. RoBERTa (1907.11692) and XLM-RoBERTa (1911.02116) count
// positions from after their padding token, and spell their classifier otherwise.
#include "config/base/words.h"
#include "engine/models/encoder.h"

enum {

    MAX_TOKEN_TYPES = 1024,
};

static const ConfigKey KEYS[] = {
    {"layer_norm_eps", NULL, TO_POSITIVE(shape.norm_epsilon), 0},
    {"type_vocab_size", NULL, TO_INTEGER(shape.token_types, 1, MAX_TOKEN_TYPES), 0},
    {0},
};

static const ConfigKey ROBERTA_KEYS[] = {
    {"pad_token_id", NULL, TO_INTEGER(shape.padding_token, 0, ENCODER_MAX_CONTEXT), 0},
    {0},
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_EMBEDDING, "embeddings.word_embeddings.", "token_embd.",
     {DIM_VOCABULARY, DIM_HIDDEN}, DIM_VOCABULARY, 0},
    {ROLE_POSITIONS, "embeddings.position_embeddings.", "position_embd.",
     {DIM_POSITIONS, DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_TOKEN_TYPES, "embeddings.token_type_embeddings.", "token_types.",
     {DIM_TOKEN_TYPES, DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_EMBEDDING_NORM, "embeddings.LayerNorm.", "token_embd_norm.",
     {DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS},
    {ROLE_QUERY, "attention.self.query.", "attn_q.",
     {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, TENSOR_BIAS},
    {ROLE_KEY, "attention.self.key.", "attn_k.", {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, TENSOR_BIAS},
    {ROLE_VALUE, "attention.self.value.", "attn_v.",
     {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, TENSOR_BIAS},
    {ROLE_OUTPUT, "attention.output.dense.", "attn_output.",
     {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, TENSOR_BIAS},
    {ROLE_FEED_FORWARD_NORM, "attention.output.LayerNorm.", "attn_output_norm.",
     {DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS},
    {ROLE_UP, "intermediate.dense.", "ffn_up.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, TENSOR_BIAS},
    {ROLE_DOWN, "output.dense.", "ffn_down.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, TENSOR_BIAS},
    {ROLE_POST_NORM, "output.LayerNorm.", "layer_output_norm.", {DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS},
    {ROLE_CLASSIFIER_DENSE, "pooler.dense.", "cls.",
     {DIM_HIDDEN, DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS},
    {ROLE_CLASSIFIER, "classifier.", "cls.output.",
     {DIM_LABELS, DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS | TENSOR_AT_TOP},
    {0},
};

static const TensorSpec ROBERTA_TENSORS[] = {
    {ROLE_CLASSIFIER_DENSE, "classifier.dense.", "cls.",
     {DIM_HIDDEN, DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS | TENSOR_AT_TOP},
    {ROLE_CLASSIFIER, "classifier.out_proj.", "cls.output.",
     {DIM_LABELS, DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS | TENSOR_AT_TOP},
    {0},
};

// The first checkpoints came from TensorFlow.
static const TensorAlias ALIASES[] = {
    {"embeddings.LayerNorm.weight", "embeddings.LayerNorm.gamma"},
    {"embeddings.LayerNorm.bias", "embeddings.LayerNorm.beta"},
    {"attention.output.LayerNorm.weight", "attention.output.LayerNorm.gamma"},
    {"attention.output.LayerNorm.bias", "attention.output.LayerNorm.beta"},
    {"output.LayerNorm.weight", "output.LayerNorm.gamma"},
    {"output.LayerNorm.bias", "output.LayerNorm.beta"},
    {0},
};
// clang-format on

static Status read_activation(const json_t *config, Activation *activation, Error *error) {
    const char *name = "gelu";
    TRY(field_string(config, "hidden_act", &name, error));
    bool is_tanh = words_have("gelu_new gelu_fast gelu_pytorch_tanh", slice_of(name));
    *activation = is_tanh ? ACTIVATION_GELU_TANH : ACTIVATION_GELU;
    return is_tanh ? STATUS_OK : field_only(config, "hidden_act", "gelu", error);
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    LayerShape layer = {.has_post_norms = true};
    TRY(field_only(config, "position_embedding_type", "absolute", error));
    TRY(field_off(config, "is_decoder", error));
    TRY(read_activation(config, &layer.activation, error));
    shape->positions = shape->context;
    shape->context -= shape->padding_token + 1;
    if (shape->context < 1) {
        return error_set(error, STATUS_INVALID,
                         "max_position_embeddings leaves no position after pad_token_id");
    }
    architecture->head.classifier_activation = DENSE_TANH;
    return encoder_repeat(layer, architecture, error);
}

// clang-format off
#define BASE_SIZES \
    .layers = 12, .hidden = 768, .feed_forward = 3072, .query_heads = 12, .context = 512, \
    .token_types = 2, .norm_epsilon = 1e-12

const Family bert_family = {
    .name = "bert",
    .defaults = {BASE_SIZES, .vocabulary = 30522, .padding_token = -1},
    .is_encoder = true,
    .keys = {ENCODER_KEYS, KEYS},
    .tensors = {TENSORS},
    .aliases = ALIASES,
    .layer_prefix = "encoder.layer",
    .list_layers = list_layers,
};

#define ROBERTA_FAMILY(model_type, tokens) { \
    .name = (model_type), \
    .defaults = {BASE_SIZES, .vocabulary = (tokens), .padding_token = 1}, \
    .is_encoder = true, \
    .keys = {ENCODER_KEYS, KEYS, ROBERTA_KEYS}, \
    .tensors = {ROBERTA_TENSORS, TENSORS}, \
    .aliases = ALIASES, \
    .layer_prefix = "encoder.layer", \
    .list_layers = list_layers, \
}

const Family roberta_family = ROBERTA_FAMILY("roberta", 50265);
const Family xlm_roberta_family = ROBERTA_FAMILY("xlm-roberta", 30522);
// clang-format on
