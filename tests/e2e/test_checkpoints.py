"""Checkpoints in AWQ, GPTQ, compressed-tensors' integers, MXFP4 and NVFP4: each matrix against
another program's unpacking, and tiny models against transformers with those weights."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import accuracy
import checkpoints
import harness
import hybrid_models
import pytest
import safetensors.torch
import test_families
import test_fp8
import torch
from checkpoints import Awq, CompressedIntegers, Gptq, ModelOptNvfp4
from operator_files import run
from test_gguf_accuracy import PROMPTS, with_rounding

PACKAGES = os.environ.get("PAGODA_TEST_QUANTIZERS")
OUTPUTS = 136  # More than one task's.
# The method, a matrix's inputs, and the format that it should load in.
MATRICES = {
    "awq": (Awq(), 384, "INT4"),
    "awq-64": (Awq(64), 384, "INT4_32"),
    "gptq": (Gptq(), 384, "INT4"),
    "gptq-short-last-group": (Gptq(), 192, "INT4_32"),
    "gptq-by-row": (Gptq(group=-1), 256, "INT4"),
    "gptq-v2-32": (Gptq(group=32, version=2), 96, "INT4_32"),
    "gptq-desc-act": (Gptq(desc_act=True), 384, "INT4"),
    "gptq-8": (Gptq(8), 256, "INT8"),
    "gptq-8-v2-desc-act": (Gptq(8, 32, True, 2), 160, "INT8_32"),
    "w4a16": (CompressedIntegers(), 256, "INT4"),
    "w4a16-asymmetric-32": (CompressedIntegers(4, 32, False), 160, "INT4_32"),
    "w4a16-actorder": (CompressedIntegers(actorder=True), 384, "INT4"),
    "w8a16": (CompressedIntegers(8, "channel"), 160, "INT8_32"),
    "w8a16-asymmetric": (CompressedIntegers(8, 128, False), 256, "INT8"),
    "w8a8": (CompressedIntegers(8, "channel", layout="int-quantized"), 256, "INT8"),
    "w8a8-asymmetric": (CompressedIntegers(8, "channel", False, "int-quantized"), 96, "INT8_32"),
    "w8a8-by-tensor": (CompressedIntegers(8, "tensor", False, "int-quantized"), 128, "INT8"),
    "w4a8": (CompressedIntegers(4, 128, layout="int-quantized"), 256, "INT8"),
    "compressed-nvfp4": (checkpoints.CompressedNvfp4(), 192, "NVFP4"),
    "compressed-mxfp4": (checkpoints.CompressedMxfp4(), 96, "MXFP4"),
    "modelopt-nvfp4": (ModelOptNvfp4(), 192, "NVFP4"),
    "gpt-oss": (checkpoints.GptOss(), 96, "MXFP4"),
}


def load_matrix(folder, method, tensors, inputs):
    """Gives the format's name and the weights."""
    config = {"quantization_config": method.config}
    checkpoints.save(folder, checkpoints.name_tensors("m", tensors), config)
    command = [harness.BUILD / "driver-matrix", folder, "m.weight", str(OUTPUTS), str(inputs)]
    name, _, numbers = subprocess.check_output(command).partition(b"\n")
    weights = torch.frombuffer(bytearray(numbers), dtype=torch.float32)
    return name.decode(), weights.reshape(OUTPUTS, inputs)


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix_unpacks_exactly(name, tmp_path):
    torch.manual_seed(0)
    method, inputs, format_name = MATRICES[name]
    tensors = method.draw(OUTPUTS, inputs)
    found_name, found = load_matrix(tmp_path, method, tensors, inputs)
    assert found_name == format_name
    # A product with an inverse is not quite a quotient.
    error = 3e-7 if name == "compressed-nvfp4" else 0
    torch.testing.assert_close(found, method.unpack(tensors), rtol=error, atol=0)


def test_a_zero_point_of_0_survives_gptq_version_1(tmp_path):
    """Its writers take 1 from each number of a word in one subtraction."""
    tensors = Gptq(version=2).draw(OUTPUTS, 128) | {"qzeros": checkpoints.random_words(1, 17)}
    tensors["qzeros"][0, 0] = 0x70830
    lowered = tensors | {"qzeros": tensors["qzeros"] - 0x11111111}
    assert load_matrix(tmp_path, Gptq(), lowered, 128)[1].equal(Gptq(version=2).unpack(tensors))


def import_alone(name, *stand_ins):
    """Without its packages' own imports, which need other versions of torch and transformers."""
    modules = dict.fromkeys(stand_ins, mock.MagicMock())
    words = name.split(".")
    for end in range(1, len(words)):
        package = modules[".".join(words[:end])] = types.ModuleType(words[end - 1])
        package.__path__ = [str(Path(PACKAGES, *words[:end]))]
    with mock.patch.dict(sys.modules, modules):
        return importlib.import_module(name)


def by_autoawq(method, tensors, _):
    module = import_alone("awq.utils.packing_utils")
    arrays = tensors["qweight"], tensors["qzeros"], tensors["scales"].float()
    return module.dequantize_gemm(*arrays, 4, method.group).T


def by_gptqmodel(method, _, folder):
    stand_ins = ["gptqmodel.quantization.dtype", "gptqmodel.utils.logger"]
    module = import_alone("gptqmodel.utils.model_dequant", *stand_ins)
    path = folder / "model.safetensors"
    return module.convert_gptq_file(path, torch.float32, method.config, "cpu")["m.weight"]


def by_modelopt(_, tensors, __):
    root = "modelopt.torch.quantization"
    stand_ins = [f"{root}.{name}" for name in ["backends.utils", "utils", "utils.numeric_utils"]]
    module = import_alone(f"{root}.qtensor.nvfp4_tensor", *stand_ins)
    codes = tensors["weight"]
    matrix = module.NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
    scales = {"scale": tensors["weight_scale"], "double_scale": tensors["weight_scale_2"]}
    return matrix.dequantize(**scales, block_sizes={-1: 16})


OWN_PACKAGES = {Awq: by_autoawq, Gptq: by_gptqmodel, ModelOptNvfp4: by_modelopt}


@pytest.mark.host_only
@pytest.mark.skipif(not PACKAGES, reason="PAGODA_TEST_QUANTIZERS is not set")
@pytest.mark.parametrize("name", [n for n in MATRICES if type(MATRICES[n][0]) in OWN_PACKAGES])
def test_a_matrix_is_what_its_own_package_unpacks(name, tmp_path):
    method, inputs, _ = MATRICES[name]
    tensors = method.draw(OUTPUTS, inputs)
    found = load_matrix(tmp_path, method, tensors, inputs)[1]
    assert found.equal(OWN_PACKAGES[type(method)](method, tensors, tmp_path))


SHAPES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
SHAPES |= {"num_hidden_layers": 2, "head_dim": 32}
# Every row takes every expert, so no rounding can change a choice.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
LEFT_ALONE = "model.layers.1.self_attn.k_proj.weight"
QWEN3_5 = EXPERTS | hybrid_models.GATED_DELTA | {"hidden_size": 256, "moe_intermediate_size": 256}
QWEN3_5 |= {"layer_types": [hybrid_models.DELTA, hybrid_models.FULL]}
KIMI = hybrid_models.CASES["kimi-linear"].config | EXPERTS | {"layer_types": QWEN3_5["layer_types"]}
MODELS = {
    "awq": (Awq(), "qwen2", {}),
    "gptq-desc-act": (Gptq(group=32, desc_act=True), "llama", {}),
    "gptq-desc-act-experts": (Gptq(8, 32, True, 2), "qwen3_moe", EXPERTS),
    "w4a16-asymmetric-experts": (CompressedIntegers(4, 32, False), "qwen3_moe", EXPERTS),
    "nvfp4-experts": (ModelOptNvfp4(), "qwen3_moe", EXPERTS),
    "mxfp4": (checkpoints.CompressedMxfp4(), "llama", {}),
    "awq-mla": (Awq(32), "kimi_linear", KIMI),
    "fp8-qwen3.5": (checkpoints.BlockFp8(), "qwen3_5_moe_text", QWEN3_5),
}


def write_checkpoint(root, name, damage=lambda tensors, config: None):
    """Gives a folder with the weights unpacked, and one with them as published."""
    method, family, shapes = MODELS[name]
    plain, published = root / "plain", root / "published"
    test_families.write_model(plain, test_families.Case(family, SHAPES | shapes))
    shutil.copytree(plain, published)
    config = json.loads((plain / "config.json").read_text())
    unpacked, stored = {}, {}
    for key, tensor in safetensors.torch.load_file(plain / "model.safetensors").items():
        if re.search(r"_proj(_qkv|_z)?\.weight$", key) and key != LEFT_ALONE:
            tensors = method.draw(*tensor.shape)
            unpacked[key] = method.unpack(tensors).contiguous()
            stored |= checkpoints.name_tensors(key.removesuffix(".weight"), tensors)
        else:
            unpacked[key] = tensor.float()
            is_matrix = tensor.dim() == 2 and len(tensor) > 1
            stored[key] = tensor if is_matrix else tensor.float()  # As a dummy vector is.
    checkpoints.save(plain, unpacked, config | {"dtype": "float32"})
    config["quantization_config"] = dict(method.config)
    damage(stored, config)
    checkpoints.save(published, stored, config)
    return plain, published


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_is_within_twice_the_rounding_error(name, tmp_path):
    plain, published = write_checkpoint(tmp_path, name)
    with accuracy.Server(published, *test_families.FLAGS) as server:
        runs = server.decode(PROMPTS, 20, temperature=1) + server.score(PROMPTS)
    exact = accuracy.load(plain, torch.float32)
    is_fp8 = name.startswith("fp8")
    rounded = accuracy.load(plain, torch.bfloat16) if is_fp8 else with_rounding(exact)
    for key, module in rounded.named_modules():
        if is_fp8 and test_fp8.ROUNDS_INPUTS and re.search("_proj(_qkv|_z)?$", key):
            module.register_forward_pre_hook(lambda _, given: test_fp8.round_rows(given[0]))
    comparison = accuracy.Comparison(runs, exact, rounded)
    print(f"{name}, {comparison}")
    assert comparison.passes()


def weights_of(folder, *flags):
    """What `inspect` says of them."""
    report = run("inspect", folder, "--device", "cpu", *flags)
    return report[report.index("weights  ") : report.index("KV cache")]


@pytest.mark.parametrize("name", [name for name in MODELS if "mla" not in name])
def test_dummy_weights_are_in_the_formats_of_the_real_ones(name, tmp_path):
    def leave_alone(_, config):
        module = LEFT_ALONE.removesuffix(".weight")
        config["quantization_config"] |= {
            "awq": {"modules_to_not_convert": ["1.self_attn.k_proj", "mlp.gate"]},
            "gptq": {"dynamic": {r"-:.*\.1\..*k_pr\w+$": {}}},
            "compressed-tensors": {"ignore": ["re:.*[1-9].self_attn.k_proj", "re:("]},
            "fp8": {"modules_to_not_convert": [module, "model.layers.*.linear_attn.in_proj_[ab]"]},
            "modelopt": {"ignore": [module.replace("self_attn", "*") + "*"]},
        }[config["quantization_config"]["quant_method"]]

    _, published = write_checkpoint(tmp_path, name, leave_alone)
    real = weights_of(published)
    assert real.split()[1].startswith(("INT", "NVFP4", "MXFP4", "fp8"))
    (published / "model.safetensors").unlink()
    assert weights_of(published, "--load-format", "dummy") == real
    with harness.Server(published, "--load-format", "dummy", *test_families.FLAGS) as server:
        reply = server.complete([1, 2, 3], max_tokens=4, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model", "backbone"])
def test_dummy_weights_are_left_alone_under_any_prefix(prefix, tmp_path):
    def leave_alone(_, config):
        config["quantization_config"]["ignore"] = [f"{prefix}.layers.1.self_attn.k_proj"]

    _, published = write_checkpoint(tmp_path, "nvfp4-experts", leave_alone)
    assert weights_of(published, "--load-format", "dummy") == weights_of(published)


@pytest.mark.parametrize("each_expert", [False, True])
def test_dummy_weights_follow_modelopts_list_of_layers(each_expert, tmp_path):
    def mix(tensors, config):
        first = "model.layers.0.self_attn.o_proj"
        tensors[f"{first}.weight"] = torch.ones(128, 128).to(torch.float8_e4m3fn)
        tensors[f"{first}.weight_scale"] = tensors.pop(f"{first}.weight_scale_2")
        modules = [key.rpartition(".")[0] for key in tensors if key.endswith("_scale_2")]
        names = modules if each_expert else [re.sub(r"(?<=experts).*", "", m) for m in modules]
        listed = {first: {"quant_algo": "FP8"}} | dict.fromkeys(names, {"quant_algo": "NVFP4"})
        config["quantization_config"] |= {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": listed,
        }

    _, published = write_checkpoint(tmp_path, "nvfp4-experts", mix)
    assert weights_of(published, "--load-format", "dummy") == weights_of(published)


def test_a_quantised_head_of_its_own_is_not_taken_for_the_embedding(tmp_path):
    def inspect(tied):
        def quantise_ends(tensors, config):
            config["tie_word_embeddings"] = tied
            shape = tensors["model.embed_tokens.weight"].shape
            for stem in ["model.embed_tokens", "lm_head"]:
                tensors.pop(f"{stem}.weight", None)
                tensors |= checkpoints.name_tensors(stem, MODELS["mxfp4"][0].draw(*shape))

        _, published = write_checkpoint(tmp_path / str(tied), "mxfp4", quantise_ends)
        return re.search(r"parameters +(\d+)", run("inspect", published, "--device", "cpu"))[1]

    assert inspect(tied=True) == inspect(tied=False)


def test_modelopt_may_describe_a_checkpoint_in_a_file_of_its_own(tmp_path):
    _, published = write_checkpoint(
        tmp_path, "nvfp4-experts", lambda _, config: config.pop("quantization_config")
    )
    assert "dtype U8" in run("inspect", published, status=1)
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (published / "hf_quant_config.json").write_text(json.dumps(own))
    assert "weights           NVFP4" in weights_of(published)


def test_a_quantised_checkpoint_is_not_quantised_again(tmp_path):
    _, published = write_checkpoint(tmp_path, "awq")
    assert "the model is in INT4" in run(
        "quantize", published, tmp_path / "m.gguf", "Q8_0", status=1
    )
    assert "already in INT4" in run("inspect", published, "--quantization", "fp8", status=1)


UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.1.mlp.experts.2.up_proj"


def change(name, how):
    return lambda tensors, _: tensors.update({name: how(tensors[name]).contiguous()})


def drop(name):
    return lambda tensors, _: tensors.pop(name)


GPTQ, ASYMMETRIC, NVFP4 = "gptq-desc-act", "w4a16-asymmetric-experts", "nvfp4-experts"
FAULTS = {
    f"{UP}.qweight is 32 x 128": ("awq", change(f"{UP}.qweight", lambda x: x.T)),
    "q_proj.qweight is quantised, but no quantization_config": (
        "awq",
        lambda _, config: config.pop("quantization_config"),
    ),
    f"{EXPERT}.weight: dtype must be U8": (NVFP4, change(f"{EXPERT}.weight", lambda x: x.char())),
    f"{UP}.qzeros is missing": ("awq", drop(f"{UP}.qzeros")),
    f"{UP}.scales is missing": ("awq", drop(f"{UP}.scales")),
    f"{UP}.scales is 1 x 255": ("awq", change(f"{UP}.scales", lambda x: x[:, 1:])),
    f"{UP}.scales holds a number that is no scale": (
        "awq",
        change(f"{UP}.scales", lambda x: x / 0),
    ),
    f"{UP}.qzeros is 3 x 32": (GPTQ, change(f"{UP}.qzeros", lambda x: x[1:])),
    f"{UP}.g_idx holds 4, but there are 4": (GPTQ, change(f"{UP}.g_idx", lambda x: x + 1)),
    f"{UP}.g_idx must be 128 numbers": (GPTQ, change(f"{UP}.g_idx", lambda x: x[1:])),
    f"{UP}.g_idx: dtype must be I32": (GPTQ, change(f"{UP}.g_idx", lambda x: x.long())),
    "must have the same g_idx": (GPTQ, change(f"{UP}.g_idx", lambda x: x.flip(0))),
    "each group must have a multiple of 32": (
        GPTQ,
        change(f"{UP}.g_idx", lambda x: torch.arange(128, dtype=torch.int32) % 3),
    ),
    f"{EXPERT}.weight_zero_point is missing": (ASYMMETRIC, drop(f"{EXPERT}.weight_zero_point")),
    f"{EXPERT}.weight_scale_2 holds -": (NVFP4, change(f"{EXPERT}.weight_scale_2", torch.neg)),
    f"{EXPERT}.weight_scale: dtype must be": (
        NVFP4,
        change(f"{EXPERT}.weight_scale", lambda x: x.half()),
    ),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_damaged_checkpoint_is_refused_in_words(words, tmp_path):
    _, published = write_checkpoint(tmp_path, *FAULTS[words])
    # Only loading reads the scales.
    command = ["serve", "--port", "0"] if "no scale" in words else ["inspect"]
    assert words in run(*command, published, "--device", "cpu", status=1)
