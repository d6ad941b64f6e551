"""Models that take KV memory from one another, and weights that leave the card and return."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import DEVICE, Server
from test_catalog import COMPLETIONS, ModelsFile

from tests.bench import weightless

NARROW = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 512}
# Their KV is large, so that the pool has several slabs, and its pages are of unlike sizes.
SHAPES = {
    "wide": {"num_hidden_layers": 8, "num_attention_heads": 8, "head_dim": 128},
    "odd": {"num_hidden_layers": 7, "num_attention_heads": 5, "head_dim": 136},
}
SCALE = 1 if DEVICE == "cpu" else 16  # A card's slabs are larger.
FLAGS = ["--load-format", "dummy", "--deterministic", "--threads", 1, "--block-size", 16]
FLAGS += ["--kv-cache-dtype", "float32", "--kv-cache-tokens", 1536 * SCALE, "--max-num-seqs", 16]
REQUESTS = 24


def models_file(folder):
    entries = []
    for name, shapes in SHAPES.items():
        heads = {"num_key_value_heads": shapes["num_attention_heads"]}
        model = weightless.write(folder / name, "llama-8b", **NARROW, **shapes, **heads)
        entries.append({"name": name, "model": model, "max_model_len": 512 * SCALE})
    return ModelsFile(folder, *entries)


def logprobs(server, name, text):
    draws = random.Random(text)
    prompt = draws.choices(range(500), k=draws.randrange(40, 160) * SCALE)
    request = {"model": name, "prompt": prompt, "max_tokens": draws.randrange(4, 24)}
    reply = server.post(
        COMPLETIONS, request | {"temperature": 0, "logprobs": 0, "ignore_eos": True}
    )
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def assert_alike_alone_and_mixed(server):
    calls = [(name, text) for name in SHAPES for text in range(REQUESTS)]
    alone = {call: logprobs(server, *call) for call in calls}
    random.Random(0).shuffle(calls)
    with ThreadPoolExecutor(REQUESTS) as pool:
        mixed = list(pool.map(lambda call: logprobs(server, *call), calls))
    assert mixed == [alone[call] for call in calls]


def test_blocks_that_move_to_free_a_slab_keep_their_contents(tmp_path):
    with Server(f"--models={models_file(tmp_path).path}", *FLAGS) as server:
        assert_alike_alone_and_mixed(server)


@pytest.mark.skipif(DEVICE == "cpu", reason="only a card's weights move")
def test_weights_that_return_give_the_same_results(tmp_path):
    flags = [*FLAGS, "--gpu-memory-utilization", 0.001]
    with Server(f"--models={models_file(tmp_path).path}", *flags) as server:
        assert_alike_alone_and_mixed(server)
        assert server.metric("pagoda_model_swaps_total") >= 3
