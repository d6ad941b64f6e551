import gc

import pytest

pytest.register_assert_rewrite("anthropic_api", "harness")

import harness  # noqa: E402

from tests.bench.make_model import Shapes, write_model  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # A search for garbage among all that PyTorch and transformers import would pause a client for
    # up to a second, which is as long as some of the server's deadlines. During the imports it
    # would only slow them.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """On a GPU a skip is a failure, since no other machine would run the test either."""
    report = yield
    if report.skipped and harness.DEVICE != "cpu" and not item.get_closest_marker("host_only"):
        report.outcome, report.longrepr = "failed", f"skipped on a GPU: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def real_model():
    """The folder of SmolLM2-135M-Instruct."""
    return harness.real_model_folder()


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """The folder of a model that loads at once and says nothing sensible."""
    folder = tmp_path_factory.mktemp("random_model")
    shapes = Shapes(layers=2, hidden=64, feed_forward=128, heads=4, kv_heads=2, vocabulary=512)
    write_model(folder, shapes)
    return folder
