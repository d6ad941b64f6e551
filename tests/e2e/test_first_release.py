"""The files in first_release/ were written by the first release, and must never be edited. Its
server ran on three days, and then the first day's rows of `requests` were deleted."""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path

import pytest
from harness import Parrot, Server
from operator_files import run

COMPLETIONS = "/v1/completions"
MAPS = "pagoda-986f790bff199477871894e9c6302e742aa625f5a3b69a5f"
OFFICE = "pagoda-7777099a6081be6e8fc446948ab57992af3c75e7312308a0"
GATEWAY = "pagoda-75e3a9a75f018954b9134c77b7173ca40d50f8c79a878515"
ADMIN = "pagoda-a18f58f412320a3ca844ddcdf38aa38f47d22d829ef7773a"
# Each day's requests and tokens as that release reports them, and then the outcomes of its rows.
DAYS = {
    "2026-09-01": [("büro", 3, 24, 0, 1408, 0, 0, 0, 0), ("maps", 3, 89, 32, 159, 0, 0, 0, 0)],
    "2026-09-02": [("büro", 3, 24, 0, 870, 1, 1, 1, 0), ("maps", 3, 89, 32, 80, 2, 0, 0, 1)],
    "2026-09-03": [("büro", 3, 24, 0, 1355, 1, 1, 1, 0), ("maps", 3, 89, 32, 433, 2, 0, 0, 1)],
}


@pytest.fixture(autouse=True)
def released_files(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("first_release"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("usage.db")) as ledger:
        ledger.executescript(Path("usage.sql").read_text(encoding="utf-8"))


def report(day):
    flags = ["--usage-db", "usage.db", "--since", day, "--until", day, "--format=json"]
    return [tuple(row.values())[:-1] for row in json.loads(run("usage", *flags))["data"]]


def rows():
    with closing(sqlite3.connect("usage.db")) as ledger:
        return [row[:9] for row in ledger.execute("SELECT * FROM requests ORDER BY rowid")]


def test_the_ledger_keeps_its_rows_its_sums_and_its_budgets(real_model):
    written, old_rows = Path("usage.db").read_bytes(), rows()
    assert {day: report(day) for day in DAYS} == DAYS
    assert Path("usage.db").read_bytes() == written, "a report upgrades nothing"

    with Parrot(real_model, "--config", "pagoda.json") as server:
        assert {day: report(day) for day in DAYS} == DAYS and rows() == old_rows
        last_day = int(datetime(2026, 9, 3, 15, tzinfo=timezone.utc).timestamp())
        server.complete([1], key=ADMIN, max_tokens=1, cache_salt="date", priority=last_day)
        reply = server.succeed("POST", COMPLETIONS, {"prompt": [1] * 8, "max_tokens": 2}, key=MAPS)
        assert reply.headers["x-ratelimit-remaining-tokens"] == str(5000 - 89 - 433 - 8)
    assert report("2026-09-03")[1] == ("maps", 4, 89 + 8, 32, 433 + 2, 3, 0, 0, 1)


def test_what_deleted_rows_used_is_unknown_and_nothing_old_has_a_cost(real_model):
    def parts():
        flags = ["--usage-db", "usage.db", "--tenant", "maps", "--until", "2026-09-02"]
        return run("usage", *flags, "--group-by=key,model,day,outcome", "--format=csv").split()[1:]

    expected = [
        '"maps",1,40,32,6,1,0,0,0,"key-993da0eff957","house","2026-09-02","completed",0',
        '"maps",1,9,0,68,0,0,0,1,"key-993da0eff957","house","2026-09-02","failed",0',
        '"maps",3,89,32,159,0,0,0,0,"unknown","unknown","2026-09-01","unknown",0',
        '"maps",1,40,0,6,0,0,0,0,"unknown","unknown","2026-09-02","unknown",0',
    ]
    with closing(sqlite3.connect("usage.db")) as ledger, ledger:
        ledger.execute("DELETE FROM requests WHERE rowid = 1")
    run("price", "set", "house", "--input", 5, "--tenants", "tenants.json")
    assert parts() == expected
    with Parrot(real_model, "--config", "pagoda.json") as server:
        assert parts() == expected
        keys = server.get("/admin/tenants/maps", key=ADMIN)["keys"]
        assert keys[0]["last_used"] == "2026-09-03T10:07:03Z"


def test_the_config_and_tenants_files_mean_the_same(random_model):
    hello = {"prompt": [1, 2], "max_tokens": 1}
    with Server(random_model, "--config", "pagoda.json") as server:
        [model] = server.get("/v1/models")["data"]
        assert (model["id"], model["max_model_len"]) == ("house", 2048)
        server.request("POST", COMPLETIONS, hello).error(401)

        headers = server.succeed("POST", COMPLETIONS, hello, key=MAPS).headers
        limits = [headers[f"x-ratelimit-limit-{unit}"] for unit in ["requests", "tokens"]]
        assert limits == ["90", "5000"]
        refusal = server.request("POST", COMPLETIONS, hello | {"n": 2 + 3 + 1}, key=MAPS)
        assert refusal.error(429)["param"] == "max_queued"

        server.post(COMPLETIONS, hello, key=GATEWAY, headers={"X-Pagoda-Tenant": "büro".encode()})
        for key, seen in [(OFFICE, {"büro": 10}), (ADMIN, {"büro": 10, "maps": 10})]:
            data = server.get("/v1/usage", key=key)["data"]
            assert {row["tenant"]: row["requests"] for row in data} == seen
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert lines and not any("path" in line for line in lines)
