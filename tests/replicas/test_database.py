"""Tenants, reports and the commands on PostgreSQL."""

import hashlib
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import ROOT, Parrot, pagoda, wait_until
from operator_files import Files, run, tenant
from postgres import PASSWORD

EVERY_GROUP = ["--group-by", "tenant,key,model,day,outcome", "--format", "csv"]
HOSTILE = 'Zoë\'); DROP TABLE requests; -- \\ "$1" {,}'


def status(server, key):
    return server.request("GET", "/version", key=key).status


def test_a_key_starts_and_stops_on_every_replica(fleet):
    fleet.set_tenants()
    servers = fleet.start()
    url = fleet.database.url
    key = run("key", "add", "ann", "--tenants", url).strip()
    wait_until(lambda: all(status(server, key) == 200 for server in servers), "all know it")
    held = {"prompt": [1], "cache_salt": "hold"}
    with closing(servers[1].send("POST", "/v1/completions", held, key=key)) as running:
        servers[1].wait_for_requests(1)
        run("key", "revoke", key, "--tenants", url)
        assert running.getresponse().status == 401
    wait_until(lambda: all(status(server, key) == 401 for server in servers), "all refuse it")
    fleet.wait_for_rows(1)
    assert fleet.database.query("SELECT tenant, outcome FROM requests") == [("ann", "revoked")]


def test_a_revoked_key_stops_everywhere_within_two_seconds(fleet):
    """It takes half a second at most. The median leaves room for a machine that stalls."""

    def seconds_to_stop(key):
        run("key", "revoke", key, "--tenants", fleet.database.url)
        began = time.monotonic()
        wait_until(lambda: all(status(server, key) == 401 for server in servers), "all refuse it")
        return time.monotonic() - began

    keys = ["ann", "bob", "cat", "dan", "eve"]
    fleet.set_tenants(*map(tenant, keys))
    servers = fleet.start()
    assert {status(server, key) for server in servers for key in keys} == {200}
    times = sorted(map(seconds_to_stop, keys))
    print(f"revoked in {times[2]:.2f} s at the median, and {times[-1]:.2f} s at worst")
    assert times[2] < 2


def test_an_admin_changes_every_replica_through_one(fleet):
    fleet.set_tenants(tenant("ann"))
    first, *others = fleet.start()
    for _ in range(5):
        made = first.request("POST", "/admin/tenants/ann/keys", {}, key="root").json()
        assert status(first, made["key"]) == 200, "it is in force there at once"
    wait_until(lambda: all(status(server, made["key"]) == 200 for server in others), "all know it")
    others[0].succeed("DELETE", f"/admin/tenants/ann/keys/{made['id']}", key="root")
    assert status(others[0], made["key"]) == 401
    for path in "/", "/metrics", "/admin/tenants", "/admin/changes", "/v1/usage", "/v1/limits":
        assert PASSWORD.encode() not in others[1].succeed("GET", path, key="root").body


def test_a_name_of_any_length_and_bytes_is_recorded(fleet):
    fleet.set_tenants(tenant("ann"))
    name = "".join(hashlib.sha256(bytes([n])).hexdigest() for n in range(60))
    with fleet.launch(0, "--served-model-name", f"\\{'é' * 500}{name}") as server:
        server.complete([1], "ann", max_tokens=1)
    assert fleet.database.query("SELECT model FROM daily_usage") == [(f"\\{'é' * 499}\ufffd",)]


def test_broken_tenants_leave_the_last_good_ones_in_force(fleet):
    fleet.set_tenants(tenant("ann"))
    (server,) = fleet.start(1)
    fleet.database.run("""UPDATE tenants SET document = '{"tenants": [{"nmae": "bob"}]}'""")
    wait_until(lambda: server.metric("pagoda_keys_reload_failing") == 1, "it is noticed")
    assert status(server, "ann") == 200
    fleet.set_tenants(tenant("bob"))
    wait_until(lambda: status(server, "bob") == 200, "the mended ones are in force")
    assert server.metric("pagoda_keys_reload_failing") == 0
    assert "the tenants in PostgreSQL: tenants[0]: unknown field 'nmae'" in server.log()


def test_commands_that_run_at_once_on_an_empty_database_lose_no_change(database):
    assert "Pagoda has stored nothing" in run("key", "list", "--tenants", database.url, status=1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: run("key", "add", f"t{n}", "--tenants", database.url), range(8)))

    def listed(*command):
        return json.loads(run(*command, "--tenants", database.url, "--format", "json"))["data"]

    assert sorted(one["name"] for one in listed("tenant", "list")) == [f"t{n}" for n in range(8)]
    assert len(listed("tenant", "changes")) == 8


def serve_some(server):
    for key, prompt in ("ann", [1] * 7), ("odd", [1] * 3), ("ann", [2] * 5):
        server.complete(prompt, key, max_tokens=2, ignore_eos=True)
    body = {"prompt": [1], "max_tokens": 1}
    server.post("/v1/completions", body, key="gate", headers={"X-Pagoda-Tenant": "ann"})


def test_both_kinds_of_ledger_give_one_report_and_one_moves_into_the_other(fleet, postgres):
    tenants = [tenant("ann"), tenant(HOSTILE, key="odd"), tenant("gate", "gateway")]
    fleet.set_tenants(*tenants, prices={"m": {"input": 999999999.999999, "output": 0.000001}})
    path, ledger = fleet.folder / "tenants.json", fleet.folder / "usage.db"
    run("tenant", "set", "ann", "--tokens-per-day", 30, "--tenants", path)
    # The ledger alone shares the limits.
    for flags in ["--usage-db", ledger], []:
        with fleet.launch(0, "--tenants", path, *flags) as server:
            serve_some(server)
    report = run("usage", "--usage-db", ledger, *EVERY_GROUP)
    assert run("usage", "--usage-db", fleet.database.url, *EVERY_GROUP) == report
    assert len(report.splitlines()) == 4

    moved = postgres.create_database()
    said = run("import", moved.url, "--usage-db", ledger, "--tenants", path)
    assert said == "Imported tenants: 4, ledgers: 1, rows: 4\n"
    assert run("usage", "--usage-db", moved.url, *EVERY_GROUP) == report
    spending = "SELECT *, cost::text FROM daily_tokens NATURAL JOIN monthly_costs ORDER BY 1"
    assert moved.query(spending) == fleet.database.query(spending)
    keys = ["key", "list", "--format", "json"]
    assert run(*keys, *moved.flags) == run(*keys, "--tenants", path, "--usage-db", ledger)
    changes = json.loads(run("tenant", "changes", "--tenants", moved.url, "--format", "json"))
    assert [change.get("tenant") for change in changes["data"]] == ["ann", None]
    with Parrot(fleet.model, *moved.flags) as server:
        reply = server.request("POST", "/v1/completions", {"prompt": [1] * 12}, key="ann")
        assert reply.headers["x-ratelimit-remaining-tokens"] == str(30 - 18)
    same = [moved.url, f"{moved.url}?sslmode=disable"]
    assert "are the same ledger" in run("usage", "--usage-db", *same, status=1)


def first_ledger(path, then=""):
    with closing(sqlite3.connect(path)) as ledger:
        ledger.executescript((ROOT / "tests/e2e/first_release/usage.sql").read_text() + then)
    return path


def test_an_import_is_whole_or_nothing_and_never_bills_twice(database, tmp_path):
    def refusal(*flags):
        return run("import", database.url, *flags, status=1)

    old = first_ledger(tmp_path / "old.db", "DELETE FROM requests WHERE rowid % 2 = 0;")
    before = old.read_bytes()
    files = Files(tmp_path, tenant("ann"))
    assert "missing.db: No such file" in refusal(
        "--tenants", files.tenants, "--usage-db", old, tmp_path / "missing.db"
    )
    assert "imported before" in refusal("--usage-db", old, old)
    assert database.count("requests") == database.count("daily_usage") == 0
    assert "has no tenants" in run("key", "list", "--tenants", database.url, status=1)

    run("import", database.url, "--tenants", files.tenants, "--usage-db", old)
    report = run("usage", "--usage-db", old, *EVERY_GROUP)
    assert "unknown" in report and old.read_bytes() == before
    assert "imported before" in refusal("--usage-db", first_ledger(tmp_path / "grown.db"))
    database.run("DELETE FROM requests")
    assert "imported before" in refusal("--usage-db", old)
    assert run("usage", "--usage-db", database.url, *EVERY_GROUP) == report

    run("import", database.url, "--tenants", files.tenants)
    files.write(tenant("bob"))
    assert "--replace" in refusal("--tenants", files.tenants)


SECRET = "hunter2"


@pytest.mark.parametrize(
    "url, cause",
    [
        ("postgresql://pagoda:hunter2@{at}/postgres", "password authentication failed"),
        ("postgres://pagoda@{at}/postgres?password=hunter2", "password authentication failed"),
        ("postgresql://pagoda:hunter2%zz@{at}/postgres", "invalid percent-encoded token"),
        ("postgresql://pagoda:hunter2@[::1/postgres", "cannot be read"),
        ("postgresql://{at}/postgres?password=a&hunter2", "missing key/value separator"),
        ("postgresql://pagoda:a@hunter2@{at}/postgres?host=127.0.0.1", "write @ as %40"),
        ("postgresql://127.0.0.1:hunter2/a@{at}/postgres", "/ as %2F"),
        ("postgresql+psycopg://pagoda:hunter2@{at}/postgres", "must begin with postgresql://"),
        ("jdbc:postgresql://{at}/postgres?password=hunter2", "must begin with postgresql://"),
        ("postgresql:/pagoda:hunter2@{at}/postgres", "must begin with postgresql://"),
        ("host=127.0.0.1 password=hunter2", "must begin with postgresql://"),
    ],
)
def test_no_error_shows_a_password(postgres, random_model, tmp_path, url, cause):
    url = url.format(at=f"127.0.0.1:{postgres.port}")
    serve = ["serve", random_model, "--port", 0, "--state-dir", tmp_path, "--log-level", "debug"]
    for *command, explains in [
        [*serve, "--usage-db", url, True],
        [*serve, "--tenants", url, True],
        ["usage", "--usage-db", url, True],
        ["key", "add", "ann", "--tenants", url, True],
        ["import", url, "--tenants", "tenants.json", True],
        ["import", "--tenants", url, False],
        ["usage", url, False],
    ]:
        done = pagoda(*command, cwd=tmp_path)
        assert done.returncode == 1 and SECRET not in done.stdout + done.stderr
        assert cause in done.stderr or not explains
    assert list(tmp_path.iterdir()) == []


def test_the_forms_of_a_url_that_libpq_reads(database, postgres):
    run("key", "add", "ann", "--tenants", database.url)
    name, at = database.url.rsplit("/", 1)[1], f"127.0.0.1:{postgres.port}"
    variables = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGUSER": "pagoda"}
    for url, environment in [
        (f" {database.url}\r\n", {}),
        (database.url.replace("-", "%2D").replace("postgresql", "postgres"), {}),
        (f"postgresql://{at},{at}/{name}?user=pagoda&password={PASSWORD}&sslmode=prefer", {}),
        ("postgresql://", variables | {"PGPASSWORD": PASSWORD, "PGDATABASE": name}),
    ]:
        assert "ann" in run("key", "list", environment=environment | {"PAGODA_TENANTS": url})


def test_a_database_that_cannot_serve_is_refused_by_name(postgres, database, random_model):
    serve = ["serve", random_model, "--port", 0]
    assert "has no tenants: make one" in run(*serve, *database.flags, status=1)
    database.run("UPDATE ledger SET version = 99")
    assert "version 99 needs a newer Pagoda" in run(*serve, "--usage-db", database.url, status=1)
    latin = postgres.create_database("TEMPLATE template0 ENCODING 'LATIN1'")
    assert "must be UTF8, not LATIN1" in run(*serve, "--usage-db", latin.url, status=1)


def test_a_replica_that_starts_before_its_database_waits_for_it(fleet, postgres):
    fleet.set_tenants(tenant("ann"))
    with postgres.killed():
        server = fleet.launch(0)
        wait_until(lambda: "waiting up to" in server.log(), "it waits")
    with server:
        assert status(server, "ann") == 200
