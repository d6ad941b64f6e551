"""Runs `pagoda serve` and talks to it, with the standard library alone."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("PAGODA_TEST_BUILD", "build")
PAGODA = BUILD / "pagoda"
DEVICE = os.environ.get("PAGODA_TEST_DEVICE", "cpu")
TORCH_DEVICE = "cuda" if DEVICE == "cuda" else "cpu"  # Where the references run.
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
# Seconds to wait for anything. Only a failing test waits this long.
PATIENCE = 300


def real_model_folder(name=REAL_MODEL, variable="PAGODA_TEST_MODEL", more_files=()):
    if variable in os.environ:
        return Path(os.environ[variable])
    from huggingface_hub import hf_hub_download

    # File by file, since a mirror may be unable to list the commit that it says is the latest.
    files = [*MODEL_FILES, *more_files]
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder


def model_variant(model, folder, **changes):
    """Links a model's files into `folder`. `config={...}` updates config.json, and so on."""
    for file in model.iterdir():
        if file.stem in changes:
            changed = json.loads(file.read_text()) | changes[file.stem]
            (folder / file.name).write_text(json.dumps(changed))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def pagoda(*words, **options):
    """Runs a command to its end, whatever its status. `options` are subprocess.run's."""
    command = [PAGODA, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=PATIENCE, check=False, **options
    )


def free_port():
    """The port is left in TIME_WAIT. So for a minute the system gives it to no other test, while
    a server that asks for it by number may still listen there."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


def read_events(response):
    """Yields the data of each server-sent event: parsed JSON, or the final "[DONE]"."""
    for line in response:
        assert line.startswith(b"data: ") and response.readline() == b"\n", line
        data = line[len("data: ") : -1].decode()
        yield data if data == "[DONE]" else json.loads(data)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body.decode())

    def error(self, status):
        """Asserts that it is a refusal in OpenAI's shape, and returns what that holds."""
        assert self.status == status, (self.status, self.body)
        error = self.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error


class Server:
    """One server process. `with Server(model, "--flag", value) as server:` waits until it is ready,
    and at the end asserts a clean exit, so that a sanitizer's report fails the test."""

    def __init__(
        self,
        model,
        *flags,
        key=None,
        device=DEVICE,
        program=PAGODA,
        environment=None,
        port=None,
        launcher=(),
        stderr=subprocess.STDOUT,
    ):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.key = key  # Sent with each request that names no other.
        self.log_file = tempfile.NamedTemporaryFile(prefix="pagoda-", suffix=".log")
        self.state_home = tempfile.TemporaryDirectory(prefix="pagoda-state-")
        command = [program, "serve", model, "--port", self.port, "--device", device, *flags]
        self.process = subprocess.Popen(
            [str(word) for word in [*launcher, *command]],
            stdout=self.log_file,
            stderr=stderr,
            env=os.environ | {"XDG_STATE_HOME": self.state_home.name} | (environment or {}),
        )

    def __enter__(self):
        try:
            wait_until(lambda: self.health() == 200, "the server is ready")
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self.stop()
        else:
            self.kill()
            print(self.log())

    def log(self):
        return Path(self.log_file.name).read_text(errors="replace")

    def health(self):
        """The status of /health, or None while nothing listens."""
        assert self.process.poll() is None, f"the server exited:\n{self.log()}"
        try:
            return self.request("GET", "/health").status
        except ConnectionError:
            return None

    def stop(self):
        """Does nothing if the test has already waited for the server's exit."""
        if self.process.returncode is None:
            self.process.send_signal(signal.SIGTERM)
            assert self.wait() == 0, self.log()

    def wait(self):
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def send(self, method, path, body=None, key=None, headers=None):
        """Returns the connection, with its reply unread. A body that is not bytes goes as JSON."""
        headers = {"Content-Type": "application/json"} | (headers or {})
        if key := key or self.key:
            headers["Authorization"] = f"Bearer {key}"
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = self.connect()
        connection.request(method, path, body, headers)
        return connection

    def request(self, method, path, body=None, **options):
        connection = self.send(method, path, body, **options)
        try:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def succeed(self, method, path, body=None, **options):
        reply = self.request(method, path, body, **options)
        assert reply.status == 200, (reply.status, reply.body)
        return reply

    def get(self, path, **options):
        """The JSON of a reply that must succeed."""
        return self.succeed("GET", path, **options).json()

    def post(self, path, body, **options):
        """The JSON of a reply that must succeed."""
        return self.succeed("POST", path, body, **options).json()

    def complete(self, prompt, key=None, **fields):
        return self.post("/v1/completions", {"prompt": prompt, **fields}, key=key)

    def stream(self, path, body, **options):
        """Yields a streamed reply's events as they come. Closing the generator hangs up."""
        connection = self.send("POST", path, body | {"stream": True}, **options)
        try:
            with connection.getresponse() as response:
                assert response.status == 200, (response.status, response.read())
                yield from read_events(response)
        finally:
            connection.close()

    def metrics(self, *names, key=None, **labels):
        """For each name, the sum of its series that have at least these labels, at one moment."""
        text = self.succeed("GET", "/metrics", key=key).body.decode()
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        sums = []
        for name in names:
            series = re.findall(rf"^{re.escape(name)}\{{(.*)\}} (\S+)$", text, re.MULTILINE)
            assert series, f"there is no metric named {name}"
            sums.append(sum(float(v) for has, v in series if all(pair in has for pair in wanted)))
        return sums

    def metric(self, name, key=None, **labels):
        return self.metrics(name, key=key, **labels)[0]

    def wait_until_idle(self):
        gauges = [
            "pagoda_requests_in_flight",
            "vllm:num_requests_running",
            "vllm:num_requests_waiting",
            "vllm:kv_cache_usage_perc",
        ]
        wait_until(
            lambda: not any(self.metric(gauge) for gauge in gauges),
            "no request runs or waits, and no block is in use",
        )

    def wait_for_requests(self, count):
        wait_until(lambda: self.metric("pagoda_requests_in_flight") == count, f"{count} in flight")

    def assert_unharmed(self):
        self.wait_until_idle()
        assert self.complete([1], max_tokens=1)["usage"]["completion_tokens"] == 1
        self.wait_until_idle()


class Parrot(Server):
    """A server whose model repeats the prompt. drivers/parrot.c says what else it can do."""

    def __init__(self, model, *flags, slots=256, caches=False, **options):
        if caches:
            options["environment"] = options.get("environment", {}) | {"PARROT_CACHES": "1"}
        super().__init__(
            model, "--max-num-seqs", slots, *flags, program=BUILD / "driver-parrot", **options
        )

    def will_say(self, *replies):
        """Scripts the replies to the next requests that have no `cache_salt`."""
        for reply in replies:
            self.complete([1], max_tokens=1, cache_salt=f"next:{reply}")

    def skip_seconds(self, seconds):
        self.complete([1], max_tokens=1, cache_salt="skip", priority=seconds)
