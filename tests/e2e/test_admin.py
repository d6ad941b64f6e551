"""Changing tenants, keys and prices, by command and by route, and the record of it."""

import hashlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from harness import PAGODA, Parrot
from operator_files import Files, run, tenant

COMPLETIONS = "/v1/completions"
HELLO = {"prompt": [1, 2, 3], "max_tokens": 2}


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path, tenant("ann"), tenant("gate", "gateway"))


@pytest.fixture
def server(real_model, files):
    with Parrot(real_model, *files.flags, key="root") as server:
        yield server


def status(server, key):
    return server.request("POST", COMPLETIONS, HELLO, key=key).status


def listed(file, *command):
    return json.loads(run(*command, "--tenants", file, "--format=json"))["data"]


@pytest.mark.parametrize("name", ["search", "r&d/büro/keystore 100%"])
def test_each_change_is_in_force_when_it_is_answered_and_is_recorded(server, files, name):
    path = f"/admin/tenants/{quote(name, safe='')}"
    server.request("GET", path).error(404)
    server.request("POST", f"{path}/keys").error(404)
    made = server.succeed("PUT", path, {"weight": 0.1, "limits": {"requests_per_minute": 0}})
    assert made.body.startswith(b'{"name":') and b'"weight":0.1,' in made.body
    key = server.post(f"{path}/keys", {"label": "staging", "expires": "2999-01-01"})
    assert status(server, key["key"]) == 429

    server.succeed("PATCH", path, {"limits": {"requests_per_minute": None}})
    assert status(server, key["key"]) == 200
    shown = server.get(path)
    assert shown["weight"] == 0.1 and shown["keys"][0].keys() == key.keys() - {"key"}
    shown["keys"][0]["label"] = " live "
    assert server.succeed("PUT", path, shown).json() == shown
    assert server.succeed("PUT", path, {}).json() == {"name": name, "keys": shown["keys"]}
    server.succeed("PUT", path, {})  # It changes nothing, and so leaves no record.
    assert status(server, key["key"]) == 200

    server.succeed("PATCH", f"{path}/keys/{key['id']}", {"expires": "2001-01-01"})
    assert status(server, key["key"]) == 401
    second = server.post(f"{path}/keys", None)
    server.succeed("DELETE", f"{path}/keys/{second['id']}")
    assert status(server, second["key"]) == 401
    server.succeed("DELETE", path)
    assert [one["name"] for one in server.get("/admin/tenants")["data"]] == ["ann", "gate", "root"]

    changes = server.get("/admin/changes")["data"]
    assert changes == listed(files.tenants, "tenant", "changes")
    assert [change["action"] for change in changes] == [
        *("set_tenant", "add_key", "set_tenant", "set_tenant", "set_tenant"),
        *("set_key", "add_key", "revoke_key", "remove_tenant"),
    ]
    assert {(one["by"], one["tenant"]) for one in changes} == {
        ("key 'id of root' of tenant 'root'", name)
    }
    assert [changes[5][when]["expires"][:4] for when in ["before", "after"]] == ["2999", "2001"]
    written = files.tenants.with_suffix(".json.changes").read_text() + server.log()
    assert key["key"] not in written and "sha256" not in written


def test_a_key_made_elsewhere_is_added_by_its_digest(server):
    fields = {"id": "own", "sha256": hashlib.sha256(b"secret").hexdigest()}
    assert "key" not in server.post("/admin/tenants/ann/keys", fields)
    assert status(server, "secret") == 200


def test_a_bad_request_is_explained_and_changes_nothing(server, files):
    before = files.tenants.read_bytes()
    for line, body, code, words in [
        ("PUT tenants/ann", {"wieght": 2}, 400, "did you mean 'weight'?"),
        ("PUT tenants/ann", {"name": "anne"}, 400, "name: must be 'ann'"),
        ("PUT tenants/ann", {"keys": [{"id": "new"}, 5]}, 400, "keys[0]: sha256: is missing"),
        ("PUT tenants/ann", {"keys": 5}, 400, "keys: must be a list"),
        ("PUT tenants/ann", {"models": ["a\0b"]}, 400, "must be a JSON object"),
        ("PUT tenants/ann", b"", 400, "must be a JSON object"),
        ("PUT tenants/ann", [], 400, "must be a JSON object"),
        ("PUT tenants/a%0Ab", {}, 400, "no control character"),
        ("PUT tenants/%FF", {}, 400, "must be UTF-8"),
        ("PATCH tenants/bob", {}, 404, "there is no tenant 'bob'"),
        ("POST tenants/ann/keys", {"role": "boss"}, 400, "one of user, admin, gateway"),
        ("POST tenants/ann/keys", {"id": "id of ann"}, 400, "duplicate id"),
        ("POST tenants/ann/keys", {"id": 5}, 400, "id: must be a string"),
        ("POST tenants/ann/keys", {"expires": "tomorrow"}, 400, "expires: must be a date"),
        ("PATCH tenants/ann/keys/id%20of%20ann", {"id": "x"}, 400, "id: cannot change"),
        ("DELETE tenants/ann/keys/id%20of%20root", None, 404, "no key has the id"),
        ("DELETE tenants/ann/keys", None, 405, "takes only POST"),
        ("DELETE tenants/ann/keys/", None, 405, "takes only POST"),
        ("DELETE tenants", None, 405, "takes only GET"),
        ("PUT prices/m", {"output": 1}, 400, "input: is missing"),
        ("PUT prices/m", {"input": -1}, 400, "input: must be a number from 0"),
        ("PUT prices/m", {"input": 0.1234567}, 400, "at most 6 decimals"),
        ("PUT prices/%FF", {"input": 1}, 400, "must be UTF-8"),
        ("GET prices/m", None, 404, "'m' has no price"),
        ("GET teams", None, 404, "there is no route"),
    ]:
        method, path = line.split()
        assert words in server.request(method, f"/admin/{path}", body).error(code)["message"], line
    for key, code in [("ann", 403), ("gate", 403), ("stranger", 401)]:
        for line in ["GET tenants", "GET changes", "PUT tenants/ann", "POST tenants/ann/keys"]:
            method, path = line.split()
            server.request(method, f"/admin/{path}", {}, key=key).error(code)
    assert files.tenants.read_bytes() == before and server.get("/admin/changes") == {"data": []}

    files.tenants.write_text("{")
    assert server.request("PUT", "/admin/tenants/a", {}).error(409)["code"] == "tenants_broken"
    assert files.tenants.read_text() == "{"


def test_there_is_no_admin_without_a_tenants_file(real_model):
    with Parrot(real_model) as server:
        assert "--tenants" in server.request("GET", "/admin/tenants").error(404)["message"]
        assert server.get("/v1/limits")["data"][0]["tenant"] == "default"


def test_a_read_only_file_is_shown_and_a_change_refused_with_the_reason(server, files):
    before = files.tenants.read_bytes()
    files.tenants.chmod(0o444)
    error = server.request("DELETE", "/admin/tenants/ann").error(409)
    assert error["code"] == "tenants_read_only" and "it is read-only" in error["message"]
    assert "read-only" in run("tenant", "remove", "ann", "--tenants", files.tenants, status=1)
    assert server.get("/admin/tenants/ann") and status(server, "ann") == 200

    files.tenants.chmod(0o644)
    files.tenants.parent.chmod(0o500)
    launcher = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*launcher, PAGODA, "key", "add", "ann", "--tenants", files.tenants]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    files.tenants.parent.chmod(0o700)
    assert (done.returncode, done.stdout) == (1, "") and "its folder is read-only" in done.stderr
    assert files.tenants.read_bytes() == before and server.get("/admin/changes") == {"data": []}


def test_routes_and_commands_at_once_lose_no_change(server, files):
    def add(number):
        if number % 3 == 0:
            return run("key", "add", "ann", "--tenants", files.tenants).strip()
        server.send("GET", "/admin/tenants").close()
        return server.post("/admin/tenants/ann/keys", {})["key"]

    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(add, range(24)))
    keys.append(add(1))
    assert {status(server, key) for key in keys} == {200}
    assert len(server.get("/admin/changes")["data"]) == len(set(keys)) == 25


def test_the_commands_change_only_what_their_flags_name(tmp_path):
    file = tmp_path / "tenants.json"

    def command(line, *more, **options):
        return run(*line.split(), *more, "--tenants", file, **options)

    command("tenant set search --weight 2 --tokens-per-day 50m --models chat embed")
    command("tenant set search --cost-per-month 500.25 --tokens-per-day none")
    secret = command("key add search --expires 2999-01-01 --requests-per-minute 60 --label", "a b")
    command("key set --expires never --role Admin", secret.strip())
    command("tenant set old --models chat,embed")
    command("tenant set old --all-models")
    command("price set org/chat --input 0.10 --output 0.4")
    command("price set org/chat --output 0.35", environment={"SUDO_USER": "ann"})
    command("price set embed --input 0.02")
    command("price remove embed")

    assert listed(file, "price", "list") == [
        {"model": "org/chat", "input": 0.1, "cached": 0.1, "output": 0.35}
    ]
    search, old = listed(file, "tenant", "list")
    [key] = search.pop("keys")
    assert old == {"name": "old", "keys": []}
    assert search == {
        "name": "search",
        "weight": 2,
        "limits": {"cost_per_month": 500.25},
        "models": ["chat", "embed"],
    }
    assert (key["role"], key["label"], key["limits"]) == (
        "admin",
        "a b",
        {"requests_per_minute": 60},
    )
    assert "expires" not in key
    command("tenant remove old")
    assert command("tenant list") == (
        "name    weight  keys  models       limits\n"
        "search  2       1     chat, embed  cost_per_month=500.25\n"
    )
    assert "there is no tenant 'old'" in command("tenant remove old", status=1)
    assert "a number, such as" in command("price set m --input 0,10", status=1)

    with file.with_suffix(".json.changes").open("a") as record:
        record.write('{"time": "a crash cut this li')
    command("tenant remove search")
    changes = listed(file, "tenant", "changes")
    assert len(changes) == 12 and changes[7]["by"].endswith("for 'ann' by sudo")
    assert (changes[7]["before"]["output"], changes[7]["after"]["output"]) == (0.4, 0.35)
    assert secret.strip() not in json.dumps(changes)
