"""The work of parsing, tokenizing and compiling: who may cause it, and whose turn it is."""

from contextlib import ExitStack, closing

import pytest
from harness import Parrot, wait_until
from operator_files import Files, tenant

COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
HELLO = {"prompt": [1] * 10, "max_tokens": 10}
STALLED = HELLO | {"cache_salt": "stall"}
LOOKUPS = {"/tokenize": {"prompt": "a pond"}, "/detokenize": {"tokens": [5, 6]}}


def stall(stack, server, keys, body, path=COMPLETIONS):
    sent = [server.send("POST", path, STALLED | body, key=key) for key in keys]
    return [stack.enter_context(closing(connection)) for connection in sent]


def wait_for_stalled(server, count):
    wait_until(lambda: server.log().count("stalled\n") == count, f"{count} threads are taken")


def release(server):
    server.key = "root"
    server.skip_seconds(1)


def test_a_spent_tenant_is_refused_before_its_body_is_parsed(real_model, tmp_path):
    limits = {"tokens_per_day": 20, "tokens_per_minute": 12, "requests_per_minute": 1}
    files = Files(tmp_path, *(tenant(name, **{name: most}) for name, most in limits.items()))
    with Parrot(real_model, *files.flags) as server:
        for name in limits:
            server.post(COMPLETIONS, HELLO, key=name)
            for path in [COMPLETIONS, "/v1/chat/completions"]:
                assert server.request("POST", path, b"{?", key=name).error(429)["param"] == name
        server.key = "tokens_per_day"
        for path in LOOKUPS:
            assert server.request("POST", path, b"{?").error(429)["code"] == "insufficient_quota"
        assert server.get("/v1/usage")["data"][0]["completion_tokens"] == 10

        refusal = server.request("POST", COMPLETIONS, HELLO, key="tokens_per_minute")
        server.key = "root"
        server.skip_seconds(int(refusal.headers["Retry-After"]))
        server.post(COMPLETIONS, HELLO, key="tokens_per_minute")


def first_refusal(server, path, body, key):
    for _ in range(20):
        if (reply := server.request("POST", path, body, key=key)).status == 429:
            return reply
    pytest.fail(f"{path} has no limit")


def test_work_that_no_request_pays_for_has_an_allowance(real_model, tmp_path):
    limits = {"requests_per_minute": 3, "tokens_per_minute": 500, "tokens_per_day": 500}
    files = Files(tmp_path, *(tenant(name, **{name: most}) for name, most in limits.items()))
    padding = {"padding": "x" * 600_000}
    with Parrot(real_model, *files.flags, key="root") as server:
        for name in limits:
            for path, body in LOOKUPS.items():
                assert first_refusal(server, path, body | padding, name).error(429)["param"] == name
            server.request("GET", "/v1/usage", key=name).error(429)
            server.post(COMPLETIONS, HELLO, key=name)

            refusal = first_refusal(server, COMPLETIONS, {"prompt": 7} | padding, name)
            assert refusal.error(429)["param"] == name and "x-should-retry" not in refusal.headers
            server.skip_seconds(int(refusal.headers["Retry-After"]))
            server.post(COMPLETIONS, HELLO, key=name)


def test_a_run_of_small_lookups_is_slowed_and_not_refused(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann", requests_per_minute=120))
    with Parrot(real_model, *files.flags, key="ann") as server:
        for _ in range(123):
            server.post("/tokenize", LOOKUPS["/tokenize"])
        reply = server.succeed("POST", COMPLETIONS, HELLO)
        assert reply.headers["x-ratelimit-remaining-requests"] == "119"


def test_one_tenant_cannot_take_every_thread_of_the_work_pool(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann"), tenant("bob"))
    with Parrot(real_model, *files.flags) as server, ExitStack() as stack:
        stalled = stall(stack, server, ["ann"] * 20, {})
        wait_for_stalled(server, 3)
        server.post(COMPLETIONS, HELLO, key="bob")
        for connection in stalled[::2]:
            connection.close()
        release(server)
        assert [connection.getresponse().status for connection in stalled[1::2]] == [200] * 10


@pytest.mark.parametrize(
    "heavy", [{"padding": "x" * 100_000}, {"structured_outputs": {"regex": "a+"}}, {"n": 30}]
)
def test_smaller_work_is_prepared_however_many_tenants_send_larger(real_model, tmp_path, heavy):
    names = [f"team{number}" for number in range(5)]
    files = Files(tmp_path, tenant("bob"), *map(tenant, names))
    with Parrot(real_model, *files.flags, key="bob") as server, ExitStack() as stack:
        stalled = stall(stack, server, names, {"padding": "x" * 1_100_000})
        wait_for_stalled(server, 2)
        server.post(COMPLETIONS, HELLO | heavy)
        stalled += stall(stack, server, names * 2, heavy)
        wait_for_stalled(server, 3)
        server.post(COMPLETIONS, HELLO)
        server.post("/tokenize", LOOKUPS["/tokenize"])
        release(server)
        assert {connection.getresponse().status for connection in stalled} == {200}


@pytest.mark.parametrize(("size", "threads"), [(100_000, 2), (1_100_000, 1)])
def test_stored_items_take_the_turn_of_a_body_of_their_size(real_model, tmp_path, size, threads):
    files = Files(tmp_path, tenant("ann"))
    with Parrot(real_model, *files.flags, key="ann") as server, ExitStack() as stack:
        item = {"role": "user", "content": "Hi", "padding": "x" * size}
        first = server.post(RESPONSES, {"input": [item], "max_output_tokens": 1})
        body = {"previous_response_id": first["id"], "prompt": None}  # HELLO has one.
        stalled = stall(stack, server, ["ann"] * 3, body, RESPONSES)
        wait_for_stalled(server, threads)
        server.post(COMPLETIONS, HELLO)
        assert server.log().count("stalled\n") == threads
        release(server)
        assert {connection.getresponse().status for connection in stalled} == {200}


def test_reading_a_stored_response_counts_against_the_allowance(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann", tokens_per_day=500))
    with Parrot(real_model, *files.flags, key="ann") as server:
        body = {"input": "Hi", "max_output_tokens": 1, "metadata": {"a": "x" * 600_000}}
        path = f"{RESPONSES}/{server.post(RESPONSES, body)['id']}"
        statuses = [server.request("GET", path).status for _ in range(6)]
        assert (statuses[0], statuses[-1]) == (200, 429)
