"""What a server shows and allows when its operator has thought of nothing, or has slipped."""

import json
import os
import socket
import struct
from contextlib import ExitStack, closing

import pytest
from harness import Parrot, Server, model_variant, pagoda, wait_until
from operator_files import Files, run, tenant

COMPLETIONS = "/v1/completions"
HELLO = {"prompt": "Hi", "max_tokens": 1}
ROUTES = [("POST", COMPLETIONS), ("POST", "/tokenize"), ("GET", "/v1/models"), ("GET", "/")]
ROUTES += [("GET", "/metrics"), ("GET", "/health"), ("GET", "/nothing")]
ACL = "system.posix_acl_access"


def status(server, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.request("POST", COMPLETIONS, HELLO, headers=headers).status


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("Origin", "https://ads.example"),
        ("Origin", "null"),
        ("Origin", "http://localhost.ads.example"),
        ("Origin", "http://127.0.0.1.ads.example:8000"),
        ("Origin", "http://203.0.113.9"),
        ("Origin", "file://localhost"),
        ("Host", "ads.example:8000"),
        ("Host", "127.0.0.1.ads.example"),
        ("Host", "localhost.ads.example."),
    ],
)
def test_another_site_gets_nothing_from_a_keyless_server(parrot, header, value):
    headers = {header: value, "Content-Type": "text/plain"}
    for method, path in ROUTES:
        error = parrot.request(method, path, HELLO, headers=headers).error(403)
        assert error["code"] == f"{header.lower()}_not_allowed"


def test_a_rebound_name_cannot_vouch_for_itself(parrot):
    vouching = {"Sec_Fetch_Site": "same-origin", "X_Forwarded_Host": "localhost"}
    assert status(parrot, Host="ads.example", Origin="http://ads.example", **vouching) == 403


@pytest.mark.parametrize(
    "host", ["127.0.0.1:1", "LocalHost.", "app.localhost:80", "[::1]:80", "192.0.2.7", "backend"]
)
def test_the_servers_own_page_works_under_any_name_that_no_site_can_have(parrot, host):
    assert status(parrot, Host=host) == status(parrot, Host=host, Origin=f"http://{host}") == 200


def test_the_page_works_behind_a_proxy_that_changes_the_host(parrot):
    page = "https://llm.corp.example"
    assert status(parrot, Origin=page, Sec_Fetch_Site="same-origin") == 200
    assert status(parrot, Origin=page, X_Forwarded_Host="llm.corp.example") == 200
    assert status(parrot, Origin=page, Sec_Fetch_Site="same-site") == 403


def test_an_allowed_origin_may_call_and_may_be_the_servers_name(real_model):
    with Parrot(real_model, "--allowed-origins", "https://llm.corp.example:8443") as server:
        assert status(server, Origin="https://llm.corp.example:8443") == 200
        assert status(server, Host="llm.corp.example") == 200
        assert status(server, Host="corp.example") == 403


def test_a_keyless_server_beyond_loopback_answers_to_any_name_but_to_no_other_site(real_model):
    name = "pagoda.models.svc.cluster.local:8000"
    with Parrot(real_model, "--host", "0.0.0.0", "--no-auth") as server:
        assert status(server, Host=name) == 200
        assert status(server, Host=name, Origin=f"http://{name}") == 200
        assert status(server, Host=name, Origin="https://ads.example") == 403


def test_vllms_variable_sets_the_key_which_works_under_any_name(real_model):
    with Parrot(real_model, environment={"VLLM_API_KEY": "hush-hush\n"}) as server:
        assert status(server) == 401
        server.key = "hush-hush"
        assert status(server, Host="llm.corp.example", Origin="https://app.example") == 200
        assert "hush" not in server.log()


def test_a_secret_that_failed_to_load_keeps_the_server_from_starting(tmp_path):
    assert "PAGODA_TENANTS is empty" in run(
        "serve", tmp_path, status=1, environment={"PAGODA_TENANTS": ""}
    )
    (tmp_path / "empty.json").touch()
    assert "empty.json" in run("serve", tmp_path, "--tenants", tmp_path / "empty.json", status=1)


def test_no_reply_shows_a_path_and_one_bad_default_costs_no_other(random_model, tmp_path):
    model = model_variant(random_model, tmp_path)
    (model / "generation_config.json").unlink(missing_ok=True)
    (model / "generation_config.json").write_text('{"top_p": 7, "temperature": 0.25}')
    with Server(model, "--served-model-name", "tiny", "--kv-cache-tokens", 64) as server:
        assert server.get("/v1/models/tiny")["root"] == "tiny"
        chat = {"messages": [{"role": "user", "content": "Hi"}], "model": "other"}
        replies = [server.request("POST", "/v1/chat/completions", chat)]
        for path in "/v1/models", "/metrics", "/tokenizer_info", "/v1/usage", "/v1/models/other":
            replies.append(server.request("GET", path))
        assert not any(tmp_path.name.encode() in reply.body for reply in replies)
        assert "temperature 0.25, top_p 1," in server.log()


def test_clients_with_no_key_cannot_hold_every_connection(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann"))
    with Parrot(real_model, *files.flags, "--max-connections", 8, key="ann") as server:
        wait_until(lambda: server.metric("pagoda_http_connections") == 1, "probes have left")
        with ExitStack() as stack:
            kept = stack.enter_context(closing(server.send("GET", "/version")))
            kept.getresponse().read()
            for _ in range(7):
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            wait_until(lambda: status(server) == 200, "one of them has given way")
            kept.request("GET", "/health")
            assert kept.getresponse().status == 200


def test_key_add_says_when_it_makes_a_tenant(tmp_path):
    file = Files(tmp_path, tenant("billing"), tenant("builds")).tenants
    slip = pagoda("key", "add", "biling", "--tenants", file)
    assert "made the tenant 'biling', with no limits; did you mean 'billing'?" in slip.stderr
    assert slip.returncode == 0 and len(slip.stdout.split()) == 1
    assert pagoda("key", "add", "web", "--tenants", file).stderr.endswith("with no limits\n")
    assert pagoda("key", "add", "billing", "--tenants", file).stderr == ""


def access_to(file):
    details = file.stat()
    attributes = {name: os.getxattr(file, name) for name in os.listxattr(file)}
    return details.st_uid, details.st_gid, details.st_mode, attributes


def edit_keeping_access(file):
    before = access_to(file)
    key = run("key", "add", "ann", "--tenants", file).strip()
    assert access_to(file) == before
    run("key", "revoke", key, "--tenants", file)
    assert access_to(file) == before


@pytest.mark.host_only
@pytest.mark.parametrize("is_anothers", [False, True])
def test_an_edit_keeps_the_files_owner_group_and_mode(tmp_path, is_anothers):
    file = Files(tmp_path, tenant("ann")).tenants
    if is_anothers:
        if os.geteuid() != 0:
            pytest.skip("only root can give a file away")
        os.chown(file, 4001, 4002)
    file.chmod(0o640)
    edit_keeping_access(file)


@pytest.mark.host_only
def test_an_edit_keeps_the_files_acl_and_takes_none_from_its_folder(tmp_path):
    # As the kernel stores it: the owner, one more user, the group, the mask and the others.
    entries = [(1, 6, -1), (2, 4, 4001), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    file = Files(tmp_path, tenant("ann")).tenants
    try:
        os.setxattr(file, ACL, acl)
    except OSError:
        pytest.skip("the file system has no ACLs")
    edit_keeping_access(file)
    os.removexattr(file, ACL)
    os.setxattr(tmp_path, "system.posix_acl_default", acl)
    edit_keeping_access(file)


def test_a_key_is_revoked_under_every_name_of_the_file(tmp_path):
    file = Files(tmp_path, tenant("ann"), tenant("bob")).tenants
    (tmp_path / "other.json").hardlink_to(file)
    run("key", "revoke", "ann", "--tenants", file)
    ann, bob, _ = json.loads((tmp_path / "other.json").read_bytes())["tenants"]
    assert not ann["keys"] and bob["keys"]
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"tenants.json", "other.json", "tenants.json.changes"}


def test_a_tenants_file_that_cannot_be_read_shows_in_a_metric_until_it_can(real_model, tmp_path):
    def is_failing():
        return server.metric("pagoda_keys_reload_failing") == 1

    files = Files(tmp_path, tenant("ann"))
    as_any_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    with Parrot(real_model, "--tenants", files.tenants, launcher=as_any_user, key="ann") as server:
        assert not is_failing()
        draft = tmp_path / "draft.json"
        draft.write_text(json.dumps({"tenants": [tenant("bob")]}))
        draft.chmod(0)
        draft.replace(files.tenants)
        wait_until(is_failing, "the failure shows")
        assert status(server) == 200
        files.tenants.chmod(0o400)
        wait_until(lambda: not is_failing(), "the file is taken up")
        assert status(server) == 401


def test_a_state_folder_that_cannot_be_written_shows_in_a_metric(real_model, tmp_path):
    files = Files(tmp_path, tenant("ann", tokens_per_day=1000))
    flags = ["--tenants", files.tenants, "--state-dir", files.tenants / "state"]
    with Parrot(real_model, *flags, key="ann") as server:
        assert status(server) == 200
        wait_until(lambda: server.metric("pagoda_spending_save_failing") == 1, "the failure shows")
