"""Fields and numbers as the clients of llama.cpp, vLLM, SGLang, Ollama and TGI send them."""

import json
import re

import pytest
from grammars import response_format, write_babbler
from harness import Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 80
SIZE = {"type": "object", "properties": {"size": {"const": 41}}, "required": ["size"]}
SIZED = r'\{\s*"size": ?41\s*\}'
NESTED = 'root ::= "<" pair ">"\npair ::= "(" (pair | "é") ")"'


@pytest.fixture(scope="module")
def module_server(real_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("babbler")
    ids = write_babbler(folder, real_model)
    with Server(
        folder, "--threads", 1, "--kv-cache-tokens", 512, "--max-model-len", CONTEXT
    ) as server:
        server.ids = ids
        yield server


def babble(server, **fields):
    body = {"prompt": [5], "ignore_eos": True, "seed": 3} | fields
    return server.post(COMPLETIONS, body)["choices"][0]["text"]


def refusal(server, **fields):
    return server.request("POST", COMPLETIONS, {"prompt": [5]} | fields).error(400)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"json_schema": SIZE}, SIZED),
        ({"json_schema": json.dumps(SIZE)}, SIZED),
        ({"json_schema": {"name": "size", "strict": True, "schema": SIZE}}, SIZED),
        ({"guided_json": SIZE}, SIZED),
        ({"format": SIZE}, SIZED),
        ({"response_format": {"type": "json_object", "schema": SIZE}}, SIZED),
        ({"response_format": {"type": "json_schema", "schema": SIZE}}, SIZED),
        ({"response_format": {"type": "json", "value": SIZE}}, SIZED),
        ({"response_format": {"type": "json_schema", "value": {"schema": SIZE}}}, SIZED),
        ({"parameters": {"grammar": {"type": "json", "value": SIZE}}}, SIZED),
        ({"response_format": {"type": "json_object"}, "guided_json": SIZE}, SIZED),
        ({"response_format": response_format(SIZE), "json_schema": SIZE, "format": "json"}, SIZED),
        ({"format": "json"}, r"\{[\s\S]*"),
        ({"regex": "[k-m]{3}"}, "[k-m]{3}"),
        ({"guided_regex": "[k-m]{3}", "grammar": ""}, "[k-m]{3}"),
        ({"sampling_params": {"regex": "[k-m]{3}"}}, "[k-m]{3}"),
        ({"response_format": {"type": "regex", "value": "[k-m]{3}"}}, "[k-m]{3}"),
        ({"guided_choice": ["up", "down"]}, "up|down"),
        ({"grammar": NESTED}, r"<\(+é\)+>"),
        ({"ebnf": NESTED}, r"<\(+é\)+>"),
        ({"guided_grammar": NESTED}, r"<\(+é\)+>"),
        ({"structured_outputs": {"grammar": NESTED}}, r"<\(+é\)+>"),
    ],
)
def test_a_constraint_is_obeyed_in_each_spelling(server, fields, pattern):
    fields = {"seed": 1, "max_tokens": 40} | fields
    (choice,) = server.post(COMPLETIONS, {"prompt": [5]} | fields)["choices"]
    assert re.fullmatch(pattern, choice["text"])
    (choice,) = server.post(CHAT, {"messages": HELLO} | fields)["choices"]
    assert re.fullmatch(pattern, choice["message"]["content"])


def test_a_grammar_leads_no_reply_into_a_rule_that_cannot_finish(server):
    grammar = 'root ::= "a" trap | "b" [^\\x00-\\U0010FFFF] | "c" root | "d"\ntrap ::= "e" trap'
    reply = server.complete([5], grammar=grammar, n=16, max_tokens=60, seed=1)
    assert all(re.fullmatch("c*d", choice["text"]) for choice in reply["choices"])


def test_a_reply_ends_where_only_empty_rules_are_left(server):
    grammar = 'root ::= "a" gap gap\ngap ::= "" | "b"{0} | "c" trap | gap gap\ntrap ::= "e" trap'
    (choice,) = server.complete([5], grammar=grammar, ignore_eos=True, max_tokens=5)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a", "stop")


def test_a_hopelessly_ambiguous_grammar_is_given_up(server):
    grammar = 'root ::= "a"' + "{1,2}" * 3000 + ' "b"'
    bias = [[server.ids["b"], False]]
    error = refusal(server, grammar=grammar, max_tokens=70, logit_bias=bias, seed=1)
    assert error["code"] == "grammar_too_costly"


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("grammar", "root ::= item", "line 1, rule 'item'"),
        ("ebnf", 5, "must be a string"),
        ("regex", "(", "unclosed group"),
        ("json_schema", "{", "must be a schema"),
        ("format", "yaml", '"json" or a schema'),
        ("guided_choice", [1], "must be a list"),
        ("response_format", {"type": "structural_tag"}, "structural_tag is not supported"),
        ("response_format", {"type": "json_object", "schema": 5}, "schema must be a schema"),
        ("response_format", {"type": "grammar"}, "must have a type"),
        ("structured_outputs", {"json_schema": SIZE}, "must have json,"),
        ("tool_choice", "required", "only for /v1/chat/completions"),
        ("logit_bias", [["word", 1]], "not a token id"),
    ],
)
def test_a_faulty_constraint_is_refused_under_its_own_name(server, field, value, words):
    error = refusal(server, **{field: value})
    assert error["param"] == field and words in error["message"]


def test_two_constraints_that_differ_are_refused(server):
    error = refusal(server, regex="a", response_format={"type": "json_object"})
    assert error["param"] == "regex" and "response_format" in error["message"]


MISSING = {
    "typical_p": (1.0, 0.9),
    "tfs_z": (1, 0.9),
    "mirostat": (0, 2),
    "top_n_sigma": (-1.0, 1),
    "xtc_probability": (0.0, 0.5),
    "dry_multiplier": (0.0, 0.8),
    "dynatemp_range": (0, 0.5),
    "t_max_predict_ms": (-1, 100),
    "n_probs": (0, 5),
    "samplers": ("edskypmxt", ["temperature"]),
    "grammar_lazy": (False, True),
    "lora": ([], [{"id": 0, "scale": 1}]),
    "stop_regex": (None, "a+"),
    "custom_logit_processor": (None, "x"),
    "guided_whitespace_pattern": (None, " ?"),
    "truncate": (True, 10),
}


def test_what_is_missing_is_refused_by_name_unless_it_asks_for_nothing(server):
    defaults = {name: neutral for name, (neutral, _) in MISSING.items()}
    defaults |= {"mirostat_tau": 5, "repeat_last_n": 8, "logit_bias": [], "response_format": {}}
    assert babble(server, **defaults, options={"num_ctx": 9}, parameters=5) == babble(server)
    for name, (_, wanted) in MISSING.items():
        for fields in {name: wanted}, {"options": {name: wanted}}:
            error = refusal(server, **fields)
            assert (error["param"], error["code"]) == (name, "unsupported_parameter")
    assert refusal(server, repeat_last_n=8, repeat_penalty=1.1)["param"] == "repeat_last_n"


def test_samplers_in_the_usual_order_ask_for_nothing(server):
    names = ["top_k", "tfs_z", "typical_p", "top_p", "min_p", "temperature"]
    for usual in names, ["dry", *names], "kfypmt", []:
        assert babble(server, samplers=usual) == babble(server)
    for other in names[::-1], names[1:], "tkpm", 4:
        assert refusal(server, samplers=other)["param"] == "samplers"


def test_another_name_for_a_field_means_the_same(server):
    favour = {"logit_bias": {server.ids["cat"]: 14}}
    stop = babble(server)[5:9]
    for theirs, ours in [
        ({"n_predict": 3, "max_tokens": 9}, {"max_tokens": 3}),
        ({"n_predict": -1, "max_tokens": 9}, {"max_tokens": 9}),
        ({"options": {"num_predict": 3, "temperature": 0}}, {"max_tokens": 3, "temperature": 0}),
        ({"max_new_tokens": 3}, {"max_tokens": 3}),
        ({"min_new_tokens": 20}, {"min_tokens": 20}),
        ({"seed": None, "sampling_seed": 4}, {"seed": 4}),
        ({"stop_sequences": [stop]}, {"stop": stop}),
        ({"stop": stop, "no_stop_trim": True}, {"stop": stop, "include_stop_str_in_output": True}),
        ({"logit_bias": [[server.ids["cat"], 7]] * 2}, favour),
    ]:
        assert babble(server, **theirs) == babble(server, **ours) != babble(server), theirs
    penalised = babble(server, **favour, repeat_penalty=9, repetition_penalty=1, repeat_last_n=64)
    assert penalised == babble(server, **favour, repetition_penalty=9) != babble(server, **favour)
    assert babble(server, **favour, repeat_penalty=9, repeat_last_n=0) == babble(server, **favour)


@pytest.mark.parametrize("ceiling", [CONTEXT, 50_000, 2**31, 10**30, 1e9, -1, -2])
def test_max_tokens_is_a_ceiling(server, ceiling):
    for path, body in [
        (CHAT, {"messages": HELLO, "max_completion_tokens": ceiling}),
        (COMPLETIONS, {"prompt": [5] * 70, "max_tokens": ceiling, "min_tokens": CONTEXT}),
    ]:
        reply = server.post(path, body | {"ignore_eos": True})
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["total_tokens"] == CONTEXT


def test_each_prompt_has_its_own_room(server):
    reply = server.complete([[5], [5] * 75, [5] * 79], max_tokens=9, logprobs=0, ignore_eos=True)
    assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [9, 5, 1]
    for length in CONTEXT, CONTEXT + 1:
        error = refusal(server, prompt=[[5], [5] * length], max_tokens=-1)
        assert error["code"] == "context_length_exceeded"
        assert f"maximum context length is {CONTEXT} tokens" in error["message"]
        assert str(length) in error["message"]


def test_a_chat_may_ask_for_no_tokens(server):
    body = {"messages": HELLO, "max_tokens": 0}
    reply = server.post(CHAT, body)
    assert reply["usage"]["completion_tokens"] == 0
    assert not reply["choices"][0]["message"]["content"]
    assert list(server.stream(CHAT, body))[-2]["choices"][0]["finish_reason"] == "length"


def test_numbers_of_any_size_mean_what_they_say(server):
    for top_k in 49152, 2**32, 2**32 + 1, 10**25, 1e10, -7:
        assert babble(server, top_k=top_k) == babble(server) != babble(server, top_k=1)
    assert babble(server, n=2, best_of=2.0) == babble(server, n=2)
    assert babble(server, seed=3.0, max_tokens=1.6e1, priority=2**40) == babble(server)
    seeds = [2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1, -(2**70), 10**400, 1e30, 2e30]
    texts = [babble(server, seed=seed) for seed in seeds]
    assert len(set(texts)) == len(seeds) and texts == [babble(server, seed=seed) for seed in seeds]
    cat, dog = server.ids["cat"], server.ids["dog"]
    assert babble(server, logit_bias={cat: 500, dog: 1e300}, max_tokens=2) == "dogdog"
    assert babble(server, logit_bias={cat: 60, dog: 30}, presence_penalty=99).startswith("catdog")


def test_a_schemas_bound_may_pass_64_bits_but_is_never_loosened(server):
    schema = {"type": "integer", "minimum": 0, "maximum": 2**64 - 1, "default": 2**64 - 1}
    assert babble(server, json_schema=schema | {"enum": [7]}) == "7"
    assert "too big" in refusal(server, json_schema={"const": 2**64 - 1})["message"]


def test_half_a_surrogate_pair_is_a_replacement_character(server):
    body = {"prompt": "😀\ud83d \\ud83d \ude00\ud83d", "echo": True, "max_tokens": 0}
    assert server.post(COMPLETIONS, body)["choices"][0]["text"] == "😀\ufffd \\ud83d \ufffd\ufffd"
