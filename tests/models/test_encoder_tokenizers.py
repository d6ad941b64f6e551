"""The published tokenizers of encoders, against the `tokenizers` package."""

import sys
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from test_tokenizer import TEXTS, Pair
from tokenizer_families import CODE, PROSE

MODELS = [
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    return Pair(Path(snapshot_download(request.param, allow_patterns="token*.json")))


def is_settled(character):
    """Whether the tables of both sides, whatever their age, know the character as the same."""
    category = unicodedata.ucd_3_2_0.category(character)
    return category not in ("Cn", "Cs", "Co") and category == unicodedata.category(character)


def test_ids_and_pairs(pair):
    settled = [c for c in map(chr, range(sys.maxunicode + 1)) if is_settled(c)]
    everything = ["a ".join(settled[i : i + 50]) for i in range(0, len(settled), 50)]
    pair.assert_same_ids(TEXTS + everything)
    pair.assert_same_pairs(PROSE + CODE)
