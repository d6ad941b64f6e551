from importlib.metadata import distribution

import pytest


@pytest.fixture(scope="session")
def qwen_template():
    """The path of Qwen3's own chat template, which TRL ships."""
    return distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")
