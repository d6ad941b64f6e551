"""SmolLM3-3B against transformers, and its reasoning and tool calls through OpenAI's client."""

import json
import os
from pathlib import Path

import accuracy
import agents
import anthropic
import harness
import openai
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM3-3B"
GIVEN_FOLDER = os.environ.get("PAGODA_TEST_SMOLLM3")
FILES = [
    *(file for file in harness.MODEL_FILES if file != "model.safetensors"),
    "chat_template.jinja",
    "model.safetensors.index.json",
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]

pytestmark = pytest.mark.skipif(
    harness.DEVICE == "cpu" and not GIVEN_FOLDER,
    reason="SmolLM3-3B needs a GPU, or a folder in PAGODA_TEST_SMOLLM3",
)


@pytest.fixture(scope="module")
def folder():
    if GIVEN_FOLDER:
        return Path(GIVEN_FOLDER)
    (folder,) = {Path(hf_hub_download(MODEL, file)).parent for file in FILES}
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def server(folder, tokenizer):
    flags = ["--max-model-len", 4096, "--kv-cache-tokens", 8192]
    with accuracy.Server(folder, *flags, vocabulary=tokenizer.get_vocab()) as server:
        yield server


@pytest.fixture
def ask(server, folder):
    def ask(messages, **fields):
        create = client.chat.completions.create
        return create(model=str(folder), messages=messages, temperature=0, **fields).choices[0]

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        yield ask


@pytest.mark.parametrize("thinks", [True, False])
def test_its_template_renders_as_in_transformers(server, tokenizer, thinks):
    options = {"enable_thinking": thinks}
    body = {"messages": QUESTION, "tools": TOOLS, "chat_template_kwargs": options}

    def render():
        return tokenizer.apply_chat_template(
            QUESTION, tools=TOOLS, add_generation_prompt=True, **options
        )["input_ids"]

    # The template writes the date, which may change meanwhile.
    before, served, after = render(), server.post("/tokenize", body)["tokens"], render()
    assert served in (before, after)


def test_it_reasons(ask):
    system = {"role": "system", "content": "Think very briefly."}
    choice = ask([system, {"role": "user", "content": "What is 2+2?"}], max_tokens=2000)
    assert choice.finish_reason == "stop" and "4" in choice.message.content
    assert choice.message.reasoning_content.strip()
    assert "think>" not in choice.message.content + choice.message.reasoning_content


def test_it_calls_a_tool_and_reads_the_result(ask):
    choice = ask(QUESTION, tools=TOOLS, max_tokens=100, extra_body=NO_THINKING)
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": -7}'}
    messages = [*QUESTION, choice.message, result]
    assert "7" in ask(messages, tools=TOOLS, max_tokens=100, extra_body=NO_THINKING).message.content


def test_openai_agents_finishes_a_tool_loop(server, folder):
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """The weather in a city"""
        cities.append(city)
        return '{"celsius": -7}'

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none")
    agent = agents.Agent(
        "Forecaster",
        model=agents.OpenAIResponsesModel(str(folder), client),
        model_settings=agents.ModelSettings(
            temperature=0, max_tokens=100, reasoning={"effort": "none"}
        ),
        tools=[get_weather],
    )
    result = agents.Runner.run_sync(agent, QUESTION, max_turns=3)
    print(cities, result.final_output, result.context_wrapper.usage)
    assert cities == ["Oslo"] and "7" in result.final_output


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_anthropic_finishes_a_tool_loop(server, folder, streams):
    cities = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city"""
        cities.append(city)
        return '{"celsius": -7}'

    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        runner = client.beta.messages.tool_runner(
            model=str(folder),
            messages=QUESTION,
            tools=[get_weather],
            thinking={"type": "disabled"},
            max_tokens=100,
            max_iterations=3,
            stream=streams,
            extra_body={"temperature": 0},
        )
        turns = [turn.get_final_message() if streams else turn for turn in runner]
    print(*(turn.to_json(indent=None) for turn in turns), sep="\n")
    assert [turn.stop_reason for turn in turns] == ["tool_use", "end_turn"]
    assert cities == ["Oslo"] and "7" in turns[-1].content[0].text


def test_it_is_within_twice_the_bfloat16_error(server, tokenizer, folder):
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)
    runs = server.score([prompt["input_ids"]]) + server.decode([prompt["input_ids"]], 32)
    served = torch.cat([run.logprobs for run in runs])
    # One model serves for all three references, since each would take up to 12 GB.
    model = accuracy.load(folder, torch.bfloat16)
    rough = accuracy.rescore(model, runs)
    exact = accuracy.rescore(model.float(), runs)
    for layer in model.model.layers:
        layer.self_attn.use_rope = True
    ours, theirs = accuracy.errors(served, exact), accuracy.errors(rough, exact)
    all_rotated = accuracy.errors(served, accuracy.rescore(model, runs))
    print(f"error {ours}, transformers' bf16 {theirs}; with RoPE in every layer {all_rotated}")
    assert ours.within_twice(theirs) and not all_rotated.within_twice(theirs)
