"""The families with experts or state, in the other forms that their files take."""

import copy
import dataclasses
import functools
import json

import accuracy
import gguf
import gguf_files
import harness
import hybrid_gguf
import hybrid_models
import latent_models
import pytest
import safetensors.torch
import test_families
import test_fp8
import test_gguf_accuracy
import torch
from gguf_files import Format


def variant(name, **config):
    case = hybrid_models.CASES[name]
    return dataclasses.replace(case, config=case.config | config)


CASES = hybrid_models.CASES | {
    # GGUF gives this family no dense layers.
    "qwen3-moe": variant("qwen3-moe", mlp_only_layers=[]),
    "qwen3-moe-defaults": variant("qwen3-moe", norm_topk_prob=False, decoder_sparse_step=3),
    "granite-4-dense": variant(
        "granite-4", num_local_experts=0, num_experts_per_tok=0, position_embedding_type="rope"
    ),
    "nemotron-h-dense": variant(
        "nemotron-h", layers_block_type=["mlp", "full_attention", "mlp", "linear_attention"]
    ),
    "nemotron-h-latent": variant("nemotron-h", moe_latent_size=64, ssm_state_size=256),
    # Rows of these widths are whole blocks of Q8_0, and a GPU multiplies them as FP8.
    "lfm2-moe": variant("lfm2-moe", intermediate_size=192),
    "kimi-linear": variant("kimi-linear", intermediate_size=192),
}
PROMPTS = accuracy.random_prompts([60], test_families.VOCABULARY, seed=2)
FP8_BLOCK = (32, 128)


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    return functools.cache(
        lambda name: hybrid_models.Subject(tmp_path_factory.mktemp(name), CASES[name])
    )


def run(model, subject, *flags):
    vocabulary = json.loads((subject.folder / "tokenizer.json").read_text())["model"]["vocab"]
    with accuracy.Server(model, *test_families.FLAGS, *flags, vocabulary=vocabulary) as server:
        return server.score(PROMPTS) + server.decode(PROMPTS, 20, temperature=1)


def write_gguf(subject, path, kind, changes=None):
    metadata, tensors = hybrid_gguf.convert(subject.references[0].config, subject.folder, kind)
    return gguf_files.write(path, metadata | (changes or {}), tensors)


def edited_copy(model, edit):
    """`edit` takes a parameter's name and values, and gives new values or None."""
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        values = edit(name, parameter.data.float())
        if values is not None:
            parameter.data.copy_(values)
    return model


def check(title, runs, exact, rounded):
    comparison = accuracy.Comparison(runs, exact, rounded)
    print(f"{title}, {comparison}")
    assert comparison.passes()


def test_quantize_keeps_what_the_converter_cannot(subject_of, tmp_path):
    """Here, dense layers and weights that are not renormalised."""
    subject = subject_of("qwen3-moe-defaults")
    path = gguf_files.quantize(subject.folder, tmp_path / "model.gguf", "BF16")
    subject.compare("qwen3-moe-defaults, by pagoda quantize", run(path, subject))


@pytest.mark.parametrize("name", ["granite-4-dense", "nemotron-h-dense"])
def test_mamba_with_no_experts(name, subject_of, tmp_path):
    subject = subject_of(name)
    subject.compare(name, run(subject.folder, subject))
    path = gguf_files.quantize(subject.folder, tmp_path / "model.gguf", "BF16")
    subject.compare(f"{name}, by pagoda quantize", run(path, subject))


def test_experts_in_a_latent_and_a_state_of_256(subject_of, tmp_path):
    subject = subject_of("nemotron-h-latent")
    runs = run(subject.folder, subject)
    comparison = subject.compare("latent experts", runs)
    shared_alone = hybrid_models.zeroed("fc1_latent_proj.weight")(subject.folder)
    assert not comparison.against(shared_alone).within_twice(comparison.bfloat16)
    ours = gguf_files.quantize(subject.folder, tmp_path / "ours.gguf", "BF16")
    for path in [ours, write_gguf(subject, tmp_path / "theirs.gguf", Format.BF16)]:
        subject.compare(f"latent experts, {path.name}", run(path, subject))


def test_kimi_k2_is_a_deepseek_v3(tmp_path):
    subject = hybrid_models.Subject(tmp_path, latent_models.CASES[0])
    (tmp_path / "kimi").mkdir()
    kimi = harness.model_variant(
        subject.folder, tmp_path / "kimi", config={"model_type": "kimi_k2"}
    )
    subject.compare("kimi_k2", run(kimi, subject))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite-4-dense", {"mamba_n_groups": 2}, "mamba_n_groups is 2, and more than 1"),
        ("granite-4-dense", {"mamba_proj_bias": True}, "mamba_proj_bias is not supported"),
        ("granite-4-dense", {"mamba_d_state": 264}, "keys is 264, but must be"),
        ("granite-4-dense", {"time_step_limit": [0, 100]}, "time_step_limit must be from 0"),
        ("nemotron-h-dense", {"moe_latent_size": 4096}, "moe_latent_size must be at most hidden"),
        ("nemotron-h-dense", {"n_groups": 3}, "8 heads must be a multiple of its 3 groups"),
        ("nemotron-h-dense", {"hybrid_override_pattern": "M*X"}, "pattern[2] must be mamba"),
    ],
)
def test_a_mamba_that_cannot_be_run_is_named(name, changes, message, subject_of, tmp_path):
    model = harness.model_variant(subject_of(name).folder, tmp_path, config=changes)
    result = harness.pagoda("inspect", model, "--device", "cpu")
    assert result.returncode == 1 and message in result.stderr


def test_quantize_gives_hybrids_llama_cpps_mix(subject_of, tmp_path):
    """Few rows here fill a K-quant's block: Q5_0 stands for Q4_K, and Q8_0 for Q6_K."""
    path = gguf_files.quantize(subject_of("kimi-linear").folder, tmp_path / "out.gguf", "Q4_K_M")
    formats = gguf_files.Contents(path).formats()
    expected = {
        "blk.1.ffn_gate_inp.weight": "F32",
        "blk.0.ssm_conv1d_q.weight": "F32",
        "blk.0.attn_k.weight": "Q8_0",  # As in any model with eight experts.
        "blk.0.attn_output.weight": "Q5_K",
        "blk.1.attn_k_b.weight": "Q5_0",
        "blk.1.ffn_down_exps.weight": "Q5_0",
        "blk.2.ffn_down_exps.weight": "Q8_0",
    }
    assert {name: formats[name] for name in expected} == expected


def test_quantize_refuses_heads_that_gguf_cannot_describe(tmp_path):
    test_families.write_model(tmp_path, variant("kimi-linear", linear_num_heads=16))
    result = harness.pagoda("quantize", tmp_path, tmp_path / "out.gguf", "Q8_0")
    assert result.returncode == 1 and "16 delta heads beside 8 attention heads" in result.stderr
    assert not list(tmp_path.glob("*.gguf*"))


def test_stacked_experts_may_be_quantised(subject_of, tmp_path):
    def round_trip(name, values):
        if values.dim() > 1 and "conv.conv" not in name and not name.endswith("gate.weight"):
            packed = gguf.quantize(values.cpu().numpy(), Format.Q8_0)
            return torch.tensor(gguf.dequantize(packed, Format.Q8_0))
        return None

    subject = subject_of("lfm2-moe")
    runs = run(write_gguf(subject, tmp_path / "model.gguf", Format.Q8_0), subject)
    exact = edited_copy(subject.references[0], round_trip)
    check("lfm2-moe in Q8_0", runs, exact, test_gguf_accuracy.with_rounding(exact))


@pytest.mark.parametrize("name", ["mixtral", "lfm2-moe", "kimi-linear"])
def test_the_layout_that_transformers_has_in_memory_agrees(name, subject_of, tmp_path):
    case = dataclasses.replace(CASES[name], rewrite_config=None)
    test_families.write_model(tmp_path, case, save_original_format=False)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert any(key.endswith("experts.gate_up_proj") for key in stored)
    subject = subject_of(name)
    subject.compare(f"{name}, stacked", run(tmp_path, subject))
    from_stacked = gguf_files.quantize(tmp_path, tmp_path / "stacked.gguf", "Q8_0")
    from_apart = gguf_files.quantize(subject.folder, tmp_path / "apart.gguf", "Q8_0")
    assert from_stacked.read_bytes() == from_apart.read_bytes()


def fp8_blocks(values):
    """Codes, a scale for each block of the last two dimensions, and what the two stand for."""
    rows, columns = values.shape[-2:]
    largest = torch.nn.functional.max_pool2d(
        values.abs().reshape(-1, rows, columns), FP8_BLOCK, ceil_mode=True
    )
    # Powers of two, so that bf16 holds the products.
    scales = (largest.clamp(min=1e-9) / 448).log2().ceil().exp2()
    scales = scales.reshape(*values.shape[:-2], *scales.shape[-2:])
    spread = scales.repeat_interleave(FP8_BLOCK[0], -2).repeat_interleave(FP8_BLOCK[1], -1)
    codes = test_fp8.codes_of(values / spread[..., :rows, :columns])
    return codes, scales, codes.float() * spread[..., :rows, :columns]


@pytest.mark.parametrize(
    ("name", "is_stacked"), [("kimi-linear", False), ("qwen3-moe-defaults", True)]
)
def test_experts_may_be_published_in_fp8(name, is_stacked, subject_of, tmp_path):
    def is_fp8(key):
        return ".experts." in key or "kv_b_proj" in key

    test_families.write_model(tmp_path, CASES[name], save_original_format=not is_stacked)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for key in list(filter(is_fp8, stored)):
        stored[key], stored[f"{key}_scale_inv"], _ = fp8_blocks(stored[key].float())
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": FP8_BLOCK}
    (tmp_path / "config.json").write_text(json.dumps(config))

    subject = subject_of(name)
    references = [
        edited_copy(model, lambda key, values: fp8_blocks(values)[2] if is_fp8(key) else None)
        for model in subject.references
    ]
    check(f"{name} in FP8 blocks", run(tmp_path, subject), *references)


@pytest.mark.parametrize("name", ["lfm2-moe", "kimi-linear"])
def test_weights_may_be_rounded_to_fp8_as_they_load(name, subject_of):
    def is_rounded(key):
        small = ("gate.weight", "a_proj.weight", "b_proj.weight")
        return ".layers." in key and not key.endswith(small)

    def round_matrix(key, values):
        is_matrix = values.dim() == 2 or ".experts." in key
        return test_fp8.round_rows(values) if is_matrix and is_rounded(key) else None

    subject = subject_of(name)
    references = [edited_copy(model, round_matrix) for model in subject.references]
    for model in references if test_fp8.ROUNDS_INPUTS else []:
        for key, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and is_rounded(f"{key}.weight"):
                module.register_forward_pre_hook(lambda _, given: test_fp8.round_rows(given[0]))
    check(f"{name} in FP8", run(subject.folder, subject, *test_fp8.WEIGHTS), *references)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("kimi-linear", "kimi-linear.attention.q_lora_rank", 64, "is not supported"),
        ("kimi-linear", "kimi-linear.expert_group_count", 2, "is 2, and more than 1 is not"),
        ("kimi-linear", "kimi-linear.attention.key_length_mla", 16, "must be greater"),
        ("lfm2", "lfm2.attention.head_count_kv", [1, 2, 0], "must list the layers"),
        ("lfm2", "lfm2.attention.head_count_kv", 2, "must list the layers"),
        ("lfm2", "lfm2.attention.sliding_window", 8, "other than 0 is not supported"),
        ("lfm2", "lfm2.shortconv.l_cache", 5, "is 5, and more than 4 is not supported"),
        ("lfm2-moe", "lfm2moe.expert_gating_func", 1, "other than 2 is not supported"),
    ],
)
def test_a_gguf_entry_that_cannot_be_run_is_named(name, key, value, message, subject_of, tmp_path):
    path = write_gguf(subject_of(name), tmp_path / "model.gguf", Format.F16, {key: value})
    result = harness.pagoda("inspect", path, "--device", "cpu")
    assert result.returncode == 1 and f"{key} {message}" in result.stderr


def test_nemotrons_older_names_are_obeyed(subject_of, tmp_path):
    older = {"mamba_n_groups": 2, "n_groups": 8, "mamba_d_conv": 4, "conv_kernel": 2}
    model = harness.model_variant(subject_of("nemotron-h").folder, tmp_path, config=older)
    assert "in 2 groups" in harness.pagoda("inspect", model, "--device", "cpu").stdout


def test_inspect_describes_them(subject_of):
    folder = subject_of("kimi-linear").folder
    flags = ["--device", harness.DEVICE, "--kv-cache-dtype", "bfloat16", *test_families.FLAGS]
    lines = harness.pagoda("inspect", folder, *flags).stdout.splitlines()
    report = {line[:18].strip(): line[18:] for line in lines}
    assert (report["latent"], report["delta"]) == ("1", "2")
    assert report["experts"] == "8 of width 160 in 2 layers: 3 chosen, 1 shared"
    assert report["KV cache"] == f"bfloat16, {2 * (128 + 16)} bytes a token"
    assert report["state"] == f"{2 * 4 * (8 * 32 * 32 + 3 * 3 * 8 * 32)} bytes a sequence"
