"""Clients that are slow, odd, many or gone."""

import http.client
import json
import socket
from contextlib import ExitStack, closing

import pytest
from harness import PATIENCE, Parrot, Reply, wait_until

COMPLETIONS = "/v1/completions"
MEBIBYTE = 1 << 20
POST = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"
HELD = {"prompt": "Hi", "cache_salt": "hold"}
# Each step gives about 200 kB of it.
FLOOD = {"prompt": [[100]] * 256, "max_tokens": 60000, "logprobs": 20, "stream": True}


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(data)
    return connection


def post_bytes(body):
    data = json.dumps(body).encode()
    return POST + b"Content-Length: %d\r\n\r\n" % len(data) + data


def read_reply(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def read_to_end(connection):
    with connection.makefile("rb") as file:
        return file.read()


def ask(server, data):
    with connect(server, data) as connection:
        return read_reply(connection)


def test_unknown_paths_and_methods_get_errors_in_openais_shape(parrot):
    parrot.request("GET", "/v1/nothing%ff").error(404)
    parrot.request("GET", "/health%00x").error(404)
    reply = parrot.request("GET", COMPLETIONS)
    assert reply.error(405) and reply.headers["Allow"] == "POST"
    assert parrot.succeed("HEAD", "/health?probe=1").body == b""


@pytest.mark.parametrize(
    "framing",
    [
        b"Content-Length: 2\r\ncontent-length: 40\r\n",
        b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n",
        b"Transfer-Encoding: gzip\r\n",
        b"Content-Length : 2\r\n",
        b"Transfer-Encoding\t: chunked\r\n",
    ],
)
def test_a_body_with_no_clear_end_is_refused_and_the_connection_closed(parrot, framing):
    with connect(parrot, POST + framing + b"\r\n") as connection:
        assert read_reply(connection).status == 400
        assert read_to_end(connection) == b""


def test_one_connection_serves_refusals_streams_and_whole_replies_in_turn(parrot):
    body = {"prompt": "Hi", "max_tokens": 2}
    with connect(parrot) as connection:
        for data, status in 2 * [
            (post_bytes({}), 400),
            (post_bytes(body | {"stream": True}), 200),
            (HEALTH, 200),
            (post_bytes(body), 200),
        ]:
            connection.sendall(data)
            assert read_reply(connection).status == status


def test_pipelined_chunked_and_http_1_0_requests_are_served(parrot):
    body = {"prompt": "Hi", "max_tokens": 2, "stream": True, "priority": 5}
    with connect(parrot, post_bytes(body) + post_bytes(body).replace(b"1.1", b"1.0")) as connection:
        assert read_to_end(connection).count(b"data: [DONE]\n\n") == 2
    chunks = b'5\r\n{"pro\r\na\r\nmpt":"Hi"}\r\n0\r\n\r\n'
    assert ask(parrot, POST + b"Transfer-Encoding: chunked\r\n\r\n" + chunks).status == 200


def test_a_body_past_the_limit_gets_413_and_not_a_broken_pipe(parrot):
    body = b'{"prompt": "Hi"}'.ljust(16 * MEBIBYTE)
    parrot.post(COMPLETIONS, body)
    assert "16777216" in parrot.request("POST", COMPLETIONS, body + b" ").error(413)["message"]
    chunks = b"%x\r\n%s \r\n0\r\n\r\n" % (len(body) + 1, body)
    ask(parrot, POST + b"Transfer-Encoding: chunked\r\n\r\n" + chunks).error(413)


def test_a_refusal_does_not_wait_for_a_body_that_is_huge_or_on_hold(parrot):
    ask(parrot, POST + b"Content-Length: 99999999999\r\n\r\n").error(413)
    ask(parrot, POST + b"Content-Length: 20000000\r\nExpect: 100-continue\r\n\r\n").error(413)


def test_an_endless_body_is_cut_off(parrot):
    with connect(parrot, POST + b"Transfer-Encoding: chunked\r\n\r\n") as connection:
        with pytest.raises(ConnectionError):
            for _ in range(100):
                connection.sendall(b"%x\r\n%s\r\n" % (MEBIBYTE, b" " * MEBIBYTE))


def test_headers_past_the_limit_are_refused(parrot):
    parrot.succeed("GET", "/health", headers={"X-Long": "a" * 24000})
    assert parrot.request("GET", "/health", headers={"X-Long": "a" * 33000}).status == 431


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_is_noticed_while_there_is_nothing_to_send(parrot, stream):
    with connect(parrot, post_bytes(HELD | {"stream": stream})):
        parrot.wait_for_requests(1)
    parrot.wait_for_requests(0)


def test_a_probe_that_shuts_its_side_early_is_answered(parrot):
    with connect(parrot, HEALTH) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert read_reply(connection).status == 200


def test_clients_may_leave_at_any_byte_or_while_being_tokenized(parrot):
    data = post_bytes(HELD)
    for length in range(len(data) + 1):
        connect(parrot, data[:length]).close()
    for _ in range(8):
        connect(parrot, post_bytes(HELD | {"prompt": "word " * 60000})).close()
    wait_until(lambda: parrot.metric("pagoda_http_connections") == 1, "the others are closed")


def test_a_stream_that_is_not_read_is_dropped_at_its_own_limit(parrot):
    with connect(parrot, post_bytes(FLOOD)) as connection:
        connection.recv(1)
        parrot.wait_for_requests(0)
        assert b"[DONE]" not in read_to_end(connection)


def test_a_reply_that_is_not_read_is_dropped_at_its_deadline(parrot):
    with connect(parrot, post_bytes(FLOOD | {"max_tokens": 100, "stream": False})) as connection:
        connection.recv(1, socket.MSG_PEEK)

        def dropped():
            parrot.skip_seconds(61)
            return parrot.metric("pagoda_http_connections") == 1

        wait_until(dropped, "the connection is closed")
        with pytest.raises(http.client.IncompleteRead):
            read_reply(connection)


@pytest.mark.parametrize(
    ("start", "seconds"), [(POST + b"X-Slow: ", 100), (POST + b"Content-Length: 9\r\n\r\n", 120)]
)
def test_a_trickle_does_not_put_off_a_deadline(parrot, start, seconds):
    with connect(parrot, start) as connection:
        parrot.health()
        parrot.skip_seconds(seconds - 20)
        connection.sendall(b"a")
        assert parrot.metric("pagoda_http_connections") >= 2
        parrot.skip_seconds(21)
        connection.settimeout(15)
        assert read_to_end(connection) == b""


def test_a_request_outlasts_those_deadlines_in_the_queue_but_not_its_own(parrot):
    with closing(parrot.send("POST", COMPLETIONS, HELD)) as connection:
        parrot.wait_for_requests(1)
        parrot.skip_seconds(1700)
        parrot.complete("Hi", max_tokens=2, priority=300)  # Lets a sweep pass.
        assert parrot.metric("pagoda_requests_in_flight") == 1
        parrot.skip_seconds(101)
        assert read_reply(connection.sock).error(503)["code"] == "queue_timeout"


def test_only_a_silent_stream_gets_comments_and_only_if_the_operator_asks(parrot, real_model):
    def ask_slowly(server, stream):
        body = {"prompt": "Hi", "max_tokens": 2, "priority": 600, "stream": stream}
        return server.succeed("POST", COMPLETIONS, body).body

    assert b"keep-alive" not in ask_slowly(parrot, True)
    with Parrot(real_model, "--sse-keep-alive-interval", 0.1) as server:
        assert json.loads(ask_slowly(server, False))
        events = ask_slowly(server, True).split(b"\n\n")
    others = [event[:7] for event in events if event != b": keep-alive"]
    assert len(events) > len(others) and others == [b"data: {", b"data: {", b"data: [", b""]


def test_512_clients_stream_at_once(parrot):
    data = post_bytes({"prompt": "a b", "max_tokens": 4, "stream": True, "priority": 20})
    with ExitStack() as stack:
        for connection in [stack.enter_context(connect(parrot, data)) for _ in range(512)]:
            *events, _ = read_reply(connection).body.split(b"\n\n")
            assert len(events) == 5


def test_a_full_queue_gives_429_until_there_is_room(real_model):
    with Parrot(real_model, "--max-queued-requests", 2, slots=1) as server:
        with connect(server, post_bytes(HELD | {"prompt": ["a", "b"]})):
            server.wait_for_requests(2)
            server.complete("Hi")
            with connect(server, post_bytes(HELD)):
                server.wait_for_requests(3)
                reply = server.request("POST", COMPLETIONS, {"prompt": "Hi", "stream": True})
        assert reply.error(429)["code"] == "queue_full" and int(reply.headers["Retry-After"]) > 0
        assert server.metric("pagoda_queue_refusals_total") == 1
        server.assert_unharmed()


def test_connections_past_the_limit_get_503_and_none_is_left_hanging(real_model):
    limit, files = 44, 300
    with Parrot(real_model, launcher=["prlimit", f"--nofile=100:{files}"]) as server:
        with ExitStack() as stack:
            wait_until(lambda: server.metric("pagoda_http_connections") == 1, "probes have left")
            connections = [stack.enter_context(connect(server, HEALTH)) for _ in range(files)]
            statuses = [read_reply(connection).status for connection in connections]
        assert statuses == [200] * limit + [503] * (files - limit)
        wait_until(lambda: server.health() == 200, "there is room again")


def test_a_key_guards_every_route_but_those_that_probes_poll(real_model):
    key = "sk-correct"
    with Parrot(real_model, "--api-key", key, "--log-level", "debug") as server:
        for path in ["/health", "/livez", "/metrics", "/v1/models"]:
            server.succeed("GET", path)
        for path in ["/version", "/tokenizer_info", "/nothing"]:
            server.request("GET", path).error(401)
        for path in [COMPLETIONS, "/v1/chat/completions", "/tokenize", "/detokenize"]:
            for wrong in [None, key[:-1], key + "x", key.upper()]:
                reply = server.request("POST", path, b"not JSON".ljust(MEBIBYTE), key=wrong)
                assert reply.error(401)["code"] == "invalid_api_key"
        # No body is ever sent.
        ask(server, POST + b"Content-Length: 9\r\nExpect: 100-continue\r\n\r\n").error(401)

        server.complete("a private prompt", key=key)
        server.get("/version", headers={"Authorization": f"bearer {key} \t"})
        server.request("GET", "/version", key=key, headers={"authorization": "a"}).error(400)
        assert "cmpl-" in server.log()
        assert key not in server.log() and "private" not in server.log()
