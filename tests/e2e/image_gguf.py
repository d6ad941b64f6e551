"""The GGUF files of a model that takes images, laid out as llama.cpp's converter does."""

import json
import shutil

import gguf
import gguf_files
import hybrid_gguf
import numpy as np
import safetensors.torch
import transformers
from gguf import TokenType
from gguf_files import Format
from image_models import as_published

# The gguf package is older than these.
UNIFIED_NAMES = {f"model.vision_embedder.patch_ln{i}": f"v.patch_norm.{i}" for i in (1, 2, 3)}
UNIFIED_NAMES["model.vision_embedder.patch_dense"] = "v.patch_embd"
UNIFIED_NAMES["model.vision_embedder.pos_embedding"] = "v.position_embd"


def format_of(name, values, kind):
    if values.ndim != 2 or "embedding" in name:
        return Format.F32
    return kind if values.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0 else Format.F16


def convert_encoder(family, model, kind=Format.BF16):
    """The metadata and tensors of the mmproj file that llama.cpp's converter would write."""
    config = model.config
    vision, is_lfm2 = config.vision_config, family.name == "lfm2_vl"
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_clip_projector_type("lfm2" if is_lfm2 else "idefics3")
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_image_size(256 if is_lfm2 else vision.image_size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_image_mean(family.settings["image_mean"])
    writer.add_vision_image_std(family.settings["image_std"])
    writer.add_vision_projector_scale_factor(
        config.downsample_factor if is_lfm2 else config.scale_factor
    )
    if not is_lfm2:
        writer.add_uint32("clip.vision.preproc_image_size", family.settings["size"]["longest_edge"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().cpu().numpy()
        if is_lfm2:
            name = as_published(name).removeprefix("model.")
            if name.endswith("patch_embedding.weight"):
                values = values.reshape(-1, 16, 16, 3).transpose(0, 3, 1, 2).copy()
        if any(word in name for word in ("vision", "connector", "projector")):
            own = format_of(name, values, kind)
            tensors[names.get_name(name, [".weight", ".bias"])] = own, gguf.quantize(values, own)
    return gguf_files.metadata_of(writer), tensors


def convert_qwen_encoder(family, model):
    vision = model.config.vision_config
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(vision.depth)
    writer.add_vision_head_count(vision.num_heads)
    inner = getattr(vision, "deepstack_visual_indexes", [])
    writer.add_vision_is_deepstack_layers([layer in inner for layer in range(vision.depth)])
    writer.add_vision_spatial_merge_size(vision.spatial_merge_size)
    writer.add_vision_image_mean(family.settings["image_mean"])
    writer.add_vision_image_std(family.settings["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision.depth)
    merger = {"linear_fc1": "mm.0", "linear_fc2": "mm.2", "norm": "v.post_ln"}
    tensors = {}
    for name, parameter in model.model.visual.named_parameters():
        values = parameter.detach().float().cpu().numpy()
        *parts, suffix = name.split(".")
        if parts[0] == "deepstack_merger_list":
            own = f"v.deepstack.{inner[int(parts[1])]}.{parts[2].removeprefix('linear_')}"
        elif parts[0] == "merger":
            own = merger[parts[1]]
        else:
            own = names.get_name(".".join(["visual", *parts]))
        if values.ndim == 5:
            tensors[f"{own}.{suffix}.1"] = Format.F32, values[:, :, 1].copy()
            values = values[:, :, 0].copy()
        tensors[f"{own}.{suffix}"] = Format.F32, values
    return gguf_files.metadata_of(writer), tensors


def as_converted(name, values, family):
    """Gemma's tensor as llama.cpp's converter has it, before it looks the name up."""
    if family.name == "gemma3":
        values = values + 1 if "soft_emb_norm" in name else values
        return as_published(name).replace("_weight", ".weight"), values
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
    name = name.replace(".linear.", ".").replace(".pos_norm.", ".patch_ln3.")
    if any(part in name for part in ["input_proj.", "patch_dense.weight", "patch_ln1."]):
        by_pixel = values.reshape(*values.shape[:-1], -1, 3)
        values = by_pixel.swapaxes(-1, -2).reshape(values.shape)
    if "input_proj." in name:
        values = values.reshape(len(values), 3, family.settings["patch_size"], -1)
    if name.endswith(("embedding_table", "pos_embedding")):
        values = values.swapaxes(0, 1) if name.endswith("pos_embedding") else values
        name += ".weight"
    return name, np.atleast_1d(values)


def convert_gemma_encoder(family, folder):
    vision = family.config["vision_config"]
    writer = gguf.GGUFWriter(None, "clip")
    if family.name == "gemma3":
        writer.add_clip_projector_type("gemma3")
        writer.add_vision_projector_scale_factor(2)
    else:
        writer.add_clip_vision_projector_type("gemma4v" if family.name == "gemma4" else "gemma4uv")
    writer.add_vision_image_size(vision.get("image_size", 224))
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision.get("hidden_size") or vision["mm_embed_dim"])
    writer.add_vision_feed_forward_length(vision.get("intermediate_size", 0))
    writer.add_vision_block_count(vision.get("num_hidden_layers", 0))
    writer.add_vision_head_count(vision.get("num_attention_heads", 0))
    writer.add_vision_image_mean(family.settings.get("image_mean", [0.0] * 3))
    writer.add_vision_image_std(family.settings.get("image_std", [1.0] * 3))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    suffixes = [".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"]
    tensors = {}
    for name, values in safetensors.torch.load_file(folder / "model.safetensors").items():
        if "language_model" not in name:
            name, values = as_converted(name, values.float().numpy(), family)
            stem, suffix = name.rsplit(".", 1)
            own = f"{UNIFIED_NAMES[stem]}.{suffix}" if stem in UNIFIED_NAMES else None
            tensors[own or names.get_name(name, suffixes)] = Format.F32, values.copy()
    return gguf_files.metadata_of(writer), tensors


def convert_lfm2(model, folder, scratch):
    """The metadata and tensors of LFM2-VL's text model."""
    text_model = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
    text_model.model, text_model.lm_head = model.model.language_model, model.lm_head
    text_model.save_pretrained(scratch)
    shutil.copy(folder / "tokenizer.json", scratch)
    metadata, tensors = hybrid_gguf.convert(text_model.config, scratch, Format.BF16)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    control = {token["id"] for token in added}
    metadata["tokenizer.ggml.token_type"] = [
        int(TokenType.CONTROL if id in control else TokenType.NORMAL)
        for id in range(text_model.config.vocab_size)
    ]
    metadata["tokenizer.chat_template"] = (folder / "chat_template.jinja").read_text()
    return metadata, tensors


def encoder_of(family, model, folder):
    if family.is_gemma:
        return convert_gemma_encoder(family, folder)
    return (convert_qwen_encoder if family.is_qwen else convert_encoder)(family, model)


def write(family, model, folder, target):
    """The text model as `tiny-BF16.gguf`, and its encoder beside it."""
    gguf_files.write(target / "mmproj-tiny-BF16.gguf", *encoder_of(family, model, folder))
    path = target / "tiny-BF16.gguf"
    if family.name == "lfm2_vl":
        return gguf_files.write(path, *convert_lfm2(model, folder, target / "text"))
    return gguf_files.quantize(folder, path, "BF16")
