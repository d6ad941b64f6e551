"""--spec-method ngram gives the very tokens that the server gives without it, in fewer steps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Server

from tests.bench import speculation

DRAFTS = "vllm:spec_decode_num_drafts_total"
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
FLAGS = ["--deterministic", "--kv-cache-tokens", 1024, "--max-num-batched-tokens", 64]
COMMON, RARE = 256, 257  # " a" and " b"
# The model's own logits are nearly equal, so about one token in twenty is not the common one.
BASE = {
    "prompt": [300, 301, 302],
    "max_tokens": 300,
    "ignore_eos": True,
    "temperature": 1,
    "logit_bias": {COMMON: 20, RARE: 17},
    "logprobs": 2,
}
DRAFTED_FOR = {
    "sampled": {},
    "greedy": {"temperature": 0},
    "filtered": {"temperature": 0.9, "top_k": 2, "top_p": 0.99, "min_p": 0.001},
    "several choices": {"n": 2},
    "scored prompt": {"echo": True},
    "stop token": {"stop_token_ids": [RARE], "logit_bias": {COMMON: 20, RARE: 15}},
    "stop string": {"stop": " a" * 30 + " b"},
    "min_tokens": {"stop_token_ids": [RARE], "min_tokens": 50},
    "ban that ends in a draft": {
        "stop_token_ids": [RARE],
        "min_tokens": 60,
        "logit_bias": {COMMON: 20, RARE: 40},
    },
    "repetition_penalty": {"repetition_penalty": 1.1},
    "frequency_penalty": {"frequency_penalty": 0.01},
    "presence_penalty": {"presence_penalty": 0.5},
    "grammar": {"structured_outputs": {"regex": "( a| b){1,400}"}},
    "grammar that ends": {"structured_outputs": {"regex": "( a){40} b( a| b){50}"}},
    "bad words": {"bad_words": ["b b"], "allowed_token_ids": [COMMON, RARE]},
}


@pytest.fixture(scope="module")
def plain(random_model):
    with Server(random_model, *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def speculating(random_model):
    with Server(random_model, *FLAGS, "--spec-method", "ngram") as server:
        yield server


def result(server, body):
    reply = server.post("/v1/completions", body)
    return reply["choices"], reply["usage"]["completion_tokens"]


def accepted_while_matching(plain, speculating, fields):
    before = speculating.metric(ACCEPTED)
    for seed in range(5):
        body = BASE | fields | {"seed": seed}
        assert result(speculating, body) == result(plain, body)
    speculating.wait_until_idle()
    return speculating.metric(ACCEPTED) - before


@pytest.mark.parametrize("name", DRAFTED_FOR)
def test_tokens_logprobs_and_usage_are_unchanged(plain, speculating, name):
    assert accepted_while_matching(plain, speculating, DRAFTED_FOR[name]) > 0


def test_a_crowd_of_every_kind_shares_a_small_pool(plain, speculating):
    kinds = [*DRAFTED_FOR.values()] * 2
    bodies = [BASE | fields | {"seed": seed} for seed, fields in enumerate(kinds)]
    with ThreadPoolExecutor(5) as clients:
        together = list(clients.map(result, [speculating] * len(bodies), bodies))
    assert together == [result(plain, body) for body in bodies]


def test_a_model_over_two_devices_accepts_as_one_does(plain, random_model, device):
    flags = [*FLAGS, "--spec-method", "ngram"]
    with Server(random_model, *flags, device=f"{device},{device}") as split:
        assert accepted_while_matching(plain, split, DRAFTED_FOR["grammar"]) > 0


def test_the_cache_holds_no_rejected_draft(plain, speculating):
    body = BASE | {"seed": 99, "cache_salt": "rejected"}
    tokens = speculating.post("/v1/completions", body)["choices"][0]["logprobs"]["tokens"]
    body["prompt"] = body["prompt"] + [{" a": COMMON, " b": RARE}[token] for token in tokens]
    reply = speculating.post("/v1/completions", body)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 288
    assert reply["choices"] == plain.post("/v1/completions", body)["choices"]


def test_metrics_count_draft_tokens_apart_from_tokens(plain, speculating):
    names = [DRAFTS, DRAFTED, ACCEPTED, "pagoda_engine_steps_total", "vllm:generation_tokens_total"]
    speculating.wait_until_idle()
    before = [speculating.metric(name) for name in names]
    result(speculating, BASE | {"seed": 1})
    speculating.wait_until_idle()
    drafts, drafted, accepted, steps, tokens = (
        speculating.metric(name) - earlier for name, earlier in zip(names, before)
    )
    assert tokens == BASE["max_tokens"] == steps + accepted
    assert 0 < drafts < steps and 0 < accepted < drafted
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert speculating.metric(by_position) == speculating.metric(ACCEPTED)
    assert b"spec_decode" not in plain.succeed("GET", "/metrics").body


def test_a_real_model_edits_its_prompt_in_half_the_steps(real_model):
    flags = ["--deterministic", "--kv-cache-tokens", 1024, "--threads", 1]
    body = speculation.chat(speculation.EDITS[0]) | {"logprobs": True, "max_tokens": 100}
    with Server(real_model, *flags) as server:
        wanted = server.post("/v1/chat/completions", body)
    with Server(real_model, *flags, "--spec-method", "ngram") as server:
        assert server.post("/v1/chat/completions", body)["choices"] == wanted["choices"]
        server.wait_until_idle()
        assert server.metric("pagoda_engine_steps_total") < wanted["usage"]["completion_tokens"] / 2
