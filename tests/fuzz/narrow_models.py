"""The end-to-end tests' tiny models, narrowed until their headers and weights fit in a seed."""

import dataclasses

import checkpoints
import hybrid_models
import image_models
import test_families
import torch

from tests.bench import make_model

# A model takes those that its configuration has. exercise.c knows the first.
NARROW = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "moe_intermediate_size": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "head_dim": 8,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "linear_head_dim": 16,
    "mlp_only_layers": [],  # A GGUF of Qwen3-MoE can have none.
}


def narrow(config):
    return {
        key: narrow(value) if isinstance(value, dict) else NARROW.get(key, value)
        for key, value in config.items()
    }


def with_experts_or_state(scratch):
    """Yields a folder for each family."""
    for name, case in hybrid_models.CASES.items():
        config = narrow(test_families.SHAPES | {"num_attention_heads": 2} | case.config)
        changed = dataclasses.replace(case, config=config, adjust_weights=None)
        test_families.write_model(scratch / name, changed)
        hybrid_models.name_as_published(scratch / name / "model.safetensors")
        yield scratch / name


def quantized(folder, method):
    """Writes a model whose layer is in a method of checkpoints.py, and gives its configuration."""
    shapes, tensors = make_model.Shapes(1, 64, 64, 2, 1, vocabulary=264), {}
    for name, shape in shapes.tensors().items():
        if name.endswith("_proj.weight"):
            tensors |= checkpoints.name_tensors(name.removesuffix(".weight"), method.draw(*shape))
        else:
            tensors[name] = torch.zeros(shape, dtype=torch.bfloat16)
    config = shapes.config() | {"quantization_config": method.config}
    checkpoints.save(folder, tensors, config)
    return config


def with_encoders(scratch):
    """Yields a folder for each family, and that family."""
    settings = {"tile_size": 96, "min_tiles": 2, "max_tiles": 4, "use_thumbnail": True}
    settings |= {"min_image_tokens": 4, "max_image_tokens": 12, "max_pixels_tolerance": 2.0}
    clipped = image_models.gemma4(is_small=True)
    clipped.config["vision_config"]["num_hidden_layers"] = 1
    clipped.config["text_config"] |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    for family in (
        image_models.smolvlm("idefics3", 4, 16, 2, 40),
        image_models.lfm2_vl(settings),
        image_models.gemma3(4, 16, 4),
        clipped,
        image_models.gemma4_unified(),
    ):
        changed = dataclasses.replace(family, config=narrow(family.config))
        yield image_models.write(changed, scratch / family.name), changed
