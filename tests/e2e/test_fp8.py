"""FP8 weights and KV, against transformers with the same rounding.

A small difference in what is rounded now and then picks another FP8 code, and the layers spread
that. So, as elsewhere, the bound is twice the error of the emulation itself in bf16. The kernels'
own tests hold each rounding exactly."""

import json
import os
import shutil
from dataclasses import dataclass, field

import accuracy
import harness
import pytest
import safetensors.torch
import test_families
import torch
import transformers
from operator_files import run
from test_timed_shapes import at_full_size, folder, ragged  # noqa: F401

ON_GPU = harness.DEVICE != "cpu"
ROUNDS_INPUTS = harness.DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
ROUNDS_INPUTS &= os.environ.get("PAGODA_KERNEL_SET") != "ampere"
WEIGHTS, KV = ("--quantization", "fp8"), ("--kv-cache-dtype", "fp8")
FUSED = [("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)]
WHOLE = 1 << 20  # As a side of a block.


def codes_of(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def round_rows(values):
    wide = values.float()
    largest = wide.abs().amax(-1, keepdim=True)
    # By a tensor, since a GPU would multiply by the inverse of a number.
    scales = torch.where(largest > 0, largest / torch.full_like(largest, 448), 1)
    return (codes_of(wide / scales).float() * scales).to(values.dtype)


def attend_in_fp8(module, queries, keys, values, mask, scaling, **_):
    group = queries.shape[1] // keys.shape[1]
    kept = [codes_of(x).to(x.dtype).repeat_interleave(group, 1) for x in [keys, values]]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(queries, *kept, is_causal=True, scale=scaling).transpose(1, 2), None


transformers.AttentionInterface.register("fp8_kv", attend_in_fp8)


def emulate(plain, dtype, flags, stored=None):
    """`stored` has the weights that each FP8 matrix of a checkpoint stands for."""
    model = accuracy.load(plain, dtype, attn_implementation="fp8_kv" if KV[0] in flags else "sdpa")
    linears = {name: m for name, m in model.named_modules() if name.endswith("_proj")}
    if WEIGHTS[0] in flags:
        stored = {name: round_rows(linear.weight.data) for name, linear in linears.items()}
    for name, weights in (stored or {}).items():
        linears[name].weight.data.copy_(weights)
        parent, _, own = name.rpartition(".")
        fused = next(names for names in FUSED if own in names)
        all_fp8 = all(f"{parent}.{other}" in stored for other in fused)
        if ROUNDS_INPUTS and all_fp8 and weights.shape[1] % 16 == 0:
            linears[name].register_forward_pre_hook(lambda _, given: round_rows(given[0]))
    return model


def compressed_tensors(strategy, block=None, **fields):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    weights |= {"strategy": strategy, "block_structure": block, "group_size": None}
    inputs = weights | {"strategy": "token", "block_structure": None, "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights | {"observer": "minmax"}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group | {"input_activations": inputs}},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "quantization_status": "compressed",
        "sparsity_config": {},
    } | fields


@dataclass
class Case:
    config: dict | None = None  # The quantization_config. With none, the model is in bf16.
    block: tuple = (1, WHOLE)
    scale_name: str = "weight_scale"
    scale_dtype: torch.dtype = torch.bfloat16
    scale_shape: object = tuple  # As stored, from [rows][columns] of blocks.
    family: str = "llama"
    shapes: dict = field(default_factory=dict)
    flags: tuple = ()


LEFT_ALONE = ["lm_head", "model.layers.1.self_attn.k_proj", "model.layers.0.mlp.down_proj"]
QWEN = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
CASES = {
    "compressed-tensor": Case(
        compressed_tensors("tensor", format="naive-quantized", quantization_status="frozen"),
        block=(WHOLE, WHOLE),
        scale_shape=lambda _: (1,),
    ),
    "compressed-channel": Case(compressed_tensors("channel", ignore=LEFT_ALONE), family="qwen2"),
    "compressed-block": Case(compressed_tensors("block", [64, 128]), block=(64, 128)),
    "fp8-tensor": Case(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        block=(WHOLE, WHOLE),
        scale_dtype=torch.float32,
        scale_shape=lambda _: (),
    ),
    "fp8-block": Case(
        {"quant_method": "fp8", **QWEN}, (128, 128), "weight_scale_inv", family="qwen3"
    ),
    "fbgemm": Case(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, scale_dtype=torch.float32
    ),
    "modelopt-tensor": Case(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        block=(WHOLE, WHOLE),
        scale_dtype=torch.float32,
        scale_shape=lambda _: (),
    ),
    "modelopt-channel": Case(
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, scale_shape=lambda shape: shape[:1]
    ),
    "modelopt-block": Case(
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
        block=(128, 128),
        scale_shape=lambda shape: (shape[0], 1, shape[1], 1),
    ),
    "on-loading": Case(shapes={"mlp_bias": True, "tie_word_embeddings": True}, flags=WEIGHTS),
    "on-loading-with-kv": Case(flags=(*WEIGHTS, "--kv-cache-dtype", "fp8_e4m3")),
}


def quantize(weights, case):
    """Gives the codes, the scales and what they stand for. Scales are up to four times what is
    needed, so that one in the wrong place shows."""
    height, width = (min(pair) for pair in zip(case.block, weights.shape))
    pool = torch.nn.functional.max_pool2d
    largest = pool(weights.float().abs()[None], (height, width), ceil_mode=True)[0]
    scales = (largest / 448 * (1 + 3 * torch.rand_like(largest))).to(case.scale_dtype)
    spread = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    spread = spread[: weights.shape[0], : weights.shape[1]]
    codes = codes_of(weights / spread)
    return codes, scales, codes.float() * spread


def write_checkpoint(root, case, damage=lambda tensors, config: None):
    """Gives the folders of a model before and after, and the weights that became FP8."""
    plain, published = root / "plain", root / "published"
    # Widths that end within a block, and one that is not a multiple of 16.
    shapes = {"hidden_size": 336, "intermediate_size": 168, "num_hidden_layers": 2} | case.shapes
    test_families.write_model(plain, test_families.Case(case.family, shapes))
    if case.config is None:
        return plain, plain, None
    shutil.copytree(plain, published)
    tensors, stored = safetensors.torch.load_file(plain / "model.safetensors"), {}
    for name in [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]:
        if name not in case.config.get("ignore", []):
            codes, scales, stored[name] = quantize(tensors[f"{name}.weight"], case)
            tensors[f"{name}.weight"] = codes
            tensors[f"{name}.{case.scale_name}"] = scales.reshape(case.scale_shape(scales.shape))
            tensors[f"{name}.input_scale"] = torch.tensor(0.5)
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": case.config}
    damage(tensors, config)
    safetensors.torch.save_file(tensors, published / "model.safetensors")
    (published / "config.json").write_text(json.dumps(config))
    return plain, published, stored


@pytest.mark.parametrize("name", CASES)
def test_a_tiny_model_matches_the_emulation(name, tmp_path):
    case = CASES[name]
    plain, published, stored = write_checkpoint(tmp_path, case)
    with accuracy.Server(published, *test_families.FLAGS, *case.flags) as server:
        runs = server.decode(test_families.PROMPTS, test_families.OUTPUT_TOKENS, temperature=1)
        runs += server.score(test_families.PROMPTS)
        assert "weights in fp8" in server.log()
        assert ("tokens in fp8" in server.log()) == (KV[0] in case.flags)

    dtypes = [torch.float32, torch.bfloat16]
    models = [emulate(plain, dtype, case.flags, stored) for dtype in dtypes]
    comparison = accuracy.Comparison(runs, *models)
    unrounded = comparison.against(accuracy.load(plain, torch.float32))
    print(f"{name}, {comparison}; against the model before rounding {unrounded}")
    assert comparison.passes()
    if KV[0] not in case.flags and not ROUNDS_INPUTS:
        assert not unrounded.within_twice(comparison.bfloat16), "blind to the weights' rounding"
    if stored:  # Rounded inputs hide the weights' rounding, but must not hide a scale.
        for weights in stored.values():
            weights[: case.block[0], : case.block[1]] *= 2
        misscaled = comparison.against(emulate(plain, torch.float32, case.flags, stored))
        assert not misscaled.within_twice(comparison.bfloat16), "blind to a wrong scale"


@at_full_size
def test_the_timed_shapes_match_the_emulation(folder):  # noqa: F811
    lengths = {"1 stream at 1000": [1000], "24 streams": ragged(24, 2), "at 40,000": [40_000]}
    runs, faults = {}, []
    with accuracy.Server(folder, *WEIGHTS, *KV, "--kv-cache-tokens", 100_000) as server:
        for seed, name in enumerate(lengths):
            prompts = accuracy.random_prompts(lengths[name], len(server.ids), seed)
            runs[name] = server.decode(prompts, 128 if len(prompts) == 1 else 32, temperature=1)

    models = [emulate(folder, dtype, WEIGHTS + KV) for dtype in [torch.float32, torch.bfloat16]]
    for name in runs:
        comparison = accuracy.Comparison(runs[name], *models)
        print(f"{name}, {comparison}")
        if not comparison.passes():
            faults.append(f"{name}: the error is too large")
    cut = [run._replace(tokens=run.tokens[len(run.tokens) // 2 :]) for run in comparison.runs]
    forgetful = accuracy.errors(comparison.served, accuracy.rescore(models[0], cut))
    print(f"  without the first half of the context: error {forgetful}")
    models.clear()
    torch.cuda.empty_cache()  # Later servers need the memory.
    assert not faults
    assert not forgetful.within_twice(comparison.bfloat16), "blind to the distant context"


def test_inspect_counts_a_byte_for_each(tmp_path):
    plain, published, _ = write_checkpoint(tmp_path, CASES["fp8-block"])
    before = run("inspect", plain, "--device", "cpu", *WEIGHTS, *KV)
    assert "weights           fp8" in before and "  in bfloat16" in before
    assert f"KV cache          fp8, {2 * 2 * 2 * 64} bytes a token" in before
    for flags in [KV, WEIGHTS + KV]:
        after = run("inspect", published, "--device", "cpu", *flags)
        assert after.partition("fits")[0] == before.partition("fits")[0]


def test_gguf_and_fp8_do_not_mix(tmp_path):
    case = Case(CASES["fp8-tensor"].config, shapes={"hidden_size": 96})
    plain, published, _ = write_checkpoint(tmp_path, case)
    target = tmp_path / "model.gguf"
    assert "the model is in FP8" in run("quantize", published, target, "Q8_0", status=1)
    run("quantize", plain, target, "Q8_0")
    assert "blk.0.attn_q.weight is already in Q8_0" in run("inspect", target, *WEIGHTS, status=1)


UP = "model.layers.1.mlp.up_proj.weight"


def change(name, how):
    return lambda tensors, config: tensors.update({name: how(tensors[name])})


FAULTS = {
    f"{UP}_scale is missing": lambda tensors, config: tensors.pop(f"{UP}_scale_inv"),
    f"{UP}_scale_inv is 3 x 2": change(f"{UP}_scale_inv", lambda x: x.T.contiguous()),
    f"{UP}_scale_inv holds inf": change(f"{UP}_scale_inv", lambda x: x / 0),
    f"{UP}_scale_inv holds -": change(f"{UP}_scale_inv", lambda x: -x),
    f"{UP} has scales, but is bfloat16": change(UP, lambda x: x.bfloat16()),
    f"{UP}: dtype F8_E5M2": change(UP, lambda x: x.to(torch.float8_e5m2)),
    "lm_head.weight: only the layers' matrices": change("lm_head.weight", codes_of),
    "model.norm.weight: only the layers' matrices": change("model.norm.weight", codes_of),
    "has no quantization_config": lambda tensors, config: config.pop("quantization_config"),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_damaged_checkpoint_is_refused_in_words(words, tmp_path):
    _, published, _ = write_checkpoint(tmp_path, CASES["fp8-block"], FAULTS[words])
    assert words in run("inspect", published, status=1)
