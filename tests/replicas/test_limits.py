"""Limits that hold across three replicas."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from decimal import Decimal

import pytest
from harness import wait_until
from operator_files import tenant

COMPLETIONS = "/v1/completions"
HELLO = {"prompt": [1] * 10, "max_tokens": 40, "ignore_eos": True}
PRICES = {"m": {"input": 2, "cached": 2, "output": 2}}
LOADS = {"even": [4, 4, 4], "lopsided": [10, 1, 1], "alone": [12, 0, 0]}


def ask(server, body=HELLO, key="ann"):
    return server.request("POST", COMPLETIONS, body, key=key)


def spend(server):
    """The tokens that one client gets, until it is told that retrying is of no use."""
    tokens = 0
    while True:
        reply = ask(server)
        if reply.status == 200:
            tokens += reply.json()["usage"]["total_tokens"]
        elif reply.error(429)["code"] == "insufficient_quota":
            return tokens
        else:
            time.sleep(0.01)


def spend_all(servers, clients):
    targets = [server for server, count in zip(servers, clients, strict=True) for _ in range(count)]
    with ThreadPoolExecutor(len(targets)) as pool:
        return sum(pool.map(spend, targets))


def take_slice(server):
    """The tokens that a client gets before its first refusal."""
    tokens = 0
    while (reply := ask(server)).status == 200:
        tokens += reply.json()["usage"]["total_tokens"]
    assert reply.error(429)["code"] == "rate_limit_exceeded"
    return tokens


def used(server):
    return [one["used"] for one in server.get("/v1/limits", key="ann")["data"][0]["limits"]]


def remaining(server):
    (limit,) = server.get("/v1/limits", key="ann")["data"][0]["limits"]
    return limit["limit"] - limit["used"]


def with_key_limits(entry, **limits):
    entry["keys"][0]["limits"] = limits
    return entry


@pytest.mark.parametrize(
    "load, ann",
    [
        *[(load, tenant("ann", tokens_per_day=40000)) for load in LOADS],
        ("even", tenant("ann", cost_per_month=0.08)),
        ("lopsided", with_key_limits(tenant("ann"), cost_per_month=0.08)),
    ],
    ids=[*LOADS, "money", "key"],
)
def test_three_replicas_deliver_one_budget(fleet, load, ann):
    fleet.set_tenants(ann, prices=PRICES)
    servers = fleet.start()
    delivered = spend_all(servers, LOADS[load])
    print(f"{delivered / 400:.2f}% of the budget")
    assert 0.95 * 40000 <= delivered <= 1.05 * 40000

    def billed(server):
        return sum(Decimal(row["cost"]) for row in server.get("/v1/usage", key="ann")["data"])

    wait_until(lambda: billed(servers[2]) == Decimal(2 * delivered) / 10**6, "it is all billed")
    for server in servers:
        server.kill()
    with fleet.launch("new") as server:
        assert ask(server).error(429)["code"] == "insufficient_quota"


@pytest.mark.parametrize("load", ["even", "lopsided"])
def test_three_replicas_share_the_buckets_of_a_minute(fleet, load):
    def client(server):
        """Asks until the refusal is the bucket's own, and not of this replica's slice."""
        admitted = 0
        while True:
            reply = ask(server, HELLO | {"max_tokens": 1})
            admitted += reply.status == 200
            if reply.status == 429 and reply.headers["x-ratelimit-remaining-requests"] == "0":
                return admitted
            time.sleep(0.05)

    fleet.set_tenants(tenant("ann", requests_per_minute=200))
    servers = fleet.start()
    targets = [s for s, count in zip(servers, LOADS[load], strict=True) for _ in range(count)]
    began = time.monotonic()
    with ThreadPoolExecutor(len(targets)) as pool:
        admitted = sum(pool.map(client, targets))
    refilled = 200 * (time.monotonic() - began) / 60
    print(f"{admitted} of {200 + refilled:.0f}")
    # Each of the two others may have a slice that the third has not heard of.
    assert 199 <= admitted <= (200 + refilled) * (1 + 2 / 3)


def test_what_one_replica_has_in_flight_counts_on_the_others_until_it_dies(fleet):
    fleet.set_tenants(tenant("ann", tokens_per_day=1000), tenant("bob", tokens_per_minute=60))
    first, second, _ = fleet.start()
    # Far more than a slice.
    held = first.send("POST", COMPLETIONS, {"prompt": [1] * 900, "cache_salt": "hold"}, key="ann")
    with closing(held):
        wait_until(lambda: remaining(second) == 1000 - 901, "the other knows of it")
        first.kill()
    wait_until(lambda: remaining(second) == 1000, "its lease has ended")
    assert second.metric("pagoda_replicas") == 2


def test_a_new_day_and_a_new_month_renew_their_budgets(fleet):
    def serve_on(date):
        seconds = int(datetime.fromisoformat(f"{date}T12:00:00+00:00").timestamp())
        for server in servers:
            server.complete([1], "root", max_tokens=1, cache_salt="date", priority=seconds)
        servers[0].post(COMPLETIONS, HELLO, key="ann")

    fleet.set_tenants(tenant("ann", tokens_per_day=9000, cost_per_month=1), prices=PRICES)
    servers = fleet.start(2)
    for date, tokens, cost in [
        ("2031-01-30", 50, 0.0001),
        ("2031-01-31", 50, 0.0002),
        ("2031-01-31", 100, 0.0003),
        ("2031-02-01", 50, 0.0001),
    ]:
        serve_on(date)
        wait_until(lambda goal=[tokens, cost]: used(servers[1]) == goal, f"it is {date} for both")


def test_a_prompt_larger_than_a_slice_gets_its_whole_reply(fleet):
    fleet.set_tenants(tenant("ann", tokens_per_day=3000))
    first, second, _ = fleet.start()
    usage = first.complete([1] * 2000, "ann", max_tokens=200, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == 2200
    wait_until(lambda: remaining(second) == 800, "the other knows of it")
    first.stop()
    wait_until(lambda: second.metric("pagoda_replicas") == 2, "it has left")
    assert fleet.database.count("leases") == 0


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_with_the_database_away_each_serves_its_slice_and_no_more(fleet, postgres, outage):
    fleet.set_tenants(tenant("ann", tokens_per_day=6000), tenant("bob"))
    servers = fleet.start()
    with getattr(postgres, outage)():
        slices = [take_slice(server) for server in servers]
        assert all(1500 <= tokens <= 2000 + 11 for tokens in slices), slices
        for server in servers:
            wait_until(lambda s=server: s.metric("pagoda_database_failing") == 1, "it is noticed")
            assert server.health() == ask(server, key="bob").status == 200
            assert server.metric("pagoda_ledger_waiting_rows") > 30
        servers[0].request("GET", "/v1/usage", key="root").error(503)
    for server in servers:
        wait_until(lambda s=server: remaining(s) == 6000 - sum(slices), "each knows of all")
        assert "the PostgreSQL database answers again" in server.log()
    assert 5700 <= sum(slices) + spend_all(servers, [1, 1, 1]) <= 6300
