"""With --deterministic, a seeded request gets one result whatever goes on around it."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import harness
import pytest

from tests.bench.make_model import Shapes, write_gguf

ON_GPU = harness.DEVICE != "cpu"
# A GPU chooses its kernels by the matrices' shapes, so it gets those of a real model.
SHAPES = (
    Shapes(layers=2, vocabulary=32000)
    if ON_GPU
    else Shapes(layers=2, hidden=256, feed_forward=256, heads=4, kv_heads=2, vocabulary=512)
)
PROMPT_TOKENS, OUTPUT_TOKENS = (1100, 100) if ON_GPU else (90, 40)
LENGTH = PROMPT_TOKENS + OUTPUT_TOKENS
CLIENTS = 12
ORDINARY_TOKENS = range(256, SHAPES.vocabulary - 2)
REQUEST = {
    "prompt": random.Random(0).choices(ORDINARY_TOKENS, k=PROMPT_TOKENS),
    "max_tokens": OUTPUT_TOKENS,
    "ignore_eos": True,
    "seed": 7,
    "temperature": 1,
    "top_p": 0.95,
    "logprobs": 2,
    "priority": 1,  # So it is the one to be preempted.
}
# Runs, rows in a step, and tokens in the pool.
SERVERS = [(60, 8192, 100 * LENGTH), (70, 200, 3 * LENGTH), (70, 37, 3 * LENGTH // 2)]


@pytest.fixture(scope="module", params=["bf16", "Q4_K_M"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("determinism") / "model.gguf"
    write_gguf(path, SHAPES, quantized=request.param != "bf16")
    yield path
    path.unlink()


def send_neighbours(server, chance):
    """Some begin as the request does, so its first blocks may have been computed for them."""
    shared = REQUEST["prompt"][: chance.choice([0, chance.randrange(PROMPT_TOKENS // 2)])]
    prompts = [
        shared + chance.choices(ORDINARY_TOKENS, k=chance.randint(1, PROMPT_TOKENS // 4))
        for _ in range(chance.randint(1, 5))
    ]
    body = {
        "prompt": prompts,
        "max_tokens": chance.randint(1, OUTPUT_TOKENS),
        "ignore_eos": True,
        "temperature": chance.choice([0, 1]),
        "cache_salt": str(chance.randrange(4)),
    }
    return server.send("POST", "/v1/completions", body)


def run_among_neighbours(server, seed):
    chance = random.Random(seed)
    neighbours = send_neighbours(server, chance)
    reply = server.post("/v1/completions", REQUEST | {"cache_salt": str(chance.randrange(8))})
    neighbours.close()  # Those that are still running are cancelled.
    return reply


def run_server(model, runs, rows, pool, *flags):
    """Gives the replies, of which the first ran alone."""
    sizes = ["--max-num-batched-tokens", rows, "--kv-cache-tokens", pool, "--block-size", 16]
    with (
        harness.Server(model, *sizes, *flags) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        replies = [server.post("/v1/completions", REQUEST)]
        replies += clients.map(run_among_neighbours, [server] * runs, range(rows, rows + runs))
        return replies


def run_preempted(model, *flags):
    """Among neighbours a preemption is up to chance. Here the request is the later of two that
    start together, in a pool that holds both prompts but not both replies."""
    sizes = ["--kv-cache-tokens", 2 * PROMPT_TOKENS + 64, "--block-size", 16]
    prompts = [REQUEST["prompt"][::-1], REQUEST["prompt"]]
    with harness.Server(model, *sizes, *flags) as server:
        reply = server.post("/v1/completions", REQUEST | {"prompt": prompts})
        assert server.metric("vllm:num_preemptions_total") > 0
    return reply | {"choices": [reply["choices"][1] | {"index": 0}]}


def count_results(replies):
    """A logprob is printed with all the digits of its float32."""
    return Counter(json.dumps(reply["choices"]) for reply in replies)


def test_200_runs_give_one_result(model):
    replies = [run_preempted(model, "--deterministic")]
    for sizes in SERVERS:
        replies += run_server(model, *sizes, "--deterministic")
    assert list(count_results(replies).values()) == [1 + 200 + len(SERVERS)]
    assert len(set(replies[0]["choices"][0]["logprobs"]["tokens"])) > OUTPUT_TOKENS / 2
    cached = {reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies}
    assert 0 in cached and len(cached) > 2


def test_without_the_flag_only_a_gpu_varies(model):
    replies = run_server(model, 24, *SERVERS[1][1:])
    assert (len(count_results(replies)) > 1) == ON_GPU
