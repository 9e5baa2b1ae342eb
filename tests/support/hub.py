"""A Hugging Face hub on loopback, with one small model in two revisions."""

import json
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.cluster import HOST

MODEL = "example/model"
COMMITS = {"v1": "1" * 40, "main": "2" * 40}


def _pages():
    """By path: a commit, and the body."""
    for name, commit in COMMITS.items():
        files = {"config.json": json.dumps({"revision": name}), "model.safetensors": name}
        tree = [
            {"type": "file", "path": path, "size": len(text), "oid": _digest(text)}
            for path, text in files.items()
        ]
        for revision in (name, commit):
            info = json.dumps({"id": MODEL, "sha": commit})
            yield f"/api/models/{MODEL}/revision/{revision}", (commit, info)
            yield f"/api/models/{MODEL}/tree/{revision}", (commit, json.dumps(tree))
            for path, text in files.items():
                yield f"/{MODEL}/resolve/{revision}/{path}", (commit, text)


def _digest(text):
    return sha1(text.encode()).hexdigest()


class _Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        commit, text = dict(_pages()).get(urlsplit(self.path).path, ("", ""))
        self.send_response(200 if commit else 404)
        self.send_header("Content-Length", len(text))
        self.send_header("ETag", _digest(text))
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return text

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    """Yields the variables that lead Hugging Face's clients to it, and nowhere else."""
    with ThreadingHTTPServer((HOST, 0), _Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://{HOST}:{server.server_port}",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            }
        finally:
            server.shutdown()
