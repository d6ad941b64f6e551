"""Real embedders and a real reranker against sentence-transformers, and tiny ones that it saves."""

import harness
import numpy as np
import pooling_models
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizer_families import CODE, PROSE

QUERY = "When does the ferry leave?"
TEXTS = [QUERY, "", "a", *PROSE, *CODE, " ".join(PROSE * 8)]
DOCUMENTS = [
    "The ferry leaves at noon, and again at six.",
    "Ferries to the island are often late in winter.",
    "The train leaves from platform four.",
    "A ferry is a boat that carries people across water.",
    "Cats sleep for most of the day.",
    "Le ferry part à midi.",
    "The timetable hangs beside the harbour office. " * 80,
]
CUT = {"truncate_prompt_tokens": -1}


def embed(server, texts, **fields):
    reply = server.post("/v1/embeddings", {"input": texts, **CUT, **fields})
    return np.array([item["embedding"] for item in reply["data"]])


def assert_alike(ours, theirs):
    lengths = [np.linalg.norm(vectors, axis=1) for vectors in (ours, theirs)]
    least = ((ours * theirs).sum(1) / lengths[0] / lengths[1]).min()
    print(f"the least cosine is {least:.7f}")
    assert least >= 0.999
    assert lengths[0] == pytest.approx(lengths[1], rel=0.01)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "google-bert/bert-base-uncased",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_an_embedder(name):
    # The last two have no modules, and sentence-transformers then takes the mean.
    is_bare = "base" in name
    flags = ["--pooler-config", '{"pooling_type": "MEAN", "use_activation": false}'] * is_bare
    with harness.Server(name, *flags) as server:
        ours = embed(server, TEXTS)
    assert_alike(ours, SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=1))


def test_a_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with harness.Server(name) as server:
        body = {"query": QUERY, "documents": DOCUMENTS, **CUT}
        results = server.post("/v1/rerank", body)["results"]
    theirs = CrossEncoder(name, device="cpu").rank(QUERY, DOCUMENTS, batch_size=1)
    assert [r["index"] for r in results] == [r["corpus_id"] for r in theirs]
    scores = [r["relevance_score"] for r in results]
    assert scores == pytest.approx([r["score"] for r in theirs], abs=0.03)


def write_tiny(folder, family, *kind, **changes):
    pooling_models.write(folder, family, *kind, **changes)
    file = str(folder / "tokenizer.json")
    named = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<|turn|>"}
    transformers.PreTrainedTokenizerFast(tokenizer_file=file, **named).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("family", "mode"), [("modernbert", "max"), ("qwen3", "lasttoken")])
def test_an_embedder_that_it_saves_today(family, mode, tmp_path):
    stack = [
        modules.Transformer(write_tiny(tmp_path / "plain", family), max_seq_length=60),
        modules.Pooling(pooling_models.HIDDEN, mode, include_prompt=False),
        modules.Dense(pooling_models.HIDDEN, 24, activation_function=torch.nn.GELU()),
        modules.LayerNorm(24),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=stack, prompts={"query": "ask this: "}, device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with harness.Server(tmp_path / "saved") as server:
        assert_alike(embed(server, TEXTS), model.encode(TEXTS, batch_size=1))
        assert_alike(
            embed(server, TEXTS, input_type="query"), model.encode_query(TEXTS, batch_size=1)
        )


def test_a_reranker_that_it_saves_today(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    plain = write_tiny(tmp_path / "plain", "modernbert", kind, num_labels=1)
    model = CrossEncoder(plain, max_length=60, activation_fn=torch.nn.Identity(), device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with harness.Server(tmp_path / "saved") as server:
        data = server.post("/v1/score", {"queries": QUERY, "documents": DOCUMENTS, **CUT})["data"]
    theirs = model.predict([(QUERY, document) for document in DOCUMENTS], batch_size=1)
    assert [item["score"] for item in data] == pytest.approx(theirs.tolist(), abs=0.03)
