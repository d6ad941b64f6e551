"""Keeps every thread of the server at work at once, for the sanitizers to watch."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from harness import Server

CLIENTS, TURNS, OUTPUT_TOKENS = 12, 8, 40


def take_turns(server, seed):
    chance = random.Random(seed)
    for turn in range(seed, seed + TURNS):
        body = {
            "prompt": [7] * 40 + chance.choices(range(256), k=chance.randrange(60)),
            "max_tokens": OUTPUT_TOKENS,
            "ignore_eos": True,
            "temperature": chance.choice([0, 1]),
            "logprobs": chance.choice([None, 2]),
        }
        if turn % 4 == 0:
            usage = server.post("/v1/completions", body)["usage"]
            assert usage["completion_tokens"] == OUTPUT_TOKENS
        elif turn % 4 == 1:
            assert list(server.stream("/v1/completions", body))[-1] == "[DONE]"
        elif turn % 4 == 2:
            with closing(server.stream("/v1/completions", body)) as events:
                next(events)
        else:
            server.send("POST", "/v1/completions", body).close()
            assert server.post("/tokenize", {"prompt": " a b"})["count"] == 2
            server.metric("vllm:num_requests_running")


def test_whole_streamed_and_abandoned_requests_share_a_small_pool(random_model):
    flags = ["--kv-cache-tokens", 256, "--max-num-batched-tokens", 64, "--threads", 2]
    with Server(random_model, *flags) as server, ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(take_turns, [server] * CLIENTS, range(CLIENTS)))
        server.wait_until_idle()
        assert server.metric("vllm:generation_tokens_total") >= CLIENTS * TURNS * OUTPUT_TOKENS / 2
