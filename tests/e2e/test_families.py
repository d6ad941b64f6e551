"""A tiny random model of each variant, feature and file format, against transformers."""

import json
from dataclasses import dataclass, field

import accuracy
import gguf_files
import pytest
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

VOCABULARY = 333
SHAPES = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 3,
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
PROMPTS = accuracy.random_prompts([2, 37, 130, 300], VOCABULARY, seed=0)
OUTPUT_TOKENS = 40
# Steps so short that prompts are cut into chunks, which share steps with decoding.
FLAGS = ["--max-num-batched-tokens", 128, "--max-num-seqs", 8, "--kv-cache-tokens", 2048]


def configured(**changes):
    return lambda folder: accuracy.load(folder, torch.float32, **changes)


def edited(suffix, edit):
    """Applies `edit` to each parameter whose name ends so."""

    def load(folder):
        model = accuracy.load(folder, torch.float32)
        for name, parameter in model.named_parameters():
            if name.endswith(suffix):
                edit(parameter.data)
        return model

    return load


def without_qk_norm(folder):
    model = accuracy.load(folder, torch.float32)
    for layer in model.model.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()
    return model


def rope(kind="default", theta=10000.0, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **fields}}


def before_transformers_5(config):
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    scaling["type"] = scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)


def only_the_shapes(config):
    for name in config.keys() - {"model_type", *SHAPES} | {"head_dim", "num_key_value_heads"}:
        del config[name]


@dataclass
class Case:
    family: str = "llama"
    config: dict = field(default_factory=dict)
    # For each feature, a loader of the same model with that feature switched off.
    without: dict = field(default_factory=dict)
    rewrite_config: object = None
    dtype: torch.dtype = torch.bfloat16
    shard_bytes: int = 1 << 30
    flags: tuple = ()
    adjust_weights: object = None  # Takes the model, once it is random.


STRETCH = {"factor": 4.0, "original_max_position_embeddings": 128}
YARN_OPTIONS = {"beta_fast": 8.0, "beta_slow": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5}
WINDOW = {"use_sliding_window": True, "sliding_window": 27}
SLIDING, FULL = "sliding_attention", "full_attention"
SMOLLM3 = {
    "num_hidden_layers": 4,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
LONG_STRETCH = {"factor": 64.0, "original_max_position_embeddings": 8}
MISTRAL_YARN = {"mscale": 1.0, "mscale_all_dim": 1.0, **LONG_STRETCH}
PHI3 = {"pad_token_id": None, "eos_token_id": None, "original_max_position_embeddings": 128}
DIVISORS = [1 + pair / 4 for pair in range(24)]


def longrope(short=DIVISORS, long=DIVISORS, **fields):
    fields |= {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 128}
    return rope("longrope", short_factor=short, long_factor=long, **fields)


CASES = {
    "llama": Case(
        config={"rms_norm_eps": 0.01, **rope(theta=500000.0)},
        without={
            "norm weights": edited("norm.weight", torch.nn.init.ones_),
            "rms_norm_eps": configured(rms_norm_eps=1e-6),
            "rope_theta": configured(**rope()),
        },
    ),
    "llama-defaults": Case(
        config={"head_dim": 16, "num_key_value_heads": 6}, rewrite_config=only_the_shapes
    ),
    "llama-biases-head-40": Case(
        config={"attention_bias": True, "mlp_bias": True, "head_dim": 40},
        without={
            f"{name} bias": edited(f"{name}_proj.bias", torch.nn.init.zeros_)
            for name in ["q", "k", "v", "o", "gate", "up", "down"]
        },
    ),
    "llama3-tied": Case(
        config={
            "tie_word_embeddings": True,
            **rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH),
        },
        without={"scaling": configured(**rope()), "tying": configured(tie_word_embeddings=False)},
    ),
    "llama-linear-old-config": Case(
        config=rope("linear", factor=2.0),
        without={"scaling": configured(**rope())},
        rewrite_config=before_transformers_5,
    ),
    "llama-yarn-old-config": Case(
        config=rope("yarn", **STRETCH),
        without={
            "scaling": configured(**rope()),
            "sharpening": configured(**rope("yarn", attention_factor=1.0, **STRETCH)),
        },
        rewrite_config=before_transformers_5,
    ),
    "llama-yarn-options": Case(
        config=rope("yarn", truncate=False, **STRETCH, **YARN_OPTIONS),
        without={
            "options": configured(**rope("yarn", truncate=False, **STRETCH)),
            "truncate": configured(**rope("yarn", **STRETCH, **YARN_OPTIONS)),
        },
    ),
    "mistral-head-80": Case(
        "mistral",
        {"sliding_window": 27, "head_dim": 80},
        {"window": configured(sliding_window=None), "its edge": configured(sliding_window=28)},
    ),
    "ministral": Case(
        "ministral",
        {"sliding_window": 27, "layer_types": [FULL, SLIDING, SLIDING]},
        {"layer_types": configured(layer_types=[SLIDING] * 3)},
    ),
    "ministral3": Case(
        "ministral3",
        rope("yarn", llama_4_scaling_beta=0.1, **MISTRAL_YARN),
        {
            "growth": configured(**rope("yarn", llama_4_scaling_beta=0.0, **MISTRAL_YARN)),
            "mscale": configured(**rope("yarn", llama_4_scaling_beta=0.1, **LONG_STRETCH)),
        },
    ),
    "phi3": Case(
        "phi3",
        PHI3 | {"hidden_size": 384, "sliding_window": 1024, **longrope()},
        {
            "LongRoPE": configured(**longrope([1] * 24, [1] * 24)),
            "sharpening": configured(**longrope(attention_factor=1.0)),
        },
        before_transformers_5,
    ),
    "qwen2-old-config": Case(
        "qwen2",
        {"max_window_layers": 1, **WINDOW, **rope(theta=1000000.0)},
        {
            "biases": edited(".bias", torch.nn.init.zeros_),
            "window": configured(layer_types=[FULL] * 3),
            "max_window_layers": configured(layer_types=[SLIDING] * 3),
        },
        rewrite_config=before_transformers_5,
    ),
    "qwen3": Case(
        "qwen3",
        {"head_dim": 128, "layer_types": [SLIDING, FULL, SLIDING], **WINDOW},
        {"QK-norm": without_qk_norm, "layer_types": configured(layer_types=[FULL] * 3)},
    ),
    "granite": Case(
        "granite",
        {
            "embedding_multiplier": 6.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
        {
            "embedding_multiplier": configured(embedding_multiplier=1.0),
            "attention_multiplier": configured(attention_multiplier=SHAPES["head_dim"] ** -0.5),
            "residual_multiplier": configured(residual_multiplier=1.0),
            "logits_scaling": configured(logits_scaling=1.0),
        },
    ),
    "smollm3": Case(
        "smollm3",
        SMOLLM3,
        {"NoPE": configured(no_rope_layers=[1] * 4), "RoPE": configured(no_rope_layers=[0] * 4)},
    ),
    "smollm3-window-old-config": Case(
        "smollm3",
        SMOLLM3 | {"no_rope_layers": [0, 1, 0, 1], **WINDOW},
        {
            "no_rope_layers": configured(no_rope_layers=[1, 1, 1, 0]),
            "window": configured(layer_types=[FULL] * 4),
            "its layers": configured(layer_types=[SLIDING] * 4),
        },
        rewrite_config=before_transformers_5,
    ),
    "files-f16": Case(dtype=torch.float16),
    "files-f32": Case(dtype=torch.float32),
    "files-sharded": Case(shard_bytes=200_000),
    **{
        f"kv-{dtype}": Case(flags=("--kv-cache-dtype", dtype))
        for dtype in ["float32", "float16", "bfloat16"]
    },
}


# test_registry.py holds these to the same checks, and to more.
IN_REGISTRY_TEST = [
    "ministral",
    "ministral3",
    "phi3",
    "llama",
    "mistral-head-80",
    "qwen2-old-config",
    "qwen3",
    "granite",
    "smollm3",
]


def write_model(folder, case, **saving):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.family, **SHAPES | case.config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # As initialised, norms are 1, biases 0 and attention flat, so a missing term would not show.
    for name, parameter in model.named_parameters():
        if parameter.dim() >= 2:
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
        else:
            torch.nn.init.normal_(parameter, mean=0 if name.endswith("bias") else 1, std=0.4)
    if case.adjust_weights:
        case.adjust_weights(model)
    model.to(case.dtype).save_pretrained(folder, max_shard_size=case.shard_bytes, **saving)
    assert (folder / "model.safetensors").exists() == (case.shard_bytes == Case.shard_bytes)
    if case.rewrite_config:
        fields = json.loads((folder / "config.json").read_text())
        case.rewrite_config(fields)
        (folder / "config.json").write_text(json.dumps(fields))

    # Spellings for the ids, which is all that these tests need of a tokenizer.
    spellings = [*bytes_to_unicode().values(), "ab", *(f"<{i}>" for i in range(257, VOCABULARY))]
    ids = {spelling: i for i, spelling in enumerate(spellings)}
    tokenizers.ByteLevelBPETokenizer(ids, merges=[("a", "b")]).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")


@pytest.mark.parametrize("name", [name for name in CASES if name not in IN_REGISTRY_TEST])
def test_is_within_twice_the_bfloat16_error(name, tmp_path):
    case = CASES[name]
    write_model(tmp_path, case)
    with accuracy.Server(tmp_path, *FLAGS, *case.flags) as server:
        # Sampled, since a random model's greedy reply soon repeats one token.
        decoded = server.decode(PROMPTS, OUTPUT_TOKENS, temperature=1)
        scored = server.score(PROMPTS)

    models = [accuracy.load(tmp_path, dtype) for dtype in [torch.float32, torch.bfloat16]]
    lacking = {feature: load(tmp_path) for feature, load in case.without.items()}
    for kind, runs in {"prompts": scored, "decoded": decoded}.items():
        comparison = accuracy.Comparison(runs, *models)
        print(f"{name}, {kind}, {comparison}")
        assert comparison.passes()
        for feature, model in lacking.items():
            errors = comparison.against(model)
            print(f"  without {feature}: error {errors}")
            assert not errors.within_twice(comparison.bfloat16), f"blind to {feature}"


def test_longrope_goes_by_the_longest_sequence_that_is_served(tmp_path):
    """transformers goes by the sequence, so each server is given those on which the two agree."""
    write_model(tmp_path, Case("phi3", CASES["phi3"].config | longrope(short=DIVISORS[::-1])))
    models = [accuracy.load(tmp_path, dtype) for dtype in [torch.float32, torch.bfloat16]]
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    for path in [tmp_path, gguf_files.quantize(tmp_path, tmp_path / "model.gguf", "BF16")]:
        for length, prompt in [(128, PROMPTS[1]), (512, PROMPTS[2])]:
            flags = [*FLAGS, "--max-model-len", length]
            with accuracy.Server(path, *flags, vocabulary=vocabulary) as server:
                assert accuracy.Comparison(server.score([prompt]), *models).passes()
