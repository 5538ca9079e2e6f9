"""On a real Ray cluster on this machine, which all these tests share."""

import contextlib
import ipaddress
import json
import os
import shutil
import signal
import socket
import time
import uuid
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import ray

from emu_gen.batch.cluster import pool
from emu_gen.batch.cluster.actor import BatchActor
from emu_gen.batch.cluster.connection import connected
from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.layouts import OutputLayout
from emu_gen.errors import InputError
from emu_gen.options import ModelOptions
from tests.batch.folders import contents, write_picture, write_prompts, write_rows
from tests.checkpoint.test_switching import noise_adapter, saved

pytestmark = pytest.mark.slow

ON_RAY = ("--ray", "local", "--workers", 2, "--device", "cpu", "--batch-size", 2)


@pytest.fixture(scope="module")
def _cluster():
    handler = signal.getsignal(signal.SIGTERM)
    with connected("local", ModelOptions(device="cpu"), 2):
        assert signal.getsignal(signal.SIGTERM) == handler
        yield


@pytest.fixture
def watch(_cluster, monkeypatch, tmp_path):
    """Has the workers keep a log of their calls. One may be given options, or be killed."""
    folder = tmp_path / "log"
    folder.mkdir()

    def install(odd_one=None, kill_at=None, stop=None):
        class Watched(BatchActor):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.saved, self.log = 0, folder / f"{uuid.uuid4()}.txt"
                try:
                    (folder / "first").touch(exist_ok=False)
                    self.options = replace(self.options, **odd_one or {})
                except FileExistsError:
                    pass

            def call(self, method, *arguments):
                reply = super().call(method, *arguments)
                names = [name for name, _ in reply.value] if method == "advance" else [method]
                with self.log.open("a") as file:
                    print(*names, os.environ.get("HF_TEST_MARK", ""), file=file)
                if stop and method == "advance" and (folder / "first").exists():
                    with contextlib.suppress(FileNotFoundError):
                        (folder / "first").unlink()
                        os.kill(stop, signal.SIGTERM)
                if kill_at in names:  # with pictures saved but not reported, and more assigned
                    os.kill(os.getpid(), signal.SIGKILL)
                return reply

            def load(self, *arguments):
                """Waits for the other, or the quicker one would do the whole of a small batch."""
                room, deadline = super().load(*arguments), time.monotonic() + 120
                self.log.with_suffix(".loaded").touch()
                while len(list(folder.glob("*.loaded"))) < 2 and time.monotonic() < deadline:
                    time.sleep(0.05)
                return room

        monkeypatch.setattr(pool, "BatchActor", Watched)
        return lambda: [path.read_text().split() for path in folder.glob("*.txt")]

    return install


def pictures(log):
    return [name for name in log if name.endswith(".png")]


def test_two_workers_make_the_folder_of_one_process(batch, watch, monkeypatch):
    logs = watch()
    monkeypatch.setenv("HF_TEST_MARK", "from-the-driver")  # after the cluster has started
    write_picture("fox.png")
    edit = {"prompt": "edit", "image": "fox.png", "area": 1024}
    story = {"prompt": "tell", "task": "story", "max_images": 2}
    rows = write_rows(*"abcdefgh", edit, story)
    batch(rows, "-o", "a/out", "--seed", 5, "--device", "cpu", "--shard", "0/10")
    assert batch(rows, "-o", "a/out", *ON_RAY).report["made"] == 9
    assert [bool(pictures(log)) for log in logs()] == [True, True]
    assert all("from-the-driver" in log for log in logs())
    batch(rows, "-o", "b/out", "--seed", 5, "--device", "cpu")
    assert contents("a/out") == contents("b/out")


def test_workers_switch_between_the_adapters_of_a_sweep(batch, watch, tiny):
    watch()
    saved(Path("ink"), *noise_adapter(tiny))
    sweep = write_prompts(2), "--seed", 5, "--vary", "lora=none,ink:0.5,ink"
    assert batch(*sweep, "-o", "a/out", *ON_RAY).report["made"] == 6
    batch(*sweep, "-o", "b/out", "--device", "cpu")
    assert contents("a/out") == contents("b/out")


def test_a_worker_killed_halfway_loses_and_repeats_nothing(batch, watch):
    logs = watch(kill_at="00006.png")
    rows = write_rows(*({"prompt": "a", "size": f"{16 * (1 + n % 3)}x32"} for n in range(14)))
    run = batch(rows, "-o", "a/out", "--seed", 5, *ON_RAY)
    assert (run.report["made"], run.err.count("is lost")) == (14, 1)
    made = sorted(name for log in logs() for name in pictures(log))
    assert made == [f"{row:05d}.png" for row in range(14)]
    batch(rows, "-o", "b/out", "--seed", 5, "--device", "cpu")
    assert contents("a/out") == contents("b/out")


def test_sigterm_lets_the_workers_save_what_they_have(batch, watch):
    watch(stop=os.getpid())
    rows = write_rows({"prompt": "tell", "task": "story", "max_images": 500})
    options = ("--ray", "local", "--device", "cpu", "--window", 1)
    Path("log/other.loaded").touch()  # the only worker waits for no other
    assert "0 of 1 are done" in batch(rows, "-o", "out", *options, status=143).err
    assert json.loads(Path("out/00000/segments.json").read_text())["ended"] == "interrupted"
    assert json.loads(Path("out/failed/00000.json").read_text())


def test_a_worker_without_the_vq_stops_the_job_before_any_loads(batch, watch, tiny):
    vq = Path(shutil.copytree(tiny / "vq", "vq")).absolute()
    (vq / "model.ckpt").unlink()
    logs = watch(odd_one={"vq": vq})
    lines = batch(write_prompts(4), "-o", "out", *ON_RAY, status=2).err.splitlines()
    assert lines[-1].startswith(f"emu-gen: on {socket.gethostname()}: {vq}")
    assert "model.ckpt" in lines[-1]
    assert {call for log in logs() for call in log} == {"check"}
    assert not list(Path("out").glob("*.png"))


def test_local_ray_keeps_to_loopback_and_runs_no_usage_server(_cluster):
    processes = psutil.Process().children(recursive=True)
    commands, addresses = [], []
    for process in [psutil.Process(), *processes]:
        try:
            commands.append(" ".join(process.cmdline()))
            for link in process.net_connections("inet"):
                addresses += [end.ip for end in (link.laddr, link.raddr) if end]
        except psutil.NoSuchProcess:  # a worker of an earlier test
            continue
    assert any("raylet" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert addresses
    assert all(ipaddress.ip_address(one.removeprefix("::ffff:")).is_loopback for one in addresses)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--ray", "head"], "HOST:PORT"),
        (["--ray", "local", "--shard", "0/2"], "one of the two"),
        (["--ray", "local", "--device", "cuda:1"], "Ray gives each worker its GPUs"),
    ],
)
def test_bad_options(batch, arguments, words):
    assert words in batch(write_prompts(1), "-o", "out", *arguments, status=2).err


def test_an_address_where_nothing_answers_is_refused_at_once(batch, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # taken, and not listening
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        error = batch(write_prompts(1), "-o", "out", "--ray", address, status=2).err
    assert f"--ray: cannot join {address}" in error


def test_a_worker_confirms_the_folder_and_every_reference():
    folder = BatchFolder(Path("out"), OutputLayout())
    inputs = [write_picture("fox.png"), Path("gone.png")]
    actor = BatchActor(folder, Path("rows.txt"), inputs, ModelOptions(), {})
    with pytest.raises(InputError, match="shared disk"):
        actor.check([])
    folder.create(0, {"name": "demo", "weights": None})
    with pytest.raises(InputError, match=r"gone\.png: no such file"):
        actor.check([])
