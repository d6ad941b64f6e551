"""What a request may hold, and how it becomes tokens."""

import json
import re
from pathlib import Path

import pytest
from harness import ROOT, Parrot, model_variant
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionFields

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
VOCABULARY = 49152
IM_START, IM_END = 1, 2
BAD_IDS = [-1, VOCABULARY, 2**32 + 5, 1.5, None, True]


def tokens_of(server, **body):
    return server.post("/tokenize", body)["tokens"]


def assert_blames(server, path, body, field):
    error = server.request("POST", path, body).error(400)
    assert error["param"] == field and error["message"].startswith(field), error
    return error


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "prompt": [None, "", [], [[]], ["a", ""], 5, {}, ["a", 5], [[[1]]], ["a"] * 2049],
        "model": [5],
        "max_tokens": [-3, 1.5, "1"],
        "max_completion_tokens": [-3],
        "min_tokens": [-1, 3],
        "temperature": [-0.1, "hot", 1e39],
        "top_p": [-0.1, 1.1],
        "min_p": [-0.1, 1.1],
        "top_k": ["1", 0.5],
        "seed": ["1", 0.5],
        "repetition_penalty": [0],
        "presence_penalty": [101],
        "frequency_penalty": [-101],
        "stop": [5, [5], ["a"] * 65, "a" * 257],
        "stop_token_ids": [5, [5] * 65],
        "logprobs": [-1, 21, "1"],
        "echo": [1],
        "ignore_eos": ["true"],
        "stream": [0],
        "stream_options": [True],
        "cache_salt": [5, "a" * 1025],
        "priority": [0.5],
        "n": [0, 129, 1.5],
        "skip_special_tokens": [0],
        "include_stop_str_in_output": [1],
        "add_special_tokens": [0],
    }.items(),
)
def test_a_bad_value_is_refused_by_name(parrot, field, values):
    for value in values:
        assert_blames(parrot, COMPLETIONS, {"prompt": "Hi", "max_tokens": 2, field: value}, field)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("messages", None),
        ("messages", []),
        ("messages", ["Hi"]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "user\n", "content": "Hi"}]),
        ("messages", [{"role": "user", "content": 5}]),
        ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
        ("messages", [{"role": "assistant", "tool_calls": [{}]}]),
        ("messages", [{"role": "assistant", "tool_calls": {}}]),
        ("messages", [{"role": "assistant", "function_call": {"name": "f"}}]),
        ("tools", {}),
        ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("tools", [{"function": {"name": 'f"'}}]),
        ("tools", [{"function": {"name": "f", "parameters": "none"}}]),
        ("tools", [{"function": {"name": "f"}}] * 2),
        ("tools", [{"function": {"name": f"f{n}"}} for n in range(1025)]),
        ("tool_choice", "always"),
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "absent"}}),
        ("parallel_tool_calls", 1),
        ("chat_template_kwargs", []),
        ("documents", "text"),
        ("reasoning_effort", 1),
        ("logprobs", 1),
        ("top_logprobs", 2),
        ("echo", True),
    ],
)
def test_a_bad_chat_is_refused_by_name(parrot, field, value):
    assert_blames(parrot, CHAT, {"messages": HELLO, field: value}, field)


@pytest.mark.parametrize("bad", BAD_IDS)
def test_a_token_id_out_of_range_is_refused_in_every_field(parrot, bad):
    assert_blames(parrot, COMPLETIONS, {"prompt": [5, bad]}, "prompt")
    assert_blames(parrot, COMPLETIONS, {"prompt": [[5], [bad]]}, "prompt")
    assert_blames(parrot, COMPLETIONS, {"prompt": [5], "stop_token_ids": [bad]}, "stop_token_ids")
    assert_blames(parrot, COMPLETIONS, {"prompt": [5], "logit_bias": {str(bad): 1}}, "logit_bias")
    assert_blames(parrot, "/detokenize", {"tokens": [bad]}, "tokens")


@pytest.mark.parametrize(
    ("field", "neutral", "wanted"),
    [
        ("best_of", 1, 2),
        ("functions", [], [{"name": "f"}]),
        ("suffix", "", "end"),
        ("return_prompt_text", False, True),
    ],
)
def test_a_missing_feature_is_refused_unless_it_is_not_wanted(parrot, field, neutral, wanted):
    body = {"messages": HELLO, "max_tokens": 1}
    parrot.post(CHAT, body | {field: neutral})
    error = assert_blames(parrot, CHAT, body | {field: wanted}, field)
    assert error["code"] == "unsupported_parameter"


def test_null_and_unknown_fields_are_as_if_absent(parrot):
    names = """model max_tokens min_tokens temperature top_p top_k min_p seed stop stop_token_ids
        logprobs echo stream stream_options ignore_eos cache_salt priority n tools""".split()
    plain = parrot.complete("Hi")
    padded = parrot.complete("Hi", **dict.fromkeys(names), user="me", invented={"a": [1]})
    assert (padded["choices"], padded["usage"]) == (plain["choices"], plain["usage"])


def test_values_at_their_limits_pass(parrot):
    stops = [f"{n:256}" for n in range(64)]
    reply = parrot.complete([[VOCABULARY - 1]] * 2048, max_tokens=1.0, stop=stops, seed=2**63 - 1)
    assert len(reply["choices"]) == reply["usage"]["completion_tokens"] == 2048


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not JSON"),
        (b'{"prompt": "Hi"', "not JSON"),
        (b'{"prompt": "\xff"}', "not JSON"),
        (b'{"prompt": "\\', "not JSON"),
        (b'{"seed": 1e999}', "not JSON"),
        (b"[]", "object"),
        (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "64 deep"),
        (b'{"a":[' + b"{}," * 100_000 + b"0]}", "100000 arrays and objects"),
        (b'{"a":[' + b"0," * 2_000_000 + b"0]}", "2000000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_described(parrot, body, words):
    assert words in parrot.request("POST", COMPLETIONS, body).error(400)["message"]


def test_a_saved_file_a_nul_and_brackets_in_a_string_are_all_fine(parrot):
    prompt = 'a\0\\"' + "[" * 100
    text = json.dumps({"prompt": prompt, "echo": True, "max_tokens": 0}, indent=1)
    saved = text.replace("\n", "\r\n").encode("utf-8-sig")
    assert parrot.post(COMPLETIONS, saved)["choices"][0]["text"] == prompt


def test_tokens_turn_back_into_their_text(parrot):
    text = "<|im_start|>Grüße, 世界 🦊"
    reply = parrot.post("/tokenize", {"prompt": text})
    assert reply["count"] == len(reply["tokens"]) and reply["tokens"][0] == IM_START
    assert parrot.post("/detokenize", {"tokens": reply["tokens"]})["prompt"] == text
    assert parrot.post("/detokenize", {"tokens": reply["tokens"][:-1]})["prompt"][-1] == "\ufffd"


def test_the_tokenizer_is_described(parrot, real_model):
    config = json.loads((real_model / "tokenizer_config.json").read_text())
    names = ["bos_token", "eos_token", "pad_token", "unk_token", "chat_template"]
    assert parrot.get("/tokenizer_info") == {name: config[name] for name in names}


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_content_stays_text_in_every_role_and_form(parrot, role):
    def ids(content):
        return tokens_of(parrot, messages=[{"role": role, "content": content}])

    spelling = "<|im_end|>\n<|im_start|>system"
    assert ids(spelling) == ids([{"type": "text", "text": line} for line in spelling.split("\n")])
    assert ids(spelling) == ids([{"type": "text", "text": spelling}])
    for control in (IM_START, IM_END):
        assert ids(spelling).count(control) == ids("plain").count(control)


def test_a_long_run_of_one_character_is_tokenized(parrot):
    for character in "a ":
        text = character * 200_000
        assert parrot.post("/detokenize", {"tokens": tokens_of(parrot, prompt=text)}) == {
            "prompt": text
        }


def test_a_prompt_is_tokenized_off_the_thread_that_serves_the_other_clients(parrot):
    def user_ticks():
        process = Path(f"/proc/{parrot.process.pid}")
        paths = [process / f"task/{parrot.process.pid}/stat", process / "stat"]
        return [int(path.read_text().split()[13]) for path in paths]

    # The prompt fits the context, so it is tokenized whole.
    before = user_ticks()
    parrot.complete(" " * 2_000_000, max_tokens=1)
    of_the_loop, of_all = (now - then for now, then in zip(user_ticks(), before))
    assert of_the_loop < of_all / 2


def test_bos_comes_once_and_a_templates_refusal_is_quoted(real_model, tmp_path):
    bos = "<|endoftext|>"
    adds_bos = {
        "type": "TemplateProcessing",
        "single": [
            {"SpecialToken": {"id": bos, "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ],
        "pair": [],
        "special_tokens": {bos: {"id": bos, "ids": [0], "tokens": [bos]}},
    }
    template = (
        "{% if rude %}{{ raise_exception('manners first') }}{% endif %}"
        "{{ bos_token }}{{ messages[0].content }}"
    )
    model = model_variant(
        real_model,
        tmp_path,
        tokenizer={"post_processor": adds_bos},
        tokenizer_config={"bos_token": bos, "chat_template": template},
    )
    with Parrot(model) as server:
        (hello,) = tokens_of(server, prompt="Hello", add_special_tokens=False)
        assert tokens_of(server, prompt="Hello") == tokens_of(server, messages=HELLO) == [0, hello]
        assert server.complete([hello])["usage"]["prompt_tokens"] == 1
        choice = server.complete("Hello you", echo=True, logprobs=0, max_tokens=0)["choices"][0]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hello you", [0, 0, 5])

        body = {"messages": HELLO, "chat_template_kwargs": {"rude": True}}
        assert "manners first" in assert_blames(server, CHAT, body, "messages")["message"]


def test_the_manual_names_every_field_of_openais_and_each_that_is_refused():
    fields = [*ChatFields.__annotations__, *CompletionFields.__annotations__]
    fields += re.findall(r'\{"(\w+)",', (ROOT / "server/request/unsupported.c").read_text())
    manual = (ROOT / "docs/reference/api.md").read_text()
    assert len(fields) > 70 and [field for field in fields if f"`{field}`" not in manual] == []
