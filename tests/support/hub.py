"""A stand-in for the Hugging Face Hub, on loopback, to script what a download can meet."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "someone/model"
ROUTE = re.compile(
    rf"/api/models/{REPOSITORY}(?:/(revision|tree)/([^/]+))?|/{REPOSITORY}/resolve/([^/]+)/(.+)"
)


def commit_of(revision):
    return revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()


class StandInHub:
    def __init__(self):
        self.commits = {}
        self.refusal = None
        self.fetched = []
        # A file of this name never ends, though its size is stated.
        self.endless = None
        self.hung_up = threading.Event()

    def publish(self, folder, revision="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commits[commit_of(revision)] = files

    def size(self, name, content):
        return 1 << 32 if name == self.endless else len(content)

    @contextlib.contextmanager
    def listening(self):
        with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


@contextlib.contextmanager
def in_place_of_the_hub(cache, monkeypatch):
    """Have this process download from a stand-in, into that folder."""
    stand_in = StandInHub()
    with stand_in.listening() as address:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield stand_in


def _large_file(content):
    digest = hashlib.sha256(content).hexdigest()
    return {"lfs": {"size": len(content), "sha256": digest, "pointerSize": 130}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server.hub, ROUTE.fullmatch(urlsplit(self.path).path.rstrip("/"))
        if hub.refusal or not route:
            status, code = hub.refusal or (404, "RepoNotFound")
            return self.answer(status, {"X-Error-Code": code})
        commit = commit_of(unquote(route[2] or route[3] or "main"))
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route[4]:
            return self.send_file(commit, route[4], files[route[4]])
        is_tree = route[1] == "tree"
        entries = [
            {"type": "file", "path": name, "rfilename": name}
            | {"size": hub.size(name, content), "oid": hashlib.sha1(content).hexdigest()}
            | (_large_file(content) if name.endswith(".safetensors") and not is_tree else {})
            for name, content in files.items()
        ]
        info = {"id": REPOSITORY, "sha": commit, "siblings": entries}
        return self.answer(200, {}, json.dumps(entries if is_tree else info).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name, content):
        hub = self.server.hub
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
            self.answer(206, headers, content[int(wanted[1]) : int(wanted[2]) + 1])
            return
        self.answer(200, headers | {"Content-Length": hub.size(name, content)}, content)
        if self.command == "GET":
            hub.fetched.append(name)
            try:
                while name == hub.endless and not hub.hung_up.wait(0.02):
                    self.wfile.write(bytes(1 << 20))
            except OSError:
                hub.hung_up.set()

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
