"""Keeps every thread of the server at work at once, for the sanitizers to watch."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from harness import Server
from operator_files import Files, tenant

CLIENTS, TURNS, OUTPUT_TOKENS = 12, 8, 40
TENANTS = ["ann", "bob", "root"]


def take_turns(server, seed):
    chance = random.Random(seed)
    key = TENANTS[seed % len(TENANTS)]
    for turn in range(seed, seed + TURNS):
        body = {
            "prompt": [7] * 40 + chance.choices(range(256), k=chance.randrange(60)),
            "max_tokens": OUTPUT_TOKENS,
            "ignore_eos": True,
            "temperature": chance.choice([0, 1]),
            "logprobs": chance.choice([None, 2]),
            "logit_bias": chance.choice([None, {9: 2}]),
            "structured_outputs": chance.choice([None, {"regex": f"[a-z ]{{{turn},}}"}]),
        }
        if turn % 4 == 0:
            usage = server.post("/v1/completions", body, key=key)["usage"]
            assert usage["completion_tokens"] == OUTPUT_TOKENS
        elif turn % 4 == 1:
            assert list(server.stream("/v1/completions", body, key=key))[-1] == "[DONE]"
            assert server.get("/v1/usage", key=key)["data"]
        elif turn % 4 == 2:
            with closing(server.stream("/v1/completions", body, key=key)) as events:
                next(events)
        else:
            server.send("POST", "/v1/completions", body, key=key).close()
            server.process.send_signal(signal.SIGHUP)
            assert server.post("/tokenize", {"prompt": " a b"})["count"] == 2
            server.metric("vllm:num_requests_running")


def test_whole_streamed_and_abandoned_requests_share_a_small_pool(random_model, tmp_path):
    files = Files(tmp_path, tenant("ann", weight=2), tenant("bob", tokens_per_day=10**9))
    flags = ["--kv-cache-tokens", 256, "--max-num-batched-tokens", 64, "--threads", 2]
    with (
        Server(random_model, *files.flags, *flags, key="root") as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        list(clients.map(take_turns, [server] * CLIENTS, range(CLIENTS)))
        server.wait_until_idle()
        assert server.metric("vllm:generation_tokens_total") >= CLIENTS * TURNS * OUTPUT_TOKENS / 2
