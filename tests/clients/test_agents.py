"""Codex and the agent SDKs, unmodified, against a scripted model under Qwen3's template. The
commands and programs of the guide are run as they stand there, but for the server's address."""

import asyncio
import itertools
import json
import re
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import agents
import codex_cli_bin
import harness
import openai
import pydantic
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from qwen_replies import answer, call
from response_events import RESPONSES, check_response, check_stream

GUIDE = (harness.ROOT / "docs/guide/codex.md").read_text()
QUESTION, ANSWER = "What is the weather in Oslo?", "It snows in Oslo."
# Codex keeps to itself, and its commands are the tests' own, so it needs no sandbox for them.
CODEX_SETTINGS = """
check_for_update_on_startup = false
sandbox_mode = "danger-full-access"
analytics.enabled = false
feedback.enabled = false
"""
CODEX_FEATURES = "plugins = false\napps = false\n"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)


SERVE, EXPORT, RUN_CODEX = blocks("sh")


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to Pagoda, and notes each with its reply."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = self.server.pagoda.request("POST", self.path, body)
        self.server.exchanges.append((self.path, json.loads(body), reply))
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, *_):
        pass


class Session:
    """A scripted server as a client finds it, with a home of its own."""

    def __init__(self, relay, home):
        self.relay, self.home = relay, home
        self.will_say = relay.pagoda.will_say
        self.url = f"http://127.0.0.1:{relay.server_port}"

    def localize(self, text):
        return text.replace("http://127.0.0.1:8000", self.url)

    def run(self, command):
        folders = [codex_cli_bin.bundled_codex_path().parent, "/usr/bin", "/bin"]
        # The relay is the proxy too, and it reaches no other host.
        environment = {"PATH": ":".join(map(str, folders)), "HOME": self.home}
        environment |= {"ALL_PROXY": self.url, "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            ["sh", "-c", self.localize(EXPORT) + command],
            cwd=self.home,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=harness.PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def turns(self):
        """Each request so far with its response, all of whose events are valid."""
        turns = []
        for path, body, reply in self.relay.exchanges:
            assert (path, reply.status) == (RESPONSES, 200), reply.body
            is_stream = body.get("stream")
            turns.append(
                (body, check_stream(reply.body) if is_stream else check_response(reply.json()))
            )
        return turns


@pytest.fixture
def session(real_model, qwen_template, tmp_path, monkeypatch, request):
    _, _, _, *flags = shlex.split(SERVE)
    flags += ["--chat-template", qwen_template, "--kv-cache-tokens", 1 << 17]
    flags += getattr(request, "param", [])
    with (
        harness.Parrot(real_model, *flags, slots=8, caches=True) as server,
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay,
    ):
        relay.pagoda, relay.exchanges = server, []
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        session = Session(relay, tmp_path)
        for assignment in session.localize(EXPORT).split()[1:]:
            monkeypatch.setenv(*assignment.split("="))
        monkeypatch.setenv("LANGSMITH_TRACING", "false")
        agents.set_tracing_disabled(True)
        yield session
        relay.shutdown()


# Codex.


@pytest.fixture
def codex(session):
    (settings,) = blocks("toml")
    (session.home / ".codex").mkdir()
    text = CODEX_SETTINGS + session.localize(settings) + CODEX_FEATURES
    (session.home / ".codex/config.toml").write_text(text)
    (session.home / "note.txt").write_text("Bring an umbrella.\n")
    return session


def test_codex_reads_a_file_and_answers(codex):
    codex.will_say(call("exec_command", cmd="cat note.txt"), answer("It says to bring one."))
    assert codex.run(RUN_CODEX) == "It says to bring one."
    (first, _), (second, _) = codex.turns()
    assert "view_image" not in [tool.get("name") for tool in first["tools"]]
    *_, reasoning, _, result = second["input"]
    assert reasoning["content"][0]["text"] == "I need exec_command."
    assert "Bring an umbrella." in result["output"]


def test_codex_calls_a_tool_of_a_namespace(codex):
    codex.will_say(call("multi_agent_v1__close_agent", target="nobody"), answer("Done."))
    assert codex.run(RUN_CODEX) == "Done."
    assert "invalid agent id nobody" in codex.turns()[1][0]["input"][-1]["output"]


# Codex offers these tools only to a model that it knows.
@pytest.mark.parametrize("session", [["--served-model-name", "gpt-5.5"]], indirect=True)
def test_codex_patches_a_file_and_searches_for_tools(codex):
    patch = '*** Begin Patch\n*** Add File: new.txt\n+"Snø"\n*** End Patch\n'
    codex.will_say(
        call("apply_patch", input=patch),
        call("tool_search", query="close an agent"),
        call("multi_agent_v1__close_agent", target="nobody"),
        answer("Done."),
    )
    assert codex.run("codex exec --skip-git-repo-check --model gpt-5.5 'Go.'") == "Done."
    assert (codex.home / "new.txt").read_text() == '"Snø"\n'
    assert "invalid agent id nobody" in codex.turns()[3][0]["input"][-1]["output"]


def test_codex_keeps_its_prefix_cached_for_ten_turns(codex):
    for turn in range(10):
        codex.will_say(call("exec_command", cmd=f"seq {turn} 40"), answer(f"Answer {turn}."))
        resume = "resume --last" if turn > 0 else ""
        assert codex.run(f"codex exec --skip-git-repo-check {resume} 'Count.'") == f"Answer {turn}."
    usages = [response["usage"] for _, response in codex.turns()]
    shares = [
        usage["input_tokens_details"]["cached_tokens"] / last["input_tokens"]
        for last, usage in itertools.pairwise(usages)
    ]
    print(f"prompts of {usages[0]['input_tokens']} to {usages[-1]['input_tokens']}:", shares)
    assert len(shares) == 19 and min(shares) >= 0.9


# The SDKs.


def forecast(city: str) -> str:
    """Gives the weather in a city."""
    return f"Snow in {city}"


def assert_tool_loop(session, streams):
    (first, _), (second, _) = session.turns()
    assert bool(first.get("stream")) == bool(second.get("stream")) == streams
    assert second["input"][-1]["output"] == "Snow in Oslo"


@pytest.fixture
def forecaster(session):
    session.will_say(call("forecast", city="Oslo"), answer(ANSWER))
    return session


@pytest.mark.parametrize("sdk", range(3), ids=["openai-agents", "pydantic-ai", "langchain"])
def test_the_guides_programs_finish_a_tool_loop(forecaster, sdk):
    (forecaster.home / "program.py").write_text(blocks("python")[sdk])
    assert forecaster.run(f"{shlex.quote(sys.executable)} program.py") == ANSWER
    assert_tool_loop(forecaster, streams=False)


def test_the_guides_program_continues_a_stored_conversation(session):
    session.will_say(answer("Rain."), answer(ANSWER))
    (session.home / "program.py").write_text(blocks("python")[3])
    assert session.run(f"{shlex.quote(sys.executable)} program.py") == ANSWER
    (_, first), (_, second) = session.turns()
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]


@pytest.mark.parametrize("stores", [False, True], ids=["stateless", "stored"])
def test_openai_agents_streams_a_tool_loop(forecaster, stores):
    async def run():
        model = agents.OpenAIResponsesModel("qwen", openai.AsyncOpenAI())
        agent = agents.Agent("Forecaster", model=model, tools=[agents.function_tool(forecast)])
        result = agents.Runner.run_streamed(agent, QUESTION, auto_previous_response_id=stores)
        events = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        return "".join(deltas), result.final_output

    assert asyncio.run(run()) == (ANSWER, ANSWER)
    assert_tool_loop(forecaster, streams=True)
    assert ("previous_response_id" in forecaster.turns()[1][0]) == stores


def test_openai_agents_runs_a_command_and_a_patch(session, tmp_path):
    class Editor:
        def create_file(self, operation):
            (tmp_path / operation.path).write_text(agents.apply_diff("", operation.diff, "create"))

    async def run():
        shell = agents.ShellTool(executor=lambda request: f"Ran {request.data.action.commands}")
        model = agents.OpenAIResponsesModel("qwen", openai.AsyncOpenAI())
        agent = agents.Agent("Coder", model=model, tools=[shell, agents.ApplyPatchTool(Editor())])
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    patch = call("apply_patch", type="create_file", path="new.txt", diff="+Snø")
    session.will_say(call("shell", commands=["ls"]), patch, answer(ANSWER))
    assert asyncio.run(run()) == ANSWER and (tmp_path / "new.txt").read_text() == "Snø"
    assert session.turns()[1][0]["input"][-1]["output"][0]["stdout"] == "Ran ['ls']"


def test_pydantic_ai_streams_a_tool_loop(forecaster):
    async def run():
        async with pydantic_ai.Agent("openai-responses:qwen", tools=[forecast]).run_stream(
            QUESTION
        ) as result:
            return "".join([delta async for delta in result.stream_text(delta=True)])

    assert asyncio.run(run()) == ANSWER
    assert_tool_loop(forecaster, streams=True)


def test_langchain_streams_a_tool_loop(forecaster):
    agent = create_agent(ChatOpenAI(model="qwen", use_responses_api=True), tools=[forecast])
    chunks = agent.stream({"messages": QUESTION}, stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in chunks if chunk.type != "tool") == ANSWER
    assert_tool_loop(forecaster, streams=True)


class Weather(pydantic.BaseModel):
    city: str
    celsius: int


def test_openai_parses_into_a_pydantic_model_whole_and_streamed(session):
    session.will_say(*['{"city": "Oslo", "celsius": -7}'] * 2)
    fields = {"model": "qwen", "input": QUESTION, "text_format": Weather}
    with openai.OpenAI() as client, client.responses.stream(**fields) as stream:
        responses = stream.get_final_response(), client.responses.parse(**fields)
    assert [response.output_parsed for response in responses] == [
        Weather(city="Oslo", celsius=-7)
    ] * 2
    assert len(session.turns()) == 2
