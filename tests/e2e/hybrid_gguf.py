"""The GGUF files of the families with experts or state, laid out as llama.cpp's converter does."""

import re

import gguf
import gguf_files
import numpy as np
import safetensors.torch

# The endings of names that the converter changes before it looks them up.
RENAMED = {
    ".dt_bias": ".dt_proj.bias",
    ".expert_bias": ".expert_bias.bias",
    ".block_sparse_moe.gate.e_score_correction_bias": ".mlp.gate.e_score_correction.bias",
    ".e_score_correction_bias": ".e_score_correction.bias",
}
ALWAYS_FLOAT32 = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv|ssm_(a|d)$|ssm_norm")


def count_experts(config):
    return getattr(config, "n_routed_experts", None) or config.num_experts


def describe_experts(writer, config):
    writer.add_expert_count(count_experts(config))
    writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type != "mixtral":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if hasattr(config, "routed_scaling_factor"):
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_scale(config.routed_scaling_factor)


def describe_latents(writer, config):
    if config.model_type == "kimi_linear":
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_kda_head_dim(config.linear_head_dim)
    else:
        gguf_files.describe_rope(writer, config.rope_parameters)
        writer.add_q_lora_rank(config.q_lora_rank)
        writer.add_expert_weights_norm(config.norm_topk_prob)
        writer.add_expert_group_count(config.n_group)
        writer.add_expert_group_used_count(config.topk_group)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
    writer.add_value_length_mla(config.v_head_dim)
    writer.add_expert_shared_count(config.n_shared_experts)


def describe_qwen3_5(writer, config):
    """With an MTP head, as the published files have."""
    writer.add_block_count(config.num_hidden_layers + 1)
    writer.add_nextn_predict_layers(1)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_full_attention_interval(2)
    writer.add_rope_dimension_count(config.head_dim // 4)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    if hasattr(config, "num_experts"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def describe(config, folder, tensors):
    writer = gguf_files.begin_description(config, folder)
    dense = [values for name, values in tensors.items() if name.endswith("ffn_up.weight")]
    if hasattr(config, "intermediate_size"):
        writer.add_feed_forward_length(len(dense[0]) if dense else config.intermediate_size)
    writer.add_layer_norm_rms_eps(getattr(config, "norm_eps", None) or config.rms_norm_eps)
    is_latent = hasattr(config, "kv_lora_rank")
    heads = 1 if is_latent else config.num_key_value_heads
    kinds = getattr(config, "layer_types", None)
    writer.add_head_count_kv([heads * (k == "full_attention") for k in kinds] if kinds else heads)
    if config.model_type == "glm4_moe":
        writer.add_rope_dimension_count(config.head_dim // 2)
        writer.add_expert_shared_count(config.n_shared_experts)
        writer.add_leading_dense_block_count(config.first_k_dense_replace)
        writer.add_expert_weights_norm(config.norm_topk_prob)
    if config.model_type.startswith("glm4_moe"):
        writer.add_block_count(config.num_hidden_layers + 1)
        writer.add_nextn_predict_layers(1)
    if is_latent:
        describe_latents(writer, config)
    else:
        writer.add_key_length(config.head_dim)
        gguf_files.describe_rope(writer, config.rope_parameters)
    if hasattr(config, "linear_num_value_heads"):
        describe_qwen3_5(writer, config)
    if hasattr(config, "conv_L_cache"):
        writer.add_shortconv_l_cache(config.conv_L_cache)
    if hasattr(config, "num_experts_per_tok"):
        describe_experts(writer, config)
    return gguf_files.metadata_of(writer)


def describe_mamba(config, folder):
    writer = gguf_files.begin_description(config, folder)
    kinds = config.layer_types
    writer.add_head_count_kv([config.num_key_value_heads * (k == "full_attention") for k in kinds])
    writer.add_rope_dimension_count(config.hidden_size // config.num_attention_heads)
    writer.add_rope_scaling_finetuned(False)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "nemotron_h":
        writer.add_ssm_state_size(config.ssm_state_size)
        writer.add_ssm_group_count(config.n_groups)
        writer.add_ssm_time_step_rank(config.mamba_num_heads)
        writer.add_ssm_inner_size(config.mamba_num_heads * config.mamba_head_dim)
        writer.add_expert_shared_feed_forward_length(config.moe_shared_expert_intermediate_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        writer.add_key_length(config.head_dim)
        writer.add_feed_forward_length([config.moe_intermediate_size * (k == "moe") for k in kinds])
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_weights_scale(config.routed_scaling_factor)
        if config.moe_latent_size:
            writer.add_moe_latent_size(config.moe_latent_size)
    else:
        writer.add_ssm_state_size(config.mamba_d_state)
        writer.add_ssm_time_step_rank(config.mamba_n_heads)
        writer.add_ssm_inner_size(config.mamba_expand * config.hidden_size)
        writer.add_expert_shared_feed_forward_length(config.shared_intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
    return gguf_files.metadata_of(writer)


def arrange_mamba(config, stored):
    """Yields the tensors under GGUF's names."""
    gguf_name = gguf_files.name_map(config)
    for name, values in stored.items():
        block = re.sub(r"\w+\.layers(\.\d+).*", r"blk\1", name)
        if "input_linear" in name:
            ending = "shexp" if "shared" in name else "exps"
            for part, half in zip(["gate", "up"], np.split(values, 2, axis=-2)):
                yield f"{block}.ffn_{part}_{ending}.weight", half
        elif match := re.search(r"experts\.0\.(\w+)_proj", name):
            names = (name.replace("ts.0", f"ts.{e}") for e in range(config.num_local_experts))
            yield f"{block}.ffn_{match[1]}_exps.weight", np.stack([stored[each] for each in names])
        elif name.endswith(("A_log", ".D")):
            yield gguf_name(name), (values if name.endswith("D") else -np.exp(values))[:, None]
        elif name.endswith("mixer.norm.weight"):
            yield gguf_name(name), values.reshape(config.n_groups, -1)
        elif name.endswith(("dt_bias", "correction_bias")):
            yield f"{block}.{'ssm_dt' if 'dt_' in name else 'exp_probs_b'}.bias", values
        elif ".experts." not in name:
            values = gguf_files.reorder(config, name, values.squeeze(), interleave=True)
            yield gguf_name(name), values


def tile_heads(config, name, values):
    """Qwen3.5's value heads take the key heads in turn."""
    size = 1 if re.search(r"_[ab]\.weight|A_log|dt_bias", name) else config.linear_value_head_dim
    order = np.arange(config.linear_num_value_heads * size)
    order = order.reshape(config.linear_num_key_heads, -1, size).swapaxes(0, 1).ravel()
    axis = 1 if "out_proj" in name else 0
    before = values.shape[axis] - len(order)
    return values.take(np.concatenate([np.arange(before), before + order]), axis)


def rearrange_qwen3_5(config, stored):
    for name, values in stored.items():
        name, values = name.replace("language_model.", ""), values.squeeze()
        if "in_proj_qkvz" in name:
            size = config.linear_key_head_dim
            groups = values.reshape(config.linear_num_key_heads, -1, config.hidden_size)
            parts = np.split(groups, [size, 2 * size, size + groups.shape[1] // 2], axis=1)
            *qkv, gates = (part.reshape(-1, config.hidden_size) for part in parts)
            yield name.replace("qkvz", "qkv"), np.concatenate(qkv)
            yield name.replace("qkvz", "z"), gates
        elif name.endswith("norm.weight"):
            yield name, values if "linear_attn" in name else values + 1
        elif "linear_attn" in name and config.model_type != "qwen3_next":
            yield name, tile_heads(config, name, values)
        else:
            yield name, values


def rearrange(config, stored):
    """Yields the tensors, with the experts stacked, under names that the package knows."""
    for name, values in stored.items():
        for ending, renamed in RENAMED.items():
            name = name.replace(ending, renamed)
        if ".experts.0." in name:
            names = (
                re.sub(r"experts\.0", f"experts.{e}", name) for e in range(count_experts(config))
            )
            stacked = name.replace("experts.0", "experts").replace(
                "feed_forward", "block_sparse_moe"
            )
            yield stacked, np.stack([stored[each] for each in names])
        elif name.endswith("kv_b_proj.weight"):
            heads = values.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            yield name.replace("kv_b", "k_b"), heads[:, : config.qk_nope_head_dim].swapaxes(1, 2)
            yield name.replace("kv_b", "v_b"), heads[:, config.qk_nope_head_dim :]
        elif name.endswith("A_log"):
            yield name, -np.exp(values)
        elif "conv1d" in name and config.model_type == "kimi_linear":
            yield name, values[np.newaxis]
        elif ".experts." not in name:
            yield name, gguf_files.reorder(config, name, values.squeeze(), interleave=True)


def convert(config, folder, kind):
    """The metadata and tensors for the model in `folder`, with its matrices in `kind`."""
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    stored = {name: values.float().numpy() for name, values in stored.items()}
    if hasattr(config, "linear_num_value_heads"):
        stored = dict(rearrange_qwen3_5(config, stored))
    if config.model_type in ("granitemoehybrid", "nemotron_h"):
        tensors = {name: values.copy() for name, values in arrange_mamba(config, stored)}
        metadata = describe_mamba(config, folder)
    else:
        gguf_name = gguf_files.name_map(config)
        tensors = {gguf_name(name): values.copy() for name, values in rearrange(config, stored)}
        metadata = describe(config, folder, tensors)
    if any(key.endswith("nextn_predict_layers") for key in metadata):
        tensors[f"blk.{config.num_hidden_layers}.nextn.enorm.weight"] = np.ones(8, np.float32)
    for name, values in tensors.items():
        if values.ndim > 1 and not ALWAYS_FLOAT32.search(name):
            tensors[name] = (kind, gguf.quantize(values, kind))
    return metadata, tensors
