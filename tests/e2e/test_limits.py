"""A request that is past a limit is refused within a cap on memory. Past the cap, an allocation
fails and the server aborts. The only deadline is the harness's."""

import re
import resource
import selectors
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from excesses import COMPLETIONS, EXCESSES, LONG_TOKEN, LONG_TOKEN_BYTES
from harness import PATIENCE, Parrot, Reply

MEBIBYTE = 1 << 20
# Each takes seconds, so only the benchmark sends them.
SLOW = {"context, in one word", "biases"}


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
