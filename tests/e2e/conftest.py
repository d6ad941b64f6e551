import pytest

pytest.register_assert_rewrite("harness")

import harness  # noqa: E402


@pytest.fixture(scope="session")
def device():
    return harness.DEVICE


@pytest.fixture(scope="session")
def real_model():
    """The folder of SmolLM2-135M-Instruct."""
    return harness.real_model_folder()
