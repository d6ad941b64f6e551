"""Tiny random models that take images, and transformers' way with them."""

import json
import re
from dataclasses import dataclass, replace

import accuracy
import harness
import images
import numpy as np
import safetensors.torch
import torch
import transformers

from tests.bench import make_model

# It takes only lists of parts, as SmolVLM2's does.
PARTS = (
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}"
)
TEXT_OR_PARTS = "{% if message.content is string %}{{ message.content }}{% else %}%s{% endif %}"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: %s<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PLACES = [(row, column) for row in range(1, 11) for column in range(1, 11)]
CONTROL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
CONTROL += ["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
CONTROL += [f"<row_{row}_col_{column}>" for row, column in PLACES if max(row, column) <= 4]
CONTROL += [f"<|img_row_{row}_col_{column}|>" for row, column in PLACES if row * column <= 10]
WORDS = 300
IMAGE_TOKEN = WORDS
TEXT = {
    "vocab_size": WORDS + len(CONTROL),
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 32768,
    "pad_token_id": 0,
    "eos_token_id": WORDS - 1,
}
LLAMA = TEXT | {"model_type": "llama"}
LFM2 = TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
VISION = {
    "num_hidden_layers": 3,
    "hidden_size": 48,
    "intermediate_size": 104,
    "num_attention_heads": 2,
}
COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.5, 0.25, 0.4]}


@dataclass
class Family:
    name: str
    config: dict
    settings: dict  # Of the image processor.
    needs_parts: bool = False
    has_new_names: bool = False  # As transformers 5 writes LFM2-VL's, and not as it was published.
    token: str = "<image>"
    marks: tuple[str, ...] = ()  # Further tokens, in place of the first of CONTROL after that one.

    @property
    def is_qwen(self):
        return self.name.startswith("qwen")

    @property
    def is_gemma(self):
        return self.name.startswith("gemma")

    @property
    def marker(self):
        """What its template writes."""
        return self.marks[0] if self.name == "gemma3" else self.token

    def whole_config(self):
        return {"model_type": self.name, "image_token_id": IMAGE_TOKEN, **self.config}

    def tiles(self, files):
        return images.process(files, config=self.whole_config(), settings=self.settings)


def smolvlm(name, patch, tile, merge, longest, **vision):
    vision = VISION | {"patch_size": patch, "image_size": tile, **vision}
    config = {"text_config": LLAMA, "vision_config": vision, "scale_factor": merge}
    sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}}
    return Family(name, config | {"pad_token_id": 0}, COLOURS | sizes, name == "smolvlm")


def lfm2_vl(settings, **projector):
    vision = VISION | {"num_patches": 25, "vision_use_head": False}
    config = {"text_config": LFM2, "vision_config": vision, "projector_hidden_size": 72}
    return Family("lfm2_vl", config | projector, COLOURS | settings)


def qwen3_5(least, most):
    """With from `least` to `most` tokens for an image."""
    rope = {"rope_theta": 30.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 3, 1]}
    text = TEXT | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8, "rope_parameters": rope}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    vision = {"depth": 3, "hidden_size": 48, "intermediate_size": 104, "num_heads": 2}
    vision |= {"out_hidden_size": TEXT["hidden_size"], "num_position_embeddings": 25}
    size = {"shortest_edge": least * 32 * 32, "longest_edge": most * 32 * 32}
    settings = COLOURS | {"size": size, "patch_size": 16}
    config = {"text_config": text, "vision_config": vision}
    return Family("qwen3_5", config, settings, token="<|image_pad|>")


def qwen3_vl(least, most):
    hybrid = qwen3_5(least, most)
    rope = {"rope_theta": 30.0, "mrope_section": [4, 3, 1]}
    text = TEXT | {"num_hidden_layers": 3, "rope_parameters": rope}
    vision = hybrid.config["vision_config"] | {"deepstack_visual_indexes": [0, 2]}
    return replace(hybrid, name="qwen3_vl", config={"text_config": text, "vision_config": vision})


def qwen3_vl_moe(least, most):
    """Every expert is chosen, so that no rounding changes the choice."""
    family = replace(qwen3_vl(least, most), name="qwen3_vl_moe")
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 24}
    family.config["text_config"] |= experts
    return family


def gemma_text(**fields):
    """Its window is shorter than a picture."""
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    return TEXT | layers | {"sliding_window": 24, "query_pre_attn_scalar": 16} | fields


def gemma3(patch=8, tile=100, rows=36):
    vision = VISION | {"patch_size": patch, "image_size": tile, "vision_use_head": False}
    config = {"text_config": gemma_text(), "vision_config": vision, "mm_tokens_per_image": rows}
    settings = COLOURS | {"size": {"height": tile, "width": tile}}
    marks = ("<start_of_image>", "<end_of_image>")
    return Family("gemma3", config, settings, token="<image_soft_token>", marks=marks)


def gemma4_of(name, text, vision, rows, patch):
    settings = {"max_soft_tokens": rows, "patch_size": patch}
    text = gemma_text(global_head_dim=32, vocab_size_per_layer_input=TEXT["vocab_size"], **text)
    config = {"text_config": text, "vision_config": vision | {"patch_size": patch}}
    return Family(name, config, settings, token="<|image|>", marks=("<|image>", "<image|>"))


def gemma4(rows=70, patch=4, is_small=False):
    """The small ones clip, have per-layer embeddings, and see a picture's rows only in order."""
    vision = VISION | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 850}
    vision |= {"use_clipped_linears": is_small, "standardize": not is_small}
    text = {"hidden_size_per_layer_input": 16 if is_small else 0}
    text["use_bidirectional_attention"] = None if is_small else "vision"
    return gemma4_of("gemma4", text, vision, rows, patch)


def gemma4_unified(rows=70, patch=4):
    vision = {"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 290}
    return gemma4_of("gemma4_unified", {}, vision, rows, patch)


def template(needs_parts):
    return TEMPLATE.replace("%s", PARTS if needs_parts else TEXT_OR_PARTS.replace("%s", PARTS))


def write_tokenizer(family, folder):
    tokenizer = make_model.tokenizer(WORDS)
    vocabulary = tokenizer["model"]["vocab"]
    for spelling in [family.token, *family.marks, *CONTROL[1 + len(family.marks) :]]:
        vocabulary[spelling] = len(vocabulary)
        added = {"id": vocabulary[spelling], "content": spelling, "special": "<" in spelling}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    marked = family.marker
    marked = f"<|image_start|>{marked}<|image_end|>" if family.is_qwen else marked
    text = template(family.needs_parts).replace("<image>", marked)
    (folder / "chat_template.jinja").write_text(text)


def as_published(name):
    return re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)


def adjust_gemma(model):
    for name, tensor in model.state_dict().items():
        if name.endswith("q_norm.weight") and model.config.model_type != "gemma3":
            tensor *= 1.5 * len(tensor) ** -0.5  # Nothing else scales the scores.
        elif name.endswith(("input_min", "input_max")):  # Those of one input are the same.
            tensor.fill_(-0.5 if name.endswith("_min") else 1.25 if "attn" in name else 0.75)
        elif name.endswith(("_min", "_max")):
            tensor.uniform_(0.4, 1.2).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith("std_bias"):
            tensor.normal_(0, 8)
        elif name.endswith("std_scale"):
            tensor.uniform_(0.02, 0.2)


def write(family, folder):
    """Every weight is random, and of a size that lets each part of the model matter."""
    fields = json.loads(json.dumps(family.whole_config()))
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(**fields)
    )
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(float(name.endswith("weight")), 0.3)
        elif "position_embedding" in name or "pos_embed" in name:
            parameter.data.normal_(1, 1)  # So that a norm has a mean to take away.
        else:
            inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            parameter.data.normal_(0, inputs**-0.5)
    for module in model.modules():
        if type(module).__name__ in ("Qwen3_5RMSNorm", "Gemma3RMSNorm"):  # Offsets from 1.
            module.weight.data -= 1
    if family.is_gemma:
        adjust_gemma(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    if not family.has_new_names and not family.name.startswith("gemma4"):
        file = folder / "model.safetensors"
        stored = safetensors.torch.load(file.read_bytes())
        renamed = {as_published(name): values for name, values in stored.items()}
        for name, parameter in model.named_parameters():
            if "experts" in name:
                renamed[name] = parameter.data.mT.contiguous()
        safetensors.torch.save_file(renamed, file)
    # The second is where transformers now puts them.
    if family.name == "idefics3":
        (folder / "preprocessor_config.json").write_text(json.dumps(family.settings))
    else:
        settings = {"image_processor": family.settings}
        (folder / "processor_config.json").write_text(json.dumps(settings))
    write_tokenizer(family, folder)
    return folder


def gemma4_inputs(family, tiles):
    side = family.settings["patch_size"] * (3 if family.name == "gemma4_unified" else 1)
    most = family.settings["max_soft_tokens"] * (1 if family.name == "gemma4_unified" else 9)
    values = torch.zeros(len(tiles), most, 3 * side * side)
    places = torch.full((len(tiles), most, 2), -1)
    for i, tile in enumerate(tiles):
        grid = torch.tensor(tile / np.float32(255)).unfold(0, side, side).unfold(1, side, side)
        count = grid.shape[0] * grid.shape[1]
        values[i, :count] = grid.permute(0, 1, 3, 4, 2).reshape(count, -1)
        places[i, :count] = torch.ones(grid.shape[:2]).nonzero().flip(1)
    return {"pixel_values": values, "image_position_ids": places}


def inputs_of(family, tiles):
    """What the family's processor would give the model, if it made these tiles."""
    if family.name.startswith("gemma4"):
        return gemma4_inputs(family, tiles)
    mean, deviation = (np.float32(family.settings[key]) for key in ("image_mean", "image_std"))
    values = [torch.tensor((tile / np.float32(255) - mean) / deviation) for tile in tiles]
    if family.is_qwen:
        # Squares of four patches, each as [channel][frame][y][x].
        cut = [tile.view(len(tile) // 32, 2, 16, -1, 2, 16, 1, 3) for tile in values]
        rows = [tile.permute(0, 3, 1, 4, 7, 6, 2, 5).reshape(-1, 3, 1, 256) for tile in cut]
        return {
            "pixel_values": torch.cat(rows).repeat(1, 1, 2, 1).flatten(1),
            "image_grid_thw": torch.tensor([[1, len(v) // 16, v.shape[1] // 16] for v in values]),
        }
    if family.name == "gemma3":
        return {"pixel_values": torch.stack(values).permute(0, 3, 1, 2)}
    if family.name != "lfm2_vl":
        return {"pixel_values": torch.stack(values).permute(0, 3, 1, 2)[None]}
    grids = [tile.unfold(0, 16, 16).unfold(1, 16, 16).permute(0, 1, 3, 4, 2) for tile in values]
    patches = [grid.flatten(2).flatten(0, 1) for grid in grids]
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "pixel_values": pad(patches, batch_first=True),
        "pixel_attention_mask": pad([torch.ones(len(p)).int() for p in patches], batch_first=True),
        "spatial_shapes": torch.tensor([grid.shape[:2] for grid in grids]),
    }


class Reference:
    """transformers' model, called as accuracy.py calls one. `inputs` has the pictures of each run,
    by its tokens."""

    def __init__(self, folder, dtype, inputs):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        self.model = model.to(harness.TORCH_DEVICE)
        self.device = self.model.device
        self.inputs = inputs

    def __call__(self, ids, **options):
        for name, value in self.inputs[tuple(ids[0].tolist())].items():
            dtype = self.model.dtype if value.is_floating_point() else None
            options[name] = value.to(self.device, dtype)
        kind, types = self.model.config.model_type, (ids == IMAGE_TOKEN).int()
        if "image_grid_thw" in options:
            options["mm_token_type_ids"] = types
        elif kind.startswith("gemma"):
            # As `generate` has them. The unified model's own `forward` makes others.
            types = types * getattr(self.model, "sees_ahead", 1)
            rows = torch.empty(*ids.shape, 1, dtype=self.model.dtype, device=self.device)
            options["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, rows, None, None, None, types, is_first_iteration=True
            )
        self.model.model.rope_deltas = None  # Qwen keeps those of its last run.
        return self.model(ids, **options)


class Server(accuracy.Server):
    """Asks about images, and adds what a Reference needs for each reply to `inputs`."""

    def __init__(self, family, inputs, *arguments, **options):
        super().__init__(*arguments, **options)
        self.family, self.inputs = family, inputs

    def ask(self, *questions, count=12, **fields):
        """Sends the questions together, and gives a Scored for each choice."""
        fields |= {"max_tokens": count, "ignore_eos": True, "logit_bias": {IMAGE_TOKEN: -100}}
        fields |= {"logprobs": True, "top_logprobs": accuracy.ALTERNATIVES}
        bodies = [
            {"messages": images.question(*items), "seed": len(self.inputs) + i, **fields}
            for i, items in enumerate(questions)
        ]
        connections = [self.send("POST", "/v1/chat/completions", body) for body in bodies]
        runs = []
        for items, body, connection in zip(questions, bodies, connections):
            reply = json.load(connection.getresponse())
            connection.close()
            self.usage = reply["usage"]
            prompt = self.post("/tokenize", body)["tokens"]
            assert self.usage["prompt_tokens"] == len(prompt)
            made = self.family.tiles([item for item in items if isinstance(item, bytes)])
            tiles = [tile for picture in made for tile in picture.pixels]
            for choice in reply["choices"]:
                runs.append(self.read(prompt, as_completion(choice["logprobs"]), range(count)))
                inputs = inputs_of(self.family, tiles) if tiles else {}
                self.inputs[tuple(runs[-1].tokens[:-1])] = inputs
        return runs


def as_completion(logprobs):
    entries = logprobs["content"]
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {top["token"]: top["logprob"] for top in e["top_logprobs"]} for e in entries
        ],
    }
