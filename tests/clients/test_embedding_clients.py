"""Published clients, unmodified, against a real embedder and a real reranker."""

import cohere
import openai
import pytest
from harness import Server
from langchain_cohere import CohereEmbeddings, CohereRerank
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "When does the boat leave?"
TEXTS = ["Bake the bread for an hour.", "The ferry departs at noon.", "Cats sleep all day."]


@pytest.fixture(scope="module")
def embedder():
    with Server(EMBEDDER) as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server(RERANKER) as server:
        yield server


def nearest(query, vectors):
    products = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
    return products.index(max(products))


def test_openai(embedder):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(model=EMBEDDER, input=[QUESTION, *TEXTS], dimensions=128)
        query, *vectors = (item.embedding for item in reply.data)
        assert len(query) == 128 and nearest(query, vectors) == 1
        with pytest.raises(openai.BadRequestError, match=r"is 256 tokens, but the input has 302"):
            client.embeddings.create(model=EMBEDDER, input="ferry " * 300)


@pytest.mark.parametrize("version", [cohere.Client, cohere.ClientV2])
def test_cohere(embedder, reranker, version):
    client = version("unused", base_url=reranker.url)
    ranked = client.rerank(model=RERANKER, query=QUESTION, documents=TEXTS, top_n=2).results
    assert len(ranked) == 2 and ranked[0].index == 1
    assert ranked[0].relevance_score > ranked[1].relevance_score

    client = version("unused", base_url=embedder.url)
    fields = {"model": EMBEDDER, "input_type": "search_document", "embedding_types": ["float"]}
    query, *vectors = client.embed(texts=[QUESTION, *TEXTS], **fields).embeddings.float_
    assert nearest(query, vectors) == 1
    with pytest.raises(cohere.BadRequestError, match="maximum context length"):
        client.embed(texts=["ferry " * 300], **fields)
    cut = client.embed(texts=["ferry " * 300], truncate="END", **fields)
    assert cut.meta.billed_units.input_tokens == 256


def test_langchain(embedder, reranker):
    for embeddings in [
        OpenAIEmbeddings(
            model=EMBEDDER,
            base_url=f"{embedder.url}/v1",
            api_key="unused",
            check_embedding_ctx_length=False,
        ),
        CohereEmbeddings(model=EMBEDDER, base_url=embedder.url, cohere_api_key="unused"),
    ]:
        store = InMemoryVectorStore.from_texts(TEXTS, embeddings)
        assert store.similarity_search(QUESTION, k=1)[0].page_content == TEXTS[1]
    client = cohere.ClientV2("unused", base_url=reranker.url)
    compressor = CohereRerank(model=RERANKER, client=client, top_n=1)
    (best,) = compressor.compress_documents([Document(text) for text in TEXTS], QUESTION)
    assert best.page_content == TEXTS[1]
