"""The quantised formats, against the `gguf` package."""

import subprocess

import gguf
import harness
import numpy as np
import pytest

FORMATS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ4_NL IQ4_XS".split()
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


@pytest.mark.parametrize("name", FORMATS)
def test_any_bytes_unpack_exactly(name):
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    packed = np.random.default_rng(1).integers(0, 256, (2000, block_bytes), np.uint8)
    found = np.frombuffer(convert("unpack", name, packed), np.float32).reshape(-1, size)
    assert np.isfinite(found).mean() > 0.9
    np.testing.assert_array_equal(found, unpacked(name, packed))
