"""The quantised formats, against the `gguf` package."""

import subprocess

import gguf
import harness
import numpy as np
import pytest

FORMATS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ4_NL IQ4_XS".split()
READ_ONLY = "MXFP4 IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split()
# The package knows Q8_K's size, but cannot unpack it.
Q8_K = np.dtype([("scale", "<f4"), ("levels", "i1", 256), ("sums", "<i2", 16)])


def convert(action, name, array):
    command = [harness.BUILD / "driver-format", action, name]
    return subprocess.run(command, input=array.tobytes(), capture_output=True, check=True).stdout


def unpacked(name, packed):
    """`packed` is [block][byte]."""
    with np.errstate(all="ignore"):
        if name == "Q8_K":
            blocks = packed.view(Q8_K)[:, 0]
            return blocks["scale"][:, None] * blocks["levels"]
        return gguf.dequantize(packed, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", FORMATS + READ_ONLY)
def test_any_bytes_unpack_exactly(name):
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    packed = np.random.default_rng(1).integers(0, 256, (2000, block_bytes), np.uint8)
    found = np.frombuffer(convert("unpack", name, packed), np.float32).reshape(-1, size)
    assert np.isfinite(found).mean() > 0.9
    np.testing.assert_array_equal(found, unpacked(name, packed))


def packed_blocks(name, weights):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0]
    packed = convert("pack", name, weights.astype(np.float32))
    return np.frombuffer(packed, np.uint8).reshape(weights.size // size, -1)


def relative_error(name, weights):
    found = unpacked(name, packed_blocks(name, weights)).ravel()
    return np.linalg.norm(found - weights) / np.linalg.norm(weights)


# What llama.cpp's quantiser gives on normally distributed weights. It writes no Q8_K.
PEER_ERRORS = {
    "Q4_0": 0.0861,
    "Q4_1": 0.0783,
    "Q5_0": 0.0428,
    "Q5_1": 0.0379,
    "Q8_0": 0.00536,
    "Q2_K": 0.297,
    "Q3_K": 0.151,
    "Q4_K": 0.0715,
    "Q5_K": 0.0362,
    "Q6_K": 0.0178,
    "IQ4_NL": 0.0762,
    "IQ4_XS": 0.0768,
}


@pytest.mark.parametrize("name", PEER_ERRORS)
@pytest.mark.parametrize("deviation", [0.02, 50])
def test_packing_loses_no_more_than_the_peer(name, deviation):
    weights = np.random.default_rng(2).normal(0, deviation, 1 << 16)
    assert relative_error(name, weights) <= PEER_ERRORS[name]


@pytest.mark.parametrize("name", FORMATS)
def test_odd_blocks_pack_well(name):
    blocks = {
        "constant": np.full(256, 0.3),
        "negative constant": np.full(256, -0.3),
        "lone weight": np.eye(256)[70],
        "lone negative weight": -np.eye(256)[255],
        "two values": np.tile([0.0, 0.5], 128),
    }
    # IQ4's level nearest to zero is 1 of 127, which 31 zeros beside a lone weight must take.
    bound = 31**0.5 / 127 if name.startswith("IQ4") else 0.02
    for kind, weights in blocks.items():
        assert relative_error(name, weights) < bound * 1.01, kind
    assert not unpacked(name, packed_blocks(name, np.zeros(256))).any()
    for extreme in (1e-42, 1e-12, 1e12, 3e38):
        weights = extreme * np.linspace(-1, 1, 256)
        assert relative_error(name, weights) < 1.001, extreme


def test_q8_k_carries_the_sums_that_other_readers_use():
    weights = np.random.default_rng(3).normal(0, 1, 1 << 14)
    assert relative_error("Q8_K", weights) < 0.007
    blocks = packed_blocks("Q8_K", weights).view(Q8_K)[:, 0]
    np.testing.assert_array_equal(blocks["sums"], blocks["levels"].reshape(-1, 16, 16).sum(-1))
