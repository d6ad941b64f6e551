"""The metrics, the alert rules and the dashboard, against promtool and a real Prometheus."""

import json
import math
import re
import subprocess
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml
from harness import ROOT, Server, free_port, wait_until
from operator_files import Files, tenant
from programs import output, running

MONITORING = ROOT / "deploy/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
FIRST_TOKEN = "pagoda_tenant_time_to_first_token_seconds_bucket"
# The series that each alert reads, a sample a minute: when all is well, and when it is not.
STORIES = {
    "PagodaDown": {'up{job="pagoda"}': ("1x30", "0x30")},
    "PagodaStepStuck": {
        "pagoda_requests_in_flight": ("0x30", "1x30"),
        "pagoda_engine_steps_total": ("7x30", "7x30"),
    },
    "PagodaKeysReloadFailing": {"pagoda_keys_reload_failing": ("0x30", "1x30")},
    "PagodaModelsReloadFailing": {"pagoda_models_reload_failing": ("0x30", "1x30")},
    "PagodaDatabaseAway": {"pagoda_database_failing": ("0x30", "1x30")},
    "PagodaSpendingNotSaved": {"pagoda_spending_save_failing": ("0x30", "1x30")},
    "PagodaBudgetNearlySpent": {
        "pagoda_tenant_month_cost": ("399x30", "400x30"),
        "pagoda_tenant_month_budget": ("500x30", "500x30"),
    },
    "PagodaLogLinesDropped": {"pagoda_log_lines_dropped_total": ("3x30", "0+1x30")},
    "PagodaRequestsFailing": {'pagoda_tenant_requests_total{outcome="failed"}': ("3x30", "0+1x30")},
    "PagodaQueueFull": {"pagoda_queue_refusals_total": ("3x30", "0+1x30")},
    "PagodaPreempting": {
        "vllm:num_preemptions_total": ("0+1x30", "0+60x30"),
        "vllm:kv_cache_usage_perc": ("1x30", "1x30"),
    },
    "PagodaSlowFirstToken": {
        f'{FIRST_TOKEN}{{le="10.0"}}': ("0+95x30", "0+50x30"),
        f'{FIRST_TOKEN}{{le="40.0"}}': ("0+100x30", "0+100x30"),
        f'{FIRST_TOKEN}{{le="+Inf"}}': ("0+100x30", "0+100x30"),
    },
}


@pytest.fixture(scope="module")
def server(random_model, tmp_path_factory):
    files = Files(
        tmp_path_factory.mktemp("monitoring"), tenant('a "b"\\', key="user", cost_per_month=9)
    )
    with Server(random_model, *files.flags, "--kv-cache-tokens", 1024, key="user") as server:
        server.complete([1, 2, 3], max_tokens=4, ignore_eos=True)
        yield server


def test_promtool_faults_nothing_but_the_form_of_vllms_names(server):
    page = server.succeed("GET", "/metrics", key="root").body
    done = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
    for line in (done.stdout + done.stderr).decode().splitlines():
        is_colon = re.fullmatch(r"vllm:\w+ metric names should not contain ':'", line)
        assert is_colon or line.startswith("vllm:iteration_tokens_total non-counter metrics"), line


def test_each_alert_fires_in_trouble_and_only_then(tmp_path):
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": values[trouble]}
                for name, values in STORIES[rule["alert"]].items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{rule["alert"]}",alertstate="firing"}})',
                    "eval_time": "25m",
                    "exp_samples": [{"labels": "{}", "value": 1}] * trouble,
                }
            ],
        }
        for rule in RULES
        for trouble in (0, 1)
    ]
    suite = {"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}
    (tmp_path / "tests.yml").write_text(json.dumps(suite))
    output("promtool", "test", "rules", tmp_path / "tests.yml")


def test_prometheus_scrapes_it_and_has_data_for_every_panel_and_alert(server, tmp_path):
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    job["authorization"]["credentials_file"] = str(tmp_path / "key")
    (tmp_path / "key").write_text("root\n")
    (tmp_path / "config.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def values(query):
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as reply:
            return [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]

    flags = [f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"]
    flags += [f"--web.listen-address={address}"]
    with running("prometheus", *flags, until=lambda: values("up") == [1]):
        server.complete([1] * 100, max_tokens=4, ignore_eos=True)
        wait_until(lambda: values("vllm:generation_tokens_total") == [8], "it is scraped again")
        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        queries += [name for story in STORIES.values() for name in story]
        for query in queries:
            found = values(query)
            assert found and all(map(math.isfinite, found)), query
