"""However a rank ends, the command ends with one message, and no process stays."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from emu_gen.cli.main import main
from emu_gen.errors import EmuError
from emu_gen.parallel import interrupts, last_resort
from emu_gen.parallel.group import Group
from emu_gen.parallel.link import Link
from emu_gen.parallel.rank import Rank
from tests.engines import CPU
from tests.parallel import steps


def test_a_rank_killed_within_a_pass(tiny, tmp_path, capfd, monkeypatch):
    followers, run = [], Rank.run

    def kill_and_run(rank, works):
        followers.extend(peer.process for peer in Group._open.peers)
        followers[0].kill()
        return run(rank, works)

    kill_and_run.__module__, kill_and_run.__qualname__ = run.__module__, run.__qualname__
    monkeypatch.setattr(Rank, "run", kill_and_run)
    flags = ["--model", tiny, "--device", "cpu", "--size", "32x32", "--seed", 1]
    flags += ["--tensor-parallel", 2, "-o", tmp_path / "a.png"]
    assert main(["generate", "a", *map(str, flags)]) == 1
    printed = capfd.readouterr()
    assert printed.out == ""
    assert printed.err == (
        f"emu-gen: rank 1 on {socket.gethostname()} was killed, perhaps for want of host memory. "
        "The other ranks are stopped.\n"
    )
    assert followers[0].poll() is not None
    Group._open.close()


def test_ctrl_c_in_a_collective_that_never_ends(monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE", 0.2)
    with closing(Group(replace(CPU, ranks=2))) as group:
        group.join()
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            group.lead(steps.sum_without, 1)
        [peer] = group.peers
        assert peer.process.wait(5) == -signal.SIGKILL


LEADER = """
import pickle, time
from emu_gen.parallel.peers import start_peer

peer = start_peer(1)
peer.link.send(3600)  # in place of its Rank, so that the next order sleeps for an hour
peer.link.send((abs, (), True))
next(peer.link.frames())
peer.link.send((time.sleep, (), False))
print(peer.process.pid, flush=True)
time.sleep(3600)
"""


def test_a_busy_rank_goes_when_rank_0_is_killed():
    with subprocess.Popen([sys.executable, "-c", LEADER], stdout=subprocess.PIPE) as leader:
        try:
            follower = psutil.Process(int(leader.stdout.readline()))
        finally:
            leader.kill()
    for _ in range(100):  # an orphan stays a zombie where nothing reaps it
        if not psutil.wait_procs([follower], 0.1)[1] or follower.status() == psutil.STATUS_ZOMBIE:
            return
    follower.kill()
    pytest.fail("the rank outlived rank 0")


def test_cutting_a_link_wakes_both_ends():
    ours, theirs = map(Link, socket.socketpair())
    ours.send_frame(b"last words")
    ours.cut()
    assert (list(ours.frames()), list(theirs.frames())) == ([], [b"last words"])


@pytest.mark.parametrize(("stuck", "command"), [(True, False), (False, True), (False, False)])
def test_the_last_resort_spares_a_program_that_can_go_on(monkeypatch, capsys, stuck, command):
    exits = []
    monkeypatch.setattr(last_resort, "GRACE", 0)
    monkeypatch.setattr(last_resort, "_in_command", command)
    monkeypatch.setattr(os, "_exit", exits.append)
    last_resort.arm(EmuError("rank 1 died"), lambda: stuck).join()
    ended = ([1], "emu-gen: rank 1 died\n") if stuck or command else ([], "")
    assert (exits, capsys.readouterr().err) == ended
