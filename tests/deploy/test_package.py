"""What `make install`, `make deb` and the image make of the program that is already built."""

import json
import re

import pytest
import yaml
from harness import PAGODA, ROOT, Server, wait_until
from operator_files import run
from programs import output


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder in which the package is unpacked."""
    folder = tmp_path_factory.mktemp("package")
    output(ROOT / "deploy/package/deb.sh", PAGODA, folder)
    (package,) = folder.glob("pagoda_*.deb")
    needs = output("dpkg-deb", "--field", package, "Depends")
    assert all(
        name in needs for name in ["libmicrohttpd", "libjpeg", "libpng", "libwebp", "libgif"]
    )
    output("dpkg-deb", "--extract", package, folder / "root")
    return folder / "root"


def test_the_packaged_program_serves_with_the_services_own_files(root, random_model):
    assert (root / "usr/bin/pagoda").stat().st_size < 50e6
    (root / "etc").mkdir()
    output("systemd-sysusers", "--root", root)
    output("systemd-tmpfiles", "--root", root, "--create")
    config, tenants = root / "etc/pagoda/pagoda.json", root / "etc/pagoda/tenants.json"
    assert json.loads(config.read_text())["tenants"] == "/etc/pagoda/tenants.json"
    flags = ["--config", config, "--tenants", tenants, "--usage-db", root / "usage.db"]
    flags += ["--kv-cache-tokens", 256]
    with Server(random_model, *flags, program=root / "usr/bin/pagoda") as server:
        owner = tenants.stat().st_uid
        key = run("key", "add", "team", "--tenants", tenants).strip()
        assert tenants.stat().st_uid == owner != 0
        wait_until(lambda: server.request("GET", "/version", key=key).status == 200, "it is read")
        reply = server.complete([1], key=key, max_tokens=2, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 2


def test_the_man_page_is_well_formed_and_has_every_flag(root):
    page = root / "usr/share/man/man1/pagoda.1.gz"
    assert output("mandoc", "-T", "lint", "-W", "warning", page) == ""
    text = " ".join(re.sub(".\b", "", output("mandoc", "-T", "ascii", page)).split())
    for command in "serve", "usage", "key add":
        flags = run(*command.split(), "--help").split("\n\n")[2]
        assert " ".join(flags.split()).replace(" ", "") in text.replace(" ", "")


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("se", "serve"),
        ("key r", "revoke"),
        ("serve m --max-mo", "--max-model-len"),
        ("key add a --ro", "--role"),
        ("serve fi", ""),
    ],
)
def test_completion_offers_commands_and_flags(root, line, offers):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _pagoda "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}" """
    file = root / "usr/share/bash-completion/completions/pagoda"
    assert output("bash", "-c", script, file, PAGODA, *line.split()).strip() == offers


def test_systemd_accepts_the_unit_under_any_prefix_and_finds_it_confined(tmp_path):
    output(ROOT / "deploy/package/install.sh", PAGODA, tmp_path)
    unit = tmp_path / "lib/systemd/system/pagoda.service"
    assert f"ExecStart={tmp_path}/bin/pagoda " in unit.read_text()
    assert "pagoda.service" not in output("systemd-analyze", "verify", "--man=no", unit)
    output("systemd-analyze", "security", "--offline=true", "--threshold=30", unit)


def test_the_containers_environment_makes_a_key_and_serves(random_model, tmp_path):
    compose = yaml.safe_load((ROOT / "deploy/container/compose.yaml").read_text())
    (line,) = re.findall("^ENV (.*)", (ROOT / "deploy/container/Dockerfile").read_text(), re.M)
    given = dict(pair.split("=") for pair in line.split())
    given |= compose["services"]["pagoda"]["environment"] | {"PAGODA_MODEL": str(random_model)}
    environment = {name: value.replace("/data", str(tmp_path)) for name, value in given.items()}
    key = run("key", "add", "ops", "--role", "admin", environment=environment).strip()
    with Server("--host=127.0.0.1", "--kv-cache-tokens", 256, environment=environment) as server:
        server.complete([1], key=key, max_tokens=2)
        assert "PAGODA_" not in server.log()
    assert "ops" in run("usage", environment=environment)
