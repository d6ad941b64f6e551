"""Writes a LoRA adapter with random weights on every projection of a model shaped like Llama."""

import argparse
import json
from pathlib import Path

from tests.bench import make_model

RANK = 16


def write(model: Path, folder: Path, rank: int = RANK) -> Path:
    config = json.loads((model / "config.json").read_text())
    shapes = make_model.Shapes(
        config["num_hidden_layers"],
        config["hidden_size"],
        config["intermediate_size"],
        config["num_attention_heads"],
        config["num_key_value_heads"],
    )
    tensors: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes.tensors().items():
        if name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = (rank, shape[1])
            tensors[f"{module}.lora_B.weight"] = (shape[0], rank)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "adapter_model.safetensors").open("wb") as file:
        make_model.write_weights(file, tensors)
    fields = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with its config.json")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rank", type=int, default=RANK)
    options = parser.parse_args()
    try:
        write(options.model, options.folder, options.rank)
    except OSError as cause:
        parser.exit(1, f"{cause.filename}: {cause.strerror}\n")


if __name__ == "__main__":
    main()
