"""Each kind of drafter, in its published layout, gives the logits of transformers' own layers:
after a prompt in two chunks, at each depth, and after drafts of which none, some or all were
accepted."""

import dataclasses
import json
import subprocess

import accuracy
import gguf
import gguf_files
import harness
import hybrid_gguf
import hybrid_models
import latent_models
import pytest
import safetensors.torch
import torch
import transformers
from test_families import Case, write_model

ON_GPU = harness.DEVICE != "cpu"
DEPTH = 3
FLAGS = ["--spec-tokens", DEPTH, "--max-num-seqs", 1, "--kv-cache-tokens", 64, "--block-size", 16]
FLAGS += ["--max-num-batched-tokens", 32, "--device", harness.DEVICE, "--threads", 1]
FLAGS += [] if ON_GPU else ["--dtype", "float32", "--kv-cache-dtype", "float32"]
QWEN_NAMES = ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
GLM_NAMES = ["eh_proj", "enorm", "hnorm", "shared_head.norm"]
GGUF_NAMES = ["eh_proj", "enorm", "hnorm", "shared_head_norm"]
SPARSE_LAYER = {"first_k_dense_replace": 0}


def write(folder, case, seed=0, **changes):
    """Returns the tensors. A seed other than 0 gives a model that shares none with another."""
    folder.mkdir()

    def adjust(model):
        for name, tensor in model.named_parameters():
            if seed and "norm" not in name:
                tensor.data = tensor.data.flip(-1).contiguous()
        if case.adjust_weights and not seed:
            case.adjust_weights(model)

    write_model(
        folder, dataclasses.replace(case, config=case.config | changes, adjust_weights=adjust)
    )
    return {
        name: tensor.clone()
        for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
    }


def save(folder, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").unlink(missing_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def random(*shape):
    tensor = (
        torch.randn(shape) * shape[-1] ** -0.5 if len(shape) > 1 else 1 + torch.randn(shape) / 3
    )
    return tensor.bfloat16()


def norm(rows, weight, epsilon):
    return torch.nn.functional.rms_norm(rows, rows.shape[-1:], weight.to(rows), epsilon)


def as_ids(tokens):
    return torch.tensor([tokens], device=harness.DEVICE)


@torch.inference_mode()
def check(model, flags, reference_in, ids=None):
    """A reference gives the logits that follow some tokens and then some draft tokens."""
    command = [harness.BUILD / "driver-drafts", model, *FLAGS, *flags]
    run = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr
    lines = [json.loads(line) for line in run.stdout.splitlines()]
    steps = [lines[first : first + 1 + DEPTH] for first in range(0, len(lines), 1 + DEPTH)]
    assert [len(step[0]) for step in steps] == [30, 31, 33, 36, 40]

    def errors(logits_of):
        for tokens, *rows in steps:
            drafts = [row.index(max(row)) for row in rows]
            drafts = drafts if ids is None else ids[drafts].tolist()
            for depth, row in enumerate(rows):
                wanted = exact(tokens, drafts[:depth]).cpu()
                yield (logits_of(row, tokens, drafts[:depth]) - wanted).std() / wanted.std()

    exact = reference_in(torch.float32)
    tolerance = 1e-4
    if ON_GPU:
        rough = reference_in(torch.bfloat16)
        tolerance = 2 * max(errors(lambda _, *given: rough(*given).float().cpu()))
    assert max(errors(lambda row, *_: torch.tensor(row))) < tolerance
    for (tokens, *rows), (later, *_) in zip(steps[1:], steps[2:]):
        best = rows[0].index(max(rows[0]))
        assert later[len(tokens)] == (best if ids is None else ids[best])


def draft_by_head(first_hidden, run_head, tokens, drafts):
    """A head's row has a hidden state, and the token after it."""
    hidden = first_hidden(as_ids(tokens[:-1]))
    for depth in range(len(drafts) + 1):
        passed, logits = run_head(hidden, as_ids(tokens[1:] + drafts[:depth]))
        hidden = torch.cat([hidden, passed[:, -1:]], 1)
    return logits[0, -1]


def test_a_draft_model(tmp_path):
    write(tmp_path / "model", Case())
    write(tmp_path / "small", Case("qwen3"), seed=1, hidden_size=64, num_key_value_heads=1)

    def reference_in(dtype):
        small = accuracy.load(tmp_path / "small", dtype)
        return lambda tokens, drafts: small(as_ids(tokens + drafts)).logits[0, -1]

    check(tmp_path / "model", ["--spec-model", tmp_path / "small"], reference_in)


def write_gguf(tmp_path, own, norm_offset):
    def convert(folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        metadata, tensors = hybrid_gguf.convert(config, folder, gguf.GGMLQuantizationType.BF16)
        return metadata, tensors, f"blk.{config.num_hidden_layers}."

    metadata, tensors, prefix = convert(tmp_path / "model")
    for name, tensor in convert(tmp_path / "layer")[1].items():
        if name.startswith("blk.0."):
            tensors[name.replace("blk.0.", prefix)] = tensor
    for name, tensor in zip(GGUF_NAMES, own):
        tensors[f"{prefix}nextn.{name}.weight"] = tensor.float().numpy() + norm_offset * (
            "norm" in name
        )
    return gguf_files.write(tmp_path / "model.gguf", metadata, tensors)


@pytest.mark.parametrize(
    ("case", "one_layer"),
    [
        (hybrid_models.CASES["qwen3.5"], {"layer_types": ["full_attention"]}),
        (hybrid_models.CASES["qwen3.5-moe"], {"layer_types": ["full_attention"]}),
        (hybrid_models.CASES["glm-4.5"], SPARSE_LAYER),
        (latent_models.CASES[1], SPARSE_LAYER | {"mlp_layer_types": ["sparse"]}),
    ],
    ids=lambda value: getattr(value, "family", ""),
)
def test_an_mtp_head(tmp_path, case, one_layer):
    if ON_GPU and "moe" in case.family:
        pytest.skip("in 16 bits, a near tie in the head's router may go either way")
    tensors = write(tmp_path / "model", case)
    layer = write(tmp_path / "layer", case, seed=1, num_hidden_layers=1, **one_layer)
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    size, epsilon = config["hidden_size"], config["rms_norm_eps"]
    own = [random(size, 2 * size), random(size), random(size), layer["model.norm.weight"]]
    is_qwen = case.family.startswith("qwen")
    file = write_gguf(tmp_path, own, is_qwen)
    prefix = "mtp." if is_qwen else f"model.layers.{config['num_hidden_layers']}."
    for name, tensor in zip(QWEN_NAMES if is_qwen else GLM_NAMES, own):
        tensors[f"{prefix}{name}.weight"] = tensor
    for name, tensor in layer.items():
        if name.startswith("model.layers.0."):
            tensors[name.replace("model." if is_qwen else "model.layers.0.", prefix)] = tensor
    save(tmp_path / "model", tensors)

    def reference_in(dtype):
        model, head = (accuracy.load(tmp_path / name, dtype) for name in ["model", "layer"])

        def run_head(hidden, tokens):
            parts = [model.model.embed_tokens(tokens), hidden]
            pair = [norm(rows, is_qwen + w.float(), epsilon) for rows, w in zip(parts, own[1:])]
            joined = torch.cat(pair, -1) @ own[0].to(hidden).T
            last = head.model(inputs_embeds=joined).last_hidden_state
            return last, model.lm_head(last)

        return lambda *given: draft_by_head(
            lambda ids: model.model(ids).last_hidden_state, run_head, *given
        )

    for model in [tmp_path / "model", file]:
        check(model, ["--spec-method", "mtp"], reference_in)


TAPS = "eagle_aux_hidden_state_layer_ids"
SPECULATORS = {"speculators_model_type": "eagle3"}
EAGLE3_LAYOUTS = {
    "authors": ({}, [2, 4, 5]),
    "specforge": ({"eagle_config": {TAPS: [0, 2, 4, 5]}, "fc_norm": True}, [1, 3, 5, 6]),
    "speculators": (SPECULATORS | {"norm_before_residual": True}, [2, 4, 5]),
    "normed": (
        SPECULATORS
        | {
            TAPS: [0, 7],
            "norm_before_residual": False,
            "norm_before_fc": True,
            "norm_output": True,
        },
        [0, 7],
    ),
}


def write_eagle3(tmp_path, options, tap_count):
    """Returns its tensors, by the names of a Llama's layer, and the token of each logit."""
    layer = write(tmp_path / "layer", Case(), seed=1, num_hidden_layers=1)
    config = json.loads((tmp_path / "layer" / "config.json").read_text())
    size = config["hidden_size"]
    ids = torch.randperm(config["vocab_size"])[:100].sort().values
    own = {name.removeprefix("model."): tensor for name, tensor in layer.items()}
    own |= {"fc.weight": random(size, tap_count * size), "lm_head.weight": random(len(ids), size)}
    own |= {
        "d2t": ids - torch.arange(len(ids)),
        "t2d": torch.zeros(config["vocab_size"], dtype=bool),
    }
    own |= {
        "layers.0.hidden_norm.weight": random(size),
        "input_norm.weight": random(tap_count * size),
    }
    own |= {f"fc_norm.{i}.weight": random(size) for i in range(tap_count)}
    for name in [f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"]:
        own[name] = random(len(own[name]), 2 * size)
    if SPECULATORS.keys() <= options.keys():
        config = {"transformer_layer_config": config}
        save(tmp_path / "head", own)
    else:
        del own["embed_tokens.weight"]
        save(tmp_path / "head", {n.replace("layers.0", "midlayer"): v for n, v in own.items()})
    config |= options | {"draft_vocab_size": len(ids)}
    (tmp_path / "head" / "config.json").write_text(json.dumps(config))
    return own, ids


@pytest.mark.parametrize("layout", EAGLE3_LAYOUTS)
def test_an_eagle3_head(tmp_path, layout):
    options, taps = EAGLE3_LAYOUTS[layout]
    write(tmp_path / "model", Case(), num_hidden_layers=8)
    stored, ids = write_eagle3(tmp_path, options, len(taps))

    def reference_in(dtype):
        model, head = (accuracy.load(tmp_path / name, dtype).model for name in ["model", "layer"])
        own = {name: tensor.to(harness.DEVICE, dtype) for name, tensor in stored.items()}
        layer, epsilon = head.layers[0], head.config.rms_norm_eps
        for part in ["q_proj", "k_proj", "v_proj"]:
            getattr(layer.self_attn, part).weight.data = own[f"layers.0.self_attn.{part}.weight"]

        def first_hidden(tokens):
            states = model(tokens, output_hidden_states=True).hidden_states
            parts = [states[tap] for tap in taps]
            if options.get("fc_norm"):
                parts = [norm(p, own[f"fc_norm.{i}.weight"], epsilon) for i, p in enumerate(parts)]
            features = torch.cat(parts, -1)
            if options.get("norm_before_fc"):
                features = norm(features, own["input_norm.weight"], epsilon)
            return features @ own["fc.weight"].T

        def run_head(hidden, tokens):
            embedded = own.get("embed_tokens.weight", model.embed_tokens.weight)[tokens]
            normed = norm(hidden, own["layers.0.hidden_norm.weight"], epsilon)
            rope = head.rotary_emb(hidden, as_ids(range(tokens.shape[1])))
            pair = torch.cat([layer.input_layernorm(embedded), normed], -1)
            hidden = normed if options.get("norm_before_residual") else hidden
            hidden = hidden + layer.self_attn(pair, rope, None)[0]
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            last = head.norm(hidden)
            return last if options.get("norm_output") else hidden, last @ own["lm_head.weight"].T

        return lambda *given: draft_by_head(first_hidden, run_head, *given)

    check(tmp_path / "model", ["--spec-model", tmp_path / "head"], reference_in, ids)
