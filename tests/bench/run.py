"""Starts Pagoda at its default settings and times it, then times its parts.

On a GPU the model has Llama-3.1-8B's shapes, and on the CPU it is SmolLM2-135M.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

from tests.bench import (
    draft_steps,
    load,
    make_adapter,
    make_model,
    make_vocabulary,
    several,
    speculation,
    subject,
    weightless,
)
from tests.e2e import harness

ON_GPU = harness.DEVICE != "cpu"
ADAPTERS = 32
EMBEDDER = "embedder"


def default_model() -> str:
    if not ON_GPU:
        return subprocess.check_output(
            [harness.PAGODA, "pull", harness.REAL_MODEL], text=True
        ).strip()
    folder = harness.BUILD / "llama-8b-shapes"
    if not (folder / "config.json").exists():
        print(f"writing 16 GB of random weights to {folder}", flush=True)
        make_model.write_model(folder, make_model.Shapes())
    return str(folder)


def beside_an_embedder(model: str, folder: Path) -> str:
    """The flag for a models file that has `model`, and then BERT-base's shapes."""
    bert = str(weightless.write(folder / EMBEDDER, "bert-base"))
    embedder = {"name": EMBEDDER, "model": bert, "load_format": "dummy", "quantization": "none"}
    file = folder / "models.json"
    file.write_text(
        json.dumps({"version": 1, "models": [{"name": "chat", "model": model}, embedder]})
    )
    return f"--models={file}"


def time_server(
    model: str,
    flags: list[str],
    workloads: list[str],
    busy_weight: float,
    temperature: float,
    adapters: int = 0,
    embedder: str | None = None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tenants = Path(folder, "tenants.json")
        keys = {tenant: subject.add_key(tenant, tenants) for tenant in ("busy", "quiet", "costly")}
        file = json.loads(tenants.read_text())
        file["tenants"][0]["weight"] = busy_weight
        tenants.write_text(json.dumps(file))
        # One folder will do: the server keeps a copy for each name.
        names = [f"adapter-{i}" for i in range(adapters)]
        if names:
            path = make_adapter.write(Path(model), Path(folder, "adapter"))
            flags = [*flags, "--lora-modules", *(f"{name}={path}" for name in names)]
        model = beside_an_embedder(model, Path(folder)) if embedder else model
        started = time.monotonic()
        with harness.Server(model, "--tenants", tenants, *flags) as server:
            ready = round(time.monotonic() - started, 1)
            print(json.dumps({"device": harness.DEVICE, "ready_s": ready}), flush=True)
            target = load.Target(
                server.url, names, keys, temperature=temperature, embedder=embedder
            )
            load.report(target, workloads)


def time_parts() -> None:
    for source in sorted(Path(__file__).parent.glob("*.c")):
        program = f"bench-{source.stem}"
        if program == "bench-kernels" and not ON_GPU:
            print(f"== {program} needs a GPU, so it was not run", flush=True)
        else:
            print(f"== {program}", flush=True)
            inputs = [harness.BUILD / "vocabulary"] if program == "bench-grammar" else []
            for folder in inputs:
                make_vocabulary.write_inputs(folder)
            subprocess.run([harness.BUILD / program, *inputs], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", type=load.workload_name, help="these alone, and none of the parts"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--model", help="serve this one instead")
    instead.add_argument(
        "--shapes", choices=weightless.CONFIGS, help="or these, with dummy weights"
    )
    parser.add_argument("--quantization", help="as for `pagoda serve`")
    parser.add_argument("--busy-weight", type=float, default=1, help="beside the others' 1")
    parser.add_argument(
        "--adapters", type=int, default=0, help="spread the streams over so many, of rank 16"
    )
    options = parser.parse_intermixed_args()
    defaults = [*load.GPU_WORKLOADS, "neighbour"] if ON_GPU else load.CPU_WORKLOADS

    model, flags = options.model, []
    if options.shapes:
        model = str(weightless.write(harness.BUILD / f"{options.shapes}-shapes", options.shapes))
        flags += ["--load-format", "dummy"]
    if options.adapters and model and not Path(model, "config.json").exists():
        parser.error("--adapters needs a --model that is a folder")
    # Greedy streams of a random model may fall into step, and then share their experts.
    temperature = 0 if (options.shapes or "llama").startswith("llama") else 1
    if options.quantization:
        flags += ["--quantization", options.quantization]

    is_usual = model is None and not options.workloads and not options.adapters
    embeds = any(load.WORKLOADS[name][0].inputs for name in options.workloads)
    needs_embedder = "embed-neighbour" in options.workloads or (embeds and model is None)
    model = model or default_model()
    time_server(
        model,
        flags,
        options.workloads or defaults,
        options.busy_weight,
        temperature,
        options.adapters,
        EMBEDDER if needs_embedder else None,
    )
    if is_usual:
        print(f"== {ADAPTERS} adapters", flush=True)
        time_server(model, flags, ["c64" if ON_GPU else "cpu16"], 1, temperature, ADAPTERS)
        print("== beside an embedder of BERT-base's shapes", flush=True)
        workloads = ["embed", "query", "embed-neighbour"] if ON_GPU else ["cpu-embed", "query"]
        time_server(model, flags, workloads, 1, temperature, embedder=EMBEDDER)
        if ON_GPU:
            several.report(model, flags)
    if not options.workloads:
        print("== speculation", flush=True)
        speculation.report(harness.REAL_MODEL, [])
        for shapes in draft_steps.METHODS if ON_GPU else []:
            draft_steps.report(shapes, harness.BUILD, draft_steps.TOKENS, [])
        time_parts()


if __name__ == "__main__":
    main()
