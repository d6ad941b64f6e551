"""Times what PostgreSQL adds to a request, and how many requests one replica records.

The model is the parrot driver's, which takes next to no time. The tenant and its key have all four
limits, so that each request goes through their leases.

make build/driver-parrot && python3 -m tests.bench.replicas
"""

import argparse
import json
import os
import select
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.bench import subject
from tests.e2e import harness, postgres

BODY = json.dumps({"prompt": [300] * 10, "max_tokens": 1})
LIMITS = ["--requests-per-minute", "--tokens-per-minute", "--tokens-per-day", "--cost-per-month"]
CONNECTIONS = 32


def command(*words: object) -> str:
    done = harness.pagoda(*words)
    assert done.returncode == 0, done.stderr
    return str(done.stdout).strip()


def write_tenants(path: Path) -> str:
    limits = [word for flag in LIMITS for word in (flag, 10**9)]
    command("tenant", "set", "ann", "--tenants", path, *limits)
    command("price", "set", "m", "--tenants", path, "--input", 0.1, "--output", 0.4)
    return command("key", "add", "ann", "--tenants", path, *limits)


def time_requests(port: int, key: str, seconds: float, rate: float) -> list[float]:
    """Each request's time. They leave at that rate, or with a rate of 0 as fast as replies come."""
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    request = f"{head}Content-Length: {len(BODY)}\r\n\r\n{BODY}".encode()
    times: list[float] = []
    with ExitStack() as stack:
        address = ("127.0.0.1", port)
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(CONNECTIONS)]
        busy: dict[socket.socket, tuple[float, bytearray]] = {}
        due = time.perf_counter()
        end = due + seconds
        while (now := time.perf_counter()) < end or busy:
            if idle and due <= now < end:
                busy[idle[-1]] = (now, bytearray())
                idle.pop().sendall(request)
                due += 1 / rate if rate else 0
            wait = max(0, due - time.perf_counter()) if idle and now < end else 1
            for connection in select.select(list(busy), [], [], wait if busy or now < end else 0)[
                0
            ]:
                sent, reply = busy[connection]
                reply += connection.recv(65536)
                assert reply.startswith(b"HTTP/1.1 200"), reply
                if b'"total_tokens"' in reply and reply.endswith(b"}}"):
                    times.append(time.perf_counter() - sent)
                    del busy[connection]
                    idle.append(connection)
    return times


def milliseconds(times: list[float], share: float) -> float:
    return round(1000 * sorted(times)[int(share * len(times))], 2)


def report(**figures: object) -> None:
    print(json.dumps(figures | {"load_average": round(os.getloadavg()[0], 1)}), flush=True)


def compare(servers: dict[str, harness.Server], key: str, rate: int, rounds: int) -> int:
    """The servers take turns of a second, so that all meet the same noise. On a machine that has
    other work, the p99 of each one's best turn says more than that of all."""
    turns: dict[str, list[list[float]]] = {name: [] for name in servers}
    for _ in range(rounds):
        for name, server in servers.items():
            turns[name].append(time_requests(server.port, key, 1, rate))
    for name, own in turns.items():
        times = [seconds for turn in own for seconds in turn]
        report(
            ledger=name,
            rate=round(len(times) / rounds),
            p50_ms=milliseconds(times, 0.5),
            p99_ms=milliseconds(times, 0.99),
            best_p99_ms=min(milliseconds(turn, 0.99) for turn in own),
        )
    return sum(map(len, turns["postgresql"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="for each figure")
    parser.add_argument("--rates", type=int, nargs="+", default=[200, 2000], help="a second")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database = stack.enter_context(postgres.Postgres(fsync=True)).create_database()
        model, tenants = subject.write_tiny_model(folder / "model"), folder / "tenants.json"
        (folder / "chat").write_text(subject.TEMPLATE)
        key = write_tenants(tenants)
        command("import", database.url, "--tenants", tenants)
        common = ["--served-model-name", "m", "--chat-template", folder / "chat"]
        stores = {
            "none": ["--tenants", tenants],
            "sqlite": ["--tenants", tenants, "--usage-db", folder / "usage.db"],
            "postgresql": [*database.flags, "--state-dir", folder / "state"],
        }
        servers: dict[str, harness.Server] = {
            name: stack.enter_context(harness.Parrot(model, *common, *flags))
            for name, flags in stores.items()
        }
        sent = sum(compare(servers, key, rate, options.seconds) for rate in options.rates)
        began = time.monotonic()
        burst = len(time_requests(servers["postgresql"].port, key, options.seconds, 0))
        harness.wait_until(
            lambda: servers["postgresql"].metric("pagoda_ledger_waiting_rows") == 0, "all are in"
        )
        seconds = time.monotonic() - began
        assert database.count("requests") == sent + burst
        report(ledger="postgresql", recorded_a_second=round(burst / seconds))


if __name__ == "__main__":
    main()
