"""A client of /v1/messages that checks the order of a stream's events, and adds them up."""

import json
from contextlib import closing

MESSAGES = "/v1/messages"
COUNT = "/v1/messages/count_tokens"
PIECES = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("thinking", "signature"),
    "input_json_delta": ("tool_use", "partial_json"),
}


def read_events(response):
    for line in response:
        event = json.loads(response.readline().removeprefix(b"data: "))
        assert line == f"event: {event['type']}\n".encode() and response.readline() == b"\n"
        yield event


def stream(server, body, **options):
    with closing(server.send("POST", MESSAGES, body | {"stream": True}, **options)) as connection:
        with connection.getresponse() as response:
            assert response.status == 200, (response.status, response.read())
            yield from read_events(response)


def join(events):
    """The message that a stream builds. A call's input that is no JSON is left as text."""
    start, *rest, delta, stop = events
    assert [event["type"] for event in (start, delta, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    blocks, block = [], None
    for event in rest:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            kind, member = PIECES[event["delta"]["type"]]
            assert block["type"] == kind
            block[member] = block.get(member, "") + event["delta"][member]
        else:
            if arguments := block.pop("partial_json", None):
                try:
                    block["input"] = json.loads(arguments)
                except ValueError:
                    block["input"] = {"arguments": arguments}
            blocks.append(block)
            block = None
    assert block is None
    return start["message"] | delta["delta"] | {"content": blocks, "usage": delta["usage"]}


def without_ids(message):
    blocks = [{k: v for k, v in block.items() if k != "id"} for block in message["content"]]
    return {k: v for k, v in message.items() if k != "id"} | {"content": blocks}


def ask(server, **body):
    """Asserts that a stream adds up to the whole reply, and returns that without its ids."""
    body.setdefault("messages", [{"role": "user", "content": "Go on."}])
    whole = without_ids(server.post(MESSAGES, body))
    assert without_ids(join(stream(server, body))) == whole
    return whole


def refusal(reply, status, kind="invalid_request_error"):
    """Asserts that it is an error in Anthropic's shape, and returns its message."""
    assert reply.status == status, (reply.status, reply.body)
    body = reply.json()
    assert body == {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}
    return body["error"]["message"]
