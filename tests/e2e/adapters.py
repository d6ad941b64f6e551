"""Adapters that PEFT writes for the tiny models, and PEFT's own results with them."""

import copy
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import accuracy
import harness
import hybrid_models
import peft
import test_families
import torch

warnings.filterwarnings("ignore", module="peft")

PROMPTS = accuracy.random_prompts([41, 3], test_families.VOCABULARY, seed=2)
# On the CPU nothing is then rounded, so even one small module that is left out shows.
FLAGS = [*test_families.FLAGS, "--max-lora-rank", 24]
FLAGS += ["--dtype", "float32"] if harness.DEVICE == "cpu" else []
OUTSIDE_THE_TEXT = ("vision", "visual", "projector", "connector")


def linear_layers(model):
    """Those of the text model that PEFT will adapt."""
    is_mamba = model.config.model_type == "nemotron_h"
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and not (is_mamba and name.endswith("out_proj"))
        and not any(word in name for word in OUTSIDE_THE_TEXT)
    ]


def routers(model):
    """Their weights are parameters of no linear layer."""
    layers = {f"{name}.weight" for name in linear_layers(model)}
    names = [name for name, _ in model.named_parameters() if name not in layers]
    return [name for name in names if name.endswith((".gate.weight", ".router.weight"))]


def write(model, folder, seed=0, saving=None, **options):
    """On every linear layer but the head, unless `options` say otherwise."""
    torch.manual_seed(seed)
    targets = [name for name in linear_layers(model) if name != "lm_head"]
    config = peft.LoraConfig(**{"target_modules": targets, "r": 8, "lora_alpha": 12} | options)
    adapted = peft.get_peft_model(copy.deepcopy(model).cpu(), config)
    with torch.no_grad():
        for name, weights in adapted.named_parameters():
            if ".lora_A." not in name and ".lora_B." not in name:
                continue
            if ".experts." in name:  # PEFT may take a shared expert's names for the routed ones'.
                continue
            module = name.split(".lora_")[0].split(".")[-1]
            deviation = weights.shape[-1] ** -0.5
            if ".lora_B." in name:
                # No router may come near a tie, which rounding would break either way.
                deviation *= 0.01 if module in ("gate", "router") else 0.3
            weights.normal_(std=deviation)
            if ".lora_B." in name and module in hybrid_models.HIDDEN_OUTPUTS:
                weights[: hybrid_models.EXPERTS] = 0
    adapted.save_pretrained(folder, **{"save_embedding_layers": False} | (saving or {}))
    return folder


def write_varied(model, folder):
    """One on everything, and one of mixed ranks and scales on every other layer."""
    layers = linear_layers(model)
    some = layers[-2::-2]
    kinds = sorted({name.split(".")[-1] for name in some})
    return {
        "whole": write(
            model,
            folder / "whole",
            target_modules=layers,
            target_parameters=routers(model) or None,
            alpha_pattern={r"(gate|router)\.weight": 30},
        ),
        "mixed": write(
            model,
            folder / "mixed",
            seed=1,
            target_modules=some,
            r=5,
            lora_alpha=3,
            use_rslora=True,
            rank_pattern={kinds[0]: 24, f"^{some[1]}": 1},
            alpha_pattern={kinds[-1]: 1.5, r"0\..*": 4},
        ),
    }


def flags(folders):
    return [*FLAGS, "--lora-modules", *(f"{name}={path}" for name, path in folders.items())]


def references(bases, folder):
    """In the formats of the bases."""
    load = peft.PeftModel.from_pretrained
    return [load(copy.deepcopy(base), folder, autocast_adapter_dtype=False) for base in bases]


def run(server, name, prompts=PROMPTS, count=12, key=None):
    """Scores the prompts, and samples replies to them. With no name, on the base."""
    fields = {"model": name, "key": key, "echo": True, "temperature": 1, "seed": 1}
    replies = server.logprobs(prompts, max_tokens=count, **fields)
    return [server.read(p[:1], r, range(1, len(p) + count)) for p, r in zip(prompts, replies)]


def run_together(server, names, **options):
    with ThreadPoolExecutor(len(names)) as pool:
        return list(pool.map(lambda name: run(server, name, **options), names))


def compare(title, runs, models, base=None):
    """The adapter must show against any `base`."""
    comparison = accuracy.Comparison(runs, *models)
    print(f"{title}, {comparison}")
    assert comparison.passes(), title
    if harness.DEVICE == "cpu":
        assert comparison.ours.mean < comparison.bfloat16.mean / 50, title
    assert base is None or not comparison.against(base).within_twice(comparison.bfloat16), title


def check_mixed(server, title, bases, folders):
    """Each of the adapters, and the base, at once."""
    plain, *others = run_together(server, [None, *folders])
    compare(f"{title}, the base", plain, bases)
    for (name, folder), runs in zip(folders.items(), others):
        compare(f"{title}, {name}", runs, references(bases, folder), bases[0])


def check_family(family, subject, folder):
    """From safetensors, and from the GGUF file that llama.cpp's converter would make."""
    bases = subject.references
    for module in bases[0].modules():
        if hasattr(module, "scalar_embed_scale"):  # It was rounded before the model was widened.
            module.embed_scale.fill_(module.scalar_embed_scale)
    folders = write_varied(bases[0], folder)
    vocabulary = json.loads((subject.folder / "tokenizer.json").read_text())["model"]["vocab"]
    for path in [subject.folder, subject.write_gguf(folder)]:
        with accuracy.Server(path, *flags(folders), vocabulary=vocabulary) as server:
            check_mixed(server, f"{family}, {path.name}", bases, folders)
