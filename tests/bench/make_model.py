"""Writes a model of Llama-3.1-8B's shapes with random bf16 weights, which is enough to time it."""

import argparse
import itertools
import json
import math
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

WEIGHT_DEVIATION = 0.02
# Weights are cut from one run of random numbers, since drawing eight billion takes minutes. Its
# length is prime, so that no two rows of a matrix begin at the same place in it.
NOISE_LENGTH = 8_388_593
SPACE = "\u0120"  # As a byte-level tokenizer spells it.
START, END = "<|start|>", "<|end|>"


@dataclass(frozen=True)
class Shapes:
    layers: int = 32
    hidden: int = 4096
    feed_forward: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256

    def tensors(self) -> dict[str, tuple[int, ...]]:
        kv_width = self.hidden // self.heads * self.kv_heads
        layer = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (kv_width, self.hidden),
            "self_attn.v_proj": (kv_width, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.feed_forward, self.hidden),
            "mlp.up_proj": (self.feed_forward, self.hidden),
            "mlp.down_proj": (self.hidden, self.feed_forward),
        }
        return {
            "model.embed_tokens.weight": (self.vocabulary, self.hidden),
            **{
                f"model.layers.{index}.{name}.weight": shape
                for index in range(self.layers)
                for name, shape in layer.items()
            },
            "model.norm.weight": (self.hidden,),
            "lm_head.weight": (self.vocabulary, self.hidden),
        }

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.feed_forward,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "hidden_act": "silu",
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "tie_word_embeddings": False,
            "bos_token_id": self.vocabulary - 2,
            "eos_token_id": self.vocabulary - 1,
        }


def byte_tokens() -> Iterator[str]:
    """A visible character stands for itself, and the others take code points from 256 up."""
    stand_ins = itertools.count(256)
    for character in map(chr, range(256)):
        visible = character.isprintable() and character != " "
        yield character if visible else chr(next(stand_ins))


def words() -> Iterator[str]:
    """Yields " a" to " z", then " aa" and so on: each is an earlier token and one more letter."""
    stems = [SPACE]
    for stem in stems:
        for letter in string.ascii_lowercase:
            stems.append(stem + letter)
            yield stem + letter


def tokenizer(size: int) -> dict[str, Any]:
    """Nearly every token is a whole word, so that nearly every token is streamed at once."""
    merged = list(itertools.islice(words(), size - 256 - 2))
    ids = {token: index for index, token in enumerate([*byte_tokens(), *merged, START, END])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    exact = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True} | exact for token in (START, END)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": [[w[:-1], w[-1]] for w in merged]},
    }


def bfloat16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    return values.view(np.uint16)[1::2].copy()


def write_weights(file: BinaryIO, tensors: dict[str, tuple[int, ...]]) -> None:
    ends = itertools.accumulate((2 * math.prod(shape) for shape in tensors.values()), initial=0)
    header = json.dumps(
        {
            name: {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
            for (name, shape), offsets in zip(tensors.items(), itertools.pairwise(ends))
        }
    )
    header = header.ljust(8 * math.ceil(len(header) / 8))
    file.write(len(header).to_bytes(8, "little") + header.encode())

    random = np.random.default_rng(seed=1)
    noise = bfloat16(random.normal(0, WEIGHT_DEVIATION, NOISE_LENGTH).astype(np.float32))
    for shape in tensors.values():
        if len(shape) == 1:
            file.write(bfloat16(np.ones(shape, np.float32)).data)
            continue
        start, remaining = int(random.integers(NOISE_LENGTH)), math.prod(shape)
        while remaining > 0:
            piece = noise[start : start + remaining]
            file.write(piece.data)
            start, remaining = 0, remaining - len(piece)


def write_model(folder: Path, shapes: Shapes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        write_weights(file, shapes.tensors())
    # config.json comes last: where it exists, the model is whole.
    documents = {
        "tokenizer.json": tokenizer(shapes.vocabulary),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": START,
            "eos_token": END,
        },
        "config.json": shapes.config(),
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="takes 16.1 GB with all 32 layers")
    parser.add_argument("--layers", type=int, default=Shapes.layers)
    options = parser.parse_args()
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    try:
        write_model(options.folder, Shapes(layers=options.layers))
    except OSError as cause:
        parser.exit(1, f"{options.folder}: {cause.strerror}\n")


if __name__ == "__main__":
    main()
