"""The example in examples/nginx.conf, run by a real nginx in front of two replicas."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from PIL import Image

from emu_gen import ModelOptions, Pipeline
from emu_gen.server import answers
from tests.server.servers import (
    ANSWER,
    EDIT,
    GENERATE,
    ServerClient,
    data_url,
    file_of,
    running,
    wait_until,
)

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "nginx.conf"
BODY = {"prompt": "a", "size": "16x16", "seed": 1}


@contextmanager
def nginx(folder, replicas, read_timeout="1h"):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    assert program, "nginx is not installed. Run `scripts/setup.sh nginx`."
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    example = EXAMPLE.read_text()
    for old, new in {
        "127.0.0.1:8080;": f"127.0.0.1:{address[1]};",
        "server 127.0.0.1:8001": f"server {replicas[0].url.removeprefix('http://')}",
        "server 127.0.0.1:8002": f"server {replicas[1].url.removeprefix('http://')}",
        "proxy_read_timeout 1h": f"proxy_read_timeout {read_timeout}",
    }.items():
        assert example.count(old) == 1
        example = example.replace(old, new)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; error_log stderr; events {}\n"
        f"http {{ access_log off; {' '.join(f'{kind}_temp_path {kind};' for kind in kinds)}\n"
        f"{example} }}"
    )

    def is_listening():
        assert process.poll() is None, "nginx has ended"
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(is_listening)
            proxy = ServerClient()
            proxy.url = f"http://127.0.0.1:{address[1]}"
            yield proxy
        finally:
            process.kill()


@pytest.fixture(scope="module")
def second_pipeline(tiny):
    return Pipeline.load(ModelOptions(model=str(tiny), device="cpu", batch_size=2))


@pytest.fixture
def second_stack():
    """Closing it shuts the second replica down."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def replicas(server, second_pipeline, second_stack):
    return server, second_stack.enter_context(running(second_pipeline))


def test_two_callers_get_a_replica_each_and_the_same_picture(tmp_path, replicas):
    noise = file_of(Image.effect_noise((1200, 1200), 80))
    assert len(noise) > 2**20  # nginx's default limit
    with nginx(tmp_path, replicas) as proxy:
        for replica in replicas:
            replica.unpaused.clear()
        calls = [
            proxy.send(EDIT, BODY | {"image": data_url(noise)}, Origin=proxy.url) for _ in replicas
        ]
        wait_until(lambda: sum(replica.answers_held() for replica in replicas) == 2)
        assert [replica.answers_held() for replica in replicas] == [1, 1]
        for replica in replicas:
            replica.unpaused.set()
        first, second = (call.finish() for call in calls)
        assert first.json["data"] == second.json["data"]
        assert first.headers["X-Request-Id"] != second.headers["X-Request-Id"]
        assert proxy.call(GENERATE, BODY, Origin="https://other.example").status == 403
        assert proxy.call(GENERATE, BODY, Host="other.example").status == 403


def test_a_replica_that_is_full_stopping_or_down_is_passed_over(tmp_path, replicas, second_stack):
    first, second = replicas
    with nginx(tmp_path, replicas) as proxy:

        def both_are_answered():
            """nginx alternates between idle replicas, so it offers one of two to the second."""
            return [proxy.call(GENERATE, BODY).status for _ in range(2)] == [200, 200]

        second.unpaused.clear()
        filling = second.send(GENERATE, BODY | {"n": 3})
        wait_until(lambda: second.answers_held() == 3)
        assert both_are_answered() and second.metric("emu_gen_requests_total", status="429")
        second.engine_loop.stop()
        assert both_are_answered() and second.metric("emu_gen_requests_total", status="503")
        filling.connection.close()
        second_stack.close()
        assert both_are_answered()
    assert len(first.submitted) == 6


def test_heartbeats_keep_a_stream_open_and_a_hang_up_cancels_it(tmp_path, replicas, monkeypatch):
    monkeypatch.setattr(answers, "KEEP_ALIVE", 0.1)
    for replica in replicas:
        replica.unpaused.clear()
    with nginx(tmp_path, replicas, read_timeout="3s") as proxy:
        whole, streamed = proxy.send(GENERATE, BODY), proxy.send(ANSWER, BODY)
        with streamed.connection.getresponse() as stream:
            # Forty of them outlast the timeout, and would not arrive if nginx buffered them.
            assert stream.read(40 * len(": waiting\n\n")) == 40 * b": waiting\n\n"
        streamed.connection.close()
        assert whole.finish().status == 504  # which is why the example waits for an hour
        for replica in replicas:
            wait_until(lambda one=replica: one.metric("emu_gen_requests_total", status="499") == 1)
