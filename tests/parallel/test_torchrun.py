import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from emu_gen.parallel.link import Link
from tests.cli.commands import reports

pytestmark = pytest.mark.slow


def torchrun(*words):
    """Runs two processes, and expects success."""
    with socket.create_server(("127.0.0.1", 0)) as store:
        command = [sys.executable, Path(__file__).with_name("loopback_torchrun.py"), store.fileno()]
        command += ["--master-addr", "127.0.0.1", "--master-port", store.getsockname()[1]]
        command += ["--nproc-per-node", 2, *words]
        done = subprocess.run(
            list(map(str, command)),
            pass_fds=[store.fileno()],
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done


def test_the_same_command_runs_under_torchrun(tiny, tmp_path, capsys):
    def command(name):
        flags = ["--model", tiny, "--device", "cpu", "--size", "48x32", "--seed", 1]
        flags += ["--max-text-tokens", 2, "-o", tmp_path / f"{name}.png"]
        return ["generate", "a fox", *flags, "--save-tokens", tmp_path / f"{name}.json"]

    done = torchrun("-m", "emu_gen", *command("two"), "--tensor-parallel", 2, "--json")
    assert json.loads(done.stdout)["tokens"] == reports(capsys, *command("one"))["tokens"]
    assert done.stderr.count(" passes, ") == 1
    assert (tmp_path / "two.json").read_text() == (tmp_path / "one.json").read_text()
    assert len(list(tmp_path.iterdir())) == 4


TWO_LOADS = """
import sys
from emu_gen import ModelOptions, Pipeline, Request

for _ in range(2):
    with Pipeline.load(ModelOptions(model=sys.argv[1], device="cpu", tensor_parallel=2)) as one:
        print(one.generate(Request("a", size="32x32", seed=1, max_text_tokens=2)).tokens)
"""


def test_a_script_runs_on_rank_0_alone_and_can_load_again(tiny, tmp_path):
    (tmp_path / "script.py").write_text(TWO_LOADS)
    first, second = torchrun(tmp_path / "script.py", tiny).stdout.splitlines()
    assert first == second and len(json.loads(first)) > 4


def test_a_rank_accepts_only_the_caller_that_has_its_token():
    with socket.create_server(("127.0.0.1", 0)) as server:
        for sent, accepted in ((b"wrong", False), (b"ri", False), (b"right", True)):
            with socket.create_connection(server.getsockname()) as caller:
                caller.sendall(sent)
            assert (Link.accept(server, "right") is not None) == accepted
