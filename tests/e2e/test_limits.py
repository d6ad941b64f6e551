"""A request that is past a limit is refused within a cap on memory. Past the cap, an allocation
fails and the server aborts. The only deadline is the harness's."""

import random
import re
import resource
import selectors
import string
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from excesses import BYTES, CHAT, COMPLETIONS, CONTEXT, EXCESSES, LONG_TOKEN, LONG_TOKEN_BYTES
from harness import PATIENCE, Parrot, Reply

MEBIBYTE = 1 << 20
# Each takes seconds, so only the benchmark sends them.
SLOW = {"context, in spaces", "biases"}
LONGEST_WITH_A = len("ManagementPlaneProtection")  # Of SmolLM2's tokens that hold an "a".


@contextmanager
def capped(model, mebibytes, *flags):
    """A server that may map so much more than it does when idle."""
    # Otherwise each thread would reserve addresses that it may never use.
    with Parrot(model, *flags, environment={"MALLOC_ARENA_MAX": "1"}) as server:
        server.assert_unharmed()  # This starts the work pool's threads.
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        cap = 1024 * int(re.search(r"VmSize:\s*(\d+)", status)[1]) + mebibytes * MEBIBYTE
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap, cap))
        yield server


@pytest.fixture(scope="module")
def server(real_model):
    with capped(real_model, 512) as server:
        yield server


def first_reply(connections):
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection.sock, selectors.EVENT_READ, connection)
        response = selector.select(PATIENCE)[0][0].data.getresponse()
    return Reply(response.status, response.headers, response.read())


@pytest.mark.parametrize("name", [name for name in EXCESSES if name not in SLOW])
def test_a_request_that_is_far_past_a_limit(server, name):
    EXCESSES[name]().expect_refusal(server)
    server.assert_unharmed()


def test_a_prompt_whose_size_shows_that_it_cannot_fit_is_not_merged(real_model):
    word = "a" * BYTES
    with capped(real_model, 256) as server:  # Merging it would take twice that.
        for path, field, value in [
            (COMPLETIONS, "prompt", word),
            (CHAT, "messages", [{"role": "user", "content": word}]),
        ]:
            error = server.request("POST", path, {field: value}).error(400)
            assert (error["code"], error["param"]) == ("context_length_exceeded", field)
            least = re.search(rf"length is {CONTEXT} tokens.* at least (\d+) ", error["message"])
            assert int(least[1]) == pytest.approx(BYTES / LONGEST_WITH_A, abs=50)
        server.assert_unharmed()


def test_any_other_prompt_is_counted(server):
    def refusal(prompt):
        return server.request("POST", COMPLETIONS, {"prompt": prompt}).error(400)["message"]

    # Four of the letter make a token.
    assert f"has {CONTEXT + 1} in its prompt" in refusal("aaaa" * (CONTEXT + 1))
    word = "aaaa" * (7 * CONTEXT)
    assert "at least" in refusal(word)
    assert server.succeed("POST", "/tokenize", {"prompt": word}).json()["count"] == 7 * CONTEXT


def test_a_long_enum_takes_no_more_steps_a_value(server):
    """One of these takes 17 steps in a short list. The limit of 2,000,000 leaves each 20."""
    generator = random.Random(1)
    values = ["".join(generator.choices(string.ascii_lowercase, k=6)) for _ in range(100_000)]
    body = {"prompt": "Hi", "max_tokens": 1, "structured_outputs": {"json": {"enum": values}}}
    server.succeed("POST", COMPLETIONS, body)


def test_a_reply_that_outgrows_its_limit(real_model):
    # The echoes alone just fit, which is the quickest way there.
    prompt = [LONG_TOKEN] * (256 * MEBIBYTE // 128 // LONG_TOKEN_BYTES)
    body = {"prompt": prompt, "n": 128, "echo": True, "max_tokens": 30000}
    with capped(real_model, 640) as server:
        error = server.request("POST", COMPLETIONS, body).error(400)
        assert error["code"] == "reply_too_large" and "reply is over" in error["message"]
        server.assert_unharmed()


def test_bodies_that_are_too_large_together(real_model):
    with capped(real_model, 1536, "--max-body-bytes", "256M") as server:
        with ExitStack() as stack:
            for _ in range(4):
                headers = {"Content-Length": 256 * MEBIBYTE}
                unfinished = server.send("POST", COMPLETIONS, headers=headers)
                stack.enter_context(closing(unfinished)).send(bytes(250 * MEBIBYTE))
            error = server.request("POST", COMPLETIONS, bytes(60 * MEBIBYTE)).error(503)
            assert "too many large requests" in error["message"]
        server.assert_unharmed()


def test_too_many_requests_waiting_to_be_tokenized(real_model):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    stalled = {"prompt": "Hi", "max_tokens": 1, "cache_salt": "stall"}
    with capped(real_model, 256) as server, ExitStack() as stack:
        sent = [server.send("POST", COMPLETIONS, stalled) for _ in range(4096 + 1)]
        error = first_reply([stack.enter_context(closing(one)) for one in sent]).error(429)
        assert error["code"] == "queue_full" and "tokenized" in error["message"]
        server.kill()  # Its work pool will never finish.
