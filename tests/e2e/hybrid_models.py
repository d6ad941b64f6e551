"""Tiny random models of the families that have experts or state.

Where two experts nearly tie, any rounding may pick the other one, and the error of that row says
nothing about the arithmetic. So these routers have no near ties. The first dimensions of the
residual hold a token's own order of the experts, in even steps. No layer writes there, and each
router reads only there, through a shuffle of its own."""

import functools
import re

import accuracy
import safetensors.torch
import torch
from test_families import Case, configured, edited, rope, write_model
from transformers.models.kimi_linear import modeling_kimi_linear

# The same float32 sums as in chunks of 64, in a fifth of the time.
modeling_kimi_linear.chunk_kimi_delta_attention = functools.partial(
    modeling_kimi_linear.chunk_kimi_delta_attention, chunk_size=16
)

EXPERTS = 8
HIDDEN_OUTPUTS = ("o_proj", "out_proj", "down_proj", "w2", "output_linear", "fc2_latent_proj")
ROUTER_BIASES = ("expert_bias", "e_score_correction_bias")


def separate_experts(model):
    steps = torch.linspace(-1.5, 1.5, EXPERTS)
    for name, tensor in model.state_dict().items():
        module = name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]
        if module in ("embed_tokens", "embeddings"):
            tensor[:, :EXPERTS] = steps[torch.rand(len(tensor), EXPERTS).argsort()]
        elif module in HIDDEN_OUTPUTS:
            (tensor[:, :EXPERTS] if tensor.dim() == 3 else tensor[:EXPERTS]).zero_()
        elif module in ("post_attention_layernorm", "ffn_norm") or re.search(r"\d\.norm\.", name):
            tensor[:EXPERTS] = 1
        elif module in ("norm", "norm_f", "embedding_norm"):
            tensor[:EXPERTS] = 0  # Or a tied head would only repeat the token.
        elif module in ("gate", "router"):
            tensor.zero_()[range(EXPERTS), torch.randperm(EXPERTS)] = 1.5
        elif module in ROUTER_BIASES:
            # More than a score's whole range: one expert is always taken, and one never.
            tensor.zero_()[torch.randperm(EXPERTS)[:2]] = torch.tensor([1.25, -1.25])


def adjust_kimi(model):
    separate_experts(model)
    for name, tensor in model.state_dict().items():
        if name.endswith("dt_bias"):
            tensor.normal_(-3, 1.5)  # Some channels forget at once, and some outlast a chunk.


def set_linear_heads(model):
    """Some heads forget at once, and some outlast a chunk."""
    for name, tensor in model.state_dict().items():
        if name.endswith("dt_bias"):
            tensor.normal_(-3, 1.5)
        elif name.endswith("A_log"):
            tensor.normal_(0, 0.5)


def adjust_qwen3_5(model):
    if hasattr(model.config, "num_experts"):
        separate_experts(model)
    set_linear_heads(model)
    for name, tensor in model.state_dict().items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            tensor -= 1  # They are stored as an offset from 1.


def adjust_mamba(model):
    separate_experts(model)
    set_linear_heads(model)


def name_as_published(path):
    """transformers saves Kimi's dense layers under the name of its sparse ones."""
    stored = safetensors.torch.load_file(path)
    renamed = {re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", n): v for n, v in stored.items()}
    path.unlink()  # The tensors still lie in the old file.
    safetensors.torch.save_file(renamed, path, {"format": "pt"})


class Subject:
    """A model in a folder, and transformers' readings of it in float32 and bf16."""

    def __init__(self, folder, case):
        write_model(folder, case)
        name_as_published(folder / "model.safetensors")
        self.folder = folder
        self.references = [accuracy.load(folder, kind) for kind in [torch.float32, torch.bfloat16]]

    def compare(self, title, runs):
        comparison = accuracy.Comparison(runs, *self.references)
        print(f"{title}, {comparison}")
        assert comparison.passes(), title
        return comparison


def without_router_bias(folder):
    model = accuracy.load(folder, torch.float32)
    for name, tensor in model.state_dict().items():
        if name.endswith(ROUTER_BIASES):
            tensor.zero_()
    return model


def forget_earlier_inputs(weights):
    weights[..., :-1] = 0


def forget_oldest_input(weights):
    weights[..., 0] = 0


def qwen3_as_published(config):
    config["num_experts"] = config.pop("num_local_experts", None) or config["num_experts"]


def lfm2_as_published(config):
    kinds = config.pop("layer_types")
    config["full_attn_idxs"] = [i for i, kind in enumerate(kinds) if kind == "full_attention"]
    config["block_ff_dim"] = config.pop("intermediate_size")
    config["tie_embedding"] = config.pop("tie_word_embeddings")
    del config["rope_parameters"]


def kimi_as_published(config):
    kinds = list(enumerate(config.pop("layer_types"), 1))
    config["linear_attn_config"] = {
        "full_attn_layers": [i for i, kind in kinds if kind == "full_attention"],
        "kda_layers": [i for i, kind in kinds if kind != "full_attention"],
        "num_heads": config.pop("linear_num_heads"),
        "head_dim": config.pop("linear_head_dim"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
    }
    config["first_k_dense_replace"] = config.pop("mlp_layer_types").count("dense")
    config |= {"mla_use_nope": True, "moe_router_activation_func": "sigmoid"}
    for published, saved in {
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts": "num_local_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    }.items():
        if saved in config:
            config[published] = config.pop(saved)


def qwen3_next_as_published(config):
    del config["layer_types"]
    config["full_attention_interval"] = 2
    scaling = config.pop("rope_parameters")
    config |= {name: scaling[name] for name in ["rope_theta", "partial_rotary_factor"]}


def granite_as_published(config):
    config["layer_types"] = [PUBLISHED_KINDS[kind] for kind in config["layer_types"]]
    config["time_step_limit"] = [0.0, float("inf")]


def nemotron_as_published(config):
    letters = {DELTA: "M", FULL: "*", "mlp": "-", "moe": "E"}
    config["hybrid_override_pattern"] = "".join(map(letters.get, config.pop("layers_block_type")))


def zeroed(suffix):
    return edited(suffix, torch.nn.init.zeros_)


CONVOLUTION, DELTA, FULL = "conv", "linear_attention", "full_attention"
PUBLISHED_KINDS = {DELTA: "mamba", FULL: "attention"}
SPARSE = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 160}
ONE_EXPERT = {"all but one expert": configured(num_experts_per_tok=1)}
RENORMALIZING = {"renormalizing": configured(norm_topk_prob=False)}
SIGMOID = {"router's bias": without_router_bias, "scale": configured(routed_scaling_factor=1.0)}
GATED_DELTA = {
    "layer_types": [DELTA, FULL, DELTA],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "shared_expert_intermediate_size": 64,
}
DECAY = {
    "decay": edited("A_log", lambda rates: rates.fill_(-30)),
    "memory": edited("A_log", lambda rates: rates.fill_(5)),
    "convolution": edited("conv1d.weight", forget_earlier_inputs),
}
MAMBA = DECAY | {
    "skip": zeroed(".D"),
    "convolution's bias": zeroed("conv1d.bias"),
    "steps' bias": zeroed("dt_bias"),
}
GATED_SHARED = {
    "shared expert": zeroed("shared_expert.down_proj.weight"),
    "its gate": zeroed("shared_expert_gate.weight"),
}
CASES = {
    "mixtral": Case(
        "mixtral",
        {"num_local_experts": EXPERTS},
        ONE_EXPERT,
        adjust_weights=separate_experts,
    ),
    "qwen3-moe": Case(
        "qwen3_moe",
        SPARSE | {"norm_topk_prob": True, "mlp_only_layers": [1], **rope(theta=1000000.0)},
        ONE_EXPERT | RENORMALIZING,
        qwen3_as_published,
        adjust_weights=separate_experts,
    ),
    "lfm2": Case(
        "lfm2",
        {
            "layer_types": [CONVOLUTION, FULL, CONVOLUTION],
            "conv_bias": True,
            "block_multiple_of": 32,
        },
        {
            "state": edited("conv.conv.weight", forget_earlier_inputs),
            "oldest input": edited("conv.conv.weight", forget_oldest_input),
            "conv_bias": edited("conv.conv.bias", torch.nn.init.zeros_),
        },
        lfm2_as_published,
    ),
    "lfm2-moe": Case(
        "lfm2_moe",
        SPARSE
        | {
            "layer_types": [CONVOLUTION, CONVOLUTION, FULL],
            "num_dense_layers": 1,
            "routed_scaling_factor": 1.5,
        },
        {"state": edited("conv.conv.weight", forget_earlier_inputs)} | RENORMALIZING | SIGMOID,
        adjust_weights=separate_experts,
    ),
    "kimi-linear": Case(
        "kimi_linear",
        SPARSE
        | {
            "layer_types": [DELTA, FULL, DELTA],
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "kv_lora_rank": 128,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 16,
            "v_head_dim": 64,
            "linear_num_heads": 8,
            "linear_head_dim": 32,
            **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        },
        {
            "beta": edited("self_attn.b_proj.weight", torch.nn.init.zeros_),
            "output gate": edited("g_b_proj.weight", torch.nn.init.zeros_),
            "shared key": edited("kv_a_proj_with_mqa.weight", lambda rows: rows[128:].zero_()),
            "shared expert": edited("shared_experts.down_proj.weight", torch.nn.init.zeros_),
        }
        | DECAY
        | SIGMOID,
        kimi_as_published,
        adjust_weights=adjust_kimi,
    ),
    "qwen3.5": Case(
        "qwen3_5_text",
        GATED_DELTA,
        DECAY
        | {
            "beta": zeroed("in_proj_b.weight"),
            "steps": zeroed("in_proj_a.weight"),
            "attention's gate": edited("q_proj.weight", lambda q: q.view(6, 2, -1)[:, 1].zero_()),
            "partial RoPE": configured(**rope(partial_rotary_factor=1.0)),
            "offset norms": edited("layernorm.weight", lambda weights: weights.sub_(1)),
        },
        adjust_weights=adjust_qwen3_5,
    ),
    "qwen3.5-moe": Case(
        "qwen3_5_moe_text",
        SPARSE | GATED_DELTA | {"shared_expert_intermediate_size": 160},  # As wide as the others.
        ONE_EXPERT | GATED_SHARED,
        adjust_weights=adjust_qwen3_5,
    ),
    "qwen3-next": Case(
        "qwen3_next",
        SPARSE | GATED_DELTA,
        RENORMALIZING | GATED_SHARED | {"betas and steps": zeroed("in_proj_ba.weight")},
        qwen3_next_as_published,
        adjust_weights=adjust_qwen3_5,
    ),
    "granite-4": Case(
        "granitemoehybrid",
        {
            "layer_types": [DELTA, FULL, DELTA],
            "head_dim": 16,
            "num_local_experts": EXPERTS,
            "shared_intermediate_size": 64,
            "mamba_n_heads": 8,
            "mamba_d_state": 32,
            "mamba_chunk_size": 16,
            "attention_multiplier": 0.4,
            "residual_multiplier": 0.7,
        },
        MAMBA
        | {
            "NoPE": configured(position_embedding_type="rope"),
            "shared MLP": zeroed("shared_mlp.output_linear.weight"),
        },
        granite_as_published,
        adjust_weights=adjust_mamba,
    ),
    "glm-4.5": Case(
        "glm4_moe",
        {
            "n_routed_experts": EXPERTS,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 160,
            "routed_scaling_factor": 2.5,
            "attention_bias": True,
            "use_qk_norm": True,
        },
        SIGMOID
        | {
            "queries' biases": zeroed("q_proj.bias"),
            "keys' norm": edited("k_norm.weight", torch.nn.init.ones_),
            "half a head": configured(**rope(partial_rotary_factor=1.0)),
            "shared expert": zeroed("shared_experts.down_proj.weight"),
        },
        adjust_weights=separate_experts,
    ),
    "nemotron-h": Case(
        "nemotron_h",
        {
            "layers_block_type": [DELTA, "moe", DELTA, FULL, "moe"],
            "n_routed_experts": EXPERTS,
            "moe_intermediate_size": 160,
            "moe_shared_expert_intermediate_size": 64,
            "routed_scaling_factor": 1.5,
            "mamba_num_heads": 8,
            "mamba_head_dim": 24,
            "ssm_state_size": 32,
            "n_groups": 2,
            "chunk_size": 16,
            # transformers raises a prompt's steps to this, but not a decode's.
            "time_step_min": 1e-9,
        },
        SIGMOID | {"square": configured(mlp_hidden_act="relu"), "decay": DECAY["decay"]},
        nemotron_as_published,
        adjust_weights=adjust_mamba,
    ),
}
