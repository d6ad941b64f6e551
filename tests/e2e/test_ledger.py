"""What the ledger holds after replies, hang-ups, crashes and a full disk, and its reports."""

import csv
import http.client
import itertools
import json
import os
import random
import resource
import shutil
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import PAGODA, Parrot, Server, pagoda, wait_until
from operator_files import Files, run, tenant

COMPLETIONS = "/v1/completions"
HELLO = {"prompt": [1, 2, 3], "max_tokens": 5}
KILLS = int(os.environ.get("PAGODA_TEST_KILLS", 20))
TOKENS = "prompt_tokens, cached_tokens, completion_tokens"


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path, tenant("ann"), tenant("bob"))


def counts(usage):
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return usage["prompt_tokens"], cached, usage["completion_tokens"]


def test_a_row_is_there_when_its_reply_is_and_cancelled_work_counts(real_model, files):
    with Parrot(real_model, *files.flags, "--served-model-name", "m", key="ann") as server:
        reply = server.complete([[1, 2], [3]], max_tokens=4)
        fields = f"id, tenant, key_id, model, {TOKENS}, outcome, strftime('%s', time)"
        [(*row, ended)] = files.query(f"SELECT {fields} FROM requests")
        assert row == [reply["id"], "ann", "id of ann", "m", 3, 0, 8, "completed"]
        assert reply["created"] <= int(ended) <= time.time() + 1

        with closing(server.stream(COMPLETIONS, HELLO | {"max_tokens": 60000})) as events:
            seen = list(itertools.islice(events, 7))
    [(prompt, _, output, outcome)] = files.query(
        f"SELECT {TOKENS}, outcome FROM requests WHERE id = '{seen[0]['id']}'"
    )
    assert prompt == 3 and output >= 7 and outcome == "cancelled"


def test_the_last_token_never_leaves_before_the_commit(real_model, files):
    with Parrot(real_model, *files.flags, key="ann") as server:
        with closing(sqlite3.connect(files.ledger)) as rival:
            rival.execute("BEGIN IMMEDIATE")
            *tokens, failure, _ = server.stream(COMPLETIONS, HELLO)
        assert [event["choices"][0]["finish_reason"] for event in tokens] == [None] * 4
        assert failure["error"]["code"] == "ledger_failed" and "database is locked" in server.log()
        wait_until(lambda: server.health() == 200, "the ledger is written again")
        assert files.query("SELECT completion_tokens, outcome FROM requests") == [(5, "failed")]


def test_a_full_disk_refuses_requests_and_loses_nothing_acknowledged(real_model, files):
    def limit_files(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def fill_disk():
        limit_files(files.ledger.with_suffix(".db-wal").stat().st_size + 100000)
        while (reply := server.request("POST", COMPLETIONS, HELLO)).status == 200:
            acknowledged.append((reply.json()["id"],))
        assert reply.error(503)["code"] == "ledger_failed"

    acknowledged = []
    with Parrot(real_model, *files.flags, key="ann") as server:
        fill_disk()
        assert "cannot be written: disk I/O error" in server.log()
        server.request("POST", COMPLETIONS, HELLO | {"stream": True}).error(503)
        assert server.health() == 503 and server.get("/livez")
        assert server.get("/v1/usage")["data"][0]["requests"] == len(acknowledged) > 0

        limit_files(resource.RLIM_INFINITY)
        wait_until(lambda: server.health() == 200, "the ledger is written again")
        fill_disk()
        server.kill()
    completed = files.query("SELECT id FROM requests WHERE outcome = 'completed' ORDER BY rowid")
    assert completed == acknowledged


@pytest.mark.parametrize("late_requests", [0, 1])
def test_a_ledger_that_is_moved_away_keeps_every_acknowledged_row(real_model, files, late_requests):
    with Parrot(real_model, *files.flags, key="ann") as server:
        acknowledged = server.post(COMPLETIONS, HELLO)["id"]
        files.ledger = files.ledger.rename(files.ledger.with_name("january.db"))
        if late_requests:
            assert server.request("POST", COMPLETIONS, HELLO).error(503)["code"] == "ledger_failed"
            assert "moved or deleted" in server.log() and server.health() == 503
            server.kill()
    assert files.query("SELECT id FROM requests") == [(acknowledged,)]


def test_a_ledger_that_is_moved_back_is_written_again(real_model, files):
    with Parrot(real_model, *files.flags, key="ann") as server:
        server.post(COMPLETIONS, HELLO)
        elsewhere = files.ledger.rename(files.ledger.with_name("january.db"))
        server.request("POST", COMPLETIONS, HELLO).error(503)
        elsewhere.rename(files.ledger)
        wait_until(lambda: server.health() == 200, "the ledger is written again")
        server.post(COMPLETIONS, HELLO)
    outcomes = files.query("SELECT outcome FROM requests ORDER BY rowid")
    assert outcomes == [("completed",), ("failed",), ("completed",)]


def work_until_killed(server, key, streamed, received):
    """Notes each reply that arrives in full, with its usage if that arrives too."""
    body = {"prompt": [7] * 40, "max_tokens": 4, "ignore_eos": True}
    try:
        while not streamed:
            reply = server.post(COMPLETIONS, body, key=key)
            received[reply["id"]] = (key, *counts(reply["usage"]))
        while streamed:
            options = {"stream_options": {"include_usage": True}}
            for event in server.stream(COMPLETIONS, body | options, key=key):
                if event != "[DONE]" and event["usage"]:
                    received[event["id"]] = (key, *counts(event["usage"]))
                elif event != "[DONE]" and event["choices"][0]["finish_reason"]:
                    received[event["id"]] = (key,)
    except (OSError, http.client.HTTPException):
        pass


def test_every_reply_received_in_full_survives_kill_9_exactly_once(random_model, files):
    chance = random.Random(1)
    clients = list(itertools.product(["ann", "bob"], [False, True, True]))
    received = {}
    for _ in range(KILLS):
        flags = [*files.flags, "--kv-cache-tokens", 1024, "--threads", 1]
        with Server(random_model, *flags) as server, ThreadPoolExecutor(len(clients)) as pool:
            before = len(received)
            work = [pool.submit(work_until_killed, server, *one, received) for one in clients]
            try:
                wait_until(lambda before=before: len(received) > before, "replies flow")
                time.sleep(chance.uniform(0, 0.2))
            finally:
                server.kill()
            for client in work:
                client.result()

    assert files.query("PRAGMA integrity_check") == [("ok",)]
    rows = files.query(f"SELECT id, tenant, {TOKENS} FROM requests")
    recorded = {id: tuple(rest) for id, *rest in rows}
    assert len(recorded) == len(rows)
    assert {id: recorded.get(id, ())[: len(seen)] for id, seen in received.items()} == received
    report = json.loads(run("usage", "--usage-db", files.ledger, "--format", "json"))
    sums = "count(*), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens)"
    assert [tuple(row.values())[:5] for row in report["data"]] == files.query(
        f"SELECT tenant, {sums} FROM requests GROUP BY tenant"
    )
    print(f"{KILLS} kills, {len(received)} replies received, {len(rows)} rows")


def test_reports_agree_and_no_name_becomes_a_formula(real_model, tmp_path):
    formulas = ["+1", "-1", "=1+1", "@SUM(A1)", "＝1"]
    texts = ['a",=1', "研究"]
    names = sorted(formulas + texts)
    files = Files(tmp_path, *(tenant(name, key=name.encode().hex()) for name in names))
    with Parrot(real_model, *files.flags) as server:
        for name in names:
            server.post(COMPLETIONS, HELLO, key=name.encode().hex())
        served = server.get("/v1/usage", key="root")

    def report(*flags):
        return run("usage", "--usage-db", files.ledger, *flags)

    row = {"requests": 1, "prompt_tokens": 3, "cached_tokens": 0, "completion_tokens": 5}
    row |= {"completed": 1, "cancelled": 0, "revoked": 0, "failed": 0, "cost": "0"}
    assert json.loads(report("--format=json")) == served
    assert served == {"data": [{"tenant": name} | row for name in names]}
    assert list(csv.reader(report("--format=csv").splitlines())) == [
        ["tenant", *row],
        *([f"'{name}" if name in formulas else name, *"130510000"] for name in names),
    ]
    assert report("--tenant", "研究") == (
        "tenant  requests  prompt_tokens  cached_tokens  completion_tokens"
        "  completed  cancelled  revoked  failed  cost\n"
        "研究           1              3              0                  5"
        "          1          0        0       0  0\n"
    )


def test_the_ledgers_of_several_replicas_add_up_and_none_counts_twice(real_model, tmp_path):
    ledgers = []
    for number, keys in enumerate([["bob", "dan"], ["ann", "bob", "cat"]]):
        (tmp_path / str(number)).mkdir()
        files = Files(tmp_path / str(number), *map(tenant, keys))
        ledgers.append(files.ledger)
        with Parrot(real_model, *files.flags) as server:
            for key in keys:
                server.post(COMPLETIONS, HELLO, key=key)
    once, twice = "1,3,0,5,1,0,0,0,0", "2,6,0,10,2,0,0,0,0"
    rows = [f'"ann",{once}', f'"bob",{twice}', f'"cat",{once}', f'"dan",{once}']
    overridden = {"PAGODA_USAGE_DB": str(ledgers[0])}
    for named in ledgers, [ledgers[1], "--usage-db", ledgers[0]]:
        report = run("usage", "--usage-db", *named, "--format", "csv", environment=overridden)
        assert report.splitlines()[1:] == rows
    (tmp_path / "link").symlink_to(ledgers[0])
    assert "the same ledger" in run("usage", "--usage-db", *ledgers, tmp_path / "link", status=1)
    assert "lost.db: No such" in run("usage", "--usage-db", *ledgers, "lost.db", status=1)


def test_a_ledger_is_read_from_a_folder_that_cannot_be_written(real_model, tmp_path):
    (folder := tmp_path / "100% odd?#").mkdir()
    files = Files(folder, tenant("ann"))
    with Parrot(real_model, *files.flags) as server:
        server.post(COMPLETIONS, HELLO, key="ann")
    folder.chmod(0o500)
    launcher = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*launcher, PAGODA, "usage", "--usage-db", files.ledger, "--format=csv"]
    assert subprocess.check_output(command, text=True).splitlines()[1:] == [
        '"ann",1,3,0,5,1,0,0,0,0'
    ]


def requests_in(ledger):
    report = pagoda("usage", "--usage-db", ledger, "--format=json")
    return report.stdout and sum(row["requests"] for row in json.loads(report.stdout)["data"])


def test_a_copy_of_the_file_alone_soon_has_every_row(real_model, files, tmp_path):
    copies = (tmp_path / f"copy-{number}.db" for number in itertools.count())

    def wait_for_copy(count):
        wait_until(
            lambda: requests_in(shutil.copy(files.ledger, next(copies))) == count,
            "the file itself has the rows",
        )

    with Parrot(real_model, *files.flags, key="ann") as server:
        for _ in range(3):
            server.post(COMPLETIONS, HELLO)
        wait_for_copy(3)
        server.post(COMPLETIONS, HELLO)
        server.kill()
    with Parrot(real_model, *files.flags):
        wait_for_copy(4)


def test_a_damaged_ledger_is_refused_and_left_alone_and_an_empty_one_is_told_of(real_model, files):
    def assert_refused(content):
        files.ledger.write_bytes(content)
        server = Parrot(real_model, *files.flags)
        assert server.wait() == 1 and "usage.db: it is damaged" in server.log()
        assert files.ledger.read_bytes() == content

    with Parrot(real_model, *files.flags, key="ann") as server:
        server.post(COMPLETIONS, HELLO)
    assert "empty" not in server.log()
    whole = files.ledger.read_bytes()
    for kept in [len(whole) - 1, len(whole) - 700, len(whole) - 4096, 4096, 1]:
        assert_refused(whole[:kept])
        assert "it is damaged" in run("usage", "--usage-db", files.ledger, status=1)
    assert_refused(whole[:4096] + bytes(4096) + whole[8192:])

    log = files.ledger.with_suffix(".db-wal")
    log.write_bytes(b"all that is left")
    assert_refused(b"")
    assert log.read_bytes() == b"all that is left"
    log.unlink()
    assert "it is empty" in run("usage", "--usage-db", files.ledger, status=1)
    with Parrot(real_model, *files.flags) as server:
        wait_until(lambda: "usage.db was empty" in server.log(), "the log warns")
