"""What is peculiar to the files of Gemma and gpt-oss."""

import dataclasses
import json
import shutil

import accuracy
import checkpoints
import gguf
import gguf_files
import harness
import numpy as np
import pytest
import safetensors.torch
import torch
import windowed_gguf
import windowed_models
from gguf_files import Contents, Format
from hybrid_models import Subject
from test_families import FLAGS
from test_hybrids import SHORT

CASES = {case.family: case for case in windowed_models.CASES}


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("gemma4"), CASES["gemma4_text"])


def serve(path, folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return accuracy.Server(path, *FLAGS, vocabulary=vocabulary)


def test_keys_and_values_in_layers_that_share_theirs_are_passed_over(subject, tmp_path):
    metadata, tensors = windowed_gguf.convert(subject.references[0].config, subject.folder)
    for name in ["attn_k", "attn_v", "attn_k_norm"]:
        tensors[f"blk.3.{name}.weight"] = tensors[f"blk.0.{name}.weight"]
    path = gguf_files.write(tmp_path / "spare.gguf", metadata, tensors)
    assert harness.pagoda("inspect", path, "--device", "cpu").returncode == 0
    tensors["blk.2.attn_sinks.weight"] = np.ones(8, np.float32)
    path = gguf_files.write(tmp_path / "strange.gguf", metadata, tensors)
    assert "attn_sinks.weight has no place" in harness.pagoda("inspect", path).stderr


def test_a_quantised_file_keeps_the_per_layer_projection(subject, tmp_path):
    formats = Contents(gguf_files.quantize(subject.folder, tmp_path / "q.gguf", "Q8_0")).formats()
    assert formats["per_layer_model_proj.weight"] == "BF16"
    assert formats["blk.0.ffn_gate_up_exps.weight"] == "Q8_0"


def test_weights_in_f16_are_not_computed_in_f16(subject, tmp_path):
    path = gguf_files.quantize(subject.folder, tmp_path / "half.gguf", "F16")
    with serve(path, subject.folder) as server:
        assert "activations in float16" not in server.log()
        subject.compare("F16", server.score(SHORT[:1]))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_overrides_of_rope_go_to_the_full_layers(subject, is_wrapped, tmp_path_factory):
    def scores(changes, *flags):
        config = json.loads((subject.folder / "config.json").read_text())
        config["rope_parameters"]["full_attention"] |= changes
        wrapper = {"model_type": "gemma4", "text_config": config}
        model = harness.model_variant(subject.folder, tmp_path_factory.mktemp("model"), config={})
        (model / "config.json").write_text(json.dumps(wrapper if is_wrapped else config))
        with harness.Server(model, *FLAGS, *flags) as server:
            reply = server.complete(list(range(1, 41)), echo=True, logprobs=0, max_tokens=0)
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    overridden = scores({}, "--rope-scaling", '{"factor": 4}', "--rope-theta", 50)
    assert overridden == scores({"factor": 4, "rope_theta": 50}) != scores({})


def in_mxfp4(experts):
    """Of [experts][inputs][outputs]."""
    return gguf.quantize(experts.mT.float().contiguous().numpy(), Format.MXFP4)


def test_gpt_oss_in_mxfp4_as_it_is_published_and_converted(tmp_path):
    def adjust(model):
        windowed_models.adjust_gpt_oss(model)
        for name, tensor in model.state_dict().items():
            if name.endswith("_proj"):
                tensor.copy_(torch.tensor(gguf.dequantize(in_mxfp4(tensor), Format.MXFP4)).mT)

    subject = Subject(
        tmp_path / "plain", dataclasses.replace(CASES["gpt_oss"], adjust_weights=adjust)
    )
    published = shutil.copytree(subject.folder, tmp_path / "published")
    stored = safetensors.torch.load_file(published / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj")]:
        blocks = torch.tensor(in_mxfp4(stored.pop(name))).unflatten(-1, (-1, 17))
        codes = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
        stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
        stored[f"{name}_scales"] = blocks[..., 0].contiguous()
    config = json.loads((published / "config.json").read_text())
    checkpoints.save(published, stored, config | {"quantization_config": checkpoints.GptOss.config})

    metadata, tensors = windowed_gguf.convert(subject.references[0].config, subject.folder)
    for name in [name for name in tensors if name.endswith("_exps.weight")]:
        values = gguf.dequantize(tensors[name][1], Format.BF16)
        tensors[name] = (Format.MXFP4, gguf.quantize(values, Format.MXFP4))
    for path in [published, gguf_files.write(tmp_path / "mxfp4.gguf", metadata, tensors)]:
        with serve(path, subject.folder) as server:
            assert "MXFP4" in server.log()
            runs = server.score(SHORT[:1]) + server.decode(SHORT[:1], 20, temperature=1)
        subject.compare(path.name, runs)
