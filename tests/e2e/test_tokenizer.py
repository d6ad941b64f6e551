"""Token ids and decoded text, against the `tokenizers` package."""

import json
import random
import subprocess

import harness
import pytest
from tokenizer_families import (
    CODE,
    ENCODER_FAMILIES,
    FAMILIES,
    PROSE,
    random_texts,
    train,
    train_encoder,
)
from tokenizers import Tokenizer

TEXTS = ["", " ", *PROSE, *CODE, *random_texts(500, seed=1)]


class Pair:
    """One tokenizer.json, as Pagoda runs it and as `tokenizers` does."""

    def __init__(self, folder):
        self.folder = folder
        self.source = (folder / "tokenizer.json").read_text()
        self.reference = Tokenizer.from_str(self.source)
        self.reference.no_padding()
        self.reference.no_truncation()
        added = self.reference.get_added_tokens_decoder()
        self.control = {id: token.content for id, token in added.items() if token.special}

    def ask(self, requests):
        result = subprocess.run(
            [harness.BUILD / "driver-tokenizer", self.folder],
            input="".join(json.dumps(request) + "\n" for request in requests),
            capture_output=True,
            text=True,
            timeout=harness.PATIENCE,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    def encode(self, requests):
        return [[int(id) for id in line.split()] for line in self.ask(requests)]

    def assert_same_ids(self, texts, add=True):
        found = self.encode({"text": text, "add_special_tokens": add} for text in texts)
        for text, ids in zip(texts, found, strict=True):
            assert ids == self.reference.encode(text, add_special_tokens=add).ids, ascii(text[:300])

    def assert_same_pairs(self, texts):
        pairs = list(zip(texts, reversed(texts)))
        found = self.encode({"pair": pair} for pair in pairs)
        for pair, (untyped, *ids) in zip(pairs, found, strict=True):
            expected = self.reference.encode(*pair)
            assert ids == expected.ids, ascii(pair)
            assert [0] * untyped + [1] * (len(ids) - untyped) == expected.type_ids, ascii(pair)


def write_pair(folder, description):
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return Pair(folder)


@pytest.fixture(scope="module", params=[*FAMILIES, *ENCODER_FAMILIES, "smollm2"])
def pair(request, tmp_path_factory):
    if request.param == "smollm2":
        return Pair(request.getfixturevalue("real_model"))
    make = train if request.param in FAMILIES else train_encoder
    return write_pair(tmp_path_factory.mktemp(request.param), make(request.param))


def test_ids(pair):
    pair.assert_same_ids(TEXTS)
    pair.assert_same_ids(PROSE, add=False)


def test_pairs_and_their_token_types(pair):
    pair.assert_same_pairs(["", *PROSE, *CODE])


def test_a_text_that_just_fits_is_never_refused_for_its_size(pair):
    # Runs that merge into the longest tokens, or that are composed, fused or dropped.
    runs = [piece * 2000 for piece in [*"a #\n😀\x04\u0f03", "\u1112\u1161\u11ab", "e\u0301"]]
    texts = [*TEXTS, *runs, *(f"a{' ' * 2000}<|left|><|right|>{run}" for run in runs)]
    expected = [pair.reference.encode(text, add_special_tokens=False).ids for text in texts]
    requests = ({"text": text, "context": len(ids)} for text, ids in zip(texts, expected))
    assert pair.encode(requests) == expected


@pytest.mark.parametrize("skip", [False, True])
def test_decoded_text(pair, skip):
    lists = [pair.reference.encode(text).ids for text in TEXTS]
    found = pair.ask({"ids": ids, "skip_special_tokens": skip} for ids in lists)
    for ids, line in zip(lists, found, strict=True):
        text = bytes.fromhex(line).decode(errors="replace")
        # Its own skip_special_tokens misses a control token that the normalizer respells.
        kept = [id for id in ids if not (skip and id in pair.control)]
        assert text == pair.reference.decode(kept, skip_special_tokens=False), ids


def test_each_token_alone(pair):
    ids = range(pair.reference.get_vocab_size() + 2)
    for id, line in zip(ids, pair.ask({"ids": [id]} for id in ids), strict=True):
        text = bytes.fromhex(line).decode(errors="replace")
        assert text == pair.reference.decode([id], skip_special_tokens=False), id


def respell(value, spellings):
    if isinstance(value, dict):
        return {respell(key, spellings): respell(item, spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [respell(item, spellings) for item in value]
    return spellings.get(value, value)


def test_control_and_markup_tokens_come_only_from_trusted_text(pair):
    """The reference is a copy in which each such token has a spelling that no message holds."""
    secrets = {spelling: f"<secret{id}>" for id, spelling in pair.control.items()}
    markup = [tag for tag in ("<think>", "</think>", "[both]") if f'"{tag}"' in pair.source]
    secrets |= {tag: f"<hidden{number}>" for number, tag in enumerate(markup)}
    reference = Tokenizer.from_str(json.dumps(respell(json.loads(pair.source), secrets)))

    generator = random.Random(2)
    messages = random_texts(300, seed=3) + list(secrets)
    # With Llama 2's normalizers these would begin with a message's space.
    spellings = [
        spelling for spelling in secrets if spelling not in ("<|after|>", "</think>", "[both]")
    ]
    chats = [
        [(generator.choice(spellings), generator.choice(messages)) for _ in range(3)]
        for _ in range(200)
    ]
    found = pair.encode(
        {"pieces": [piece for mark, text in chat for piece in ([mark, False], [text, True])]}
        for chat in chats
    )
    for chat, ids in zip(chats, found, strict=True):
        rendered = "".join(secrets[mark] + text for mark, text in chat)
        assert ids == reference.encode(rendered, add_special_tokens=False).ids, ascii(chat)


def test_merges_written_as_strings(tmp_path):
    description = train("llama2")
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    write_pair(tmp_path, description).assert_same_ids(TEXTS)


def test_byte_fallback_with_bytes_missing(tmp_path):
    description = train("mistral")
    vocabulary = description["model"]["vocab"]
    vocabulary["<no emoji>"] = vocabulary.pop("<0xF0>")
    write_pair(tmp_path, description).assert_same_ids(TEXTS)


def test_added_tokens_are_numbered_in_order(tmp_path):
    description = train("gpt2")
    for token in description["added_tokens"]:
        token["id"] += 100
    write_pair(tmp_path, description).assert_same_ids(TEXTS)


@pytest.mark.parametrize("family", ["llama2", "tekken", "qwen"])
def test_long_runs_of_one_character(tmp_path, family):
    texts = [character * 200_000 for character in "a \n\u0301😀"]
    write_pair(tmp_path, train(family)).assert_same_ids(texts)


@pytest.mark.parametrize("family", ["bert", "bge_m3"])
def test_long_runs_in_an_encoders_tokenizer(tmp_path, family):
    texts = [character * 200_000 for character in "a .\u0301😀"] + ["a" * 100, "é" * 101]
    write_pair(tmp_path, train_encoder(family)).assert_same_ids(texts)


def test_a_unigram_spelling_that_is_listed_twice(tmp_path):
    description = train_encoder("bge_m3")
    description["model"]["vocab"].append(["e", -1.0])
    write_pair(tmp_path, description).assert_same_ids(TEXTS)


@pytest.mark.parametrize("kind", ["BertTokenizer", "PreTrainedTokenizerFast"])
def test_the_configuration_overrules_berts_normalizer_as_in_transformers(tmp_path, kind):
    pair = write_pair(tmp_path, train_encoder("bert"))
    config = {"tokenizer_class": kind, "do_lower_case": False, "tokenize_chinese_chars": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if kind == "BertTokenizer":
        pair.reference.normalizer.lowercase = False
        pair.reference.normalizer.handle_chinese_chars = False
    pair.assert_same_ids(PROSE)


def test_thousands_of_added_tokens(tmp_path):
    pair = write_pair(tmp_path, train("llama3"))
    spellings = [f"<|reserved_{number}|>" for number in range(3000)]
    pair.reference.add_special_tokens(spellings)
    pair = write_pair(tmp_path, json.loads(pair.reference.to_str()))
    pair.assert_same_ids([" <|reserved_1".join(spellings * 3)])
