"""/metrics, as Prometheus's own parser reads it."""

import re

import pytest
from harness import ROOT, Server
from prometheus_client.parser import text_string_to_metric_families

NAME = 'a "model" \\ with\nodd characters'


@pytest.fixture(scope="module")
def families(random_model):
    """After two requests with one prompt of 40 tokens, and 5 and then 3 tokens of output."""
    flags = ["--block-size", 16, "--kv-cache-tokens", 640, "--max-model-len", 600]
    with Server(random_model, "--served-model-name", NAME, *flags) as server:
        for count in (5, 3):
            server.complete(list(range(40)), max_tokens=count, ignore_eos=True)
        server.wait_until_idle()
        text = server.succeed("GET", "/metrics").body.decode()
    return list(text_string_to_metric_families(text))


def samples(families, name):
    return [sample for family in families for sample in family.samples if sample.name == name]


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "vllm:num_requests_running": 0,
        "vllm:num_requests_waiting": 0,
        "vllm:kv_cache_usage_perc": 0,  # Though the prompt's blocks are still cached.
        "vllm:num_preemptions_total": 0,
        "vllm:prefix_cache_queries_total": 80,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:prompt_tokens_total": 80,
        "vllm:prompt_tokens_cached_total": 32,
        "vllm:request_prefill_kv_computed_tokens_sum": 48,
        "vllm:request_params_max_tokens_sum": 8,
        "vllm:iteration_tokens_total_sum": 40 + 4 + 8 + 2,
        "vllm:generation_tokens_total": 8,
        "vllm:request_prompt_tokens_sum": 80,
        "vllm:request_generation_tokens_sum": 8,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 6,
        "vllm:request_time_per_output_token_seconds_count": 2,
        "vllm:request_queue_time_seconds_count": 2,
        "vllm:e2e_request_latency_seconds_count": 2,
    }.items(),
)
def test_one_series_counts_what_happened(families, name, value):
    (sample,) = samples(families, name)
    assert (sample.labels, sample.value) == ({"engine": "0", "model_name": NAME}, value)


def test_requests_are_counted_by_how_they_ended(families):
    series = samples(families, "vllm:request_success_total")
    counts = {sample.labels["finished_reason"]: sample.value for sample in series}
    assert counts == {"stop": 0, "length": 2, "abort": 0, "error": 0}


def test_routers_can_read_the_pools_size(families):
    (sample,) = samples(families, "vllm:cache_config_info")
    assert (sample.labels["block_size"], sample.labels["num_gpu_blocks"]) == ("16", "40")


def test_buckets_are_cumulative_and_include_their_bound(families):
    buckets = samples(families, "vllm:request_generation_tokens_bucket")
    bounds = "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 +Inf".split()
    assert [sample.labels["le"] for sample in buckets] == bounds
    assert [sample.value for sample in buckets] == [0, 0] + [2] * 8


def test_steps_are_counted_by_their_size(families):
    buckets = samples(families, "vllm:iteration_tokens_total_bucket")
    counts = {sample.labels["le"]: sample.value for sample in buckets}
    assert [counts[bound] for bound in ("1.0", "8.0", "32.0", "64.0", "+Inf")] == [6, 7, 7, 8, 8]


def test_a_prompts_choices_are_counted_once(parrot):
    names = ["request_params_n_count", "request_params_n_sum"]
    names += ["request_max_num_generation_tokens_sum"]
    parrot.complete([[1], [2]], n=3, max_tokens=4)
    assert parrot.metrics(*(f"vllm:{name}" for name in names)) == [2, 6, 8]


def test_the_parts_of_a_requests_time_add_up(families):
    def total(name):
        return samples(families, f"vllm:{name}_seconds_sum")[0].value

    queue, prefill, decode = (
        total(f"request_{part}_time") for part in ("queue", "prefill", "decode")
    )
    assert min(queue, prefill, decode) >= 0
    assert prefill + decode == pytest.approx(total("request_inference_time"))
    assert decode == pytest.approx(total("inter_token_latency"))
    assert queue + prefill < total("time_to_first_token") <= total("e2e_request_latency")


def test_the_manual_lists_exactly_these_metrics(families):
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"^\| `((?:vllm:|pagoda_)\w+)`", manual, re.MULTILINE)) == names
