"""Starting, draining and failing."""

import os
import re
import signal
import socket
from contextlib import closing

import openai
import pytest
from harness import Parrot, Server, read_events, wait_until

COMPLETIONS = "/v1/completions"
HELD = {"prompt": "Hi", "cache_salt": "hold"}


def test_probes_are_answered_while_loading_and_a_signal_ends_it(real_model, tmp_path):
    # Nothing is ever written to it, so the load never ends.
    os.mkfifo(tmp_path / "template")
    server = Server(real_model, "--chat-template", tmp_path / "template")
    try:
        wait_until(lambda: server.health() == 503, "the server listens")
        server.get("/livez")
        assert server.get("/version")["version"]
        for method, path in [("GET", "/v1/models"), ("GET", "/metrics"), ("POST", COMPLETIONS)]:
            assert server.request(method, path).error(503)["code"] == "loading"
    finally:
        server.stop()


def test_the_log_names_the_port_that_the_system_chose(random_model):
    server = Server(random_model, "--port", 0, "--kv-cache-tokens", 64)
    try:
        wait_until(lambda: "ready in" in server.log(), "the server is ready")
        server.port = int(re.search(r"at http://127\.0\.0\.1:(\d+)", server.log())[1])
        assert server.get("/v1/models")["data"][0]["root"] == str(random_model)
    finally:
        server.stop()


def test_neither_closed_standard_streams_nor_a_reload_with_no_tenants_harms_it(random_model):
    as_a_service = ["setsid", "sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    with Server(random_model, "--kv-cache-tokens", 64, launcher=as_a_service) as server:
        server.process.send_signal(signal.SIGHUP)
        server.assert_unharmed()


def test_a_port_in_use_is_reported_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = Server("/no/such/model", port=port)
        assert server.wait() == 1 and f"port {port}: Address already in use" in server.log()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_requests_finish_and_refuses_new_ones(real_model, number):
    # The stream's last token is due in a minute, which passes when the body of `late` is sent.
    slow = {"prompt": "Hi", "max_tokens": 2, "priority": 60_000}
    skip = b'{"prompt": "Hi", "max_tokens": 1, "cache_salt": "skip", "priority": 60}'
    with (
        Parrot(real_model, "--shutdown-timeout", 3600) as server,
        socket.create_connection(("127.0.0.1", server.port)),
    ):
        late = server.send("POST", COMPLETIONS, headers={"Content-Length": len(skip)})
        events = server.stream(COMPLETIONS, slow)
        with closing(late):
            next(events)
            server.process.send_signal(number)
            wait_until(lambda: server.health() == 503, "the server drains")
            server.get("/livez")
            server.succeed("GET", "/metrics")
            refusal = server.request("POST", COMPLETIONS, {"prompt": "Hi"})
            assert refusal.error(503)["code"] == "shutting_down"
            assert refusal.headers["Connection"] == "close"
            late.send(skip)
            assert late.getresponse().status == 200
        last, done = events
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.wait() == 0, server.log()


@pytest.mark.parametrize(("timeout", "signals"), [(0.1, 1), (3600, 2)])
def test_the_timeout_or_a_second_signal_ends_what_is_left(real_model, timeout, signals):
    with Parrot(real_model, "--shutdown-timeout", timeout) as server:
        whole = server.send("POST", COMPLETIONS, HELD)
        stream = server.send("POST", COMPLETIONS, HELD | {"stream": True})
        server.wait_for_requests(2)
        for _ in range(signals):
            server.process.terminate()
            wait_until(lambda: "stopping" in server.log(), "the server drains")
        with closing(whole), closing(stream):
            assert whole.getresponse().status == 503
            assert next(read_events(stream.getresponse()))["error"]["code"] == "shutting_down"
        assert server.wait() == 0, server.log()


def test_a_client_that_never_finishes_its_request_cannot_hold_up_the_exit(real_model):
    with Parrot(real_model, "--shutdown-timeout", 0) as server:
        with closing(server.send("POST", COMPLETIONS, b"{", headers={"Content-Length": "9"})):
            server.health()
            server.stop()


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_device_failure_reaches_every_client_and_the_exit_status(real_model):
    with Parrot(real_model) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        fields = {"model": str(real_model), "prompt": "Hi", "max_tokens": 60000}
        streams = [
            client.completions.create(**fields, stream=True, extra_body=extra)
            for extra in [{"priority": 10}, {"cache_salt": "hold"}]
        ]
        with pytest.raises(openai.InternalServerError, match="as the test asked"):
            client.completions.create(**fields, extra_body={"cache_salt": "fail"})
        for stream in streams:
            with pytest.raises(openai.APIError, match="the device failed: as the test asked"):
                list(stream)
        assert server.wait() == 1
        assert server.log().endswith("the device failed: as the test asked\n")


def test_a_stuck_step_fails_the_probes_and_clients_and_cannot_hold_up_the_exit(real_model):
    with Parrot(real_model, "--step-timeout", 1) as server:
        # Neither waiting in the queue nor a slow reply is a stuck step.
        with closing(server.send("POST", COMPLETIONS, HELD)) as held:
            server.complete("Hi", max_tokens=2, priority=1500)
            hang = {"prompt": "Hi", "cache_salt": "hang", "priority": 10**9}
            assert next(server.stream(COMPLETIONS, hang))["error"]["code"] == "engine_stuck"
            assert held.getresponse().status == 503
        for method, path in [("GET", "/livez"), ("GET", "/health"), ("POST", COMPLETIONS)]:
            assert server.request(method, path).error(503)["code"] == "engine_stuck"
        server.succeed("GET", "/metrics")
        server.process.terminate()
        assert server.wait() == 1 and "still stuck" in server.log()


def test_a_server_whose_stuck_step_ends_serves_again(real_model):
    with Parrot(real_model, "--step-timeout", 1) as server:
        hang = {"prompt": "Hi", "cache_salt": "hang", "priority": 3000}
        assert server.request("POST", COMPLETIONS, hang).error(503)["code"] == "engine_stuck"
        wait_until(lambda: server.health() == 200, "the step has ended")
        server.assert_unharmed()
