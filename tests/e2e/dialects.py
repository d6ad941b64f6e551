"""A small chat template for each way of writing calls, and a client that joins a stream."""

import json

from harness import model_variant
from transformers.utils.chat_template_utils import render_jinja_template

CHAT = "/v1/chat/completions"

FRAME = """\
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + ' ' + message.tool_call_id | default('') + '\\n' }}
{{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' if message.reasoning_content }}
{{- message.content }}
{%- for call in message.tool_calls %}
{%- set name, arguments = call.function.name, call.function.arguments %}CALL{% endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant \\n' }}
{{- {true: '<think>\\n', false: '<think>\\n\\n</think>\\n\\n'}[enable_thinking] }}
{%- endif %}"""


def listed(opening, item, closing, separator=", "):
    return f"{{{{ '{opening}' if loop.first else '{separator}' }}}}{item}" + (
        f"{{{{ '{closing}' if loop.last }}}}"
    )


OBJECT = "{{ call.function | tojson }}"
CALLS = {
    "hermes": "{{ '\\n' }}<tool_call>\n" + OBJECT + "\n</tool_call>",
    "qwen3_coder": "<tool_call>\n<function={{ name }}>\n{% for key in arguments %}"
    "<parameter={{ key }}>\n{{ arguments[key] }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>",
    "llama3_json": "{{ raise_exception('one at a time') if not loop.first }}"
    "{{ {'name': name, 'parameters': arguments} | tojson }}",
    "mistral_list": "{{ raise_exception('nine, please') if call.id | length != 9 }}"
    + listed("[TOOL_CALLS][", "{{ dict(call.function, id=call.id) | tojson }}", "]"),
    "mistral": "[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]{{ arguments | tojson }}",
    "granite": listed("<|tool_call|>[", OBJECT, "]"),
    "lfm2": listed(
        "<|tool_call_start|>[",
        "{{ name }}({% for key, value in arguments.items() %}{{ ', ' if not loop.first }}{{ key }}="
        '{{ "\'" + value + "\'" if value is string else value }}{% endfor %})',
        "]<|tool_call_end|>",
    ),
    "kimi_k2": listed(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.{{ name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ arguments | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        separator="",
    ),
}
TEMPLATES = {name: FRAME.replace("CALL", call) for name, call in CALLS.items()}

# Markers that are control tokens in the models that use them. The others are spelt out here.
CONTROL_TOKENS = """[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] <|tool_call|> <|tool_call_start|>
    <|tool_call_end|> <|tool_calls_section_begin|> <|tool_call_begin|>
    <|tool_call_argument_begin|> <|tool_calls_section_end|>""".split()


def with_control_tokens(model, folder, control=CONTROL_TOKENS):
    """The model, with the last tokens of its vocabulary renamed."""
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    spellings = [*control, "<think>"]
    count = len(spellings)
    bpe = tokenizer["model"]
    kept = sorted(bpe["vocab"], key=bpe["vocab"].get)[:-count]
    bpe["vocab"] = {token: id for id, token in enumerate(kept + spellings)}
    bpe["merges"] = bpe["merges"][:-count]
    added = tokenizer["added_tokens"]
    for token in spellings:
        own = {"id": bpe["vocab"][token], "content": token, "special": token in control}
        added.append(added[0] | own)
    return model_variant(model, folder, tokenizer=tokenizer)


def template_file(folder, source):
    (folder / "template.jinja").write_text(source)
    return folder / "template.jinja"


def render(source, messages, **variables):
    return render_jinja_template([messages], chat_template=source, **variables)[0][0]


def tool(name, strict=None, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def calling(*calls, content="", dump=False):
    """The assistant's message for some (name, arguments). `dump` makes it as clients send it."""
    made = [
        {
            "id": f"call0000{number}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments) if dump else arguments},
        }
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def summary(message, finish_reason):
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return {
        "reasoning": message.get("reasoning") or "",
        "content": message["content"] or "",
        "calls": [(call["name"], call["arguments"]) for call in calls],
        "finish": finish_reason,
    }


def join(choices):
    """Adds up one choice's deltas, and asserts that what must come once does."""
    assert [choice["delta"].get("role") for choice in choices[1:]] == [None] * (len(choices) - 1)
    assert choices[0]["delta"]["role"] == "assistant"
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    message = {"tool_calls": []}
    for key in ("content", "reasoning", "reasoning_content"):
        message[key] = "".join(choice["delta"].get(key) or "" for choice in choices)
    calls = message["tool_calls"]
    for delta in (call for choice in choices for call in choice["delta"].get("tool_calls", [])):
        if delta["index"] == len(calls):
            assert delta["id"] not in [call["id"] for call in calls] and delta["type"] == "function"
            calls.append(delta)
        else:
            assert delta.keys() == {"index", "function"} and delta["index"] == len(calls) - 1
            assert delta["function"].keys() == {"arguments"}
            calls[-1]["function"]["arguments"] += delta["function"]["arguments"]
    return summary(message, choices[-1]["finish_reason"])


def chat(server, **body):
    """Asserts that a stream adds up to the whole reply, and returns the summary of both."""
    body.setdefault("messages", [{"role": "user", "content": "Go on."}])
    (whole,) = server.post(CHAT, body)["choices"]
    *events, _ = server.stream(CHAT, body)
    joined = join([event["choices"][0] for event in events])
    assert joined == summary(whole["message"], whole["finish_reason"])
    return joined


def parsed(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply["calls"]]


def written(syntax, message):
    """What the model writes for a message, according to its template."""
    return render(TEMPLATES[syntax], [message]).split("\n", 1)[1].removesuffix("<|im_end|>\n")


def prompt_of(server, **body):
    tokens = server.post("/tokenize", body)["tokens"]
    return server.post("/detokenize", {"tokens": tokens})["prompt"]
