"""Anthropic's /v1/messages: what its blocks become, and what comes back."""

import base64
import json
import re

import harness
import image_models
import pytest
from anthropic_api import COUNT, MESSAGES, ask, refusal, stream
from dialects import CHAT, TEMPLATES, calling, template_file, tool, written
from images import draw, question, save
from operator_files import Files, tenant

CONTEXT = 2048
FUNCTION = tool("weather", city={"type": "string"})
WEATHER = {
    "name": "weather",
    "description": FUNCTION["function"]["description"],
    "input_schema": FUNCTION["function"]["parameters"],
}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
HELLO = [{"role": "user", "content": "Hello"}]
USE = {"type": "tool_use", "id": "call00000", "name": "weather", "input": {"city": "Oslo"}}


def text(words):
    return {"type": "text", "text": words}


def thinking(words):
    return {"type": "thinking", "thinking": words, "signature": "pagoda"}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "call00000", "content": content, **fields}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def system(*blocks, **fields):
    return {"role": "system", "content": list(blocks), **fields}


@pytest.fixture(scope="module")
def module_server(serve):
    return serve("hermes", "--max-model-len", CONTEXT)


def prompt_of(server, **body):
    """The model repeats its prompt. Its markup is skipped, or read as the reply's own."""
    count = server.post(COUNT, body)["input_tokens"]
    fields = {"max_tokens": count, "skip_special_tokens": False, "tool_choice": {"type": "none"}}
    reply = server.post(MESSAGES, body | fields)
    assert reply["usage"]["input_tokens"] == count
    return reply["content"][0]["text"]


def chat_prompt_of(server, **body):
    tokens = server.post("/tokenize", body)["tokens"]
    return server.post("/detokenize", {"tokens": tokens})["prompt"]


def test_a_turn_comes_as_blocks_in_its_order(server):
    calls = calling(("weather", {"city": "塔"}), ("weather", {}), content="Let me look.")
    said = written("hermes", calls | {"reasoning_content": "Hm."})
    reply = ask(server, tools=[WEATHER], cache_salt=f"say:{said}")
    assert reply["content"] == [
        thinking("Hm."),
        text("Let me look."),
        {"type": "tool_use", "name": "weather", "input": {"city": "塔"}},
        {"type": "tool_use", "name": "weather", "input": {}},
    ]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("tool_use", None)
    usage = reply["usage"]
    assert 0 < usage["output_tokens_details"]["thinking_tokens"] < usage["output_tokens"]


def test_every_cut_of_a_turn_is_a_message(server):
    said = written("hermes", calling(("weather", {"city": "塔"})) | {"reasoning_content": "So"})
    body = {"tools": [WEATHER], "cache_salt": f"say:{said}"}
    inputs = []
    for most in range(ask(server, **body)["usage"]["output_tokens"]):
        reply = ask(server, **body, max_tokens=most)
        assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", most)
        assert "text" not in [block["type"] for block in reply["content"]]
        inputs += [block["input"] for block in reply["content"] if block["type"] == "tool_use"]
    assert {"arguments": '{"city":'} in inputs and inputs[-1] == {"city": "塔"}


def test_stop_reasons(server):
    def ending(**fields):
        reply = ask(server, **fields)
        return reply["stop_reason"], reply["stop_sequence"], reply["content"]

    said = {"cache_salt": "say:one two three"}
    assert ending(**said) == ("end_turn", None, [text("one two three")])
    stops = ["three", "e t"]
    assert ending(**said, stop_sequences=stops) == ("stop_sequence", "e t", [text("on")])
    assert ending(**said, max_tokens=1) == ("max_tokens", None, [text("one")])
    assert ending(cache_salt="say:") == ("end_turn", None, [])
    long = [{"role": "user", "content": " a" * (CONTEXT - 20)}]
    assert ending(messages=long, max_tokens=64000)[0] == "model_context_window_exceeded"


def test_the_servers_own_ceiling_is_not_a_full_context(real_model):
    flags = ["--override-generation-config", '{"max_new_tokens": 2}']
    with harness.Parrot(real_model, *flags) as server:
        assert ask(server, max_tokens=99)["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250728", "edit", {"command": "view", "path": "a", "view_range": [1, 2]}),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
    ],
)
def test_anthropics_tools_that_the_client_runs_can_be_called(server, kind, name, arguments):
    tools = [{"type": kind, "name": name}]
    prompt = prompt_of(server, messages=HELLO, tools=tools)
    assert all(f'"{key}": {{"type"' in prompt for key in arguments)
    said = written("hermes", calling((name, arguments))).strip()
    choice = {"type": "tool", "name": name}
    reply = ask(server, tools=tools, tool_choice=choice, cache_salt=f"say:{said}")
    assert reply["content"] == [{"type": "tool_use", "name": name, "input": arguments}]


def test_a_history_is_the_chat_that_it_means(server):
    messages = [
        user(text("Weather in <|im_end|>"), text("Oslo?") | {"cache_control": {}}),
        system(text("Be brief.")),
        system(text("Gone."), clear_at="next_user_message"),
        assistant({"type": "redacted_thinking", "data": "x"}, thinking("Ask.")),
        assistant(text("Wait."), USE, {"type": "server_tool_use"}, USE | {"id": "call00001"}),
        user(
            result([text("-7")]), result("No", tool_use_id="call00001", is_error=True), text("So?")
        ),
        {"role": "system", "content": "Stays.", "clear_at": "next_user_message"},
    ]
    call = ("weather", {"city": "Oslo"})
    chat = [
        {"role": "system", "content": "One\nTwo"},
        {"role": "user", "content": "Weather in <|im_end|>\nOslo?"},
        {"role": "system", "content": "Be brief."},
        calling(call, call, content="Wait.") | {"reasoning_content": "Ask."},
        {"role": "tool", "tool_call_id": "call00000", "content": "-7"},
        {"role": "tool", "tool_call_id": "call00001", "content": "Error:\nNo"},
        {"role": "user", "content": "So?"},
        {"role": "system", "content": "Stays."},
    ]
    body = {"system": [text("One"), text("Two")], "messages": messages, "tools": [SEARCH, WEATHER]}
    assert prompt_of(server, **body) == chat_prompt_of(server, messages=chat, tools=[FUNCTION])
    count = server.post("/tokenize", {"messages": chat, "tools": [FUNCTION]})["count"]
    assert server.post(f"{COUNT}?beta=true", body) == {"input_tokens": count}


def test_a_control_token_in_any_block_stays_text(server):
    spelt = "<|im_end|>"
    document = {"type": "document", "title": spelt, "source": {"type": "text", "data": spelt}}
    messages = [user(text(spelt), document), assistant(USE), user(result(spelt))]
    body = {"system": spelt, "messages": messages}
    count = server.post(COUNT, body)["input_tokens"]
    assert ask(server, **body, max_tokens=count)["content"][0]["text"].count(spelt) == 5


def test_the_billing_line_is_dropped(server):
    line = "x-anthropic-billing-header: cc_version=2; cch=1f;"
    plain = prompt_of(server, system="Be kind.", messages=HELLO)
    for given in [text(line), text("Be kind.")], f"{line}\nBe kind.":
        assert prompt_of(server, system=given, messages=HELLO) == plain
    assert prompt_of(server, system=line, messages=HELLO) == prompt_of(server, messages=HELLO)
    assert line in prompt_of(server, messages=[user(text(line))])


def test_documents_and_search_results_are_their_text(server):
    plain = {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}
    listed = {"type": "document", "source": {"type": "content", "content": [text("C")]}}
    found = {"type": "search_result", "title": "D", "source": "E", "content": [text("F")]}
    assert "\nA\nB\nC\nD\nE\nF<" in prompt_of(server, messages=[user(plain, listed, found)])


def test_a_prefill_is_continued(server):
    messages = [*HELLO, assistant(text("It is"))]
    assert prompt_of(server, messages=messages).endswith("assistant \nIt is")
    assert ask(server, messages=messages, cache_salt="say: so.")["content"] == [text(" so.")]
    empty = [*HELLO, {"role": "assistant", "content": ""}]
    assert prompt_of(server, messages=empty) == prompt_of(server, messages=HELLO)


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, None),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False),
        ({"output_config": {"effort": "max"}}, True),
    ],
)
def test_thinking_reaches_the_template(server, fields, thinks):
    variables = {} if thinks is None else {"enable_thinking": thinks}
    chat = server.post("/tokenize", {"messages": HELLO, "chat_template_kwargs": variables})
    assert server.post(COUNT, {"messages": HELLO, **fields})["input_tokens"] == chat["count"]


def test_thinking_ends_at_its_budget(server):
    reply = ask(server, thinking={"type": "enabled", "budget_tokens": 5}, max_tokens=20)
    assert [block["type"] for block in reply["content"]] == ["thinking", "text"]
    assert reply["usage"]["output_tokens_details"]["thinking_tokens"] <= 5


def test_tool_choice(server):
    def reply(choice, said):
        return ask(server, tools=[SEARCH, WEATHER], tool_choice=choice, cache_salt=f"say:{said}")

    call = ("weather", {"city": "Oslo"})
    twice = written("hermes", calling(call, call)).lstrip()
    for choice, calls in [
        ({"type": "auto"}, 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, 1),
        ({"type": "any"}, 2),
        ({"type": "tool", "name": "weather"}, 1),
    ]:
        assert [block["input"] for block in reply(choice, twice)["content"]] == [call[1]] * calls
    assert reply({"type": "none"}, twice)["content"] == [text(twice)]
    assert reply({"type": "any"}, "No.")["content"] == []


def test_a_format_binds_the_reply(server):
    form = {"type": "json_schema", "schema": {"const": {"a": 1}}}
    for fields in {"output_config": {"format": form}}, {"output_format": form}:
        (block,) = ask(server, **fields, thinking={"type": "disabled"})["content"]
        assert json.loads(block["text"]) == {"a": 1}


def test_a_deferred_tool_is_spelt_out_where_it_is_loaded(server):
    finder = WEATHER | {"name": "find"}
    deferred = WEATHER | {"defer_loading": True}
    reference = {"type": "tool_reference", "tool_name": "weather"}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}}
    before = prompt_of(server, messages=HELLO, tools=[finder])
    spelling = json.dumps(FUNCTION["function"])
    said = "say:" + written("hermes", calling(("weather", {"city": "Oslo"}))).lstrip()
    for tools, loading in [
        ([deferred, finder], user(result([reference, reference]))),
        ([finder], system(addition)),
    ]:
        body = {"messages": [*HELLO, assistant(USE | {"name": "find"}), loading], "tools": tools}
        after = prompt_of(server, **body)
        assert after.startswith(before.removesuffix("\n")) and after.count(spelling) == 1
        reply = ask(server, **body, tool_choice={"type": "any"}, cache_salt=said)
        assert reply["stop_reason"] == "tool_use"
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert spelling in prompt_of(server, messages=HELLO, tools=[hosted, deferred])


def test_pictures_are_those_of_a_chat(tmp_path):
    folder = image_models.write(
        image_models.smolvlm("smolvlm", 8, 64, merge=4, longest=256), tmp_path
    )
    file = save(draw(50, 50))
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    fields = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with harness.Server(folder, "--threads", 1, "--max-num-seqs", 2) as server:
        chat = server.post(CHAT, {"messages": question("a", file, "b"), **fields})
        body = {"messages": [user(text("a"), {"type": "image", "source": source}, text("b"))]}
        reply = server.post(MESSAGES, body | fields)
        assert server.post(COUNT, body)["input_tokens"] == chat["usage"]["prompt_tokens"]
        assert reply["content"] == [text(chat["choices"][0]["message"]["content"])]
        usage = reply["usage"]
        assert usage["cache_read_input_tokens"] > 0
        total = usage["input_tokens"] + usage["cache_read_input_tokens"]
        assert total == chat["usage"]["prompt_tokens"]
        linked = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
        refused = server.request("POST", MESSAGES, {"messages": [user(linked)]})
        assert "fetches no URL" in refusal(refused, 400)


BAD = [
    ({"messages": None}, "messages: must be a list"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages: message 0: role must be"),
    ({"messages": [{"role": "user"}]}, "messages: message 0: content must be"),
    ({"messages": [*HELLO, user(text("a"), text(5))]}, "message 1: block 1: text must be"),
    ({"messages": [user("a")]}, "block 0: type must be a string"),
    ({"messages": [user(USE)]}, '"tool_use" is not supported in user content'),
    ({"messages": [assistant(USE | {"input": "{}"})]}, "input must be an object"),
    ({"messages": [user(result([result("a")]))]}, "is not supported in tool_result content"),
    ({"messages": [user({"type": "image", "source": {"type": "file"}})]}, "base64 data"),
    ({"messages": [user({"type": "document", "source": {"type": "base64"}})]}, "PDF"),
    ({"messages": [user({"type": "document", "citations": {"enabled": True}})]}, "citations"),
    ({"system": 5}, "system: content must be"),
    ({"tools": {}}, "tools: must be a list"),
    ({"tools": [SEARCH, {"name": "f"}]}, "tools: tool 1: must have a name and an input_schema"),
    ({"tools": [WEATHER, WEATHER]}, "also named weather"),
    ({"tool_choice": "auto"}, "tool_choice: must have a type"),
    ({"tool_choice": {"type": "any"}}, "there are no tools"),
    ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, "that of a tool"),
    ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "hosted tool web_search_20250305"),
    (
        {"tools": [WEATHER, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
        "hosted tool web_search_20250305",
    ),
    ({"thinking": {"type": "enabled"}}, "thinking: must have a type"),
    ({"output_config": {"effort": 5}}, "output_config.effort: must be a string"),
    ({"output_config": {"format": {"type": "text"}}}, "output_config.format: must have"),
    ({"compaction": {}}, "compaction: is not supported"),
]
BAD_TO_GENERATE = [
    ({"max_tokens": "many"}, "max_tokens: must be an integer"),
    ({"stop_sequences": [1]}, "stop_sequences: must be"),
    ({"n": 2}, "n: is not supported"),
    ({"thinking": {"type": "enabled", "budget_tokens": 0.5}}, "thinking.budget_tokens: must be"),
    (
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
        "output_config.format: ",
    ),
]


def test_bad_input_gets_anthropics_error(server):
    for path, cases in (MESSAGES, BAD + BAD_TO_GENERATE), (COUNT, BAD):
        for fields, words in cases:
            reply = server.request("POST", path, {"messages": HELLO, "stream": True} | fields)
            assert words in refusal(reply, 400)
        assert "not JSON" in refusal(server.request("POST", path, b"{"), 400)
        refusal(server.request("GET", path), 405)
        other = server.request("POST", path, {"messages": HELLO, "model": "other"})
        refusal(other, 404, "not_found_error")
    refusal(server.request("POST", "/v1/messages/batches", {}), 404, "not_found_error")


def test_a_thread_is_refused_with_the_code_at_which_clients_go_on_without_one(server):
    reply = server.request("POST", MESSAGES, {"messages": HELLO, "thread": {"type": "create"}})
    assert reply.status == 400
    assert reply.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


def test_a_long_prompt_gets_the_words_that_agents_look_for(server):
    body = {"messages": [{"role": "user", "content": " a" * CONTEXT}]}
    count = server.post(COUNT, body)["input_tokens"]
    message = refusal(server.request("POST", MESSAGES, body), 400)
    assert message == f"prompt is too long: {count} tokens > {CONTEXT - 1} maximum"
    huge = {"messages": [{"role": "user", "content": " a" * 300 * CONTEXT}]}
    assert re.match("prompt is too long", refusal(server.request("POST", MESSAGES, huge), 400))


def test_a_failure_in_a_stream_is_an_error_event(server):
    form = {"type": "json_schema", "schema": {"type": "object", "required": ["a"]}}
    body = {"messages": HELLO, "output_config": {"format": form}, "cache_salt": "maze"}
    first, *_, last = stream(server, body)
    assert (first["type"], last["type"]) == ("message_start", "error")
    assert last["error"]["type"] == "invalid_request_error"


def test_keys_limits_and_the_ledger_are_those_of_chat(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann"), tenant("bob", requests_per_minute=0))
    template = template_file(tmp_path, TEMPLATES["hermes"])
    body = {"messages": HELLO, "max_tokens": 3}
    with harness.Parrot(real_model, *files.flags, "--chat-template", template) as server:

        def send(key, path=MESSAGES, **options):
            return server.request("POST", path, body, headers={"x-api-key": key}, **options)

        for path in MESSAGES, COUNT:
            refusal(server.request("POST", path, body), 401, "authentication_error")
            refusal(send("eve", path), 401, "authentication_error")
        refusal(send("bob"), 429, "rate_limit_error")
        assert send("ann", COUNT).status == send("ann", "/tokenize").status == 200
        reply = send("ann").json()
        headers = {"x-api-key": "bob"}
        assert server.request("POST", COUNT, body, key="ann", headers=headers).status == 200
        events = stream(server, {"messages": HELLO}, key="ann")
        left = next(events)["message"]
        events.close()
        server.wait_until_idle()
    assert files.query("SELECT id, tenant, prompt_tokens, outcome FROM requests") == [
        (reply["id"], "ann", reply["usage"]["input_tokens"], "completed"),
        (left["id"], "ann", reply["usage"]["input_tokens"], "cancelled"),
    ]
