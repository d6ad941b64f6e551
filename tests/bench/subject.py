"""The server that soak.py and streams.py put under strain."""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.bench import load
from tests.e2e import harness

# Ordinary tokens, even in the default model's vocabulary.
TOKEN_IDS = range(300, 500)
CONTEXT = 512
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


def add_key(tenant: str, file: Path) -> str:
    command = [str(harness.PAGODA), "key", "add", tenant, "--tenants", str(file)]
    return subprocess.check_output(command, text=True).strip()


@dataclass(frozen=True)
class Subject:
    server: harness.Server
    keys: dict[str, str]  # By tenant.
    tenants: Path
    ledger: Path

    def megabytes(self) -> float:
        """Its resident memory, less the files that it maps."""
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        return round(1024e-6 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0]), 1)


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--model", help="default: a tiny one, with random weights")
    made.add_argument("flags", nargs="*", help="for the server, after --")
    return made


def write_tiny_model(folder: Path) -> Path:
    from tests.bench import make_model  # Only this needs NumPy.

    make_model.write_model(folder, make_model.Shapes(2, 256, 256, 4, 2, vocabulary=512))
    return folder


@contextmanager
def start(
    model: str | None, names: Sequence[str], *flags: object, program: Path = harness.PAGODA
) -> Iterator[Subject]:
    load.raise_file_limit()
    with tempfile.TemporaryDirectory() as folder:
        tenants, ledger, template = (Path(folder, n) for n in ("tenants", "usage.db", "chat"))
        template.write_text(TEMPLATE)
        keys = {name: add_key(name, tenants) for name in names}
        with harness.Server(
            model or write_tiny_model(Path(folder, "model")),
            *["--tenants", tenants, "--usage-db", ledger, "--chat-template", template],
            *["--max-model-len", CONTEXT, "--log-format", "json", *flags],
            program=program,
        ) as server:
            yield Subject(server, keys, tenants, ledger)
