"""Several models from a file, who may use each, and changes to the file while they serve."""

import json
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from harness import BUILD, ROOT, Parrot, Server, pagoda, wait_until
from mock_hub import MODEL, MockHub
from operator_files import Files, run, tenant

from tests.bench import make_adapter
from tests.bench.make_model import Shapes, write_model

COMPLETIONS = "/v1/completions"
GREEDY = {"prompt": list(range(10, 50)), "max_tokens": 12, "temperature": 0, "ignore_eos": True}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
SMALL = ["--kv-cache-tokens", 16384, "--max-num-seqs", 8, "--threads", 1, "--block-size", 16]
SMALL += ["--deterministic"]


class ModelsFile:
    def __init__(self, folder, *entries):
        self.path = folder / "models.json"
        self.write(*entries)

    def write(self, *entries):
        """Saves the file as Notepad would."""
        text = json.dumps({"version": 1, "models": entries}, indent=1, default=str)
        draft = self.path.with_suffix(".draft")
        draft.write_text(text, encoding="utf-8-sig", newline="\r\n")
        draft.replace(self.path)

    def serve(self, *flags, kind=Server, **options):
        self.server = kind(f"--models={self.path}", *SMALL, *flags, **options)
        return self.server

    def change(self, *entries, waits=True):
        """Returns once the server has read the change, and if it `waits`, has acted on it."""
        read = re.compile("has been read|last good models file")
        before = len(read.findall(self.server.log()))
        self.write(*entries)
        self.server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(read.findall(self.server.log())) > before, "the file is read")
        if waits:
            self.settle()

    def settle(self):
        wait_until(lambda: self.server.metric("pagoda_models_loading") == 0, "the loads end")


def entry(name, model, **settings):
    return {"name": name, "model": model, "max_model_len": 2048, **settings}


def says(server, model=None, key=None, **fields):
    reply = server.post(COMPLETIONS, GREEDY | {"model": model} | fields, key=key)
    return reply["choices"][0]["text"]


def names(server, key=None):
    return [model["id"] for model in server.get("/v1/models", key=key)["data"]]


def assert_unknown(server, model, path=COMPLETIONS, key=None):
    error = server.request("POST", path, GREEDY | {"model": model}, key=key).error(404)
    assert (error["code"], error["param"]) == ("model_not_found", "model")
    return error["message"]


def is_failing(server):
    return server.metric("pagoda_models_reload_failing") == 1


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Three models' folders, and what each says to GREEDY when it is served alone."""
    folders, words = [], []
    for layers, vocabulary in (2, 512), (3, 512), (1, 1024):
        folder = tmp_path_factory.mktemp("weights")
        shapes = {"hidden": 64, "feed_forward": 128, "heads": 4, "kv_heads": 2}
        write_model(folder, Shapes(layers=layers, vocabulary=vocabulary, **shapes))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        with Server(folder, *SMALL) as server:
            folders.append(folder)
            words.append(says(server))
    assert len(set(words)) == 3
    return folders, words


class Gate:
    """A chat template whose load lasts until the test opens it."""

    def __init__(self, folder, name="gate"):
        self.path = folder / f"{name}.jinja"
        os.mkfifo(self.path)

    def open(self, template=TEMPLATE):
        self.path.write_text(template)


def test_every_route_goes_to_the_model_that_is_named(weights, tmp_path):
    (a, _, c), (from_a, _, from_c) = weights
    (tmp_path / "beside").symlink_to(c)
    (tmp_path / "own.jinja").write_text("own " + TEMPLATE)
    file = ModelsFile(
        tmp_path,
        entry("first", a, aliases=["gpt-4o", "first"]),
        entry("second", "beside", max_model_len=128, chat_template="own.jinja"),
    )
    with file.serve() as server:
        listed = server.get("/v1/models")["data"]
        assert [(model["id"], model["root"], model["max_model_len"]) for model in listed] == [
            ("first", "first", 2048),
            ("gpt-4o", "first", 2048),
            ("second", "second", 128),
        ]
        assert server.get("/v1/models/second") == listed[2]
        asked = [None, "first", "gpt-4o", "second"]
        assert [says(server, name) for name in asked] == [from_a, from_a, from_a, from_c]

        messages = [{"role": "user", "content": "Hi"}]
        bodies = {
            "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
            "/v1/messages": {"messages": messages, "max_tokens": 1},
            "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
        }
        for path, body in bodies.items():
            replies = [server.post(path, body | {"model": name}) for name in asked]
            alias = "gpt-4o" if path == "/v1/responses" else "first"  # It repeats its request.
            assert [reply["model"] for reply in replies] == ["first", "first", alias, "second"]
        for path, field in ("/tokenize", "count"), ("/v1/messages/count_tokens", "input_tokens"):
            first, second = (
                server.post(path, {"model": name, "messages": messages})[field]
                for name in ("first", "second")
            )
            assert first < second
        assert server.post("/detokenize", {"model": "second", "tokens": [600]})["prompt"]
        server.request("POST", "/detokenize", {"tokens": [600]}).error(400)
        assert server.get("/tokenizer_info")["chat_template"] == TEMPLATE
        assert server.get("/tokenizer_info?model=second")["chat_template"] == "own " + TEMPLATE
        for path in COMPLETIONS, "/tokenize", "/detokenize":
            assert_unknown(server, "third", path)

        page = server.succeed("GET", "/metrics").body.decode()
        for gauge in "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc":
            assert len(re.findall(rf"^vllm:{gauge}\{{", page, re.MULTILINE)) == 1
        ended = "vllm:request_success_total"
        assert [server.metric(ended, model_name=name) for name in ("first", "second")] == [12, 4]
        assert "gpt-4o" not in page


def test_a_tenant_sees_and_reaches_only_its_models(weights, tmp_path):
    (a, b, c), (_, from_b, _) = weights
    file = ModelsFile(
        tmp_path, entry("secret", a, aliases=["hush"]), entry("open", b), entry("more", c)
    )
    few = tenant("few") | {"models": ["open"]}
    files = Files(tmp_path, few, tenant("some") | {"models": ["secret", "open"]})
    with file.serve(*files.flags) as server:
        assert names(server) == names(server, "few") == names(server, "wrong") == ["open"]
        assert names(server, "some") == ["secret", "hush", "open"]
        assert says(server, key="few") == from_b
        for path in COMPLETIONS, "/tokenize", "/detokenize":
            assert assert_unknown(server, "secret", path, "few") == assert_unknown(
                server, "absent", path, "few"
            )
        assert "secret" not in assert_unknown(server, "hush", key="few")
        server.request("GET", "/v1/models/secret").error(404)
        server.request("GET", "/tokenizer_info?model=secret", key="few").error(404)
        says(server, "hush", key="some")

        def measured(key):
            page = server.succeed("GET", "/metrics", key=key).body.decode()
            return set(re.findall(r'model_name="(\w*)"', page))

        assert measured(None) == measured("few") == {"open"}
        assert measured("some") == {"open", "secret"}
        assert measured("root") == {"open", "secret", "more"}
        rows = files.query("select tenant, model from requests order by time")
        assert rows == [("few", "open"), ("some", "secret")]
        wait_until(lambda: re.search("tenant=some .* model=secret ", server.log()), "it is logged")

        files.write(few | {"models": []})
        wait_until(lambda: names(server) == [], "the tenants file is in force")
        assert measured(None) == {""}
        assert_unknown(server, None, key="few")


def test_models_are_added_replaced_and_removed(weights, tmp_path):
    (a, b, c), (from_a, from_b, from_c) = weights
    file = ModelsFile(tmp_path, entry("one", a))

    def cached(name):
        usage = server.post(COMPLETIONS, GREEDY | {"model": name})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with file.serve() as server:
        assert (cached("one"), cached("one")) == (0, 32)
        file.write(entry("one", a, aliases=["uno"]), entry("two", a))
        wait_until(lambda: names(server) == ["one", "uno", "two"], "the change is noticed")
        assert (cached("uno"), cached("two")) == (32, 0)

        file.change(entry("one", b), entry("two", a, seed=1))
        assert (cached("one"), cached("two")) == (0, 0)
        assert (says(server, "one"), says(server, "two")) == (from_b, from_a)
        counters = "vllm:request_success_total", "vllm:prefix_cache_hits_total"
        assert server.metrics(*counters, model_name="one") == [5, 96]

        link = tmp_path / "current"
        for target, words in (a, from_a), (c, from_c):
            link.unlink(missing_ok=True)
            link.symlink_to(target)
            file.change(entry("two", link))
            assert says(server) == words
        assert names(server) == ["two"]
        assert_unknown(server, "one")
        wait_until(lambda: server.metric("pagoda_models_loaded") == 1, "the others are unloaded")


def test_running_requests_finish_on_the_old_weights_and_new_ones_wait(weights, tmp_path):
    (a, b, c), (from_a, from_b, from_c) = weights
    file = ModelsFile(tmp_path, entry("one", a), entry("other", c))
    gate = Gate(tmp_path)
    # More choices than the model runs at once, so that some have not even begun.
    long = GREEDY | {"model": "one", "max_tokens": 300, "prompt": [GREEDY["prompt"]] * 16}
    with file.serve() as server, ThreadPoolExecutor() as pool:
        expected = says(server, "one", max_tokens=300)
        running = server.stream(COMPLETIONS, long)
        events = [next(running)]
        changed = entry("one", b, chat_template=gate.path), entry("other", c), entry("new", a)
        file.change(*changed, waits=False)
        waiting = [pool.submit(says, server, name) for name in ("one", "new")]
        server.send("POST", COMPLETIONS, GREEDY | {"model": "new"}).close()
        assert says(server, "other") == from_c
        assert names(server) == ["one", "other"] and server.health() == 200
        gate.open()
        assert [reply.result() for reply in waiting] == [from_b, from_a]
        texts = [""] * 16
        for event in [*events, *running][:-1]:
            for choice in event["choices"]:
                texts[choice["index"]] += choice["text"]
        assert texts == [expected] * 16


def test_a_file_that_changes_faster_than_it_loads_still_takes_effect(weights, tmp_path):
    (a, _, _), _ = weights
    file = ModelsFile(tmp_path, entry("one", a))
    gates = {length: Gate(tmp_path, length) for length in (100, 200, 300)}
    with file.serve() as server:
        for length, gate in gates.items():
            file.change(entry("one", a, max_model_len=length, chat_template=gate.path), waits=False)
        for length in 100, 300:
            gates[length].open()
            wait_until(
                lambda n=length: server.get("/v1/models/one")["max_model_len"] == n, "it serves"
            )


def test_a_version_stays_until_its_last_request_has_ended(weights, tmp_path):
    (a, b, _), _ = weights
    file = ModelsFile(tmp_path, entry("one", a))
    with file.serve(kind=Parrot) as server:
        held = server.send("POST", COMPLETIONS, GREEDY | {"cache_salt": "hold"})
        server.wait_for_requests(1)
        for name in "one", "two":
            file.change(entry(name, b))
            says(server, name)
            assert server.metrics("pagoda_models_loaded", "pagoda_requests_in_flight") == [2, 1]
        held.close()
        wait_until(lambda: server.metric("pagoda_models_loaded") == 1, "it is unloaded")


def test_one_models_backlog_does_not_shut_out_another(weights, tmp_path):
    (a, b, _), _ = weights
    file = ModelsFile(tmp_path, entry("flooded", a), entry("quiet", b))
    flood = GREEDY | {"model": "flooded", "prompt": [[10]] * 200, "cache_salt": "hold"}
    with file.serve("--max-queued-requests", 2, kind=Parrot) as server:
        with closing(server.send("POST", COMPLETIONS, flood)):
            server.wait_for_requests(200)
            assert server.request("POST", COMPLETIONS, flood).error(429)["code"] == "queue_full"
            server.succeed("POST", COMPLETIONS, GREEDY | {"model": "quiet"})


def test_a_bad_entry_or_a_failed_load_leaves_everything_serving(weights, tmp_path):
    (a, b, _), (from_a, from_b, _) = weights
    good = entry("one", a), entry("two", b)
    file = ModelsFile(tmp_path, *good)
    gate = Gate(tmp_path)
    (tmp_path / "empty").mkdir()
    faults = {
        "model 'one': unknown key 'max_len'": [entry("one", b, max_len=5)],
        "'one' is the name of two": [good[0], good[0]],
        "model 'one' did not load": [entry("one", "empty"), good[1]],
        "model 'next' did not load": [entry("next", "empty", aliases=["one"])],
        "--tool-call-parser": [good[0], entry("two", a, tool_call_parser="nonsense")],
    }
    with file.serve() as server, ThreadPoolExecutor() as pool:
        for words, entries in faults.items():
            file.change(*entries)
            assert is_failing(server) and words in server.log()
            assert names(server) == ["one", "two"]
            assert (says(server), says(server, "two")) == (from_a, from_b)
            file.change(*good)
            assert not is_failing(server)
        assert server.log().count("' is ready") == 2

        file.change(entry("one", b, chat_template=gate.path), good[1], waits=False)
        waiting = pool.submit(says, server, "one")
        gate.open("{% broken")
        assert waiting.result() == from_a


@contextmanager
def stalled_hub(folder, cache):
    """A hub that has the folder's files but does not answer yet, and the variables that name it."""
    with MockHub({path.name: path.read_bytes() for path in folder.iterdir()}) as hub:
        hub.answering.clear()
        yield hub, {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(cache)}


def test_a_download_holds_up_nothing(weights, tmp_path):
    (a, b, c), (from_a, from_b, from_c) = weights
    file = ModelsFile(tmp_path, entry("one", a))
    with stalled_hub(b, tmp_path) as (hub, variables):
        with file.serve(environment=variables) as server:
            file.change(entry("one", MODEL), entry("two", c), waits=False)
            assert (says(server, "one"), says(server, "two")) == (from_a, from_c)
            hub.answering.set()
            file.settle()
            assert says(server, "one") == from_b


def test_a_wait_has_a_limit_and_a_load_does_not_delay_a_stop(weights, tmp_path):
    (a, b, _), _ = weights
    file = ModelsFile(tmp_path, entry("one", a))
    with file.serve("--queue-timeout", 1) as server:
        file.change(entry("one", b, chat_template=Gate(tmp_path).path), waits=False)
        assert server.request("POST", COMPLETIONS, GREEDY).error(503)["code"] == "queue_timeout"
    assert "stopped while loading" in server.log()


def test_a_server_does_not_start_without_all_its_models(weights, tmp_path):
    (a, _, _), _ = weights
    file = ModelsFile(tmp_path, entry("one", a), entry("two", tmp_path), entry("three", a))
    done = pagoda("serve", "--models", file.path, "--port", 0, "--device", "cpu", *SMALL)
    assert done.returncode == 1 and "pagoda: model 'two': " in done.stderr
    assert "'three'" not in done.stderr


# With huge pages, the first use of a KV block anywhere in the pool would look like a leak of 2 MiB.
WITH_SMALL_PAGES = """
import ctypes, os, sys
PR_SET_THP_DISABLE = 41
ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
os.execv(sys.argv[1], sys.argv[1:])
"""


def resident_bytes(server):
    pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def test_a_hundred_replacements_under_load_lose_no_request_and_no_memory(weights, tmp_path):
    folders, words = weights
    file = ModelsFile(tmp_path, entry("one", folders[0]))
    done = threading.Event()

    def keep_asking():
        heard = []
        while not done.is_set():
            heard.append(says(server, "one"))
        return heard

    launcher = [sys.executable, "-c", WITH_SMALL_PAGES]
    with file.serve(launcher=launcher) as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(3)]
        sizes = []
        try:
            for turn in range(1, 101):
                file.change(entry("one", folders[turn % 3], seed=turn))
                assert says(server, "one") == words[turn % 3]
                sizes.append(resident_bytes(server))
        finally:
            done.set()
        heard = [text for client in clients for text in client.result()]
        assert set(heard) <= set(words)
        assert server.metric("vllm:request_success_total", finished_reason="length") == (
            len(heard) + 100
        )
        wait_until(lambda: server.metric("pagoda_models_loaded") == 1, "the old ones are unloaded")
    # Sixty loads lie between the two, and the smallest model's weights alone are 200 KB.
    # A sanitizer keeps what is freed, and looks for leaks itself.
    assert min(sizes[80:]) - min(sizes[20:40]) < 4 << 20 or BUILD.name in ("asan", "tsan")


LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def adapters(weights, tmp_path_factory):
    """Two adapters of the first model, and the logprobs of it and of each, by vLLM's flags."""
    (a, _, _), _ = weights
    x, y = (make_adapter.write(a, tmp_path_factory.mktemp("adapter"), rank) for rank in (8, 16))
    flags = ["--enable-lora", "--max-loras", 2, "--max-lora-rank", 16]
    modules = [f"x={x}", json.dumps({"name": "y", "path": str(y), "base_model_name": "base"})]
    with Server(a, *SMALL, *flags, "--lora-modules", *modules) as server:
        found = [scores(server, name) for name in (None, "x", "y")]
        assert "VLLM_ALLOW_RUNTIME" in server.request("POST", LOAD, {}).error(404)["message"]
        server.request("POST", UNLOAD, {"lora_name": "x"}).error(404)
        assert server.metric("vllm:lora_requests_info", max_lora=2) > 1e9
    assert len(set(found)) == 3
    return (x, y), found


def scores(server, model, key=None):
    reply = server.post(COMPLETIONS, GREEDY | {"model": model, "logprobs": 0}, key=key)
    assert model in (None, reply["model"])
    return tuple(reply["choices"][0]["logprobs"]["token_logprobs"])


def load(server, name, path, key=None, **fields):
    body = {"lora_name": name, "lora_path": str(path), **fields}
    return server.request("POST", LOAD, body, key=key)


def test_adapters_are_loaded_replaced_and_unloaded_by_route(weights, adapters, tmp_path):
    (a, _, _), _ = weights
    (x, y), (plain, with_x, with_y) = adapters
    flags = ["--enable-lora", "--served-model-name", "base"]
    with Server(a, *SMALL, *flags, environment={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        assert load(server, "sql", x).body == b"Success: LoRA adapter 'sql' added successfully."
        assert (scores(server, "sql"), scores(server, None)) == (with_x, plain)
        listed = server.get("/v1/models/sql")
        assert (listed["parent"], listed["root"]) == ("base", "sql")

        too_wide = make_adapter.write(a, tmp_path, 32)
        refusals = [
            (load(server, "sql", y), 400, "lora_name"),
            (load(server, "base", y, load_inplace=True), 400, "lora_name"),
            (load(server, "a\nb", y), 400, "lora_name"),
            (load(server, "new", ""), 400, "lora_path"),
            (load(server, "new", f"{y}\0"), 400, "lora_path"),
            (load(server, "new", y, model="sql"), 400, "model"),
            (load(server, "new", tmp_path / "absent"), 404, "lora_path"),
            (load(server, "sql", too_wide, load_inplace=True), 400, "lora_path"),
            (server.request("POST", UNLOAD, {"lora_name": "base"}), 404, "lora_name"),
            (server.request("POST", UNLOAD, {}), 400, "lora_name"),
        ]
        for reply, status, field in refusals:
            assert reply.error(status)["param"] == field
        assert names(server) == ["base", "sql"] and not is_failing(server)
        assert scores(server, "sql") == with_x

        assert load(server, "sql", y, load_inplace=True).status == 200
        assert scores(server, "sql") == with_y
        counters = "pagoda_adapter_requests_total", "pagoda_adapter_generation_tokens_total"
        assert server.metrics(*counters, model_name="base", adapter="sql") == [3, 36]
        server.succeed("POST", UNLOAD, {"lora_name": "sql"})
        assert_unknown(server, "sql")
        wait_until(lambda: server.metric("pagoda_models_loaded") == 1, "the adapters are freed")


def test_an_adapter_may_belong_to_one_tenant(weights, adapters, tmp_path):
    (a, b, _), _ = weights
    (x, y), (_, with_x, with_y) = adapters
    own = {"sql": x, "legal": {"path": y, "tenant": "search"}}
    file = ModelsFile(tmp_path, entry("other", b), entry("chat", a, adapters=own))
    files = Files(tmp_path, tenant("search") | {"models": ["chat"]}, tenant("support"))
    with file.serve(*files.flags) as server:
        assert names(server, "search") == ["chat", "sql", "legal"]
        assert (names(server, "support"), names(server)) == (
            ["other", "chat", "sql"],
            ["chat", "sql"],
        )
        assert scores(server, "legal", "search") == with_y
        assert scores(server, "sql", "support") == with_x
        assert_unknown(server, "legal", key="support")
        rows = files.query("select tenant, model, adapter from requests order by time")
        assert rows == [("search", "chat", "legal"), ("support", "chat", "sql")]
        wait_until(lambda: "model=chat adapter=legal " in server.log(), "it is logged")
        for key, is_shown in (None, False), ("support", False), ("search", True), ("root", True):
            assert (b"legal" in server.succeed("GET", "/metrics", key=key).body) == is_shown

        load(server, "mine", x, key="search").error(403)
        server.request("POST", UNLOAD, {"lora_name": "legal"}, key="search").error(403)
        assert load(server, "mine", x, key="root", tenant="support").status == 200
        assert load(server, "legal", x, key="root", load_inplace=True).status == 200
        assert scores(server, "mine", "support") == scores(server, "legal", "search") == with_x
        assert_unknown(server, "mine", key="search")
        assert_unknown(server, "legal", key="support")


def test_adapters_follow_the_file_and_their_model(weights, adapters, tmp_path):
    (a, _, c), (_, _, from_c) = weights
    (x, y), (_, with_x, with_y) = adapters
    file = ModelsFile(tmp_path, entry("chat", a, adapters={"sql": x}))
    with file.serve("--allow-runtime-lora-updating") as server:
        assert load(server, "added", x).status == 200
        file.change(entry("chat", a, adapters={"sql": y, "more": x}))
        assert [scores(server, name) for name in ("sql", "more")] == [with_y, with_x]
        assert server.log().count("model 'chat' is loading") == 1

        file.change(entry("chat", a, seed=1, adapters={"sql": y}))
        assert names(server) == ["chat", "sql", "added"] and scores(server, "added") == with_x
        wait_until(lambda: server.metric("pagoda_models_loaded") == 3, "the old ones are unloaded")

        # They do not fit a model with fewer layers, so they stay with the one that they had.
        file.change(entry("chat", c, adapters={"sql": y}))
        assert is_failing(server) and "adapter 'sql' did not load" in server.log()
        assert (says(server, "chat"), scores(server, "sql")) == (from_c, with_y)

        file.change(entry("chat", c))
        assert names(server) == ["chat"] and not is_failing(server)


def test_an_adapters_download_holds_up_no_other_change(weights, adapters, tmp_path):
    (a, b, _), (_, from_b, _) = weights
    (x, y), (_, with_x, with_y) = adapters
    file = ModelsFile(tmp_path, entry("chat", a, enable_lora=True))
    with stalled_hub(x, tmp_path) as (hub, variables):
        server = file.serve("--allow-runtime-lora-updating", environment=variables)
        with server, ThreadPoolExecutor() as pool:
            try:
                far = pool.submit(load, server, "far", MODEL)
                wait_until(lambda: hub.requests, "the download begins")
                load(server, "far", y, load_inplace=True).error(409)
                file.change(entry("chat", a, adapters={"near": y}), entry("two", b), waits=False)
                assert (scores(server, "near"), says(server, "two")) == (with_y, from_b)
            finally:
                hub.answering.set()
            assert far.result().status == 200 and scores(server, "far") == with_x


def test_the_old_version_serves_while_a_drafter_downloads(weights, tmp_path):
    (a, b, _), (from_a, from_b, _) = weights
    file = ModelsFile(tmp_path, entry("one", a))
    with stalled_hub(a, tmp_path) as (hub, variables):
        with file.serve(environment=variables) as server:
            file.change(entry("one", b, spec_model=MODEL, spec_method="draft_model"), waits=False)
            assert says(server) == from_a
            hub.answering.set()
            file.settle()
            assert says(server) == from_b
        variables["HF_HUB_CACHE"] = str(tmp_path / "other")
        _, drafter = run("pull", "--models", file.path, environment=variables).split()
    assert (Path(drafter) / "model.safetensors").stat().st_size > 0


def test_the_routes_work_on_what_serves_after_a_failed_load(weights, adapters, tmp_path):
    (a, _, _), _ = weights
    (x, y), (_, with_x, _) = adapters
    own = {"legal": {"path": y, "tenant": "search"}}
    file = ModelsFile(tmp_path, entry("chat", a, adapters=own))
    files = Files(tmp_path, tenant("search"), tenant("support"))
    with file.serve(*files.flags) as server:
        for model, fault in (a, [entry("bad", tmp_path)]), (tmp_path, []):
            file.change(entry("chat", model, enable_lora=True), *fault)
            assert is_failing(server)
            assert load(server, "legal", x, key="root", load_inplace=True).status == 200
            assert scores(server, "legal", "search") == with_x
            assert_unknown(server, "legal", key="support")


def test_adapters_load_together_and_a_bad_one_stops_the_start(weights, adapters, tmp_path):
    (a, _, _), _ = weights
    (x, y), (_, with_x, with_y) = adapters
    modules = [f"a{i}={(x, y)[i % 2]}" for i in range(9)]
    with Server(a, *SMALL, "--lora-modules", *modules) as server:
        assert [scores(server, f"a{i}") for i in range(9)] == ([with_x, with_y] * 5)[:9]
        news = re.findall(r"adapter 'a\d' is (\w+)", server.log())
        assert news[:5] == ["loading"] * 4 + ["ready"]
    flags = ["--port", 0, "--device", "cpu", "--lora-modules", f"bad={tmp_path}", *modules]
    done = pagoda("serve", a, *SMALL, *flags)
    assert done.returncode == 1 and "pagoda: adapter 'bad': " in done.stderr


def test_routers_are_told_which_adapters_have_requests(weights, tmp_path):
    (a, _, _), _ = weights
    parrots = Shapes(layers=1, hidden=32, feed_forward=32, heads=1, kv_heads=1, vocabulary=512)
    write_model(tmp_path, parrots)
    path = make_adapter.write(tmp_path, tmp_path / "adapter")
    with Parrot(a, "--lora-modules", f"x={path}", f'"y"={path}', f"idle={path}") as server:
        held = server.send("POST", COMPLETIONS, GREEDY | {"model": '"y"', "cache_salt": "hold"})
        slow = GREEDY | {"model": "x", "priority": 10**6}
        with closing(held), closing(server.stream(COMPLETIONS, slow)) as running:
            next(running)
            server.wait_for_requests(2)
            labels = {"running_lora_adapters": "x", "waiting_lora_adapters": r"\"y\""}
            assert server.metric("vllm:lora_requests_info", **labels) > 1e9
            assert server.metric("pagoda_model_requests_in_flight") == 2


def test_pull_and_inspect_take_the_file(weights, adapters, tmp_path):
    (a, b, _), _ = weights
    (x, _), _ = adapters
    file = ModelsFile(tmp_path, entry("one", a, adapters={"sql": MODEL}), entry("two", b))
    with MockHub({path.name: path.read_bytes() for path in x.iterdir()}) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path)}
        first, adapter, second = run("pull", "--models", file.path, environment=variables).split()
    assert (Path(first), Path(second)) == (a, b)
    name = "adapter_model.safetensors"
    assert (Path(adapter) / name).read_bytes() == (x / name).read_bytes()
    report = run("inspect", "--models", file.path, "--device", "cpu")
    assert re.findall(r"^\[(\w+)\]|^layers +(\d)", report, re.MULTILINE) == [
        ("one", ""),
        ("", "2"),
        ("two", ""),
        ("", "3"),
    ]


def test_the_guide_shows_the_example():
    example = (ROOT / "config/examples/models.json").read_text()
    assert example in (ROOT / "docs/guide/several-models.md").read_text()
