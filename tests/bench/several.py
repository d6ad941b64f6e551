"""Times two copies of a model in one server: side by side, while one is replaced, and on a card
that has room for only one.

Each is served with Llama-3.1-8B's shapes and dummy weights, unless --model names one of that size.
"""

import argparse
import itertools
import json
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.bench import load, weightless
from tests.e2e import harness

NAMES = ["first", "second"]
ROOM_FOR_ONE_MIB = 24 << 10
REPLACED_AFTER_SECONDS = 1
STREAMS = load.Traffic(128, 256, streams=8, seconds=6)


def write_models(file: Path, model: str, version: int) -> None:
    """Only the second's entry differs between versions."""
    entries = [{"name": name, "model": model, "seed": i * version} for i, name in enumerate(NAMES)]
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps({"version": 1, "models": entries}))
    draft.replace(file)


def time_replacement(server: harness.Server, file: Path, model: str) -> None:
    def replace() -> None:
        write_models(file, model, 2)
        server.process.send_signal(signal.SIGHUP)

    loads = server.log().count("loaded in")
    threading.Timer(REPLACED_AFTER_SECONDS, replace).start()
    [timings] = load.play(load.Target(server.url, NAMES[:1]), [STREAMS])
    gaps = [late - early for t in timings for early, late in itertools.pairwise(t.arrivals)]
    has_loaded = server.log().count("loaded in") > loads
    row = {"workload": "beside-a-replacement", **load.figures(STREAMS, timings)}
    print(json.dumps(row | {"gap_ms_max": round(1e3 * max(gaps), 1), "whole": has_loaded}))


def card_mebibytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0])


def show_log(server: harness.Server, *words: str) -> None:
    for word in words:
        print(
            *[line for line in server.log().splitlines() if word in line][-2:], sep="\n", flush=True
        )


def time_together(file: Path, model: str, flags: list[str]) -> None:
    print("== two models", flush=True)
    with harness.Server(f"--models={file}", *flags) as server:
        load.report(load.Target(server.url, NAMES[:1]), ["c64"])
        load.report(load.Target(server.url, NAMES), ["c64-twice"])
        time_replacement(server, file, model)
        show_log(server, "loaded in", "share a KV pool", "ready in")


def time_waking(file: Path, flags: list[str]) -> None:
    print("== two models that do not fit together", flush=True)
    utilization = ["--gpu-memory-utilization", min(ROOM_FOR_ONE_MIB / card_mebibytes(), 0.9)]
    with harness.Server(f"--models={file}", *flags, *utilization) as server:
        load.report(load.Target(server.url, NAMES), ["wake"])
        show_log(server, "ready in", " moved to ")


def report(model: str, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "models.json")
        write_models(file, model, 1)
        time_waking(file, flags)
        time_together(file, model, flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        flags = [] if model else ["--load-format", "dummy"]
        report(model or str(weightless.write(Path(folder), "llama-8b")), flags)


if __name__ == "__main__":
    main()
