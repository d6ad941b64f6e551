"""Chat templates render byte for byte as in transformers, which runs them on jinja2."""

import json
import random
import struct
import subprocess
from pathlib import Path

import pytest
from harness import BUILD
from jinja2 import TemplateError
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = Path(__file__).with_name("templates")
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

FORECAST = {
    "name": "forecast",
    "description": 'The "weather" in 東京,\nor <anywhere> that isn\'t.',
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {
            "unit": {"type": "string", "enum": ["°C", "°F"]},
            "days": {"type": "array", "items": {"type": "integer"}},
            "place": {"type": "object", "properties": {"x": {"type": "number", "minimum": 0.1}}},
            "note": {"type": ["string", "null"]},
        },
        "required": ["unit"],
    },
}
PING = {"name": "ping", "description": "", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (FORECAST, PING)]
ARGUMENTS = {"unit": 'it\'s "°C"\n', "days": [1, 2], "place": {"x": 1.5e-7, "y": True, "z": None}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_0123_{name}", "type": "function", "function": function}


SYSTEM = say("system", " Be brief.\n")
QUESTION = say("user", "  Héllo 😀 <b>'x'\"\\ \x00 {{ y }}\r\n")
ANSWER = say("assistant", "<think>\nWell.\n</think>\n\nHello.")
RESULT = say("tool", '{"degrees": 21}', tool_call_id="call_0123_forecast")
CALLS = [call("forecast", ARGUMENTS), call("ping", {})]
CHATS = {
    "question": {"messages": [QUESTION]},
    "history": {"messages": [SYSTEM, QUESTION, ANSWER, say("user", "")], "enable_thinking": False},
    "answered": {"messages": [QUESTION, ANSWER], "add_generation_prompt": False},
    "no_tools": {"messages": [say("developer", "Be kind."), QUESTION], "tools": []},
    "tools": {"messages": [SYSTEM, QUESTION], "tools": TOOLS, "documents": [{"z": "é", "a": 1}]},
    "calls": {
        "messages": [QUESTION, say("assistant", "", tool_calls=CALLS), RESULT, RESULT, ANSWER],
        "tools": TOOLS,
    },
    "call_as_text": {
        "messages": [
            QUESTION,
            say("assistant", "So:", tool_calls=[call("ping", "{}")], reasoning_content=" Why "),
            RESULT,
        ],
        "tools": TOOLS,
    },
}


def random_reals(count):
    generator = random.Random(0)
    any_bits = (struct.unpack("d", generator.randbytes(8))[0] for _ in range(count))
    everyday = (round(generator.uniform(-1e3, 1e3), generator.randrange(9)) for _ in range(count))
    return [real for real in (*any_bits, *everyday) if abs(real) < float("inf")]


# What expressions.txt and STATEMENTS refer to.
VARIABLES = {
    "messages": [],
    "text": "Héllo wide  wörld😀",
    "padded": "\u00a0\t a b \x1f\u3000\n",
    "odd": "\x00\x1b\x7f\x85\u00a0\u00ad\u200b\u2028\ue000\U000e0001",
    "numbers": [3, 1, 2],
    "words": ["b", "A", "a", "B", "ca"],
    "values": [None, True, False, 0, 1, 1.0, "", [], {}],
    "reals": [-0.0, 5e-324, *random_reals(200)],
    "person": {"name": "N", "age": 3},
    "schema": {"items": 1},
    "wide": {f"k{number * 7 % 20}": number for number in range(20)},
    "rows": [
        {"name": "p", "size": 2, "tags": ["x", "y"]},
        {"name": "q", "size": 1, "tags": []},
        {"name": "r", "size": 2, "tags": ["z"]},
    ],
}
EXPRESSIONS = [
    "{{ " + line + " }}"
    for line in (TEMPLATES / "expressions.txt").read_text(encoding="utf-8").splitlines()
    if line and not line.startswith("#")
]
STATEMENTS = [
    "",
    "a\n\n",
    "{ } }} %} #} {",
    "{{ 'a\\\nb\nc' }}",
    "{% set a, (b, c) = 1, 'xy' %}{{ c ~ b ~ a }}{% set d = 1, %}{{ d }}",
    "{% set a, b = numbers %}",
    "{% set person.age = 1 %}",
    "{% set a | upper | trim %} x{% set b = 1 %} {% endset %}{{ a }}{{ b }}",
    "{% filter trim | upper %} a {% endfilter %}",
    "{% if 0 %}a{% elif 0 %}b{% elif 1 %}{% set c = 1 %}{% else %}d{% endif %}{{ c }}",
    "{% set a = 0 %}{% for n in numbers %}{{ a }}{% set a = n %}{{ a }}{% endfor %}{{ a }}{{ n }}",
    "{% for n in numbers %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop['nextitem']] }}{% endfor %}",
    "{% for a in 'xé' %}{% for b in person if loop.first %}{{ loop.index }}{{ a ~ b }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% for n in missing %}a{% else %}b{% endfor %}{% for n in 1, 2 %}c{% else %}d{% endfor %}",
    "{% for n in numbers %}{{ n }}{% break %}{% else %}none finished{% endfor %}",
    "{% for n in numbers %}{% for m in [] %}{% else %}{% continue %}{% endfor %}"
    "{{ n }}{% endfor %}",
    "{% for n in none %}{% endfor %}",
    "{% macro m(a, b=a ~ '!', c=2) %}{{ [a, b, c] }}{% endmacro %}{{ m(1) }}{{ m(c=3) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(b=2) }}",
    "{% macro m() %}{{ a }}{{ n }}{% endmacro %}{% set a = 1 %}"
    "{% for n in numbers %}{% set a = 2 %}{{ m() }}{% endfor %}",
    "{% for n in numbers %}{% macro m() %}{{ n }}{% endmacro %}{{ m() }}{% endfor %}{{ m }}",
    "{% macro twice(f) %}{{ f() * 2 }}{% endmacro %}{% macro m() %}a{% endmacro %}{{ twice(m) }}",
    "{% macro m(s) %}{% set s.n = s.n + 1 %}{% endmacro %}{% set ns = namespace(n=0) %}"
    "{{ m(ns) }}{{ m(ns) }}{{ ns.n }}",
    # Strings and lists that share storage must not see what is joined to one another.
    "{% set a = text + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}{% set d = 'd' + b %}"
    "{% set e = 'e' + d %}{{ [a, b, c, d, e, 'f' + d, b[:-1] + 'g', 'h' + e[1:], b + b, b] }}",
    "{% set a = numbers + [4] %}{% set b = a + [5] %}{% set c = [6] + b %}"
    "{{ [a, b, a + [7], [8] + c, [9] + c, b[:2] + [0], b + b, b] }}",
    "{% if 1 %}",
    "{% endif %}",
    "{% for n in numbers %}{% endif %}",
    "{% break %}",
    "{{ 1 + }}",
    "{{ (1 }}",
    "{{ 'a }}",
    "{{ 1 ? 2 }}",
    "{# a",
]


@pytest.fixture(scope="module")
def driver():
    with subprocess.Popen(
        [BUILD / "driver-template"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def ask(**job):
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
    assert process.returncode == 0


@pytest.fixture
def ours(driver, tmp_path):
    def render(source, variables):
        path = tmp_path / "template.jinja"
        path.write_bytes(source.encode())
        return driver(path=str(path), tokens=TOKENS, variables=variables)

    return render


def theirs(source, variables):
    others = {name: value for name, value in variables.items() if name != "messages"}
    chats = [variables["messages"]]
    texts, _ = render_jinja_template(chats, chat_template=source, **TOKENS, **others)
    return texts[0]


def with_prompt(chat):
    return {"add_generation_prompt": True, **CHATS[chat]}


@pytest.fixture(scope="module")
def real_tokenizer(real_model):
    return AutoTokenizer.from_pretrained(real_model)


@pytest.mark.parametrize("chat", CHATS)
def test_real_model(driver, real_model, real_tokenizer, chat):
    variables = with_prompt(chat)
    answer = driver(
        folder=str(real_model), tokens=real_tokenizer.special_tokens_map, variables=variables
    )
    messages = variables.pop("messages")
    text = real_tokenizer.apply_chat_template(messages, tokenize=False, **variables)
    assert answer == {"text": text}


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("name", ["turns", "instructions", "signatures"])
def test_template(ours, name, chat):
    source = (TEMPLATES / f"{name}.jinja").read_text()
    expected = {"text": theirs(source, with_prompt(chat))}
    assert ours(source, with_prompt(chat)) == expected
    assert ours("\ufeff" + source.replace("\n", "\r\n"), with_prompt(chat)) == expected


def test_content_in_parts(ours):
    source = (TEMPLATES / "signatures.jinja").read_text()
    parts = [{"type": "text", "text": "See "}, {"type": "image"}, {"type": "text", "text": "."}]
    variables = {"messages": [say("user", parts), say("assistant", None, tool_calls=CALLS)]}
    assert ours(source, variables) == {"text": theirs(source, variables)}


def test_refusal_is_in_the_templates_words(ours):
    source = (TEMPLATES / "instructions.jinja").read_text()
    variables = {"messages": [QUESTION, QUESTION]}
    with pytest.raises(TemplateError) as refusal:
        theirs(source, variables)
    assert ours(source, variables) == {"error": refusal.value.message}


@pytest.mark.parametrize("source", EXPRESSIONS + STATEMENTS)
def test_construct(ours, source):
    try:
        expected = theirs(source, VARIABLES)
    except Exception:
        expected = None
    answer = ours(source, VARIABLES)
    assert answer.get("text") == expected, answer


def test_white_space_around_tags(ours):
    generator = random.Random(0)

    def piece():
        before, after = generator.choices(["", "", "-", "+"], k=2)
        tags = [
            f"{{%{before} set a = 1 {after}%}}",
            f"{{#{before} note {after}#}}",
            f"{{{{{before} 1 {after.strip('+')}}}}}",
        ]
        return generator.choice([*tags, " ", "\t", "\n", "\n", "\r\n", "\r", "\u00a0", "x"])

    for _ in range(500):
        source = "".join(piece() for _ in range(10))
        assert ours(source, VARIABLES) == {"text": theirs(source, VARIABLES)}, source
