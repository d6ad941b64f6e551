"""The files and commands with which an operator runs a server for several tenants."""

import hashlib
import json
import sqlite3
from contextlib import closing

from harness import pagoda


def run(*arguments, status=0, environment=None):
    """Runs a command of `pagoda`, and returns its output, or its complaint if it is to fail."""
    done = pagoda(*arguments, env=environment)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def key(secret, **fields):
    """An entry of a tenant's keys."""
    return {"id": f"id of {secret}", "sha256": hashlib.sha256(secret.encode()).hexdigest()} | fields


def tenant(name, role="user", weight=1, key=None, **limits):
    """An entry of the tenants file, whose one key is its name unless another is given."""
    digest = hashlib.sha256((key or name).encode()).hexdigest()
    keys = [{"id": f"id of {name}", "sha256": digest, "role": role}]
    return {"name": name, "weight": weight, "keys": keys, "limits": limits}


class Files:
    """A tenants file, which always has the admin `root`, and a ledger."""

    def __init__(self, folder, *tenants, **fields):
        self.tenants = folder / "tenants.json"
        self.ledger = folder / "usage.db"
        self.flags = ["--tenants", self.tenants, "--usage-db", self.ledger]
        self.write(*tenants, **fields)

    def write(self, *tenants, **fields):
        """Saves the file as Notepad would."""
        text = json.dumps({"tenants": [*tenants, tenant("root", "admin")], **fields}, indent=1)
        draft = self.tenants.with_suffix(".draft")
        draft.write_text(text, encoding="utf-8-sig", newline="\r\n")
        draft.replace(self.tenants)

    def query(self, statement):
        with closing(sqlite3.connect(f"file:{self.ledger}?mode=ro", uri=True)) as database:
            return database.execute(statement).fetchall()
