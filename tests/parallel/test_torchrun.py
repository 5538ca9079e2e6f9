import json
import socket
import subprocess
import sys
from pathlib import Path

from emu_gen.parallel import launched
from tests.cli.commands import reports


def test_the_same_command_runs_under_torchrun(tiny, tmp_path, capsys):
    def command(name):
        flags = ["--model", tiny, "--device", "cpu", "--size", "48x32", "--seed", 1]
        flags += ["--max-text-tokens", 2, "-o", tmp_path / f"{name}.png"]
        return ["generate", "a fox", *flags, "--save-tokens", tmp_path / f"{name}.json"]

    with socket.create_server(("127.0.0.1", 0)) as store:
        torchrun = [
            sys.executable,
            Path(__file__).with_name("loopback_torchrun.py"),
            store.fileno(),
        ]
        torchrun += ["--master-addr", "127.0.0.1", "--master-port", store.getsockname()[1]]
        torchrun += ["--nproc-per-node", 2, "-m", "emu_gen", *command("two")]
        done = subprocess.run(
            [*map(str, torchrun), "--tensor-parallel", "2", "--json"],
            pass_fds=[store.fileno()],
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tokens"] == reports(capsys, *command("one"))["tokens"]
    assert done.stderr.count(" passes, ") == 1 and "Traceback" not in done.stderr
    assert (tmp_path / "two.json").read_text() == (tmp_path / "one.json").read_text()
    assert len(list(tmp_path.iterdir())) == 4


def test_a_rank_takes_orders_only_from_whoever_has_its_token():
    with socket.create_server(("127.0.0.1", 0)) as server:
        for sent, accepted in ((b"wrong", False), (b"ri", False), (b"right", True)):
            with socket.create_connection(server.getsockname()) as caller:
                caller.sendall(sent)
            connected = launched._accept(server, b"right")
            assert (connected is not None) == accepted
        connected.close()
