"""Writes a model of Llama-3.1-8B's shapes with random weights, which is enough to time it."""

import argparse
import itertools
import json
import math
import string
import struct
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
NOISE_BLOCKS = 65_521
SPACE = "\u0120"  # As a byte-level tokenizer spells it.
START, END = "<|start|>", "<|end|>"

GGUF_ALIGNMENT = 32
GGUF_TYPES = {int: 4, float: 6, str: 8, list: 9}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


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


def write_noise(
    file: BinaryIO, noise: NDArray[np.generic], count: int, random: np.random.Generator
) -> None:
    start = int(random.integers(len(noise)))
    while count > 0:
        piece = noise[start : start + count]
        file.write(piece.data)
        start, count = 0, count - len(piece)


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
    noise = BF16.noise(random)
    for shape in tensors.values():
        if len(shape) == 1:
            file.write(bfloat16(np.ones(shape, np.float32)).data)
        else:
            write_noise(file, noise, math.prod(shape), random)


def write_documents(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # config.json comes last: where it exists, the model is whole.
    documents = {
        "tokenizer.json": tokenizer(config["vocab_size"]),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": START,
            "eos_token": END,
        },
        "config.json": config,
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))


def write_model(folder: Path, shapes: Shapes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        write_weights(file, shapes.tensors())
    write_documents(folder, shapes.config())


@dataclass(frozen=True)
class Format:
    """One of GGUF's. Any bits make a quantised block, so long as its float16 scales are sane."""

    number: int
    block_weights: int
    block_bytes: int
    scales: tuple[tuple[int, float], ...] = ()  # Offsets, and what gives random codes deviation 1.

    def noise(self, random: np.random.Generator) -> NDArray[np.generic]:
        if self == F32:
            return np.ones(1024, np.float32)
        if self == BF16:
            return bfloat16(random.normal(0, WEIGHT_DEVIATION, NOISE_LENGTH).astype(np.float32))
        blocks = random.integers(256, size=(NOISE_BLOCKS, self.block_bytes), dtype=np.uint8)
        for offset, scale in self.scales:
            blocks.view(np.float16)[:, offset // 2] = scale * WEIGHT_DEVIATION
        return blocks


F32, BF16 = Format(0, 1, 4), Format(30, 1, 2)
# Q4_K subtracts a multiple of its second scale, which at this size cancels the codes' mean.
Q4_K = Format(12, 256, 144, ((0, 1 / 258), (2, 7.5 / 258)))
Q6_K = Format(14, 256, 210, ((208, 1 / 1366),))


def gguf_name(name: str) -> str:
    for old, new in GGUF_NAMES.items():
        name = name.replace(old, new)
    return name


def q4_k_m(name: str, layers: int) -> Format:
    """The head has six bits. So have values and down projections, in half of the layers."""
    if name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer, edge = int(name.split(".")[1]), layers // 8
        if layer not in range(edge, 7 * layers // 8) or (layer - edge) % 3 == 2:
            return Q6_K
    return Q6_K if name == "output.weight" else Q4_K


def gguf_metadata(shapes: Shapes) -> dict[str, Any]:
    config, model = shapes.config(), tokenizer(shapes.vocabulary)["model"]
    ordinary, control = 1, 3
    return {
        "general.architecture": "llama",
        "llama.block_count": shapes.layers,
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": shapes.hidden,
        "llama.feed_forward_length": shapes.feed_forward,
        "llama.attention.head_count": shapes.heads,
        "llama.attention.head_count_kv": shapes.kv_heads,
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": config["rope_theta"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(model["vocab"]),
        "tokenizer.ggml.token_type": [ordinary] * (shapes.vocabulary - 2) + [control] * 2,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }


def gguf_value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        item_type = 8 if isinstance(value[0], str) else 5  # A string, or an int32.
        return struct.pack("<IQ", item_type, len(value)) + b"".join(map(gguf_value, value))
    return struct.pack("<f" if isinstance(value, float) else "<I", value)


def write_gguf(path: Path, shapes: Shapes, quantized: bool) -> None:
    metadata, tensors = gguf_metadata(shapes), shapes.tensors()
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        header += gguf_value(key) + gguf_value(GGUF_TYPES[type(value)]) + gguf_value(value)
    contents, offset = [], 0
    for name, shape in zip(map(gguf_name, tensors), tensors.values()):
        kind = F32 if len(shape) == 1 else q4_k_m(name, shapes.layers) if quantized else BF16
        header += gguf_value(name)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind.number, offset)
        contents.append((kind, math.prod(shape) // kind.block_weights))
        size = contents[-1][1] * kind.block_bytes
        offset += size + -size % GGUF_ALIGNMENT

    random = np.random.default_rng(seed=1)
    noise = {kind: kind.noise(random) for kind in dict(contents)}
    with path.open("wb") as file:
        file.write(header)
        for kind, blocks in contents:
            file.write(bytes(-file.tell() % GGUF_ALIGNMENT))
            write_noise(file, noise[kind], blocks, random)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a folder, or a file whose name ends in .gguf")
    parser.add_argument(
        "--type", choices=["BF16", "Q4_K_M"], default="BF16", help="16.1 or 4.9 GB with 32 layers"
    )
    parser.add_argument("--layers", type=int, default=Shapes.layers)
    options = parser.parse_args()
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    is_gguf, shapes = options.path.suffix == ".gguf", Shapes(layers=options.layers)
    if options.type != "BF16" and not is_gguf:
        parser.error(f"--type {options.type} needs a path that ends in .gguf")
    try:
        if is_gguf:
            write_gguf(options.path, shapes, quantized=options.type != "BF16")
        else:
            write_model(options.path, shapes)
    except OSError as cause:
        parser.exit(1, f"{options.path}: {cause.strerror}\n")


if __name__ == "__main__":
    main()
