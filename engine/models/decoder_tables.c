#include "engine/models/decoder.h"

#include "engine/models/gguf_config.h"

const ConfigKey DECODER_KEYS[] = {
    {"num_hidden_layers", "block_count", TO_INTEGER(shape.layers, 1, ARCHITECTURE_MAX_LAYERS),
     KEY_REQUIRED},
    {"max_position_embeddings", "context_length", TO_INTEGER(shape.context, 2, MODEL_MAX_CONTEXT),
     KEY_REQUIRED},
    {"hidden_size", "embedding_length", TO_WIDTH(shape.hidden, ARCHITECTURE_MAX_WIDTH),
     KEY_REQUIRED},
    {"intermediate_size", "feed_forward_length",
     TO_INTEGER(shape.feed_forward, 1, ARCHITECTURE_MAX_WIDTH),
     KEY_REQUIRED_IF_DENSE | KEY_BY_LAYER},
    {"num_attention_heads", "attention.head_count",
     TO_INTEGER(shape.query_heads, 1, ARCHITECTURE_MAX_HEADS), KEY_REQUIRED | KEY_BY_LAYER},
    {"num_key_value_heads", "attention.head_count_kv", NAMED_ONLY(KEY_INTEGER), KEY_BY_LAYER},
    {"head_dim", "attention.key_length", NAMED_ONLY(KEY_INTEGER), 0},
    {"rms_norm_eps", "attention.layer_norm_rms_epsilon", TO_POSITIVE(shape.norm_epsilon),
     KEY_REQUIRED},
    {"vocab_size", NULL, TO_INTEGER(shape.vocabulary, 1, MODEL_MAX_VOCABULARY), 0},
    {0},
};

const ConfigKey BIAS_KEYS[] = {
    {"attention_bias", "attn_output.bias", TO_BOOLEAN(shape.attention_bias), KEY_IS_TENSOR},
    {"mlp_bias", "ffn_up.bias", TO_BOOLEAN(shape.mlp_bias), KEY_IS_TENSOR},
    {0},
};

const ConfigKey WINDOW_KEYS[] = {
    {"sliding_window", "attention.sliding_window", NAMED_ONLY(KEY_INTEGER), KEY_ZERO_IS_ABSENT},
    {0},
};

const ConfigKey ROPE_KEYS[] = {
    {"rope_theta", "rope.freq_base", NAMED_ONLY(KEY_POSITIVE), 0},
    {"rope_type", "rope.scaling.type", NAMED_ONLY(KEY_WORD), KEY_IN_ROPE},
    {"factor", "rope.scaling.factor", NAMED_ONLY(KEY_POSITIVE), KEY_IN_ROPE | KEY_ZERO_IS_ABSENT},
    {"original_max_position_embeddings", "rope.scaling.original_context_length",
     NAMED_ONLY(KEY_INTEGER), KEY_IN_ROPE | KEY_ZERO_IS_ABSENT},
    {GGUF_ROPE_GAIN, GGUF_ROPE_GAIN_KEY, NAMED_ONLY(KEY_POSITIVE), 0},
    {GGUF_YARN_WEIGHT, GGUF_YARN_WEIGHT_KEY, NAMED_ONLY(KEY_POSITIVE), KEY_ZERO_IS_ABSENT},
    {"beta_fast", "rope.scaling.yarn_beta_fast", NAMED_ONLY(KEY_POSITIVE), KEY_IN_ROPE},
    {"beta_slow", "rope.scaling.yarn_beta_slow", NAMED_ONLY(KEY_POSITIVE), KEY_IN_ROPE},
    {"truncate", "rope.scaling.yarn_truncate", NAMED_ONLY(KEY_BOOLEAN), KEY_IN_ROPE},
    {0},
};

const ConfigKey MULTIPLIER_KEYS[] = {
    {"attention_multiplier", "attention.scale", TO_POSITIVE(shape.attention_scale),
     KEY_ZERO_IS_ABSENT},
    {"embedding_multiplier", "embedding_scale", TO_POSITIVE(embedding_scale), KEY_ZERO_IS_ABSENT},
    {"residual_multiplier", "residual_scale", TO_POSITIVE(residual_scale), KEY_ZERO_IS_ABSENT},
    {"logits_scaling", "logit_scale", TO_POSITIVE(logits_divisor), 0},
    {0},
};

const ConfigKey EXPERT_KEYS[] = {
    {"num_experts", "expert_count", TO_COUNT(shape.experts, 1, LAYER_MAX_EXPERTS),
     KEY_ZERO_IS_ABSENT},
    {"num_local_experts", NULL, TO_COUNT(shape.experts, 1, LAYER_MAX_EXPERTS), 0},
    {"num_experts_per_tok", "expert_used_count",
     TO_COUNT(shape.experts_per_token, 1, LAYER_MAX_EXPERTS_PER_TOKEN),
     KEY_ZERO_IS_ABSENT | KEY_BY_LAYER},
    {"moe_intermediate_size", "expert_feed_forward_length",
     TO_WIDTH(shape.expert_width, ARCHITECTURE_MAX_WIDTH), KEY_BY_LAYER},
    {"n_shared_experts", "expert_shared_count", NAMED_ONLY(KEY_INTEGER), 0},
    {"n_group", "expert_group_count", NAMED_ONLY(KEY_INTEGER), 0},
    {"routed_scaling_factor", "expert_weights_scale", NAMED_ONLY(KEY_POSITIVE), KEY_ZERO_IS_ABSENT},
    {"norm_topk_prob", "expert_weights_norm", TO_BOOLEAN(shape.router.renormalizes), 0},
    {"use_expert_bias", "exp_probs_b.bias", NAMED_ONLY(KEY_BOOLEAN), KEY_IS_TENSOR},
    {0},
};

// clang-format off
const TensorSpec DECODER_TENSORS[] = {
    {ROLE_EMBEDDING, "embed_tokens.", "token_embd.",
     {DIM_VOCABULARY, DIM_HIDDEN}, DIM_VOCABULARY, 0},
    {ROLE_HEAD, "lm_head.", "output.", {DIM_VOCABULARY, DIM_HIDDEN}, DIM_VOCABULARY, TENSOR_AT_TOP},
    {ROLE_CLASSIFIER, "score.", "cls.output.", {DIM_LABELS, DIM_HIDDEN}, DIM_NONE, TENSOR_AT_TOP},
    {ROLE_FINAL_NORM, "norm.", "output_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_MIXER_NORM, "input_layernorm.", "attn_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_QUERY, "self_attn.q_proj.", "attn_q.",
     {DIM_HEADS, DIM_QUERY, DIM_HIDDEN}, DIM_HEADS, TENSOR_INPUT_BIAS | TENSOR_PAIRED},
    {ROLE_KEY, "self_attn.k_proj.", "attn_k.",
     {DIM_KV_HEADS, DIM_HEAD, DIM_HIDDEN}, DIM_KV_HEADS, TENSOR_INPUT_BIAS | TENSOR_PAIRED},
    {ROLE_VALUE, "self_attn.v_proj.", "attn_v.",
     {DIM_KV_HEADS, DIM_HEAD, DIM_HIDDEN}, DIM_KV_HEADS, TENSOR_INPUT_BIAS},
    {ROLE_QKV, "self_attn.qkv_proj.", "attn_qkv.", {DIM_NONE}, DIM_NONE, 0},
    {ROLE_QUERY_NORM, "self_attn.q_norm.", "attn_q_norm.", {DIM_HEAD}, DIM_NONE, 0},
    {ROLE_KEY_NORM, "self_attn.k_norm.", "attn_k_norm.", {DIM_HEAD}, DIM_NONE, 0},
    {ROLE_OUTPUT, "self_attn.o_proj.", "attn_output.",
     {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, TENSOR_OUTPUT_BIAS},
    {ROLE_FEED_FORWARD_NORM, "post_attention_layernorm.", "ffn_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_GATE, "mlp.gate_proj.", "ffn_gate.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, TENSOR_MLP_BIAS},
    {ROLE_UP, "mlp.up_proj.", "ffn_up.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, TENSOR_MLP_BIAS},
    {ROLE_DOWN, "mlp.down_proj.", "ffn_down.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, TENSOR_MLP_BIAS},
    {0},
};

const TensorSpec MAMBA2_TENSORS[] = {
    {ROLE_LINEAR_INPUTS, "mamba.in_proj.", "ssm_in.", {DIM_INPUTS, DIM_HIDDEN}, DIM_INPUTS, 0},
    {ROLE_LINEAR_CONV, "mamba.conv1d.", "ssm_conv1d.", {DIM_CONVOLVED, DIM_TAPS}, DIM_CONVOLVED, 0},
    {ROLE_LINEAR_CONV_BIAS, "mamba.conv1d.bias", "ssm_conv1d.bias",
     {DIM_CONVOLVED}, DIM_CONVOLVED, 0},
    {ROLE_LINEAR_STEP_BIAS, "mamba.dt_bias", "ssm_dt.bias", {DIM_HEADS}, DIM_HEADS, 0},
    {ROLE_LINEAR_RATES, "mamba.A_log", "ssm_a", {DIM_HEADS, DIM_ONE}, DIM_HEADS, TENSOR_ANY_SHAPE},
    {ROLE_LINEAR_SKIPS, "mamba.D", "ssm_d", {DIM_HEADS, DIM_ONE}, DIM_HEADS, TENSOR_ANY_SHAPE},
    {ROLE_LINEAR_NORM, "mamba.norm.", "ssm_norm.",
     {DIM_KV_HEADS, DIM_GROUP}, DIM_KV_HEADS, TENSOR_ANY_SHAPE},
    {ROLE_LINEAR_OUTPUT, "mamba.out_proj.", "ssm_out.", {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, 0},
    {0},
};

const TensorSpec EXPERT_TENSORS[] = {
    {ROLE_ROUTER, "mlp.gate.", "ffn_gate_inp.",
     {DIM_EXPERTS, DIM_HIDDEN}, DIM_NONE, TENSOR_NEVER_FP8},
    {ROLE_SHARED_ROUTER, "mlp.shared_expert_gate.", "ffn_gate_inp_shexp.",
     {DIM_ONE, DIM_HIDDEN}, DIM_NONE, TENSOR_NEVER_FP8},
    {ROLE_ROUTER_BIAS, "mlp.gate.e_score_correction_bias", "exp_probs_b.bias",
     {DIM_EXPERTS}, DIM_NONE, 0},
    {ROLE_EXPERT_GATE, "mlp.experts.#.gate_proj.", "ffn_gate_exps.",
     {DIM_EXPERT, DIM_HIDDEN}, DIM_EXPERT, 0},
    {ROLE_EXPERT_UP, "mlp.experts.#.up_proj.", "ffn_up_exps.",
     {DIM_EXPERT, DIM_EXPERT_INPUT}, DIM_EXPERT, 0},
    {ROLE_EXPERT_DOWN, "mlp.experts.#.down_proj.", "ffn_down_exps.",
     {DIM_EXPERT_INPUT, DIM_EXPERT}, DIM_EXPERT, 0},
    {ROLE_STACKED_GATE, "mlp.experts.gate_proj", "ffn_gate_exps.",
     {DIM_EXPERTS, DIM_EXPERT, DIM_HIDDEN}, DIM_EXPERT, 0},
    {ROLE_STACKED_UP, "mlp.experts.up_proj", "ffn_up_exps.",
     {DIM_EXPERTS, DIM_EXPERT, DIM_EXPERT_INPUT}, DIM_EXPERT, 0},
    {ROLE_STACKED_DOWN, "mlp.experts.down_proj", "ffn_down_exps.",
     {DIM_EXPERTS, DIM_EXPERT_INPUT, DIM_EXPERT}, DIM_EXPERT, 0},
    {ROLE_STACKED_GATE_UP, "mlp.experts.gate_up_proj", "ffn_gate_up_exps.",
     {DIM_EXPERTS, DIM_TWO, DIM_EXPERT, DIM_HIDDEN}, DIM_EXPERT, 0},
    {0},
};
// clang-format on
