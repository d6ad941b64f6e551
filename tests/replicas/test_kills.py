"""Each reply that a client has received is in the ledger once."""

import http.client
import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from harness import wait_until
from operator_files import tenant

KILLS = int(os.environ.get("PAGODA_TEST_REPLICA_KILLS", 50))
HELLO = {"prompt": [1] * 10, "max_tokens": 5, "ignore_eos": True}


def spooled(fleet):
    return list(fleet.folder.glob("*/rows-*/*"))


def assert_sums_agree(database):
    rows = "SELECT count(*), sum(prompt_tokens + completion_tokens) FROM requests"
    sums = "SELECT sum(requests), sum(prompt_tokens + completion_tokens) FROM daily_usage"
    assert database.query(rows) == database.query(sums)
    spent = database.query("SELECT sum(tokens) FROM daily_tokens WHERE account = 'ann'")
    assert spent == [database.query(rows)[0][1:]]


def test_through_kills_of_replicas_and_of_the_database(fleet, postgres):
    received = []
    enough = threading.Event()

    def receive(server, streams):
        if not streams:
            return server.post("/v1/completions", HELLO, key="ann")["id"]
        # One that has the last token has the reply, whatever follows it.
        for event in server.stream("/v1/completions", HELLO, key="ann"):
            if event["choices"][0]["finish_reason"]:
                return event["id"]
        return None

    def client(number):
        while not enough.wait(0.003):
            with suppress(OSError, http.client.HTTPException):
                received.append(receive(servers[number % 3], streams=number >= 3))

    def wait_for_replies():
        goal = len(received) + chance.randrange(5, 60)
        wait_until(lambda: len(received) >= goal or any(c.done() for c in clients), "it serves")

    def replace(number):
        servers[number] = fleet.launch(number).__enter__()

    fleet.set_tenants(tenant("ann", tokens_per_day=10**9))
    servers = fleet.start()
    chance = random.Random(0)
    kills = 0
    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client, number) for number in range(6)]
        try:
            while kills < KILLS:
                wait_for_replies()
                victim = chance.randrange(3)
                if chance.random() < 0.3:
                    with postgres.killed():
                        wait_for_replies()
                        servers[victim].kill()
                    kills += 1
                else:
                    servers[victim].kill()
                kills += 1
                replace(victim)
        finally:
            enough.set()
        for one in clients:
            one.result()
    wait_until(lambda: len(spooled(fleet)) == 3, "all that was abandoned has been delivered")
    for server in servers:
        server.stop()
    assert spooled(fleet) == []
    recorded = dict(fleet.database.query("SELECT id, outcome FROM requests"))
    replies = [one for one in received if one is not None]
    print(f"{kills} kills, {len(replies)} replies, {len(recorded)} rows")
    assert len(set(replies)) == len(replies) > KILLS
    assert {recorded.get(one) for one in replies} == {"completed"}
    assert_sums_agree(fleet.database)


def test_rows_wait_for_the_next_server_past_damage_and_repeats(fleet, postgres):
    fleet.set_tenants(tenant("ann"))
    (server,) = fleet.start(1)
    with postgres.killed():
        ids = {server.post("/v1/completions", HELLO, key="ann")["id"] for _ in range(3)}
        server.stop()
    assert "3 rows wait for the next server with this --state-dir" in server.log()
    (path,) = [path for path in spooled(fleet) if path.stat().st_size > 0]
    assert path.stat().st_mode & 0o077 == 0
    first, *others = path.read_bytes().splitlines(keepends=True)
    # More than one batch of repeats, what a crash of the machine may leave, and half a line.
    path.write_bytes(first * 5000 + b"\0" * 99 + b"\n" + b"".join(others) + first[:30])
    refused = path.with_name("wrong.jsonl")
    refused.write_text(json.dumps(json.loads(first) | {"id": "x", "time": "never"}) + "\n")

    with fleet.launch("another"):
        assert fleet.database.count("requests") == 0
    with fleet.launch(0) as server:
        wait_until(lambda: not path.exists() and not refused.exists(), "both have been tried")
    assert {row[0] for row in fleet.database.query("SELECT id FROM requests")} == ids
    assert_sums_agree(fleet.database)
    assert "1 damaged lines" in server.log()
    assert f"the rows in {refused}.refused are not in the ledger" in server.log()


def test_replicas_that_share_a_folder_deliver_for_one_that_dies(fleet, postgres):
    fleet.set_tenants(tenant("ann"))
    with fleet.launch("shared") as dying, fleet.launch("shared") as living:
        with postgres.killed():
            for server in dying, living:
                server.post("/v1/completions", HELLO, key="ann")
            dying.kill()
        fleet.wait_for_rows(2)


def test_rows_go_only_to_their_own_database(fleet, postgres):
    fleet.set_tenants(tenant("ann"))
    with fleet.launch(0) as server, postgres.killed():
        server.post("/v1/completions", HELLO, key="ann")
        server.kill()
    other = postgres.create_database()
    with fleet.launch(0, "--usage-db", other.url) as server:
        server.post("/v1/completions", HELLO, key="ann")
        wait_until(lambda: other.count("requests") > 0, "its own row has arrived")
    assert other.count("requests") == 1
    with fleet.launch(0):
        fleet.wait_for_rows(1)


def test_with_no_folder_to_write_rows_wait_in_memory_and_an_alert_says_so(fleet, postgres):
    fleet.set_tenants(tenant("ann"))
    (fleet.folder / "file").touch()
    with fleet.launch("file/state") as server:
        assert server.metric("pagoda_spending_save_failing") == 1
        with postgres.killed():
            server.post("/v1/completions", HELLO, key="ann")
        fleet.wait_for_rows(1)
        with postgres.killed():
            server.post("/v1/completions", HELLO, key="ann")
            server.process.terminate()
            assert server.wait() == 1
    assert "a crash will lose the rows that the database does not have yet" in server.log()
    assert "up to 1 rows are lost" in server.log()


def test_a_disk_that_fills_in_the_middle_of_a_row_loses_none(fleet, postgres):
    fleet.set_tenants(tenant("ann"))
    launcher = ["prlimit", "--fsize=4000"]
    with fleet.launch(0, "--log-level", "error", launcher=launcher) as server:
        with postgres.killed():
            for _ in range(40):
                server.post("/v1/completions", HELLO, key="ann")
            assert server.metric("pagoda_spending_save_failing") == 1
        fleet.wait_for_rows(40)
    assert_sums_agree(fleet.database)
