"""YaRN's scale in a GGUF file, which has been written in three ways."""

import math
from pathlib import Path

import accuracy
import gguf_files
import harness
import numpy as np
import pytest
import test_families
import torch
import transformers
from gguf_files import Contents
from test_families import STRETCH, Case, rope
from test_gguf_accuracy import unpacked_model

# `pagoda quantize FOLDER yarn.gguf BF16` of release 6b10b33 wrote it, from a random Llama of this
# configuration.
RELEASED = Path(__file__).parent / "first_release" / "yarn.gguf"
RELEASED_CONFIG = test_families.SHAPES | {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "tie_word_embeddings": True,
    **rope("yarn", attention_factor=1.7, **STRETCH),
}
USUAL_SCALE = 1 + 0.1 * math.log(STRETCH["factor"])


def assert_means(path, exact):
    """The file gives the logprobs of `exact`, and would not with a scale that is a tenth off."""
    vocabulary = Contents(path).vocabulary()
    with accuracy.Server(path, *test_families.FLAGS, vocabulary=vocabulary) as server:
        runs = server.score(test_families.PROMPTS[2:3])
    rounded = type(exact).from_pretrained(
        None, config=exact.config, state_dict=exact.state_dict(), dtype=torch.bfloat16
    )
    comparison = accuracy.Comparison(runs, exact, rounded.to(harness.TORCH_DEVICE))
    assert comparison.passes(), comparison
    scale = exact.model.rotary_emb.attention_scaling
    exact.model.rotary_emb.attention_scaling = 1.1 * scale
    assert not comparison.against(exact).within_twice(comparison.bfloat16)
    exact.model.rotary_emb.attention_scaling = scale


def scale_in_llama_cpp(path):
    """It reads these entries of YaRN's, and none whose name begins with yarn_."""
    metadata = Contents(path).metadata
    prefix = metadata["general.architecture"] + ".rope.scaling."
    usual = USUAL_SCALE if metadata.get(prefix + "type") == "yarn" else 1
    return usual * metadata.get(prefix + "attn_factor", 1)


def test_a_file_of_the_first_release_keeps_its_meaning(tmp_path):
    contents = Contents(RELEASED)
    assert contents.metadata["llama.rope.scaling.yarn_attn_factor"] == pytest.approx(1.7)
    exact = unpacked_model(contents, transformers.LlamaConfig(**RELEASED_CONFIG))
    assert_means(RELEASED, exact)
    again = gguf_files.quantize(RELEASED, tmp_path / "again.gguf", "BF16")
    assert_means(again, exact)
    assert scale_in_llama_cpp(again) == pytest.approx(1.7)


@pytest.mark.parametrize(
    ("options", "entries"),
    [
        ({}, {"yarn_attn_factor": 0.6, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0}),
        ({"attention_factor": 0.6 * USUAL_SCALE}, {"attn_factor": 0.6}),
    ],
)
def test_another_programs_file_means_what_it_does_to_llama_cpp(tmp_path, options, entries):
    test_families.write_model(tmp_path, Case(config=rope("yarn", **STRETCH, **options)))
    exact = accuracy.load(tmp_path, torch.float32)
    metadata, tensors = gguf_files.convert(exact, tmp_path)
    metadata |= {f"llama.rope.scaling.{key}": value for key, value in entries.items()}
    path = gguf_files.write(tmp_path / "theirs.gguf", metadata, tensors)
    assert_means(path, exact)
    assert_means(gguf_files.quantize(path, tmp_path / "again.gguf", "BF16"), exact)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("qwen3", {"attention_factor": 1.5}),
        ("llama", {"truncate": False, **test_families.YARN_OPTIONS}),
    ],
)
def test_what_quantize_writes_means_the_same_to_both(tmp_path, family, options):
    test_families.write_model(tmp_path, Case(family, rope("yarn", **STRETCH, **options)))
    exact = accuracy.load(tmp_path, torch.float32)
    path = gguf_files.quantize(tmp_path, tmp_path / "ours.gguf", "BF16")
    assert_means(path, exact)
    contents, rotation = Contents(path), exact.model.rotary_emb
    assert not [key for key in contents.metadata if ".yarn_" in key]
    assert scale_in_llama_cpp(path) == pytest.approx(rotation.attention_scaling)
    if "beta_fast" in options:
        frequencies = 10000.0 ** -np.arange(0, 1, 1 / 32) / contents.unpack("rope_freqs.weight")
        np.testing.assert_allclose(frequencies, rotation.inv_freq.cpu(), rtol=1e-5)
