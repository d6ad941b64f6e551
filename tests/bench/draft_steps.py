"""Times a step that drafts three tokens and checks them, against a plain step.

The weights are dummies, so the head is always wrong. That shows what a step costs, and what a free
depth loses at worst, but no speed-up.
"""

import argparse
import json
import time
from pathlib import Path

from tests.bench import weightless
from tests.e2e import harness

PROMPT_TOKENS = 512
SETTLING_TOKENS = 8
TOKENS = 512
STREAMS = [1, 8]
EAGLE3 = {"num_hidden_layers": 1, "draft_vocab_size": 32000}
METHODS = {"qwen3.5-27b": "mtp", "llama-8b": "eagle3"}


def time_request(server: harness.Server, streams: int, tokens: int) -> tuple[float, float]:
    """Its seconds and its steps."""
    prompts = [[300 + stream + i for i in range(PROMPT_TOKENS)] for stream in range(streams)]
    body = {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    steps = server.metric("pagoda_engine_steps_total")
    started = time.monotonic()
    server.post("/v1/completions", body)
    seconds = time.monotonic() - started
    server.wait_until_idle()
    return seconds, server.metric("pagoda_engine_steps_total") - steps


def step_milliseconds(server: harness.Server, streams: int, tokens: int) -> float:
    """A short reply takes the prompt's time out of a long one's. The first records the graphs."""
    time_request(server, streams, 2 * SETTLING_TOKENS)
    short = time_request(server, streams, SETTLING_TOKENS)
    long = time_request(server, streams, SETTLING_TOKENS + tokens)
    return 1e3 * (long[0] - short[0]) / (long[1] - short[1])


def report(shapes: str, folder: Path, tokens: int, flags: list[str]) -> None:
    model = weightless.write(folder / f"{shapes}-shapes", shapes)
    drafting = ["--spec-method", METHODS[shapes]]
    if METHODS[shapes] == "eagle3":
        head = folder / f"{shapes}-eagle3"
        head.mkdir(exist_ok=True)
        (head / "config.json").write_text(json.dumps(weightless.CONFIGS[shapes] | EAGLE3))
        drafting += ["--spec-model", str(head)]
    flags = ["--load-format", "dummy", "--max-num-seqs", "32", "--max-model-len", "4096", *flags]
    flags += ["--kv-cache-tokens", "16384", "--max-num-batched-tokens", "2048"]
    plain: list[float] = []
    for name, own in {
        "plain": [],
        "3": [*drafting, "--spec-tokens", "3"],
        "free": drafting,
    }.items():
        with harness.Server(model, *flags, *own) as server:
            times = [step_milliseconds(server, streams, tokens) for streams in STREAMS]
        plain = plain or times
        for streams, took, usual in zip(STREAMS, times, plain):
            row = {"shapes": shapes, "depth": name, "streams": streams, "step_ms": round(took, 3)}
            print(json.dumps(row | {"ratio": round(took / usual, 3)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the servers.")
    parser.add_argument("shapes", choices=METHODS)
    parser.add_argument("--folder", type=Path, default=harness.BUILD, help="for the models")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of each reply that is timed")
    options, flags = parser.parse_known_args()
    report(options.shapes, options.folder, options.tokens, flags)


if __name__ == "__main__":
    main()
