"""Runs a PostgreSQL server of a test's own, which it may stop, freeze and kill."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.e2e.harness import free_port, wait_until  # The benchmarks import this too.

PASSWORD = "hunter2-in-the-url"
USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.


def program(name):
    """Debian keeps the server's programs off the PATH."""
    installed = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return str(installed[-1]) if installed else name


class Postgres:
    """`with Postgres() as postgres:` makes a cluster that listens on loopback, and removes it.
    What it has written survives a kill without fsync, which makes it far slower to start again."""

    def __init__(self, fsync=False):
        self.fsync = fsync
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="pagoda-postgres-"))
        self.numbers = itertools.count()
        self.process = None

    def __enter__(self):
        if USER:
            shutil.chown(self.folder, USER)
        (secret := self.folder / "password").write_text(PASSWORD)
        secret.chmod(0o644)
        command = [program("initdb"), "--pgdata=data", "--username=pagoda", "--pwfile=password"]
        command += ["--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run(command, cwd=self.folder, user=USER, check=True, stdout=subprocess.DEVNULL)
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        def is_ready():
            # It refuses to start until all that was killed has let go of its shared memory.
            if self.process is None or self.process.poll() is not None:
                with (self.folder / "log").open("a") as log:
                    self.process = subprocess.Popen(command, cwd=self.folder, user=USER, stderr=log)
            return subprocess.run([program("pg_isready"), "-q", "-d", self.url()]).returncode == 0

        command = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port)]
        command += ["-k", "", "-c", "dynamic_shared_memory_type=mmap", "-c", "timezone=Asia/Tokyo"]
        command += ["-c", f"fsync={self.fsync}"]
        wait_until(is_ready, "PostgreSQL is ready")

    def signal_all(self, number):
        """Each of its children leads a process group of its own."""
        pid = self.process.pid
        self.process.send_signal(signal.SIGSTOP)  # So that it has no more.
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(child), number)
        self.process.send_signal(number)

    def kill(self):
        if self.process.poll() is None:
            self.signal_all(signal.SIGKILL)
            self.process.wait()

    @contextmanager
    def killed(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Connections stay open, and nothing comes back, as when a network fails."""
        self.signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal_all(signal.SIGCONT)

    def url(self, name="postgres", password=PASSWORD):
        return f"postgresql://pagoda:{password}@127.0.0.1:{self.port}/{name}"

    def create_database(self, options=""):
        name = f"test{next(self.numbers)}"
        Database(self.url()).run(f"CREATE DATABASE {name} {options}")
        Database(self.url()).run("CHECKPOINT")
        return Database(self.url(name))

    def drop_databases(self):
        main = Database(self.url())
        for (name,) in main.query("SELECT datname FROM pg_database WHERE datname LIKE 'test%'"):
            main.run(f"DROP DATABASE {name} WITH (FORCE)")


class Database:
    def __init__(self, url):
        self.url = url
        self.flags = ["--tenants", url, "--usage-db", url]

    def run(self, statement):
        command = [program("psql"), "-qAtX", "-d", self.url, "-c", statement]
        environment = os.environ | {"PGOPTIONS": "-c search_path=pagoda"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def query(self, statement):
        """A tuple for each row."""
        listed = self.run(f"SELECT row_to_json(one) FROM ({statement}) AS one").splitlines()
        return [
            json.loads(row, object_pairs_hook=lambda o: tuple(v for _, v in o)) for row in listed
        ]

    def count(self, table):
        return int(self.run(f"SELECT count(*) FROM {table}"))
