"""Histories that a template would refuse, or would show only in part."""

import itertools
import json
import re

import pytest
from dialects import CHAT, TEMPLATES, calling, chat, parsed, prompt_of, render, tool

TOOLS = [tool("look", at={"type": "string"})]

# Roles take turns, leaving calls and results aside. The system message joins a last user's, and the
# text beside calls is not shown.
TURNS = """\
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- set ns = namespace(users_turn=true) %}
{{- tools | tojson if tools }}
{%- for message in messages[0 if system is none else 1:] %}
{%- if message.role == 'tool' %}
{{- raise_exception('nine') if message.tool_call_id | length != 9 }}<T {{ message.content }}>
{%- elif message.tool_calls %}[TOOL_CALLS]{{ message.tool_calls | tojson }}
{%- elif message.role != ('user' if ns.users_turn else 'assistant') %}{{ raise_exception('turns') }}
{%- else %}{{ '<' + message.role[0] | upper + ' ' }}
{{- system + '\\n\\n' if system and loop.last and ns.users_turn }}
{{- message.content }}>{% set ns.users_turn = not ns.users_turn %}
{%- endif %}
{%- endfor %}"""

# Only users and assistants, by turns, and none of them silent.
PAIRS = """\
{%- for message in messages %}
{{- raise_exception('turns') if message.role != ['user', 'assistant'][loop.index0 % 2] }}
{{- raise_exception('speak') if not message.content }}<{{ message.role }} {{ message.content }}>
{%- endfor %}"""

# It refuses nothing, but shows only the last system message, and neither calls nor results.
QUIET = """\
{{- (messages | selectattr('role', '==', 'system') | list or [{}])[-1].content }}
{%- for message in messages if message.role in ['user', 'assistant'] %}<{{ message.content }}>
{%- endfor %}"""

# The first message is taken for the user's. It shows one call a message, whose result needs a name.
FIRSTS = """\
{%- set start = 1 if messages[0].role == 'system' else 0 %}
{{- messages[0].content if start }}<user {{ tools | tojson if tools }}
{{- messages[start].content + '' }}>
{%- for message in messages[start + 1:] %}
{%- if message.role == 'system' %}{{ raise_exception('too late') }}
{%- elif message.tool_calls %}<tool_call>{{ message.tool_calls[0].function | tojson }}</tool_call>
{%- elif message.role == 'tool' %}<{{ message.name + ' ' + message.content }}>
{%- else %}<{{ message.role }} {{ message.content }}>
{%- endif %}
{%- endfor %}"""

# Neighbours differ in role, and a result must follow a call.
NEIGHBOURS = TEMPLATES["hermes"].replace(
    "{%- for message in messages %}",
    "{%- for message in messages %}{% set last = loop.previtem or {} %}"
    "{{ raise_exception('again') if message.role == last.role }}"
    "{{ raise_exception('whose') if message.role == 'tool' and not last.tool_calls }}",
)
STRICT = {"turns": TURNS, "pairs": PAIRS, "quiet": QUIET, "firsts": FIRSTS, "next": NEIGHBOURS}


def history(letters):
    """Messages whose texts and arguments are the words W0, W1..., and how many there are.
    s is a system message, u a user's, a an answer, e an empty one, c a call, d two, r a call with
    a remark, and t a result."""
    words = (f"W{number}." for number in itertools.count())
    messages, ids = [], []
    for letter in letters:
        if letter in "cdr":
            remark = next(words) if letter == "r" else None
            calls = [("look", {"at": next(words)}) for _ in range(1 + (letter == "d"))]
            messages.append(calling(*calls, content=remark, dump=True))
            ids = [call["id"] for call in messages[-1]["tool_calls"]]
        elif letter == "t":
            answered = ids.pop(0) if ids else "long_forgotten"
            messages.append({"role": "tool", "tool_call_id": answered, "content": next(words)})
        else:
            role = {"s": "developer", "u": "user"}.get(letter, "assistant")
            messages.append({"role": role, "content": None if letter == "e" else next(words)})
    return messages, int(next(words)[1:-1])


def shown(server, letters, **body):
    return prompt_of(server, messages=history(letters)[0], **body)


@pytest.mark.parametrize("name", STRICT)
def test_any_history_is_served_with_nothing_left_out(serve, name):
    server = serve(STRICT[name])
    pieces = ["s", "u", "a", "e", "c", "t", "ct", "rt", "dtt"]
    histories = [a + b for a in pieces for b in ["", *pieces]]
    histories += [f"su{letters}u" for letters in histories]
    for number, letters in enumerate(histories):
        messages, count = history(letters)
        prompt = prompt_of(server, messages=messages, tools=TOOLS if number % 2 else None)
        found = [int(word) for word in re.findall(r"W(\d+)\.", prompt)]
        assert sorted(found) == list(range(count)), letters
        assert ("Does look." in prompt) == bool(number % 2), letters
        assert found == sorted(found) or re.search("s|d|[cr][ar]", letters), letters


def test_a_user_may_interrupt_after_a_result(serve):
    assert shown(serve(TURNS), "uctu").endswith("<T W2.><A ><U W3.>")


@pytest.mark.parametrize("name", STRICT)
def test_repairs_leave_earlier_turns_as_they_were(serve, name):
    letters = "audttuuasuctctaurtau"
    prompts = [
        shown(serve(STRICT[name]), letters[:end], tools=TOOLS) for end in (2, 5, 7, 10, 14, 16, 20)
    ]
    for earlier, later in itertools.pairwise(prompts):
        last_word = earlier.rindex("W")
        assert later.startswith(earlier[:last_word])


def test_a_last_system_message_reads_the_same_once_it_is_answered(serve):
    counting = (
        "{% for message in messages %}"
        "{{ raise_exception('turns') if (message.role == 'user') != (loop.index0 % 2 == 0) }}"
        "<{{ message.role }} {{ message.content }}>{% endfor %}"
    )
    assert shown(serve(counting), "usau").startswith(shown(serve(counting), "us"))


@pytest.mark.parametrize(
    ("name", "letters"),
    [
        ("turns", "suctau"),
        ("turns", "uactu"),
        ("pairs", "uau"),
        ("quiet", "uasuu"),
        ("next", "ucu"),
    ],
)
def test_a_history_that_a_template_shows_whole_is_not_touched(serve, name, letters):
    sent, _ = history(letters)
    meant = [
        message | {"content": message["content"] or ""}
        for message in json.loads(json.dumps(sent).replace("developer", "system"))
    ]
    for call in (call for message in meant for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    expected = render(STRICT[name], meant, add_generation_prompt=True)
    assert prompt_of(serve(STRICT[name]), messages=sent) == expected


def test_calls_and_results_with_no_ids_are_paired_in_order(serve):
    messages, _ = history("udtt")
    for owner in [*messages[1]["tool_calls"], *messages[2:]]:
        owner.pop("id", None), owner.pop("tool_call_id", None)
    assert "<T W3.><T W4.>" in prompt_of(serve(TURNS), messages=messages)
    prompt = prompt_of(serve("llama3_json"), messages=messages)
    assert re.findall(r"W(\d)", prompt) == list("01324")


def test_the_older_form_of_a_call_and_null_content_are_served(serve):
    function = {"name": "look", "arguments": '{"at": "sea"}'}
    old = [
        {"role": "user", "content": None},
        {"role": "assistant", "content": None, "function_call": function},
        {"role": "function", "name": "look", "content": "Blue"},
    ]
    new = [
        {"role": "user", "content": ""},
        {"role": "assistant", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "Blue"},
    ]
    assert prompt_of(serve("hermes"), messages=old) == prompt_of(serve("hermes"), messages=new)
    assert "Blue" in prompt_of(serve(PAIRS), messages=old)


@pytest.mark.parametrize(
    "parameters", [None, [], True, {"type": "object"}, {"properties": {"at": {"type": ["null"]}}}]
)
def test_a_template_that_stumbles_on_a_schema_does_not_refuse_its_tool(serve, parameters):
    fussy = (
        "{% for tool in tools %}{{ tool.function.name + tool.function.description }}"
        "{% for key, schema in tool.function.parameters.properties.items() %}"
        "{{ key + ': ' + schema.type }}{% endfor %}{% endfor %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    tools = [{"type": "function", "function": {"name": "gaze", "parameters": parameters}}]
    assert "gaze" in shown(serve(fussy), "u", tools=tools)


def test_a_system_message_after_a_result_leaves_the_turns_reasoning_in_place(serve):
    forgetful = """\
{%- for message in messages %}
{{- raise_exception('too late') if message.role == 'system' and not loop.first }}
{%- set is_current = not messages[loop.index:] | selectattr('role', '==', 'user') | list %}
{{- '<' + message.role }} {{ message.reasoning_content if is_current }}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}>
{%- endfor %}"""
    messages, _ = history("suctctss")
    messages[2]["reasoning"] = "Hm."
    before, after = (prompt_of(serve(forgetful), messages=messages[:end]) for end in (4, 8))
    assert "Hm." in before and after.startswith(before)
    assert after.endswith("<tool W5.\n\nW6.\n\nW7.>")


def test_a_template_that_recurses_without_end_on_a_schema_still_shows_its_tool(serve):
    endless = (
        "{% macro name(schema) %}{{ schema.type or name(schema) }}{% endmacro %}"
        "{% for tool in tools %}{{ tool.function.name + name(tool.function.parameters) }}"
        "{% endfor %}{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    tools = [{"type": "function", "function": {"name": "gaze", "parameters": {"type": None}}}]
    assert "gaze" in shown(serve(endless), "u", tools=tools)


def test_a_template_that_knows_nothing_of_tools_shows_them_and_their_calls(parrot):
    messages, _ = history("suctu")
    body = {"messages": messages, "tools": TOOLS}
    prompt = prompt_of(parrot, **body)
    assert (
        prompt.startswith("<|im_start|>system\nW0.\n\n")
        and json.dumps(TOOLS[0]["function"]) in prompt
    )
    (call,) = re.findall(r"assistant\n(<tool_call>.*?)<\|im_end\|>", prompt, re.DOTALL)
    assert parsed(chat(parrot, cache_salt=f"say:{call}", **body)) == [("look", {"at": "W2."})]

    tokens = parrot.post("/tokenize", body)["tokens"]
    reply = parrot.post(
        CHAT,
        body | {"max_tokens": len(tokens), "skip_special_tokens": False, "tool_choice": "none"},
    )
    assert reply["usage"]["prompt_tokens"] == len(tokens)
    assert reply["choices"][0]["message"]["content"] == prompt
