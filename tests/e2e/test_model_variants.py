"""One model, written in the many ways that transformers and llama.cpp read alike."""

import json
import os
import shutil
import subprocess

import accuracy
import gguf_files
import harness
import hybrid_gguf
import hybrid_models
import numpy as np
import pytest
import safetensors.torch
import test_families
import torch
import transformers
from gguf_files import Contents, Format
from test_families import Case, rope

(PROMPT,) = accuracy.random_prompts([48], test_families.VOCABULARY, seed=3)
WEIGHTS = "model.safetensors"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def serve(model, *flags):
    return harness.Server(model, "--kv-cache-tokens", 1024, "--threads", 1, *flags)


def logprobs(model):
    with serve(model) as server:
        reply = server.complete(PROMPT, echo=True, logprobs=1, max_tokens=0)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def refusal(model):
    result = harness.pagoda("inspect", model, "--device", "cpu")
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    config = {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    test_families.write_model(folder, Case(config=config))
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return logprobs(folder)


@pytest.fixture
def variant(folder, tmp_path_factory):
    return lambda **changes: harness.model_variant(
        folder, tmp_path_factory.mktemp("variant"), **changes
    )


@pytest.fixture(scope="module")
def converted(folder):
    return gguf_files.convert(accuracy.load(folder, torch.float32), folder)


@pytest.fixture
def rewrite(converted, tmp_path_factory):
    """Writes the model as GGUF, with some entries changed and perhaps with other tensors."""

    def rewrite(changes=None, tensors=None):
        metadata = converted[0] | (changes or {})
        kept = {key: value for key, value in metadata.items() if value is not None}
        path = tmp_path_factory.mktemp("gguf") / "model.gguf"
        return gguf_files.write(path, kept, tensors or converted[1])

    return rewrite


def test_json_as_python_writes_it(folder, expected, tmp_path):
    oddities = {
        "limits": [float("inf"), float("-inf"), {"mean": float("nan")}],
        "seed": -(10**30),
        "notes": ['NaN "Infinity" \\', "\0", "\ud83d", "\ude00\ud83d\ude00"],
    }
    model = shutil.copytree(folder, tmp_path / "model")
    (model / WEIGHTS).rename(model / "all.safetensors")
    (model / f"{WEIGHTS}.index.json").write_text('{"weight_map": {"x": "all.safetensors"}}')
    for name in ["special_tokens_map", "chat_template"]:
        (model / f"{name}.json").write_text("{}")
    for path in model.glob("*.json"):
        text = json.dumps(oddities | json.loads(path.read_text()), indent=1)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert logprobs(model) == expected


def test_an_index_as_long_as_that_of_many_quantised_experts(folder, expected, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / WEIGHTS).rename(model / "all.safetensors")
    names = {f"{number}{'x' * 1000}": "all.safetensors" for number in range(30_000)}
    (model / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": names}))
    assert logprobs(model) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "the file is empty"), ('{"a": NaN,\n}', "line 2: "), ('{"a": "\\', "line 1: ")],
)
def test_what_is_no_json_to_python_either(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a number"),
        ({"max_position_embeddings": float("inf")}, "max_position_embeddings must be an integer"),
        ({"is_causal": False}, "is_causal must be true"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config is not"),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_named(variant, changes, message):
    assert message in refusal(variant(config=changes))


@pytest.mark.parametrize(
    ("changes", "plainly"),
    [
        (rope("dynamic", factor=8.0), rope()),
        (rope("proportional", factor=2.0), rope("linear", factor=2.0)),
        (rope("linear", factor=2.0) | {"rope_scaling": {}}, rope("linear", factor=2.0)),
        (
            {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0, "beta_slow": 0}},
            {"rope_scaling": YARN},
        ),
    ],
)
def test_the_spellings_of_rope(variant, changes, plainly):
    models = [variant(config=config) for config in (changes, plainly)]
    first, second = (accuracy.load(model, torch.float32).model.rotary_emb for model in models)
    assert torch.allclose(first.inv_freq, second.inv_freq)
    assert first.attention_scaling == second.attention_scaling
    assert logprobs(models[0]) == logprobs(models[1])


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("model.embed_tokens", "lm_head"),
        lambda name: name.removeprefix("model."),
    ],
    ids=["only the head", "no prefix"],
)
def test_other_names_for_tensors(folder, expected, tmp_path, rename):
    model = shutil.copytree(folder, tmp_path / "model")
    tensors = safetensors.torch.load_file(folder / WEIGHTS)
    safetensors.torch.save_file({rename(name): t for name, t in tensors.items()}, model / WEIGHTS)
    assert logprobs(model) == expected
    files = [gguf_files.quantize(m, tmp_path / f"{m.name}.gguf", "BF16") for m in (model, folder)]
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize(
    ("body", "top"), [("model.language_model.", ""), ("language_model.model.", "language_model.")]
)
def test_any_wrapper_is_served_as_text(folder, expected, tmp_path, body, top):
    model = shutil.copytree(folder, tmp_path / "model")
    text = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    (model / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    stored = safetensors.torch.load_file(folder / WEIGHTS)
    tensors = {body + name.removeprefix("model."): values for name, values in stored.items()}
    tensors[f"{top}lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    tensors["vision_tower.post_layernorm.weight"] = torch.ones(8)
    safetensors.torch.save_file(tensors, model / WEIGHTS)
    assert logprobs(model) == expected
    assert "will take only text" in harness.pagoda("inspect", model, "--device", "cpu").stderr

    text["model_type"] = "opt"
    (model / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    assert 'model_type "llava" is not one of' in refusal(model)


def test_dual_chunk_attention_cuts_the_context(variant, tmp_path):
    chunks = {"chunk_size": 256, "local_size": 8, "original_max_position_embeddings": 200}
    model = variant(config={"dual_chunk_attention_config": chunks})
    with serve(model) as server:
        assert server.get("/v1/models")["data"][0]["max_model_len"] == 200
        assert "cut from 512 to 200 tokens" in server.log()
    written = Contents(gguf_files.quantize(model, tmp_path / "model.gguf", "BF16"))
    assert written.metadata["llama.context_length"] == 200


def fuse(tensors, suffixes):
    tensors = dict(tensors)
    for query in [name for name in tensors if name.split(".attn_q.")[-1] in suffixes]:
        names = [query.replace("attn_q", f"attn_{part}") for part in "qkv"]
        if all(name in tensors for name in names):
            parts = [tensors.pop(name) for name in names]
            is_packed = isinstance(parts[0], tuple)
            whole = np.concatenate([part[1] if is_packed else part for part in parts])
            tensors[query.replace("attn_q", "attn_qkv")] = (
                (parts[0][0], whole) if is_packed else whole
            )
    assert "blk.0.attn_qkv.weight" in tensors
    return tensors


@pytest.mark.parametrize("suffixes", [["weight"], ["weight", "bias"]])
def test_fused_queries_keys_and_values(converted, rewrite, expected, tmp_path, suffixes):
    path = rewrite(tensors=fuse(converted[1], suffixes))
    assert logprobs(path) == logprobs(rewrite()) == pytest.approx(expected, abs=0.05)
    files = [
        gguf_files.quantize(m, tmp_path / f"{i}.gguf", "Q8_0")
        for i, m in enumerate([path, rewrite()])
    ]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_fused_tensor_that_does_not_fit(converted, rewrite):
    path = rewrite({"llama.attention.head_count_kv": 3}, fuse(converted[1], ["weight"]))
    assert "attn_qkv.weight: has 640 outputs, but the configuration calls for 768" in refusal(path)


def test_quantize_refuses_layers_without_rope_that_gguf_cannot_place(tmp_path):
    test_families.write_model(tmp_path, test_families.CASES["smollm3-window-old-config"])
    result = harness.pagoda("quantize", tmp_path, tmp_path / "out.gguf", "Q8_0")
    assert result.returncode == 1 and "no_rope_layers other than every fourth" in result.stderr


def test_a_hybrid_with_fused_tensors_and_lists(tmp_path):
    test_families.write_model(tmp_path, hybrid_models.CASES["kimi-linear"])
    hybrid_models.name_as_published(tmp_path / WEIGHTS)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    metadata, tensors = hybrid_gguf.convert(config, tmp_path, Format.BF16)
    keys = ["kimi-linear.expert_used_count", "kimi-linear.expert_feed_forward_length"]
    lists = {key: [0, metadata[key].value, metadata[key].value] for key in keys}
    plain = gguf_files.write(tmp_path / "plain.gguf", metadata, tensors)
    other = gguf_files.write(tmp_path / "other.gguf", metadata | lists, fuse(tensors, ["weight"]))
    assert logprobs(other) == logprobs(plain)


def test_harmless_entries(rewrite):
    changes = {
        "llama.attention.head_count": [6] * 3,
        "llama.attention.head_count_kv": [2] * 3,
        "llama.feed_forward_length": [168] * 3,
        "llama.rope.scale_linear": 0.0,
        "llama.rope.freq_base": None,
        "tokenizer.ggml.padding_token_id": 9999,
    }
    assert logprobs(rewrite(changes)) == logprobs(rewrite())


def test_a_bias_that_is_absent_is_zero(converted, rewrite):
    tensors = converted[1]
    absent = ("attn_output.bias", "1.attn_k.bias", "ffn_up.bias")
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(absent)}
    zeros = {name: np.zeros_like(tensors[name]) for name in tensors.keys() - kept.keys()}
    found = logprobs(rewrite(tensors=kept))
    assert found == pytest.approx(logprobs(rewrite(tensors=kept | zeros)), abs=0.05)
    assert found != pytest.approx(logprobs(rewrite()), abs=0.05)


def test_the_spellings_of_a_pattern_of_windows(rewrite):
    def with_pattern(pattern):
        key = "llama.attention.sliding_window"
        return logprobs(rewrite({key: 9, f"{key}_pattern": pattern}))

    wanted = with_pattern([True, False, True])
    assert with_pattern([1, 0, 1]) == with_pattern(2) == wanted != with_pattern(None)


def test_sampling_defaults_go_through_gguf(variant, rewrite, tmp_path):
    defaults = {"temperature": 0.5, "top_k": 1, "top_p": 0.75, "min_p": 0.25}
    model = variant(generation_config=defaults | {"repetition_penalty": 1.5})
    written = Contents(gguf_files.quantize(model, tmp_path / "model.gguf", "BF16")).metadata
    names = {"temp": 0.5, "top_k": 1, "top_p": 0.75, "min_p": 0.25, "penalty_repeat": 1.5}
    entries = {f"general.sampling.{name}": value for name, value in names.items()}
    assert {key: value for key, value in written.items() if ".sampling." in key} == entries
    with serve(rewrite(entries)) as server:
        line = "temperature 0.5, top_p 0.75, top_k 1, min_p 0.25, repetition_penalty 1.5"
        assert line in server.log()
        replies = [
            server.complete(PROMPT, max_tokens=8, **fields)["choices"][0]["text"]
            for fields in [{"temperature": 0}, {"temperature": 9, "seed": 1}]
        ]
        assert replies[0] == replies[1]


def test_suppressed_tokens(folder, variant, tmp_path):
    def first_token(server, **fields):
        fields |= {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
        return server.complete(PROMPT, **fields)["choices"][0]["token_ids"][0]

    with serve(folder) as server:
        best = first_token(server)
        second = first_token(server, logit_bias={best: False})
    model = variant(generation_config={"suppress_tokens": [-1, "x", best, best, 2**32 + second]})
    for path in [model, gguf_files.quantize(model, tmp_path / "model.gguf", "F32")]:
        with serve(path) as server:
            assert first_token(server) == second != best
            assert first_token(server, logit_bias={best: 0}) == best


def test_sampling_defaults_in_the_configuration_itself(variant):
    model = variant(config={"top_k": 7})
    (model / "generation_config.json").unlink()
    with serve(model) as server:
        assert "top_k 7," in server.log()


def overwrite(path):
    path.write_bytes(bytes(path.stat().st_size))
    os.utime(path, (0, 0))  # The clock may not have ticked since it was first written.


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 0), "was cut short"),
        (lambda path: os.truncate(path, path.stat().st_size - 2), "was cut short"),
        (overwrite, "was changed"),
    ],
)
def test_a_file_that_changes_under_quantize(folder, tmp_path, damage, message):
    """The template is read after the weights are mapped, and before they are used."""
    model = shutil.copytree(folder, tmp_path / "model")
    template, output = tmp_path / "template", tmp_path / "out.gguf"
    os.mkfifo(template)
    command = [harness.PAGODA, "quantize", model, output, "Q8_0", "--chat-template", template]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        with template.open("w") as pipe:
            damage(model / WEIGHTS)
            pipe.write("{{ messages }}")
        log = process.communicate(timeout=harness.PATIENCE)[1]
    assert process.returncode == 1 and f"{model / WEIGHTS}: {message}" in log
    assert not output.exists()


def test_a_file_that_is_cut_once_it_has_loaded(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    with serve(model, "--no-enable-prefix-caching") as server:
        before = server.complete(PROMPT, temperature=0)["choices"]
        os.truncate(model / WEIGHTS, 0)
        assert server.complete(PROMPT, temperature=0)["choices"] == before
