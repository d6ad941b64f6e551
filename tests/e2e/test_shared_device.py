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
FLAGS = ["--load-format", "dummy", "--deterministic", "--threads", 1, "--block-size", 16]
FLAGS += ["--kv-cache-dtype", "float32", "--max-num-seqs", 16]
REQUESTS = 24


def serve(folder, scale, *flags, device=DEVICE):
    entries = []
    for name, shapes in SHAPES.items():
        heads = {"num_key_value_heads": shapes["num_attention_heads"]}
        model = weightless.write(folder / name, "llama-8b", **NARROW, **shapes, **heads)
        entries.append({"name": name, "model": model, "max_model_len": 512 * scale})
    file = ModelsFile(folder, *entries)
    pool = ["--kv-cache-tokens", 1536 * scale]
    return Server(f"--models={file.path}", *FLAGS, *pool, *flags, device=device)


def logprobs(server, scale, name, text):
    draws = random.Random(text)
    prompt = draws.choices(range(500), k=draws.randrange(40, 160) * scale)
    request = {"model": name, "prompt": prompt, "max_tokens": draws.randrange(4, 24)}
    reply = server.post(
        COMPLETIONS, request | {"temperature": 0, "logprobs": 0, "ignore_eos": True}
    )
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def assert_alike_alone_and_mixed(server, scale):
    calls = [(name, text) for name in SHAPES for text in range(REQUESTS)]
    alone = {call: logprobs(server, scale, *call) for call in calls}
    random.Random(0).shuffle(calls)
    with ThreadPoolExecutor(REQUESTS) as pool:
        mixed = list(pool.map(lambda call: logprobs(server, scale, *call), calls))
    assert mixed == [alone[call] for call in calls]


@pytest.mark.parametrize("stages", [1, 2])
def test_blocks_that_move_to_free_a_slab_keep_their_contents(tmp_path, stages):
    scale = 1 if DEVICE == "cpu" else 16  # A card's slabs are larger.
    with serve(tmp_path, scale, device=",".join([DEVICE] * stages)) as server:
        assert_alike_alone_and_mixed(server, scale)


@pytest.mark.skipif(DEVICE == "cpu", reason="only a card's weights move")
def test_weights_that_return_give_the_same_results(tmp_path):
    with serve(tmp_path, 1, "--gpu-memory-utilization", 0.001) as server:
        assert_alike_alone_and_mixed(server, 1)
        assert server.metric("pagoda_model_swaps_total") >= 3
