"""GGUF files as people have them, and damaged ones, which must be refused in words."""

import struct

import gguf
import gguf_files
import harness
import numpy as np
import pytest
from gguf_files import Contents, Format

from tests.bench.make_model import Shapes, write_gguf

SHAPES = Shapes(layers=2, hidden=256, feed_forward=256, heads=4, kv_heads=2, vocabulary=300)
QUERIES = "blk.1.attn_q.weight"
CHAT = {"messages": [{"role": "user", "content": " ab<|end|>"}]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "original.gguf"
    write_gguf(path, SHAPES, quantized=False)
    return path


@pytest.fixture
def rewrite(original, tmp_path):
    """Writes the original with some metadata and tensors changed. None removes one."""
    contents = Contents(original)

    def rewrite(metadata=None, tensors=None, **options):
        changed = [contents.metadata | (metadata or {}), contents.tensors | (tensors or {})]
        kept = [{key: item for key, item in part.items() if item is not None} for part in changed]
        return gguf_files.write(tmp_path / "model.gguf", *kept, **options)

    return rewrite


def logprobs(path):
    with harness.Server(path, "--kv-cache-tokens", 256) as server:
        reply = server.complete([5, 280, 7, 90], echo=True, logprobs=1, max_tokens=0)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


@pytest.fixture(scope="module")
def expected(original):
    return logprobs(original)


def patch(path, offset, layout, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, offset, *values)
    path.write_bytes(content)
    return path


def after(path, text):
    return path.read_bytes().index(text.encode()) + len(text)


def refusal(path, command="inspect"):
    result = harness.pagoda(command, path, "--device", "cpu", "--port", 0)
    assert result.returncode == 1, result.stderr
    return result.stderr.splitlines()[-1]


def test_version_2(rewrite, expected):
    assert logprobs(patch(rewrite(), 4, "<I", 2)) == expected


def test_another_alignment_and_entries_of_every_type(rewrite, expected):
    kinds = [kind for kind in gguf.GGUFValueType if kind.name not in ("STRING", "ARRAY")]
    extras = {f"extra.{kind.name}": gguf.GGUFValue(1, kind) for kind in kinds}
    extras |= {"extra.nested": [[1], [2, 3]], "extra.nan": np.nan, "general.name": b"\xff"}
    wide = gguf.GGUFValue(SHAPES.layers, gguf.GGUFValueType.UINT64)
    metadata = extras | {"general.alignment": 4096, "llama.block_count": wide}
    assert logprobs(rewrite(metadata)) == expected


def test_the_spellings_of_linear_rope(rewrite, expected):
    typed = logprobs(
        rewrite({"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0})
    )
    assert logprobs(rewrite({"llama.rope.scale_linear": 4.0})) == typed != expected
    off = {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}
    assert logprobs(rewrite(off)) == expected


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files(rewrite, expected, tmp_path, small_first_shard):
    rewrite(split_max_tensors=8, small_first_shard=small_first_shard)
    first, second, *_, last = sorted(tmp_path.iterdir())
    assert logprobs(first) == expected
    assert f"name one of its GGUF files, such as {first.name}" in refusal(tmp_path)
    assert "this is part 2, not 1: name the model's first part" in refusal(second)
    (tmp_path / "renamed.gguf").symlink_to(first)
    assert "so the name must end in -00001-of-" in refusal(tmp_path / "renamed.gguf")
    last.unlink()
    assert f"{last.name}: No such file" in refusal(first)
    last.symlink_to(second)
    assert f"{last.name}: split.no says that this is part 2" in refusal(first)


def test_inspect_gives_the_mix(tmp_path):
    write_gguf(tmp_path / "mixed.gguf", SHAPES, quantized=True)
    contents = Contents(tmp_path / "mixed.gguf")
    assert all(
        abs(contents.unpack(name).std() - 0.02) < 0.002 for name in [QUERIES, "output.weight"]
    )
    sizes = [(kind, data.size) for kind, data in contents.tensors.values()]
    share = sum(size for kind, size in sizes if kind == Format.Q6_K) / sum(
        size for _, size in sizes
    )
    report = " ".join(
        harness.pagoda("inspect", tmp_path / "mixed.gguf", "--device", "cpu").stdout.split()
    )
    assert "weights Q4_K," in report and f"in Q6_K {share:.1%} of the bytes" in report


def test_the_templates_inside(rewrite):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}{{ messages[0].content }}",
    }
    with harness.Server(rewrite(templates), "--kv-cache-tokens", 256) as server:
        bos, *text, eos = server.post("/tokenize", CHAT)["tokens"]
        assert (bos, eos) == (298, 299) and eos not in text
        assert server.post("/detokenize", {"tokens": text})["prompt"] == " ab<|end|>"
        with_tools = CHAT | {"tools": [{"function": {"name": "f"}}], "tool_choice": "none"}
        text = server.post("/tokenize", with_tools)["tokens"]
        assert server.post("/detokenize", {"tokens": text})["prompt"] == "f ab<|end|>"


@pytest.mark.parametrize(
    ("metadata", "spelling", "stops"),
    [
        ({}, "<|other|>", False),
        ({}, "<|eot_id|>", True),
        ({}, "<end_of_utterance>", True),
        ({"tokenizer.ggml.eot_token_id": 0}, "<|other|>", True),
        ({"tokenizer.ggml.eos_token_ids": [0, 299]}, "<|other|>", True),
        ({"tokenizer.ggml.eos_token_ids": [299]}, "<|eot_id|>", False),
    ],
)
def test_the_tokens_that_end_a_reply(original, rewrite, metadata, spelling, stops):
    tokens = Contents(original).metadata["tokenizer.ggml.tokens"]
    tokens[0] = spelling
    # With every logit equal, a greedy reply repeats token 0.
    head = {"output.weight": np.zeros((SHAPES.vocabulary, SHAPES.hidden), np.float32)}
    path = rewrite(metadata | {"tokenizer.ggml.tokens": tokens}, head)
    with harness.Server(path, "--kv-cache-tokens", 256) as server:
        reply = server.complete([1], max_tokens=3, temperature=0)
    assert reply["choices"][0]["finish_reason"] == ("stop" if stops else "length")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", '"mamba" is not one of llama'),
        ("llama.block_count", None, "is missing"),
        ("llama.block_count", 0, "must be an integer from 1"),
        ("llama.embedding_length", "wide", "must be an integer"),
        ("llama.attention.head_count", 0, "must be an integer from 1"),
        ("llama.attention.head_count_kv", [2, 1], "must list the layers with one value for all"),
        ("llama.feed_forward_length", [256] * 3, "lists 3 layers, which is not the block_count"),
        ("llama.nextn_predict_layers", 1, "other than 0 is not supported"),
        ("llama.rope.scaling.attn_factor", -1.0, "must be a number"),
        ("pagoda.tokenizer", "[", ": must be a string that holds a JSON object"),
        ("llama.attention.head_count_kv", 3, "(3) must divide llama.attention.head_count (4)"),
        ("llama.attention.value_length", 32, "other than 64 is not supported"),
        ("llama.attention.layer_norm_rms_epsilon", np.inf, "must be a number"),
        ("llama.rope.dimension_count", 32, "other than 64 is not supported"),
        ("llama.rope.scaling.type", "mrope", '"mrope" is not supported'),
        ("llama.expert_count", 8, "is not 0, but no layer has experts"),
        ("llama.attention.causal", False, "other than 1 is not supported"),
        ("split.tensors.count", 99, "is 99, but the parts hold 21"),
        ("tokenizer.ggml.tokens", None, "is missing"),
        ("tokenizer.ggml.model", "bert", '"bert" is not gpt2, llama or gemma4'),
        ("tokenizer.ggml.pre", "falcon", '"falcon" is not supported'),
        ("tokenizer.ggml.pre", None, "does not say how to split words"),
        ("tokenizer.ggml.token_type", [1], "must have an item for each of the 300 tokens"),
        ("tokenizer.ggml.merges", ["ab"], "[0] must be a pair"),
        ("tokenizer.ggml.bos_token_id", 300, "must be an integer from 0 to 299"),
        ("tokenizer.chat_template", 1, ": not a string"),
    ],
)
def test_a_bad_entry_is_named(rewrite, key, value, message):
    assert key + ("" if message[0] in "[:" else " ") + message in refusal(
        rewrite({key: value}), "serve"
    )


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (QUERIES, None, " is missing"),
        (
            QUERIES,
            np.ones((8, 256), np.float32),
            " is 8 x 256, but the configuration calls for 256",
        ),
        (QUERIES, np.ones((3, 128, 256), np.float32), " is 384 x 256, but"),
        (QUERIES, (Format.IQ1_S, np.ones((256, 50), np.uint8)), ": format IQ1_S is not supported"),
        ("output_norm.weight", (Format.Q8_0, np.ones(8 * 34, np.uint8)), ": a vector cannot be in"),
        ("blk.0.attn_q_norm.weight", np.ones(64, np.float32), " has no place in a llama model"),
        ("blk.2.ffn_norm.weight", np.ones(256, np.float32), " has no place in a llama model of 2"),
        ("rope_freqs.weight", np.zeros(32, np.float32), " must hold positive numbers"),
    ],
)
def test_a_bad_tensor_is_named(rewrite, name, tensor, message):
    assert f"tensor {name}{message}" in refusal(rewrite(tensors={name: tensor}))


@pytest.mark.parametrize(
    ("landmark", "skip", "layout", "values", "message"),
    [
        ("", 0, "4s", [b"GGML"], "not a GGUF file"),
        ("GGUF", 0, "<I", [1], "version 1 is not supported"),
        ("GGUF", 0, ">I", [3], "big-endian"),
        ("GGUF", 4, "<Q", [1 << 63], "tensor count: 9223372036854775808 is more than"),
        ("GGUF", 12, "<Q", [1 << 40], "entry count: 1099511627776 is more than"),
        ("GGUF", 20, "<Q", [(1 << 64) - 1], "the key of entry 0: needs 18446744073709551615 bytes"),
        ("llama.block_count", 0, "<I", [13], "llama.block_count: 13 is no type of value"),
        ("ggml.tokens", 8, "<Q", [1 << 61], "tokenizer.ggml.tokens: the list's length"),
        ("ggml.tokens", 16, "<Q", [1 << 32], "tokenizer.ggml.tokens: item 0: needs"),
        ("ggml.eos_", -4, "4s", [b"bos_"], "tokenizer.ggml.bos_token_id: appears twice"),
        (QUERIES, -1, "c", [b"\0"], "holds a NUL byte"),
        (QUERIES, 0, "<I", [5], f"{QUERIES}: has 5 dimensions"),
        (QUERIES, 4, "<Q", [0], f"{QUERIES}: dimension 0 is 0"),
        (QUERIES, 12, "<Q", [1 << 62], f"{QUERIES}: dimension 1 is 4611686018427387904"),
        (QUERIES, 4, "<QQ", [(1 << 31) - 1] * 2, f"{QUERIES}: takes 9223372028264841218 bytes"),
        (QUERIES, 4, "<QQI", [96, 256, Format.Q4_K], "rows of 96 are not whole Q4_K blocks"),
        (QUERIES, 20, "<I", [999], f"{QUERIES}: format 999 is unknown"),
        (QUERIES, 24, "<Q", [8], f"{QUERIES}: offset 8 is no multiple of 32"),
        (QUERIES, 24, "<Q", [(1 << 64) - 32], f"{QUERIES}: takes 131072 bytes from offset"),
        (QUERIES, 24, "<Q", [32], f"token_embd.weight and {QUERIES} overlap"),
        (QUERIES, -8, "c", [b"k"], "blk.1.attn_k.weight appears twice"),
    ],
)
def test_a_damaged_header_is_refused(rewrite, landmark, skip, layout, values, message):
    path = rewrite()
    assert message in refusal(patch(path, after(path, landmark) + skip, layout, *values))


def test_a_key_with_no_name_is_damage(rewrite):
    assert "is empty: the file is damaged" in refusal(rewrite({"": 1}))


def test_a_download_that_is_not_the_file(tmp_path):
    (tmp_path / "model.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "may be a Git LFS pointer" in refusal(tmp_path / "model.gguf")


def test_a_file_that_is_cut_short(rewrite):
    path = rewrite()
    content = path.read_bytes()
    for length, place in {-1: "tensor output.weight", 2000: "tokenizer.ggml.tokens"}.items():
        path.write_bytes(content[:length])
        assert place in refusal(path) and "may be cut short" in refusal(path)
