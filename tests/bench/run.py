"""Starts Pagoda at its default settings and times it: `python -m tests.bench.run`.

On a GPU the model has Llama-3.1-8B's shapes, and on the CPU it is SmolLM2-135M.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

from tests.bench import load, make_model
from tests.e2e import harness


def prepare_model(device: str, folder: Path) -> str:
    if device == "cpu":
        subprocess.run([harness.PAGODA, "pull", harness.REAL_MODEL], check=True)
        return harness.REAL_MODEL
    if not (folder / "config.json").exists():
        print(f"writing 16 GB of random weights to {folder}", flush=True)
        make_model.write_model(folder, make_model.Shapes())
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", type=load.workload_name)
    parser.add_argument("--weights", type=Path, default=harness.BUILD / "llama-8b-shapes")
    options = parser.parse_args()
    defaults = load.CPU_WORKLOADS if harness.DEVICE == "cpu" else load.GPU_WORKLOADS

    model = prepare_model(harness.DEVICE, options.weights)
    started = time.monotonic()
    with harness.Server(model) as server:
        ready = round(time.monotonic() - started, 1)
        print(json.dumps({"device": harness.DEVICE, "ready_s": ready}), flush=True)
        load.report(load.Target(server.url), options.workloads or defaults)


if __name__ == "__main__":
    main()
