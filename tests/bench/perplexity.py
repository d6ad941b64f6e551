"""Prints what each quantised format costs a real model, in weight error and in perplexity.

Every matrix of the model's layers is packed and unpacked by build/driver-format, and transformers
runs the result in float32. Rows are joined end to end, so that any width suits any format.
"""

import argparse
import math
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.e2e import harness

FORMATS = "Q2_K Q3_K IQ4_XS IQ4_NL Q4_0 Q4_K Q4_1 Q5_0 Q5_K Q5_1 Q6_K Q8_0 Q8_K".split()
WINDOW_TOKENS = 512


def round_trip(name: str, weights: torch.Tensor) -> torch.Tensor:
    data = weights.numpy().tobytes()
    for action in ("pack", "unpack"):
        command = [harness.BUILD / "driver-format", action, name]
        data = subprocess.run(command, input=data, capture_output=True, check=True).stdout
    return torch.frombuffer(bytearray(data), dtype=torch.float32).view_as(weights)


def cut_windows(model: str, text: str, count: int) -> torch.Tensor:
    """[count][WINDOW_TOKENS] ids, spread evenly over the text."""
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    stride = len(ids) // count
    if stride < WINDOW_TOKENS:
        raise SystemExit(f"the text has {len(ids)} tokens, and needs {count * WINDOW_TOKENS}")
    return torch.tensor([ids[i * stride :][:WINDOW_TOKENS] for i in range(count)])


def measure(
    source: str, change: Callable[[torch.Tensor], torch.Tensor], windows: torch.Tensor
) -> str:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    error = size = 0.0
    for name, weights in model.named_parameters():
        if ".layers." in name and weights.dim() == 2:
            changed = change(weights.detach())
            error += (changed - weights).square().sum().item()
            size += weights.square().sum().item()
            weights.copy_(changed)
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in windows.split(1)]
    perplexity = math.exp(sum(losses) / len(losses))
    return f"error {math.sqrt(error / size):.2%}, perplexity {perplexity:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW_TOKENS} tokens")
    options = parser.parse_args()
    if options.windows < 1:
        parser.error("--windows must be at least 1")
    torch.set_grad_enabled(False)
    windows = cut_windows(options.model, options.text.read_text("utf-8-sig"), options.windows)
    print(f"unquantised: {measure(options.model, torch.clone, windows)}", flush=True)
    for name in options.formats:
        print(f"{name}: {measure(options.model, partial(round_trip, name), windows)}", flush=True)


if __name__ == "__main__":
    main()
