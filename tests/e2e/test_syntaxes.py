"""The syntaxes of Gemma 4, gpt-oss, GLM, DeepSeek, Nemotron and Phi, and arguments that are held to
a schema in a notation other than JSON."""

import json
import os
import random
from pathlib import Path

import jsonschema
import pytest
from dialects import CHAT, FRAME, TEMPLATES, calling, listed, parsed, prompt_of, render, tool
from test_chat import ASK, NOTE, NUMBER, TEXT, TOOLS, allows, hear, result

CONTROL_TOKENS = """<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>
    <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_call|> <|/tool_call|> [THINK]
    [/THINK] [TOOL_CALLS] [ARGS] <｜tool▁sep｜> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜>
    <｜tool▁call▁begin｜> <｜tool▁call▁end｜>""".split()

GEMMA = """\
{%- macro show(value) %}
{%- if value is string %}<|"|>{{ value }}<|"|>
{%- elif value is mapping %}{
{%- for key in value | sort %}{{ ',' if not loop.first }}{{ key }}:{{ show(value[key]) }}
{%- endfor %}}
{%- elif value is sequence %}[
{%- for item in value %}{{ ',' if not loop.first }}{{ show(item) }}{% endfor %}]
{%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- for tool in tools or [] %}{{ show(tool) }}{% endfor %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' }}
{{- '<|channel>thought\\n' + message.reasoning_content + '\\n<channel|>'
    if message.reasoning_content }}
{{- message.content }}
{%- for call in message.tool_calls -%}
<|tool_call>call:{{ call.function.name }}{{ show(call.function.arguments) }}<tool_call|>
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\\n' }}{{ '<|channel>thought\\n<channel|>' if enable_thinking == false }}
{%- endif %}"""

HARMONY = """\
<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}
{{- tools | tojson if tools }}<|end|>
{%- for message in messages %}
{%- if message.role != 'assistant' -%}
<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>
{%- elif message.tool_calls %}
{{- raise_exception('one or the other') if message.thinking and message.content }}
{%- set call, aside = message.tool_calls[0].function, message.thinking or message.content %}
{{- '<|start|>assistant<|channel|>analysis<|message|>' + aside + '<|end|>' if aside -}}
<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>
{{- call.arguments | tojson }}<|call|>
{%- else -%}
<|start|>assistant<|channel|>final<|message|>{{ message.content }}<|end|>
{%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""


def deepseek(call, separator):
    one = "<｜tool▁call▁begin｜>" + call + "<｜tool▁call▁end｜>"
    return listed("<｜tool▁calls▁begin｜>", one, "<｜tool▁calls▁end｜>", separator)


ARGUMENTS = "{{ arguments | tojson }}"
CALLS = {
    "glm47": "<tool_call>{{ name }}{% for key, value in arguments.items() %}<arg_key>{{ key }}"
    "</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>"
    "{% endfor %}</tool_call>",
    "deepseek_v3": deepseek(
        "function<｜tool▁sep｜>{{ name }}\n```json\n" + ARGUMENTS + "\n```", "\\n"
    ),
    "deepseek_v31": deepseek("{{ name }}<｜tool▁sep｜>" + ARGUMENTS, ""),
    "nemotron_json": listed("<TOOLCALL>[", "{{ call.function | tojson }}", "]</TOOLCALL>"),
    "phi4_mini_json": "{# <|/tool|> #}"
    + listed("<|tool_call|>[", "{{ call.function | tojson }}", "]<|/tool_call|>"),
}
SOURCES = {name: FRAME.replace("CALL", call) for name, call in CALLS.items()} | {
    "gemma4": GEMMA,
    "qwen3_coder": TEMPLATES["qwen3_coder"]
    .replace("{{ arguments[key] }}", "{{ arguments[key] if arguments[key] is string else @ }}")
    .replace("@", "arguments[key] | tojson"),
}
NOTATIONS = ["qwen3_coder", "glm47", "gemma4"]


def written(syntax, *calls, **message):
    text = render(SOURCES[syntax], [calling(*calls) | message])
    return text.split("\n", 1)[1].removesuffix("<|im_end|>\n")


def assert_no_cut_shows_markup(server, text, whole):
    for count in range(1, server.post("/tokenize", {"prompt": text})["count"], 5):
        cut = hear(server, text, max_tokens=count)
        assert cut["finish"] == "length" and len(cut["calls"]) <= len(whole["calls"])
        assert whole["reasoning"].startswith(cut["reasoning"])
        assert whole["content"].startswith(cut["content"].rstrip())
        for (name, arguments), (whole_name, whole_arguments) in zip(cut["calls"], whole["calls"]):
            assert name == whole_name and whole_arguments.startswith(arguments.rstrip("\ufffd"))


@pytest.mark.parametrize("syntax", [*CALLS, "gemma4"])
def test_calls_come_back_as_the_template_wrote_them_and_may_be_required(serve, syntax):
    server = serve(SOURCES[syntax])
    calls = [("note", NOTE), ("ping", {})]
    text = written(syntax, *calls, content="At once.", reasoning_content="Hm.\n\nSo.")
    whole = hear(server, text)
    assert (whole["reasoning"], whole["content"]) == ("Hm.\n\nSo.", "At once.")
    assert (parsed(whole), whole["finish"]) == (calls, "tool_calls")
    assert_no_cut_shows_markup(server, text, whole)
    assert parsed(hear(server, text, parallel_tool_calls=False)) == calls[:1]

    assert not allows(server, text, tool_choice="required")
    forced = hear(server, written(syntax, *calls, reasoning_content="Hm."), tool_choice="required")
    assert (parsed(forced), forced["finish"]) == (calls, "tool_calls")
    assert not allows(server, written(syntax, ("note", {"pin": "1"})), tool_choice="required")


PLACE = {"type": "object", "properties": {"y": NUMBER, "x": TEXT}, "required": ["y"]}
VALUES = [
    (TEXT, ["", "12", "null", ' "a\\"\n<b>\n', "[1]"], []),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ['"\n', "ééé"], ["a", "abcd"]),
    ({"type": "string", "pattern": r'^\d"\\$'}, ['1"\\'], ["1"]),
    ({"type": "string", "format": "date"}, ["2030-01-31"], ["2030-13-01"]),
    ({"enum": ["1", 'a"']}, ["1", 'a"'], ["2"]),
    ({"anyOf": [{"type": "string", "maxLength": 1}, {"type": "null"}]}, [None, "a"], ["ab"]),
    ({"type": "integer", "minimum": 2}, [2], [1, "a"]),
    ({"type": "array", "items": PLACE}, [[], [{"y": 1}, {"y": 2, "x": "\\/"}]], [[{"x": ""}]]),
    ({}, [1, "a", {"b": [True]}], []),
]


@pytest.mark.parametrize("syntax", NOTATIONS)
def test_a_strict_tool_is_held_to_its_schema_in_the_models_own_notation(serve, syntax):
    server = serve(SOURCES[syntax])
    for schema, good, bad in VALUES:
        tools = [tool("f", strict=True, b=schema, c=NUMBER)]
        for value in good:
            call = ("f", {"b": value, "c": 1})
            assert parsed(hear(server, "So:" + written(syntax, call), tools=tools)) == [call]
        for arguments in [*({"b": value, "c": 1} for value in bad), {"c": 1}]:
            assert not allows(server, written(syntax, ("f", arguments)), tools=tools), arguments


def test_gemma_may_write_properties_in_the_order_that_it_was_shown(serve):
    function = {"name": "f", "strict": True, "parameters": PLACE}
    call = ("f", {"x": "a", "y": 1})
    tools = [{"type": "function", "function": function}]
    assert parsed(hear(serve(GEMMA), written("gemma4", call), tools=tools)) == [call]


@pytest.mark.parametrize(
    ("syntax", "text", "properties"),
    [
        (
            "qwen3_coder",
            '<tool_call>\n{"name": "f", "arguments": {"a": "1"}}\n</tool_call>',
            {"a": {"type": ["string", "integer"]}},
        ),
        ("glm47", '<tool_call>f{"a b": "1"}</tool_call>', {"a b": TEXT}),
        ("gemma4", '<|tool_call>call:f{"a:b": "1"}<tool_call|>', {"a:b": TEXT}),
    ],
)
def test_json_stands_in_for_what_a_notation_cannot_say(serve, syntax, text, properties):
    reply = hear(serve(SOURCES[syntax]), text, tools=[tool("f", strict=True, **properties)])
    assert parsed(reply) == [("f", dict.fromkeys(properties, "1"))]


@pytest.mark.parametrize("syntax", NOTATIONS)
def test_whatever_a_mask_allows_is_read_as_valid_arguments(serve, syntax):
    """Where a mask forbids the prompt's token, the parrot takes the next that it allows."""
    server, generator = serve(SOURCES[syntax]), random.Random(0)
    noise = ['<|"|>', "</arg_value>", "\n</parameter>\n", "</function>", *'"\\\n{}[],:1aé<']
    bounded = [schema for schema, _, _ in VALUES[1:7]]
    sets = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}
    finished = 0
    for _ in range(12):
        a, b = generator.sample([*bounded, sets, {"type": "string", "maxLength": 30}], 2)
        (offered,) = tools = [tool("f", strict=True, a=a, b=b)]
        body = {
            "messages": [{"role": "assistant", "content": "".join(generator.choices(noise, k=40))}],
            "tools": tools,
            "tool_choice": offered,
            "reasoning_effort": "none",
            "max_tokens": 400,
        }
        (choice,) = server.post(CHAT, body)["choices"]
        if choice["finish_reason"] != "length":
            (call,) = choice["message"]["tool_calls"]
            arguments = json.loads(call["function"]["arguments"])
            jsonschema.validate(arguments, offered["function"]["parameters"])
            finished += 1
    assert finished >= 10


def test_gemma_may_open_its_channel_again(serve):
    def split(text, **body):
        reply = hear(serve(GEMMA), text, **body)
        return reply["reasoning"], reply["content"], parsed(reply)

    assert split("<|channel>thought\n<channel|>Hi.", reasoning_effort="none") == ("", "Hi.", [])
    assert split("Hi.<|channel>thought\nHm.<channel|>", tools=[]) == ("Hm.", "Hi.", [])
    assert split("Hi.<channel|>", reasoning_effort="none") == ("", "Hi.", [])
    call = ("note", {"text": "<channel|>"})
    assert split("<|channel>thought\nHm." + written("gemma4", ("ping", {})))[2] == [("ping", {})]
    assert split(written("gemma4", call)) == ("", "", [call])


NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Hm.\n\nSo." + NEXT
REMARK = "<|channel|>commentary<|message|>At once." + NEXT
FINAL = "<|channel|>final<|message|>"
HEADERS = [
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    "<|channel|>analysis to=functions.NAME<|message|>",
    " to=functions.NAME<|channel|>commentary json<|message|>",
]


def harmony_call(name, arguments, header=HEADERS[0]):
    return header.replace("NAME", name) + json.dumps(arguments, ensure_ascii=False)


@pytest.mark.parametrize("header", HEADERS)
def test_harmonys_headers_say_what_each_message_is(serve, header):
    server = serve(HARMONY)
    text = THOUGHT + REMARK + harmony_call("note", NOTE, header)
    whole = hear(server, text + "<|call|>Unheard.")
    assert (whole["reasoning"], whole["content"]) == ("Hm.\n\nSo.", "At once.")
    assert (parsed(whole), whole["finish"]) == ([("note", NOTE)], "tool_calls")
    assert_no_cut_shows_markup(server, text, whole)
    forced = hear(server, THOUGHT + harmony_call("note", NOTE, header), tool_choice="required")
    assert forced == whole | {"content": ""}


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (THOUGHT + FINAL + " 1 <| 2\n<|return|>", "Hm.\n\nSo.", " 1 <| 2\n", []),
        (THOUGHT + THOUGHT + REMARK + FINAL + "Hi.", "Hm.\n\nSo.\nHm.\n\nSo.", "At once.\nHi.", []),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final json<|message|>1", "Hm.", "1", []),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", "1 + 1", "", []),
        ("<|channel|>commentary to=ping<|message|><|call|>", "", "", [("ping", {})]),
        (HEADERS[0].replace("NAME", "note") + "{'size': '1',", "", "", None),
        (FINAL + "It ends with <|end|>.\nSo.", "", "It ends with <|end|>.\nSo.", []),
        ("No header.", "", "No header.", []),
    ],
)
def test_harmony_is_read_as_the_model_really_writes_it(serve, text, reasoning, content, calls):
    reply = hear(serve(HARMONY), text)
    assert (reply["reasoning"], reply["content"]) == (reasoning, content)
    assert reply["finish"] == ("tool_calls" if calls else "stop")
    assert calls is None or parsed(reply) == calls


def test_a_grammar_binds_harmonys_final_channel_and_its_calls(serve):
    def allowed(*texts, **body):
        return [allows(serve(HARMONY), text, **body) for text in texts]

    good, bad = (harmony_call("f", {"a": value}) for value in (1, "1"))
    texts = [THOUGHT + FINAL + "Hi.", THOUGHT + FINAL + "{}", "{}", REMARK + good, good, bad]
    tools = [tool("f", strict=True, a=NUMBER)]
    in_json = {"response_format": {"type": "json_object"}}
    assert allowed(*texts, tools=tools) == [True, True, False, True, True, False]
    assert allowed(*texts, tools=[], **in_json) == [False, True, False, False, False, False]
    assert allowed(*texts, tools=tools, **in_json) == [False, True, False, False, True, False]
    assert allowed(*texts, tools=tools, tool_choice="required") == [False] * 4 + [True, False]
    begun = {"messages": [ASK, {"role": "assistant", "content": "So"}]}
    reply = hear(serve(HARMONY), "{}", continue_final_message=True, **begun, **in_json)
    assert reply["content"] == "{}"


def test_harmonys_history_keeps_the_reasoning_before_a_call(serve):
    sent = calling(("note", NOTE), ("ping", {}), content="At once.", dump=True)
    first, second = (calling(call) for call in [("note", NOTE), ("ping", {})])
    meant = [ASK, first | {"thinking": "Hm.\n\nAt once."}, result(0), second, result(1)]
    messages = [ASK, sent | {"reasoning": "Hm."}, result(0), result(1)]
    expected = render(HARMONY, meant, tools=TOOLS, add_generation_prompt=True)
    assert prompt_of(serve(HARMONY), messages=messages, tools=TOOLS) == expected


@pytest.mark.parametrize("source", [GEMMA, HARMONY], ids=["gemma4", "harmony"])
def test_a_users_text_stays_text(serve, source):
    def control_tokens(word):
        call = calling(("f", {"a": word}), dump=True) | {"reasoning": word}
        messages = [ASK | {"content": word}, call, result(0) | {"content": word}]
        body = {
            "messages": messages,
            "tools": [tool("f", **{word: TEXT})],
            "reasoning_effort": word,
        }
        return [id for id in serve(source).post("/tokenize", body)["tokens"] if id in control]

    control = serve(source).post("/tokenize", {"prompt": "".join(CONTROL_TOKENS)})["tokens"]
    assert control_tokens("".join(CONTROL_TOKENS)) == control_tokens("plain") != []


def test_an_effort_becomes_the_nearest_that_the_model_knows(serve):
    def efforts(source, *asked):
        prompts = (prompt_of(serve(source), messages=[ASK], reasoning_effort=one) for one in asked)
        return [prompt.split("Effort: ")[1].split("<")[0] for prompt in prompts]

    assert efforts(HARMONY, "none", "medium", "max", "odd") == ["low", "medium", "high", "odd"]
    picky = (
        "{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'xhigh'] }}"
        "Effort: {{ reasoning_effort }} {{ thinking }}"
    )
    assert efforts(picky, "none", "medium", "high") == ["low False", "low True", "xhigh True"]


LOOP = "{% for message in messages %}@;{% endfor %}"
CALL = calling(("f", {"a": "é"}))


@pytest.mark.parametrize(
    ("each", "message", "shown"),
    [
        (
            "{{ message.content }}{% for call in message.tool_calls %}"
            "{{ call.function.name + '=' + call.function.arguments }}{% endfor %}",
            CALL,
            'f={"a": "é"};',
        ),
        (
            "{% if message.content is string %}{{ message.content }}{% else %}"
            "{% for part in message.content %}({{ part[part.type] }}){% endfor %}{% endif %}",
            {"role": "assistant", "content": "So.", "reasoning": "Hm."},
            "(Hm.)(So.);",
        ),
        (
            "{{ message.content }}",
            {"role": "assistant", "content": "So.", "reasoning": "?"},
            "So.;",
        ),
    ],
)
def test_a_template_gets_arguments_and_reasoning_in_its_own_form(serve, each, message, shown):
    assert prompt_of(serve(LOOP.replace("@", each)), messages=[ASK, message]) == "Go on.;" + shown


def test_phis_template_gets_the_tools_in_its_system_message(serve):
    each = "{{ message.content }}{{ '<|tool|>' + message.tools + '<|/tool|>' if message.tools }}"
    prompt = prompt_of(serve(LOOP.replace("@", each)), messages=[ASK, CALL], tools=TOOLS[1:])
    functions, calls = [TOOLS[1]["function"]], [CALL["tool_calls"][0]["function"]]
    assert prompt == (
        f"<|tool|>{json.dumps(functions)}<|/tool|>;Go on.;"
        f"<|tool_call|>{json.dumps(calls, ensure_ascii=False)}<|/tool_call|>;"
    )


PUBLISHED = os.environ.get("PAGODA_TEST_TEMPLATES")


@pytest.mark.host_only
@pytest.mark.skipif(not PUBLISHED, reason="PAGODA_TEST_TEMPLATES is not set")
@pytest.mark.parametrize(
    ("name", "syntax", "opening", "ending"),
    [
        ("Qwen3.5-4B", "qwen3_coder", "</think>\n\n", "<|im_end|>"),
        ("google-gemma-4-31B-it", "gemma4", "<|turn>model\n", "<|tool_response>"),
        ("openai-gpt-oss-120b", "openai", "<|start|>assistant", "<|call|>"),
        ("GLM-4.7-Flash", "glm47", "</think>", "<|observation|>"),
        ("GLM-4.6", "glm47", "</think>\n", "<|observation|>"),
        ("moonshotai-Kimi-K2", "kimi_k2", "assistant<|im_middle|>", "<|im_end|>"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qwen3_coder", "</think>", "<|im_end|>"),
        ("NVIDIA-Nemotron-Nano-v2", "nemotron_json", "Assistant\n", "\n<SPECIAL_12>"),
        ("ibm-granite-granite-4.0", "hermes", "assistant<|end_of_role|>", "<|end_of_text|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", "[/INST]", "<|im_end|>"),
    ],
)
def test_a_published_template_renders_as_in_transformers_and_its_calls_are_read(
    serve, name, syntax, opening, ending
):
    source = Path(PUBLISHED, name + ".jinja").read_text()
    server = serve(source)
    assert f"tool calls in {syntax} syntax;" in server.log()
    call = ("note", NOTE | {"tags": ["a", {"b": 1}]})
    messages = [{"role": "system", "content": "Be brief."}, ASK, calling(call), result(0)]
    tokens = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    prompt = render(source, messages, tools=TOOLS, add_generation_prompt=True, **tokens)
    assert prompt_of(server, messages=messages, tools=TOOLS) == prompt

    text = prompt.split(ASK["content"])[1].split(opening)[1].split(ending)[0]
    reply = hear(server, text, reasoning_effort="none")
    assert (reply["content"], parsed(reply), reply["finish"]) == ("", [call], "tool_calls")
