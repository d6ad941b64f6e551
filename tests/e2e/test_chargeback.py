"""Prices, reports of cost, budgets in money, and keys' own limits."""

import csv
import hashlib
import itertools
import json
import random
from collections import defaultdict
from contextlib import closing
from datetime import datetime, timezone
from fractions import Fraction

import pytest
from harness import Parrot, wait_until
from operator_files import Files, key, run, tenant

COMPLETIONS = "/v1/completions"
YEAR = datetime.now(timezone.utc).year + 1  # Only a later date renews a budget.
GROUPS = ["tenant", "key", "model", "day", "month", "outcome"]
# A prompt token costs 0.001 and an output token 0.01.
ROUND_PRICES = {"m": {"input": 1000, "output": 10000}}


def serve(model, files, has_ledger=True, **options):
    flags = files.flags if has_ledger else files.flags[:2]
    return Parrot(model, *flags, "--served-model-name", "m", **options)


def set_date(server, text):
    seconds = int(datetime.fromisoformat(text).replace(tzinfo=timezone.utc).timestamp())
    server.complete([1], key="root", max_tokens=1, cache_salt="date", priority=seconds)


def ask(server, key, prompt=10, output=4, **options):
    body = {"prompt": [7] * prompt, "max_tokens": output}
    return server.request("POST", COMPLETIONS, body, key=key, **options)


def output_of(reply):
    assert reply.status == 200, reply.body
    return reply.json()["usage"]["completion_tokens"]


def limits_of(server, key):
    [row] = server.get("/v1/limits", key=key)["data"]
    return row


def cost_of(usage, price):
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    tokens = [usage["prompt_tokens"] - cached, cached, usage["completion_tokens"]]
    return sum(count * Fraction(each) for count, each in zip(tokens, price, strict=True)) / 10**6


def test_costs_add_up_to_the_last_digit_in_any_grouping_and_across_prices(real_model, tmp_path):
    tenants = [tenant(name) | {"keys": [key(name + id, id=id) for id in "12"]} for name in "ab"]
    files = Files(tmp_path, *tenants)
    periods = [
        (f"{YEAR}-01-30", "m", ("0.1", "0.01", "0.3")),
        (f"{YEAR}-01-31", "m", ("0.000001", "0", "999999999.999999")),
        (f"{YEAR}-01-31", "m", ("1.234567", "0.07", "0.7")),
        (f"{YEAR}-02-01", "n", ("0.2", "0.2", "0")),
    ]
    chance, bills = random.Random(1), []
    for model, its_periods in itertools.groupby(periods, lambda period: period[1]):
        with Parrot(real_model, *files.flags, "--served-model-name", model, caches=True) as server:
            for day, _, price in its_periods:
                set_date(server, f"{day}T12:00")
                fields = dict(zip(["input", "cached", "output"], map(float, price), strict=True))
                server.succeed("PUT", f"/admin/prices/{model}", fields, key="root")
                for name, id in list(itertools.product("ab", "12")) * 2:
                    reply = ask(server, name + id, chance.randint(40, 99), chance.randint(1, 9))
                    values = [name, id, model, day, day[:7], "completed"]
                    facts = dict(zip(GROUPS, values, strict=True))
                    bills.append((facts, cost_of(reply.json()["usage"], price)))
    assert files.query("SELECT sum(cached_tokens) > 0 FROM requests") == [(1,)]

    with serve(real_model, files) as server:
        for size in range(1, len(GROUPS) + 1):
            for groups in itertools.combinations(GROUPS, size):
                expected, reported = defaultdict(Fraction), defaultdict(Fraction)
                for facts, cost in bills:
                    expected[tuple(facts[group] for group in groups)] += cost
                query = f"/v1/usage?group_by={','.join(groups)}"
                for name in "ab":
                    for row in server.get(query, key=f"{name}1")["data"]:
                        reported[tuple(row[group] for group in groups)] += Fraction(row["cost"])
                assert reported == expected, groups
        served = server.get("/v1/usage?group_by=key,model,day", key="root")
        sheet = server.succeed("GET", "/v1/usage?group_by=model,day&format=csv", key="root")
        [whole] = server.get("/v1/usage?group_by=outcome", key="root")["data"]
        assert server.request("GET", "/v1/usage?group_by=team", key="a1").error(400)["param"]

    def report(groups, form):
        return run("usage", "--usage-db", files.ledger, "--group-by", groups, "--format", form)

    assert json.loads(report("day, model, key", "json")) == served
    assert sum(Fraction(row["cost"]) for row in served["data"]) == Fraction(whole["cost"])
    assert sheet.body.decode() == report("model,day", "csv")
    assert sheet.headers["Content-Type"].startswith("text/csv")
    rows = list(csv.DictReader(sheet.body.decode().splitlines()))
    assert list(rows[0])[-3:] == ["model", "day", "cost"]
    assert sum(Fraction(row["cost"]) for row in rows) == Fraction(whole["cost"])


def test_a_request_keeps_the_price_at_which_it_began_and_a_failure_is_free(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann"), prices=ROUND_PRICES)
    endless = {"prompt": [7] * 10, "max_tokens": 60000, "priority": 5}
    with serve(real_model, files, key="ann") as server:
        with closing(server.stream(COMPLETIONS, endless)) as events:
            next(events)
            server.succeed("DELETE", "/admin/prices/m", key="root")
        server.wait_until_idle()
        server.succeed("PUT", "/admin/prices/m", ROUND_PRICES["m"], key="root")
        server.request("POST", COMPLETIONS, endless | {"cache_salt": "fail"}).error(500)
        server.wait()
    report = run("usage", "--usage-db", files.ledger, "--group-by=outcome", "--format=json")
    cancelled, failed = json.loads(report)["data"]
    assert Fraction(cancelled["cost"]) == Fraction(1 + cancelled["completion_tokens"], 100)
    assert (failed["outcome"], failed["requests"], failed["cost"]) == ("failed", 1, "0")


def test_names_stay_text_in_sql_and_csv(real_model, tmp_path):
    name, id, model = "'); DROP TABLE requests; --", '=cmd|"x"!A1', '@m",$1'
    keys = [key("ann", id=id, label="<b>+1</b>", limits={"cost_per_month": 9})]
    files = Files(tmp_path, {"name": name, "keys": keys}, prices={model: {"input": 1}})
    with Parrot(real_model, *files.flags, "--served-model-name", model) as server:
        ask(server, "ann")
        text = server.succeed("GET", "/v1/usage?group_by=key,model&format=csv", key="ann").body
        assert server.metric("pagoda_key_month_cost", key="root") == 1e-5
    [row] = csv.DictReader(text.decode().splitlines())
    assert [row[field] for field in ["tenant", "key", "model", "cost"]] == [
        *(f"'{text}" for text in [name, id, model]),
        "0.00001",
    ]
    assert files.query("SELECT key_id FROM key_uses ORDER BY tenant")[0] == (id,)


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize("holder", ["tenant", "key"])
def test_a_budget_warns_binds_and_outlives_a_restart(real_model, tmp_path, has_ledger, holder):
    limits = {"cost_per_month": 1}
    keys = [key("ann", limits=limits if holder == "key" else {}), key("spare")]
    entry = {"name": "ann", "keys": keys, "limits": limits if holder == "tenant" else {}}
    files = Files(tmp_path, entry, prices=ROUND_PRICES)
    with serve(real_model, files, has_ledger) as server:
        set_date(server, f"{YEAR}-01-05T12:00")
        assert output_of(ask(server, "ann", 90, 70)) == 70
        set_date(server, f"{YEAR}-01-20T12:00")
        assert output_of(ask(server, "ann", 10, 1)) == 1
        assert output_of(ask(server, "ann", 10, 1)) == 1
    [warning] = [line for line in server.log().splitlines() if "cost_per_month" in line]
    assert "'ann' has spent 0.81, which is at least 80% of its cost_per_month of 1" in warning

    with serve(real_model, files, has_ledger) as server:
        gauges = [f"pagoda_{holder}_month_{name}" for name in ["cost", "budget"]]
        assert server.metrics(*gauges, key="root", tenant="ann") == [0.83, 1]
        assert b"_month_cost" not in server.succeed("GET", "/metrics", key="ann").body
        set_date(server, f"{YEAR}-01-31T00:00")
        assert output_of(ask(server, "ann", 20, 500)) == 15
        refusal = ask(server, "ann", 1, 1)
        error = refusal.error(429)
        assert (error["code"], error["param"]) == ("insufficient_quota", "cost_per_month")
        assert error["message"].startswith(holder) and refusal.headers["x-should-retry"] == "false"
        assert 80000 < int(refusal.headers["Retry-After"]) <= 86400
        row = limits_of(server, "ann")
        [limit] = row["limits"] if holder == "tenant" else row["keys"][0]["limits"]
        assert (limit["name"], limit["limit"], limit["used"]) == ("cost_per_month", 1, 1)
        assert (row["cost_this_month"], row["refusals"]) == ("1", {"cost_per_month": 1})
        assert ask(server, "spare").status == (429 if holder == "tenant" else 200)

        set_date(server, f"{YEAR}-02-01T00:00")
        assert output_of(ask(server, "ann", 10, 500)) == 99


def test_a_model_that_the_prices_leave_out_is_free_and_warned_of_once(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann", cost_per_month=0), prices={"M": {"input": 1}})
    with serve(real_model, files) as server:
        assert [output_of(ask(server, "ann")) for _ in range(2)] == [4, 4]
    assert server.log().count("the model 'm' has no price") == 1


def test_a_keys_limits_bind_it_alone_and_within_its_tenants(real_model, tmp_path):
    keys = [
        key("slow", limits={"requests_per_minute": 0}),
        key("small", limits={"tokens_per_day": 30}),
        key("large", limits={"tokens_per_day": 1000}),
    ]
    gateway = {"name": "gate", "keys": [key("gate", role="gateway", limits={"tokens_per_day": 20})]}
    files = Files(tmp_path, tenant("ann", tokens_per_day=100) | {"keys": keys}, gateway)
    for_ann = {"headers": {"X-Pagoda-Tenant": "ann"}}
    with serve(real_model, files) as server:
        set_date(server, f"{YEAR}-01-05T12:00")
        error = ask(server, "slow").error(429)
        assert error["message"].startswith("key 'id of slow' of tenant 'ann' has no room")
        reply = ask(server, "small")
        assert reply.headers["x-ratelimit-limit-tokens"] == "30"
        assert reply.headers["x-ratelimit-remaining-tokens"] == "20"
        assert output_of(ask(server, "gate", **for_ann)) == 4
    with serve(real_model, files) as server:
        assert output_of(ask(server, "small", 10, 99)) == 6
        assert output_of(ask(server, "gate", 1, 99, **for_ann)) == 5
        assert output_of(ask(server, "large", 10, 99)) == 40
        assert ask(server, "large").error(429)["message"].startswith("tenant 'ann'")

        assert [one["id"] for one in limits_of(server, "small")["keys"]] == ["id of small"]
        everyone = server.get("/v1/limits", key="root")
        assert everyone["role"] == "admin"
        used = {
            row["tenant"]: [one["limits"][0]["used"] for one in row["keys"]]
            for row in everyone["data"]
        }
        assert used == {"ann": [0, 30, 50], "gate": [20], "root": []}


def test_a_key_expires_and_its_last_use_is_kept(real_model, tmp_path):
    keys = [key("ann", expires=f"{YEAR}-06-01", label="staging"), key("idle")]
    files = Files(tmp_path, {"name": "ann", "keys": keys})

    def last_uses():
        listed = run("key", "list", *files.flags, "--format=json")
        return [(one["last_used"] or "")[:13] for one in json.loads(listed)["data"]]

    with serve(real_model, files) as server:
        wait_until(lambda: server.get("/v1/limits", key="root") and last_uses()[2], "it is saved")
        set_date(server, f"{YEAR}-05-31T23:00")
        server.get("/v1/models", key="ann")
        set_date(server, f"{YEAR}-06-01T00:00")
        assert f"expired at {YEAR}-06-01T00:00:00Z" in ask(server, "ann").error(401)["message"]
        shown = server.get("/admin/tenants/ann", key="root")["keys"]
        assert [(one["last_used"] or "")[:13] for one in shown] == [f"{YEAR}-05-31T23", ""]
    assert last_uses() == [f"{YEAR}-05-31T23", "", f"{YEAR}-06-01T00"]
    table = run("key", "list", *files.flags).splitlines()
    assert table[0].split() == ["id", "role", "tenant", "label", "expires", "last_used"]
    assert hashlib.sha256(b"ann").hexdigest() not in run(
        "key", "list", *files.flags, "--format=json"
    )
