"""SmolLM2-135M-Instruct's greedy replies, against transformers in float32."""

import accuracy
import pytest
import torch
import transformers
from test_real_model import FLAGS, MEAN_ERROR_LIMIT, QUESTIONS

NEAR_TIE = 0.5
REPLY_TOKENS = 64
BLOCK = 16


@pytest.fixture(scope="module")
def prompts(real_model):
    render = transformers.AutoTokenizer.from_pretrained(real_model).apply_chat_template
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return [render(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


@pytest.fixture(scope="module")
def server(real_model):
    with accuracy.Server(real_model, *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def judge(real_model):
    """Gives a reply's errors in logprob, and how many of its tokens precede the first near tie,
    which must all be transformers' own. Most replies recur, so each is run through it once."""
    reference, known = accuracy.load(real_model, torch.float32), {}

    def judge(run):
        if (key := tuple(run.tokens)) not in known:
            distributions = accuracy.distributions(reference, run).cpu()
            known[key] = distributions.topk(2), distributions.gather(1, run.candidates[:, :1])[:, 0]
        best, exact = known[key]
        is_clear = best.values[:, 0] - best.values[:, 1] > NEAR_TIE
        clear = int(is_clear.cumprod(0).sum())
        assert run.candidates[:clear, 0].tolist() == best.indices[:clear, 0].tolist()
        return (run.logprobs[:, 0] - exact).abs(), clear

    return judge


@pytest.fixture
def check_replies(judge, request):
    def check(runs):
        errors, clear = zip(*map(judge, runs))
        errors = torch.cat(errors)
        print(
            f"{request.node.name}: {len(errors)} tokens, {sum(clear)} before a near tie, "
            f"mean error {errors.mean():.5f}"
        )
        assert len(errors) >= 1000 and sum(clear) >= 100
        # Past a near tie the replies may part, but each token's logprob must still be right.
        assert errors.mean() < MEAN_ERROR_LIMIT

    return check


def test_greedy_alone(server, prompts, check_replies):
    check_replies([server.decode([prompt], REPLY_TOKENS)[0] for prompt in prompts])


def test_greedy_among_32_others(server, prompts, check_replies):
    batch = accuracy.random_prompts(range(1, 33), len(server.ids), seed=0)
    for i, prompt in enumerate(prompts):
        batch.insert(3 * i, prompt)
    check_replies(server.decode(batch, REPLY_TOKENS)[::3])


def test_greedy_from_the_prefix_cache(real_model, prompts, check_replies):
    with accuracy.Server(real_model, "--block-size", BLOCK, "--kv-cache-tokens", 4096) as server:
        server.complete(prompts, max_tokens=1)
        hits_before = server.metric("vllm:prefix_cache_hits_total")
        runs = server.decode(prompts, REPLY_TOKENS)
        hits = server.metric("vllm:prefix_cache_hits_total") - hits_before
    # Every full block, short of the last token, which must be computed for its logits.
    assert hits == sum((len(prompt) - 1) // BLOCK * BLOCK for prompt in prompts) > 0
    check_replies(runs)


def test_greedy_after_preemption(real_model, prompts, check_replies):
    with accuracy.Server(real_model, "--block-size", BLOCK, "--kv-cache-tokens", 512) as server:
        runs = server.decode(prompts, REPLY_TOKENS)
        assert server.metric("vllm:num_preemptions_total") > 0
    check_replies(runs)
