from contextlib import ExitStack

import harness
import pytest


@pytest.fixture(scope="session")
def device():
    return harness.DEVICE


@pytest.fixture
def server(module_server):
    """The module's own `module_server`. The test fails if it leaves the server harmed."""
    yield module_server
    module_server.assert_unharmed()


@pytest.fixture(scope="module")
def module_parrot(real_model):
    with harness.Parrot(real_model) as server:
        yield server


@pytest.fixture
def parrot(module_parrot):
    """A server that repeats its prompts. The test fails if it leaves the server harmed."""
    yield module_parrot
    module_parrot.assert_unharmed()


@pytest.fixture(scope="module")
def serve(request, real_model, tmp_path_factory):
    """Gives the one server that has this template and these flags. A module may have
    CONTROL_TOKENS of its own."""
    from dialects import CONTROL_TOKENS, TEMPLATES, template_file, with_control_tokens

    control = getattr(request.module, "CONTROL_TOKENS", CONTROL_TOKENS)
    model = with_control_tokens(real_model, tmp_path_factory.mktemp("model"), control)
    servers = {}
    with ExitStack() as stack:

        def get(template, *flags):
            if (template, flags) not in servers:
                path = template_file(
                    tmp_path_factory.mktemp("template"), TEMPLATES.get(template, template)
                )
                server = harness.Parrot(model, "--chat-template", path, *flags)
                servers[template, flags] = stack.enter_context(server)
            return servers[template, flags]

        yield get
