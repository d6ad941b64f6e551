"""Measures the server's CPU time and memory for jobs of a usual size and of ten times that, and for
requests that are past a limit. Prints a line of JSON for each."""

import argparse
import ctypes
import hashlib
import json
import random
import re
import signal
import sqlite3
import string
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tests.e2e import excesses, harness
from tests.e2e.excesses import CHAT, COMPLETIONS

# The model does next to no work, and with a window it does as much for each token.
SHAPES = {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "sliding_window": 64,
    "max_position_embeddings": excesses.CONTEXT,
}
TOKEN_IDS = range(300, 30000)
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 1}
LEDGER_TENANTS, LEDGER_ROWS_A_DAY = 100, 1000


class Cost(NamedTuple):
    cpu_ms: float
    mb: float  # Resident.


@dataclass(frozen=True)
class Meter:
    server: harness.Server

    def read(self, memory: str) -> Cost:
        pid, clock = self.server.process.pid, ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
        (kibibytes,) = re.findall(rf"{memory}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return Cost(1e3 * time.clock_gettime(clock.value), 1024e-6 * int(kibibytes))

    def so_far(self) -> Cost:
        return self.read("VmHWM")

    def measure(self, job: Callable[[], object]) -> Cost:
        """The time of all threads, and the most memory that the job added."""
        Path(f"/proc/{self.server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
        before = self.read("VmRSS")
        job()
        after = self.so_far()
        return Cost(after.cpu_ms - before.cpu_ms, max(after.mb - before.mb, 0))


@contextmanager
def serve(model: Path, *flags: object) -> Iterator[Meter]:
    """Each job gets a new server, in which no memory is left over from another."""
    with harness.Server(
        model,
        *["--load-format", "dummy", "--threads", 1, "--disable-log-requests"],
        *["--kv-cache-tokens", 4 * excesses.CONTEXT, *flags],
        device="cpu",
        key="0",
    ) as server:
        yield Meter(server)


def words(count: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def ids(count: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=count)


def request(model: Path, path: str, *flags: object, **fields: Any) -> Cost:
    with serve(model, *flags) as meter:
        return meter.measure(lambda: meter.server.succeed("POST", path, GREEDY | fields))


# Each of these gives the cost of some jobs of one size, by their names.
Costs = Iterator[tuple[str, Cost]]


def prompt_costs(model: Path, tokens: int) -> Costs:
    text = words(tokens // 4)  # A word is about four tokens.
    turns = [{"role": "user", "content": word} for word in text[: tokens // 10]]
    yield "text", request(model, COMPLETIONS, prompt=" ".join(text))
    yield "one word", request(model, COMPLETIONS, prompt="".join(text))
    yield "short messages", request(model, CHAT, messages=turns)
    scored = {"prompt": ids(tokens // 10), "echo": True, "logprobs": 1}
    yield "a tenth as long, scored", request(model, COMPLETIONS, **scored)


def reply_costs(model: Path, tokens: int) -> Costs:
    fields = {"prompt": ids(16), "max_tokens": tokens, "stop": words(64)}
    yield "whole", request(model, COMPLETIONS, **fields)
    yield "streamed", request(model, COMPLETIONS, **fields, stream=True)
    yield "shifted", request(model, COMPLETIONS, "--context-shift", "--max-model-len=96", **fields)


def batch_costs(model: Path, count: int) -> Costs:
    fields = {"prompt": [ids(64) for _ in range(count)], "max_tokens": 8}
    yield "queued", request(model, COMPLETIONS, "--max-num-seqs", 32, **fields)
    at_once = ["--max-num-seqs", count, "--max-num-batched-tokens", 64 * count]
    yield "at once", request(model, COMPLETIONS, *at_once, **fields)


def schema_costs(model: Path, count: int) -> Costs:
    names = words(count)
    record = {"type": "object", "properties": {name: {"type": "integer"} for name in names}}
    schemas = {
        "required properties": record | {"required": list(record["properties"])},
        "optional properties": record,
        "ten times as many values": {"enum": words(10 * count)},
    }
    for name, schema in schemas.items():
        rule = {"json": schema}
        yield name, request(model, COMPLETIONS, prompt=ids(16), structured_outputs=rule)


def write_tenants(path: Path, count: int) -> None:
    """A tenant's name and key are its number."""

    def entry(name: str) -> dict[str, Any]:
        key = {"id": "k", "sha256": hashlib.sha256(name.encode()).hexdigest(), "role": "admin"}
        return {"name": name, "keys": [key], "limits": {"tokens_per_day": 10**12}}

    path.write_text(json.dumps({"tenants": [entry(str(n)) for n in range(count)]}))


def tenant_costs(model: Path, count: int) -> Costs:
    tenants = model / f"{count}.tenants"
    write_tenants(tenants, count)
    with serve(model, "--tenants", tenants) as meter:
        server = meter.server

        def call_as_each(numbers: range) -> None:
            for number in numbers:
                server.complete(ids(16), key=str(number), **GREEDY)

        def reload() -> None:
            server.process.send_signal(signal.SIGHUP)
            harness.wait_until(lambda: server.log().count("is in force") == 2, "it is reloaded")

        def reply() -> None:
            server.complete(ids(16), **GREEDY | {"max_tokens": 2000})

        yield "start-up", meter.so_far()
        yield "one reply of 2,000 tokens", meter.measure(reply)
        call_as_each(range(1000, count))
        last = meter.measure(lambda: call_as_each(range(1000)))
        yield "a request from each of the last 1,000", last
        yield "an admin's metrics", meter.measure(lambda: server.succeed("GET", "/metrics"))
        yield "reload", meter.measure(reload)


def fill_ledger(path: Path, count: int) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "WITH RECURSIVE rows(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM rows LIMIT :count) "
            "INSERT INTO requests (id, time, tenant, key_id, model, prompt_tokens, cached_tokens, "
            "completion_tokens, outcome) SELECT 'cmpl-' || lower(hex(randomblob(16))), "
            "strftime('%Y-%m-%dT%H:%M:%fZ', 'now', (-n / :daily) || ' days'), n % :tenants, "
            "'k', 'model', 100, 0, 100, 'completed' FROM rows",
            {"count": count, "daily": LEDGER_ROWS_A_DAY, "tenants": LEDGER_TENANTS},
        )


def ledger_costs(model: Path, count: int) -> Costs:
    tenants, ledger = model / "ledger.tenants", model / f"{count}.db"
    write_tenants(tenants, LEDGER_TENANTS)
    flags = ["--tenants", tenants, "--usage-db", ledger]
    if not ledger.exists():
        with serve(model, *flags):
            pass  # It makes the tables.
        fill_ledger(ledger, count)
    with serve(model, *flags) as meter:
        server = meter.server
        yield "start-up", meter.so_far()
        yield "a report of all of it", meter.measure(lambda: server.get("/v1/usage"))
        more = meter.measure(lambda: [server.complete(ids(16), **GREEDY) for _ in range(500)])
        yield "500 more requests", more


USUAL_SIZES = {
    "prompt": (prompt_costs, 5_000),  # Tokens.
    "reply": (reply_costs, 1_000),  # Tokens.
    "batch": (batch_costs, 200),  # Prompts.
    "schema": (schema_costs, 400),  # Properties.
    "tenants": (tenant_costs, 1_000),
    "ledger": (ledger_costs, 100_000),  # Rows.
}


def least(costs: Iterable[Cost]) -> Cost:
    """Other work on the machine only ever adds to a figure."""
    return Cost(*map(min, zip(*costs)))


def print_growth(model: Path, part: str, runs: int) -> None:
    costs, size = USUAL_SIZES[part]
    # The two sizes take turns, so that they meet the same machine.
    turns = [[dict(costs(model, times * size)) for times in (1, 10)] for _ in range(runs)]
    for job in turns[0][0]:
        usual, tenfold = (least(run[job] for run in of_a_size) for of_a_size in zip(*turns))
        pairs = zip(Cost._fields, usual, tenfold)
        figures = {name: [round(small, 1), round(large, 1)] for name, small, large in pairs}
        print(
            json.dumps({"job": f"{part}: {job}", "size": [size, 10 * size]} | figures), flush=True
        )


def refusal_cost(model: Path, excess: excesses.Excess) -> Cost:
    with serve(model) as meter:
        return meter.measure(lambda: excess.expect_refusal(meter.server))


def print_refusals(model: Path, runs: int) -> None:
    for name, make in excesses.EXCESSES.items():
        excess = make()
        cpu_ms, mb = least(refusal_cost(model, excess) for _ in range(runs))
        print(json.dumps({"refusal": name, "cpu_ms": round(cpu_ms), "mb": round(mb)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*USUAL_SIZES, "refusals"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=3, help="each figure is the least of so many")
    options = parser.parse_args()
    random.seed(1)
    with tempfile.TemporaryDirectory() as folder:
        model = harness.model_variant(harness.real_model_folder(), Path(folder), config=SHAPES)
        for part in options.only:
            if part == "refusals":
                print_refusals(model, options.runs)
            else:
                print_growth(model, part, options.runs)


if __name__ == "__main__":
    main()
