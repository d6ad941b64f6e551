"""A draft model, an EAGLE-3 head and an MTP head change no token and no logprob. The weights are
random, and the vocabulary so small that a draft is often right."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Server, pagoda, wait_until

DRAFTS = "vllm:spec_decode_num_drafts_total"
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
FLAGS = ["--load-format", "dummy", "--threads", 1, "--max-num-seqs", 6, "--block-size", 16]
FLAGS += ["--kv-cache-tokens", 512, "--max-num-batched-tokens", 48]
LLAMA = {
    "model_type": "llama",
    "vocab_size": 3,
    "eos_token_id": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS |= {"first_k_dense_replace": 1}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
TARGETS = {
    "llama": {"num_hidden_layers": 8},
    "qwen3_5_text": RECURRENT | {"linear_num_key_heads": 2, "linear_num_value_heads": 8},
    "glm4_moe": EXPERTS,
    "glm4_moe_lite": EXPERTS | {"q_lora_rank": 64, "head_dim": None, "num_key_value_heads": 4},
    # Every expert, so that no near tie in the router can part a reply's logprobs from its text's.
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": RECURRENT
    | {"mamba_n_heads": 8, "mamba_d_state": 256, "num_local_experts": 0}
    | {"shared_intermediate_size": 64},
}
DRAFTERS = {
    "draft_model": {"hidden_size": 64, "num_key_value_heads": 1},
    "eagle3": {"num_hidden_layers": 1, "draft_vocab_size": 2},
}
CASES = [
    ("llama", "draft_model"),
    ("llama", "eagle3"),
    ("qwen3_5_text", "mtp"),
    ("qwen3_5_text", "ngram"),
    ("glm4_moe", "mtp"),
    ("glm4_moe_lite", "mtp"),
    ("gpt_oss", "draft_model"),
    ("lfm2", "draft_model"),
    ("granitemoehybrid", "draft_model"),
]
BASE = {"max_tokens": 90, "ignore_eos": True, "temperature": 1, "logprobs": 2}
KINDS = [
    {},
    {"temperature": 0},
    {"top_k": 2, "top_p": 0.9},
    {"n": 2},
    {"echo": True},
    {"ignore_eos": False, "min_tokens": 41},
    {"frequency_penalty": 0.1, "presence_penalty": 0.5},
    {"allowed_token_ids": [0, 1], "repetition_penalty": 1.2},
    {"logit_bias": {0: 3}},
    {"structured_outputs": {"regex": "(\x00\x01|\x01\x01?\x00){1,30}"}},  # The first two tokens.
    {"logit_bias": {1: 3}, "max_tokens": 150},
]
BODIES = [
    BASE | fields | {"seed": seed, "prompt": [i * i // 5 % 3 for i in range(1 + seed * 10)]}
    for seed, fields in enumerate(KINDS)
]


@pytest.fixture
def write(tmp_path, random_model):
    """Writes a configuration, and gives its folder."""

    def write(name, config):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(LLAMA | config))
        (folder / "tokenizer.json").symlink_to(random_model / "tokenizer.json")
        return folder

    return write


def write_case(write, target, method, **config):
    model = write("model", {"model_type": target} | TARGETS[target])
    if method in DRAFTERS:
        config["model"] = str(write("drafter", DRAFTERS[method]))
    return model, ["--speculative-config", json.dumps({"method": method} | config)]


def replies(server, bodies=BODIES):
    with ThreadPoolExecutor(len(BODIES)) as clients:
        posted = clients.map(lambda body: server.post("/v1/completions", body), bodies)
        return [(reply["choices"], reply["usage"]["completion_tokens"]) for reply in posted]


@pytest.mark.parametrize(("target", "method"), CASES)
def test_a_crowd_in_a_small_pool_gets_the_same_replies(write, target, method):
    model, flags = write_case(write, target, method, num_speculative_tokens=3)
    with Server(model, *FLAGS, "--deterministic") as server:
        wanted = replies(server)
    with Server(model, *FLAGS, "--deterministic", *flags) as server:
        assert replies(server) == wanted
        alone = server.post("/v1/completions", BODIES[-1])
        assert alone["choices"] == wanted[-1][0]
        server.wait_until_idle()
        assert 0 < server.metric(ACCEPTED) < server.metric(DRAFTED) <= 3 * server.metric(DRAFTS)


@pytest.mark.parametrize(
    ("target", "method"), [("qwen3_5_text", "mtp"), ("gpt_oss", "draft_model")]
)
def test_blocks_from_the_host_give_the_same_replies(write, target, method):
    model, flags = write_case(write, target, method, num_speculative_tokens=3)
    with Server(model, *FLAGS, "--deterministic", *flags, "--kv-offloading-size", 0.25) as server:
        wanted = replies(server)

        def has_restored():
            assert replies(server) == wanted
            return server.metric("vllm:kv_offload_load_bytes_total") > 0

        wait_until(has_restored, "blocks have come back")


@pytest.mark.parametrize(
    ("target", "method"), [("qwen3_5_text", "mtp"), ("gpt_oss", "draft_model"), ("llama", "eagle3")]
)
def test_the_quick_kernels_give_a_drafted_reply_the_logprobs_of_its_text(write, target, method):
    model, flags = write_case(write, target, method, num_speculative_tokens=3)
    with Server(model, *FLAGS, *flags) as server:
        body = BODIES[8] | {"return_token_ids": True, "logit_bias": {}}
        drafted = server.post("/v1/completions", body)["choices"][0]
        text = {"prompt": body["prompt"] + drafted["token_ids"], "max_tokens": 0, "echo": True}
        scored = server.post("/v1/completions", text | {"logprobs": 0})["choices"][0]
        wanted = scored["logprobs"]["token_logprobs"][len(body["prompt"]) :]
        assert drafted["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=0.02)
        assert server.metric(ACCEPTED) > 0


def test_models_that_share_a_pool_each_have_their_own_drafter(write, tmp_path):
    write("head", DRAFTERS["eagle3"])
    write("llama", TARGETS["llama"])
    write("qwen", {"model_type": "qwen3_5_text"} | TARGETS["qwen3_5_text"])
    drafting = {"llama": {"spec_model": "head"}, "qwen": {"spec_method": "mtp"}}
    bodies = [body | {"model": name} for body in BODIES[:4] for name in drafting]
    answers = []
    for depth in [0, 2]:
        entries = [
            {"name": name, "model": name} | (own | {"spec_tokens": depth} if depth else {})
            for name, own in drafting.items()
        ]
        (tmp_path / "models.json").write_text(json.dumps({"version": 1, "models": entries}))
        with Server(f"--models={tmp_path}/models.json", *FLAGS, "--deterministic") as server:
            answers.append(replies(server, bodies))
            assert server.log().count("speculation: by") == (2 if depth else 0)
    assert answers[0] == answers[1]


def test_a_model_that_drafts_for_itself_is_always_right(random_model):
    flags = ["--spec-model", random_model, "--spec-tokens", 4, "--deterministic"]
    with Server(random_model, *FLAGS[2:], *flags) as server:
        for length in [70, 90]:  # The second finds the drafter's KV in the prefix cache.
            prompt = list(range(300, 300 + length))
            server.post("/v1/completions", BASE | {"prompt": prompt, "temperature": 0})
        server.wait_until_idle()
        assert server.metric("vllm:prefix_cache_hits_total") == 64
        assert server.metric(ACCEPTED) == server.metric(DRAFTED) > 130


@pytest.mark.parametrize(
    ("drafter", "cause"),
    [
        ({"vocab_size": 4}, "its vocabulary has 4 tokens, and the model's has 3"),
        (DRAFTERS["eagle3"] | {"hidden_size": 64}, "a hidden size of 64, not 128"),
        (DRAFTERS["eagle3"] | {"draft_vocab_size": 4}, "draft_vocab_size"),
        (DRAFTERS["eagle3"] | {"eagle_aux_hidden_state_layer_ids": [1, 9]}, "8 layers, in order"),
    ],
)
def test_a_drafter_of_another_model_is_refused(write, drafter, cause):
    model = write("model", TARGETS["llama"])
    run = pagoda("serve", model, *FLAGS, "--device", "cpu", "--spec-model", write("d", drafter))
    assert run.returncode != 0 and cause in run.stderr


def test_a_model_with_no_such_head_is_served_without(write):
    with Server(write("model", {}), *FLAGS, "--spec-method", "mtp") as server:
        assert "speculation is off: no MTP head is known for a llama model" in server.log()
        assert server.post("/v1/completions", BODIES[0])["usage"]["completion_tokens"] == 90
