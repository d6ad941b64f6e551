"""The families with experts or state: split over two devices, refused, and deterministic."""

import functools
import re
from dataclasses import replace

import accuracy
import harness
import pytest
import test_determinism
import test_families
from hybrid_models import CASES, Subject
from operator_files import run

from tests.bench import weightless

ON_GPU = harness.DEVICE != "cpu"
SPLITS = (
    [f"{harness.DEVICE}:0,{other}" for other in ["cpu", f"{harness.DEVICE}:0"]]
    if ON_GPU
    else ["cpu,cpu"]
)
SPLIT_CASES = CASES | {"llama3-tied": test_families.CASES["llama3-tied"]}
LONG, *SHORT = accuracy.random_prompts([150, 70, 5, 33], test_families.VOCABULARY, seed=1)
ROOMY = ["--max-num-batched-tokens", 512, "--kv-cache-tokens", 2048, "--block-size", 16]
# Prompts are cut at odd places, and the replies outgrow the pool, even with a window.
CRAMPED = ["--max-num-batched-tokens", 23, "--kv-cache-tokens", 160, "--block-size", 16]
CROWD = [LONG[50:52], LONG[60:63], SHORT[1], SHORT[2], SHORT[0]]
PREEMPTIONS = "vllm:num_preemptions_total"


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    return functools.cache(lambda name: Subject(tmp_path_factory.mktemp(name), SPLIT_CASES[name]))


def run_in_every_way(folder, *flags, **options):
    """Replies are sampled, since a random model's greedy one soon repeats a token."""
    ways = {}
    with accuracy.Server(folder, "--max-num-seqs", 4, *ROOMY, *flags, **options) as server:
        ways["whole"] = server.score([LONG])
        ways["token by token"] = server.decode([LONG[:1]], 60, temperature=1)
        server.decode([LONG[::-1]], 1)
        # So few tokens follow the hit that a convolution still reaches back into its snapshot.
        again = LONG[::-1][:144] + SHORT[1][:2]
        ways["after a prefix hit"] = server.decode([again], 40, temperature=1)
        assert server.cached_tokens == 144
        ways["among others"] = server.decode(SHORT, 30, temperature=1)
    with accuracy.Server(folder, "--max-num-seqs", 4, *CRAMPED, *flags, **options) as server:
        ways["in chunks"] = server.score([LONG])
        assert server.metric(PREEMPTIONS) == 0
        ways["after preemption"] = server.decode(CROWD, 80, temperature=1)
        assert server.metric(PREEMPTIONS) > 0
    return ways


def test_delta_heads_may_be_any_number(tmp_path):
    case = CASES["kimi-linear"]
    subject = Subject(tmp_path, replace(case, config=case.config | {"linear_num_heads": 3}))
    with accuracy.Server(tmp_path, *CRAMPED) as server:
        subject.compare("3 delta heads", server.score([LONG]))
        subject.compare("3 delta heads, decoding", server.decode(SHORT, 20, temperature=1))


# The first has its embedding at both ends, and is placed by free memory. The others leave a stage
# with no KV, or with no state.
@pytest.mark.parametrize(
    ("name", "layers"), [("llama3-tied", None), ("lfm2-moe", "2,1"), ("kimi-linear", "1,2")]
)
@pytest.mark.parametrize("devices", SPLITS)
def test_a_split_model_matches_the_whole(name, layers, devices, subject_of):
    subject = subject_of(name)
    flags = ["--layer-split", layers] if layers else []
    report = run("inspect", subject.folder, "--device", devices, *ROOMY, *flags)
    placed = re.findall(r"its layers +([12])$", report, re.MULTILINE)
    assert placed == layers.split(",") if layers else sorted(placed) == ["1", "2"]
    ways = run_in_every_way(subject.folder, *flags, device=devices)
    comparisons = {way: subject.compare(f"{name}, {way}", runs) for way, runs in ways.items()}
    with accuracy.Server(subject.folder, *ROOMY) as server:
        (unsplit,) = server.score([LONG])
    # The likeliest tokens may change places, so only the prompt's own are compared.
    gap = (unsplit.logprobs - ways["whole"][0].logprobs)[:, 0].abs().mean().item()
    print(f"{name} on {devices}: {gap:.5f} from the unsplit model")
    assert gap <= (2 * comparisons["whole"].bfloat16.mean if ON_GPU else 0)


def test_a_split_keeps_penalties_masks_and_shifts(subject_of):
    """Two stages on one device do the very same arithmetic as one."""
    fields = {"max_tokens": 150, "ignore_eos": True, "seed": 3, "repetition_penalty": 1.5}
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "boolean"}}}
    flags = ["--max-model-len", 64, "--context-shift", "--max-num-seqs", 4, *ROOMY]
    replies = []
    for devices in [harness.DEVICE, SPLITS[-1]]:
        with harness.Server(subject_of("lfm2-moe").folder, *flags, device=devices) as server:
            shifted = server.complete(SHORT[1], logit_bias={"97": 2}, **fields)
            masked = server.complete(SHORT[1], response_format=shape, seed=3)
        assert shifted["usage"]["completion_tokens"] == 150
        assert masked["choices"][0]["text"].strip() in ("true", "false")
        replies.append([shifted["choices"], masked["choices"]])
    assert ON_GPU or replies[0] == replies[1]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("lfm2", ["--device", "cpu,cpu", "--layer-split", "2,2"], "places 4 layers, but the model"),
        ("lfm2", ["--device", "cpu,cpu,cpu,cpu"], "more than the model's layers, 3"),
        ("lfm2", ["--load-format", "dummy", "--quantization", "Q4_K_XL"], "is not one of Q2_K"),
    ],
)
def test_what_cannot_hold_is_refused(name, flags, message, subject_of):
    assert message in run("inspect", subject_of(name).folder, *flags, status=1)


def test_guessing_changes_no_token_of_a_model_with_experts(subject_of):
    replies = []
    for flags in [[], ["--spec-method", "ngram"]]:
        with harness.Server(subject_of("qwen3-moe").folder, *ROOMY, "--deterministic", *flags) as s:
            replies.append(s.complete(SHORT[1] * 8, max_tokens=200, temperature=0, ignore_eos=True))
            assert not flags or s.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert replies[0]["choices"] == replies[1]["choices"]


# A GPU chooses its kernels by the matrices' shapes, so it gets the published widths.
NARROW = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 32,
    "num_attention_heads": 8,
    "num_experts": 16,
    "head_dim": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "linear_num_heads": 8,
    "linear_head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "shared_expert_intermediate_size": 32,
}
SHALLOW = {
    "qwen3-30b-a3b": {},
    "lfm2-1.2b": {"full_attn_idxs": [1]},
    "kimi-linear-48b-a3b": {"linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1]}},
    "qwen3.5-35b-a3b": {"full_attention_interval": 2},
}


@pytest.mark.parametrize("kind", ["BF16", "Q4_K_M"])
@pytest.mark.parametrize("name", SHALLOW)
def test_deterministic_holds_with_routers_that_do_tie(name, kind, tmp_path):
    changes = SHALLOW[name] | ({} if ON_GPU else NARROW)
    vocabulary = test_determinism.SHAPES.vocabulary
    weightless.write(tmp_path, name, num_hidden_layers=2, vocab_size=vocabulary, **changes)
    flags = ["--deterministic", "--load-format", "dummy", "--quantization", kind]
    replies = [test_determinism.run_preempted(tmp_path, *flags)]
    for _, rows, pool in test_determinism.SERVERS:
        replies += test_determinism.run_server(tmp_path, 12, rows, pool, *flags)
    # Chance gives no hit for sure, since state is cached only where a snapshot is.
    with harness.Server(tmp_path, "--kv-cache-tokens", 4096, "--block-size", 16, *flags) as server:
        replies += [server.post("/v1/completions", test_determinism.REQUEST) for _ in range(2)]
    assert replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert len(test_determinism.count_results(replies)) == 1
    assert len(set(replies[0]["choices"][0]["logprobs"]["tokens"])) > 20
