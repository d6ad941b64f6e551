"""GGUF files against transformers, on the same weights, which the `gguf` package unpacks."""

import copy
import dataclasses
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accuracy
import gguf
import gguf_files
import harness
import numpy as np
import pytest
import test_families
import test_timed_shapes
import torch
import transformers
from gguf_files import Contents, Format

from tests.bench.make_model import Shapes, write_gguf

ON_CPU = harness.DEVICE == "cpu"
CPU_ACTIVATION_BLOCK = 32
GIVEN_SHAPED_FILE = os.environ.get("PAGODA_TEST_SHAPED_GGUF")

PROMPTS = test_families.PROMPTS[1:3]
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8}
# For each of test_families' cases, the formats of a plain file and of a quantised one.
CASES = {
    "llama": (Format.F32, "Q2_K"),
    "llama-biases-head-40": (Format.BF16, "Q8_0"),
    "llama3-tied": (Format.BF16, "Q4_K_M"),
    "llama-linear-old-config": (Format.F16, None),
    "llama-yarn-old-config": (Format.BF16, None),
    "mistral-head-80": (Format.BF16, "Q4_0"),
    "qwen2-old-config": (Format.BF16, "Q5_K_M"),
    "qwen3": (Format.BF16, "Q3_K_M"),
    "granite": (Format.BF16, "Q6_K"),
}


def unpacked_model(contents, config):
    """A transformers model in float32, with the file's weights."""
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)
    gguf_name = gguf_files.name_map(config)

    def unpack(name):
        values = gguf_files.reorder(
            config, name, contents.unpack(gguf_name(name)), interleave=False
        )
        return name, torch.tensor(values, device=harness.TORCH_DEVICE)

    with ThreadPoolExecutor() as pool:
        weights = dict(pool.map(unpack, dict(empty.named_parameters())))
    model = type(empty).from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32
    )
    return model.to(harness.TORCH_DEVICE)


def round_to_8_bits(_, inputs):
    blocks = inputs[0].unflatten(-1, (-1, CPU_ACTIVATION_BLOCK))
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(-2)


def with_rounding(model):
    """A copy that rounds activations as the device does for a quantised product."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and ON_CPU:
            module.register_forward_pre_hook(round_to_8_bits)
    if not ON_CPU:
        # Not the buffers: RoPE's frequencies stay in float32, as when transformers loads in bf16.
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    return model


def check_file(path, vocabulary, exact, rounded):
    with accuracy.Server(path, *test_families.FLAGS, vocabulary=vocabulary) as server:
        decoded = server.decode(PROMPTS, test_families.OUTPUT_TOKENS, temperature=1)
        scored = server.score(PROMPTS)
    for kind, runs in {"prompts": scored, "decoded": decoded}.items():
        comparison = accuracy.Comparison(runs, exact, rounded)
        print(f"{path.name}, {kind}: error {comparison.ours}, transformers' {comparison.bfloat16}")
        assert comparison.passes()


# test_registry.py has the other families' plain files.
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("llama")])
def test_plain_files_are_within_twice_the_bfloat16_error(name, tmp_path):
    test_families.write_model(tmp_path, test_families.CASES[name])
    exact, rounded = (accuracy.load(tmp_path, dtype) for dtype in [torch.float32, torch.bfloat16])
    metadata, tensors = gguf_files.convert(exact, tmp_path, CASES[name][0])
    theirs = Contents(gguf_files.write(tmp_path / "theirs.gguf", metadata, tensors))
    check_file(tmp_path / "theirs.gguf", theirs.vocabulary(), exact, rounded)

    # What `pagoda quantize` writes says all that the package's file does.
    ours = Contents(gguf_files.quantize(tmp_path, tmp_path / "ours.gguf", CASES[name][0].name))
    assert {key: ours.metadata.get(key) for key in theirs.metadata} == theirs.metadata
    assert ours.formats() == theirs.formats()
    for tensor in theirs.tensors:
        np.testing.assert_allclose(ours.unpack(tensor), theirs.unpack(tensor), rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1]])
def test_quantized_files_are_within_twice_the_rounding_error(name, tmp_path):
    case, kind = test_families.CASES[name], CASES[name][1]
    config = case.config | WHOLE_BLOCKS | {"head_dim": 64}
    test_families.write_model(tmp_path, dataclasses.replace(case, config=config))
    path = gguf_files.quantize(tmp_path, tmp_path / f"{name}-{kind}.gguf", kind)
    contents = Contents(path)
    assert contents.formats()["blk.0.attn_q.weight"] == kind.removesuffix("_M")
    exact = unpacked_model(contents, transformers.AutoConfig.from_pretrained(tmp_path))
    check_file(path, contents.vocabulary(), exact, with_rounding(exact))


def random_lattice(kind, rows, inputs, random):
    """No package writes these formats, but any bits are a block, once its scale is a number."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(rows * inputs // size, block_bytes), dtype=np.uint8)
    blocks.view(np.float16)[:, 0] = 1
    blocks.view(np.float16)[:, 0] = inputs**-0.5 / gguf.dequantize(blocks, kind).std(1)
    return blocks.reshape(rows, -1)


def test_a_mix_of_lattices_is_within_twice_the_rounding_error(tmp_path):
    shapes = WHOLE_BLOCKS | {"num_hidden_layers": 2}
    test_families.write_model(tmp_path, test_families.Case(config=shapes))
    model = accuracy.load(tmp_path, torch.float32)
    metadata, tensors = gguf_files.convert(model, tmp_path, Format.F32)
    kinds = [kind for kind in Format if kind.name.startswith(("IQ2", "IQ3"))]
    matrices = [name for name in tensors if isinstance(tensors[name], tuple)]
    random = np.random.default_rng(1)
    for name, kind in zip(matrices, itertools.cycle(kinds)):
        tensors[name] = (kind, random_lattice(kind, *tensors[name][1].shape, random))
    path = gguf_files.write(tmp_path / "mix.gguf", metadata, tensors)
    exact = unpacked_model(Contents(path), model.config)
    check_file(path, Contents(path).vocabulary(), exact, with_rounding(exact))
    # The CPU unfolds them.
    report = harness.pagoda("inspect", path, "--device", "cpu").stdout
    assert 1.3 < float(re.search(r"unpacked to (\S+) times", report)[1]) < 3


def test_q4_k_m_at_the_timed_shapes(tmp_path):
    """The CPU has a narrower model, and only the fewest streams."""
    shapes = Shapes(2, 256, 512, heads=2, kv_heads=1, vocabulary=999) if ON_CPU else Shapes(4)
    workloads = list(test_timed_shapes.PROMPT_LENGTHS.items())[: 2 if ON_CPU else None]
    path = tmp_path / "Q4_K_M.gguf"
    if GIVEN_SHAPED_FILE:
        shapes, path = Shapes(4), Path(GIVEN_SHAPED_FILE)
    else:
        write_gguf(path, shapes, quantized=True)
    contents = Contents(path)
    assert set(contents.formats().values()) == {"F32", "Q4_K", "Q6_K"}
    exact = unpacked_model(contents, transformers.LlamaConfig(**shapes.config()))
    rounded = with_rounding(exact)

    faults = []
    flags = ["--kv-cache-tokens", 4096 if ON_CPU else 200_000]
    with accuracy.Server(path, *flags, vocabulary=contents.vocabulary()) as server:
        for seed, (name, lengths) in enumerate(workloads):
            prompts = accuracy.random_prompts(lengths, shapes.vocabulary, seed)
            runs, steps = test_timed_shapes.decode_together(server, prompts)
            comparison = accuracy.Comparison(runs, exact, rounded)
            print(f"{name}: error {comparison.ours}, transformers' {comparison.bfloat16}")
            if not comparison.passes() or steps > test_timed_shapes.MOST_STEPS:
                faults.append(f"{name}: too large an error, or too many steps ({steps:.0f})")
    del exact, rounded
    torch.cuda.empty_cache()  # Later servers need the memory.
    (tmp_path / "Q4_K_M.gguf").unlink(missing_ok=True)
    assert not faults
