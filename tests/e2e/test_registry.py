"""Every family in the registry against transformers: in each kind of file, and in every way that a
sequence can be computed."""

import functools
import json
import shutil
import subprocess

import accuracy
import gguf_files
import harness
import hybrid_gguf
import hybrid_models
import image_gguf
import image_models
import latent_models
import numpy as np
import pooling_models
import pytest
import test_context_shift
import test_families
import test_hybrid_files
import torch
import transformers
import windowed_gguf
import windowed_models
from gguf_files import Contents, Format
from hybrid_models import Subject
from shifting import Shifting
from test_hybrids import CRAMPED, LONG, SHORT, run_in_every_way


class Dense(Subject):
    def write_gguf(self, place):
        parts = gguf_files.convert(self.references[0], self.folder)
        return gguf_files.write(place / "theirs.gguf", *parts)

    def check_metadata(self, ours, theirs):
        """What `pagoda quantize` writes says all that the package's file does."""
        assert {key: ours.metadata.get(key) for key in theirs.metadata} == theirs.metadata
        assert ours.formats() == theirs.formats()


class Hybrid(Subject):
    def write_gguf(self, place):
        parts = hybrid_gguf.convert(self.references[0].config, self.folder, Format.BF16)
        return gguf_files.write(place / "theirs.gguf", *parts)


class Windowed(Subject):
    def write_gguf(self, place):
        parts = windowed_gguf.convert(self.references[0].config, self.folder)
        return gguf_files.write(place / "theirs.gguf", *parts)


class Multimodal(Subject):
    """Its text alone. test_image_accuracy.py shows it pictures."""

    def __init__(self, folder, family):
        self.folder, self.family = image_models.write(family, folder), family
        load = transformers.AutoModelForImageTextToText.from_pretrained
        kinds = [torch.float32, torch.bfloat16]
        self.references = [load(folder, dtype=kind).to(harness.TORCH_DEVICE) for kind in kinds]

    def write_gguf(self, place):
        return image_gguf.write(self.family, self.references[0], self.folder, place)


MODELS = {
    **{
        case.family: (Dense, case)
        for name, case in test_families.CASES.items()
        if name in test_families.IN_REGISTRY_TEST
    },
    **{case.family: (Hybrid, case) for case in hybrid_models.CASES.values()},
    **{case.family: (Hybrid, case) for case in latent_models.CASES},
    **{case.family: (Windowed, case) for case in windowed_models.CASES},
    "idefics3": (Multimodal, image_models.smolvlm("idefics3", 8, 32, 2, 64)),
    "smolvlm": (Multimodal, image_models.smolvlm("smolvlm", 8, 32, 2, 64)),
    "lfm2_vl": (Multimodal, image_models.lfm2_vl({})),
    "qwen3_vl": (Multimodal, image_models.qwen3_vl(4, 16)),
    "qwen3_vl_moe": (Multimodal, image_models.qwen3_vl_moe(4, 16)),
}
# Their text models are above, and test_image_accuracy.py shows them pictures.
WRAPPERS = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
WRAPPERS |= {name: f"{name}_text" for name in ["gemma3", "gemma4", "gemma4_unified"]}
# The registry does not list it, so it is served as the text model inside it.
OTHER_WRAPPERS = {"mistral3": "ministral3"}
# For a family whose model above is not one that llama.cpp's converter takes.
CONVERTIBLE = {"qwen3_moe": (Hybrid, test_hybrid_files.CASES["qwen3-moe"])}


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    @functools.cache
    def make(family, is_other):
        kind, case = (CONVERTIBLE if is_other else MODELS)[family]
        return kind(tmp_path_factory.mktemp(family), case)

    return lambda family, convertible=False: make(family, convertible and family in CONVERTIBLE)


def test_every_family_has_a_model():
    listed = subprocess.check_output([harness.BUILD / "driver-families"], text=True).split()
    # transformers has no head for these outside their wrappers.
    inner = ["qwen3_vl_text", "qwen3_vl_moe_text", "glm4v_moe_text"]
    assert sorted(listed) == sorted([*MODELS, *pooling_models.ENCODERS, *WRAPPERS, *inner])


@pytest.mark.parametrize("family", MODELS)
def test_safetensors_in_chunks_from_the_cache_and_preempted(family, subject_of):
    subject = subject_of(family)
    switches = getattr(MODELS[family][1], "without", {})
    lacking = {feature: load(subject.folder) for feature, load in switches.items()}
    for way, runs in run_in_every_way(subject.folder).items():
        comparison = subject.compare(f"{family}, {way}", runs)
        for feature, model in lacking.items():
            errors = comparison.against(model)
            print(f"  without {feature}: error {errors}")
            assert not errors.within_twice(comparison.bfloat16), f"{way}: blind to {feature}"


@pytest.mark.parametrize("family", WRAPPERS | OTHER_WRAPPERS)
def test_a_wrapper_as_it_is_published(family, subject_of, tmp_path):
    """Beside an encoder and an MTP head, and with its experts stacked."""
    subject = subject_of((WRAPPERS | OTHER_WRAPPERS)[family])
    text = subject.references[1]
    encoder = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    encoder |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=encoder
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.mtp = torch.nn.Linear(8, 8)
    model.save_pretrained(tmp_path, save_original_format=False)
    for file in subject.folder.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    with accuracy.Server(tmp_path, *test_families.FLAGS) as server:
        subject.compare(family, server.score(SHORT[:1]))


@pytest.mark.parametrize("family", MODELS)
def test_primitives_alone(family, subject_of):
    subject = subject_of(family)
    with accuracy.Server(
        subject.folder, "--disable-fusion", "--max-num-seqs", 4, *CRAMPED
    ) as server:
        runs = server.score([LONG]) + server.decode(SHORT, 20, temperature=1)
    subject.compare(f"{family}, with no fusion", runs)


@pytest.mark.parametrize("family", MODELS)
def test_a_shift(family, subject_of):
    subject = subject_of(family)
    with accuracy.Server(subject.folder, *test_context_shift.FLAGS, "--max-num-seqs", 4) as server:
        runs = server.decode([LONG[: test_context_shift.CONTEXT]], 20, temperature=1)
    comparison = accuracy.Comparison(runs, *map(Shifting, subject.references))
    print(f"{family}, shifted, {comparison}")
    assert comparison.passes()
    # The shift must show, unless no layer's window reached the tokens that it dropped.
    unshifted = comparison.against(subject.references[0])
    assert unshifted.within_twice(comparison.bfloat16) == (family == "mistral")


@pytest.mark.parametrize("family", MODELS)
def test_the_converters_gguf_and_that_of_quantize(family, subject_of, tmp_path):
    subject = subject_of(family, convertible=True)
    vocabulary = json.loads((subject.folder / "tokenizer.json").read_text())["model"]["vocab"]
    theirs = subject.write_gguf(tmp_path)
    ours = gguf_files.quantize(subject.folder, tmp_path / "ours.gguf", "BF16")
    again = gguf_files.quantize(theirs, tmp_path / "again.gguf", "BF16")
    for path in [theirs, ours]:
        with accuracy.Server(path, *test_families.FLAGS, vocabulary=vocabulary) as server:
            runs = server.score(SHORT[:1]) + server.decode(SHORT[:1], 20, temperature=1)
        subject.compare(f"{family}, {path.name}", runs)

    expected, *written = map(Contents, [theirs, ours, again])
    if isinstance(subject, Dense):
        subject.check_metadata(written[0], expected)
    expected.tensors = {key: kept for key, kept in expected.tensors.items() if ".nextn." not in key}
    for contents in written:
        assert contents.tensors.keys() == expected.tensors.keys()
        for key in expected.tensors:
            values, wanted = contents.unpack(key), expected.unpack(key)
            # A file's readers take absent dimensions to be 1.
            assert values.shape == wanted.shape[-values.ndim :], key
            np.testing.assert_allclose(values.ravel(), wanted.ravel(), rtol=1e-6, err_msg=key)


def test_the_text_of_glm_4_5v(subject_of, tmp_path):
    text = subject_of("glm4_moe")
    fields = text.references[0].config.to_dict() | {"model_type": "glm4v_moe_text"}
    del fields["use_qk_norm"]
    fields["rope_parameters"]["mrope_section"] = [
        fields["head_dim"] // 8,
        *[fields["head_dim"] // 16] * 2,
    ]
    encoder = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16}
    config = transformers.Glm4vMoeConfig(
        text_config=fields, vision_config=encoder | {"num_heads": 2}
    )
    model = transformers.Glm4vMoeForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.references[0].model.state_dict(), strict=False)
    model.lm_head.load_state_dict(text.references[0].lm_head.state_dict())
    model.save_pretrained(tmp_path)
    for file in text.folder.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    references = [
        type(model).from_pretrained(tmp_path, dtype=kind).to(harness.TORCH_DEVICE)
        for kind in [torch.float32, torch.bfloat16]
    ]
    with accuracy.Server(tmp_path, *test_families.FLAGS) as server:
        comparison = accuracy.Comparison(server.score(SHORT[:1]), *references)
    assert comparison.passes(), str(comparison)
