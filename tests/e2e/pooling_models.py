"""Tiny random encoders, classifiers and decoders that pool, as transformers writes them."""

import copy
import functools
import json

import accuracy  # noqa: F401 (it sets torch up)
import harness
import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizer_families import train_encoder
from tokenizers import Tokenizer

VOCABULARY, HIDDEN, CONTEXT = 1280, 64, 200
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# By model_type: the tokenizer's family, and changes to SIZES.
ENCODERS = {
    "bert": ("bert", {"layer_norm_eps": 0.01}),
    "roberta": (
        "xlm_roberta",
        {
            "max_position_embeddings": CONTEXT + 4,
            "num_attention_heads": 4,
            "hidden_act": "gelu_new",
        },
    ),
    "xlm-roberta": (
        "xlm_roberta",
        {"max_position_embeddings": CONTEXT + 4, "num_attention_heads": 1, "type_vocab_size": 1},
    ),
    "modernbert": (
        "bert",
        {"num_hidden_layers": 4, "local_attention": 16, "cls_token_id": 1, "sep_token_id": 2},
    ),
}
FAMILIES = ENCODERS | {"qwen3": ("bert", {"num_key_value_heads": 1, "head_dim": 16})}
POOLINGS = {
    "CLS": lambda rows: rows[0],
    "MEAN": lambda rows: rows.mean(0),
    "MAX": lambda rows: rows.amax(0),
    "LAST": lambda rows: rows[-1],
}


@functools.cache
def tokenizer_of(family):
    return Tokenizer.from_str(json.dumps(train_encoder(FAMILIES[family][0])))


def random_inputs(lengths=(1, 2, 7, 16, 33, 65, 129, CONTEXT, 5, 5, 90)):
    """Some hold the padding token, after which RoBERTa does not count, but none ends with it."""
    random = np.random.default_rng(1)
    inputs = [random.integers(4, VOCABULARY, length).tolist() for length in lengths]
    for ids in inputs[3::2]:
        ids[len(ids) // 2] = SIZES["pad_token_id"]
    return inputs


def write(folder, family, kind=transformers.AutoModel, **changes):
    """Returns the model. Its biases and norms are far from where they start, so each matters."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family][1] | changes)
    model = kind.from_config(config).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim == 2:
                tensor.normal_(0, 1 if "embed" in name else 1.2 * tensor.shape[1] ** -0.5)
            else:
                tensor.normal_(float(name.endswith("weight")), 0.2)
    model.save_pretrained(folder)
    tokenizer_of(family).save(str(folder / "tokenizer.json"))
    return model


def write_modules(folder, *modules):
    """As sentence-transformers 2 wrote them. A module is its kind, and any config and tensors."""
    listed = []
    for index, (kind, *contents) in enumerate([("Transformer",), *modules]):
        path = f"{index}_{kind}" if index else ""
        listed.append({"idx": index, "path": path, "type": f"sentence_transformers.models.{kind}"})
        if contents:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(contents[0]))
        for tensors in contents[1:]:
            save_file(tensors, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))


def pooling_module(mode, **more):
    modes = ["cls_token", "mean_tokens", "max_tokens", "lasttoken", "weightedmean_tokens"]
    return "Pooling", {f"pooling_mode_{each}": each == mode for each in modes} | more


def run(model, ids, **more):
    tensors = {name: torch.tensor([row]) for name, row in ({"input_ids": ids} | more).items()}
    with torch.no_grad():
        return model(**tensors)


def pooled(model, ids, pooling):
    return POOLINGS[pooling](run(model, ids).last_hidden_state[0].float())


def assert_like(got, model, compute):
    """`compute(model)` gives a list of tensors. The CPU must be within float32's errors of them. A
    GPU may be three times as far as transformers is in bfloat16."""
    wanted = torch.stack(compute(model))
    tolerance = 2e-5 * wanted.abs().max()
    if harness.DEVICE != "cpu":
        rounded = torch.stack(compute(copy.deepcopy(model).bfloat16()))
        tolerance = 3 * (rounded - wanted).abs().max()
    assert np.shape(got) == wanted.shape
    error = (torch.tensor(got) - wanted).abs().max()
    assert error <= tolerance < (wanted - wanted.roll(1, 0)).abs().max() / 3
