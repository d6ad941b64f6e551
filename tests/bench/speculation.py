"""Times one stream of a real model with and without speculation, by n-grams or a draft model.

Two servers take each request in turn. A request's time runs from its first token to its last, and
is the least of several rounds.
"""

import argparse
import json
import time
from typing import Any

from tests.e2e import harness

CODE = '''def restock(shelves, deliveries, limit=50):
    """Puts each delivery on its shelf, and returns what did not fit."""
    leftovers = {}
    for name, count in deliveries:
        if name not in shelves:
            shelves[name] = 0
        room = limit - shelves[name]
        if count > room:
            leftovers[name] = leftovers.get(name, 0) + count - room
            count = room
        shelves[name] += count
    return leftovers
'''
NOTICE = (
    "The library will close at noon on Friday, while the roof above the reading room is repaired. "
    "Books that are due that day may be returned on Monday without a fine. The children's story "
    "hour moves to the town hall, where it begins at three o'clock as usual. If you have reserved "
    "a computer or a meeting room, please call the front desk, and we will find you another time. "
    "We are sorry for the trouble, and we hope to see you when the work is done."
)
SETTINGS = """{
  "name": "harbour-watch",
  "port": 8080,
  "database": {"host": "localhost", "user": "keeper", "pool_size": 12, "timeout_seconds": 30},
  "alerts": ["high tide", "storm warning", "missing boat", "engine failure"],
  "log": {"level": "info", "folder": "/var/log/harbour", "keep_days": 14}
}
"""
EDITS = [
    f"```python\n{CODE}```\nRewrite this function, with `leftovers` renamed to `extra`.",
    f"{NOTICE}\n\nRepeat the text above word for word, but change Friday to Thursday.",
    f"```json\n{SETTINGS}```\nChange the port to 9090, and print the whole JSON file again.",
]
OTHERS = [
    "Write a short story about a fox who learns to sail.",
    "Explain why the sky is blue, and why sunsets are red.",
    "What should I think about before I adopt a dog?",
    "Write a letter to a friend about a week in the mountains.",
]
WORKLOADS = {"edit": EDITS, "other": OTHERS}
ROUNDS = 3


def chat(prompt: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 200}


def time_reply(server: harness.Server, body: dict[str, Any]) -> tuple[int, float]:
    """The tokens after the first, and the seconds that they took."""
    body = body | {"stream_options": {"include_usage": True}}
    first = None
    for event in server.stream("/v1/chat/completions", body):
        if event == "[DONE]":
            break
        if first is None and any(choice["delta"].get("content") for choice in event["choices"]):
            first = time.monotonic()
        usage = event.get("usage")
    assert first is not None, "the reply was empty"
    return usage["completion_tokens"] - 1, time.monotonic() - first


def count_draft_tokens(server: harness.Server) -> list[float]:
    server.wait_until_idle()
    kinds = ["draft", "accepted"]
    return [server.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in kinds]


def compare(
    plain: harness.Server, speculating: harness.Server, bodies: list[dict[str, Any]]
) -> dict[str, float]:
    before = count_draft_tokens(speculating)
    tokens, seconds = [0, 0], [0.0, 0.0]
    for body in bodies:
        rounds = [[time_reply(s, body) for s in (plain, speculating)] for _ in range(ROUNDS)]
        for side, replies in enumerate(zip(*rounds)):
            count, took = min(replies, key=lambda reply: reply[1] / reply[0])
            tokens[side] += count
            seconds[side] += took
    without, with_guesses = (count / took for count, took in zip(tokens, seconds))
    guessed, accepted = (
        late - early for early, late in zip(before, count_draft_tokens(speculating))
    )
    return {
        "tokens": tokens[1],
        "plain_tok_s": round(without, 1),
        "drafted_tok_s": round(with_guesses, 1),
        "speedup": round(with_guesses / without, 3),
        "guessed": round(guessed / ROUNDS),
        "accepted": round(accepted / ROUNDS),
    }


def report(model: str, flags: list[str], drafter: str | None = None) -> None:
    drafting = ["--spec-model", drafter] if drafter else ["--spec-method", "ngram"]
    flags = ["--kv-cache-tokens", "8192", *flags]  # Both servers must fit on one device.
    with (
        harness.Server(model, *flags) as plain,
        harness.Server(model, *flags, *drafting) as speculating,
    ):
        for name, prompts in WORKLOADS.items():
            for label, sampling in {"greedy": {}, "sampled": {"temperature": 0.7}}.items():
                bodies = [chat(prompt) | sampling | {"seed": 1} for prompt in prompts]
                row = {"workload": f"{name}:{label}"} | compare(plain, speculating, bodies)
                print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both servers.")
    parser.add_argument("--model", default=harness.REAL_MODEL, help="one that can chat")
    parser.add_argument("--spec-model", help="drafts, in place of n-grams")
    options, flags = parser.parse_known_args()
    report(options.model, flags, options.spec_model)


if __name__ == "__main__":
    main()
