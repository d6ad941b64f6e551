"""Times a month's reports over a large ledger, and checks that their costs add up.

python3 -m tests.bench.ledger usage.db --rows 10000000
"""

import argparse
import csv
import json
import resource
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from fractions import Fraction
from pathlib import Path

from tests.bench import subject
from tests.e2e import harness, postgres

MONTH = ["--since", "2026-03-01", "--until", "2026-03-31"]
REPORTS = [
    ["--group-by", "tenant"],
    ["--group-by", "tenant,model"],
    ["--group-by", "model,day"],
    ["--group-by", "tenant,key,model,day,month,outcome"],
    ["--group-by", "key,model,day", "--tenant", "team-7"],
]
# Every key uses every model on every day, so the sums are as many as these counts allow. The rows
# pass through the ledger's own triggers, and the prices change in the middle of the month.
FILL = """
WITH RECURSIVE rows(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM rows LIMIT :rows)
INSERT INTO requests (id, time, tenant, key_id, model, prompt_tokens, cached_tokens,
    completion_tokens, outcome, input_price, cached_price, output_price)
SELECT printf('cmpl-%032x', n),
    strftime('%Y-%m-%dT%H:%M:%fZ', julianday('2026-03-01') + 31.0 * n / :rows),
    'team-' || (n % :tenants), 'key-' || (n / :tenants % :keys),
    'model-' || (n / :tenants / :keys % :models), 500 + n % 4001, n % 499, 1 + n % 797,
    CASE WHEN n % 997 = 0 THEN 'failed' WHEN n % 31 = 0 THEN 'cancelled' ELSE 'completed' END,
    iif(2 * n < :rows, 123457, 100000), 10001, iif(2 * n < :rows, 400000, 333333)
FROM rows
"""
ROWS_COST = """
SELECT sum(prompt_tokens - cached_tokens), input_price, sum(cached_tokens), cached_price,
    sum(completion_tokens), output_price
FROM requests WHERE outcome != 'failed' AND input_price = ?
"""


def write_ledger(path: Path, counts: dict[str, int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with harness.Server(subject.write_tiny_model(Path(folder, "model")), "--usage-db", path):
            pass  # It makes the tables.
    with closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -200000")
        database.execute(FILL, counts)
        database.commit()
        database.execute("PRAGMA journal_mode = WAL")


def cost_of_rows(database: sqlite3.Connection) -> Fraction:
    """From the requests themselves, which a report never reads."""
    total = 0
    for (price,) in database.execute("SELECT DISTINCT input_price FROM daily_usage").fetchall():
        sums = database.execute(ROWS_COST, [price]).fetchone()
        total += sum(tokens * each for tokens, each in zip(sums[::2], sums[1::2], strict=True))
    return Fraction(total, 10**12)


def children_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def time_report(location: str, flags: list[str]) -> tuple[float, float, str]:
    began, used = time.monotonic(), children_seconds()
    done = harness.pagoda("usage", "--usage-db", location, "--format", "csv", *MONTH, *flags)
    done.check_returncode()
    return time.monotonic() - began, children_seconds() - used, done.stdout


def time_reports(location: str, count: int, expected: Fraction) -> None:
    for flags in REPORTS:
        runs = sorted(time_report(location, flags) for _ in range(count))
        seconds, cpu_seconds, text = runs[len(runs) // 2]
        costs = [Fraction(row["cost"]) for row in csv.DictReader(text.splitlines())]
        assert "--tenant" in flags or sum(costs) == expected, "the costs do not add up"
        figures = {"rows": len(costs), "s": round(seconds, 2), "cpu_s": round(cpu_seconds, 2)}
        print(json.dumps({"report": " ".join(flags)} | figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ledger", type=Path, help="it is written unless it exists")
    counts = {"rows": 10_000_000, "tenants": 200, "keys": 5, "models": 4}
    for name, count in counts.items():
        parser.add_argument(f"--{name}", type=int, default=count, help=f"default: {count}")
    parser.add_argument("--runs", type=int, default=5, help="each figure is the median of so many")
    parser.add_argument("--postgres", action="store_true", help="import it, and report from there")
    options = parser.parse_args()
    if not options.ledger.exists():
        write_ledger(options.ledger, {name: getattr(options, name) for name in counts})
    with closing(sqlite3.connect(options.ledger)) as database:
        sizes = database.execute("SELECT sum(requests), count(*) FROM daily_usage").fetchone()
        expected = cost_of_rows(database)
    print(json.dumps(dict(zip(["requests", "sums"], sizes, strict=True))), flush=True)
    if not options.postgres:
        time_reports(str(options.ledger), options.runs, expected)
        return
    with postgres.Postgres() as server:
        began = time.monotonic()
        subprocess.check_call(
            [harness.PAGODA, "import", server.url(), "--usage-db", options.ledger]
        )
        print(json.dumps({"import_s": round(time.monotonic() - began)}), flush=True)
        time_reports(server.url(), options.runs, expected)


if __name__ == "__main__":
    main()
