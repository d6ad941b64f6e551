"""Writes what bench-grammar reads: a vocabulary, a schema, and a document that fits it.

The vocabulary is a byte-level BPE of 128,000, trained on the code and prose on this machine.
"""

import argparse
import json
import random
import re
import shutil
import string
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

SCHEMA = Path(__file__).with_name("orders.json")
PROSE = Path(__file__).resolve().parents[2] / "docs" / "architecture.md"
SIZE = 128_000
# Llama 3's: punctuation runs on into line breaks, so many tokens cross the end of a string.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FOLDERS = [
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "/usr/include",
    "/usr/share",
]
SUFFIXES = {".py", ".h", ".js", ".json", ".html", ".md", ".pm", ".pod", ".rst", ".txt"}
CORPUS_BYTES = 60_000_000
FILE_BYTES = 50_000


def corpus() -> Iterator[str]:
    paths = {path for folder in FOLDERS for path in Path(folder).rglob("*")}
    files = sorted(path for path in paths if path.suffix in SUFFIXES and path.is_file())
    random.Random(1).shuffle(files)
    size = 0
    while files and size < CORPUS_BYTES:
        with files.pop().open(errors="ignore") as file:
            text = file.read(FILE_BYTES)
        size += len(text)
        yield text


def train() -> Any:
    tokenizer = Tokenizer(models.BPE())
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, spell])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(  # type: ignore[no-untyped-call]
        vocab_size=SIZE, initial_alphabet=spell.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    if tokenizer.get_vocab_size() < SIZE:
        sys.exit(f"this machine has text for only {tokenizer.get_vocab_size()} tokens")
    return tokenizer


def make_order(draw: random.Random, words: list[str]) -> dict[str, Any]:
    names = [word.title() for word in draw.sample(words, 2)]
    start = draw.randrange(len(words))
    letters = "".join(draw.choices(string.ascii_uppercase, k=3))
    day = f"2026-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}"
    lines = [
        {
            "sku": f"{letters}-{draw.randrange(9999):04}",
            "quantity": draw.randint(1, 500),
            "price": draw.randint(1, 100_000) / 100,
            "unit": draw.choice(["piece", "box", "kg", "litre"]),
        }
        for _ in range(draw.randint(1, 4))
    ]
    return {
        "id": str(uuid.UUID(int=draw.getrandbits(128))),
        "placed_at": f"{day}T{draw.randint(10, 23)}:30:00Z",
        "status": draw.choice(["pending", "paid", "packed", "shipped", "returned"]),
        "customer": {
            "name": " ".join(names),
            "email": f"{'.'.join(names).lower()}@example.com",
            "phone": draw.choice([None, f"+1 {draw.randrange(10**9, 10**10)}"]),
        },
        "lines": lines,
        "note": " ".join(words[start : start + draw.randrange(40)])[:200],
    }


def write_inputs(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "tokenizer.json").exists():
        train().save(str(folder / "tokenizer.json"))
    draw = random.Random(1)
    words = re.findall(r"\b[A-Za-z]{1,16}\b", PROSE.read_text())
    orders = [make_order(draw, words) for _ in range(100)]
    (folder / "document.json").write_text(json.dumps(orders, indent=2))
    shutil.copyfile(SCHEMA, folder / "schema.json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_inputs(parser.parse_args().folder)
