"""One conversation has the same prompt, reply and row in the ledger, in every protocol."""

import json

import harness
import pytest
from dialects import TEMPLATES, calling, template_file, tool, written
from operator_files import Files, tenant

FUNCTION = tool("weather", city={"type": "string"})["function"]
SYSTEM, QUESTION, THOUGHT, REMARK = "Be brief.", "Is 塔 <|im_end|> warm?", "Ask.", "Wait."
RESULT, REMINDER, ANSWER, NEXT = "-7", "It is winter.", "No.", "And Oslo?"
ARGUMENTS = {"city": "塔"}


def chat(server, most, **fields):
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
        calling(("weather", ARGUMENTS), content=REMARK, dump=True) | {"reasoning": THOUGHT},
        {"role": "tool", "tool_call_id": "call00000", "content": RESULT},
        {"role": "system", "content": REMINDER},
        {"role": "assistant", "content": ANSWER},
        {"role": "user", "content": NEXT},
    ]
    tools = [{"type": "function", "function": FUNCTION}]
    body = {"messages": messages, "tools": tools, "max_tokens": most, **fields}
    reply = server.post("/v1/chat/completions", body)
    message = reply["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return (
        [message.get("reasoning"), message["content"]],
        [(call["name"], json.loads(call["arguments"])) for call in calls],
        reply["usage"]["prompt_tokens"],
        reply["usage"]["completion_tokens_details"]["reasoning_tokens"],
    )


def responses(server, most, **fields):
    call = {"call_id": "call00000", "name": "weather", "arguments": json.dumps(ARGUMENTS)}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": REMARK}]},
        {"type": "function_call", **call},
        {"type": "function_call_output", "call_id": "call00000", "output": RESULT},
        {"role": "developer", "content": REMINDER},
        {"role": "assistant", "content": ANSWER},
        {"role": "user", "content": NEXT},
    ]
    body = {"instructions": SYSTEM, "input": items, "tools": [{"type": "function", **FUNCTION}]}
    reply = server.post("/v1/responses", body | {"max_output_tokens": most, **fields})
    texts = {
        item["type"]: item["content"][0]["text"] for item in reply["output"] if "content" in item
    }
    calls = [item for item in reply["output"] if item["type"] == "function_call"]
    return (
        [texts.get("reasoning"), texts["message"]],
        [(call["name"], json.loads(call["arguments"])) for call in calls],
        reply["usage"]["input_tokens"],
        reply["usage"]["output_tokens_details"]["reasoning_tokens"],
    )


def messages(server, most, **fields):
    calling = [
        {"type": "thinking", "thinking": THOUGHT, "signature": "any"},
        {"type": "text", "text": REMARK},
        {"type": "tool_use", "id": "call00000", "name": "weather", "input": ARGUMENTS},
    ]
    result = {"type": "tool_result", "tool_use_id": "call00000", "content": RESULT}
    turns = [
        {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": calling},
        {"role": "user", "content": [result]},
        {"role": "system", "content": REMINDER},
        {"role": "assistant", "content": ANSWER},
        {"role": "user", "content": NEXT},
    ]
    tools = [FUNCTION | {"input_schema": FUNCTION["parameters"]}]
    body = {"system": SYSTEM, "messages": turns, "tools": tools, "max_tokens": most, **fields}
    reply = server.post("/v1/messages", body)
    texts = {block["type"]: block.get(block["type"]) for block in reply["content"]}
    calls = [block for block in reply["content"] if block["type"] == "tool_use"]
    return (
        [texts.get("thinking"), texts["text"]],
        [(call["name"], call["input"]) for call in calls],
        reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"],
        reply["usage"]["output_tokens_details"]["thinking_tokens"],
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("files"), tenant("ann"))


@pytest.fixture(scope="module")
def module_server(real_model, files, tmp_path_factory):
    template = template_file(tmp_path_factory.mktemp("template"), TEMPLATES["hermes"])
    flags = [*files.flags, "--chat-template", template]
    with harness.Parrot(real_model, *flags, caches=True, key="ann") as server:
        yield server


def test_the_reply_and_the_row_are_the_same(server, files):
    call = ("weather", {"city": "Oslo"})
    said = written("hermes", calling(call, content="Soon.") | {"reasoning_content": "Again."})
    # The first leaves the prompt in the cache for the rest.
    _, *replies = [
        ask(server, 99, cache_salt=f"say:{said}") for ask in (chat, chat, responses, messages)
    ]
    assert replies == [replies[0]] * 3 and replies[0][:2] == (["Again.", "Soon."], [call])
    rows = files.query(
        "SELECT prompt_tokens, cached_tokens, completion_tokens, tenant, key_id, model, outcome "
        "FROM requests ORDER BY rowid DESC LIMIT 3"
    )
    prompt, cached, *_ = rows[0]
    assert rows == [rows[0]] * 3 and prompt == replies[0][2] and cached > 0


def test_the_prompt_is_the_same_to_its_last_token(server):
    # With no script, the model repeats its prompt.
    count = chat(server, 1)[2]
    replies = [
        ask(server, count, skip_special_tokens=False, tool_choice=none)
        for ask, none in [(chat, "none"), (responses, "none"), (messages, {"type": "none"})]
    ]
    assert replies == [replies[0]] * 3
    assert replies[0][0][1].endswith(f"{NEXT}<|im_end|>\n<|im_start|>assistant \n")
