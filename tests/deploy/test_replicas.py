"""Several replicas: behind vllm-router, and as Kubernetes is told to run them."""

import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import kubernetes_validate
import pytest
import yaml
from harness import ROOT, Parrot, free_port, read_events, wait_until
from operator_files import Files, run, tenant
from programs import running

MANIFESTS = [
    manifest
    for name in ["pagoda.yaml", "autoscaler.yaml"]
    for manifest in yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text())
]


@pytest.mark.parametrize("policy", ["round_robin", "power_of_two"])
def test_one_of_two_replicas_drains_under_load_and_no_request_fails(real_model, tmp_path, policy):
    tenants = Files(tmp_path, tenant("ann")).tenants
    ledgers = [tmp_path / "leaving.db", tmp_path / "staying.db"]
    url = f"http://127.0.0.1:{(port := free_port())}"
    enough = threading.Event()

    def stream_until_enough():
        body = {"model": "m", "prompt": "a b", "max_tokens": 20, "priority": 10, "stream": True}
        headers = {"Authorization": "Bearer ann", "Content-Type": "application/json"}
        for count in itertools.count():
            if enough.is_set():
                return count
            with urlopen(Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)) as r:
                *events, done = read_events(r)
            assert (len(events), done) == (20, "[DONE]")

    def has_served(server, count):
        if failed := [client for client in clients if client.done()]:
            failed[0].result()
        return server.metric("vllm:request_success_total") >= count

    flags = ["--tenants", tenants, "--served-model-name", "m", "--usage-db"]
    with (
        Parrot(real_model, *flags, ledgers[0]) as leaving,
        Parrot(real_model, *flags, ledgers[1]) as staying,
        running(
            *[sys.executable, "-m", "vllm_router.launch_router", "--policy", policy],
            *["--cb-failure-threshold", 2, "--log-level", "error"],
            *["--host", "127.0.0.1", "--port", port, "--worker-urls", leaving.url, staying.url],
            *["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()],
            until=lambda: urlopen(f"{url}/health").status == 200,
        ),
        ThreadPoolExecutor(8) as pool,
    ):
        clients = [pool.submit(stream_until_enough) for _ in range(8)]
        try:
            wait_until(lambda: has_served(leaving, 16) and has_served(staying, 16), "both serve")
            leaving.stop()
            before = staying.metric("vllm:request_success_total")
            wait_until(lambda: has_served(staying, before + 40), "the other takes over")
        finally:
            enough.set()
        sent = sum(client.result() for client in clients)
    (usage,) = json.loads(run("usage", "--usage-db", *ledgers, "--format", "json"))["data"]
    assert (usage["requests"], usage["completion_tokens"]) == (sent, 20 * sent)
    print(f"{sent} streams")


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_a_manifest_fits_the_schema_of_kubernetes(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)


def test_the_pods_flags_and_probes_work_and_a_changed_secret_is_read(real_model, tmp_path):
    def publish(key):
        """As the kubelet does: the file is a link that leads through another, which is swapped."""
        (tmp_path / key).mkdir()
        Files(tmp_path / key, tenant(key))
        (tmp_path / "..draft").symlink_to(key)
        (tmp_path / "..draft").replace(tmp_path / "..data")

    publish("old")
    (tmp_path / "tenants.json").symlink_to("..data/tenants.json")
    (container,) = MANIFESTS[0]["spec"]["template"]["spec"]["containers"]
    flags = container["args"][2:]
    for mount in container["volumeMounts"]:
        flags = [flag.replace(f"={mount['mountPath']}/", f"={tmp_path}/") for flag in flags]
    with Parrot(real_model, *flags) as server:
        for probe in "livenessProbe", "readinessProbe":
            server.get(container[probe]["httpGet"]["path"])
        publish("new")
        wait_until(lambda: server.request("GET", "/version", key="new").status == 200, "it is read")
        server.request("GET", "/version", key="old").error(401)
