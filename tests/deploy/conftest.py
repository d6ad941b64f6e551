import harness
import pytest


@pytest.fixture(scope="session")
def real_model():
    return harness.real_model_folder()
