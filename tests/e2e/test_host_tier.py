"""What the pool has evicted comes back from the host with the same bits."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import DEVICE, Server, pagoda, wait_until
from test_shared_device import assert_alike_alone_and_mixed, serve

from tests.bench import weightless

SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 4}
WINDOWS = {"model_type": "gemma3_text", "hidden_act": "gelu_pytorch_tanh", "sliding_window": 32}
WINDOWS |= {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "head_dim": 64}
STATE = {"layer_types": ["linear_attention", "full_attention"] * 2, "quantization_config": None}
STATE |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8, "head_dim": 64}
# The first one's pages straddle the tier's units.
MODELS = {
    "plain": ("llama-8b", {"head_dim": 136, "num_hidden_layers": 7}),
    "windows": ("llama-8b", WINDOWS),
    "state": ("qwen3.5-27b", STATE),
}
FLAGS = ["--load-format", "dummy", "--deterministic", "--threads", 1, "--block-size", 16]
FLAGS += ["--kv-cache-tokens", 512, "--max-model-len", 256, "--max-num-seqs", 2]
FLAGS += ["--state-snapshots", 4]
TALKS = 8
CACHED = 192
STORED = "vllm:kv_offload_store_bytes_total"
HITS = "vllm:external_prefix_cache_hits_total"


def write(folder, kind):
    name, changes = MODELS[kind]
    return weightless.write(folder, name, **(SMALL | changes))


def visit(server, talk, **fields):
    prompt = random.Random(talk).choices(range(500), k=CACHED + 5)
    request = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    reply = server.post("/v1/completions", request | {"ignore_eos": True} | fields)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached


@pytest.mark.parametrize(
    ("kind", "stages"), [("plain", 1), ("windows", 1), ("state", 1), ("plain", 2), ("state", 2)]
)
def test_a_restored_prefix_gives_the_same_bits(tmp_path, kind, stages):
    device = ",".join([DEVICE] * stages)
    with Server(
        write(tmp_path, kind), *FLAGS, "--kv-offloading-size", 0.25, device=device
    ) as server:
        first = {talk: visit(server, talk)[0] for talk in range(TALKS)}

        # A store that is overtaken by an eviction is lost, so one round may not be enough.
        def all_return():
            with ThreadPoolExecutor(2) as pool:
                again = list(pool.map(lambda talk: visit(server, talk), first))
            assert [logprobs for logprobs, _ in again] == list(first.values())
            return all(cached == CACHED for _, cached in again)

        wait_until(all_return, "every prefix is found")
        assert server.metric(HITS) >= CACHED * TALKS / 4
        assert server.metric("vllm:kv_offload_load_bytes_total") > 0
        assert 0 < server.metric("vllm:kv_offload_cpu_cache_resident_perc") < 1
        assert visit(server, 0, cache_salt="another") == (first[0], 0)
        server.wait_until_idle()


def test_models_share_a_full_tier_while_their_blocks_move(tmp_path):
    scale = 1 if DEVICE == "cpu" else 16
    with serve(tmp_path, scale, "--kv-offloading-size", 0.2 * scale) as server:
        assert_alike_alone_and_mixed(server, scale)
        wait_until(lambda: server.metric(STORED) > 0, "something is stored")


def test_with_no_tier_there_are_no_series_for_it(tmp_path):
    with Server(write(tmp_path, "plain"), *FLAGS, "--kv-offloading-size", 0) as server:
        assert b"kv_offload" not in server.succeed("GET", "/metrics").body


def test_more_than_the_host_has_is_refused(tmp_path):
    model = write(tmp_path, "plain")
    run = pagoda("serve", model, *FLAGS, "--device", DEVICE, "--kv-offloading-size", 16000)
    assert run.returncode != 0 and "--kv-offloading-size may be at most" in run.stderr
