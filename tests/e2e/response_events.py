"""Checks what /v1/responses sends against the openai package's types, and against itself."""

import json
from functools import cache

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

RESPONSES = "/v1/responses"


@cache
def event_type():
    return pydantic.TypeAdapter(ResponseStreamEvent)


def check_response(response):
    Response.model_validate(response, strict=True)
    return response


def parse_events(stream):
    *blocks, rest = stream.decode().split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
        event_type().validate_python(events[-1], strict=True)
    return events


def text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    keys = ("arguments", "input", "action", "operation")
    return next((item[key] for key in keys if key in item), None)


def check_item(index, events):
    """Takes one item's events from the front of the list, and returns the item."""
    added = events.pop(0)
    assert (added["type"], added["output_index"]) == ("response.output_item.added", index)
    assert added["item"]["status"] == "in_progress"
    inner = []
    while (event := events.pop(0))["type"] != "response.output_item.done":
        assert (event["item_id"], event["output_index"]) == (added["item"]["id"], index)
        inner.append(event)
    item = event["item"]
    assert (item["id"], event["output_index"]) == (added["item"]["id"], index)
    if "content" in item:
        first, *inner, last = inner
        assert (first["type"], first["part"]["text"]) == ("response.content_part.added", "")
        assert (last["type"], [last["part"]]) == ("response.content_part.done", item["content"])
    if not isinstance(text_of(item), str):
        assert not inner and text_of(added["item"]) == text_of(item)
    else:
        assert not text_of(added["item"])
        *deltas, done = inner
        assert {delta["type"] for delta in deltas} <= {done["type"].replace(".done", ".delta")}
        joined = "".join(delta["delta"] for delta in deltas)
        assert joined == text_of(item) == done.get("text", text_of(done))
        assert [entry for delta in deltas for entry in delta.get("logprobs", [])] == done.get(
            "logprobs", []
        )
    return item


def check_stream(stream):
    """Asserts that a stream's events add up to its last one's response, and returns that."""
    events = parse_events(stream)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *events, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    items = []
    while events:
        items.append(check_item(len(items), events))
    response = last["response"]
    assert last["type"] == f"response.{response['status']}" and response["output"] == items
    assert response["id"] == created["response"]["id"]
    return response
