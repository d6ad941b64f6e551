"""The example's one command serves a chat model, an embedder and a reranker."""

from harness import ROOT, Server


def test_each_route_finds_its_model_by_name_or_by_kind():
    with Server(f"--models={ROOT}/config/examples/models.json") as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        question = {"model": "gpt-4o", "messages": messages, "max_tokens": 12, "temperature": 0}
        chat = server.post("/v1/chat/completions", question)
        assert chat["model"] == "chat" and "Paris" in chat["choices"][0]["message"]["content"]

        embedded = server.post("/v1/embeddings", {"input": "query: what is a pagoda?"})
        assert (embedded["model"], len(embedded["data"][0]["embedding"])) == ("embed", 384)

        documents = ["A papaya is a fruit.", "A pagoda is a tiered tower."]
        body = {"model": "rerank", "query": "What is a pagoda?", "documents": documents}
        assert [result["index"] for result in server.post("/v1/rerank", body)["results"]] == [1, 0]
