"""A tiny random model of each family that takes images, against transformers. The tiles are
Pagoda's own, which test_image_processors.py holds against the processors'."""

import copy
import dataclasses
import json
import shutil

import accuracy
import gguf
import gguf_files
import harness
import image_gguf
import image_models
import pytest
import safetensors.torch
import torch
from image_models import (
    Reference,
    gemma3,
    gemma4,
    gemma4_unified,
    lfm2_vl,
    qwen3_5,
    qwen3_vl,
    smolvlm,
)
from images import draw, question, save

SMALL_TILES = {"tile_size": 128, "min_image_tokens": 4, "max_image_tokens": 12, "max_tiles": 4}
FAMILIES = {
    # A patch's numbers need padding, and a tile has pixels to spare.
    "idefics3": smolvlm("idefics3", patch=14, tile=114, merge=4, longest=300),
    "smolvlm": smolvlm("smolvlm", patch=8, tile=64, merge=2, longest=128, hidden_act="gelu"),
    "lfm2_vl": lfm2_vl(SMALL_TILES),
    # With the processor's defaults, which are all that a GGUF has.
    "lfm2_vl-plain": dataclasses.replace(
        lfm2_vl({}, projector_use_layernorm=False, projector_bias=False), has_new_names=True
    ),
    "qwen3_5": qwen3_5(44, 70),
    "qwen3_vl": qwen3_vl(44, 70),
    "gemma3": gemma3(),
    "gemma4": gemma4(),
    "gemma4-small": gemma4(is_small=True),
    "gemma4_unified": gemma4_unified(),
}
WIDE, TALL, SQUARE = (save(draw(*size)) for size in [(290, 140), (30, 110), (75, 75)])
QUESTIONS = [(WIDE, "What is it?"), ("Here", TALL, "and", SQUARE), ("Only text",)]
FLAGS = ["--block-size", 16, "--max-num-seqs", 4, "--threads", 1]


def zeroed(*words):
    def change(model):
        found = [p for name, p in model.named_parameters() if all(w in name for w in words)]
        assert found
        for parameter in found:
            parameter.data.zero_()

    return change


def on_each(suffix, change):
    def apply(model):
        found = [
            m for name, m in model.named_modules() if "vision" in name and name.endswith(suffix)
        ]
        assert found
        for module in found:
            change(module)

    return apply


def make_causal(attention):
    def hook(_, arguments, options):
        rows = (arguments[0] if arguments else options["hidden_states"]).shape[1]
        mask = torch.ones(1, 1, rows, rows, dtype=torch.bool, device=harness.TORCH_DEVICE).tril()
        return arguments, options | {"attention_mask": mask}

    attention.register_forward_pre_hook(hook, with_kwargs=True)


def make_rms(norm):
    norm.forward = lambda x: torch.rms_norm(x, norm.normalized_shape, norm.weight) + norm.bias


def without_shuffle(model):
    """Merges patches that follow one another, and not those of a square."""
    if hasattr(model.model, "connector"):
        model.model.connector.pixel_shuffle = lambda x, n: x.reshape(
            len(x), -1, x.shape[-1] * n * n
        )
    else:
        projector = model.model.multi_modal_projector
        projector.pixel_unshuffle = lambda x: x.reshape(1, 1, -1, x.shape[-1] * 4)


FEATURES = {
    "positions": zeroed("position_embedding"),
    "attention to later patches": on_each("self_attn", make_causal),
    "a norm's mean": on_each("layernorm", make_rms),
    "a norm's bias": zeroed("layer_norm1.bias"),
    "the values' bias": zeroed("vision", "v_proj.bias"),
    "GELU": on_each("mlp", lambda mlp: setattr(mlp, "activation_fn", torch.nn.Identity())),
    "pixel shuffle": without_shuffle,
}


def without_second_frame(model):
    model.model.visual.patch_embed.proj.weight.data[:, :, 1] = 0


def without_mrope(model):
    model.model.language_model.rotary_emb.mrope_section = [0, 0, 0]


QWEN_FEATURES = {
    "positions": zeroed("pos_embed"),
    "the encoder's RoPE": lambda model: model.model.visual.rotary_pos_emb.inv_freq.zero_(),
    "the second frame": without_second_frame,
    "rows and columns in the text model": without_mrope,
}


def without_clipping(side):
    def change(model):
        for name, bound in model.named_buffers():
            if name.endswith((f"{side}_min", f"{side}_max")):
                bound *= 1000

    return change


def without_padding(model):
    model.model.language_model.embed_tokens_per_layer.weight.data[0] = 0


SEEING_AHEAD = {"attention both ways": lambda model: setattr(model, "sees_ahead", 0)}
GEMMA4_FEATURES = {
    "positions": zeroed("position_embedding"),
    "the encoder's RoPE": on_each("rotary_emb", lambda rope: rope.inv_freq.zero_()),
    "the values' norm": on_each("v_norm", lambda norm: setattr(norm, "forward", lambda x: x)),
}
OWN_FEATURES = {
    "gemma3": {"the projector's norm": zeroed("mm_soft_emb_norm")} | SEEING_AHEAD,
    "gemma4": GEMMA4_FEATURES
    | {"standardising": lambda model: model.model.vision_tower.std_bias.zero_()}
    | SEEING_AHEAD,
    "gemma4-small": GEMMA4_FEATURES
    | {f"clipped {side}s": without_clipping(side) for side in ["input", "output"]}
    | {"the padding's per-layer embeddings": without_padding},
    "gemma4_unified": {"positions": zeroed("pos_embedding"), "a bias": zeroed("patch_ln1.bias")}
    | SEEING_AHEAD,
    "qwen3_5": QWEN_FEATURES,
    "qwen3_vl": QWEN_FEATURES
    | {f"inner projector {i}": zeroed(f"merger_list.{i}.linear_fc2") for i in range(2)},
}


class Model:
    def __init__(self, family, folder, kind=None):
        self.kind = kind
        self.family, self.folder, self.inputs = family, image_models.write(family, folder), {}
        self.vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
        self.exact = Reference(folder, torch.float32, self.inputs)
        self.rounded = Reference(folder, torch.bfloat16, self.inputs)
        self.lacking = {}
        for name, switch_off in OWN_FEATURES.get(kind or family.name, FEATURES).items():
            self.lacking[name] = copy.deepcopy(self.exact, {id(self.inputs): self.inputs})
            switch_off(self.lacking[name].model)

    def serve(self, *flags, path=None, tokens=2048):
        words = [path or self.folder, *FLAGS, "--kv-cache-tokens", tokens, *flags]
        return image_models.Server(self.family, self.inputs, *words, vocabulary=self.vocabulary)

    def check(self, runs, features=None):
        """The same check must fail against a model that lacks any one of the features, or by
        default the last."""
        comparison = accuracy.Comparison(runs, self.exact, self.rounded)
        print(comparison)
        assert comparison.passes(), str(comparison)
        for name in features or list(self.lacking)[-1:]:
            errors = comparison.against(self.lacking[name])
            assert not errors.within_twice(comparison.bfloat16), f"blind to {name}"


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return Model(FAMILIES[request.param], tmp_path_factory.mktemp(request.param), request.param)


def test_whole_and_after_a_prefix_hit(model):
    with model.serve("--max-num-batched-tokens", 1024) as server:
        model.check([run for one in QUESTIONS[:2] for run in server.ask(one)], model.lacking)

        model.check(server.ask(QUESTIONS[0]))
        hit = server.usage["prompt_tokens_details"]["cached_tokens"]
        assert hit >= server.usage["prompt_tokens"] - 16 > 16

        # The same tokens, for an image of the same size.
        model.check(server.ask((save(draw(290, 140, seed=1)), QUESTIONS[0][1])))
        assert server.usage["prompt_tokens_details"]["cached_tokens"] == 0

        # A hit that ends inside the prompt's images. LFM2-VL needs a snapshot of its state there.
        start = ("THERE IS ALSO", WIDE, "and")
        server.ask(start, count=1, continue_final_message=True)
        model.check(server.ask((*start, SQUARE)))
        assert server.usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_in_chunks_among_others_and_after_preemption(model):
    """A step's budget is less than a layer of a tile, so the images take turns."""
    with model.serve("--max-num-batched-tokens", 7, tokens=256) as server:
        model.check(server.ask(*QUESTIONS))
        before = server.metric("vllm:num_preemptions_total")
        # The last three choices start together, and outgrow the pool even if the first has ended.
        model.check(server.ask(QUESTIONS[0], n=4, count=80))
        assert server.metric("vllm:num_preemptions_total") > before
        server.assert_unharmed()


def test_gguf(model, tmp_path):
    if model.family is FAMILIES["lfm2_vl"]:
        model = Model(lfm2_vl({}), tmp_path / "folder")
    if model.family.is_qwen:
        model = Model(getattr(image_models, model.family.name)(64, 4096), tmp_path / "folder")
    if model.family.is_gemma:
        # A GGUF has the usual number of rows, and Gemma 3's has its own token for them.
        settings = model.family.settings | {"max_soft_tokens": 280}
        token = "<pad>" if model.kind == "gemma3" else model.family.token
        family = dataclasses.replace(model.family, settings=settings, token=token)
        model = Model(family, tmp_path / "folder", model.kind)
    path = image_gguf.write(model.family, model.exact.model, model.folder, tmp_path)
    with model.serve(path=path) as server:
        model.check(server.ask(*QUESTIONS))


@pytest.mark.parametrize("model", ["qwen3_5"], indirect=True)
def test_a_folder_whose_encoder_was_left_out(model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "text")
    stored = safetensors.torch.load_file(model.folder / "model.safetensors")
    kept = {name: values for name, values in stored.items() if "visual" not in name}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    with model.serve(path=folder) as server:
        assert "no pictures: its files hold no model.visual.*" in server.log()


def test_an_encoder_in_q8_0(tmp_path):
    """As they are published: a matrix whose rows are not whole blocks is in float16."""
    family = smolvlm("idefics3", patch=8, tile=64, merge=2, longest=128, hidden_size=64)
    model = Model(family, tmp_path)
    encoder = image_gguf.convert_encoder(family, model.exact.model, gguf_files.Format.Q8_0)
    assert {kind.name for kind, _ in encoder[1].values()} == {"Q8_0", "F16", "F32"}
    for name, parameter in model.rounded.model.named_parameters():
        if "vision" in name or "connector" in name:
            kind = image_gguf.format_of(name, parameter, gguf_files.Format.Q8_0)
            packed = gguf.quantize(parameter.data.float().cpu().numpy(), kind)
            parameter.data.copy_(torch.tensor(gguf.dequantize(packed, kind)))
    with model.serve("--mmproj", gguf_files.write(tmp_path / "mmproj.gguf", *encoder)) as server:
        model.check(server.ask(*QUESTIONS))


@pytest.mark.parametrize("model", ["idefics3"], indirect=True)
def test_which_encoder_a_gguf_gets(model, tmp_path):
    path = image_gguf.write(model.family, model.exact.model, model.folder, tmp_path)
    metadata, tensors = image_gguf.convert_encoder(model.family, model.exact.model)
    (tmp_path / "mmproj-tiny-BF16.gguf").rename(tmp_path / "mmproj-another-BF16.gguf")
    gguf_files.write(tmp_path / "mmproj-F16.gguf", metadata | {"clip.projector_type": "mlp"})
    with model.serve(path=path) as server:
        reply = server.request("POST", "/v1/chat/completions", {"messages": question(WIDE)})
        assert "it has no picture encoder" in reply.error(400)["message"]
        assert "the model will take no pictures" in server.log()

    # The closer name wins, although its file is the smaller.
    gguf_files.write(tmp_path / "mmproj-F32.gguf", metadata | {"filler": "x" * 100_000}, tensors)
    (tmp_path / "mmproj-another-BF16.gguf").rename(tmp_path / "tiny.mmproj-BF16.gguf")
    with model.serve(path=path) as server:
        assert f"the picture encoder is {tmp_path}/tiny.mmproj-BF16.gguf" in server.log()

    # A name's words count only whole, and a version such as 2.5 is one word.
    names = ["Eye-450M", "Eye2-450M", "Eye2.5-450M"]
    for name in names:
        (tmp_path / f"{name}-Q5_0.gguf").symlink_to(path)
        gguf_files.write(tmp_path / f"mmproj-{name}-F16.gguf", metadata, tensors)
    for name in names:
        result = harness.pagoda("inspect", tmp_path / f"{name}-Q5_0.gguf", "--device", "cpu")
        assert f"the picture encoder is {tmp_path}/mmproj-{name}-F16.gguf" in result.stderr

    # As the first converters named them.
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    swapped = {".".join(swap.get(w, w) for w in name.split(".")): t for name, t in tensors.items()}
    named = gguf_files.write(tmp_path / "old.gguf", metadata, swapped)
    with model.serve("--mmproj", named, path=path) as server:
        model.check(server.ask(QUESTIONS[0]))

    for changes, message in [
        ({"clip.projector_type": "mlp"}, '"mlp" is not qwen3vl_merger or idefics3 or lfm2'),
        ({"clip.vision.projection_dim": 72}, "projection_dim must be 64, to suit the model"),
        ({"clip.vision.block_count": 4}, "v.blk.3.attn_q.weight is missing"),
        ({"clip.vision.patch_size": 0}, "patch_size must be an integer from 1 to 64"),
        ({"clip.vision.projector.scale_factor": 3}, "cannot be merged 3 at a time"),
    ]:
        bad = gguf_files.write(tmp_path / "bad.gguf", metadata | changes, tensors)
        result = harness.pagoda("serve", path, "--mmproj", bad, "--port", harness.free_port())
        assert result.returncode == 1 and message in result.stderr
