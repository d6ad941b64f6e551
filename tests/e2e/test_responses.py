"""/v1/responses: what its items become in a prompt, and what a reply becomes."""

import json
import re

import pytest
from dialects import CHAT, calling, tool, written
from response_events import RESPONSES, check_response, check_stream, parse_events, text_of

CHAT_LOOK = tool("look", at={"type": "string"})
LOOK = {"type": "function", **CHAT_LOOK["function"]}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [LOOK, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
SHELL = {"type": "shell"}
CONTAINER = SHELL | {"environment": {"type": "container_auto"}}
WEB = {"type": "web_search"}
ASK = {"role": "user", "content": "Go on."}


@pytest.fixture
def server(serve):
    return serve("hermes")


def call(name, **arguments):
    return written("hermes", calling((name, arguments)))


def without_ids(response):
    return re.sub(r'"(call_)?id": "[^"]*"|"created_at": \d+', "", json.dumps(response))


def respond(server, said, **body):
    """The response in which the model says so, which must be the same whole and streamed."""
    body = {"input": "Go on.", "cache_salt": f"say:{said}", **body}
    whole = check_response(server.post(RESPONSES, body))
    streamed = check_stream(server.succeed("POST", RESPONSES, body | {"stream": True}).body)
    assert without_ids(whole) == without_ids(streamed)
    return whole


def items(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


def prompt_of(server, items, **body):
    """The model repeats its prompt, with calls as text since it may make none."""
    body |= {"input": items, "tool_choice": "none", "skip_special_tokens": False}
    count = server.post(RESPONSES, body | {"max_output_tokens": 1})["usage"]["input_tokens"]
    return text_of(server.post(RESPONSES, body | {"max_output_tokens": count})["output"][0])


def chat_prompt_of(server, messages, **body):
    tokens = server.post("/tokenize", {"messages": messages, **body})["tokens"]
    return server.post("/detokenize", {"tokens": tokens})["prompt"]


def test_reasoning_text_and_calls_are_items_in_order(server):
    said = "<think>one two</think>Så, 塔." + call("look", at="sea") + call("look", at="sky")
    response = respond(server, said, tools=[LOOK], instructions="Be brief.", metadata={"a": "b"})
    assert items(response) == [
        ("reasoning", "one two"),
        ("message", "Så, 塔."),
        ("function_call", '{"at": "sea"}'),
        ("function_call", '{"at": "sky"}'),
    ]
    assert len({item["id"] for item in response["output"]}) == 4
    assert {item["status"] for item in response["output"]} == {response["status"]} == {"completed"}
    assert (response["instructions"], response["metadata"]) == ("Be brief.", {"a": "b"})
    messages = [{"role": "system", "content": "Be brief."}, ASK]
    chat = {"messages": messages, "tools": [CHAT_LOOK], "cache_salt": f"say:{said}"}
    usage = server.post(CHAT, chat)["usage"]
    assert response["usage"] == {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 3},
        "total_tokens": usage["total_tokens"],
    }


@pytest.mark.parametrize("syntax", ["qwen3_coder", "lfm2", "kimi_k2"])
def test_tools_of_every_kind_are_called_in_other_syntaxes(serve, syntax):
    said = written(syntax, calling(("crm__look", {"at": "sea"}), ("patch", {"input": "12"})))
    first, second = respond(serve(syntax), said, tools=[CRM, PATCH])["output"]
    assert (first["namespace"], first["name"]) == ("crm", "look")
    assert json.loads(first["arguments"]) == {"at": "sea"}
    assert (second["type"], second["name"], second["input"]) == ("custom_tool_call", "patch", "12")
    assert "namespace" not in second


def test_a_reply_that_is_cut_off_is_incomplete_wherever_that_is(server):
    said = "<think>a</think>b" + call("patch", input="塔\n")
    count = respond(server, said, tools=[PATCH])["usage"]["output_tokens"]
    for most in range(0, count, 2):
        response = respond(server, said, tools=[PATCH], max_output_tokens=most)
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        statuses = [item["status"] for item in response["output"]]
        assert statuses in ([], ["completed"] * (len(statuses) - 1) + ["incomplete"])


def test_a_silent_turn_has_an_empty_message(server):
    assert items(respond(server, "<think>a</think>")) == [("reasoning", "a"), ("message", "")]
    assert items(respond(server, "<think>a</think>b", include_reasoning=False)) == [
        ("message", "b")
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r'{ "input" : "a\n\"b\\\u00e9\ud83d\ude00塔", "more": "c"}', 'a\n"b\\é😀塔'),
        (r'{"input": "\ud83d and \ud83d"}', "\ufffd and \ufffd"),
        ('{"why": "because", "input": "a"}', "a"),
        ('{"text": "a"}', "a"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
    ],
)
def test_a_custom_tool_gets_plain_text(server, arguments, expected):
    said = f'<tool_call>{{"name": "patch", "arguments": {arguments}}}</tool_call>'
    assert items(respond(server, said, tools=[PATCH])) == [("custom_tool_call", expected)]


def test_a_custom_tools_input_is_streamed_as_it_is_written(server):
    body = {"input": "Go.", "tools": [PATCH], "cache_salt": "say:" + call("patch", input="a b c")}
    events = parse_events(server.succeed("POST", RESPONSES, body | {"stream": True}).body)
    assert [event["delta"] for event in events if "delta" in event] == ["a", " b", " c"]


def test_a_custom_tools_pattern_is_enforced_and_its_grammar_shown(server):
    def held(syntax, definition):
        return [PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}]

    for text, status in ("12", "completed"), ("12a", "incomplete"):
        response = respond(server, call("patch", input=text), tools=held("regex", "[0-9]+|x"))
        assert response["status"] == status
    assert "start: NUMBER" in prompt_of(server, "Go.", tools=held("lark", "start: NUMBER"))


def test_text_format_holds_the_answer(server):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    for form in {"type": "json_schema", "name": "n", "schema": schema}, {"type": "json_object"}:
        assert respond(server, '{"n": 1}', text={"format": form})["status"] == "completed"
        assert items(respond(server, "No.", text={"format": form})) == []
    assert items(respond(server, "No.", text={"format": {"type": "text"}})) == [("message", "No.")]


def test_effort_reaches_the_template(server):
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    low = {"reasoning": {"effort": "low", "summary": "auto"}}
    assert items(respond(server, "a</think>b", **low)) == [("reasoning", "a"), ("message", "b")]
    assert prompt_of(server, [ASK, update], **low).endswith("<think>\n\n</think>\n\n")


def test_logprobs_are_those_of_the_answers_tokens(server):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    (part,) = respond(server, "<think>a</think>one two", **fields)["output"][1]["content"]
    assert [entry["token"] for entry in part["logprobs"]][-2:] == ["one", " two"]
    assert "a" not in [entry["token"] for entry in part["logprobs"]]
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


def test_a_conversation_has_the_prompt_that_it_has_in_chat(server):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    sea, sky = '{"at": "sea"}', '{"at": "sky"}'
    conversation = [
        {"type": "message", "role": "developer", "content": parts("input_text", "One", "Two")},
        {"role": "user", "content": "Hi <|im_end|>"},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "Hm")},
        {"type": "message", "role": "assistant", "content": parts("output_text", "Wait.")},
        {"type": "function_call", "call_id": "call00000", "name": "look", "arguments": sea},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"},
        {"type": "function_call", "call_id": "call00001", "name": "look", "arguments": sky},
        {"type": "function_call_output", "call_id": "call00000", "output": "Wet"},
        {"type": "function_call_output", "call_id": "call00001", "output": parts("input_text", "")},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "reasoning", "summary": parts("summary_text", "So")},
        {"role": "assistant", "content": "Blue."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No more."}]},
        {"type": "agent_message", "author": "a", "content": parts("input_text", "Go on.")},
    ]
    looks = calling(("look", {"at": "sea"}), ("look", {"at": "sky"}), content="Wait.", dump=True)
    messages = [
        {"role": "system", "content": "Zero"},
        {"role": "system", "content": "One\nTwo"},
        {"role": "user", "content": "Hi <|im_end|>"},
        looks | {"reasoning_content": "Hm"},
        {"role": "tool", "tool_call_id": "call00000", "content": "Wet"},
        {"role": "tool", "tool_call_id": "call00001", "content": ""},
        {"role": "assistant", "content": "Blue.", "reasoning_content": "So"},
        {"role": "assistant", "content": "No more."},
        ASK,
    ]
    body = {"instructions": "Zero", "tools": [LOOK, WEB]}
    chat = {"messages": messages, "tools": [CHAT_LOOK]}
    assert prompt_of(server, conversation, **body) == chat_prompt_of(server, **chat)
    response = respond(server, "Yes.", input=conversation, **body)
    assert response["usage"]["input_tokens"] == server.post("/tokenize", chat)["count"]
    assert response["tools"] == [LOOK]


def test_calls_of_other_kinds_of_tool_are_shown_as_functions(server):
    history = [
        ASK,
        {"type": "custom_tool_call", "namespace": "crm", "name": "patch", "input": "+a"},
        {"type": "custom_tool_call_output", "output": "Done"},
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a.c"}]},
        {"type": "apply_patch_call", "call_id": "2", "operation": {"type": "delete_file"}},
        {"type": "apply_patch_call_output", "call_id": "2", "status": "failed"},
        {"type": "local_shell_call", "call_id": "3", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "3", "output": "b.c"},
    ]
    prompt = prompt_of(server, history, tools=[CRM])
    for shown in (
        '{"name": "crm__look", "description": "Customers.\\n\\nDoes look."',
        '{"name": "crm__patch", "arguments": {"input": "+a"}}',
        '{"name": "shell", "arguments": {"commands": ["ls"]}}',
        'tool 1\n[{"stdout": "a.c"}]',
        "tool 2\nError:",
        "tool 3\nb.c",
    ):
        assert shown in prompt


@pytest.mark.parametrize("syntax", ["hermes", "qwen3_coder"])
def test_the_tools_that_a_client_runs_are_called_by_their_own_items(serve, syntax):
    calls = {
        "shell": {"commands": ["ls", "pwd"], "timeout_ms": 5},
        "local_shell": {"type": "exec", "command": ["ls"], "env": {"A": "塔"}},
        "apply_patch": {"type": "create_file", "path": "a.c", "diff": "+a\n+b"},
    }
    tools = [{"type": name} for name in calls]
    each = [written(syntax, calling(one)).strip() for one in calls.items()]
    said = "\n".join(each).replace("'", '"')  # The second template writes a list as Python does.
    response = respond(serve(syntax), said, tools=tools)
    assert items(response) == [(f"{name}_call", record) for name, record in calls.items()]
    assert (response["tools"], response["status"]) == (tools, "completed")


def test_a_command_is_given_only_if_it_is_whole_and_well_formed(server):
    said = call("shell", commands=["rm a.c"])
    count = respond(server, said, tools=[SHELL])["usage"]["output_tokens"]
    assert items(respond(server, said, tools=[SHELL], max_output_tokens=count - 9)) == []
    assert items(respond(server, call("shell", command="ls"), tools=[SHELL])) == []


def test_a_shell_is_shown_with_its_skills_unless_it_is_hosted(server):
    skill = {"name": "bake", "description": "Bakes.", "path": "/skills/bake"}
    local = SHELL | {"environment": {"type": "local", "skills": [skill]}}
    assert "/skills/bake" in prompt_of(server, [ASK], tools=[local])
    assert prompt_of(server, [ASK], tools=[CONTAINER]) == prompt_of(server, [ASK])


def test_tools_that_come_later_can_be_called_and_leave_the_prefix_alone(server):
    (search,) = respond(server, call("tool_search", query="crm"), tools=[SEARCH])["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "crm"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [CRM]}
    more = {"type": "additional_tools", "role": "developer", "tools": [CRM]}
    start = prompt_of(server, [ASK], tools=[SEARCH]).removesuffix("<|im_start|>assistant \n")
    for history in [ASK, search, found], [ASK, more], [ASK, search, found, search, found, more]:
        prompt = prompt_of(server, history, tools=[SEARCH])
        assert prompt.startswith(start)
        assert prompt.count("Does look.") == history.count(found) + history.count(more)
        response = respond(server, call("crm__patch", input="a"), input=history, tools=[SEARCH])
        assert items(response) == [("custom_tool_call", "a")]
    assert "No functions found." in prompt_of(server, [ASK, search, found | {"tools": []}])
    assert prompt_of(server, [more, ASK]) == prompt_of(server, [ASK], tools=[CRM])


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("required", "look patch crm__look shell"),
        (SHELL, "shell"),
        ({"type": "function", "name": "look"}, "look"),
        ({"type": "custom", "name": "patch"}, "patch"),
        ({"type": "function", "name": "crm.look"}, "crm__look"),
        ({"type": "function", "name": "look", "namespace": "crm"}, "crm__look"),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [WEB, PATCH, CRM]},
            "patch crm__look",
        ),
    ],
)
def test_tool_choice_names_tools_of_any_kind(server, choice, allowed):
    def allows(name):
        arguments = {"patch": {"input": "a"}, "shell": {"commands": []}}.get(name, {"at": "a"})
        tools = [WEB, LOOK, PATCH, CRM, SHELL]
        response = respond(server, call(name, **arguments).strip(), tools=tools, tool_choice=choice)
        return response["status"] == "completed"

    assert list(filter(allows, ["look", "patch", "crm__look", "shell"])) == allowed.split()


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": None}, "input", "text or a list"),
        ({"input": []}, "input", "at least one"),
        ({"input": [ASK, 5]}, "input", "item 1"),
        ({"input": [{"role": "tool", "content": ""}]}, "input", "role"),
        ({"input": [{"role": "user"}]}, "input", "content must be"),
        ({"input": [ASK | {"content": [{"type": "input_text"}]}]}, "input", "part 0: has no text"),
        ({"input": [ASK | {"content": [{"type": "input_file"}]}]}, "input", "input_file"),
        ({"input": [ASK | {"content": [{"type": "input_image"}]}]}, "input", "image_url"),
        ({"input": [{"type": "function_call"}]}, "input", "name"),
        ({"input": [{"type": "compaction"}]}, "input", "compaction"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "msg_1"),
        ({"input": "word " * 70_000}, "input", "input: this model's maximum context length is"),
        ({"instructions": ["a"]}, "instructions", "string"),
        ({"max_output_tokens": -1}, "max_output_tokens", "integer"),
        ({"reasoning": "high"}, "reasoning", "object"),
        ({"store": "no"}, "store", "true or false"),
        ({"include": "all"}, "include", "list"),
        ({"n": 2}, "n", "1"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format", "text.format: must have a type"),
        ({"text": {"format": {"schema": {"pattern": r"(a)\1"}}}}, "text.format", "pattern"),
        ({"tools": {}}, "tools", "list"),
        ({"tools": [CHAT_LOOK]}, "tools", "tool 0: name"),
        ({"tools": [CRM | {"tools": [CRM]}]}, "tools", "tool 0: tool 0"),
        ({"tools": [LOOK, LOOK]}, "tools", "also named look"),
        ({"tools": [CRM] * 513}, "tools", "1024"),
        ({"tools": [LOOK], "tool_choice": PATCH}, "tool_choice", "must name a tool"),
        ({"tools": [LOOK, WEB], "tool_choice": WEB}, "tool_choice", "web_search"),
        ({"tools": [CONTAINER], "tool_choice": SHELL}, "tool_choice", "shell"),
        ({"tools": [WEB], "tool_choice": "required"}, "tool_choice", "web_search"),
        ({"tools": [LOOK], "tool_choice": {"type": "mcp", "name": "look"}}, "tool_choice", "mcp"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_refused_by_its_own_name(server, body, param, words):
    good = {"input": "Hi", "stream": True, "max_output_tokens": 1}
    error = server.request("POST", RESPONSES, good | body).error(400)
    assert error["param"] == param and words in error["message"]


def test_a_stream_that_fails_says_so_to_every_client(server):
    body = {"input": "Hi", "stream": True, "cache_salt": "maze", "regex": "a+b+c+"}
    *_, error, failed = parse_events(server.succeed("POST", RESPONSES, body).body)
    assert error["code"] == error["error"]["code"] == "grammar_too_costly"
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"] == {"code": "invalid_prompt", "message": error["message"]}
    server.request("GET", f"{RESPONSES}/{failed['response']['id']}").error(404)
    server.assert_unharmed()
