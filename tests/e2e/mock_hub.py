"""A stand-in for the Hugging Face hub on loopback. As at the real one, a small file redirects
within the host, and the weights redirect to storage at another origin."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

MODEL = "acme/tiny"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    to_storage: bool


def etag(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, body=b"", send_at_most=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:send_at_most])

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(
            Request(self.command, path, dict(self.headers), self.server is hub.storage)
        )
        hub.answering.wait()
        if limit := hub.limits.pop(len(hub.requests), None):
            self.reply(429, limit)
        elif hub.refusal:
            status, *words = hub.refusal
            self.reply(status, dict(zip(["X-Error-Code", "X-Error-Message"], words)), b"refused")
        elif match := re.fullmatch(f"/api/models/{MODEL}/revision/([^/]+)", path):
            self.send_record(hub, unquote(match[1]))
        elif match := re.fullmatch(f"/{MODEL}/resolve/[^/]+/(.+)", path):
            self.send_redirect(hub, match[1])
        elif path.startswith("/bytes/"):
            self.send_bytes(hub, path.removeprefix("/bytes/"))
        else:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})

    def send_record(self, hub, revision):
        if revision not in (*hub.revisions, hub.commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name} for name in hub.files]
        record = {"id": MODEL, "sha": hub.commit, "siblings": siblings}
        self.reply(200, body=hub.record or json.dumps(record).encode())

    def send_redirect(self, hub, name):
        if name not in hub.files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if not name.endswith(".safetensors"):
            return self.reply(307, {"Location": f"/bytes/{name}"})
        headers = {
            "Location": f"http://127.0.0.1:{hub.storage.server_port}/bytes/{name}",
            "X-Repo-Commit": hub.commit,
            "X-Linked-ETag": f'"{etag(name, hub.files[name])}"',
            "X-Linked-Size": len(hub.files[name]),
        }
        self.reply(302, headers | hub.weights_headers)

    def send_bytes(self, hub, name):
        content = hub.sent_instead.get(name, hub.files[name])
        headers = {"ETag": f'W/"{etag(name, hub.files[name])}"', "X-Repo-Commit": hub.commit}
        start = 0
        if hub.honours_ranges and "Range" in self.headers:
            start = int(re.fullmatch(r"bytes=(\d+)-\d*", self.headers["Range"])[1])
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        cut = hub.cuts.pop(0) if hub.cuts and self.server is hub.storage else None
        self.reply(206 if start else 200, headers, content[start:], send_at_most=cut)


class MockHub:
    """Serves `files` as MODEL. A test sets the other attributes to make it misbehave."""

    def __init__(self, files):
        self.files = dict(files)
        self.commit = "1" * 40
        self.revisions = ["main"]
        self.requests = []
        self.answering = threading.Event()  # While clear, requests hang.
        self.refusal = None  # (status, X-Error-Code, perhaps X-Error-Message), for every request.
        self.limits = {}  # By a request's number, from 1: the headers of a 429.
        self.record = None  # The body, in place of the list of files.
        self.weights_headers = {}
        self.sent_instead = {}  # By name: bytes that differ from the promised ones.
        self.cuts = []  # After how many bytes each of the next replies from storage breaks off.
        self.honours_ranges = True

    def __enter__(self):
        self.answering.set()
        self.front, self.storage = (self.listen() for _ in range(2))
        self.url = f"http://127.0.0.1:{self.front.server_port}"
        return self

    def __exit__(self, *_):
        self.answering.set()
        for server in self.front, self.storage:
            server.shutdown()
            server.server_close()

    def listen(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return server

    def downloads(self):
        """The names of the files whose bytes were asked for, in order."""
        paths = [request.path for request in self.requests if request.method == "GET"]
        return [path.removeprefix("/bytes/") for path in paths if path.startswith("/bytes/")]
