// Qwen3 (arXiv 2505.09388): Llama, with an RMSNorm over each head of queries and keys. The dense
// models' later layers may have a sliding window. Qwen3-MoE has experts in the place of the MLP.
#include "engine/models/decoder.h"

static const ConfigKey KEYS[] = {
    {"attention_bias", "attn_output.bias", TO_BOOLEAN(shape.attention_bias), KEY_IS_TENSOR},
    {"use_sliding_window", NULL, TO_BOOLEAN(shape.uses_window), 0},
    {0},
};

static const ConfigKey DENSE_KEYS[] = {
    {"max_window_layers", NULL, TO_INTEGER(shape.first_window_layer, 0, INT32_MAX), 0},
    {0},
};

// Qwen3-Reranker's prompt (arXiv 2506.05176). Jinja drops a template's last line feed.
static const char PAIR_TEMPLATE[] =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n<Instruct>: {{ instruction or "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n";

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    LayerShape layer = decoder_biases(&architecture->shape);
    layer.qk_norm = true;
    TRY(decoder_repeat_gqa(config, layer, architecture, error));
    return decoder_add_windows(config, architecture, error);
}

static Status list_moe_layers(const json_t *config, Architecture *architecture, Error *error) {
    TRY(list_layers(config, architecture, error));
    return decoder_add_experts(config, architecture, error);
}

// clang-format off
const Family qwen3_family = {
    .name = "qwen3",
    .defaults = {
        .layers = 32, .hidden = 4096, .feed_forward = 22016, .query_heads = 32, .kv_heads = 32,
        .head_size = 128,
        .vocabulary = 151936, .context = 32768, .norm_epsilon = 1e-6, .rope_theta = 1e4,
        .window = 4096, .first_window_layer = 28,
    },
    .keys = {DECODER_KEYS, WINDOW_KEYS, ROPE_KEYS, KEYS, DENSE_KEYS},
    .tensors = {DECODER_TENSORS},
    .list_layers = list_layers,
    .gguf = {.name = "qwen3"},
    .pair_template = PAIR_TEMPLATE,
};

const Family qwen3_moe_family = {
    .name = "qwen3_moe",
    .defaults = {
        .layers = 24, .hidden = 2048, .feed_forward = 6144, .query_heads = 32, .kv_heads = 4,
        .vocabulary = 151936, .context = 32768, .norm_epsilon = 1e-6, .rope_theta = 1e4,
        .window = 4096,
        .experts = 128, .experts_per_token = 8, .expert_width = 768, .router.scale = 1,
    },
    .keys = {DECODER_KEYS, WINDOW_KEYS, ROPE_KEYS, EXPERT_KEYS, KEYS},
    .tensors = {DECODER_TENSORS, EXPERT_TENSORS},
    .list_layers = list_moe_layers,
    .gguf = {.name = "qwen3moe"},
};
// clang-format on
