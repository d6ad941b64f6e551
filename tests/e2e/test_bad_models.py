"""A damaged model ends the program with a message that names the cause, and never by a signal.
tests/unit/load has the many kinds of damage; here a few take the whole way out."""

import json
import subprocess

import harness
import pytest

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def configure(**changes):
    return lambda source: {
        "config.json": json.loads((source / "config.json").read_text()) | changes
    }


def cut_weights(length):
    def damage(source):
        with open(source / WEIGHTS, "rb") as file:
            return {WEIGHTS: file.read(length)}

    return damage


def shard(name):
    return lambda source: {WEIGHTS: None, INDEX: {"weight_map": {"model.norm.weight": name}}}


# What the message must say, and the files that replace the real model's. None removes one.
FAULTS = {
    "num_attention_heads must be": configure(num_attention_heads=0),
    "num_hidden_layers must be": configure(num_hidden_layers=10**9),
    "hidden_size must be": configure(hidden_size=2**32 + 576),
    "intermediate_size must be": configure(intermediate_size=2**63 - 1),
    "model.embed_tokens.weight is 49152 x 576": configure(vocab_size=50000),
    "quantization_config": configure(quantization_config={"quant_method": "gptq"}),
    "cut short within the header": cut_weights(100),
    "the file may be cut short": cut_weights(1 << 20),
    "the header's length": lambda source: {WEIGHTS: b"\xff" * 64},
    "model-00002-of-00002.safetensors: No such file": shard("model-00002-of-00002.safetensors"),
    "must name a file in the model's folder": shard("../model.safetensors"),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_bad_model_is_refused_in_words(words, real_model, tmp_path):
    replacements = FAULTS[words](real_model)
    for path in real_model.iterdir():
        if path.name not in replacements:
            (tmp_path / path.name).symlink_to(path.resolve())
    for name, content in replacements.items():
        if content is not None:
            is_raw = isinstance(content, bytes)
            (tmp_path / name).write_bytes(content if is_raw else json.dumps(content).encode())

    flags = ["--device", harness.DEVICE, "--port", str(harness.free_port())]
    for command in [["serve", tmp_path, *flags], ["inspect", tmp_path]]:
        result = subprocess.run(
            [harness.PAGODA, *command], capture_output=True, text=True, timeout=harness.PATIENCE
        )
        assert result.returncode > 0, result.stderr
        assert words in result.stderr
