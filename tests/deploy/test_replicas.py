"""Several replicas: behind vllm-router, and as Kubernetes is told to run them."""

import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.request import Request, urlopen

import kubernetes_validate
import pytest
import yaml
from harness import ROOT, Parrot, free_port, read_events, wait_until
from operator_files import Files, run, tenant
from postgres import Postgres
from programs import running
from vllm_router.launch_router import parse_router_args

MANIFESTS = {
    f"{manifest['kind']}/{manifest['metadata']['name']}": manifest
    for name in ["pagoda.yaml", "database.yaml", "router.yaml", "autoscaler.yaml"]
    for manifest in yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text())
}


def container_of(name):
    (container,) = MANIFESTS[name]["spec"]["template"]["spec"]["containers"]
    return container


def router(port, workers, *flags):
    return running(
        *[sys.executable, "-m", "vllm_router.launch_router", *flags],
        *["--host", "127.0.0.1", "--port", port, "--worker-urls", *(one.url for one in workers)],
        *["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()],
        until=lambda: urlopen(f"http://127.0.0.1:{port}/health").status == 200,
    )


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
        router(
            port,
            [leaving, staying],
            "--policy",
            policy,
            "--cb-failure-threshold=2",
            "--log-level=error",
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


@pytest.mark.parametrize("manifest", MANIFESTS.values(), ids=MANIFESTS)
def test_a_manifest_fits_the_schema_of_kubernetes(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)


def test_the_pods_share_one_ledger_and_the_router_keeps_a_prefix_to_one(real_model, tmp_path):
    def start_pod(number):
        flags = [flag.replace("=/", f"={tmp_path}/{number}/") for flag in pod["args"][2:]]
        environment = {variable["name"]: url for variable in pod["env"]}
        return Parrot(
            real_model, *flags, "--served-model-name=m", "--device=cpu", environment=environment
        )

    def send(text, **fields):
        body = {"model": "m", "messages": [{"role": "user", "content": text}], **fields}
        headers = {"Authorization": "Bearer ann", "Content-Type": "application/json"}
        return urlopen(Request(f"{front}/v1/chat/completions", json.dumps(body).encode(), headers))

    def served():
        return [server.metric("vllm:request_success_total") for server in pods]

    pod, routing = container_of("StatefulSet/pagoda"), container_of("Deployment/pagoda-router")
    discovery = parse_router_args(routing["args"])
    assert discovery.selector == MANIFESTS["StatefulSet/pagoda"]["spec"]["selector"]["matchLabels"]
    assert discovery.service_discovery_port == pod["ports"][0]["containerPort"]
    flags = [flag for flag in routing["args"] if not flag.startswith(("--serv", "--selector"))]
    front = f"http://127.0.0.1:{(port := free_port())}"
    with Postgres() as postgres, ExitStack() as stack:
        url = postgres.url()
        run("import", url, "--tenants", Files(tmp_path, tenant("ann", tokens_per_day=9999)).tenants)
        count = MANIFESTS["StatefulSet/pagoda"]["spec"]["replicas"]
        pods = [stack.enter_context(start_pod(number)) for number in range(count)]
        stack.enter_context(router(port, pods, *flags))
        for probe in "livenessProbe", "readinessProbe":
            pods[0].get(pod[probe]["httpGet"]["path"])
        urlopen(front + routing["readinessProbe"]["httpGet"]["path"]).close()

        # A new prefix goes to the replica with least load, so these go to one each. The router
        # learns one from a reply that ends.
        prefixes = [f"{word} " * 200 for word in ("apple", "berry", "cherry")]
        with ExitStack() as held:
            for prefix in prefixes:
                send(prefix, max_tokens=2).read()
                held.enter_context(send(prefix.upper(), stream=True, cache_salt="hold"))
            assert [server.metric("pagoda_requests_in_flight") for server in pods] == [1, 1, 1]
        for server in pods:
            server.wait_until_idle()
        before = served()
        for turns, prefix in zip([2, 3, 5], prefixes, strict=True):
            for turn in range(turns):
                send(f"{prefix}{turn}", max_tokens=2).read()
        assert sorted(now - then for now, then in zip(served(), before, strict=True)) == [2, 3, 5]

        def has_all(server):
            rows = server.get("/v1/usage", key="ann")["data"]
            return sum(row["requests"] for row in rows) == 6 + 10

        wait_until(lambda: all(map(has_all, pods)), "each reports on all three")


def test_a_changed_secret_is_read(real_model, tmp_path):
    def publish(key):
        """As the kubelet does: the file is a link that leads through another, which is swapped."""
        (tmp_path / key).mkdir()
        Files(tmp_path / key, tenant(key))
        (tmp_path / "..draft").symlink_to(key)
        (tmp_path / "..draft").replace(tmp_path / "..data")

    publish("old")
    (tmp_path / "tenants.json").symlink_to("..data/tenants.json")
    with Parrot(real_model, "--tenants", tmp_path / "tenants.json") as server:
        publish("new")
        wait_until(lambda: server.request("GET", "/version", key="new").status == 200, "it is read")
        server.request("GET", "/version", key="old").error(401)
