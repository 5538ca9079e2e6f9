"""As much of the Hugging Face hub's protocol as a download needs, with faults on request."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LARGE = (".safetensors", ".ckpt", ".bin", ".gguf")


class MockHub:
    def __init__(self):
        self.repositories = {}  # id -> {file name: content}
        self.revisions = {}  # (id, branch or tag) -> {file name: content}
        self.gated = set()
        self.token = None  # if set, every request must carry it
        self.rate_limited = 0  # how often each request is answered with 429 first
        self.waits = []  # seconds that the client was about to sleep
        self.requests = []  # (method, path)
        self.sent = {}  # file name -> bytes of it that were served
        self.budget = {}  # file name -> bytes after which every transfer of it breaks
        self.drops = {}  # file name -> how many of its next transfers break halfway
        self.corrupt = set()
        self.lists_sizes = self.honours_ranges = True
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def publish(self, repository, folder, without=()):
        paths = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        files = {n: p.read_bytes() for n, p in paths.items() if not n.startswith(tuple(without))}
        self.repositories[repository] = files
        return files

    def files(self, repository, revision):
        versions = {
            ref: files for (name, ref), files in self.revisions.items() if name == repository
        }
        versions["main"] = self.repositories[repository]
        return (versions | {commit(files): files for files in versions.values()}).get(revision)


def commit(files):
    return hashlib.sha1(" ".join(files).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        if hub.requests.count((self.command, path)) <= hub.rate_limited:
            return self._reply(429, {"RateLimit": '"api";r=0;t=120'})
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        found = listing or re.fullmatch(r"(?:/store)?/([^/]+/[^/]+)/resolve/(\w+)/(.+)", path)
        repository, revision, name = found.groups() if found else (None, None, None)
        is_denied = hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}"
        if repository not in hub.repositories or is_denied:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if (files := hub.files(repository, revision or "main")) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            return self._reply(200, {}, json.dumps(self._listing(hub, repository, files)).encode())
        if repository in hub.gated:
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        content = files[name]
        headers = {"X-Repo-Commit": commit(files)}
        headers["Content-Disposition"] = f'inline; filename="{name}";'
        digest = hashlib.sha256 if name.endswith(LARGE) else hashlib.sha1
        headers["ETag"] = f'"{digest(content).hexdigest()}"'
        if name.endswith(LARGE) and self.command == "GET" and not path.startswith("/store/"):
            return self._reply(302, {"Location": f"/store{self.path}"})
        return self._file(hub, name, content, headers)

    do_HEAD = do_GET

    def _listing(self, hub, repository, files):
        siblings = []
        for name, content in files.items():
            siblings.append(
                {"rfilename": name} | {"size": len(content)}
                if hub.lists_sizes
                else {"rfilename": name}
            )
            if hub.lists_sizes and name.endswith(LARGE):
                sha256 = hashlib.sha256(content).hexdigest()
                sha256 = "*" * 64 if repository in hub.gated else sha256
                siblings[-1]["lfs"] = {"size": len(content), "sha256": sha256, "pointerSize": 130}
        return {"id": repository, "sha": commit(files), "siblings": siblings}

    def _file(self, hub, name, content, headers):
        status, size = 200, len(content)
        if name in hub.corrupt:
            content = content[:-1] + bytes([content[-1] ^ 1])
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and hub.honours_ranges:
            first, last = int(wanted[1]), int(wanted[2] or size - 1)
            status, content = 206, content[first : last + 1]
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        count = 0 if self.command == "HEAD" else len(content)
        if count and hub.drops.get(name):
            hub.drops[name] -= 1
            count //= 2
        if name in hub.budget:
            count = min(count, hub.budget[name])
            hub.budget[name] -= count
        if count:
            hub.sent[name] = hub.sent.get(name, 0) + count
        self._reply(status, headers, content, count)

    def _reply(self, status, headers, body=b"", count=None):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        try:
            self.end_headers()
            self.wfile.write(body[:count])
        except ConnectionError:  # the client has read the header that it came for
            pass
