import json
from contextlib import ExitStack

import pytest
from harness import Parrot, model_variant, wait_until
from operator_files import run, tenant
from postgres import PASSWORD, Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def model(random_model, tmp_path_factory):
    """One with which a parrot starts at once."""
    template = {"chat_template": "{{ messages[0].content }}"}
    return model_variant(random_model, tmp_path_factory.mktemp("model"), tokenizer_config=template)


@pytest.fixture
def database(postgres):
    yield postgres.create_database()
    postgres.drop_databases()


class Fleet:
    """The replicas of one database. Each has a --state-dir that its successor takes over."""

    def __init__(self, model, database, folder, stack):
        self.model, self.database, self.folder, self.stack = model, database, folder, stack
        self.all = []

    def set_tenants(self, *tenants, **document):
        """There is always the admin `root`."""
        path = self.folder / "tenants.json"
        path.write_text(json.dumps({"tenants": [*tenants, tenant("root", "admin")], **document}))
        run("import", self.database.url, "--tenants", path, "--replace")

    def launch(self, name, *flags, **options):
        flags = [*self.database.flags, "--state-dir", self.folder / str(name), *flags]
        server = Parrot(self.model, "--served-model-name", "m", *flags, **options)
        self.stack.callback(server.kill)
        self.all.append(server)
        return server

    def start(self, count=3, *flags):
        servers = [self.launch(number, *flags) for number in range(count)]
        for server in servers:
            self.stack.enter_context(server)
        wait_until(
            lambda: all(server.metric("pagoda_replicas") == count for server in servers),
            "each knows of the others",
        )
        return servers

    def wait_for_rows(self, count):
        wait_until(lambda: self.database.count("requests") >= count, "the rows have arrived")
        assert self.database.count("requests") == count


@pytest.fixture
def fleet(model, database, tmp_path):
    with ExitStack() as stack:
        fleet = Fleet(model, database, tmp_path, stack)
        yield fleet
    assert not any(PASSWORD in server.log() for server in fleet.all)
