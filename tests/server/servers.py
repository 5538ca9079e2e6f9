"""Servers for the tests, all on loopback, and small clients."""

import base64
import http.client
import io
import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from emu_gen import EmuError, Request
from emu_gen.server.access import AccessPolicy
from emu_gen.server.address import bind, url_of
from emu_gen.server.app import create_app
from emu_gen.server.engine_loop import EngineLoop
from emu_gen.server.process import listening

KEY, SITE = "sesame", "https://allowed.example"
GENERATE, EDIT, ANSWER = "/v1/images/generations", "/v1/images/edits", "/v1/answers"
INSPECT = "/v1/images/inspect"
DEFAULTS = {"area": 64 * 64, "aspect": "1:1", "max_text_tokens": 0}
# A server in the tests' own process must not write into the output of the commands that call it.
REQUEST_LOG = logging.getLogger("emu_gen.requests")
REQUEST_LOG.propagate = False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def picture(b64):
    return Image.open(io.BytesIO(base64.b64decode(b64)))


def file_of(image, format="PNG", **options):
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def library_result(pipeline, prompt, **options):
    """What the library gives for the request, with the servers' defaults."""
    defaults = DEFAULTS | ({"aspect": None} if {"size", "images"} & set(options) else {})
    if "size" in options and "images" not in options:
        del defaults["area"]
    return pipeline.generate(Request(prompt, **defaults | options))


class HttpCall:
    """A request that has been sent."""

    def __init__(self, url, path, body, headers, method=None):
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json"} | headers
        self.connection.request(method or ("GET" if body is None else "POST"), path, body, headers)

    def finish(self):
        response = self.connection.getresponse()
        self.status, self.headers, self.data = response.status, response.headers, response.read()
        self.connection.close()
        return self

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        error = self.json["error"]
        assert set(error) == {"message", "type", "param", "code", "option", "parts", "picture"}
        return error

    @property
    def events(self):
        found = re.findall(r"event: (.*)\ndata: (.*)\n\n", self.data.decode())
        assert all(json.loads(data)["type"] == name for name, data in found)
        return [json.loads(data) for _, data in found]


class ServerClient:
    url = key = None

    def send(self, path, body=None, **headers):
        usual = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        given = {name.replace("_", "-"): value for name, value in headers.items()}
        return HttpCall(self.url, path, body, usual | given)

    def call(self, path, body=None, **headers):
        return self.send(path, body, **headers).finish()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics").data.decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


class ServerProcess(ServerClient):
    def __init__(self, model, log, *flags, defaults=DEFAULTS):
        self.key, self.log = KEY if KEY in flags else None, log
        command = [sys.executable, "-m", "emu_gen", "serve", "--model", model, "--port", "0"]
        usual = [f"--{name.replace('_', '-')}={value}" for name, value in defaults.items()]
        environment = os.environ | {"EMU_GEN_API_KEY": "", "OMP_NUM_THREADS": "1"}
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                [*command, "--device", "cpu", *usual, *flags], stderr=stderr, env=environment
            )

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"Serving \S+ on (\S+)\n", self.log.read_text())

    def __enter__(self):
        try:
            self.url = wait_until(self._address)[1]
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class InProcessServer(ServerClient):
    """Wraps the pipeline so that a test can pause it. `before_pass` runs on the engine's thread."""

    def __init__(self, pipeline, max_queue):
        self.pipeline, self.before_pass, self.failed = pipeline, lambda: None, None
        self.unpaused = threading.Event()
        self.unpaused.set()
        self.steps, self.submitted = 0, []
        self.engine_loop = EngineLoop(self, max_queue)

    def __getattr__(self, name):
        return getattr(self.pipeline, name)

    def submit(self, plan, key, **options):
        self.submitted.append(self.pipeline.submit(plan, key, **options))
        return key

    def step(self):
        self.steps += 1
        self.unpaused.wait()
        self.before_pass()
        return self.pipeline.step()

    def work(self):
        try:
            self.engine_loop.run()
        except EmuError as error:
            self.failed = error

    def answers_held(self):
        return sum(self.engine_loop.load().values())


@contextmanager
def running(
    pipeline,
    page=False,
    metadata=True,
    max_queue=1,
    port=0,
    access=None,
    defaults=None,
    adapters=None,
):
    server = InProcessServer(pipeline, max_queue)
    server.thread = threading.Thread(target=server.work)
    access, defaults = access or AccessPolicy(), DEFAULTS if defaults is None else defaults
    server.key = access.key
    app = create_app(server.engine_loop, access, defaults, adapters or {}, page, metadata)
    with bind("127.0.0.1", port) as bound, listening(app, bound, server.engine_loop):
        server.url = url_of(bound)
        server.thread.start()
        try:
            yield server
        finally:
            server.unpaused.set()
            server.engine_loop.stop(now=True)
            server.thread.join()
            for key in server.submitted:
                pipeline.cancel(key)
