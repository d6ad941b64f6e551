"""Conversations in, and reasoning and tool calls out. Each test says what the model writes."""

import json
import re

import pytest
from dialects import (
    CHAT,
    TEMPLATES,
    calling,
    chat,
    parsed,
    prompt_of,
    render,
    tool,
    written,
)
from operator_files import run

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
TOOLS = [tool("note", text=TEXT, pin=TEXT, size=NUMBER, tags={"type": "array"}), tool("ping")]
NOTE = {
    "text": 'It\'s "é}" (a, b)\n🦊',
    "pin": "12",
    "size": -0.1,
    "tags": [True, None, {"a": "'"}],
}
ASK = {"role": "user", "content": "Go on."}


def hear(server, text, **body):
    return chat(server, **{"cache_salt": "say:" + text, "tools": TOOLS} | body)


@pytest.mark.parametrize("syntax", TEMPLATES)
def test_calls_come_back_as_the_template_wrote_them_and_no_cut_shows_markup(serve, syntax):
    is_bare = syntax == "llama3_json"
    calls = [("note", NOTE), ("ping", {})][: 1 if is_bare else 2]
    content = "" if is_bare else "At once."
    text = written(syntax, calling(*calls, content=content) | {"reasoning_content": "Hm.\n\nSo."})
    server = serve(syntax)
    whole = hear(server, text)
    assert (whole["reasoning"], whole["content"]) == ("Hm.\n\nSo.", content)
    assert (parsed(whole), whole["finish"]) == (calls, "tool_calls")

    for count in range(1, server.post("/tokenize", {"prompt": text})["count"] + 1):
        cut = hear(server, text, max_tokens=count)
        assert cut["finish"] == "length" and len(cut["calls"]) <= len(calls)
        assert whole["reasoning"].startswith(cut["reasoning"])
        assert content.startswith(cut["content"].rstrip())
        for (name, arguments), (whole_name, whole_arguments) in zip(cut["calls"], whole["calls"]):
            assert name == whole_name and whole_arguments.startswith(arguments.rstrip("\ufffd"))


@pytest.mark.parametrize("syntax", TEMPLATES)
def test_a_turn_ends_at_its_first_call_unless_calls_may_be_parallel(serve, syntax):
    text = "; ".join(written(syntax, calling(call)) for call in [("ping", {}), ("note", NOTE)])
    assert len(hear(serve(syntax), text)["calls"]) == 2
    reply = hear(serve(syntax), text, parallel_tool_calls=False)
    assert (reply["calls"], reply["finish"]) == ([("ping", "{}")], "tool_calls")


@pytest.mark.parametrize(
    ("syntax", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>So.', "So.", {}),
        ("hermes", 'A\n<tool_call>[{"name": "f"}]</tool_call>\nB', "A\nB", {}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}\n</tool_call>\n', "", {}),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>\\\\"}}</tool_call>',
            "",
            {"a": "</tool_call>\\"},
        ),
        ("llama3_json", '{"type": "function", "name": "ping", "parameters": {}}', "", {}),
        ("mistral", '[TOOL_CALLS]f{"a": 1} Done.', "Done.", {"a": 1}),
        ("lfm2", '<|tool_call_start|>[{"name": "f", "arguments": {}}]<|tool_call_end|>', "", {}),
        (
            "lfm2",
            '<|tool_call_start|>[f(a="\\x41\\n\\d\\U0001f98a", b=(1e3,), c="""x""",)]'
            "<|tool_call_end|>Wait.",
            "Wait.",
            {"a": "A\n\\d🦊", "b": [1000], "c": "x"},
        ),
    ],
)
def test_a_call_is_read_as_models_really_write_it(serve, syntax, text, content, calls):
    reply = hear(serve(syntax), text)
    assert (reply["content"], [arguments for _, arguments in parsed(reply)]) == (content, [calls])


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("hermes", " \n<b> 1 < 2 <tool_\n"),
        ("hermes", "Write <tool_call> and then </tool_call> "),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": 5}'),
        ("hermes", "<thin"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a></tool_call>"),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", '[{"size": 1, "name": "ping"}]'),
        ("llama3_json", 'Use {"name": "ping", "parameters": {}}'),
        ("lfm2", "<|tool_call_start|>[f(a=b)]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[f(a=" + "[" * 100 + "]" * 100 + ")]"),
    ],
)
def test_what_is_no_call_comes_back_whole_as_text(serve, syntax, text):
    reply = hear(serve(syntax), text)
    assert reply == {"reasoning": "", "content": text, "calls": [], "finish": "stop"}


def test_a_value_between_tags_takes_its_type_from_the_schema(serve):
    maybe = {"anyOf": [TEXT, {"type": "null"}]}
    arguments = {"a": "None", "b": None, "c": "1", "d": 1, "e": "1 b"}
    text = written("qwen3_coder", calling(("f", arguments)))
    reply = hear(serve("qwen3_coder"), text, tools=[tool("f", a=TEXT, b=maybe, c=maybe)])
    assert parsed(reply) == [("f", arguments)]


def test_no_call_is_read_without_a_tool_to_call(serve):
    text = written("hermes", calling(("ping", {})))
    for body in ({"tools": []}, {"tool_choice": "none"}):
        assert hear(serve("hermes"), text, **body)["content"] == text


def test_a_call_that_a_stop_string_cuts_does_not_finish_as_a_call(serve):
    reply = hear(serve("hermes"), written("hermes", calling(("note", NOTE))), stop="pin")
    assert (reply["content"], reply["finish"]) == ("", "stop")


@pytest.mark.parametrize(
    ("syntax", "pattern"),
    [("hermes", r"call_\w{24}"), ("mistral", "[a-zA-Z0-9]{9}"), ("kimi_k2", "functions.ping:2")],
)
def test_a_call_has_the_id_that_its_model_expects_back(serve, syntax, pattern):
    messages = [ASK, calling(("ping", {}), ("ping", {}), dump=True)]
    salt = "say:" + written(syntax, calling(("ping", {})))
    body = {"messages": messages, "tools": TOOLS, "cache_salt": salt}
    message = serve(syntax).post(CHAT, body)["choices"][0]["message"]
    assert message["content"] is None and re.fullmatch(pattern, message["tool_calls"][0]["id"])


def test_usage_counts_the_tokens_of_reasoning(serve):
    server = serve("hermes")

    def counted(text, **body):
        usage = server.post(CHAT, {"messages": [ASK], "cache_salt": f"say:{text}", **body})["usage"]
        return usage["completion_tokens_details"]["reasoning_tokens"]

    assert counted("<think>one two three</think>four five") == 4
    assert counted("<think>one two three</think>four five", n=2, include_reasoning=False) == 8
    assert counted("one two three", reasoning_effort="low", max_tokens=2) == 2
    assert counted("one two") == counted("<think>\n\n</think>one two") == 0


def test_the_prompt_says_whether_reasoning_has_begun(serve):
    def split(text, **body):
        reply = hear(serve("hermes"), text, **body)
        return reply["reasoning"], reply["content"]

    assert split("a</think>\nb") == ("", "a</think>\nb")
    assert split("\n<think>a</think>\nb <think>") == ("a", "b <think>")
    assert split("a</think>\nb", chat_template_kwargs={"enable_thinking": True}) == ("a", "b")
    assert split("a <tool_call> </thi", reasoning_effort="low") == ("a <tool_call> </thi", "")
    assert split("<think>a", reasoning_effort="none") == ("", "<think>a")
    assert split("a</think>b", think=True) == split("a</think>b", think="low") == ("a", "b")
    assert split("<think>a", reasoning={"enabled": False}) == ("", "<think>a")
    assert split("a", reasoning={"effort": "none"}, reasoning_effort="high") == ("a", "")
    assert split("<think>a</think>b", include_reasoning=False) == ("", "b")
    for begun, expected in [("<think>So", ("a", "b")), ("<think></think>So", ("", "a</think>b"))]:
        messages = [ASK, {"role": "assistant", "content": begun}]
        assert split("a</think>b", messages=messages, continue_final_message=True) == expected


def test_flags_override_the_template(serve):
    server = serve("hermes", "--tool-call-parser", "mistral", "--reasoning-parser", "mistral")
    reply = hear(server, "[THINK]a[/THINK]<think>[TOOL_CALLS]ping[ARGS]{}")
    assert (reply["reasoning"], reply["content"], parsed(reply)) == ("a", "<think>", [("ping", {})])
    for flag in ("--tool-call-parser", "--reasoning-parser"):
        assert f"{flag}: must be" in run("serve", "any", flag, "x", status=1)


def test_a_model_whose_calls_cannot_be_read_is_not_left_to_make_them(serve):
    server = serve(TEMPLATES["granite"].replace("<|tool_call|>", "Action: "))
    error = server.request("POST", CHAT, {"messages": [ASK], "tools": TOOLS}).error(400)
    assert error["code"] == "unsupported_parameter"
    assert parsed(hear(server, hermes("ping"), tool_choice="required")) == [("ping", {})]


def allows(server, text, **body):
    return hear(server, text, **body)["finish"] != "length"


def hermes(name, **arguments):
    return written("hermes", calling((name, arguments))).lstrip()


SIZED = [tool("exact", strict=True, size=NUMBER), tool("loose", size=NUMBER)]
GOOD, BAD = hermes("exact", size=1), hermes("exact", size="1")
LOOSE = hermes("loose", size="1")


@pytest.mark.parametrize(
    ("choice", "allowed", "forbidden"),
    [
        (
            "auto",
            ["", "Hi.", "So:\n" + GOOD, f"{GOOD}\n{LOOSE}", f"<think>{BAD}</think>\n\n{GOOD}"],
            [BAD, "So:\n" + BAD, f"{GOOD}\n{BAD}", hermes("other"), f"<think></think>{BAD}"],
        ),
        (
            "required",
            [GOOD, f"{GOOD}\n{GOOD}", f"<think>a</think>\n\n{GOOD}"],
            ["", "So:\n" + GOOD, BAD, LOOSE, "<think>a</think>Hi."],
        ),
        ({"type": "function", "function": {"name": "loose"}}, [hermes("loose", size=1)], [GOOD]),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": SIZED[1:]}},
            ["Hi.", LOOSE],
            [GOOD],
        ),
    ],
)
def test_tool_choice_and_strict_decide_what_may_be_written(serve, choice, allowed, forbidden):
    body = {"tools": SIZED, "tool_choice": choice}
    assert [
        text for text in allowed + forbidden if allows(serve("hermes"), text, **body)
    ] == allowed


def test_a_strict_call_with_no_marker_is_held_too(serve):
    good, bad = (written("llama3_json", calling(("exact", {"size": size}))) for size in (1, "1"))
    texts = [
        "Hi {}",
        "[1]",
        good,
        f"<think></think>{good}",
        bad,
        f" [{bad}]",
        f"<think></think>{bad}",
    ]
    assert [text for text in texts if allows(serve("llama3_json"), text, tools=SIZED)] == texts[:4]


def test_a_schema_binds_the_answer_but_not_reasoning_or_calls(serve):
    def allowed(*texts, **body):
        body["response_format"] = {"type": "json_object"}
        return [allows(serve("hermes"), text, **body) for text in texts]

    texts = [
        "{}",
        "<think>No JSON.</think>\n{}",
        "No JSON.</think>{}",
        "<think>{}</think>No.",
        GOOD,
    ]
    assert allowed(*texts, tools=[]) == [True, True, False, False, False]
    assert allowed(*texts, tools=SIZED) == [True, True, False, False, True]
    assert allowed(*texts, tools=[], reasoning_effort="low") == [False, True, True, False, False]
    assert allowed(*texts, tools=[], reasoning_effort="none") == [True, False, False, False, False]


def test_white_space_cannot_lead_a_model_that_is_bound_into_reasoning(serve):
    body = {"messages": [ASK], "response_format": {"type": "json_object"}}
    reply = serve("hermes").post(CHAT, body | {"cache_salt": "say:\n<think>"})
    assert reply["usage"]["completion_tokens"] == 0


def test_a_model_with_no_token_to_begin_reasoning_cannot_escape_a_schema_by_it(serve):
    server = serve("hermes", "--reasoning-parser", "granite")
    text = "Here is my thought process: Hm. Here is my response: {}"
    assert hear(server, text)["reasoning"] == "Hm."
    assert not allows(server, text, response_format={"type": "json_object"})


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "array", "items": NUMBER, "not": {"uniqueItems": True}},
        {"type": "string", "pattern": r"(a+)\1"},
        {"$ref": "elsewhere.json"},
        {"type": "list", "required": True},
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(serve, odd):
    server = serve("hermes")
    value = "aa" if "pattern" in odd else [1]
    body = {"tools": [tool("odd", a=odd, size=NUMBER)], "tool_choice": "required"}
    assert allows(server, hermes("odd", a=value, size=1), **body)
    assert not allows(server, hermes("odd", a=value, size="1"), **body)
    assert not allows(server, hermes("odd", a=value), **body)
    body = {"messages": [ASK], "tools": [tool("odd", strict=True, a=odd)]}
    error = server.request("POST", CHAT, body).error(400)
    assert error["param"] == "tools" and "odd" in error["message"]


def test_a_schema_that_is_too_large_to_enforce_still_gives_a_call(serve):
    vast = {"type": "string", "pattern": "^(a{1,999}b{1,999}){1,999}$"}
    body = {"tools": [tool("vast", a=vast)], "tool_choice": "required"}
    assert allows(serve("hermes"), hermes("vast", a="ab"), **body)
    assert not allows(serve("hermes"), "Hi.", **body)


def test_the_arguments_of_a_held_call_are_always_an_object(serve):
    def offer(parameters, strict=False):
        function = {"name": "f", "parameters": parameters, "strict": strict}
        return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}

    server = serve("hermes")
    for parameters in TEXT, {"$ref": "#/$defs/a", "$defs": {"a": TEXT}}:
        body = {"messages": [ASK], "max_tokens": 1} | offer(parameters, strict=True)
        assert server.request("POST", CHAT, body).error(400)["param"] == "tools"
        assert allows(server, hermes("f"), **offer(parameters))
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    for parameters in (
        {"type": ["object", "null"]},
        {"$ref": "#/$defs/node", "$defs": {"node": node}},
    ):
        assert allows(server, hermes("f", next={"next": {}}), **offer(parameters))
        assert not allows(server, hermes("f").replace("{}", "null"), **offer(parameters))


def result(number):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": f"result {number}"}


@pytest.mark.parametrize("syntax", [name for name in TEMPLATES if name != "llama3_json"])
def test_a_history_as_clients_send_it_renders_as_in_transformers(serve, syntax):
    calls = [("note", NOTE), ("ping", {})]
    extras = {"content": None, "refusal": None, "function_call": None, "reasoning": "Hm."}
    done = {"role": "assistant", "content": "Done."}
    sent = [
        ASK,
        calling(*calls, dump=True) | extras,
        result(0),
        result(1),
        done | {"tool_calls": []},
    ]
    meant = [ASK, calling(*calls) | {"reasoning_content": "Hm."}, result(0), result(1), done]
    expected = render(TEMPLATES[syntax], meant, tools=TOOLS, add_generation_prompt=True)
    assert prompt_of(serve(syntax), messages=sent, tools=TOOLS) == expected


def test_a_template_that_takes_one_call_at_a_time_gets_each_with_its_result(serve):
    both = calling(("note", NOTE), ("ping", {}))
    first, second = (both | {"tool_calls": [call]} for call in both["tool_calls"])
    meant = [ASK, first, result(0), second, result(1), result(7), ASK]
    sent = [ASK, both, result(1), result(7), result(0), ASK]
    expected = render(TEMPLATES["llama3_json"], meant, add_generation_prompt=True)
    assert prompt_of(serve("llama3_json"), messages=sent) == expected


def test_a_template_that_knows_of_calls_but_leaves_them_out_gets_them_as_content(serve):
    server = serve("<|tool_call|>{% for message in messages %}{{ message.content }};{% endfor %}")
    message = calling(("note", NOTE), ("<|tool_call|>", {}), content="So:")
    prompt = prompt_of(server, messages=[message, ASK])
    assert prompt == f"<|tool_call|>{written('granite', message)};Go on.;"
    own, *rest = server.post("/tokenize", {"messages": [message]})["tokens"]
    assert rest.count(own) == 1


STRICT_ROLES = """\
{%- for message in messages %}
{{- raise_exception('take turns') if message.role == (loop.previtem or {}).role }}
{{- raise_exception('speak up') if not message.content and not loop.last }}
{{- message.role }}: {{ message.content }};
{%- endfor %}"""


def test_messages_are_joined_or_left_out_only_where_the_template_would_refuse_them(serve):
    said = [("system", "A"), ("developer", "B"), ("user", "C"), ("assistant", None), ("user", "D")]
    said += [("user", ""), ("user", "E"), ("assistant", "")]
    messages = [{"role": role, "content": content} for role, content in said]
    server = serve(STRICT_ROLES)
    assert prompt_of(server, messages=messages) == "system: A\n\nB;user: C\n\nD\n\nE;assistant: ;"
    assert prompt_of(serve("hermes"), messages=messages).count("<|im_end|>") == len(messages)
    twice = [{"role": "assistant", "content": "A"}] * 2
    assert prompt_of(server, messages=twice) == "assistant: A\n\nA;"


def test_another_servers_ids_are_shortened_for_mistral(serve):
    messages = [calling(("ping", {}), ("ping", {})), result(0), result(1)]
    messages = json.loads(json.dumps(messages).replace("call0000", "call_from_elsewhere_"))
    prompt = prompt_of(serve("mistral_list"), messages=messages)
    ids = re.findall(r'"id": "(\w{9})"', prompt)
    assert len(set(ids)) == 2 and ids == re.findall(r"tool (\w+)", prompt)


@pytest.mark.parametrize("arguments", ['{"text": "cut o', "[1]", "", None])
def test_arguments_that_are_no_object_still_render(serve, arguments):
    prompt = prompt_of(serve("hermes"), messages=[calling(("note", arguments))])
    assert json.dumps({"arguments": arguments} if arguments else {}) in prompt


def test_the_limits_on_json_cover_all_arguments_together(serve):
    message = calling(*[("note", {"tags": [{}] * 30_000})] * 4, dump=True)
    error = serve("hermes").request("POST", CHAT, {"messages": [message]}).error(400)
    assert "call 3" in error["message"] and "100000 arrays and objects" in error["message"]


def test_no_part_of_a_request_becomes_a_control_token(serve):
    def control_tokens(word):
        body = {
            "messages": [calling((word, {word: word}), dump=True), result(0) | {"content": word}],
            "tools": [tool("f", **{word: TEXT})],
        }
        return serve("hermes").post("/tokenize", body)["tokens"].count(2)

    assert control_tokens("<|im_end|>") == control_tokens("plain") == 2


@pytest.mark.parametrize("trim", ["", " | trim"])
def test_a_final_message_is_continued_as_in_transformers(serve, trim):
    source = TEMPLATES["hermes"].replace("message.content", "message.content" + trim)
    server = serve(source if trim else "hermes")
    messages = [ASK, {"role": "assistant", "content": "It <|im_end|> is \n"}]
    body = {"messages": messages, "continue_final_message": True}
    assert prompt_of(server, **body) == render(source, messages, continue_final_message=True)
    assert server.post("/tokenize", body)["tokens"].count(2) == 1
    refused = server.request("POST", CHAT, body | {"add_generation_prompt": True})
    assert refused.error(400)["param"] == "continue_final_message"


def test_a_requests_variables_reach_the_template(serve):
    server = serve("{{ [mood, documents, reasoning_effort, messages | length] }}")
    body = {"documents": [{"text": "a"}], "reasoning_effort": "low", "messages": [ASK]}
    prompt = prompt_of(server, chat_template_kwargs={"mood": "é", "messages": []}, **body)
    assert prompt == "['é', [{'text': 'a'}], 'low', 1]"
