"""Runs the other programs of a deployment."""

import subprocess
from contextlib import contextmanager

from harness import wait_until


def output(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@contextmanager
def running(*command, until):
    """Runs a server, and enters when `until` is true of it."""

    def is_ready():
        assert process.poll() is None, f"{command[0]} exited"
        try:
            return until()
        except OSError:
            return False

    with subprocess.Popen([str(word) for word in command]) as process:
        try:
            wait_until(is_ready, f"{command[0]} is ready")
            yield
        finally:
            process.kill()
