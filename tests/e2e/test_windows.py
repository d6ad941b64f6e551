"""Layers with a sliding window let go of the blocks that it has passed, and no reply changes."""

import json
import re

import pytest
from harness import DEVICE, Server, model_variant, pagoda

from tests.bench.make_model import Shapes, write_model

FLAGS = ["--threads", 1, "--block-size", 16, "--max-num-batched-tokens", 64, "--deterministic"]
SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    write_model(folder, Shapes(6, hidden=64, feed_forward=64, heads=4, kv_heads=2, vocabulary=512))
    return folder


def windowed(weights, folder, window, kinds):
    config = {"model_type": "mistral", "sliding_window": window, "layer_types": kinds}
    return model_variant(weights, folder, config=config)


def prompt(length, seed):
    return [(seed + i * i) % 500 for i in range(length)]


def replies(server, prompts, **fields):
    fields |= {"max_tokens": 60, "ignore_eos": True, "logprobs": 1, "seed": 1}
    reply = server.complete(prompts, **fields)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [choice["logprobs"] for choice in reply["choices"]], cached


@pytest.mark.parametrize("devices", [DEVICE, f"{DEVICE},{DEVICE}"])
@pytest.mark.parametrize("kinds", [[SLIDING, SLIDING, FULL] * 2, [SLIDING] * 6])
def test_a_pool_smaller_than_a_sequence_gives_the_replies_of_one_that_keeps_all(
    weights, tmp_path, kinds, devices
):
    model = windowed(weights, tmp_path, 40, kinds)
    prompts = [prompt(length, length) for length in (700, 30, 333, 90, 41, 120, *range(1, 13))]
    # A server that may shift keeps every block.
    flags = [*FLAGS, "--max-model-len", 800]
    with Server(model, *flags, "--context-shift", "--kv-cache-tokens", 4096) as server:
        expected, _ = replies(server, prompts)
        choices, _ = replies(server, prompts[2], n=3)
    with Server(model, *flags, "--kv-cache-tokens", 416, device=devices) as server:
        assert replies(server, prompts)[0] == expected
        assert server.metric("vllm:num_preemptions_total") > 0
        assert replies(server, prompts[2], n=3)[0] == choices
        assert replies(server, prompts[5])[0] == expected[5:6]
        assert replies(server, prompts[5]) == (expected[5:6], 112)
        server.wait_until_idle()


def test_a_window_in_five_layers_of_six_holds_four_times_the_long_sequences(weights, tmp_path):
    model = windowed(weights, tmp_path, 1024, [SLIDING] * 5 + [FULL])
    flags = ["--kv-cache-tokens", 8 * 32768, "--max-model-len", 32768, "--device", DEVICE]
    report = pagoda("inspect", model, *flags).stdout
    assert f"a KV cache of {8 * 32768} tokens" in report
    assert int(re.search(r"with its windows +(\d+) sequences", report)[1]) >= 4 * 8
    assert "windows" not in pagoda("inspect", weights, *flags).stdout


def small_full_layers(folder, window):
    """As in Gemma 4, a full layer keeps half as much of a token as a window layer does."""
    config = {"model_type": "gemma4_text", "num_hidden_layers": 12, "sliding_window": window}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config |= {"num_key_value_heads": 4, "head_dim": 16, "hidden_size_per_layer_input": 0}
    config |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 512}))
    return [folder, "--load-format", "dummy"]


def test_two_small_layers_share_a_page(weights, tmp_path):
    model = small_full_layers(model_variant(weights, tmp_path, config={}), 16)
    flags = ["--kv-cache-tokens", 32768, "--max-model-len", 32768, "--device", DEVICE, *FLAGS]
    report = pagoda("inspect", *model, *flags).stdout
    # The pool has 11 pages a token, and behind the window a token takes one.
    assert "with its windows  10 sequences" in report

    prompts = [prompt(length, length) for length in (300, 30, 90)]
    flags = [*FLAGS, "--max-model-len", 400, "--kv-cache-tokens", 1024]
    with Server(*model, *flags, "--context-shift") as server:  # Each layer has its own pages.
        expected = replies(server, prompts)[0], replies(server, prompts[2], n=3)[0]
    with Server(*model, *flags) as server:
        assert (replies(server, prompts)[0], replies(server, prompts[2], n=3)[0]) == expected
