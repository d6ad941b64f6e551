"""Where each target starts from, in the form that its file describes."""

import base64
import json
import math
import random
from pathlib import Path

import checkpoints
import dialects
import gguf_files
import hybrid_gguf
import image_gguf
import image_models
import images
import narrow_models
import pooling_models
import random_grammars
import random_schemas
import test_gbnf
import test_image_files
import test_templates
import tokenizer_families
import transformers
from gguf import GGUFReader

from tests.bench import make_adapter, make_model

SHAPES = make_model.Shapes(1, 32, 32, heads=2, kv_heads=1, vocabulary=270)
NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
ROPE = {"factor": 4.0, "original_max_position_embeddings": 64}
# In the order of their names, neighbours get different processors.
TEMPLATES = dialects.TEMPLATES | {
    "pictures-parts": image_models.template(needs_parts=True),
    "pictures-text": image_models.template(needs_parts=False),
}
CONFIG_CHANGES = [
    {},
    {"rope_scaling": ROPE | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
    {"rope_parameters": ROPE | {"type": "yarn", "beta_fast": 32, "mscale": 1, "truncate": False}},
    {"model_type": "mistral", "sliding_window": 16, "layer_types": ["sliding_attention"]},
    {"model_type": "granite", "logits_scaling": 8, "head_dim": 16, "mlp_bias": False},
    {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 0},
    {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
]


def join(*parts):
    texts = (part if isinstance(part, str | bytes) else json.dumps(part) for part in parts)
    return b"\0".join(text.encode() if isinstance(text, str) else text for text in texts)


def write_fixtures(folder):
    folder.mkdir(exist_ok=True)
    tokenizer = make_model.tokenizer(400)
    tokenizer["added_tokens"] += [
        {"content": token, "special": token != "<think>"}
        for token in ["<|im_start|>", "<|im_end|>", "<image>", *dialects.CONTROL_TOKENS, "<think>"]
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    variables = test_templates.VARIABLES | test_templates.CHATS["calls"] | {"reals": [0.1, 1e300]}
    (folder / "variables.json").write_text(json.dumps(variables))
    (folder / "pairs.template").write_text(
        "{{ mood }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% endfor %}"
    )
    for name, source in TEMPLATES.items():
        (folder / f"{name}.jinja").write_text(source)


def zeros_for(weights):
    return bytes([math.ceil(len(weights) / 1024)])


def start_of_gguf(path):
    whole, end = path.read_bytes(), GGUFReader(path).data_offset
    return whole[:end] + zeros_for(whole[end:])


def gguf(scratch):
    path = scratch / "model.gguf"
    make_model.write_gguf(path, SHAPES, quantized=False)
    yield start_of_gguf(path)
    metadata = {
        "general.architecture": "llama",
        "general.alignment": 64,
        "split.count": 1,
        "tokenizer.chat_template": "{{ messages }}",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "<0x0A>", "▁", "a", "▁a", "<|end|>"],
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0, 0.0],
        "tokenizer.ggml.token_type": [2, 3, 6, 1, 1, 1, 4],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.add_bos_token": True,
    }
    kimi = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "kimi-k2"}
    kimi["tokenizer.ggml.tokens"] = ["<unk>", "<s>", "1", "Ġ", "a", "Ġa", "<|end|>"]
    for changes in {}, kimi:
        yield gguf_files.write(path, metadata | changes).read_bytes() + b"\0"
    for folder in narrow_models.with_experts_or_state(scratch):
        config = transformers.AutoConfig.from_pretrained(folder)
        contents = hybrid_gguf.convert(config, folder, gguf_files.Format.F16)
        yield start_of_gguf(gguf_files.write(path, *contents))
    for folder, family in narrow_models.with_encoders(scratch):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        yield start_of_gguf(gguf_files.write(path, *image_gguf.encoder_of(family, model, folder)))


def start_of_safetensors(folder, name="model.safetensors"):
    """Gives the header, and the byte that stands for the weights."""
    whole = (folder / name).read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    return whole[8:end], zeros_for(whole[end:])


def adapter(scratch):
    make_model.write_documents(scratch, make_model.Shapes(1, 16, 8, 1, 1, 270).config())
    make_adapter.write(scratch, scratch, rank=4)
    header, weights = start_of_safetensors(scratch, "adapter_model.safetensors")
    config = json.loads((scratch / "adapter_config.json").read_text())
    patterns = {"rank_pattern": {"^model.*q_proj": 4}, "alpha_pattern": {r"\d\.mlp.*": 0.5}}
    for changes in [
        {},
        patterns,
        {"use_rslora": True, "init_lora_weights": "eva", "use_dora": False},
    ]:
        yield join(config | changes, header) + weights
    yield (
        join(config, header.replace(b"layers.0.mlp.up_proj.lora_", b"lm_head.base_layer."))
        + weights
    )


def settings(_):
    yaml = "model: &m a/b\nserved_model_name:\n- *m\n- 'c'\nhf-overrides:\n  a: [1, {b: no}]\n---\n"
    yield join(yaml, "--api-key", "a", "b", "--hf-overrides.a.b+=c,d", "-O3", "-tp", "1")
    yield join('{"limit-mm-per-prompt.image": 1}', "m", "-sc", '{"method": "mtp"}', "--no-grpc")
    yield join("port: 1", "m", "--limit-mm-per-prompt=image=1,video=0", "--device", "cpu,cuda:1")
    entry = "{name: a, model: m, aliases: [b], seed: 1, adapters: {c: p, d: {path: q, tenant: t}}}"
    yield join(f"models:\n- {entry}\n- {{model: n, lora_modules: [e=r, {{name: f, path: s}}]}}")


def safetensors(scratch):
    make_model.write_model(scratch, SHAPES)
    header, weights = start_of_safetensors(scratch)
    for changes in CONFIG_CHANGES:
        yield join(SHAPES.config() | changes, "", "", "", header) + weights
    index = {"weight_map": dict.fromkeys(["lm_head.weight", "model.norm.weight"], "shard")}
    shard = len(header).to_bytes(8, "little") + header
    yield join(SHAPES.config(), {"eos_token_id": [1, 2]}, "", index, shard) + weights

    for method in [checkpoints.Awq(32), checkpoints.Gptq(8, 32), checkpoints.ModelOptNvfp4()]:
        config = narrow_models.quantized(scratch / "quantized", method)
        yield join(config, "", "", "", b"".join(start_of_safetensors(scratch / "quantized")))

    folders = [(folder, "") for folder in narrow_models.with_experts_or_state(scratch)]
    folders += [
        (folder, family.settings) for folder, family in narrow_models.with_encoders(scratch)
    ]
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    for family in pooling_models.ENCODERS:
        kind = transformers.AutoModelForSequenceClassification
        pooling_models.write(scratch / family, family, kind, **sizes)
        folders.append((scratch / family, ""))
    for folder, settings in folders:
        config = json.loads((folder / "config.json").read_text())
        yield join(config, "", settings, "", b"".join(start_of_safetensors(folder)))


def modules(_):
    def listed(*kinds):
        stack = zip(["", "1", "2", "3"], ["Transformer", *kinds])
        return json.dumps([{"path": p, "type": f"sentence_transformers.{k}"} for p, k in stack])

    whole = {"prompts": {"query": "a", "b": None}, "default_prompt_name": "b", "truncate_dim": 4}
    own = {"max_seq_length": 9, "do_lower_case": True, "modality_config": {"text": {}}}
    dense = {"out_features": 3, "bias": False, "activation_function": "torch.nn.GELU"}
    yield join(
        listed("Pooling", "Dense", "Normalize"), whole, own, {"pooling_mode": ["max"]}, dense
    )
    scores = dense | {"module_output_name": "scores"}
    first = {"pooling_mode_cls_token": True, "include_prompt": False}
    yield join(listed("Pooling", "Dense"), {"activation_fn": "nn.Sigmoid"}, "", first, scores)
    yield join(listed("LogitScore"), "", "", {"true_token_id": 1, "false_token_id": 2})


def tokenizer(_):
    texts = tokenizer_families.random_texts(40, seed=1)
    for family in tokenizer_families.FAMILIES:
        description = tokenizer_families.train(family)
        # Mutations should meet the stages, and not be lost in the vocabulary.
        model = description["model"]
        model["merges"] = model["merges"][:12]
        kept = [*tokenizer_families.CONTROL, "<0x0A>", "<0xC3>"]
        kept += [part for pair in model["merges"] for part in (*pair, "".join(pair))]
        model["vocab"] = {token: id for id, token in enumerate(dict.fromkeys(kept))}
        yield join(description, NAMES, "", " ".join(texts[:20]))
        texts = texts[1:]
    for family in tokenizer_families.ENCODER_FAMILIES:
        description = tokenizer_families.train_encoder(family, size=60)
        for step in description["normalizer"].get("normalizers", [])[:1]:
            small = tokenizer_families.charsmap({"\n": " ", "½": "1⁄2"})
            step["precompiled_charsmap"] = base64.b64encode(small).decode()
        yield join(description, NAMES, "", " ".join(texts[:20]))
    named = {"added_tokens_decoder": {"4": {"content": "<s>", "special": True}}}
    yield join("", NAMES | named, "YQ== 0\nYg== 1\nYWI= 2\n5aGU 3\n", "<s>aab 塔")


def image(_):
    files = [*test_image_files.FILES.values(), images.oriented(6).tobytes()]
    files.append(images.data_url(images.save(images.draw(3, 2))).encode())
    files.append(files[-1].partition(b",")[2].replace(b"A", b"%41\n").rstrip(b"="))
    yield from (file + bytes([number]) for number, file in enumerate(files))


def template(_):
    yield from map(join, [*test_templates.EXPRESSIONS, *test_templates.STATEMENTS])
    sources = [file.read_text() for file in sorted(test_templates.TEMPLATES.glob("*.jinja"))]
    for source in [*sources, *TEMPLATES.values()]:
        yield join(source, test_templates.CHATS["calls"])


def schema(_):
    yield (Path(make_model.__file__).parent / "orders.json").read_bytes()
    yield from (join(random_schemas.make_schema(random.Random(seed))[0]) for seed in range(200))
    yield from (join(random_schemas.Mixer(random.Random(seed)).schema(2)) for seed in range(200))


def regex(_):
    rarer = [r"\p{Lu}\P{N}+?", r"(?<x>\ud83d\ude00|\u{1F601})\s", r"(?:)a{,}[\b\x41-\cZ]\W\S\D"]
    yield from map(join, [*random_schemas.PATTERNS, *rarer])


def gbnf(_):
    yield from (join(case[0]) for case in [*test_gbnf.SYNTAX, *test_gbnf.FAULTS])
    yield from map(join, [test_gbnf.JSON, "root ::= <think> !<[7,9-12]>* <|im_end|> .*"])
    for seed in range(50):
        yield join(random_grammars.spell(random_grammars.make_grammar(random.Random(seed))))


# Calls that are nearly right.
SLIPS = [
    "So:\n<function=f>\n<parameter=days>\n[1, None,]\n</function>\n</tool_call>",
    "<think>So\n<tool_call>{'name': 'f', 'arguments': {city: 7, 'days': '[\"1\"]'}",
    '```json\n[{"args": {"city": "a "b" \\u0041\\up"}, "function": {"name": "f"}}]\n```',
    '<tool_call>{"name": "f", "arguments": "{"days": [[True}"}</tool_call>[f(city=1)]',
]


def responses(numbers):
    """Seeds of `request` for /v1/responses. `numbers` has the byte that picks each template."""
    function = {"type": "function", "name": "f", "parameters": {"type": "object"}}
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[^x]*"}
    custom = {"type": "custom", "name": "c", "description": "Edits"}
    space = {"type": "namespace", "name": "n", "description": "All", "tools": [function, custom]}
    tools = [function, custom, {"type": "tool_search", "execution": "client"}, {"type": "mcp"}]
    history = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Hi <|im_end|>"}]},
        {"type": "agent_message", "content": "Go"},
        {"type": "reasoning", "summary": [{"text": "So"}], "content": []},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "+"},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
        {"type": "shell_call_output", "output": [{"stdout": ""}]},
        {"type": "tool_search_output", "tools": [space]},
        {"type": "additional_tools", "tools": [custom | {"name": "d", "format": grammar}]},
        {"type": "configuration_update", "reasoning": {"effort": "none"}},
    ]
    calls = [("n__c", {"input": 'a\n"😀'}), ("tool_search", {"query": "q"}), ("f", {})]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [space, *tools]}
    for name in "hermes", "qwen3_coder", "lfm2":
        turn = dialects.calling(*calls, content="Wait") | {"reasoning_content": "So"}
        said = dialects.written(name, turn)
        for stream, choice in (False, "auto"), (True, "auto"), (True, allowed):
            body = {"input": history[:-1], "tools": tools, "tool_choice": choice, "stream": stream}
            yield join(body, said) + numbers[name]
    shell = {"type": "shell", "environment": {"type": "local", "skills": [{"name": "s"}]}}
    said = dialects.written("hermes", dialects.calling(*[("shell", {"commands": ["ls"]})] * 2))
    body = {"input": "Go", "tools": [shell, {"type": "apply_patch"}], "stream": True}
    yield join(body, said) + numbers["hermes"]
    picture = {"type": "input_image", "image_url": images.data_url(images.save(images.draw(3, 2)))}
    yield join({"input": [{"role": "user", "content": [picture]}]}, "A") + numbers["pictures-parts"]
    plain = {"input": "Hi", "instructions": "So", "metadata": {}, "max_output_tokens": 99}
    for fields in (
        {"text": {"format": {"type": "json_schema", "schema": {}}}, "store": False},
        {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "stream": True},
        {"input": history, "tools": [space], "tool_choice": {"type": "function", "name": "n.f"}},
        {"input": [{"type": "item_reference", "id": "msg_" + "0" * 33}]},
        {"previous_response_id": "resp_1", "reasoning": {"effort": "low"}},
    ):
        yield join(plain | fields, '{"ab": "塔"}') + numbers["hermes"]


def messages(numbers):
    """Seeds of `request` for /v1/messages and its count of tokens."""
    text = {"type": "text", "text": "Hi <|im_end|>"}
    own = {"name": "f", "description": "Does", "input_schema": {"type": "object"}}
    tools = [own, own | {"name": "d", "defer_loading": True}, {"type": "bash_2", "name": "bash"}]
    calling = [
        {"type": "thinking", "thinking": "So"},
        {"type": "server_tool_use"},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
    ]
    found = [
        {"type": "tool_reference", "tool_name": "d"},
        {"type": "document", "title": "T", "source": {"type": "content", "content": [text]}},
        {"type": "search_result", "source": "S", "content": [text]},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found, "is_error": True}
    changes = [
        {"type": "tool_addition", "tool": {"definition": own | {"name": "e"}}},
        {"type": "tool_removal", "tool": {"name": "f"}},
    ]
    history = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": calling},
        {"role": "user", "content": [result, text]},
        {"role": "system", "content": changes, "clear_at": "next_user_message"},
    ]
    plain = {"system": "x-anthropic-billing-header: a\nSo", "messages": history[:1]}
    turn = dialects.calling(("f", {"a": "塔"}), ("d", {}), content="Wait")
    for name in "hermes", "qwen3_coder", "kimi_k2":
        said = dialects.written(name, turn | {"reasoning_content": "So"})
        for stream, choice in (False, "auto"), (True, "auto"), (True, "any"):
            body = {"messages": history, "tools": tools, "tool_choice": {"type": choice}}
            yield join(plain | body | {"stream": stream}, said) + numbers[name]
    url = images.data_url(images.save(images.draw(3, 2)))
    picture = {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}
    shown = {"messages": [{"role": "user", "content": [picture]}]}
    yield join(plain | shown, "A") + numbers["pictures-parts"]
    for fields in (
        {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}}},
        {"thinking": {"type": "enabled", "budget_tokens": 9}, "stop_sequences": ["b"]},
        {"messages": [history[0], {"role": "assistant", "content": [text]}], "max_tokens": 3},
        {"tools": tools, "tool_choice": {"type": "tool", "name": "bash"}},
        {"messages": history, "tools": tools, "system": [text]},
    ):
        yield from (join(plain | fields, said) + numbers["hermes"] for said in ['{"ab": "塔"}', ""])


def pooling(_):
    texts = ["A <|im_end|>", "塔é " * 40]
    ranking = {"query": texts[0], "documents": [texts[1], {"text": ""}], "max_tokens_per_doc": 99}
    bodies = [
        {"input": [*texts, [1]], "truncate_prompt_tokens": 9, "truncation_side": "left"},
        {"texts": texts, "truncate": "START", "input_type": "search_query", "max_tokens": 20},
        {"texts": ["a"], "embedding_types": ["binary", "base64"], "output_dimension": 3},
        ranking | {"top_n": 1, "instruction": "Sort", "chat_template_kwargs": {"mood": [1]}},
        {"text_1": texts, "text_2": texts, "truncate": True, "max_tokens_per_query": 3},
        {"input": "a", "add_special_tokens": False, "use_activation": False},
    ]
    for route, body in enumerate(bodies):
        yield from (join(body) + bytes([bits, route]) for bits in (0, 1, 7, 28))


def request(_):
    question = {"role": "user", "content": [{"type": "text", "text": "Hi <|im_end|>"}]}
    call = ("f", {"city": "塔", "days": [1, {"a": None}]})
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Rain"}
    numbers = {name: bytes([number]) for number, name in enumerate(sorted(TEMPLATES))}
    yield from responses(numbers)
    yield from messages(numbers)
    loose = dialects.tool("f", city={"type": "string"}, days={"type": "array"})
    for name in dialects.TEMPLATES:
        turn = dialects.calling(call) | {"reasoning_content": "So"}
        said = dialects.render(dialects.TEMPLATES[name], [turn]).partition("\n")[2]
        for strict, choice in (False, "auto"), (True, "required"):
            body = {
                "messages": [question, dialects.calling(call, dump=True), result],
                "tools": [dialects.tool("f", strict, city={"type": "string"}, days={})],
                "tool_choice": choice,
                "parallel_tool_calls": strict,
                "stream": strict,
            }
            yield join(body, said.removesuffix("<|im_end|>\n")) + numbers[name]
        for slip in SLIPS:
            yield join(body | {"tools": [loose], "tool_choice": "auto"}, slip) + numbers[name]
    shown = images.question("<image>", images.save(images.draw(30, 2)), "Hi")
    for name in "pictures-parts", "pictures-text":
        yield join({"messages": shown, "n": 2}, "A line") + numbers[name]
        yield join({"messages": shown * 2, "continue_final_message": True}, "") + numbers[name]
    chat = {"messages": [question], "max_completion_tokens": 99, "model": "m"}
    bodies = [
        {"prompt": ["a", "é"], "n": 2, "echo": True, "logprobs": 2, "stop": ["c", "b\n"]},
        {"prompt": [[1, 2]], "stream": True, "stream_options": {"include_usage": True}, "seed": 1},
        {"prompt": [1], "logit_bias": {"5": 1}, "temperature": 0.5, "top_k": 4, "min_tokens": 2},
        {"prompt": "a", "stop_token_ids": [98], "include_stop_str_in_output": True, "priority": 1},
        {"prompt": "a", "structured_outputs": {"regex": ".+", "choice": None}, "cache_salt": "s"},
        chat | {"logprobs": True, "top_logprobs": 2, "reasoning_effort": "low", "documents": []},
        chat | {"continue_final_message": True, "chat_template_kwargs": {"enable_thinking": True}},
        chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
        chat | {"structured_outputs": {"json": '{"enum": [1]}'}},
        chat | {"structured_outputs": {"choice": ["a", "b"]}},
        chat
        | {"grammar": 'root ::= "a" root | "b"', "options": {"num_predict": -1, "top_k": 2**70}},
        chat | {"response_format": {"type": "json", "value": {"schema": {}}}, "format": ""},
        {"prompt": "\ud83d", "seed": 2**64, "logit_bias": [[5, False]], "repeat_last_n": 0},
        {"prompt": ["ab", [1]], "n": 2, "prompt_logprobs": 2, "return_token_ids": True},
        {"prompt": "abc", "truncate_prompt_tokens": 2, "truncation_side": "right", "suffix": ""},
        chat | {"allowed_token_ids": [1], "bad_words": ["a b"], "thinking_token_budget": 0},
        chat | {"stream": True, "return_token_ids": True, "return_tokens_as_token_ids": True},
        {"tokens": [1, 200]},
    ]
    for body in bodies:
        yield from (join(body, said) + b"\0" for said in ['{"ab": "塔"}</think> c', ""])
