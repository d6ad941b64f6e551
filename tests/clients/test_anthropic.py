"""Claude Code, the `anthropic` package and LangChain on /v1/messages, against a scripted model."""

import json
import re
import shlex
import subprocess
from importlib.metadata import distribution
from itertools import pairwise

import anthropic
import harness
import pydantic
import pytest
from anthropic import types
from anthropic_api import MESSAGES, stream
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from operator_files import Files
from qwen_replies import answer, call

GUIDE = (harness.ROOT / "docs/guide/anthropic.md").read_text()
SERVE, CONNECT = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
PROGRAMS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
GUIDE_URL = "http://127.0.0.1:8000"
CLAUDE = distribution("claude-agent-sdk").locate_file("claude_agent_sdk/_bundled/claude")
QUESTION = [{"role": "user", "content": "How warm is Oslo?"}]
ANSWER = "It is -7 degrees."
EVENT = pydantic.TypeAdapter(types.RawMessageStreamEvent)
each_way = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


def assert_known(value):
    """The SDK keeps a field that its types lack, where it could refuse it."""
    if isinstance(value, pydantic.BaseModel):
        assert not value.model_extra, value
        value = list(vars(value).values())
    for inner in value if isinstance(value, list) else []:
        assert_known(inner)


def validate(event):
    assert_known(EVENT.validate_python(event, strict=True))


@pytest.fixture
def ledger(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def server(real_model, qwen_template, ledger):
    """The guide's server, but for its model."""
    program, command, _, *flags = shlex.split(SERVE)
    assert (program, command) == ("pagoda", "serve")
    flags += ["--chat-template", qwen_template, "--kv-cache-tokens", 1 << 17]
    flags += ["--usage-db", ledger.ledger, "--api-key", "any"]
    with harness.Parrot(real_model, *flags, slots=8, caches=True, key="any") as server:
        yield server


@pytest.fixture
def client(server):
    options = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **options) as client:
        yield client


# Claude Code.


@pytest.fixture
def claude(server, tmp_path):
    """Runs the guide's commands, in a home and an environment of their own."""
    for folder in "bin", "home", "project":
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/claude").symlink_to(CLAUDE)
    (tmp_path / "project/notes.txt").write_text("The gate is red.\n")
    environment = {
        "PATH": f"{tmp_path}/bin:/usr/bin:/bin",
        "HOME": tmp_path / "home",
        "TMPDIR": tmp_path / "home",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }
    *settings, usual = CONNECT.replace(GUIDE_URL, server.url).splitlines()

    def run(command=usual):
        flags = "--output-format stream-json --verbose --include-partial-messages"
        done = subprocess.run(
            ["sh", "-c", "\n".join([*settings, f"exec {command} {flags}"])],
            cwd=tmp_path / "project",
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=harness.PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def results_in(lines):
    blocks = [
        block for line in lines if line["type"] == "user" for block in line["message"]["content"]
    ]
    return [block for block in blocks if block["type"] == "tool_result"]


def test_claude_code_finishes_a_task(server, claude, tmp_path):
    server.will_say(call("Read", file_path=f"{tmp_path}/project/notes.txt"), answer("It is red."))
    *lines, end = claude()
    assert (end["result"], end["is_error"], end["num_turns"]) == ("It is red.", False, 2)
    (result,) = results_in(lines)
    assert "The gate is red." in result["content"]
    events = [line["event"] for line in lines if line["type"] == "stream_event"]
    assert [event["type"] for event in events].count("message_stop") == 2
    for event in events:
        validate(event)
    (start,) = (line for line in lines if line.get("subtype") == "init")
    assert "Read" in start["tools"] and "WebSearch" not in start["tools"]
    assert end["modelUsage"]["qwen"]["contextWindow"] == 65536


def test_claude_code_keeps_its_prefix_cached_for_ten_turns(server, claude, ledger, tmp_path):
    for turn in range(10):
        file = tmp_path / f"project/{turn}.txt"
        file.write_text(f"Line {turn}.\n" * 20)
        # A deferred tool joins its list in the middle of the conversation, and is then called.
        calls = {4: call("ToolSearch", query="select:CronList"), 5: call("CronList")}
        server.will_say(calls.get(turn, call("Read", file_path=str(file))), answer(f"Did {turn}."))
        *lines, end = claude(f"claude {'--continue' if turn else ''} -p 'Do step {turn}.'")
        (result,) = results_in(lines)
        assert end["result"] == f"Did {turn}." and not result.get("is_error")
        assert (turn == 4) == ("tool_reference" in str(result))
    rows = ledger.query(
        "SELECT prompt_tokens, cached_tokens FROM requests WHERE id LIKE 'msg_%' ORDER BY rowid"
    )
    shares = [cached / last for (last, _), (_, cached) in pairwise(rows)]
    print(f"prompts of {rows[0][0]} to {rows[-1][0]} tokens; least cached: {min(shares):.1%}")
    assert len(rows) == 20 and min(shares) >= 0.9


# The package.


@anthropic.beta_tool
def weather(city: str) -> str:
    """The temperature in a city."""
    return {"Oslo": "-7"}[city]


@each_way
def test_the_package_finishes_a_tool_loop(server, client, streams):
    server.will_say(call("weather", city="Oslo"), answer(ANSWER))
    runner = client.beta.messages.tool_runner(
        model="qwen", max_tokens=200, tools=[weather], messages=QUESTION, stream=streams
    )
    first, last = [turn.get_final_message() if streams else turn for turn in runner]
    assert [block.type for block in first.content] == ["thinking", "tool_use"]
    assert (first.stop_reason, first.content[1].input) == ("tool_use", {"city": "Oslo"})
    assert (last.stop_reason, last.content[1].text) == ("end_turn", ANSWER)
    assert last.usage.cache_read_input_tokens > 0.9 * first.usage.input_tokens


@pytest.mark.parametrize(
    "fields",
    [{}, {"max_tokens": 0}, {"max_tokens": 40}, {"stop_sequences": ["look"]}],
    ids=["calls", "nothing", "cut off", "stopped"],
)
def test_every_event_and_message_has_the_packages_type(server, fields):
    said = call("weather", city="Oslo").replace("<tool_call>", "Let me look.<tool_call>")
    body = {"messages": QUESTION, "tools": [weather.to_dict()], "cache_salt": f"say:{said}"}
    assert_known(types.Message.model_validate(server.post(MESSAGES, body | fields), strict=True))
    for event in stream(server, body | fields):
        validate(event)


def test_the_package_counts_parses_and_raises(server, client):
    class Reading(pydantic.BaseModel):
        celsius: int

    body = {"model": "qwen", "messages": QUESTION}
    server.will_say('{"celsius": -7}')
    reply = client.messages.parse(**body, max_tokens=99, output_format=Reading)
    assert reply.parsed_output == Reading(celsius=-7)
    assert client.messages.count_tokens(**body).input_tokens == reply.usage.input_tokens
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.create(**body, max_tokens=1)
    types.ErrorResponse.model_validate(refused.value.body, strict=True)
    with pytest.raises(anthropic.APIStatusError, match="too ambiguous"):
        form = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
        fields = {"output_config": form, "extra_body": {"cache_salt": "maze"}}
        list(client.messages.create(**body, max_tokens=99, stream=True, **fields))


# LangChain.


@each_way
def test_langchain_finishes_a_tool_loop(server, streams):
    own = tool(weather.func)
    model = ChatAnthropic(model="qwen", base_url=server.url, api_key="any").bind_tools([own])

    def ask(messages):
        first, *rest = model.stream(messages) if streams else [model.invoke(messages)]
        return sum(rest, first)

    server.will_say(call("weather", city="Oslo"), answer(ANSWER))
    question = HumanMessage(QUESTION[0]["content"])
    calling = ask([question])
    result = own.invoke(*calling.tool_calls)
    last = ask([question, calling, result])
    assert (result.content, last.text) == ("-7", ANSWER)
    cached = last.usage_metadata["input_token_details"]["cache_read"]
    assert 0 < cached < last.usage_metadata["input_tokens"]
    with pytest.raises(ContextOverflowError):
        ask(" a" * 70_000)


@pytest.mark.parametrize("program", PROGRAMS, ids=["anthropic", "langchain"])
def test_the_guides_programs_run(server, program, capsys):
    server.will_say(answer("A tower."))
    exec(program.replace(GUIDE_URL, server.url), {})
    assert capsys.readouterr().out.strip() == "A tower."
