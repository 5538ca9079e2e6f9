"""A server of the load test's own, on loopback, and a client for it."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psutil

PATIENCE = 600  # seconds, for the start and for any one reply
GENERATE, EDIT, ANSWER = "/v1/images/generations", "/v1/images/edits", "/v1/answers"


class Server:
    def __init__(self, address: str, pid: int) -> None:
        self._address, self.process = address, psutil.Process(pid)

    def send(self, path: str, body: Any = None, length: int = 0) -> http.client.HTTPConnection:
        """`length` announces a body longer than the one that is sent."""
        connection = http.client.HTTPConnection(self._address, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        announced = {"Content-Length": str(length)} if length else {}
        connection.request(method, path, data, {"Content-Type": "application/json"} | announced)
        return connection

    def call(self, path: str, body: Any = None) -> tuple[int, str]:
        with closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self) -> Counter[str]:
        found = re.findall(r"^emu_gen_(\S+) (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        return Counter({name: float(value) for name, value in found})

    def mebibytes(self) -> float:
        return self.process.memory_info().rss / 2**20


@contextmanager
def started(model: str, more: Sequence[str]) -> Iterator[Server]:
    flags = ["--model", model, "--dtype", "float32", "--host", "127.0.0.1", "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, "-m", "emu_gen", "serve", *flags, *more], stderr=errors
        )
        try:
            deadline = time.monotonic() + PATIENCE
            while not (found := re.search(r" on http://(\S+)\n", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield Server(found[1], process.pid)
        finally:
            process.kill()
            process.wait()


def show(name: str, value: object, passed: bool = True) -> bool:
    print(f"{name:<52}{value}{'' if passed else '  MISSED'}", flush=True)
    return passed
