"""`pagoda pull`, and the cache as `inspect` and `serve` use it, against a mock hub."""

import fcntl
import json
import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import gguf_files
import image_gguf
import image_models
import pytest
import torch
from harness import PAGODA, PATIENCE, Server
from huggingface_hub import hf_hub_download, scan_cache_dir
from mock_hub import MODEL, MockHub, etag

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NEEDED = ["config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"]


class User:
    """Someone with an HF_HOME of their own, whose hub is the mock."""

    def __init__(self, hub, home):
        self.hub = hub
        self.home = home
        self.cache = home / "hub"
        self.folder = self.cache / "models--acme--tiny"
        self.environment = {"HF_HOME": str(home), "HF_ENDPOINT": hub.url}

    def start(self, *words, stderr=subprocess.PIPE, **variables):
        environment = self.environment | variables
        return subprocess.Popen(
            [PAGODA, *words], env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
        )

    def run(self, *words, succeeds, **variables):
        process = self.start(*words, **variables)
        output, log = process.communicate(timeout=PATIENCE)
        assert process.returncode == (0 if succeeds else 1), log
        return output.strip(), log

    def pull(self, *flags, **variables):
        return Path(self.run("pull", MODEL, *flags, succeeds=True, **variables)[0])

    def fail_to_pull(self, model=MODEL, *flags, **variables):
        return self.run("pull", model, *flags, succeeds=False, **variables)[1]

    def inspect(self):
        return self.run("inspect", MODEL, "--device", "cpu", succeeds=True)[1]

    def fetch_with_python(self, name):
        return hf_hub_download(
            MODEL, name, cache_dir=self.cache, endpoint=self.hub.url, token=False, etag_timeout=10
        )

    def weights_blob(self, suffix=""):
        return self.folder / "blobs" / (etag(WEIGHTS, self.hub.files[WEIGHTS]) + suffix)

    def leave_unfinished(self, content):
        self.weights_blob().parent.mkdir(parents=True)
        self.weights_blob(".incomplete").write_bytes(content)


@pytest.fixture
def hub(random_model):
    with MockHub(contents(random_model)) as hub:
        yield hub


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path / "home")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def ranges(hub):
    return [request.headers.get("Range") for request in hub.requests if request.to_storage]


def shard(hub, *names):
    weights = hub.files.pop(WEIGHTS)
    hub.files[INDEX] = json.dumps({"weight_map": dict(enumerate(names))}).encode()
    hub.files |= {name: weights + str(name).encode() for name in names if isinstance(name, str)}


def test_only_the_needed_files_are_fetched_and_only_once(hub, user):
    needed = hub.files | {"chat_template.jinja": b"{{ x }}", "generation_config.json": b"{}"}
    others = ["README.md", "pytorch_model.bin", "onnx/config.json", "consolidated.safetensors"]
    hub.files = needed | dict.fromkeys(others, b"unwanted")
    snapshot = user.pull()
    assert snapshot == user.folder / "snapshots" / hub.commit
    assert contents(snapshot) == needed
    assert user.pull() == snapshot
    assert sorted(hub.downloads()) == sorted(needed)


def test_a_template_for_tools_is_fetched_from_its_folder(hub, user):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files[name] = b"{{ tools }}"
    assert (user.pull() / name).read_bytes() == hub.files[name]


def test_the_files_of_sentence_transformers_modules_are_fetched(hub, user):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{k}"} for path, k in modules]
    needed = hub.files | {
        "modules.json": json.dumps(listed).encode(),
        "sentence_bert_config.json": b'{"max_seq_length": 9}',
        "1_Pooling/config.json": b'{"pooling_mode": "mean"}',
        "2_Dense/config.json": b'{"out_features": 8}',
        "2_Dense/model.safetensors": b"weights",
    }
    hub.files = needed | {"2_Dense/pytorch_model.bin": b"unwanted"}
    snapshot = user.pull()
    assert sorted(hub.downloads()) == sorted(needed)
    # As another program may have left the cache.
    (snapshot / "1_Pooling/config.json").unlink()
    flags = ["--device", "cpu", "--load-format", "dummy"]
    report = user.run("inspect", MODEL, *flags, succeeds=True)[0]
    assert "MEAN, to an embedding of 8 dimensions" in report


def test_weights_are_not_fetched_for_dummy_ones_but_are_afterwards(hub, user):
    for _ in range(2):
        user.run("inspect", MODEL, "--device", "cpu", "--load-format", "dummy", succeeds=True)
    assert sorted(hub.downloads()) == sorted(hub.files.keys() - {WEIGHTS})
    with Server(MODEL, environment=user.environment):
        assert sorted(hub.downloads()) == sorted(hub.files)


def test_inspect_needs_only_the_small_files(hub, user):
    flags = ["--device", "cpu", "--kv-cache-tokens", "512"]
    *before, note = user.run("inspect", MODEL, *flags, succeeds=True)[0].splitlines()
    assert "its small files" in note
    assert not any(WEIGHTS in request.path for request in hub.requests)
    user.pull()
    after = user.run("inspect", MODEL, *flags, succeeds=True)[0].splitlines()
    # Dummy weights have their norms in float32, so only the bytes differ.
    assert after[:2] == before[:2] and after[4:] == before[-len(after[4:]) :]


def test_inspect_knows_a_repository_with_no_safetensors(hub, user):
    hub.files["tiny-Q8_0.gguf"] = hub.files.pop(WEIGHTS)
    assert "it has GGUF files for :Q8_0" in user.run("inspect", MODEL, succeeds=False)[1]


@pytest.mark.parametrize(
    ("changes", "cause", "advice"),
    [
        ({"model_type": "llama9", "index_topk": 8}, '"llama9"', ["sparse", "family llama"]),
        ({"model_type": "other", "num_experts": 8}, '"other"', ["family qwen3_moe"]),
        (
            {"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]},
            '"mpnet"',
            ["family bert"],
        ),
        ({"quantization_config": {"quant_method": "hqq"}}, '"hqq"', ["release in 16 bits"]),
        ({"is_causal": False}, "is_causal", ["family llama that does without"]),
    ],
)
def test_inspect_names_the_nearest_thing_that_works(hub, user, changes, cause, advice):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | changes).encode()
    report, log = user.run("inspect", MODEL, succeeds=False)
    assert cause in log and all(words in report for words in advice), report


def test_inspect_names_a_type_that_would_fit(user):
    def report(layers):
        shapes = {"hidden_size": 8192, "intermediate_size": 2**17, "num_attention_heads": 64}
        overrides = json.dumps(shapes | {"num_hidden_layers": layers})
        flags = ["--device", "cpu", "--hf-overrides", overrides]
        return user.run("inspect", MODEL, *flags, succeeds=True)[0]

    vast = report(250)
    taken, free = map(float, re.search(r"take (\S+) GiB, and (\S+) GiB is free", vast).groups())
    twice_too_large = report(min(int(500 * free / taken) + 1, 250))
    assert "nearest           a GGUF file of it in Q" in twice_too_large


def test_an_index_names_the_shards(hub, user):
    shard(hub, "a.safetensors", "b.safetensors", "a.safetensors")
    hub.files[INDEX] += b" " * 30_000_000  # As long as that of Qwen3-Next in NVFP4.
    needed = dict(hub.files)
    hub.files["consolidated.safetensors"] = b"unwanted"
    snapshot = user.pull()
    assert contents(snapshot) == needed
    assert user.pull(HF_HUB_OFFLINE="1") == snapshot
    (snapshot / "b.safetensors").resolve().unlink()
    assert "not complete" in user.fail_to_pull(HF_HUB_OFFLINE="1")
    assert contents(user.pull()) == needed


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config.json", {"model_type": "rwkv"}, 'model_type "rwkv" is not one of'),
        ("config.json", {"quantization_config": {"quant_method": "hqq"}}, '"hqq" is not supp'),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, '"Lowercase" is not supp'),
        ("tokenizer_config.json", {"chat_template": "{% if %}"}, "chat_template: "),
    ],
)
def test_what_the_small_files_show_is_refused_before_the_weights(hub, user, name, changes, message):
    hub.files[name] = json.dumps(json.loads(hub.files[name]) | changes).encode()
    for words in [["serve", MODEL, "--port", "0", "--device", "cpu"], ["pull", MODEL]]:
        assert message in user.run(*words, succeeds=False)[1]
    assert WEIGHTS not in hub.downloads()


def test_a_flag_that_the_model_rules_out_is_refused_before_the_weights(hub, user):
    _, log = user.run("inspect", MODEL, "--max-model-len", "9999999", succeeds=False)
    assert "but the model's context is" in log and WEIGHTS not in hub.downloads()


def test_the_disk_must_have_room_for_all_the_shards(hub, user, tmp_path):
    shard(hub, *(f"{part}.safetensors" for part in range(4)))
    hub.weights_headers = {"X-Linked-Size": shutil.disk_usage(tmp_path).free // 2}
    assert "the disk is too full" in user.fail_to_pull()
    assert ranges(hub) == []


@pytest.mark.parametrize(("name", "change"), [(WEIGHTS, -99), (WEIGHTS, 99), ("config.json", -9)])
def test_a_pull_mends_a_cached_file_of_the_wrong_size(hub, user, name, change):
    os.truncate(user.pull() / name, len(hub.files[name]) + change)
    hub.requests.clear()
    assert contents(user.pull()) == hub.files
    assert hub.downloads() == [name]


def test_huggingface_hub_uses_what_pagoda_fetched(hub, user):
    snapshot = user.pull()
    hub.requests.clear()
    assert [user.fetch_with_python(name) for name in NEEDED] == [f"{snapshot}/{n}" for n in NEEDED]
    assert hub.downloads() == []
    scan = scan_cache_dir(user.cache)
    assert scan.warnings == []
    assert [(repo.repo_id, set(repo.refs)) for repo in scan.repos] == [(MODEL, {"main"})]


def test_pagoda_completes_what_huggingface_hub_fetched(hub, user):
    for name in NEEDED:
        user.fetch_with_python(name)
    hub.files["generation_config.json"] = b"{}"
    hub.requests.clear()
    user.inspect()
    assert hub.downloads() == ["generation_config.json"]
    hub.requests.clear()
    user.inspect()
    assert hub.requests == []


def test_a_hub_that_never_answers_does_not_stop_a_cached_model(hub, user):
    for name in NEEDED:
        user.fetch_with_python(name)
    hub.answering.clear()
    assert "using the cached files" in user.inspect()


def test_only_a_pull_moves_to_a_newer_commit_and_only_when_it_is_whole(hub, user):
    old = user.pull()
    hub.commit = "2" * 40
    hub.files[WEIGHTS] += b"newer"
    hub.requests.clear()
    user.inspect()
    assert hub.requests == []

    hub.sent_instead[WEIGHTS] = bytes(len(hub.files[WEIGHTS]))
    user.fail_to_pull()
    assert user.pull(HF_HUB_OFFLINE="1") == old
    hub.sent_instead.clear()
    assert contents(user.pull()) == hub.files
    assert (user.folder / "refs/main").read_text() == hub.commit
    assert set(hub.downloads()) == {WEIGHTS}


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", "1" * 40])
def test_a_revision_is_remembered(hub, user, revision):
    hub.revisions = ["v1.0", "refs/pr/7"]
    snapshot = user.pull("--revision", revision)
    assert user.pull("--revision", revision, HF_HUB_OFFLINE="1") == snapshot
    assert "HF_HUB_OFFLINE" in user.fail_to_pull(HF_HUB_OFFLINE="1")


def test_offline_asks_nothing(hub, user):
    assert "HF_HUB_OFFLINE is set" in user.fail_to_pull(HF_HUB_OFFLINE="1")
    assert hub.requests == []


@pytest.mark.parametrize("token", ["made-up", " made-up\r\n"])
def test_the_token_stays_with_the_hub(hub, user, token):
    _, log = user.run("pull", MODEL, succeeds=True, HF_TOKEN=token)
    sent = {(request.to_storage, request.headers.get("Authorization")) for request in hub.requests}
    assert sent == {(False, "Bearer made-up"), (True, None)}
    assert "made-up" not in log


def test_a_token_is_never_sent_broken_or_in_the_clear_unasked(hub, user):
    assert "more than one word" in user.fail_to_pull(HF_TOKEN="made\r\nX-Up: 1")
    user.fail_to_pull(HF_TOKEN="made-up", HF_ENDPOINT=hub.url.removeprefix("http://"))
    assert hub.requests == []


def test_the_rate_limit_is_waited_out_unless_the_cache_will_do(hub, user):
    spent = {"RateLimit": '"api";r=0;t=0'}
    hub.limits = {1: spent, 3: {"RateLimit": '"resolvers";r=10;t=9999', "Retry-After": 1}}
    path, log = user.run("pull", MODEL, succeeds=True)
    assert contents(Path(path)) == hub.files and log.count("no more requests for 1 s") == 2

    hub.limits = {len(hub.requests) + 1: {"RateLimit": '"api";r=0;t=9999'}}
    assert "for 10000 s; it allows more with HF_TOKEN" in user.fail_to_pull()
    shutil.rmtree(user.folder / ".no_exist")
    hub.limits = {len(hub.requests) + 1: spent}
    assert "using the cached files" in user.inspect()


def test_a_large_file_is_asked_for_in_pieces_and_never_compressed(hub, user):
    hub.weights_headers, hub.cuts = {"X-Linked-Size": (1 << 30) + 1500}, [1000, 1000, 0, 0, 0, 0]
    user.fail_to_pull()
    assert ranges(hub)[:3] == ["bytes=0-1073741823", "bytes=1000-1073742823", "bytes=2000-"]
    assert {request.headers["Accept-Encoding"] for request in hub.requests} == {"identity"}


def test_a_dropped_connection_resumes(hub, user):
    hub.cuts = [1000] * 5
    assert contents(user.pull()) == hub.files
    assert ranges(hub) == [None, *(f"bytes={start}-" for start in range(1000, 5001, 1000))]


def test_a_later_run_resumes(hub, user):
    hub.cuts = [1000, 0, 0, 0, 0]
    assert f"{WEIGHTS}: cannot get it from {hub.url}" in user.fail_to_pull()
    hub.requests.clear()
    assert contents(user.pull()) == hub.files
    assert ranges(hub) == ["bytes=1000-"]


def test_a_server_without_ranges_starts_over(hub, user):
    hub.honours_ranges, hub.cuts = False, [1000]
    assert contents(user.pull()) == hub.files


@pytest.mark.parametrize("excess", [-1000, 0, 1000])
def test_a_damaged_unfinished_file_is_replaced(hub, user, excess):
    user.leave_unfinished(bytes(len(hub.files[WEIGHTS]) + excess))
    assert contents(user.pull()) == hub.files


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
def test_wrong_bytes_never_enter_the_cache(hub, user, name):
    hub.sent_instead[name] = hub.files[name][:-1] + b"?"
    assert f"{name}: the checksum is" in user.fail_to_pull()
    assert not (user.folder / "blobs" / etag(name, hub.files[name])).exists()


def test_more_bytes_than_promised_are_refused(hub, user):
    hub.sent_instead[WEIGHTS] = hub.files[WEIGHTS] + b"more"
    assert "more than the file's size" in user.fail_to_pull()


def test_a_download_waits_for_the_lock_and_uses_its_holders_work(hub, user):
    path = user.cache / ".locks" / user.folder.name / user.weights_blob(".lock").name
    path.parent.mkdir(parents=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = user.start("pull", MODEL)
        assert any("waiting for another process" in line for line in process.stderr)
        user.weights_blob().write_bytes(hub.files[WEIGHTS])
    assert contents(Path(process.communicate()[0].strip())) == hub.files
    assert WEIGHTS not in hub.downloads()


def test_a_terminal_gets_a_bar_and_a_pipe_does_not(user, tmp_path):
    screen, terminal = pty.openpty()
    user.start("pull", MODEL, stderr=terminal).communicate()
    assert b"########] 100%" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert "###" not in user.run("pull", MODEL, succeeds=True, HF_HOME=str(tmp_path))[1]


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("refusal", (401, "RepoNotFound"), "no such folder, and no such model"),
        ("refusal", (403, "GatedRepo"), "gated: accept its terms"),
        ("refusal", (401, "", "Invalid credentials in Authorization header"), "rejects the token"),
        ("refusal", (403, "", "It is disabled.\x1b[2J"), "status 403: It is disabled.\n"),
        ("refusal", (503, ""), "HTTP status 503"),
        ("revisions", [], "no such revision"),
        ("record", b"<html>Please sign in</html>", "did not answer with JSON"),
        ("record", b"[]", "named no commit"),
        ("commit", "../../../outside".ljust(40, "/"), "named no commit"),
        ("weights_headers", {"X-Linked-ETag": "../../../outside"}, "no SHA-1 or SHA-256"),
        ("weights_headers", {"X-Linked-Size": 1 << 60}, "the disk is too full"),
        ("files", {"config.json": b"{}", "model.bin": b""}, f"neither {WEIGHTS} nor {INDEX}"),
        ("files", {"config.json": b"{}", WEIGHTS: b""}, "has no tokenizer.json"),
    ],
)
def test_a_fault_at_the_hub_is_named(hub, user, attribute, value, message):
    setattr(hub, attribute, value)
    log = user.fail_to_pull()
    assert f"{MODEL}: " in log and message in log
    assert not (user.folder / "refs").exists()
    assert not list(user.home.parent.rglob("outside*"))


@pytest.mark.parametrize("name", ["../../../outside.safetensors", "a.bin", "a?.safetensors", 7])
def test_an_index_cannot_name_another_place(hub, user, name):
    shard(hub, name)
    assert "not in a safetensors file beside it" in user.fail_to_pull()
    assert hub.downloads()[-1] == INDEX


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["./absent"], "no such folder"),
        (["absent"], "no such folder"),
        (["acme/../tiny"], "no such folder"),
        (["acme/a--b"], "no such folder"),
        (["acme/" + "x" * 250], "no such folder"),
        ([__file__], "not a GGUF file, nor the folder"),
        (["models/absent.gguf"], "No such file"),
        ([f"{MODEL}:"], "a tag such as Q4_K_M must follow"),
        ([f"{MODEL}:../x"], "a tag such as Q4_K_M must follow"),
        ([MODEL, "--revision", "../main"], "is no branch, tag or commit"),
    ],
)
def test_a_bad_name_never_reaches_the_hub(hub, user, words, message):
    assert message in user.fail_to_pull(*words)
    assert hub.requests == []


def test_a_cache_that_cannot_be_written_is_named(user):
    user.home.write_text("a file, where a folder should be")
    assert f"{user.cache}: Not a directory" in user.fail_to_pull()


GGUF_FILES = [
    "tiny-Q4_K.gguf",
    "tiny-Q4_K_M.gguf",
    "tiny.bf16.gguf",
    "tiny.f16.gguf",
    "mmproj-tiny-F16.gguf",
    "tiny-Q6_K-00001-of-00002.gguf",
    "tiny-Q6_K-00002-of-00002.gguf",
    "tiny-Q6_K.gguf",
    "Q8_0/tiny-Q8_0-00001-of-00002.gguf",
    "Q8_0/tiny-Q8_0-00002-of-00002.gguf",
    "tiny-Q2_K.gguf",
    "tiny-UD-Q2_K.gguf",
    "../tiny-Q5_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "places"),
    [
        ("Q4_K", [0]),
        ("q4_k_m", [1]),
        ("F16", [3]),
        ("Q6_K", [7]),
        ("Q8_0", [8, 9]),
        ("Q2_K", [10]),
        ("UD-Q2_K", [11]),
        ("tiny-Q2_K.gguf", [10]),
    ],
)
def test_a_tag_fetches_one_gguf_model(hub, user, tag, places):
    hub.files |= {name: name.encode() for name in GGUF_FILES}
    names = [GGUF_FILES[place] for place in places]
    snapshot = user.folder / "snapshots" / hub.commit
    for variables in [{}, {"HF_HUB_OFFLINE": "1"}]:
        path, _ = user.run("pull", f"{MODEL}:{tag}", succeeds=True, **variables)
        assert path == str(snapshot / names[0])
    assert [(snapshot / name).read_text() for name in names] == names
    assert hub.downloads() == ["mmproj-tiny-F16.gguf", *names]
    assert scan_cache_dir(user.cache).warnings == []
    (snapshot / names[-1]).resolve().unlink()
    assert "not complete" in user.fail_to_pull(f"{MODEL}:{tag}", HF_HUB_OFFLINE="1")


def test_a_tag_that_picks_no_one_model(hub, user):
    hub.files = {name: name.encode() for name in GGUF_FILES}
    offer = "it has GGUF files for :Q4_K :Q4_K_M :bf16 :f16 :Q6_K :Q8_0 :Q2_K\n"
    assert offer in user.fail_to_pull()
    assert f"no GGUF file for Q5_0; {offer}" in user.fail_to_pull(f"{MODEL}:Q5_0")
    hub.files["larger-Q2_K.gguf"] = b""
    assert "both tiny-Q2_K and larger-Q2_K end in Q2_K" in user.fail_to_pull(f"{MODEL}:Q2_K")
    assert hub.downloads() == []


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_cached_file_with_a_longer_tag_does_not_stand_in(hub, user, is_listed):
    hub.files = {name: name.encode() for name in ["UD-Q8_0/a-UD-Q8_0.gguf", "Q8_0/a-Q8_0.gguf"]}
    user.run("pull", f"{MODEL}:UD-Q8_0", succeeds=True)
    if not is_listed:
        shutil.rmtree(user.folder / ".listings")
    _, log = user.run("inspect", f"{MODEL}:Q8_0", succeeds=False)
    assert "/Q8_0/a-Q8_0.gguf: not a GGUF file" in log


def test_a_gguf_of_another_architecture_is_refused_by_its_first_bytes(hub, user, tmp_path):
    path = gguf_files.write(tmp_path / "other.gguf", {"general.architecture": "rwkv7"})
    hub.files = {"tiny-F16.gguf": path.read_bytes() + bytes(1 << 20)}
    assert '"rwkv7" is not one of llama' in user.fail_to_pull(f"{MODEL}:F16")
    assert sum(blob.stat().st_size for blob in (user.folder / "blobs").iterdir()) == 0


def test_a_cached_gguf_model_needs_no_hub(hub, user, tmp_path):
    user.run("quantize", MODEL, tmp_path / "tiny.gguf", "Q8_0", succeeds=True)
    hub.files["tiny-Q8_0.gguf"] = (tmp_path / "tiny.gguf").read_bytes()
    for _ in range(2):
        hub.requests.clear()
        report, _ = user.run("inspect", f"{MODEL}:Q8_0", "--device", "cpu", succeeds=True)
        assert "weights           Q8_0" in report
    assert hub.requests == []


@pytest.fixture(scope="module")
def image_files(tmp_path_factory):
    """The bytes of a GGUF model, and of its encoder."""
    family = image_models.smolvlm("idefics3", patch=8, tile=64, merge=2, longest=128)
    folder = image_models.write(family, tmp_path_factory.mktemp("pictures"))
    model = image_models.Reference(folder, torch.float32, {}).model
    path = image_gguf.write(family, model, folder, folder)
    return path.read_bytes(), (folder / "mmproj-tiny-BF16.gguf").read_bytes()


@pytest.mark.parametrize("encoder", ["mmproj-F16.gguf", "BF16/mmproj-Q8_0.gguf"])
def test_a_gguf_in_a_folder_gets_the_encoder_beside_it_or_at_the_top(
    hub, user, image_files, encoder
):
    model = "BF16/tiny-BF16.gguf"
    others = ["BF16-old/mmproj-F16.gguf", "BF16/../mmproj-F16.gguf", "mmproj-F16.gguf"]
    hub.files = dict.fromkeys(others, b"unwanted") | dict(zip([model, encoder], image_files))
    snapshot = user.folder / "snapshots" / hub.commit
    for name in [f"{MODEL}:BF16", snapshot / model]:
        report, log = user.run("inspect", name, "--device", "cpu", succeeds=True)
        assert f"the picture encoder is {snapshot / encoder}" in log and "SmolVLM" in report
    assert hub.downloads() == [encoder, model]


def test_outside_the_cache_the_folder_above_a_gguf_is_not_searched(user, image_files, tmp_path):
    model = tmp_path / "snapshots" / "today" / "BF16" / "tiny-BF16.gguf"
    model.parent.mkdir(parents=True)
    model.write_bytes(image_files[0])
    (model.parents[1] / "mmproj-F16.gguf").write_bytes(image_files[1])
    report, log = user.run("inspect", model, "--device", "cpu", succeeds=True)
    assert "picture encoder" not in log and "SmolVLM" not in report
