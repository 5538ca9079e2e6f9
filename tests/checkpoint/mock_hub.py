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
        self.gated = set()
        self.requests = []  # (method, path)
        self.sent = {}  # file name -> bytes of it that were served
        self.budget = {}  # file name -> bytes after which every transfer of it breaks
        self.drop_after = None  # bytes after which each single transfer of a large file breaks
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

    def commit(self, repository):
        return hashlib.sha1(" ".join(self.repositories[repository]).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        found = re.fullmatch(r"(?:/api/models|/store)?/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path)
        repository, name = found.groups() if found else (None, None)
        if repository not in hub.repositories:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if name is None:
            return self._reply(200, {}, json.dumps(self._listing(hub, repository)).encode())
        if repository in hub.gated:
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        content = hub.repositories[repository][name]
        headers = {"X-Repo-Commit": hub.commit(repository)}
        digest = hashlib.sha256 if name.endswith(LARGE) else hashlib.sha1
        headers["ETag"] = f'"{digest(content).hexdigest()}"'
        if name.endswith(LARGE) and self.command == "GET" and not path.startswith("/store/"):
            return self._reply(302, {"Location": f"/store{self.path}"})
        return self._file(hub, name, content, headers)

    do_HEAD = do_GET

    def _listing(self, hub, repository):
        siblings = []
        for name, content in hub.repositories[repository].items():
            siblings.append(
                {"rfilename": name} | {"size": len(content)}
                if hub.lists_sizes
                else {"rfilename": name}
            )
            if hub.lists_sizes and name.endswith(LARGE):
                sha256 = hashlib.sha256(content).hexdigest()
                sha256 = "*" * 64 if repository in hub.gated else sha256
                siblings[-1]["lfs"] = {"size": len(content), "sha256": sha256, "pointerSize": 130}
        return {"id": repository, "sha": hub.commit(repository), "siblings": siblings}

    def _file(self, hub, name, content, headers):
        status, size = 200, len(content)
        if name in hub.corrupt:
            content = content[:-1] + bytes([content[-1] ^ 1])
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.honours_ranges:
            first, last = map(int, wanted.groups())
            status, content = 206, content[first : last + 1]
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        count = 0 if self.command == "HEAD" else len(content)
        if name.endswith(LARGE) and hub.drop_after is not None:
            count = min(count, hub.drop_after)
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
