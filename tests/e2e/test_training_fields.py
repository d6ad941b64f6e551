"""vLLM's request fields for reinforcement learning and evaluation, and `suffix`."""

import json

import harness
import pytest
from dialects import CHAT, chat, parsed, tool
from test_syntaxes import HARMONY, harmony_call

COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
A, B, C = 256, 257, 258  # " a", " b" and " c"
BOS = 500
SAMPLED = {"max_tokens": 200, "ignore_eos": True, "seed": 1, "return_token_ids": True}


@pytest.fixture(scope="module")
def module_server(random_model, tmp_path_factory):
    """A model that nearly guesses, whose tokenizer begins each text with BOS."""
    pieces = [{"SpecialToken": {"id": "b", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"b": {"id": "b", "ids": [BOS], "tokens": ["b"]}}
    frame = {"type": "TemplateProcessing", "single": pieces, "pair": [], "special_tokens": special}
    folder = tmp_path_factory.mktemp("framed")
    harness.model_variant(random_model, folder, tokenizer={"post_processor": frame})
    flags = ["--max-model-len", 256, "--threads", 1, "--spec-method", "ngram", "--deterministic"]
    with harness.Server(
        folder, *flags, "--max-num-batched-tokens", 16, "--max-num-seqs", 4
    ) as server:
        yield server


def first(server, prompt, **fields):
    return server.complete(prompt, **fields)["choices"][0]


def ids_of(server, text):
    return server.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]


def blamed(server, path, **body):
    return server.request("POST", path, body).error(400)["param"]


def test_prompt_logprobs_are_those_of_echo(server):
    prompt = list(range(300, 340))
    fields = {"max_tokens": 2, "temperature": 0, "return_tokens_as_token_ids": True}
    echoed = first(server, prompt, echo=True, logprobs=3, **fields)["logprobs"]
    choices = server.complete([prompt, [A]], prompt_logprobs=3, logprobs=1, n=2, **fields)[
        "choices"
    ]
    assert [choice["prompt_logprobs"] for choice in choices[2:]] == [[None]] * 2
    for choice in choices[:2]:
        none, *places = choice["prompt_logprobs"]
        assert none is None and [int(next(iter(place))) for place in places] == prompt[1:]
        for place, tops in zip(places, echoed["top_logprobs"][1:40], strict=True):
            assert {f"token_id:{id}": entry["logprob"] for id, entry in place.items()} == tops
            ranked = sorted(place.values(), key=lambda entry: -entry["logprob"])
            ranks = [entry["rank"] for entry in ranked]
            assert ranks[:3] == [1, 2, 3] and all(3 < rank <= 512 for rank in ranks[3:])
        assert [len(tops) for tops in choice["logprobs"]["top_logprobs"]] == [1, 1]


def test_every_token_has_its_own_rank(server):
    prompts = [[A, token] for token in range(512)]
    choices = server.complete(prompts, prompt_logprobs=0, max_tokens=0)["choices"]
    entries = [entry for choice in choices for entry in choice["prompt_logprobs"][1].values()]
    entries.sort(key=lambda entry: entry["rank"])
    assert [entry["rank"] for entry in entries] == list(range(1, 513))
    logprobs = [entry["logprob"] for entry in entries]
    assert logprobs == sorted(logprobs, reverse=True)


def test_a_greedy_token_has_the_first_rank(server):
    greedy = first(server, [A], temperature=0, max_tokens=1, return_token_ids=True)
    choice = first(server, [A, *greedy["token_ids"]], prompt_logprobs=1, max_tokens=0)
    ((id, entry),) = choice["prompt_logprobs"][1].items()
    assert ([int(id)], entry["rank"], choice["logprobs"]) == (greedy["token_ids"], 1, None)


def test_a_chat_tells_of_its_prompt_beside_its_choices(parrot):
    prompt = parrot.post("/tokenize", {"messages": HELLO})["tokens"]
    body = {"messages": HELLO, "max_tokens": 3, "n": 2, "return_token_ids": True}
    spelt = {"logprobs": True, "top_logprobs": 1, "return_tokens_as_token_ids": True}
    reply = parrot.post(CHAT, body | spelt | {"prompt_logprobs": 0})
    assert reply["prompt_token_ids"] == prompt
    assert [list(place) for place in reply["prompt_logprobs"][1:]] == [[str(i)] for i in prompt[1:]]
    assert reply["prompt_logprobs"][1][str(prompt[1])]["decoded_token"] == "system"
    for choice in reply["choices"]:
        assert choice["token_ids"] == prompt[:3]
        entries = choice["logprobs"]["content"]
        assert [entry["token"] for entry in entries] == [f"token_id:{id}" for id in prompt[:3]]
        assert entries[0]["top_logprobs"][0]["token"] == "token_id:1000"
    *chunks, _ = parrot.stream(CHAT, body)
    for index in 0, 1:
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [chunk.get("prompt_token_ids") for chunk in own] == [prompt] + [None] * (
            len(own) - 1
        )
        assert [id for chunk in own for id in chunk["choices"][0]["token_ids"]] == prompt[:3]


def test_a_completion_has_its_ids_in_each_choice(parrot):
    body = {"prompt": [[7, 300], [400]], "max_tokens": 3, "return_token_ids": True}
    expected = [([7, 300], [7, 300, 7]), ([400], [400] * 3)]
    choices = parrot.post(COMPLETIONS, body)["choices"]
    assert [(choice["prompt_token_ids"], choice["token_ids"]) for choice in choices] == expected
    assert parrot.post(COMPLETIONS, body | {"echo": True})["choices"] == choices
    scored = parrot.post(COMPLETIONS, body | {"echo": True, "logprobs": 0})["choices"]
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in scored] == [5, 4]
    *chunks, _ = parrot.stream(COMPLETIONS, body)
    for index, (prompt, output) in enumerate(expected):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [one["prompt_token_ids"] for one in own if "prompt_token_ids" in one] == [prompt]
        assert [id for one in own for id in one["token_ids"]] == output
    assert "token_ids" not in first(parrot, [7])


def test_a_prompt_is_truncated_from_the_left_and_keeps_its_bos(server):
    def kept(prompt, most, **fields):
        fields = {
            "truncate_prompt_tokens": most,
            "return_token_ids": True,
            "max_tokens": 1,
        } | fields
        return first(server, prompt, **fields)["prompt_token_ids"]

    assert kept([A, B, C], 2) == [B, C] and kept([A, B, C], 3) == [A, B, C]
    assert kept([A, B, C], 2, truncation_side="right") == [A, B]
    assert kept(" a b c", 2) == [BOS, C]
    assert kept(" a b c", 2, truncation_side="right") == [BOS, A]
    assert kept(" a b c", 2, add_special_tokens=False) == [B, C]
    assert kept(" a" * 100_000 + " b", -1) == [BOS, *[A] * 253, B]
    assert [len(kept([A] * 300, -1, max_tokens=most)) for most in (0, 6, 999)] == [256, 250, 255]
    fields = {"add_special_tokens": False, "echo": True, "max_tokens": 0}
    assert first(server, " a b c", truncate_prompt_tokens=2, **fields)["text"] == " b c"


def test_a_chat_is_truncated(parrot):
    prompt = parrot.post("/tokenize", {"messages": HELLO})["tokens"]
    fields = {"truncate_prompt_tokens": 5, "return_token_ids": True, "max_tokens": 1}
    reply = parrot.post(CHAT, {"messages": HELLO, **fields})
    assert (reply["prompt_token_ids"], reply["usage"]["prompt_tokens"]) == (prompt[-5:], 5)


def test_only_allowed_tokens_are_chosen(server):
    choices = server.complete([A, B] * 4, allowed_token_ids=[A, C, 511], n=2, **SAMPLED)["choices"]
    assert [set(choice["token_ids"]) for choice in choices] == [{A, C, 511}] * 2
    everything = first(server, [A], allowed_token_ids=list(range(512)), **SAMPLED)
    assert everything == first(server, [A], **SAMPLED)


def test_bad_words_are_never_written(server):
    likely = SAMPLED | {"logit_bias": {A: 30, B: 30, C: 30}}
    assert " a b" in first(server, [A], **likely)["text"]
    text = first(server, [A], bad_words=["a b", " c c c"], **likely)["text"]
    assert " a b" not in text and " c c c" not in text
    assert " b a" in text and " c b" in text and " c c" in text
    assert set(first(server, [A], bad_words=["c"], **likely)["token_ids"]) == {A, B}


def test_rules_hold_together_with_a_grammar_and_min_tokens(server):
    either = SAMPLED | {"structured_outputs": {"regex": "( a| b| c){20}"}}
    choice = first(server, [A], allowed_token_ids=[A, B, 300], bad_words=["a"], **either)
    assert (choice["text"], choice["finish_reason"]) == (" b" * 20, "stop")
    stuck = first(server, [A], allowed_token_ids=[300], **either)
    assert (stuck["text"], stuck["finish_reason"]) == ("", "length")
    ending = {"stop_token_ids": [C], "logit_bias": {C: 50}, "min_tokens": 3}
    assert first(server, [A], allowed_token_ids=[A, C], **ending, **SAMPLED)["text"] == " a" * 3


def test_reasoning_is_closed_at_its_budget(serve):
    server = serve("hermes")
    prompt = {"think": True, "max_tokens": 30}
    closing = ids_of(server, "</think>")
    for name, budget in ("thinking_token_budget", 4), ("reasoning_budget_tokens", 0):
        body = {"messages": HELLO, name: budget, "return_token_ids": True, **prompt}
        reply = server.post(CHAT, body)
        (choice,) = reply["choices"]
        repeated = (reply["prompt_token_ids"] * 9)[:30]
        end = budget + len(closing)
        assert choice["token_ids"] == repeated[:budget] + closing + repeated[end:]
    bound = chat(server, **prompt, thinking_token_budget=4, structured_outputs={"choice": ["Yes"]})
    assert (bound["content"], bound["finish"]) == ("Yes", "stop")


def test_a_budget_leaves_alone_what_is_not_reasoning(serve):
    def reply(said, budget):
        summary = chat(serve("hermes"), cache_salt=f"say:{said}", thinking_token_budget=budget)
        return summary["reasoning"], summary["content"], summary["finish"]

    answer = "It is one, two, three and four."
    assert reply(answer, 2) == ("", answer, "stop")
    assert reply(f"\n<think>So.</think>{answer}", 6) == ("So.", answer, "stop")
    # This model has no other words, so it is cut off where it would go past the budget.
    assert reply(f"\n<think>{answer}</think>", 2)[1:] == ("", "length")


def test_a_budget_does_not_count_a_call_that_follows_harmonys_reasoning(serve):
    arguments = {"text": "word " * 30}
    thought = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"
    fields = {"tools": [tool("note")], "thinking_token_budget": 20}
    reply = chat(
        serve(HARMONY), cache_salt=f"say:{thought}{harmony_call('note', arguments)}", **fields
    )
    assert (reply["reasoning"], parsed(reply)) == ("So.", [("note", arguments)])


def test_a_suffix_is_filled_in_by_a_model_with_the_tokens(parrot, real_model, tmp_path):
    assert blamed(parrot, COMPLETIONS, prompt="a", suffix="b") == "suffix"
    tokenizer = json.loads((real_model / "tokenizer.json").read_text())
    names = {"<gh_stars>": "<fim_prefix>", "<issue_start>": "<fim_suffix>"}
    names["<issue_comment>"] = "<fim_middle>"
    vocabulary = tokenizer["model"]["vocab"]
    for token in tokenizer["added_tokens"]:
        if new := names.get(token["content"]):
            vocabulary[new] = vocabulary.pop(token["content"])
            token["content"] = new
    with harness.Parrot(harness.model_variant(real_model, tmp_path, tokenizer=tokenizer)) as server:
        fields = {"suffix": "\n)", "return_token_ids": True}
        choice = first(server, "f(", cache_salt="say:x<|endoftext|>y", **fields)
        expected = ids_of(server, "<fim_prefix>f(<fim_suffix>\n)<fim_middle>")
        assert choice["prompt_token_ids"] == expected and expected[0] == vocabulary["<fim_prefix>"]
        assert (choice["text"], choice["finish_reason"]) == ("x", "stop")
        for wrong in {"prompt": [5]}, {"prompt": "a", "echo": True}, {"prompt": "a", "suffix": 5}:
            assert blamed(server, COMPLETIONS, **{"suffix": "b"} | wrong) == "suffix"


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": -1},
        {"prompt_logprobs": 21},
        {"prompt_logprobs": 1, "stream": True},
        {"return_token_ids": 1},
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": 257},
        {"truncation_side": "middle", "truncate_prompt_tokens": 1},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [512]},
        {"bad_words": "a"},
        {"bad_words": [" "]},
        {"bad_words": ["a" * 257]},
        {"bad_words": ["a"] * 1025},
        {"thinking_token_budget": -2},
        {"thinking_token_budget": 5},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_bad_values_are_refused_by_name(server, fields):
    assert blamed(server, COMPLETIONS, prompt=[A], **fields) == next(iter(fields))
