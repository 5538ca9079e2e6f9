"""Runs in processes of their own: several at once with FSDP, and one that is killed."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from tests.cli.commands import reports, succeeds
from tests.training.runs import assert_same_weights, command, distill_command

ROOT = Path(__file__).parents[2]
TORCHRUN = ROOT / "tests" / "parallel" / "loopback_torchrun.py"


@pytest.fixture
def start_nodes():
    """Starts a process in each working directory, as torchrun would on each node."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    started = []

    def start(arguments, *folders):
        shared = {"MASTER_ADDR": store.host, "MASTER_PORT": port, "PYTHONPATH": ROOT}
        shared |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True}
        shared |= {"WORLD_SIZE": len(folders), "LOCAL_WORLD_SIZE": len(folders)}
        for rank, folder in enumerate(folders):
            own = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            line = [sys.executable, "-m", "emu_gen", *arguments]
            options = {"cwd": folder, "env": os.environ | own, "text": True}
            started.append(subprocess.Popen(line, stderr=subprocess.PIPE, **options))
        return started

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_two_processes_under_torchrun_train_what_one_does(pictures, tiny, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as store:
        launcher = [sys.executable, TORCHRUN, store.fileno(), "--nproc-per-node", 2]
        launcher += ["--master-addr", "127.0.0.1", "--master-port", store.getsockname()[1]]
        training = command(pictures, tiny, tmp_path / "two", "--full", "--json")
        line = [*map(str, launcher), "-m", "emu_gen", *training]
        done = subprocess.run(line, pass_fds=[store.fileno()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Training needs") == 1
    one = reports(capsys, *command(pictures, tiny, tmp_path / "one", "--full"))
    assert json.loads(done.stdout)["held_out"]["loss"] == pytest.approx(one["held_out"]["loss"])
    assert_same_weights(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
def test_two_processes_distil_what_one_does(
    tiny, prompts, tmp_path, capsys, start_nodes, monkeypatch
):
    two = distill_command(tiny, tmp_path / "two", prompts, "--samples", 1)
    for node in start_nodes(two, tmp_path, tmp_path):
        assert node.wait() == 0, node.stderr.read()
    assert (tmp_path / "two-samples" / "steps" / "0-1.png").is_file()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    succeeds(capsys, *distill_command(tiny, tmp_path / "one", prompts))
    assert_same_weights(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
def test_two_killed_processes_are_resumed_by_one(pictures, tiny, tmp_path, capsys, start_nodes):
    def training(name, save_every):
        return command(pictures, tiny, tmp_path / name, "--steps", 12, "--save-every", save_every)

    nodes = start_nodes(training("killed", 1), tmp_path, tmp_path)
    while not list((tmp_path / "killed").glob(".emu-gen-train/step-[3-9]")):
        assert nodes[0].poll() is None, nodes[0].stderr.read()
        time.sleep(0.01)
    for node in nodes:
        node.kill()
        node.wait()
    assert "Resuming after step" in succeeds(capsys, *training("killed", 100)).err
    succeeds(capsys, *training("whole", 100))
    assert_same_weights(tmp_path / "whole", tmp_path / "killed")
    assert_same_weights(tmp_path / "whole" / "best", tmp_path / "killed" / "best")


@pytest.mark.slow
def test_two_processes_train_on_a_4_bit_base_in_bfloat16(
    pictures, tiny, tmp_path, capsys, start_nodes
):
    """As on GPUs: float32 adapters are sharded beside frozen bfloat16 and packed weights."""
    flags = ["--dtype", "bfloat16", "--quantize", "int4"]
    nodes = start_nodes(command(pictures, tiny, tmp_path / "two", *flags), tmp_path, tmp_path)
    one = reports(capsys, *command(pictures, tiny, tmp_path / "one", *flags))["held_out"]
    errors = [node.communicate(timeout=500)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], errors
    two = reports(capsys, *command(pictures, tiny, tmp_path / "two", *flags))["held_out"]
    assert abs(two["loss"] - one["loss"]) < 0.1 * (one["loss_before"] - one["loss"])


@pytest.mark.slow
def test_a_file_missing_on_one_node_stops_all_with_one_message(
    pictures, tiny, tmp_path, start_nodes
):
    other = shutil.copytree(pictures, tmp_path / "other" / "pictures")
    (other / "3.png").unlink()
    nodes = start_nodes(command("pictures", tiny, tmp_path / "out"), tmp_path, other.parent)
    first, second = (node.communicate(timeout=300)[1] for node in nodes)
    assert [node.returncode for node in nodes] == [2, 2]
    [message] = first.splitlines()
    assert "(rank 1): the example 3.png is missing" in message and second == ""
    assert not (tmp_path / "out").exists()
