"""The rules of the layout, and the benchmark's tools."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import Server
from tokenizers import Tokenizer

from tests import check_includes
from tests.bench import load, make_model


@pytest.mark.parametrize(
    ("folder", "header", "allowed"),
    [
        ("engine", '"kernels/backend.h"', True),
        ("scheduler", '"kvcache/pool.h"', True),
        ("server", "<sys/types.h>", True),
        ("server", '"kernels/backend.h"', False),
        ("server", "<scheduler/scheduler.h>", False),
        ("server", '"engine/../kernels/backend.h"', False),
        ("kernels", '"kvcache/pool.h"', False),
        ("kernels", '"backend.h"', False),
        ("engine", '"tests/unit/scratch.h"', False),
    ],
)
def test_the_include_rule(tmp_path, monkeypatch, folder, header, allowed):
    monkeypatch.chdir(tmp_path)
    source = Path(folder, "source.c")
    source.parent.mkdir()
    source.write_text(f"#include {header}\n")
    assert len(list(check_includes.faults(source))) == (0 if allowed else 1)


def write_sources(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return [Path(name) for name in texts]


@pytest.mark.parametrize(
    ("includes", "count"),
    [
        ({"a.h": "b.h", "b.h": "a.h"}, 1),
        ({"x/a.c": "y/a.h", "y/a.c": "x/a.h"}, 1),
        ({"x/a.c": "y/a.h", "y/a.c": "z/a.h", "z/deep/a.c": "x/deep/a.h"}, 1),
        ({"x/a.c": "x/deep/a.h", "x/deep/a.c": "x/b.h"}, 1),
        ({"a.c": "x/a.h", "x/a.c": "y/a.h", "x/b.c": "x/a.h", "y/a.c": "y/deep/a.h"}, 0),
    ],
)
def test_a_cycle_of_files_or_folders_is_found(tmp_path, monkeypatch, includes, count):
    monkeypatch.chdir(tmp_path)
    texts = {f"engine/{name}": f'#include "engine/{header}"\n' for name, header in includes.items()}
    assert len(list(check_includes.cycles(write_sources(texts)))) == count


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("typedef enum {\n    SMALL,\n} Tile;\n", 1),
        ("struct Tile {\n    int rows;\n};\n", 1),
        ("typedef void Tile(int rows);\n", 1),
        ("typedef TAILQ_HEAD(, Row) Tile;\n", 1),
        ("using Tile = int;\n", 1),
        ("typedef struct Tile Tile;\n", 0),
        ("typedef Tile Tiles[2];\n", 0),
    ],
)
def test_a_type_that_is_defined_twice_is_found(tmp_path, monkeypatch, text, count):
    monkeypatch.chdir(tmp_path)
    texts = {"engine/a.c": "typedef struct {\n    int rows;\n} Tile;\n", "kernels/b.cu": text}
    assert len(list(check_includes.repeated_types(write_sources(texts)))) == count


def test_the_random_model_has_as_many_parameters_as_llama_3_1_8b():
    shapes = make_model.Shapes().tensors().values()
    assert sum(map(math.prod, shapes)) == 8_030_261_248


def test_the_random_models_tokenizer_loses_nothing(random_model):
    tokenizer = Tokenizer.from_file(str(random_model / "tokenizer.json"))
    text = " ab c" + "".join(map(chr, range(300)))
    assert tokenizer.encode(text).tokens[:2] == ["Ġab", "Ġc"]
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_figures_span_the_first_request_to_the_last_token():
    timings = [load.Timing(10, [10.5, 10.75, 11], 6), load.Timing(11, [12, 12.25, 14], 6)]
    assert load.figures(load.Traffic(100, 3, streams=2), timings) == {
        "wall_s": 4,
        "output_tok_s": 1.5,
        "prompt_tok_s": 50,
        "first_ms_p50": 1000,
        "first_ms_p99": 1000,
        "gap_ms_p50": 250,
        "gap_ms_p99": 1750,
    }


def test_a_workload_does_the_work_that_it_counts(tmp_path, capsys):
    shapes = make_model.Shapes(1, 32, 32, heads=2, kv_heads=1, vocabulary=load.TOKEN_IDS.stop)
    make_model.write_model(tmp_path, shapes)
    with Server(tmp_path, "--api-key", "made-up", key="made-up") as server:
        load.report(load.Target(server.url, keys={"busy": "made-up"}), ["cpu1"])
        server.wait_until_idle()
        warm_up = 8
        assert server.metric("vllm:generation_tokens_total") == warm_up + 3 * 64
    assert json.loads(capsys.readouterr().out)["workload"] == "cpu1"


def test_conversations_go_on_from_a_shared_prefix(tmp_path):
    shapes = make_model.Shapes(1, 32, 32, heads=2, kv_heads=1, vocabulary=load.TOKEN_IDS.stop)
    make_model.write_model(tmp_path, shapes)
    talk = load.Traffic(32, 2, 1, rounds=3, shared_tokens=64, turn_tokens=16, conversations=2)
    with Server(tmp_path, "--served-model-name", "talker", "--block-size", 16) as server:
        (timings,) = load.play(load.Target(server.url, ["talker"]), [talk])
        server.wait_until_idle()
        assert len(timings) == 6
        assert server.metric("vllm:prompt_tokens_total") == 6 * talk.all_prompt_tokens
        assert server.metric("vllm:prefix_cache_hits_total") == 64 + 2 * (96 + 112)


def usage(completion_tokens=8, **more):
    return json.dumps(
        {"usage": {"prompt_tokens": 16, "completion_tokens": completion_tokens} | more}
    )


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([usage()], "without \\[DONE\\]"),
        ([usage(7), "[DONE]"], "but got \\(16, 7\\)"),
        ([usage(prompt_tokens_details={"cached_tokens": 16}), "[DONE]"], "prefix cache"),
        (['{"error": "broken"}'], "a stream failed: broken"),
    ],
)
def test_a_server_that_skips_work_gets_no_figure(events, message):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f"data: {event}\n\n" for event in events).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        target = load.Target(f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(load.BenchError, match=message):
            load.client_process(target, load.Traffic(16, 8, 1), load.Prompt([], 0), [(0, "any")])
