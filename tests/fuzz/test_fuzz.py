"""Runs each libFuzzer target: briefly from a fixed seed, or for PAGODA_TEST_FUZZ_SECONDS."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import seeds
from harness import BUILD

TARGETS = sorted(source.stem for source in Path(__file__).parent.glob("targets/*.c"))
SECONDS = os.environ.get("PAGODA_TEST_FUZZ_SECONDS")


@pytest.fixture(scope="module", autouse=True)
def fixtures():
    seeds.write_fixtures(BUILD / "fixtures")


@pytest.mark.timeout(0)
@pytest.mark.parametrize("target", TARGETS)
def test_no_input_breaks(target, tmp_path):
    corpus = (BUILD if SECONDS else tmp_path) / f"corpus-{target}"
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(getattr(seeds, target)(tmp_path)):
        (corpus / f"seed-{number}").write_bytes(seed)
    length = [f"-max_total_time={SECONDS}"] if SECONDS else ["-seed=1", "-runs=3000"]
    # A template may take 50,000,000 steps and 512 MiB, which the sanitizers multiply.
    limits = ["-max_len=16384", "-timeout=300", "-rss_limit_mb=4096"]
    command = [BUILD / f"fuzz-{target}", *length, *limits, f"-artifact_prefix={BUILD}/{target}-"]
    done = subprocess.run([*command, corpus], stderr=subprocess.PIPE, errors="replace")
    assert done.returncode == 0, done.stderr[-8000:]
    print(*re.findall(r"^#\d+\s+(?:INITED|DONE).*", done.stderr, re.MULTILINE), sep="\n")
