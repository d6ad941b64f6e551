"""The tokenizers inside GGUF files."""

import json
import os
import random
import shutil
from pathlib import Path

import gguf
import gguf_files
import harness
import pytest
from test_tokenizer import TEXTS, Pair
from tokenizer_families import (
    CODE,
    CONTRACTIONS,
    FAMILIES,
    LLAMA_3,
    PROSE,
    SPACES,
    TEKKEN,
    by_patterns,
    train,
)
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.bench.make_model import Shapes, write_model

PUBLIC_CASES = os.environ.get("PAGODA_TEST_VOCABULARIES")
PUBLIC_FILES = sorted(Path(PUBLIC_CASES).glob("*.gguf")) if PUBLIC_CASES else []
NO_PUBLIC_FILES = pytest.param(None, marks=pytest.mark.skip("PAGODA_TEST_VOCABULARIES has none"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, Shapes(1, 32, 32, heads=2, kv_heads=1, vocabulary=1600))
    return folder


def model_with(model, folder, description):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return folder


def without_options(description):
    """GGUF keeps only an added token's spelling, and whether it is a control token."""
    for token in description["added_tokens"]:
        token.update(dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False))
    return description


class InGguf(Pair):
    def __init__(self, path):
        self.folder = path


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("gpt2", "gpt-2"),
        ("llama2", None),
        ("llama3", "llama-bpe"),
        ("tekken", "tekken"),
        ("qwen", "qwen2"),
        ("granite3", "smollm"),
        ("granite4", "dbrx"),
        ("falcon3", "falcon3"),
        ("deepseek3", "deepseek-v3"),
        ("gemma", None),
        ("gpt_oss", "gpt-4o"),
        ("qwen3.5", "qwen35"),
    ],
)
def test_a_tokenizer_is_the_same_in_gguf(model, tmp_path, family, scheme):
    pair = Pair(model_with(model, tmp_path, without_options(train(family))))
    pair.folder = gguf_files.quantize(tmp_path, tmp_path / "model.gguf", "F16")
    assert gguf_files.Contents(pair.folder).metadata.get("tokenizer.ggml.pre") == scheme
    pair.assert_same_ids(TEXTS)
    lists = [pair.reference.encode(text).ids for text in TEXTS] + [[1599]]
    for ids, line in zip(lists, pair.ask({"ids": ids} for ids in lists), strict=True):
        text = bytes.fromhex(line).decode(errors="replace")
        assert text == pair.reference.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("family", "succeeds", "message"),
    [
        ("gpt2", True, "cannot describe an added token's single_word, lstrip, rstrip"),
        ("mistral", True, "cannot describe a space that is put before only some texts"),
        ("whole_numbers", False, "GGUF has no name for this normalizer, pre_tokenizer"),
        ("unknown", False, "SentencePiece with byte_fallback"),
    ],
)
def test_what_gguf_cannot_hold_is_said(model, tmp_path, family, succeeds, message):
    folder = model_with(model, tmp_path, train(family))
    result = harness.pagoda("quantize", folder, tmp_path / "model.gguf", "F16")
    assert message in result.stderr
    assert (result.returncode == 0) == (tmp_path / "model.gguf").exists() == succeeds
    if succeeds:
        pair = Pair(folder)
        pair.folder = tmp_path / "model.gguf"
        pair.assert_same_ids(TEXTS)


ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
SPLITTERS = {
    "pixtral": by_patterns(TEKKEN),
    "falcon3": FAMILIES["falcon3"]["pre_tokenizer"],
    "deepseek-v3": FAMILIES["deepseek3"]["pre_tokenizer"],
    "deepseek-coder": by_patterns(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, r"\p{N}"),
    # Its letters are those that have a case, which in these texts is what Unicode says.
    "deepseek-llm": by_patterns(
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
        r"\s+$",
        ASIAN,
        r"\p{N}+",
    ),
    "seed-coder": by_patterns(CONTRACTIONS + r"\p{N}| ?[^\s\p{L}\p{N}]+" + SPACES),
    "viking": by_patterns(r" ?[^(\s|.,!?…。，、।۔،)]+", r"\p{N}"),
    "minicpm5": by_patterns(r"\p{N}{1,3}", LLAMA_3.replace("{1,3}", "+")),
}


@pytest.fixture(scope="module")
def unsplit_model():
    """Its merges were learnt from whole texts, so that a cut in another place gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = by_patterns()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(PROSE + CODE, trainer)
    return tokenizer


@pytest.mark.parametrize("name", SPLITTERS)
def test_a_named_scheme_splits_as_its_model_does(unsplit_model, tmp_path, name):
    model = json.loads(unsplit_model.to_str())["model"]
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": name,
        "tokenizer.ggml.tokens": sorted(model["vocab"], key=model["vocab"].get),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
    }
    tokenizer = InGguf(gguf_files.write(tmp_path / "vocabulary.gguf", metadata))
    tokenizer.reference = unsplit_model
    unsplit_model.pre_tokenizer = SPLITTERS[name]
    unsplit_model.model.ignore_merges = name in ("pixtral", "minicpm5")
    tokenizer.assert_same_ids(PROSE + CODE)


def test_which_tokens_a_message_can_hold(tmp_path):
    kind = gguf.TokenType
    added = {
        "[INST]": kind.CONTROL,
        "<|im_start|>": kind.USER_DEFINED,
        "<think>": kind.USER_DEFINED,
    }
    letters = sorted(set("".join(added)))
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*added, *letters, "ST"],
        "tokenizer.ggml.token_type": [*added.values(), *[kind.NORMAL] * (len(letters) + 1)],
        "tokenizer.ggml.merges": ["S T"],
    }
    tokenizer = InGguf(gguf_files.write(tmp_path / "vocabulary.gguf", metadata))
    text = "".join(added)
    in_template, in_message = tokenizer.encode({"pieces": [[text, flag]]} for flag in (False, True))
    assert in_template == [0, 1, 2]
    assert [id for id in in_message if id < len(added)] == []


def test_an_end_token_that_is_typed_as_ordinary_is_still_one_token(tmp_path):
    letters = sorted(set("<|im_end|>"))
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": ["<|im_end|>", "im", *letters],
        "tokenizer.ggml.merges": ["i m"],
    }
    tokenizer = InGguf(gguf_files.write(tmp_path / "vocabulary.gguf", metadata))
    requests = ({"pieces": [["<|im_end|>", flag]]} for flag in (False, True))
    in_template, in_message = tokenizer.encode(requests)
    assert in_template == [0] and 0 not in in_message


@pytest.mark.parametrize(
    ("spellings", "ends"),
    [
        ("<|end|> <|start|>", "<|end|>"),
        ("<|end|> <|return|> <|call|>", "<|return|> <|call|>"),
        ("<turn|> <|turn> <|tool_response> <tool_response|>", "<turn|> <|tool_response>"),
    ],
)
def test_the_tokens_that_end_a_turn_are_known_by_their_spelling(model, tmp_path, spellings, ends):
    contents = gguf_files.Contents(gguf_files.quantize(model, tmp_path / "model.gguf", "F16"))
    del contents.metadata["tokenizer.ggml.eos_token_ids"]
    ids = dict(zip(spellings.split(), range(1590, 1600)))
    for spelling, id in ids.items():
        contents.metadata["tokenizer.ggml.tokens"][id] = spelling
    contents.metadata["tokenizer.ggml.merges"][-20:] = []
    path = gguf_files.write(tmp_path / "renamed.gguf", contents.metadata, contents.tensors)
    with harness.Server(path) as server:
        for spelling, id in ids.items():
            (choice,) = server.complete([1], max_tokens=2, logit_bias={id: 100})["choices"]
            assert choice["finish_reason"] == ("stop" if spelling in ends.split() else "length")


def merge_by_score(text, scores):
    """SentencePiece, slowly: the pair that spells the best token merges, the leftmost of equals."""
    pieces = list(text)
    while pairs := [i for i in range(len(pieces) - 1) if pieces[i] + pieces[i + 1] in scores]:
        best = max(pairs, key=lambda i: scores[pieces[i] + pieces[i + 1]])
        pieces[best : best + 2] = [pieces[best] + pieces[best + 1]]
    return pieces


@pytest.mark.parametrize("prefix", ["▁", ""])
def test_sentence_piece_merges_by_score(tmp_path, prefix):
    generator = random.Random(0)
    words = ["".join(generator.choices("ab▁é", k=generator.randint(2, 5))) for _ in range(200)]
    scores = {word: float(generator.randrange(-9, 0)) for word in [*"ab▁é", *words]}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    kind = gguf.TokenType
    types = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *[kind.BYTE] * 256]
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [scores.get(token, 0.0) for token in tokens],
        "tokenizer.ggml.token_type": types + [kind.NORMAL] * len(scores),
        "tokenizer.ggml.add_space_prefix": None if prefix else False,
    }
    metadata = {key: value for key, value in metadata.items() if value is not None}
    tokenizer = InGguf(gguf_files.write(tmp_path / "vocabulary.gguf", metadata))

    def spell(piece):
        return [tokens.index(piece)] if piece in scores else [3 + byte for byte in piece.encode()]

    texts = [
        "".join(generator.choices("aaabb  é塔", k=generator.randint(1, 30))) for _ in range(300)
    ]
    found = tokenizer.encode({"text": text, "add_special_tokens": True} for text in texts)
    for text, ids in zip(texts, found, strict=True):
        pieces = merge_by_score(prefix + text.replace(" ", "▁"), scores)
        assert ids == [1, *(id for piece in pieces for id in spell(piece))], text


@pytest.mark.parametrize(
    ("spare", "ids"), [("<|placeholder6|>", [3, 4, 1, 5]), ("</s>", [3, 5, 4, 1, 5])]
)
def test_phi3s_chat_tokens_take_the_space_after_them(tmp_path, spare, ids):
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", spare, "<|user|>", "a", "▁"],
        "tokenizer.ggml.token_type": [2, 3, 3, 3, 1, 1],
        "tokenizer.ggml.scores": [0.0] * 6,
        "tokenizer.ggml.add_space_prefix": False,
    }
    tokenizer = InGguf(gguf_files.write(tmp_path / "vocabulary.gguf", metadata))
    assert tokenizer.encode([{"text": "<|user|> a<s> "}]) == [ids]


@pytest.mark.host_only
@pytest.mark.parametrize("path", PUBLIC_FILES or [NO_PUBLIC_FILES], ids=str)
def test_llama_cpps_cases(path):
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    expected = [[int(id) for id in line.split()] for line in lines]
    tokenizer = InGguf(path)
    assert tokenizer.encode({"text": text} for text in texts) == expected != []
    # The cases have no BOS. A chat starts with one if the file asks for it.
    [start] = tokenizer.encode([{"text": "", "add_special_tokens": True}])
    in_chats = tokenizer.encode({"pieces": [[text, True]]} for text in texts)
    assert in_chats == [start + ids for ids in expected]
