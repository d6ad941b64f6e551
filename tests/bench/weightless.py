"""Writes a folder with a published model's shapes and no weights, for `--load-format dummy`."""

import argparse
from pathlib import Path
from typing import Any

from tests.bench import make_model

QWEN3_5: dict[str, Any] = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 10000000.0,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama-8b": make_model.Shapes().config(),
    "llama-8b-awq": make_model.Shapes().config()
    | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}},
    "bert-base": {"model_type": "bert", "vocab_size": 30522},
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
    },
    "lfm2-1.2b": {
        "model_type": "lfm2",
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "block_auto_adjust_ff_dim": False,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 65536,
    },
    # The other shapes are the family's defaults.
    "kimi-linear-48b-a3b": {"model_type": "kimi_linear", "vocab_size": 163840},
    "qwen3.5-35b-a3b": QWEN3_5 | {"model_type": "qwen3_5_moe_text"},
    "qwen3.5-27b": QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "vocab_size": 262144,
        "max_position_embeddings": 262144,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "vocab_size": 201088,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
        },
    },
}


def write(folder: Path, name: str, **changes: Any) -> Path:
    config = CONFIGS[name] | changes
    ends = {"bos_token_id": config["vocab_size"] - 2, "eos_token_id": config["vocab_size"] - 1}
    make_model.write_documents(folder, config | ends)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    if any(options.folder.glob("*.safetensors")):
        parser.error(f"{options.folder} holds a model, whose configuration would be lost")
    try:
        write(options.folder, options.name)
    except OSError as cause:
        parser.exit(1, f"{options.folder}: {cause.strerror}\n")


if __name__ == "__main__":
    main()
