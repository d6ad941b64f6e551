"""Tiny random models of the families whose layers all have latent attention."""

import accuracy
import torch
from hybrid_models import EXPERTS, RENORMALIZING, ROUTER_BIASES, SIGMOID, separate_experts, zeroed
from test_families import STRETCH, Case, before_transformers_5, configured, edited, rope


def separate_groups(model):
    """With an expert that is always taken, its group would be too."""
    separate_experts(model)
    for name, tensor in model.state_dict().items():
        if name.endswith(ROUTER_BIASES):
            tensor.clamp_(max=0)


def yarn(weight):
    return rope("yarn", mscale=weight, mscale_all_dim=weight, **STRETCH)


def without_rope(folder):
    model = accuracy.load(folder, torch.float32)
    model.model.rotary_emb.inv_freq.zero_()
    return model


LATENT = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 64,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 160,
}
CASES = [
    Case(
        "deepseek_v3",
        LATENT | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, **yarn(0.75)},
        {
            "groups": configured(topk_group=2),
            "sharpening": configured(**yarn(0.01)),
            "shared expert": zeroed("shared_experts.down_proj.weight"),
        }
        | RENORMALIZING,
        before_transformers_5,
        adjust_weights=separate_groups,
    ),
    Case(
        "glm4_moe_lite",
        LATENT,
        {
            "RoPE": without_rope,
            "the queries' norm": edited("q_a_layernorm.weight", torch.nn.init.ones_),
        }
        | SIGMOID,
        adjust_weights=separate_experts,
    ),
]
