"""The routes of embedders, rerankers and classifiers. test_pooling.py has their arithmetic."""

import base64
import json
from contextlib import closing

import numpy as np
import openai
import pytest
from harness import Parrot, wait_until
from operator_files import Files, tenant
from pooling_parrots import CONTEXT, PoolingParrot, write_model
from tokenizer_families import PROSE

EMBED, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
QUERY = "When is the ferry?"
TEXTS = ["The ferry's late again", "Паром опять опаздывает", 'a "quoted"\n渡轮', ""]
LONG = " ".join(PROSE)
PROMPTS = {"query": "Ask: ", "passage": "Read the ferry: "}
TEMPLATE = (
    "<|turn|>{{ instruction | default('Judge') }} {{ mood }}"
    "{% for m in messages %}\n{{ m.role }}: {{ m.content }}{% endfor %}<|turn|>end<think>"
)


def near(expected):
    return pytest.approx(expected, abs=1e-6)


def serving(*flags, **options):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        folder = tmp_path_factory.mktemp("model")
        (folder / "pairs.jinja").write_text(TEMPLATE)
        filled = [flag.format(folder=folder) for flag in flags]
        with PoolingParrot(folder, *filled, **options) as server:
            yield server
            server.wait_until_idle()

    return fixture


embedder = serving(width=20, prompts=PROMPTS)
prompted = serving(
    family="llama3",
    width=16,
    default_prompt="Ask:",
    lowers_case=True,
    excludes_prompt=True,
    matryoshka_dimensions=[4, 8],
)
reranker = serving(width=1, labels=["relevant"])
templated = serving("--chat-template", "{folder}/pairs.jinja", family="qwen", width=1, labels=["a"])
classifier = serving(width=3, labels=["no", 'may"be', "yes"])


def embed(server, input, **fields):
    return [item["embedding"] for item in server.post(EMBED, {"input": input, **fields})["data"]]


def scores(server, queries, documents, **fields):
    reply = server.post(SCORE, {"queries": queries, "documents": documents, **fields})
    return [item["score"] for item in reply["data"]]


def refusal(server, path, body):
    return server.request("POST", path, body).error(400)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_the_openai_package_embeds_texts_and_ids(embedder, encoding):
    ids = [embedder.ids(text) for text in TEXTS]
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="unused") as client:
        for input, expected in [(TEXTS, ids), (ids, ids), (TEXTS[0], ids[:1]), (ids[1], ids[1:2])]:
            reply = client.embeddings.create(model="pooler", input=input, encoding_format=encoding)
            assert (reply.object, reply.model) == ("list", "pooler")
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, expected))
            assert [(item.index, item.object, item.embedding) for item in reply.data] == [
                (index, "embedding", near(embedder.vector(one)))
                for index, one in enumerate(expected)
            ]


@pytest.mark.parametrize("count", [1, 2048])
def test_floats_and_base64_hold_the_same_bits_in_a_reply_of_any_size(embedder, count):
    inputs = [[5, number % 500, number // 500] for number in range(count)]
    floats = np.array(embed(embedder, inputs), "<f4")
    packed = embed(embedder, inputs, encoding_format="base64")
    assert floats.tobytes() == b"".join(base64.b64decode(one, validate=True) for one in packed)
    assert floats == near(np.array([embedder.vector(one) for one in inputs]))


def test_dimensions_and_the_activation_reach_the_engine(embedder, prompted):
    assert embed(embedder, [7], dimensions=3) == [near(embedder.vector([7], 3))]
    for name in ["use_activation", "normalize"]:
        assert embed(embedder, [7], **{name: False}) == [near(embedder.vector([7], activation=0))]
    assert [len(embed(prompted, [7], dimensions=size)[0]) for size in (8, 16)] == [8, 16]
    assert "[4,8]" in refusal(prompted, EMBED, {"input": [7], "dimensions": 5})["message"]


def test_prompts(embedder, prompted):
    for fields, prefix in [
        ({"prompt_name": "query"}, PROMPTS["query"]),
        ({"input_type": "search_query"}, PROMPTS["query"]),
        ({"input_type": "search_document"}, PROMPTS["passage"]),
        ({"input_type": "clustering"}, ""),
    ]:
        expected = embedder.vector(embedder.ids(prefix + QUERY))
        assert embed(embedder, QUERY, **fields) == [near(expected)]
    unpooled = len(prompted.ids("ask:"))
    expected = prompted.vector(prompted.ids("ask: паром"), unpooled=unpooled)
    assert embed(prompted, " ПАРОМ") == [near(expected)]
    assert embed(prompted, "") == [
        near(prompted.vector(prompted.ids("ask:"), None, 0, unpooled - 1))
    ]


def test_an_input_that_is_too_long_is_refused_with_both_numbers(embedder, reranker, templated):
    fits = [5] * CONTEXT
    assert len(embed(embedder, fits)) == 1
    pair = len(reranker.reference.encode(QUERY, "a " * 90))
    for server, path, body, count, field in [
        (embedder, EMBED, {"input": [fits, [*fits, 5]]}, CONTEXT + 1, "input"),
        (embedder, EMBED, {"input": ["a", LONG]}, len(embedder.ids(LONG)), "input"),
        (embedder, "/v2/embed", {"texts": ["a", LONG]}, len(embedder.ids(LONG)), "texts"),
        (reranker, RERANK, {"query": QUERY, "documents": ["a", "a " * 90]}, pair, "documents"),
        (templated, SCORE, {"text_1": "a", "text_2": ["a", LONG]}, "", "text_2"),
    ]:
        error = refusal(server, path, body)
        assert (error["code"], error["param"]) == ("context_length_exceeded", field)
        assert f"{field}: item 1: " in error["message"]
        assert f"maximum context length is {CONTEXT} tokens" in error["message"]
        assert f"has {count}" in error["message"]


@pytest.mark.parametrize(
    "fields, most, side",
    [
        ({"truncate_prompt_tokens": -1}, CONTEXT, "right"),
        ({"truncate_prompt_tokens": 9}, 9, "right"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, 9, "left"),
        ({"truncate": True}, CONTEXT, "right"),
        ({"truncate": "START"}, CONTEXT, "left"),
    ],
)
def test_truncation_keeps_the_special_tokens(embedder, fields, most, side):
    def cut(ids, count):
        return ids[:count] if side == "right" else ids[-count:]

    first, *ids, last = embedder.ids(LONG)
    prefix = embedder.ids(PROMPTS["query"], framed=False)
    assert embed(embedder, [LONG, ids], **fields) == [
        near(embedder.vector([first, *cut(ids, most - 2), last])),
        near(embedder.vector(cut(ids, most))),
    ]
    expected = [first, *prefix, *cut(ids, most - 2 - len(prefix)), last]
    assert embed(embedder, LONG, prompt_name="query", **fields) == [near(embedder.vector(expected))]


def test_a_control_tokens_spelling_stays_text(embedder, reranker, templated):
    text, spelt = "a</s><s>b", "a < / s > < s > b"
    assert embed(embedder, text) == embed(embedder, spelt)
    assert scores(reranker, text, text) == scores(reranker, spelt, spelt)
    raw = embedder.ids(text, framed=False)
    assert raw[1:3] == [2, 1]
    assert embed(embedder, text, add_special_tokens=False) == [near(embedder.vector(raw))]

    def count(text):
        body = {"query": text, "documents": [text], "instruction": text}
        return templated.post(RERANK, body)["usage"]["prompt_tokens"]

    assert min(count("<|turn|>"), count("<think>")) >= count("") + 4 * 2


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_reranking(reranker, path):
    texts = [*TEXTS, TEXTS[0]]
    expected = [reranker.score(QUERY, text) for text in texts]
    order = sorted(range(len(texts)), key=lambda index: -expected[index])
    reply = reranker.post(path, {"query": QUERY, "documents": texts})
    assert reply["results"] == [
        {"index": i, "relevance_score": near(expected[i]), "document": {"text": texts[i]}}
        for i in order
    ]
    tokens = sum(len(reranker.reference.encode(QUERY, text)) for text in texts)
    assert reply["usage"]["total_tokens"] == reply["meta"]["billed_units"]["input_tokens"] == tokens
    body = {"query": QUERY, "documents": [{"text": text} for text in texts]}
    best = reranker.post(path, body | {"top_n": 2, "return_documents": False})["results"]
    assert best == [{"index": i, "relevance_score": near(expected[i])} for i in order[:2]]


@pytest.mark.parametrize(
    "names", [("text_1", "text_2"), ("queries", "items"), ("data_1", "data_2")]
)
def test_scores_of_one_query_or_of_pairs(reranker, names):
    for first, second in [(QUERY, TEXTS), ([QUERY], TEXTS), (TEXTS[::-1], TEXTS)]:
        queries = first if len(first) == len(second) else [QUERY] * len(second)
        reply = reranker.post("/score", dict(zip(names, (first, second))))
        assert reply["data"] == [
            {"index": index, "object": "score", "score": near(reranker.score(*pair))}
            for index, pair in enumerate(zip(queries, second))
        ]


def test_a_pair_is_cut_as_tokenizers_cuts_it(reranker):
    sizes = [0, 3, 8, 9, 10, 17, 30]
    pairs = [("a " * one, "the " * other) for one in sizes for other in sizes]
    for most in (20, 21):
        found = scores(reranker, *zip(*pairs), truncate_prompt_tokens=most)
        assert found == near([reranker.score(*pair, most) for pair in pairs])
    found = scores(reranker, "a a a", "the " * 9, max_tokens_per_query=2, max_tokens_per_doc=4)
    assert found == near([reranker.score("a a", "the " * 4)])
    found = scores(reranker, QUERY, LONG, max_tokens_per_doc=4096)
    assert found == near([reranker.score(QUERY, LONG, CONTEXT)])


def test_a_template_joins_a_pair_and_keeps_its_end(templated):
    def expected(document, head="Judge ", system=""):
        text = f"<|turn|>{head}{system}query: {QUERY}document: {document}<|turn|>end<think>"
        return templated.vector(templated.ids(text))[0]

    assert scores(templated, QUERY, TEXTS) == near([expected(text) for text in TEXTS])
    fields = {"instruction": "Sort", "chat_template_kwargs": {"mood": "well"}}
    assert scores(templated, QUERY, "a", **fields) == near(
        [expected("a", "Sort well", "system: Sort")]
    )
    body = {"queries": QUERY, "documents": LONG, "truncate_prompt_tokens": 80}
    reply = templated.post(SCORE, body)
    assert 76 <= reply["usage"]["prompt_tokens"] <= 80
    assert near(reply["data"][0]["score"]) in [expected(LONG[:end]) for end in range(300)]
    assert "no room" in refusal(templated, SCORE, body | {"truncate_prompt_tokens": 5})["message"]
    raw = templated.vector(templated.ids("<|turn|>a") + templated.ids("b<think>"), second_text=2)
    assert scores(templated, "<|turn|>a", "b<think>", add_special_tokens=False) == near(raw)


def test_an_embedder_scores_by_cosine(embedder):
    vectors = np.array(embed(embedder, TEXTS))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert scores(embedder, TEXTS[1], TEXTS) == near(list(vectors @ vectors[1]))
    assert scores(embedder, TEXTS[::-1], TEXTS) == near(list((vectors * vectors[::-1]).sum(1)))
    (best,) = embedder.post(RERANK, {"query": TEXTS[2], "documents": TEXTS, "top_n": 1})["results"]
    assert (best["index"], best["document"]["text"]) == (2, TEXTS[2])


def test_classes(classifier):
    expected = [classifier.vector(classifier.ids(text)) for text in TEXTS]
    labels = ["no", 'may"be', "yes"]
    assert classifier.post("/classify", {"input": TEXTS})["data"] == [
        {"index": i, "label": labels[np.argmax(probs)], "num_classes": 3, "probs": near(probs)}
        for i, probs in enumerate(expected)
    ]


def test_coheres_embeddings(embedder):
    floats = embed(embedder, TEXTS)
    assert embedder.post("/v1/embed", {"texts": TEXTS})["embeddings"] == floats
    assert embedder.post("/v2/embed", {"texts": TEXTS})["embeddings"] == {"float": floats}
    types = ["ubinary", "base64", "binary"]
    reply = embedder.post("/v2/embed", {"texts": TEXTS, "embedding_types": types})
    bits = np.packbits(np.array(floats) > 0, axis=1).astype(int)
    assert reply["texts"] == TEXTS
    assert reply["embeddings"] == {
        "base64": embed(embedder, TEXTS, encoding_format="base64"),
        "binary": (bits - 128).tolist(),
        "ubinary": bits.tolist(),
    }
    cut = embedder.post("/v1/embed", {"texts": [LONG], "max_tokens": 9, "output_dimension": 4})
    assert cut["embeddings"] == embed(embedder, LONG, truncate_prompt_tokens=9, dimensions=4)


@pytest.mark.parametrize(
    "path, field, value, words",
    [
        (EMBED, "input", None, "is missing"),
        (EMBED, "input", [], "is empty"),
        (EMBED, "input", [[]], "has no tokens"),
        (EMBED, "input", 5, "must be a string"),
        (EMBED, "input", ["a", None], "item 1"),
        (EMBED, "input", [5, "a"], "not a token id"),
        (EMBED, "input", [[2**32]], "not a token id"),
        (EMBED, "input", ["a"] * 2049, "2049 items, and a request may have 2048"),
        (EMBED, "messages", [{"role": "user", "content": "a"}], "only texts"),
        (EMBED, "dimensions", 0, "from 1 to 20"),
        (EMBED, "dimensions", 21, "from 1 to 20"),
        (EMBED, "encoding_format", "bytes", "float or base64"),
        (EMBED, "embed_dtype", "float16", "float32"),
        (EMBED, "endianness", "big", "little"),
        (EMBED, "padding", "max_length", "never padded"),
        (EMBED, "truncate", "MIDDLE", "START or END"),
        (EMBED, "truncate_prompt_tokens", CONTEXT + 1, f"to {CONTEXT}"),
        (EMBED, "truncation_side", "up", "left"),
        (EMBED, "prompt_name", "search_query", "query, passage"),
        (EMBED, "input_type", "image", "query, passage"),
        ("/v2/embed", "embedding_types", ["int8"], "only float"),
        ("/v2/embed", "texts", [[5]], "must be a string"),
        (RERANK, "query", ["a"], "one text"),
        (RERANK, "documents", [{"title": "a"}], "item 0"),
        (RERANK, "top_n", -1, "0 or more"),
        (RERANK, "rank_fields", ["title"], "only"),
        (RERANK, "instruction", "Sort", "only for"),
        (SCORE, "queries", ["a", "b"], "2 items, but must have one, or the 3"),
    ],
)
def test_a_bad_field_is_refused_by_name(embedder, reranker, path, field, value, words):
    body = {"input": "a", "texts": ["a"], "query": "a", "documents": ["a", "b", "c"]}
    error = refusal(embedder if "embed" in path else reranker, path, body | {field: value})
    assert error["param"] == field and words in error["message"]


def test_the_wrong_kind_of_model_is_refused(parrot, embedder, reranker, classifier):
    kinds = {
        parrot: ("generates text", []),
        embedder: ("is an embedder", [EMBED, "/v2/embed", RERANK, SCORE]),
        reranker: ("is a reranker", [RERANK, SCORE, "/classify"]),
        classifier: ("is a classifier", ["/classify"]),
    }
    pooling = [EMBED, "/v2/embed", RERANK, SCORE, "/classify"]
    generating = [
        "completions",
        "chat/completions",
        "responses",
        "messages",
        "messages/count_tokens",
    ]
    for server, (words, served) in kinds.items():
        for path in pooling + [f"/v1/{path}" for path in generating if server is not parrot]:
            reply = server.request("POST", path, {})
            assert reply.status == 400
            assert (words in reply.json()["error"]["message"]) == (path not in served)


def test_a_request_with_no_model_gets_the_first_that_suits_it_best(tmp_path):
    poolers = {"classes": {"width": 2, "labels": ["a", "b"]}, "embed": {"width": 4}}
    poolers["rerank"] = {"width": 1, "labels": ["a"]}
    for name, pooler in poolers.items():
        (tmp_path / name).mkdir()
        write_model(tmp_path / name, "bert", pooler)
    models = [{"name": name, "model": str(tmp_path / name)} for name in poolers]
    (tmp_path / "models.json").write_text(json.dumps({"version": 1, "models": models}))
    with Parrot(f"--models={tmp_path}/models.json") as server:
        wait_until(lambda: len(server.get("/v1/models")["data"]) == 3, "all have loaded")
        body = {"input": "a", "query": "a", "documents": ["a"]}
        found = [server.post(path, body)["model"] for path in ("/classify", EMBED, RERANK)]
        assert found == list(poolers)


def test_what_a_small_body_stands_for_is_limited(tmp_path):
    files = Files(tmp_path, tenant("ann"))
    flags = [*files.flags, "--max-body-bytes", 2_000_000]
    with PoolingParrot(tmp_path, *flags, key="ann", width=1, labels=["a"]) as server:
        query = "a" + " " * 10_000
        assert scores(server, query, ["a"] * 150) == near([server.score("a", "a")] * 150)
        error = refusal(server, RERANK, {"query": query, "documents": ["a"] * 250})
        assert error["param"] == "query" and "2000000 bytes" in error["message"]
    with PoolingParrot(tmp_path, width=8192) as server:
        assert refusal(server, EMBED, {"input": [[1]] * 2048})["code"] == "reply_too_large"


def test_keys_quotas_the_ledger_metrics_and_the_log(tmp_path):
    files = Files(tmp_path, tenant("ann", tokens_per_day=1000), tenant("bob"))
    with PoolingParrot(tmp_path, *files.flags, width=512) as server:
        body = {"input": [[5, 6, 7]] * 300}
        server.request("POST", EMBED, body).error(401)
        reply = server.succeed("POST", EMBED, body, key="ann")
        assert reply.headers["x-ratelimit-remaining-tokens"] == "100"
        assert (
            server.request("POST", EMBED, body, key="ann").error(429)["param"] == "tokens_per_day"
        )
        with closing(server.send("POST", EMBED, body | {"cache_salt": "hold"}, key="bob")):
            server.wait_for_requests(300)
        wait_until(lambda: "outcome=cancelled" in server.log(), "the hang-up is logged")
        columns = "tenant, model, prompt_tokens, completion_tokens, outcome"
        assert files.query(f"SELECT {columns} FROM requests ORDER BY tenant") == [
            ("ann", "pooler", 900, 0, "completed"),
            ("bob", "pooler", 0, 0, "cancelled"),
        ]
        assert server.metric("vllm:prompt_tokens_total") == 900
        (line,) = [line for line in server.log().splitlines() if reply.json()["id"] in line]
        assert EMBED in line and "prompt_tokens=900" in line


def test_clients_that_leave_as_their_replies_are_written(tmp_path):
    files = Files(tmp_path, tenant("ann"))
    with PoolingParrot(tmp_path, *files.flags, key="ann", width=4096) as server:
        body = json.dumps({"input": [[5]] * 200}).encode()
        for round in range(1, 4):
            with closing(server.send("POST", EMBED, body)):
                wait_until(
                    lambda count=200 * round: server.metric("vllm:prompt_tokens_total") == count,
                    "the inputs are pooled",
                )
        total = "SELECT sum(prompt_tokens) FROM requests"
        wait_until(lambda: files.query(total) == [(600,)], "the work is billed")
