"""Writes and reads GGUF files with the `gguf` package, so that Pagoda is not its own witness."""

import json

import gguf
import harness
import numpy as np
from gguf import GGMLQuantizationType as Format

ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "ministral": "llama",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "lfm2_moe": "lfm2moe",
    "deepseek_v3": "deepseek2",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "kimi_linear": "kimi-linear",
    "granitemoehybrid": "granitehybrid",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
INTERLEAVED_ARCHITECTURES = {
    "llama",
    "mistral3",
    "granite",
    "granitehybrid",
    "nemotron_h",
    "nemotron_h_moe",
    "smollm3",
}


def quantize(model, path, kind, *flags):
    result = harness.pagoda("quantize", model, path, kind, *flags)
    assert result.returncode == 0, result.stderr
    return path


def write(path, metadata, tensors=None, **options):
    """A tensor is an array of floats, or a Format and its rows of bytes. A value is as Python has
    it, or a GGUFValue."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, gguf.GGUFValue):
            writer.add_key_value(key, value.value, value.type)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Contents:
    """A whole file, in the forms that `write` takes."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = [field for field in reader.fields.values() if not field.name.startswith("GGUF.")]
        self.metadata = {field.name: field.contents() for field in fields}
        self.tensors = {
            tensor.name: (tensor.tensor_type, tensor.data.view(np.uint8))
            for tensor in reader.tensors
        }

    def formats(self):
        return {name: kind.name for name, (kind, _) in self.tensors.items()}

    def vocabulary(self):
        return {token: id for id, token in enumerate(self.metadata["tokenizer.ggml.tokens"])}

    def unpack(self, name):
        kind, data = self.tensors[name]
        return gguf.dequantize(data, kind)


def architecture_of(config):
    if config.model_type == "nemotron_h" and "moe" in config.layer_types:
        return "nemotron_h_moe"
    return ARCHITECTURES.get(config.model_type, config.model_type)


def name_map(config):
    """A function from transformers' names to GGUF's."""
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture_of(config)], config.num_hidden_layers)
    return lambda name: names.get_name(name, [".weight", ".bias"])


def reorder(config, name, values, interleave):
    """Between transformers' order of a head's rows, half after half, and GGUF's, pair by pair."""
    is_rotated = name.split(".")[-2] in ("q_proj", "k_proj")
    if not is_rotated or architecture_of(config) not in INTERLEAVED_ARCHITECTURES:
        return values
    head = (2, config.head_dim // 2) if interleave else (config.head_dim // 2, 2)
    return values.reshape(-1, *head, values[0].size).swapaxes(1, 2).reshape(values.shape)


def describe_rope(writer, rope):
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if "mscale_all_dim" in rope:
        unit = 0.1 if writer.arch == "deepseek2" else 1
        writer.add_rope_scaling_yarn_log_mul(unit * rope["mscale_all_dim"])
    if "llama_4_scaling_beta" in rope:
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def begin_description(config, folder):
    """A writer with the metadata that every family has, and the tokenizer in `folder`."""
    writer = gguf.GGUFWriter(None, architecture_of(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["merges"]])
    return writer


def metadata_of(writer):
    return writer.kv_data[0] | {"general.architecture": writer.arch}


def describe(config, folder):
    """The metadata that llama.cpp's converter would write, and the windows, which it drops."""
    writer = begin_description(config, folder)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    describe_rope(writer, config.rope_parameters)
    if config.model_type == "phi3":
        trained = config.original_max_position_embeddings
        stretch = np.log(config.max_position_embeddings / trained)
        writer.add_rope_scaling_attn_factors(np.sqrt(1 + stretch / np.log(trained)))
        writer.add_rope_dimension_count(2 * len(config.rope_parameters["long_factor"]))
    elif getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type in ("qwen2", "qwen3", "ministral"):
        writer.add_sliding_window_pattern([kind != "full_attention" for kind in config.layer_types])
    if config.model_type == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    return metadata_of(writer)


def convert(model, folder, kind=Format.BF16):
    """The metadata and tensors for a transformers model, which was loaded from `folder`."""
    config, gguf_name = model.config, name_map(model.config)
    tensors = {}
    for name, parameter in model.named_parameters():
        values = reorder(config, name, parameter.detach().cpu().numpy(), interleave=True)
        is_matrix = values.ndim == 2
        tensors[gguf_name(name)] = (kind, gguf.quantize(values, kind)) if is_matrix else values
    if config.rope_parameters["rope_type"] == "llama3":
        pairs = np.arange(0, 1, 2 / config.head_dim)
        unscaled = config.rope_parameters["rope_theta"] ** -pairs
        scaled = model.model.rotary_emb.inv_freq.cpu().numpy()
        tensors["rope_freqs.weight"] = (unscaled / scaled).astype(np.float32)
    if config.rope_parameters["rope_type"] == "longrope":
        for length in ["short", "long"]:
            divisors = config.rope_parameters[f"{length}_factor"]
            tensors[f"rope_factors_{length}.weight"] = np.array(divisors, np.float32)
    return describe(config, folder), tensors
