"""Output is counted as it is made, only the server's failures are free, and nothing but a new day
renews a budget."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from excesses import LONG_TOKEN, LONG_TOKEN_BYTES
from harness import Parrot, Server, wait_until
from operator_files import Files, run, tenant

COMPLETIONS = "/v1/completions"
HELLO = {"prompt": [1] * 10, "max_tokens": 20}
ENDLESS = {"prompt": [1] * 10, "max_tokens": 60000, "priority": 5}
DAY = 86400
FUTURE_NOON = 24000 * DAY + DAY // 2


def left(server, key="ann"):
    """What remains of the tenant's budget, by a request that is too large to use any."""
    refusal = server.request("POST", COMPLETIONS, {"prompt": [1] * 2000}, key=key)
    assert refusal.error(429)["param"] == "tokens_per_day"
    return int(refusal.headers["x-ratelimit-remaining-tokens"])


def set_date(server, seconds):
    server.complete([1], key="root", max_tokens=1, cache_salt="date", priority=seconds)


def test_replies_end_with_length_exactly_at_the_budget(random_model, tmp_path):
    shapes = {
        "long": {"max_tokens": 400},
        "many": {"n": 100, "max_tokens": 3},
        "list": {"prompt": [[3] * 10] * 5, "max_tokens": 50},
    }
    names = [*shapes, *(f"{name} streamed" for name in shapes)]
    files = Files(tmp_path, *(tenant(name, tokens_per_day=77) for name in names))
    with Server(random_model, *files.flags, "--kv-cache-tokens", 4096) as server:
        for name, shape in shapes.items():
            body = HELLO | {"ignore_eos": True, "logprobs": 0} | shape
            whole = server.post(COMPLETIONS, body, key=name)
            body["stream_options"] = {"include_usage": True}
            *events, last, _ = server.stream(COMPLETIONS, body, key=f"{name} streamed")
            pieces = [event["choices"][0] for event in events]
            for choices, usage in (whole["choices"], whole["usage"]), (pieces, last["usage"]):
                endings = [one["finish_reason"] for one in choices if one["finish_reason"]]
                assert endings == ["length"] * len(whole["choices"])
                delivered = sum(len(one["logprobs"]["tokens"]) for one in choices)
                assert (delivered, 77) == (usage["completion_tokens"], usage["total_tokens"])
            assert left(server, name) == 0
        server.wait_until_idle()
    assert files.query("SELECT prompt_tokens + completion_tokens FROM days") == [(77,)] * 6
    assert server.log().count("status=200 limit=tokens_per_day") == 6


def test_no_burst_passes_twice_the_limit_of_a_minute(real_model, tmp_path):
    files = Files(tmp_path, *(tenant(name, tokens_per_minute=50) for name in ["ann", "bob"]))
    with Parrot(real_model, *files.flags) as server, ThreadPoolExecutor(20) as crowd:
        reply = server.complete([1] * 10, key="ann", n=90, max_tokens=200)
        assert 50 < reply["usage"]["total_tokens"] <= 100
        assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 90

        body = {"prompt": [1, 2], "max_tokens": 300}
        replies = crowd.map(
            lambda _: server.request("POST", COMPLETIONS, body, key="bob"), range(20)
        )
        usages = [reply.json()["usage"] for reply in replies if reply.status != 429]
        assert 50 < sum(usage["total_tokens"] for usage in usages) <= 100


def test_nothing_is_refused_for_tokens_that_it_only_might_use(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann", tokens_per_day=1000, tokens_per_minute=1000))
    chat = {"messages": [{"role": "user", "content": "Well?"}], "n": 2}
    with Parrot(real_model, *files.flags, key="ann") as server:
        path = "/v1/chat/completions"
        held = [server.send("POST", path, chat | {"cache_salt": "hold"}) for _ in range(6)]
        server.wait_for_requests(12)
        reply = server.post(path, chat | {"cache_salt": "say:All is well."})
        assert [choice["message"]["content"] for choice in reply["choices"]] == ["All is well."] * 2
        for connection in held:
            connection.close()
        wait_until(lambda: left(server) == 1000 - reply["usage"]["total_tokens"], "they are free")


@pytest.mark.parametrize("has_ledger", [True, False])
def test_the_servers_failure_is_not_billed(real_model, tmp_path, has_ledger):
    files = Files(tmp_path, tenant("ann", tokens_per_day=1500))
    flags = files.flags if has_ledger else files.flags[:2]
    with Parrot(real_model, *flags, "--shutdown-timeout", 0, key="ann") as server:
        server.post(COMPLETIONS, HELLO)
        with closing(server.send("POST", COMPLETIONS, ENDLESS | {"priority": 500})) as cut:
            wait_until(lambda: server.metric("vllm:generation_tokens_total") > 20, "it has output")
            server.stop()
            assert cut.getresponse().status == 503
    with Parrot(real_model, *flags) as server:
        assert left(server) == 1500 - 30
    if has_ledger:
        [(output,)] = files.query("SELECT completion_tokens FROM requests WHERE outcome = 'failed'")
        report = run("usage", "--usage-db", files.ledger, "--format=csv")
        assert output > 0 and report.splitlines()[1] == '"ann",2,10,0,20,1,0,0,1,0'


def test_a_stream_that_its_client_lets_time_out_is_billed(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann", tokens_per_day=1500))
    with Parrot(real_model, *files.flags, "--queue-timeout", 1000, key="root") as server:
        stream = server.stream(COMPLETIONS, ENDLESS | {"priority": 10**7}, key="ann")
        next(stream)
        with closing(server.send("POST", COMPLETIONS, HELLO | {"cache_salt": "hold"}, key="ann")):
            server.wait_for_requests(2)
            server.skip_seconds(1001)
            assert list(stream)[-2]["error"]["code"] == "queue_timeout"
            wait_until(lambda: left(server) == 1500 - 11, "both have ended")
    rows = files.query("SELECT outcome FROM requests WHERE tenant = 'ann' ORDER BY 1")
    assert rows == [("cancelled",), ("failed",)]


def test_a_reply_that_its_client_makes_too_large_is_billed(real_model, tmp_path):
    files = Files(tmp_path)
    prompt = [LONG_TOKEN] * ((256 << 20) // 128 // LONG_TOKEN_BYTES)
    body = {"prompt": prompt, "n": 128, "echo": True, "max_tokens": 30000}
    with Parrot(real_model, *files.flags, key="root") as server:
        assert server.request("POST", COMPLETIONS, body).error(400)["code"] == "reply_too_large"
    assert files.query("SELECT prompt_tokens, cancelled FROM days") == [(len(prompt), 1)]


def test_a_grammar_that_proves_too_costly_is_its_clients_fault(real_model, tmp_path):
    files = Files(tmp_path)
    body = HELLO | {"structured_outputs": {"regex": ".*"}, "cache_salt": "maze"}
    with Parrot(real_model, *files.flags, key="root") as server:
        assert server.request("POST", COMPLETIONS, body).error(400)["code"] == "grammar_too_costly"
        assert list(server.stream(COMPLETIONS, body))[-2]["error"]["code"] == "grammar_too_costly"
    assert files.query("SELECT prompt_tokens, completion_tokens, cancelled FROM days") == [
        (20, 2, 2)
    ]


def test_a_prompt_that_is_computed_again_is_billed_and_limited(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann", tokens_per_day=33 + 25))
    body = {"prompt": [900] * 10, "n": 3, "max_tokens": 1, "cache_salt": "again"}
    with Parrot(real_model, *files.flags, key="ann") as server:
        assert server.post(COMPLETIONS, body)["usage"]["prompt_tokens"] == 30
        reply = server.post(COMPLETIONS, body)
        assert [bool(choice["text"]) for choice in reply["choices"]] == [True, True, False]
        assert reply["usage"]["prompt_tokens"] == 30 and left(server) == 0


def test_a_request_that_a_stuck_engine_never_ends_keeps_its_row(real_model, tmp_path):
    files = Files(tmp_path)
    with Parrot(real_model, *files.flags, "--step-timeout", 1, key="root") as server:
        hung = HELLO | {"cache_salt": "hang", "priority": 10**8}
        assert server.request("POST", COMPLETIONS, hung).error(503)["code"] == "engine_stuck"
        server.process.terminate()
        assert server.wait() == 1
    assert files.query("SELECT outcome FROM requests") == [("failed",)]


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_reply_that_is_left_during_a_stuck_step_is_billed(real_model, tmp_path, has_ledger):
    files = Files(tmp_path, tenant("ann", tokens_per_day=1500))
    flags = files.flags if has_ledger else files.flags[:2]
    with Parrot(real_model, *flags, "--step-timeout", 3, key="ann") as server:
        with closing(server.send("POST", COMPLETIONS, ENDLESS | {"priority": 100})):
            wait_until(lambda: server.metric("vllm:generation_tokens_total") > 0, "it has output")
            hung = HELLO | {"cache_salt": "hang", "priority": 10**8}
            stuck = server.send("POST", COMPLETIONS, hung, key="root")
            time.sleep(1)
        with closing(stuck):
            assert stuck.getresponse().status == 503
        output = server.metric("vllm:generation_tokens_total", key="root")
        server.process.terminate()
        assert server.wait() == 1
    with Parrot(real_model, *flags) as server:
        assert left(server) == 1500 - 10 - output


@pytest.mark.parametrize("has_ledger", [True, False])
def test_only_a_day_later_than_any_seen_renews_a_budget(real_model, tmp_path, has_ledger):
    files = Files(tmp_path, tenant("ann", tokens_per_day=100))
    flags = files.flags if has_ledger else files.flags[:2]
    with Parrot(real_model, *flags, key="ann") as server:
        for date in [FUTURE_NOON, FUTURE_NOON - DAY]:
            set_date(server, date)
            server.post(COMPLETIONS, HELLO)
        set_date(server, FUTURE_NOON)
        assert left(server) == 40
    with Parrot(real_model, *flags, key="ann") as server:
        server.post(COMPLETIONS, HELLO)
        set_date(server, FUTURE_NOON)
        assert left(server) == 10
        set_date(server, FUTURE_NOON + DAY)
        server.post(COMPLETIONS, HELLO)
    with Parrot(real_model, *flags) as server:
        assert left(server) == 70


def saved_tokens(folder):
    file = folder / "spending.json"
    return file.exists() and json.loads(file.read_text())["tenants"].get("ann", {}).get("tokens")


def test_servers_that_share_a_tenants_file_lose_no_spending_to_kill_9(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann"))
    flags, folder = files.flags[:2], tmp_path / "tenants.json.state"
    with (
        Parrot(real_model, *flags, key="ann") as one,
        Parrot(real_model, *flags, key="ann") as other,
        ThreadPoolExecutor(4) as crowd,
    ):
        one.post(COMPLETIONS, HELLO)
        assert not folder.exists(), "nobody has a budget"
        files.write(tenant("ann", tokens_per_day=1000))
        list(crowd.map(lambda server: server.post(COMPLETIONS, HELLO), [one, other] * 10))
        wait_until(lambda: saved_tokens(folder) == 21 * 30, "all is saved")
        one.kill()
        other.kill()
    with Parrot(real_model, *flags) as server:
        assert left(server) == 1000 - 21 * 30


def test_spending_that_cannot_be_saved_is_told_of_and_kept_until_it_can(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann", tokens_per_day=100))
    (obstacle := tmp_path / "var").touch()
    folder = obstacle / "state"
    flags = [*files.flags[:2], "--state-dir", folder]
    with Parrot(real_model, *flags, key="ann") as server:
        wait_until(lambda: "a restart will renew" in server.log(), "the log says what is at stake")
        server.post(COMPLETIONS, HELLO)
        obstacle.unlink()
        wait_until(lambda: saved_tokens(folder) == 30, "it is saved")
    (folder / "spending.json").write_text('{"version": 1, "ten')
    with Parrot(real_model, *flags, key="ann") as server:
        server.post(COMPLETIONS, HELLO)
    assert "spending is damaged" in server.log() and saved_tokens(folder) == 30


def test_spending_goes_to_the_users_folder_if_the_tenants_file_has_no_room(real_model, tmp_path):
    (folder := tmp_path / "etc").mkdir()
    files = Files(folder, tenant("ann", tokens_per_day=100))
    folder.chmod(0o500)
    options = {
        "launcher": ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else [],
        "environment": {"XDG_STATE_HOME": str(tmp_path / "state")},
    }
    for remaining in [70, 40]:
        with Parrot(real_model, *files.flags[:2], **options) as server:
            server.post(COMPLETIONS, HELLO, key="ann")
            assert left(server) == remaining
    assert len(list((tmp_path / "state").rglob("spending.json"))) == 1
