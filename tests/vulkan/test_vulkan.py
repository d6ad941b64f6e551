"""A server on Vulkan, where it differs from one on CUDA."""

import json

import pytest
from harness import Server, pagoda
from test_catalog import COMPLETIONS, ModelsFile

FLAGS = ["--kv-cache-tokens", 256, "--max-num-seqs", 2, "--max-num-batched-tokens", 16]


def logprobs(server, **fields):
    request = {"prompt": list(range(3, 40)), "max_tokens": 1, "echo": True, "logprobs": 0}
    reply = server.post(COMPLETIONS, request | fields)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]


def test_two_models_each_have_a_pool_and_agree_with_the_cpu(random_model, tmp_path):
    with Server(random_model, *FLAGS, device="cpu") as server:
        wanted = logprobs(server)
    file = ModelsFile(tmp_path, *({"name": name, "model": str(random_model)} for name in "ab"))
    with Server(f"--models={file.path}", *FLAGS, device="vulkan") as server:
        for name in "aba":
            assert logprobs(server, model=name) == pytest.approx(wanted, abs=0.05)


def test_a_profile_has_the_times_of_the_operations_in_order(random_model, tmp_path):
    trace = tmp_path / "trace.json"
    with Server(random_model, *FLAGS, "--profile", trace, device="vulkan") as server:
        logprobs(server)
    events = json.loads(trace.read_text())
    starts = [event["ts"] for event in events]
    assert len(events) > 10 and starts == sorted(starts) and starts[-1] > starts[0]


def test_adapters_are_refused_by_name(random_model):
    result = pagoda("serve", random_model, "--device", "vulkan", "--port", 0, "--enable-lora")
    assert result.returncode == 1 and "the Vulkan backend has no LoRA adapters" in result.stderr
