"""The command line, apart from the commands that need a model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Server
from operator_files import run


def listed_keys(file):
    return [line.split() for line in run("key", "list", "--tenants", file).splitlines()[1:]]


def test_every_command_has_help():
    assert re.fullmatch(r"pagoda \d+\.\d+\.\d+\n", run("--version"))
    commands = re.findall(r"^  ([a-z]+(?: [a-z]+)?)  ", run("--help"), re.MULTILINE)
    assert len(commands) == 17
    for command in commands:
        text = run(*command.split(), "--help")
        assert text.startswith(f"Usage: pagoda {command} ") and "\n  --" in text
        assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sevre m", "did you mean 'serve'?"),
        ("quantize m", "expected: pagoda quantize MODEL OUT.gguf TYPE"),
        ("serve m --prot 1", "did you mean '--port'?"),
        ("serve m --ssl-keyfile key.pem", "needs --ssl-certfile"),
        ("key", "one of add, list, set, revoke"),
        ("key add team", "--tenants is missing"),
        ("key add --tenants t.json", "an argument is missing"),
        ("key add team --tenants t.json --role boss", "one of user, admin, gateway"),
        ("key add team --tenants none/t.json", "No such file or directory"),
        ("key revoke k1 --tenants t.json", "t.json: No such file or directory"),
        ("key list --tenants t.json", "t.json: No such file or directory"),
        ("usage --usage-db u.db", "u.db: No such file or directory"),
        ("usage --usage-db u.db --until 31/12/2026", "until: must be a date as YYYY-MM-DD"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(line, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in run(*line.split(), status=1)
    assert not list(tmp_path.iterdir())


def test_keys_that_are_added_and_revoked_at_once_are_all_accounted_for(tmp_path):
    file = tmp_path / "tenants.json"

    def add(number):
        return run("key", "add", f"team{number % 3}", "--tenants", file)

    with ThreadPoolExecutor(12) as pool:
        keys = list(pool.map(add, range(12)))
        first_ids = {id for id, _, _ in listed_keys(file)}
        assert len(first_ids) == 12
        revocations = pool.map(lambda id: run("key", "revoke", id, "--tenants", file), first_ids)
        keys += pool.map(add, range(12))
        list(revocations)
    assert len(set(keys)) == 24 and all(re.fullmatch(r"pagoda-[0-9a-f]{48}\n", key) for key in keys)
    remaining = listed_keys(file)
    assert len(remaining) == 12 and first_ids.isdisjoint(id for id, _, _ in remaining)
    assert not any(key.strip() in file.read_text() for key in keys)
    assert file.stat().st_mode & 0o777 == 0o600
    record = tmp_path / "tenants.json.changes"
    assert sorted(tmp_path.iterdir()) == [file, record] and record.stat().st_mode & 0o777 == 0o600
    assert len(record.read_text().splitlines()) == 36


def test_a_broken_tenants_file_is_neither_replaced_nor_served(tmp_path, random_model):
    file = tmp_path / "tenants.json"
    text = json.dumps({"tenants": [{"name": "a", "keys": [], "limits": {"max_queued": -1}}]})
    file.write_text(text)
    words = "tenant 'a': limits: max_queued: must be"
    assert words in run("key", "add", "b", status=1, environment={"PAGODA_TENANTS": str(file)})
    assert file.read_text() == text
    server = Server(random_model, "--tenants", file)
    assert server.wait() == 1 and words in server.log()
