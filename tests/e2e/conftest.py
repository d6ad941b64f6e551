import harness
import pytest


@pytest.fixture(scope="session")
def device():
    return harness.DEVICE


@pytest.fixture(scope="module")
def module_parrot(real_model):
    with harness.Parrot(real_model) as server:
        yield server


@pytest.fixture
def parrot(module_parrot):
    """A server that repeats its prompts. The test fails if it leaves the server harmed."""
    yield module_parrot
    module_parrot.assert_unharmed()
