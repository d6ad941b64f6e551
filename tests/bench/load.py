"""Times an OpenAI-style server over HTTP, and prints one line of JSON for each workload.

Prompts are random token ids, fresh but for a conversation's history, and every completion is
greedy, streamed and of a set length.
A rate is tokens over the time from the first request to the last token, prompts included.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import resource
import string
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp

# Ordinary tokens in any real vocabulary: past the bytes and the control tokens.
TOKEN_IDS = range(300, 30000)
# Two random prompts may begin alike by chance, but never for this many tokens.
SUSPECT_CACHED_TOKENS = 16
# Time for the client's processes to start, so that their streams begin together.
LEAD_SECONDS = 0.3
ORDERS = Path(__file__).with_name("orders.json")
Start = tuple[float, str]  # A stream's time, and its model.


@dataclass(frozen=True)
class Traffic:
    """`streams` clients, each of which sends `rounds` requests one after another."""

    prompt_tokens: int
    output_tokens: int
    streams: int
    rounds: int = 1
    tenant: str = "busy"
    delay: float = 0  # Seconds until the first stream starts.
    spacing: float = 0  # Seconds between one stream's start and the next one's.
    schema: Path | None = None  # That holds every reply, and that none is long enough to finish.
    # If not 0, each request has so many choices, under a new schema whose masks are slow to find.
    costly_choices: int = 0
    inputs: int = 0  # If not 0, a request is for the embeddings of so many prompts.
    seconds: float = 0  # For which a stream goes on, if its rounds are over sooner.
    shared_tokens: int = 0  # Before every prompt, and the same in all.
    # If not 0, a round takes each of a stream's conversations a turn further, by so many tokens.
    turn_tokens: int = 0
    conversations: int = 1

    @property
    def all_prompt_tokens(self) -> int:
        """Of the mean request."""
        history = self.shared_tokens + self.turn_tokens * (self.rounds - 1) // 2
        return history + self.prompt_tokens * max(self.inputs, 1)

    @property
    def all_output_tokens(self) -> int:
        return self.output_tokens * max(self.costly_choices, 1)


WORKLOADS = {
    "single": [Traffic(128, 256, streams=1, rounds=3)],
    "c8": [Traffic(512, 256, streams=8, rounds=2)],
    "c64": [Traffic(512, 256, streams=64, rounds=2)],
    "c64-twice": [Traffic(512, 256, streams=128, rounds=2)],
    "wake": [Traffic(128, 4, streams=7, spacing=1.5)],
    "c64-schema": [Traffic(512, 256, streams=64, rounds=2, schema=ORDERS)],
    "short": [Traffic(128, 128, streams=256, rounds=4)],
    "long": [Traffic(1024, 1024, streams=128)],
    "prefill": [Traffic(4096, 1, streams=4, rounds=6)],
    "deep": [Traffic(65536, 256, streams=1)],
    "agents": [Traffic(512, 128, streams=64, rounds=6, shared_tokens=8192, turn_tokens=640)],
    "spill": [Traffic(16384, 32, streams=8, rounds=3, turn_tokens=256, conversations=4)],
    "cpu1": [Traffic(64, 64, streams=1, rounds=3)],
    "cpu16": [Traffic(64, 64, streams=16, rounds=2)],
    "neighbour": [
        Traffic(1024, 256, streams=512),
        Traffic(128, 32, streams=90, tenant="quiet", delay=1, spacing=0.25),
    ],
    "neighbour-schema": [
        Traffic(1024, 256, streams=512),
        Traffic(128, 32, streams=90, tenant="quiet", delay=1, spacing=0.25),
        Traffic(128, 4, streams=5, tenant="costly", delay=0.5, spacing=4, costly_choices=63),
    ],
    "embed": [Traffic(512, 0, streams=16, rounds=16, inputs=32)],
    "query": [Traffic(16, 0, streams=1, rounds=200, inputs=1)],
    "embed-neighbour": [
        Traffic(512, 0, streams=16, inputs=32, seconds=24),
        Traffic(128, 32, streams=90, tenant="quiet", delay=1, spacing=0.25),
    ],
    "cpu-embed": [Traffic(128, 0, streams=4, rounds=2, inputs=8)],
    "cpu-neighbour": [
        Traffic(64, 64, streams=256),
        Traffic(32, 8, streams=8, tenant="quiet", delay=2, spacing=1),
    ],
}
GPU_WORKLOADS = ["single", "c8", "c64", "c64-schema", "short", "long", "prefill"]
CPU_WORKLOADS = ["cpu1", "cpu16"]


@dataclass(frozen=True)
class Target:
    url: str
    models: Sequence[str] = ()  # That the streams take in turn. Or else the server's first.
    keys: dict[str, str] = field(default_factory=dict)  # By tenant.
    timeout: float = 120
    temperature: float = 0
    embedder: str | None = None  # For embeddings, if that is not among `models`.

    def session(self, tenant: str) -> aiohttp.ClientSession:
        key = self.keys.get(tenant)
        return aiohttp.ClientSession(
            self.url.removesuffix("/").removesuffix("/v1") + "/v1/",
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(self.timeout),
        )


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # Of each piece of the reply.
    characters: int = 0


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    known_tokens: int  # So many of the first have been sent before, and may be cached.

    def extended(self, tokens: int) -> "Prompt":
        return Prompt(self.ids + random.choices(TOKEN_IDS, k=tokens), len(self.ids))


def prompts(traffic: Traffic, shared: Prompt) -> Iterator[Prompt]:
    """Those of one stream, without end."""
    while not traffic.turn_tokens:
        yield shared.extended(traffic.prompt_tokens)
    latest = [shared.extended(traffic.prompt_tokens) for _ in range(traffic.conversations)]
    while True:
        yield from latest
        latest = [prompt.extended(traffic.turn_tokens) for prompt in latest]


class BenchError(Exception):
    """The server did not do the work that was asked, so no figure would be true."""


async def require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise BenchError(f"{response.url} answered {response.status}: {await response.text()}")


def check_usage(usage: dict[str, Any], traffic: Traffic, prompt: Prompt) -> None:
    asked = len(prompt.ids), traffic.all_output_tokens
    counted = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if counted != asked:
        raise BenchError(f"asked for {asked} prompt and output tokens, but got {counted}")
    details = usage.get("prompt_tokens_details") or {}
    if (details.get("cached_tokens") or 0) >= prompt.known_tokens + SUSPECT_CACHED_TOKENS:
        raise BenchError("a random prompt was served from the prefix cache")


def costly_schema() -> dict[str, Any]:
    """300 patterns that all stay in play, in an array too long for a reply to finish."""
    branches = [
        {"type": "string", "pattern": "".join(random.choices(string.ascii_lowercase, k=3))}
        for _ in range(300)
    ]
    return {"type": "array", "items": {"anyOf": branches}, "minItems": 100}


async def time_request(
    http: aiohttp.ClientSession, target: Target, traffic: Traffic, model: str, prompt: Prompt
) -> Timing:
    request: dict[str, Any] = {
        "model": model,
        "prompt": prompt.ids,
        "temperature": target.temperature,
        "max_tokens": traffic.output_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if traffic.schema:
        schema = {"name": traffic.schema.stem, "schema": json.loads(traffic.schema.read_text())}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
    if traffic.costly_choices:
        schema = {"name": "costly", "schema": costly_schema()}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
        request |= {"n": traffic.costly_choices, "temperature": 1}
    timing = Timing(sent=time.monotonic())
    usage: dict[str, Any] = {}
    async with http.post("completions", json=request) as response:
        await require_success(response)
        async for line in response.content:
            if not line.startswith(b"data:"):
                continue
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                check_usage(usage, traffic, prompt)
                await response.read()
                return timing
            event = json.loads(data)
            if "error" in event:
                raise BenchError(f"a stream failed: {event['error']}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                if choice["text"] or choice.get("finish_reason"):
                    timing.arrivals.append(time.monotonic())
                    timing.characters += len(choice["text"])
    raise BenchError("a stream ended without [DONE]")


async def time_embeddings(
    http: aiohttp.ClientSession, target: Target, traffic: Traffic, model: str, prompt: Prompt
) -> Timing:
    # Drawing every id would leave the client slower than a GPU, so each input is the first, turned.
    inputs = [prompt.ids[i:] + prompt.ids[:i] for i in range(traffic.inputs)]
    request = {"model": target.embedder or model, "input": inputs, "encoding_format": "base64"}
    timing = Timing(sent=time.monotonic())
    async with http.post("embeddings", json=request) as response:
        await require_success(response)
        reply = await response.json()
    timing.arrivals.append(time.monotonic())
    asked = traffic.inputs, traffic.all_prompt_tokens
    counted = len({item["embedding"] for item in reply["data"]}), reply["usage"]["prompt_tokens"]
    if counted != asked:
        raise BenchError(f"asked for {asked} different embeddings and tokens, but got {counted}")
    return timing


async def time_streams(
    target: Target, traffic: Traffic, shared: Prompt, starts: list[Start]
) -> list[Timing]:
    async with target.session(traffic.tenant) as http:

        async def stream(start: float, model: str) -> list[Timing]:
            await asyncio.sleep(start - time.monotonic())
            send = time_embeddings if traffic.inputs else time_request
            timings: list[Timing] = []
            own, count = prompts(traffic, shared), traffic.rounds * traffic.conversations
            while len(timings) < count or time.monotonic() < start + traffic.seconds:
                timings.append(await send(http, target, traffic, model, next(own)))
            return timings

        streams = await asyncio.gather(*(stream(*start) for start in starts))
    return [timing for timings in streams for timing in timings]


def client_process(
    target: Target, traffic: Traffic, shared: Prompt, starts: list[Start]
) -> list[Timing]:
    try:
        return asyncio.run(time_streams(target, traffic, shared, starts))
    except asyncio.TimeoutError:
        raise BenchError(f"a request took over {target.timeout} s") from None
    except aiohttp.ClientError as cause:
        raise BenchError(str(cause)) from None


def play(target: Target, workload: Sequence[Traffic]) -> list[list[Timing]]:
    """One Python process cannot read a GPU's tokens, so each tenant's streams are dealt out."""
    processes = max(1, min(4, len(os.sched_getaffinity(0)) // 4))
    zero = time.monotonic() + LEAD_SECONDS
    with ProcessPoolExecutor(processes * len(workload)) as pool:
        futures = []
        for traffic in workload:
            times = [zero + traffic.delay + i * traffic.spacing for i in range(traffic.streams)]
            starts = list(zip(times, itertools.cycle(target.models)))
            hands = [starts[first::processes] for first in range(processes)]
            shared = Prompt([], 0).extended(traffic.shared_tokens)
            futures.append(
                [pool.submit(client_process, target, traffic, shared, hand) for hand in hands]
            )
        return [[timing for hand in hands for timing in hand.result()] for hands in futures]


def percentiles(name: str, seconds: list[float]) -> dict[str, float | None]:
    seconds = sorted(seconds)
    return {
        f"{name}_ms_p{rank}": round(1e3 * seconds[len(seconds) * rank // 100], 1)
        if seconds
        else None
        for rank in (50, 99)
    }


def figures(traffic: Traffic, timings: list[Timing]) -> dict[str, float | None]:
    output_tokens = traffic.all_output_tokens * len(timings)
    if 2 * sum(timing.characters for timing in timings) < output_tokens:
        raise BenchError("the server counted tokens whose text it did not send")
    seconds = max(t.arrivals[-1] for t in timings) - min(t.sent for t in timings)
    gaps = [late - early for t in timings for early, late in itertools.pairwise(t.arrivals)]
    return {
        "wall_s": round(seconds, 1),
        "output_tok_s": round(output_tokens / seconds, 1),
        "prompt_tok_s": round(traffic.all_prompt_tokens * len(timings) / seconds),
        **percentiles("first", [t.arrivals[0] - t.sent for t in timings]),
        **percentiles("gap", gaps),
    }


async def first_model(target: Target) -> str:
    async with target.session("busy") as http, http.get("models") as response:
        await require_success(response)
        return str((await response.json())["data"][0]["id"])


def measure(target: Target, name: str) -> Iterator[dict[str, Any]]:
    workload = WORKLOADS[name]
    first = workload[0]
    warm_up = replace(first, rounds=1, seconds=0) if first.inputs else Traffic(16, 8, first.streams)
    play(target, [warm_up])
    for traffic, timings in zip(workload, play(target, workload)):
        label = name if len(workload) == 1 else f"{name}:{traffic.tenant}"
        yield {"workload": label} | figures(traffic, timings)


def raise_file_limit() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def report(target: Target, names: Sequence[str]) -> None:
    raise_file_limit()
    try:
        target = replace(target, models=target.models or [asyncio.run(first_model(target))])
        for name in names:
            for row in measure(target, name):
                print(json.dumps(row), flush=True)
    except (BenchError, aiohttp.ClientError) as cause:
        sys.exit(f"no figure: {cause}")


def workload_name(text: str) -> str:
    if text not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"{text} is none of {', '.join(WORKLOADS)}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("workloads", nargs="*", type=workload_name, default=GPU_WORKLOADS)
    parser.add_argument(
        "--model",
        type=lambda names: names.split(","),
        default=[],
        help="or several, as a,b,c, for the streams in turn; default: the server's first",
    )
    parser.add_argument("--embedder", help="embed-neighbour's model for embeddings")
    parser.add_argument("--key", help="the API key")
    parser.add_argument("--quiet-key", help="of neighbour's second tenant (default: --key)")
    parser.add_argument("--costly-key", help="of neighbour-schema's third (default: --key)")
    parser.add_argument("--timeout", type=float, default=Target.timeout, help="seconds a request")
    parser.add_argument(
        "--temperature", type=float, default=0, help="1 spreads streams over experts"
    )
    options = parser.parse_intermixed_args()
    keys = {"busy": options.key, "quiet": options.quiet_key or options.key}
    keys["costly"] = options.costly_key or options.key
    target = Target(
        options.url, options.model, keys, options.timeout, options.temperature, options.embedder
    )
    report(target, options.workloads)


if __name__ == "__main__":
    main()
