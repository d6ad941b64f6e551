"""What an operator sees and sets: the request log, other pages' origins, limits and the load."""

import json
import re
import socket
import time
from contextlib import closing

import pytest
from harness import ROOT, Parrot, wait_until
from operator_files import Files, run, tenant

COMPLETIONS = "/v1/completions"
ODD_NAME = 'a "b" status=500'
PAGE = "https://chat.example"
POST = b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n"
HELD = b'{"prompt": "Hi", "cache_salt": "hold"}'
# Its reply is more than the sockets' buffers hold.
FLOOD = json.dumps({"prompt": [[100]] * 256, "max_tokens": 100, "logprobs": 20}).encode()


@pytest.fixture(scope="module")
def server(real_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operating")
    files = Files(folder, tenant(ODD_NAME, key="secret"))
    settings = {"log-format": "json", "allowed-origins": [f"{PAGE}/", "http://[::1]:3000"]}
    (folder / "pagoda.json").write_text(json.dumps(settings))
    with Parrot(real_model, *files.flags, "--config", folder / "pagoda.json") as server:
        yield server


def logged(server, id):
    """The one line about a request, less its times."""
    wait_until(lambda: f'"id":"{id}"' in server.log(), "the request is logged")
    (line,) = [line for line in map(json.loads, server.log().splitlines()) if line.get("id") == id]
    assert 0 <= line.pop("first_token_ms", 0) <= line.pop("total_ms")
    return {name: line[name] for name in line.keys() - {"time", "level", "message", "id"}}


def test_a_request_has_one_line_with_its_own_id_and_its_usage(server):
    body = {"prompt": "private words", "max_tokens": 3}
    headers = {"X-Request-Id": "trace/1"}
    reply = server.succeed("POST", f"{COMPLETIONS}?private", body, key="secret", headers=headers)
    assert reply.headers["X-Request-Id"] == "trace/1"
    assert logged(server, "trace/1") == {
        "method": "POST",
        "path": COMPLETIONS,
        "status": 200,
        "tenant": ODD_NAME,
        "key_id": f"id of {ODD_NAME}",
        "model": reply.json()["model"],
        "reply_id": reply.json()["id"],
        "outcome": "completed",
        "prompt_tokens": 2,
        "cached_tokens": 0,
        "completion_tokens": 3,
    }
    assert not re.search("private|secret|/health", server.log())


@pytest.mark.parametrize("given", ["", "two words", "x" * 129, "caf\xe9"])
def test_a_refusal_is_logged_and_an_unfit_id_is_replaced(server, given):
    reply = server.request("GET", "/%ff%0a", headers={"X-Request-Id": given})
    assert re.fullmatch("req-[0-9a-f]{16}", reply.headers["X-Request-Id"])
    line = logged(server, reply.headers["X-Request-Id"])
    assert line == {"method": "GET", "path": "/??", "status": 401, "error": "invalid_api_key"}


def test_a_client_that_leaves_is_logged_with_what_it_used(server):
    body = {"prompt": "Hi", "max_tokens": 60000, "priority": 10}
    events = server.stream(COMPLETIONS, body, key="root", headers={"X-Request-Id": "left"})
    with closing(events):
        next(events)
    line = logged(server, "left")
    assert line["outcome"] == "cancelled" and line["completion_tokens"] >= 1


def test_a_line_of_text_quotes_what_would_pass_for_another_field(parrot):
    parrot.request("GET", "/a%20status=200", headers={"X-Request-Id": "text"})
    line = 'request id=text method=GET path="/a status=200" status=404 tenant=default total_ms='
    wait_until(lambda: line in parrot.log(), "the request is logged")


def preflight(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a,b"}
    return server.request("OPTIONS", COMPLETIONS, headers={"Origin": origin, **asked})


@pytest.mark.parametrize("origin", [PAGE, "http://[::1]:3000"])
def test_an_allowed_origin_may_ask_with_no_key_and_read_refusals(server, origin):
    answer = preflight(server, origin)
    assert answer.status == 200 and answer.headers["Access-Control-Allow-Headers"] == "a,b"
    refusal = server.request("POST", COMPLETIONS, {}, headers={"Origin": origin})
    assert refusal.status == 401
    for reply in answer, refusal:
        assert reply.headers["Access-Control-Allow-Origin"] == origin
        assert reply.headers["Vary"] == "Origin"


@pytest.mark.parametrize("origin", [f"{PAGE}.test", PAGE[:-1], "http://chat.example", "null"])
def test_no_other_origin_is_allowed(server, origin):
    answer = preflight(server, origin)
    assert answer.error(403)["code"] == "origin_not_allowed"
    assert "Access-Control-Allow-Origin" not in answer.headers


def test_by_default_no_origin_is_allowed(parrot):
    preflight(parrot, PAGE).error(403)


@pytest.mark.parametrize("origin", ["chat.example", f"{PAGE}/app", "https://*.example", "https://"])
def test_an_origin_that_could_never_match_is_refused(origin):
    assert "an origin is" in run("serve", "m", "--allowed-origins", f"{PAGE},{origin}", status=1)


# A flag, its value, a body at that limit, one past it, and the refusal's words.
LIMITS = [
    ("--max-body-bytes", "1K", b'{"prompt":"a"}'.ljust(1024), b"{}".ljust(1025), "over 1024 bytes"),
    ("--max-json-depth", 3, {"x": [[]]}, {"x": [[[]]]}, "over 3 deep"),
    ("--max-json-values", 20, {"x": [0] * 18}, {"x": [0] * 19}, "over 20 values"),
    ("--max-json-containers", 5, {"x": [{}] * 3}, {"x": [{}] * 4}, "over 5 arrays"),
    ("--max-choices", 4, {"prompt": ["a"] * 2, "n": 2}, {"prompt": ["a"] * 5}, "4 choices"),
    ("--max-n", 3, {"n": 3}, {"n": 4}, "from 1 to 3"),
    ("--max-stop-strings", 2, {"stop": list("xy")}, {"stop": list("xyz")}, "over 2 strings"),
]


def test_each_limit_on_a_request_can_be_set(real_model):
    with Parrot(real_model, *(word for limit in LIMITS for word in limit[:2])) as server:
        for flag, _, *bodies, words in LIMITS:
            at, past = (body if flag == LIMITS[0][0] else {"prompt": "a"} | body for body in bodies)
            server.post(COMPLETIONS, at)
            assert words in server.request("POST", COMPLETIONS, past).json()["error"]["message"]


@pytest.mark.parametrize(
    ("flag", "sent"),
    [
        ("--header-timeout", b""),
        ("--body-timeout", POST % 9 + b"{"),
        ("--queue-timeout", POST % len(HELD) + HELD),
        ("--send-timeout", POST % len(FLOOD) + FLOOD),
    ],
    ids=["header", "body", "queue", "send"],
)
def test_each_deadline_can_be_set(real_model, flag, sent):
    with Parrot(real_model, flag, 1) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(sent)
            began = time.monotonic()
            wait_until(lambda: server.metric("pagoda_http_connections") == 1, "it is closed")
            assert time.monotonic() - began < 60, "that is the least of the defaults"


def test_the_connections_can_be_set(real_model):
    with Parrot(real_model, "--max-connections", 2) as server:
        wait_until(lambda: server.metric("pagoda_http_connections") == 1, "probes have left")
        address = ("127.0.0.1", server.port)
        with socket.create_connection(address), socket.create_connection(address):
            assert "too many connections" in server.request("GET", "/health").error(503)["message"]


def test_routers_can_poll_the_load_with_no_key(server):
    def load():
        tokens = server.get("/v1/loads?include=core")["aggregate"]["total_tokens"]
        return server.get("/get_load")["load"], tokens

    body = {"prompt": [[1, 2, 3], [4, 5]], "priority": 10**6}
    with closing(server.stream(COMPLETIONS, body, key="root")) as events:
        next(events), next(events)
        assert load() == (2, 7)
    wait_until(lambda: load() == (0, 0), "the load is gone")


def test_the_page_and_every_file_that_it_names_need_no_key(server):
    page = server.succeed("GET", "/")
    assert page.body == (ROOT / "server/page/index.html").read_bytes()
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    for file in (ROOT / "server/page").iterdir():
        if file.suffix not in {".c", ".h", ".html"}:
            assert server.succeed("GET", f"/page/{file.name}").body == file.read_bytes()
