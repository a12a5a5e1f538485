"""As much of the Hugging Face hub's HTTP interface as we use, on a loopback port."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REPO = "owner/repo"


class Hub:
    def __init__(self):
        self.files = {}
        self.in_git = set()
        """Small files, for which the hub has no sha256."""
        self.gated = False
        self.every_answer = None
        """A status, a body and headers that replace whatever was asked for."""
        self.downloads = []
        self.env = {}

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def tree(self):
        for path, data in self.files.items():
            digest = "*" * 64 if self.gated else hashlib.sha256(data).hexdigest()
            lfs = {"oid": digest, "size": len(data), "pointerSize": 1}
            entry = {
                "type": "file",
                "path": path,
                "size": len(data),
                "oid": hashlib.sha1(data).hexdigest(),
            }
            yield entry if path in self.in_git else entry | {"lfs": lfs}

    def answer(self, path):
        if self.every_answer:
            return self.every_answer
        if self.gated and "/resolve/" in path:
            return 403, b"{}", {"X-Error-Code": "GatedRepo"}
        if path.startswith(f"/api/models/{REPO}/tree/"):
            return 200, json.dumps(list(self.tree())).encode(), {}
        if path == f"/api/models/{REPO}" or path.startswith(f"/api/models/{REPO}/revision/"):
            siblings = [{"rfilename": name} for name in self.files]
            return (
                200,
                json.dumps({"id": REPO, "sha": self.commit, "siblings": siblings}).encode(),
                {},
            )
        name = path.split("/", 5)[-1]
        if path.startswith(f"/{REPO}/resolve/") and name in self.files:
            digest = hashlib.sha256(self.files[name]).hexdigest()
            return 200, self.files[name], {"ETag": f'"{digest}"', "X-Repo-Commit": self.commit}
        return 404, b"{}", {"X-Error-Code": "RepoNotFound"}


@contextmanager
def serving(cache):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, body, headers = hub.answer(unquote(urlparse(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            if "/resolve/" in self.path:
                hub.downloads.append(self.path)
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        server.shutdown()
