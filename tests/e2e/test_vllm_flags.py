"""vLLM's flags do what they do there, and the guide's commands run."""

import json
import os
import re
import shlex

import dialects
import pytest
from harness import DEVICE, REAL_MODEL, ROOT, Parrot, Server, model_variant, pagoda

GUIDE = (ROOT / "docs/guide/from-vllm.md").read_text()
COMMANDS = re.findall(r"^    (\S.*)", GUIDE.replace("\\\n", ""), re.MULTILINE)
PROMPT = list(range(1, 41))
TEMPLATE = "{{ greeting }} {{ enable_thinking }} {{ thinking }} {{ messages[0].content }}"


@pytest.fixture(scope="module")
def module_server(random_model, tmp_path_factory):
    template = dialects.template_file(tmp_path_factory.mktemp("template"), TEMPLATE)
    flags = [
        *["--served-model-name", "first", "second", "--api-key", "one", "two"],
        *["--root-path", "/team/llm/", "--chat-template", template, "--enable-force-include-usage"],
        *["--override-generation-config", '{"temperature": 0, "max_new_tokens": 6}'],
        *["--default-chat-template-kwargs", '{"greeting": "Hello", "enable_thinking": false}'],
        *["--block-size", 16, "--kv-cache-memory-bytes", "1M", "--kv-cache-dtype", "float16"],
        "--return-tokens-as-token-ids",
    ]
    with Server(random_model, *flags, key="one") as server:
        yield server


def text_of(server, prompt=PROMPT, **fields):
    return server.complete(prompt, ignore_eos=True, **fields)["choices"][0]["text"]


def test_each_name_and_key_is_served(server):
    assert [model["id"] for model in server.get("/v1/models")["data"]] == ["first", "second"]
    assert server.get("/v1/models/second")["id"] == "second"
    assert server.complete(PROMPT, model="second", key="two")["model"] == "first"
    body = {"prompt": PROMPT, "model": "third"}
    server.request("POST", "/v1/completions", body).error(404)
    server.request("POST", "/v1/completions", body, key="three").error(401)


def test_routes_are_under_the_root_path_too(server):
    assert server.post("/team/llm/v1/completions", {"prompt": PROMPT})["choices"]
    assert b"<html" in server.succeed("GET", "/team/llm/").body
    server.request("GET", "/team/llm/version", key="wrong").error(401)
    server.request("GET", "/team/llmhealth").error(404)


def test_overrides_are_defaults_but_for_the_length(server):
    assert text_of(server) == text_of(server, temperature=0)
    assert text_of(server) != text_of(server, temperature=2, seed=1)
    for asked, given in (3, 3), (50, 6), (None, 6):
        reply = server.complete(PROMPT, max_tokens=asked, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == given


def test_a_bad_override_is_refused_before_the_model_is_sought():
    done = pagoda("serve", "nowhere", "--override-generation-config", '{"top_p": 7}')
    assert "--override-generation-config: top_p" in done.stderr


def test_a_request_wins_over_the_templates_defaults(server):
    def prompt(**fields):
        body = {"messages": [{"role": "user", "content": "you"}], **fields}
        return server.post("/detokenize", server.post("/tokenize", body))["prompt"]

    assert prompt() == "Hello False False you"
    assert prompt(chat_template_kwargs={"greeting": "Bye"}) == "Bye False False you"
    assert prompt(reasoning_effort="high") == "Hello True True you"


def test_tokens_are_spelt_as_ids_unless_a_request_says_not(server):
    def first_token(**fields):
        reply = server.complete([7], echo=True, logprobs=0, max_tokens=0, **fields)
        return reply["choices"][0]["logprobs"]["tokens"][0]

    assert first_token() == "token_id:7" != first_token(return_tokens_as_token_ids=False)


def test_usage_is_in_every_chunk(server):
    *chunks, _ = server.stream("/v1/completions", {"prompt": PROMPT, "ignore_eos": True})
    assert all(chunk["usage"] for chunk in chunks) and chunks[-1]["choices"] == []


def test_the_pool_keeps_to_its_bytes(server, random_model):
    report = pagoda("inspect", random_model, "--device", DEVICE, "--kv-cache-dtype", "float16")
    token_bytes = int(re.search(r"(\d+) bytes a token", report.stdout)[1])
    tokens = int(re.search(r"KV cache: (\d+) tokens", server.log())[1])
    assert 2**19 <= tokens * token_bytes <= 2**20


def test_ping_is_health(server):
    assert [server.request(verb, "/ping", key="wrong").status for verb in ("GET", "POST")] == [
        200
    ] * 2
    assert server.request("PUT", "/ping").headers["Allow"] == "GET, HEAD, POST"


def cached_tokens(server, **options):
    return server.complete(PROMPT, **options)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_reset_empties_the_prefix_cache(server):
    cached_tokens(server)
    server.request("POST", "/reset_prefix_cache", key="wrong").error(401)
    server.request("GET", "/reset_prefix_cache").error(405)
    assert cached_tokens(server) > 0
    assert server.post("/reset_prefix_cache?reset_running_requests=true", None) == {"success": True}
    assert cached_tokens(server) == 0 and cached_tokens(server) > 0


def test_with_tenants_only_an_admin_resets(random_model, tmp_path):
    tenants = ["--tenants", tmp_path / "tenants.json"]
    user, gateway, admin = (
        pagoda("key", "add", role, "--role", role, *tenants).stdout.strip()
        for role in ("user", "gateway", "admin")
    )
    with Server(random_model, *tenants, "--block-size", 16, key=user) as server:
        cached_tokens(server)
        for key in user, gateway:
            server.request("POST", "/reset_prefix_cache", key=key).error(403)
        assert cached_tokens(server) > 0
        server.post("/reset_prefix_cache", {}, key=admin)
        assert cached_tokens(server) == 0


def test_a_seed_repeats_a_servers_replies_but_not_one_anothers(random_model):
    def replies(seed):
        with Server(random_model, "--seed", seed) as server:
            return [text_of(server), text_of(server), text_of(server, seed=5)]

    first, again, other = replies(1), replies(1), replies(2)
    assert first == again and first[2] == other[2]
    assert len({*first[:2], *other[:2]}) == 4


def test_overrides_give_the_model_that_an_edited_file_would(random_model, tmp_path_factory):
    def scores(config, *flags):
        config = {"rope_scaling": None, "max_position_embeddings": 64} | config
        model = model_variant(random_model, tmp_path_factory.mktemp("model"), config=config)
        with Server(model, "--no-enable-prefix-caching", *flags) as server:
            reply = server.complete(PROMPT, echo=True, logprobs=0, max_tokens=0)
            length = server.get("/v1/models")["data"][0]["max_model_len"]
        return length, reply["choices"][0]["logprobs"]["token_logprobs"]

    yarn = {"factor": 4, "original_max_position_embeddings": 64}
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 777}}
    edited = scores({"rope_parameters": {"rope_type": "yarn", "rope_theta": 777, **yarn}})
    older = json.dumps({"rope_scaling": {"type": "yarn", **yarn}})
    assert scores(plain, "--hf-overrides", older) == edited and edited[0] == 256
    other = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5, **yarn}}
    assert scores(other, "--rope-theta", 777) == edited
    longer = scores(plain, "--max-model-len", 256, "--allow-long-max-model-len")
    assert longer[0] == 256 and longer != edited


def test_the_template_decides_for_a_parser_that_only_vllm_has(real_model, tmp_path):
    def flags(template):
        return ["--chat-template", dialects.template_file(tmp_path, template), "--port", 0]

    named = ["--tool-call-parser", "xlam", "--reasoning-parser", "mine"]
    plugin = ["--reasoning-parser-plugin", "mine.py"]
    with Parrot(real_model, *flags(dialects.TEMPLATES["hermes"])[:2], *named, *plugin) as server:
        assert "tool calls in hermes syntax; reasoning ends at </think>" in server.log()
    assert "not 'mine'" in pagoda("serve", "nowhere", *named).stderr
    for flag, name in ("--tool-call-parser", "xlam"), ("--reasoning-parser", "holo2"):
        done = pagoda("serve", real_model, *flags(TEMPLATE), flag, name, "--load-format", "dummy")
        assert f"{flag}: Pagoda has no parser named {name}" in done.stderr and done.returncode == 1


@pytest.mark.parametrize("command", COMMANDS, ids=range(len(COMMANDS)))
def test_the_guides_commands_run(command, random_model, tmp_path, monkeypatch):
    """With a small model in place of the guide's, and on loopback."""
    monkeypatch.chdir(tmp_path)
    config = re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1]
    (tmp_path / "config.yaml").write_text(config.replace(REAL_MODEL, str(random_model)))
    settings, _, rest = command.replace(REAL_MODEL, str(random_model)).partition("pagoda ")
    environment = dict(setting.split("=") for setting in settings.split())
    rest = rest.replace("0.0.0.0", "127.0.0.1").replace("--port 8000", "")
    verb, *words = shlex.split(rest)
    if verb == "inspect":
        assert "fits              yes" in pagoda(verb, *words, env=os.environ | environment).stdout
        return
    if words[0] == "--config":
        words = [f"--config={words[1]}"]
    with Server(*words, key=environment.get("VLLM_API_KEY"), environment=environment) as server:
        assert server.complete(PROMPT, model="chat")["choices"]
