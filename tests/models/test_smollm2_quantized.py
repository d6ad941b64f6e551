"""SmolLM2-135M-Instruct, as a GGUF file and in FP8."""

import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import accuracy
import gguf_files
import harness
import pytest
import tokenizers
import torch
import transformers
from gguf_files import Contents
from test_fp8 import KV, ON_GPU, WEIGHTS
from test_gguf_accuracy import unpacked_model
from test_real_model import CHATS, PASSAGES

MEAN_ERROR_LIMIT = 0.08 if ON_GPU else 0.12
GIVEN_FILES = os.environ.get("PAGODA_TEST_GGUF_FOLDER")


@pytest.mark.parametrize(
    "path", sorted(Path(GIVEN_FILES).glob("*.gguf")) if GIVEN_FILES else [None], ids=str
)
def test_a_gguf_file_against_its_unpacked_weights(path, real_model, tmp_path):
    path = path or gguf_files.quantize(real_model, tmp_path / "Q4_K_M.gguf", "Q4_K_M")
    tokenizer = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    text = "\n\n".join(PASSAGES)
    with accuracy.Server(
        path, "--kv-cache-tokens", 4096, vocabulary=tokenizer.get_vocab()
    ) as server:
        ids = server.post("/tokenize", {"prompt": text})["tokens"]
        chat = server.post("/tokenize", {"messages": CHATS[1]})["tokens"]
        scored = server.score([ids])
        decoded = server.decode([ids[start : start + 20] for start in range(0, 800, 100)], 32)
    assert ids == tokenizer.encode(text).ids and len(ids) >= 1000
    assert tokenizer.decode(chat).split() == "system Answer in French. user Why? assistant".split()

    exact = unpacked_model(Contents(path), transformers.AutoConfig.from_pretrained(real_model))
    for kind, runs in {"prompt": scored, "decoded": decoded}.items():
        served = torch.cat([run.logprobs for run in runs])
        error = (served - accuracy.rescore(exact, runs))[:, 0].abs().mean()
        print(f"{path.name}, {kind}: {len(served)} tokens, mean error {error:.4f}")
        assert error < MEAN_ERROR_LIMIT


def test_fp8_raises_perplexity_little(real_model):
    encode = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json")).encode
    prompts = [encode("\n\n".join(PASSAGES)).ids]
    if ON_GPU:  # There is time for more text, from Python's own manual.
        texts = [encode(topics[name][:8000]).ids[:1024] for name in sorted(topics)]
        prompts += [text for text in texts if len(text) == 1024][:15]

    def perplexity(*flags):
        with harness.Server(real_model, "--kv-cache-tokens", 20_000, *flags) as server:
            reply = server.complete(prompts, echo=True, max_tokens=0, logprobs=0)
        logprobs = [x for c in reply["choices"] for x in c["logprobs"]["token_logprobs"][1:]]
        return math.exp(-sum(logprobs) / len(logprobs))

    plain, weights, both = perplexity(), perplexity(*WEIGHTS), perplexity(*WEIGHTS, *KV)
    print(
        f"perplexity of {sum(map(len, prompts))} tokens: {plain:.3f} in bf16, "
        f"{weights / plain - 1:+.2%} with FP8 weights, {both / plain - 1:+.2%} with FP8 KV too"
    )
    assert len({plain, weights, both}) == 3
    assert weights <= 1.03 * plain and both <= 1.05 * plain
