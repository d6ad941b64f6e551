"""What Qwen3 writes, for the scripted model to say."""

import json


def call(name, **arguments):
    body = json.dumps({"name": name, "arguments": arguments})
    return f"<think>\nI need {name}.\n</think>\n\n<tool_call>\n{body}\n</tool_call>"


def answer(words):
    return f"<think>\nI know.\n</think>\n\n{words}"
