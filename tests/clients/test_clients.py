"""Published clients, unmodified, against the real model."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from dialects import TEMPLATES, template_file
from harness import Server

QUESTION = {"role": "user", "content": "What is the capital of France?"}


@pytest.fixture(scope="module")
def server(real_model):
    flags = ["--served-model-name", "smol", "--dtype", "float32", "--kv-cache-dtype", "float32"]
    with Server(real_model, *flags, "--kv-cache-tokens", 4096, device="cpu") as server:
        yield server
        server.assert_unharmed()


@pytest.fixture
def chat(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.chat.completions


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Europe", "Asia"]


class Forecast(pydantic.BaseModel):
    city: Literal["Paris", "Kyōto"]
    days: int = pydantic.Field(ge=1, le=7)


def test_openai_creates_and_streams(chat):
    fields = {"model": "smol", "messages": [QUESTION], "temperature": 0, "n": 2, "logprobs": True}
    whole = chat.create(**fields, top_logprobs=2)
    with chat.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for choice, other in zip(whole.choices, streamed.choices, strict=True):
        assert "Paris" in choice.message.content == other.message.content
        assert all(entry.top_logprobs[0].token == entry.token for entry in choice.logprobs.content)


def test_openai_parses_into_a_pydantic_model(chat):
    question = QUESTION | {"content": "Give France's capital city and its continent, as JSON."}
    reply = chat.parse(model="smol", messages=[question], temperature=0, response_format=Capital)
    assert reply.choices[0].message.parsed == Capital(city="Paris", continent="Europe")


def test_openai_makes_a_tool_round_trip(real_model, tmp_path):
    # The model's own template would show it neither the tool nor its call.
    template = template_file(tmp_path, TEMPLATES["hermes"])
    with (
        Server(real_model, "--chat-template", template, "--kv-cache-tokens", 1024) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        chat = client.chat.completions
        messages = [{"role": "user", "content": "How warm will Paris be in 2 days?"}]
        tools = [openai.pydantic_function_tool(Forecast)]
        fields = {"model": str(real_model), "tools": tools, "temperature": 0}
        forced = fields | {"tool_choice": "required", "parallel_tool_calls": False}
        (choice,) = chat.parse(messages=messages, **forced).choices
        with chat.stream(messages=messages, **forced) as stream:
            done = [e for e in stream if e.type == "tool_calls.function.arguments.done"]
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert isinstance(call.function.parsed_arguments, Forecast)
        assert [event.parsed_arguments for event in done] == [call.function.parsed_arguments]

        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "23 °C"}]
        body = {"tool_choice": "none", "max_tokens": 20}
        answer = chat.create(messages=messages, **fields, **body)
        assert answer.choices[0].message.content
        messages[1] = choice.message.model_dump()
        tokens = server.post("/tokenize", {"messages": messages, "tools": tools})["tokens"]
        prompt = server.post("/detokenize", {"tokens": tokens})["prompt"]
    assert answer.usage.prompt_tokens == len(tokens)
    assert call.function.parsed_arguments.city in prompt.split("<tool_call>")[1] and "23" in prompt


def run(folder, program, *arguments):
    """Runs one of this environment's programs, which needs nothing from the network."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    subprocess.run(command, cwd=folder, env=os.environ | offline, check=True)


FACTS = [
    ("The capital of Japan is", ["Tokyo", "Osaka", "Seoul"]),
    ("Water freezes at a temperature of", ["zero degrees", "fifty degrees", "a thousand"]),
    ("Two, four, six, eight,", ["ten", "nine", "eleven"]),
    ("The opposite of hot is", ["cold", "warm", "blue"]),
    ("Un café, s'il vous", ["plaît", "mange", "東京"]),
    ("Seventeen times twenty-three is", ["391", "100", "17"]),
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": 0},
    "score": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{start}} {{endings[0]}}.",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{endings[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n", "!", "?"], "max_gen_toks": 8},
    },
}


def evaluate(folder, backend, arguments):
    """The scores, and what the model gave for each question."""
    flags = ["--tasks", ",".join(TASKS), "--include_path", ".", "--output_path", backend]
    flags += ["--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", 4]
    run(folder, "lm_eval", *flags, "--log_samples")
    (report,) = (folder / backend).rglob("results_*.json")
    answers = {}
    for task in TASKS:
        (samples,) = (folder / backend).rglob(f"samples_{task}_*.jsonl")
        answers[task] = [json.loads(line)["filtered_resps"] for line in samples.open()]
    return json.loads(report.read_text())["results"], answers


@pytest.mark.timeout(1200)  # It starts PyTorch twice.
def test_lm_eval_scores_as_its_transformers_backend_does(server, real_model, tmp_path):
    rows = [json.dumps({"start": start, "endings": endings}) for start, endings in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}}
    for name, task in TASKS.items():
        common = data | {"task": name, "test_split": "test", "doc_to_text": "{{start}}"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task))

    url = f"{server.url}/v1/completions"
    scores, answers = evaluate(tmp_path, "local-completions", f"model=smol,base_url={url}")
    expected_scores, expected = evaluate(tmp_path, "hf", f"pretrained={real_model},dtype=float32")

    assert answers["write"] == expected["write"]
    for ours, theirs in zip(sum(answers["choose"], []), sum(expected["choose"], []), strict=True):
        assert float(ours[0]) == pytest.approx(float(theirs[0]), abs=1e-3) and ours[1] == theirs[1]
    for task in TASKS:
        for name, score in expected_scores[task].items():
            close = pytest.approx(score, rel=1e-3) if isinstance(score, float) else score
            assert scores[task][name] == close
    assert scores["choose"]["acc,none"] > 0.5


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_finishes_every_request(server, real_model, tmp_path, monkeypatch, route):
    # guidellm loses its last result if a poll times out just then. So a poll outlasts a request.
    monkeypatch.setenv("GUIDELLM__MP_POLL_INTERVAL", "1")
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--tokenizer": f"kind=huggingface_auto,model={real_model}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--output": "kind=json,path=report.json",
    }
    run(tmp_path, "guidellm", "run", "--disable-progress", *sum(options.items(), ()))
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and len(requests["successful"]) == 4
    for request in requests["successful"]:
        assert request["output_tokens"] == 8 and request["time_to_first_token_ms"] > 0
