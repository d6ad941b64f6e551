"""The GGUF files of Gemma and gpt-oss, laid out as llama.cpp's converter does."""

import gguf
import gguf_files
import numpy as np
import safetensors.torch
from gguf_files import Format
from test_families import FULL, SLIDING

# The endings of the names to which the converter adds ".weight" before it looks them up.
WEIGHTS = ("sinks", "layer_scalar", "experts.gate_up_proj", "experts.down_proj")
# And those that it names itself.
NAMED = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def describe_gemma4(writer, config):
    layers = [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_sliding_window_pattern([kind == SLIDING for kind in config.layer_types])
    for add in [writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count]:
        add(layers[-1].head_dim)
    writer.add_key_length_swa(layers[0].head_dim)
    writer.add_value_length_swa(layers[0].head_dim)
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0))
    if getattr(config, "enable_moe_block", False):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def describe(config, folder, tensors):
    writer = gguf_files.begin_description(config, folder)
    widths = [len(tensors[name]) for name in sorted(tensors) if name.endswith("ffn_up.weight")]
    writer.add_feed_forward_length(widths if len(set(widths)) > 1 else config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_sliding_window(config.sliding_window)
    if writer.arch == "gemma4":
        describe_gemma4(writer, config)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
    if writer.arch == "gpt-oss":
        gguf_files.describe_rope(writer, config.rope_parameters)
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    else:
        gguf_files.describe_rope(writer, config.rope_parameters[FULL])
        writer.add_rope_freq_base_swa(config.rope_parameters[SLIDING]["rope_theta"])
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    return gguf_files.metadata_of(writer)


def unweave(name, values):
    """gpt-oss's experts, with each gate apart from its up, and outputs before inputs."""
    stem = name.removesuffix("_bias")
    name, values = (f"{stem}.bias", values) if stem != name else (f"{stem}.weight", values.mT)
    if "gate_up" not in name:
        return [(name, values)]
    parts = enumerate(["gate", "up"])
    return [(name.replace("gate_up", part), values[:, i::2]) for i, part in parts]


def rearrange(config, stored):
    """Yields GGUF's names and numbers."""
    gguf_name = gguf_files.name_map(config)
    for name, values in stored.items():
        ending = name.split(".", 3)[-1]
        if config.model_type == "gemma3_text" and name.endswith("norm.weight"):
            yield gguf_name(name), values + 1
        elif ending.startswith("mlp.experts."):
            yield from ((gguf_name(own), part) for own, part in unweave(name, values))
        elif ending in NAMED:
            yield f"blk.{name.split('.')[2]}.{NAMED[ending]}", values
        else:
            yield gguf_name(f"{name}.weight" if name.endswith(WEIGHTS) else name), values


def convert(config, folder):
    """The metadata and tensors for the model in `folder`, with its matrices in BF16."""
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    stored = {name: values.float().numpy() for name, values in stored.items()}
    tensors = {name: values.copy() for name, values in rearrange(config, stored)}
    metadata = describe(config, folder, tensors)
    for name, values in tensors.items():
        if values.ndim > 1 and name.endswith(".weight") and "ffn_gate_inp" not in name:
            tensors[name] = (Format.BF16, gguf.quantize(values, Format.BF16))
    if gguf_files.architecture_of(config) == "gemma4":
        pairs = config.per_layer_config[FULL].head_dim // 2
        turning = pairs * config.rope_parameters[FULL]["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < turning, 1, np.float32(1e30))
    return metadata, tensors
