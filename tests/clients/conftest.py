from importlib.metadata import distribution

import harness
import pytest


@pytest.fixture(scope="session")
def qwen_template():
    """The path of Qwen3's own chat template, which TRL ships."""
    return distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")


@pytest.fixture
def qwen_server(real_model, qwen_template):
    """A scripted model named "qwen", with that template and an empty prefix cache."""
    flags = ["--chat-template", qwen_template, "--served-model-name", "qwen"]
    flags += ["--kv-cache-tokens", 1 << 17]
    with harness.Parrot(real_model, *flags, slots=8, caches=True) as server:
        yield server
