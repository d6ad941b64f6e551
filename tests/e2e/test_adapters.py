"""LoRA adapters that PEFT wrote, against PEFT. tests/models/ has them on every family."""

import json
import shutil

import accuracy
import adapters
import harness
import pooling_models
import pytest
import safetensors.torch
import test_checkpoints
import test_families
import torch
from hybrid_models import Subject
from mock_hub import MODEL, MockHub
from test_gguf_accuracy import with_rounding
from test_registry import MODELS

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
SMALL = test_families.Case(config={"num_hidden_layers": 2})


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("base"), SMALL)


@pytest.fixture(scope="module")
def folders(subject, tmp_path_factory):
    return adapters.write_varied(subject.references[0], tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def hub(folders):
    with MockHub(
        {name: (folders["mixed"] / name).read_bytes() for name in [WEIGHTS, CONFIG]}
    ) as hub:
        yield hub


@pytest.fixture(scope="module")
def module_server(subject, folders, hub, tmp_path_factory):
    flags = [*adapters.flags(folders), "--allow-runtime-lora-updating", "--block-size", 16]
    environment = {"HF_HOME": str(tmp_path_factory.mktemp("home")), "HF_ENDPOINT": hub.url}
    environment |= {"HF_HUB_OFFLINE": "0"}
    with accuracy.Server(subject.folder, *flags, environment=environment) as server:
        yield server


def load(server, path, name="new"):
    body = {"lora_name": name, "lora_path": str(path), "load_inplace": True}
    return server.request("POST", "/v1/load_lora_adapter", body)


def edited(folder, copy, config=None, tensors=None):
    """A tensor that is None is left out."""
    shutil.copytree(folder, copy)
    (copy / CONFIG).write_text(
        json.dumps(json.loads((folder / CONFIG).read_text()) | (config or {}))
    )
    stored = safetensors.torch.load_file(folder / WEIGHTS) | (tensors or {})
    safetensors.torch.save_file({k: v for k, v in stored.items() if v is not None}, copy / WEIGHTS)
    return copy


def test_alone_and_mixed_with_the_base(server, subject, folders):
    for name, folder in folders.items():
        models = adapters.references(subject.references, folder)
        adapters.compare(name, adapters.run(server, name), models, subject.references[0])
    adapters.check_mixed(server, "mixed", subject.references, folders)


# One has fused tensors, and the other's GGUF file has its heads in another order.
@pytest.mark.parametrize("family", ["phi3", "qwen3_5_moe_text"])
def test_a_base_whose_tensors_are_arranged_otherwise(family, tmp_path):
    kind, case = MODELS[family]
    adapters.check_family(family, kind(tmp_path / "base", case), tmp_path)


def test_a_quantised_base_with_reordered_inputs(tmp_path):
    plain, published = test_checkpoints.write_checkpoint(tmp_path, "gptq-desc-act")
    exact = accuracy.load(plain, torch.float32)
    folder = adapters.write(exact, tmp_path / "adapter")
    with accuracy.Server(published, *adapters.flags({"a": folder})) as server:
        runs = adapters.run(server, "a")
    comparison = accuracy.Comparison(
        runs, *adapters.references([exact, with_rounding(exact)], folder)
    )
    print(comparison)
    assert comparison.passes()
    assert not comparison.against(exact).within_twice(comparison.bfloat16)


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_a_model_that_pools(family, tmp_path):
    base = pooling_models.write(tmp_path, family)
    pooling_models.write_modules(tmp_path, pooling_models.pooling_module("mean_tokens"))
    layers = [name for name in adapters.linear_layers(base) if name != "pooler.dense"]
    folder = adapters.write(base, tmp_path / "adapter", target_modules=layers)
    inputs = pooling_models.random_inputs()
    with harness.Server(tmp_path, *adapters.flags({"a": folder})) as server:
        for name, model in [("a", *adapters.references([base], folder)), (None, base)]:
            reply = server.post("/v1/embeddings", {"model": name, "input": inputs})
            pooling_models.assert_like(
                [item["embedding"] for item in reply["data"]],
                model.cpu(),
                lambda model: [pooling_models.pooled(model, ids, "MEAN") for ids in inputs],
            )


def test_deterministic_with_one_slot_or_many_and_over_two_devices(subject, folders):
    """With one slot, the adapters take turns in it."""
    names = [None, *folders]
    flags = [*adapters.flags(folders), "--deterministic"]
    with accuracy.Server(subject.folder, *flags) as server:
        alone = [adapters.run(server, name) for name in names]
        others = [adapters.run_together(server, names)]
    for name, runs in zip(folders, alone[1:]):
        adapters.compare(name, runs, adapters.references(subject.references, folders[name]))
    cramped = ["--max-loras", 1, "--max-num-batched-tokens", 11]
    with accuracy.Server(subject.folder, *flags, *cramped) as server:
        others.append(adapters.run_together(server, names))
    for together in others:
        for one, other in zip(sum(alone, []), sum(together, [])):
            assert one.tokens == other.tokens and one.logprobs.equal(other.logprobs)

    device = "cpu,cpu" if harness.DEVICE == "cpu" else "cuda:0,cuda:0"
    with accuracy.Server(subject.folder, *adapters.flags(folders), device=device) as server:
        adapters.check_mixed(server, device, subject.references, folders)


def test_no_cache_hit_crosses_an_adapter_or_a_version(server, subject, folders):
    prompt = accuracy.random_prompts([50], test_families.VOCABULARY, seed=9)

    def cached(name, folder=None):
        reply = server.logprobs(prompt, model=name, max_tokens=3, temperature=0)[0]
        models = adapters.references(subject.references, folder) if folder else subject.references
        adapters.compare(name, [server.read(prompt[0], reply, range(3))], models)
        return server.cached_tokens

    assert [cached(None), cached(None)] == [0, 48]
    for version in [folders["whole"], folders["mixed"], folders["mixed"]]:
        assert load(server, version).status == 200
        assert [cached("new", version), cached("new", version)] == [0, 48]
    assert [cached("whole", folders["whole"]), cached(None)] == [0, 48]


def test_from_the_hub(server, subject, folders, hub):
    for source in [MODEL, MODEL, f"{MODEL}@{hub.commit}"]:
        assert load(server, source).status == 200
    assert hub.downloads() == [CONFIG, WEIGHTS]
    models = adapters.references(subject.references, folders["mixed"])
    adapters.compare("hub", adapters.run(server, "new"), models)
    assert "must follow the @" in load(server, f"{MODEL}@../x").error(400)["message"]
    assert load(server, f"{MODEL}@absent").error(404)


def test_as_it_is_saved_in_bfloat16_with_the_bases_head_beside_it(server, subject, tmp_path):
    saving = {"save_embedding_layers": True}
    base = subject.references[0]
    folder = adapters.write(
        base, tmp_path / "a", saving=saving, target_modules=["lm_head", "o_proj"]
    )
    stored = safetensors.torch.load_file(folder / WEIGHTS)
    copies = [name for name in stored if ".lora_" not in name]
    assert copies
    rounded = edited(folder, tmp_path / "b", tensors={k: v.bfloat16() for k, v in stored.items()})
    assert load(server, rounded).status == 200
    models = adapters.references(subject.references, rounded)
    adapters.compare("head", adapters.run(server, "new"), models, base)
    for name in copies:
        trained = stored[name].clone()
        trained[-1] += 0.01
        refusal = load(server, edited(folder, tmp_path / name, tensors={name: trained})).error(400)
        assert f"tensor {name} would replace the base's" in refusal["message"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora: DoRA is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save: "),
        ({"trainable_token_indices": [1]}, "trainable_token_indices: "),
        ({"lora_bias": True}, "lora_bias: "),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens: "),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication: "),
        ({"init_lora_weights": "olora"}, "init_lora_weights is olora"),
        ({"target_modules": ["embed_tokens"]}, "LoRA on an embedding is not supported"),
        ({"r": 25}, "has a rank of 25, but --max-lora-rank is 24"),
    ],
)
def test_a_variant_is_refused_by_name(options, cause, server, subject, tmp_path):
    folder = adapters.write(subject.references[0], tmp_path, **options)
    assert cause in load(server, folder).error(400)["message"]


def module(name, inputs=8, outputs=8):
    stem = f"base_model.model.model.{name}.lora_"
    return {f"{stem}A.weight": torch.ones(8, inputs), f"{stem}B.weight": torch.ones(outputs, 8)}


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is IA3"),
        ({"r": 4}, {}, "A has a rank of 8 and B of 8, but adapter_config.json says 4"),
        ({"lora_alpha": "16"}, {}, "lora_alpha must be a number"),
        ({"lora_alpha": 1e300}, {}, "has a weight that is not finite"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern: ( is no regular expression"),
        ({"alpha_pattern": {r"(.*)*(.*)*\d\d": 1}}, {}, "too costly to match"),
        ({}, {f"{QUERY}.lora_B.weight": None}, f"{QUERY}.lora_B.weight"),
        ({}, {f"{QUERY}.base_layer.bias": torch.ones(8)}, "a trained bias is not supported"),
        (
            {},
            module("layers.0.self_attn.q_proj"),
            "has 8 inputs and 8 outputs, but the model's has",
        ),
        ({}, module("layers.2.self_attn.q_proj"), "the model has no such linear layer"),
        ({}, module("layers.0.mlp.experts.3.up_proj"), "LoRA on routed experts is not supported"),
        ({}, module("layers.0.mlp.experts"), "LoRA on routed experts is not supported"),
    ],
)
def test_a_bad_adapter_is_refused_with_the_cause(config, tensors, cause, server, folders, tmp_path):
    reply = load(server, edited(folders["whole"], tmp_path / "bad", config, tensors))
    assert cause in reply.json()["error"]["message"]


def test_files_that_are_missing_or_cut_short(server, folders, tmp_path):
    folder = edited(folders["whole"], tmp_path / "bad")
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])
    assert WEIGHTS in load(server, folder).error(400)["message"]
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert "is a pickle" in load(server, folder).error(400)["message"]
    assert CONFIG in load(server, tmp_path).error(404)["message"]


def test_modules_that_change_no_result_are_passed_over(server, folders, tmp_path):
    unreached = {name: 0 * tensor for name, tensor in module("layers.0.other").items()}
    tensors = unreached | module("vision_tower.layers.0.self_attn.q_proj")
    assert load(server, edited(folders["whole"], tmp_path / "a", tensors=tensors)).status == 200
