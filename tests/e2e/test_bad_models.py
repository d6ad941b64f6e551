"""A damaged model ends the program with a message that names the cause, and never by a signal.
tests/unit/load has the many kinds of damage; here a few take the whole way out."""

import json
import shutil

import harness
import pytest
from operator_files import run
from safetensors.torch import load_file, save_file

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
    "quantization_config": configure(quantization_config={"quant_method": "hqq"}),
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

    flags = ["--device", harness.DEVICE, "--port", harness.free_port()]
    for command in [["serve", tmp_path, *flags], ["inspect", tmp_path]]:
        assert words in run(*command, status=1)


def test_a_request_whose_logits_are_nan_fails_alone(random_model, tmp_path):
    model = shutil.copytree(random_model, tmp_path / "model")
    weights = load_file(random_model / WEIGHTS)
    weights["model.embed_tokens.weight"][7, 3] = float("nan")
    save_file(weights, model / WEIGHTS)
    path = "/v1/completions"
    with harness.Server(model, "--kv-cache-tokens", 64, "--block-size", 16) as server:
        sound = {"prompt": [5] * 40, "max_tokens": 8, "temperature": 0, "logit_bias": {7: -100}}
        expected = server.post(path, sound)["choices"]
        for fields in (
            {"n": 2},
            {"echo": True, "logprobs": 1, "max_tokens": 0},
            {"structured_outputs": {"regex": "[a-z]+"}, "min_tokens": 2},
        ):
            reply = server.request("POST", path, {"prompt": [6] * 40 + [7, 6]} | fields)
            assert reply.error(500)["code"] == "nan_logits"
        token, failure, done = server.stream(path, {"prompt": [5], "logit_bias": {7: 100}})
        assert token["choices"] and failure["error"]["code"] == "nan_logits" and done == "[DONE]"
        assert server.post(path, sound)["choices"] == expected
        server.wait_until_idle()
