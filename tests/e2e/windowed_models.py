"""Tiny random models of Gemma and gpt-oss, whose layers with a window alternate with full ones.
Their routers have no near ties, in the way that hybrid_models.py describes."""

import accuracy
import torch
from hybrid_models import EXPERTS
from test_families import FULL, SHAPES, SLIDING, Case, configured, rope

ROOT = SHAPES["hidden_size"] ** 0.5
NO_IDS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])


def changed(edit):
    """Applies `edit` to the decoder."""

    def load(folder):
        model = accuracy.load(folder, torch.float32)
        with torch.no_grad():
            edit(model.model)
        return model

    return load


def filled(value, *endings):
    def edit(decoder):
        tensors = [t for name, t in decoder.state_dict().items() if name.endswith(endings)]
        assert tensors
        for tensor in tensors:
            tensor.fill_(value)

    return changed(edit)


def skipping(ending):
    """Takes out each module whose name ends so."""

    def edit(decoder):
        for name in [name for name, _ in decoder.named_modules() if name.endswith(ending)]:
            decoder.set_submodule(name, torch.nn.Identity())

    return changed(edit)


def order_experts(embedding, size):
    steps = torch.linspace(-size, size, EXPERTS)
    embedding[:, :EXPERTS] = steps[torch.rand(len(embedding), EXPERTS).argsort()]


def read_the_order(router):
    router.zero_()[range(EXPERTS), torch.randperm(EXPERTS)] = 1.5


def adjust_gemma3(model):
    for name, tensor in model.state_dict().items():
        if name.endswith("norm.weight"):
            tensor -= 1  # They are stored as an offset from 1.


def adjust_gemma4(model):
    for name, tensor in model.state_dict().items():
        if name.endswith("q_norm.weight"):
            tensor *= 1.5 * len(tensor) ** -0.5  # Nothing else scales the scores.
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.4, 0.9)


def adjust_gemma4_with_experts(model):
    adjust_gemma4(model)
    decoder = model.model.requires_grad_(False)
    order_experts(decoder.embed_tokens.weight, 1.5 / ROOT)
    for layer in decoder.layers:
        read_the_order(layer.router.proj.weight)
        layer.router.scale[:EXPERTS] = 2 * ROOT
        for name in ["attention_layernorm", "feedforward_layernorm", "per_layer_input_norm"]:
            getattr(layer, f"post_{name}").weight[:EXPERTS] = 0


def adjust_gpt_oss(model):
    decoder = model.model.requires_grad_(False)
    order_experts(decoder.embed_tokens.weight, 1.5)
    for layer in decoder.layers:
        attention, router, experts = layer.self_attn, layer.mlp.router, layer.mlp.experts
        attention.sinks.normal_(3, 1)
        attention.o_proj.weight[:EXPERTS] = attention.o_proj.bias[:EXPERTS] = 0
        layer.post_attention_layernorm.weight[:EXPERTS] = 1
        read_the_order(router.weight)
        router.bias.zero_()[torch.randperm(EXPERTS)[:2]] = -20  # Two are never taken.
        experts.gate_up_proj.normal_(0, 5 / ROOT)  # Many gates and ups pass the limit.
        experts.gate_up_proj_bias.normal_(0, 2)
        experts.down_proj.normal_(0, 0.004)[..., :EXPERTS] = 0
        experts.down_proj_bias.normal_(0, 0.4)[..., :EXPERTS] = 0


def gemma3_as_published(config):
    scaling = config.pop("rope_parameters")
    config["rope_local_base_freq"] = scaling[SLIDING]["rope_theta"]
    config["rope_theta"] = scaling[FULL].pop("rope_theta")
    config["rope_scaling"] = scaling[FULL]
    del config["layer_types"]


def gemma4_as_published(config):
    config["global_head_dim"] = config.pop("per_layer_config").popitem()[1]["head_dim"]
    config["num_global_key_value_heads"] = None


def gpt_oss_as_published(config):
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["swiglu_limit"] = 7.0


def turn_as_full_layers(decoder):
    turning = decoder.rotary_emb
    turning.sliding_attention_inv_freq.copy_(turning.full_attention_inv_freq)


def turn_every_pair(decoder):
    frequencies = decoder.rotary_emb.full_attention_inv_freq
    frequencies.copy_(frequencies[1] ** torch.arange(len(frequencies), device=frequencies.device))


def share_the_first_layers_kv(decoder):
    decoder.layers[0].self_attn.store_full_length_kv = True
    decoder.layers[1].self_attn.store_full_length_kv = False


def take_normed_keys_as_values(decoder):
    attention = decoder.layers[-1].self_attn
    attention.v_norm = attention.k_norm


def experts_with(**fields):
    return changed(lambda decoder: [vars(x.mlp.experts).update(fields) for x in decoder.layers])


GEMMA = NO_IDS | {"sliding_window": 27, "final_logit_softcapping": 3.0}
GEMMA_FEATURES = {
    "window": configured(sliding_window=512),
    "norm after attention": skipping("post_attention_layernorm"),
    "norm after the MLP": skipping("post_feedforward_layernorm"),
    "GELU": configured(hidden_activation="silu"),
    "soft cap": configured(final_logit_softcapping=None),
    "embedding's scale": changed(lambda decoder: decoder.embed_tokens.embed_scale.fill_(1)),
}
GEMMA3_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 500.0},
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 20000.0},
}
GEMMA4_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 500.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128, "truncate": False}
CASES = [
    Case(
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 64, "rope_parameters": GEMMA3_ROPE},
        GEMMA_FEATURES
        | {
            "window's RoPE": changed(turn_as_full_layers),
            "scaling": changed(lambda decoder: decoder.rotary_emb.full_attention_inv_freq.mul_(8)),
        },
        gemma3_as_published,
        adjust_weights=adjust_gemma3,
    ),
    Case(
        "gemma4_text",
        GEMMA
        | {
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "head_dim": 32,
            "global_head_dim": 64,
            "rope_parameters": GEMMA4_ROPE,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": SHAPES["vocab_size"],
            "hidden_size_per_layer_input": 24,
            "enable_moe_block": True,
            "num_experts": EXPERTS,
            "top_k_experts": 3,
            "moe_intermediate_size": 64,
        },
        {
            "whose KV is shared": changed(share_the_first_layers_kv),
            "per-layer table": filled(0, "embed_tokens_per_layer.weight"),
            "per-layer projection": filled(0, "per_layer_projection_norm.weight"),
            "all but one expert": configured(top_k_experts=1),
            "experts' scales": filled(1, "per_expert_scale"),
            "router's norm": filled(1, "router.scale"),
            "norm before the experts": filled(1, "pre_feedforward_layernorm_2.weight"),
            "norm after the experts": skipping("post_feedforward_layernorm_2"),
            "norm after the dense MLP": skipping("post_feedforward_layernorm_1"),
            "gain": filled(1, "layer_scalar"),
        },
        gemma4_as_published,
        adjust_weights=adjust_gemma4_with_experts,
    ),
    Case(
        "gemma4_unified_text",
        GEMMA
        | {
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "head_dim": 256,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "rope_parameters": GEMMA4_ROPE,
        },
        GEMMA_FEATURES
        | {
            "values' norm": skipping("v_norm"),
            "raw keys as values": changed(take_normed_keys_as_values),
            "still pairs": changed(turn_every_pair),
            "gain": filled(1, "layer_scalar"),
        },
        adjust_weights=adjust_gemma4,
    ),
    Case(
        "gpt_oss",
        {
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": 3,
            "intermediate_size": 160,
            "sliding_window": 27,
            **rope("yarn", **YARN),
        },
        {
            "sinks": filled(-100, "sinks"),
            "window": configured(sliding_window=512),
            "its layers": configured(layer_types=[SLIDING] * 3),
            "router's bias": filled(0, "router.bias"),
            "gates' and ups' biases": filled(0, "gate_up_proj_bias"),
            "downs' biases": filled(0, "down_proj_bias"),
            "limit": experts_with(limit=1e9),
            "slope": experts_with(alpha=0.5),
            "YaRN": configured(**rope()),
        },
        gpt_oss_as_published,
        adjust_weights=adjust_gpt_oss,
    ),
]
