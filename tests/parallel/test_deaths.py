"""However a rank ends, the command ends with one message, and no process stays."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, nullcontext
from dataclasses import replace

import psutil
import pytest

from emu_gen.cli.main import main
from emu_gen.errors import EmuError
from emu_gen.parallel import forced_exit, interrupts
from emu_gen.parallel.group import Group
from emu_gen.parallel.link import Link
from emu_gen.parallel.rank import Rank
from tests.engines import CPU
from tests.parallel import steps

pytestmark = pytest.mark.slow


def test_a_rank_killed_within_a_pass(tiny, tmp_path, capfd, monkeypatch):
    groups, join, run = [], Group.join, Rank.run
    monkeypatch.setattr(Group, "join", lambda group: (groups.append(group), join(group)))

    def kill_and_run(rank, works):
        groups[0].peers[0].process.kill()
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
    assert groups[0].peers[0].process.poll() is not None
    groups[0].close()


def test_ctrl_c_in_a_collective_that_never_ends(monkeypatch):
    monkeypatch.setattr(interrupts, "TIMEOUT", 0.2)
    with closing(Group(replace(CPU, ranks=2))) as group:
        group.join()
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            group.lead(steps.sum_without, 1)
        [peer] = group.peers
        assert peer.process.wait(5) == -signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_is_handled_once_the_pass_has_ended(number):
    events = []
    before = signal.signal(number, lambda *_: events.append("handled"))
    try:
        with closing(interrupts.SignalGuard(pytest.fail)) as guard:
            with guard.delaying():
                signal.raise_signal(number)
                events.append("pass ended")
            signal.raise_signal(number)
    finally:
        signal.signal(number, before)
    assert events == ["pass ended", "handled", "handled"]


LEADER = """
import pickle, time
from emu_gen.parallel.peers import start_peer

peer = start_peer(1)
peer.link.send(3600)  # in place of its Rank, so that the next step sleeps for an hour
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


def test_shutting_down_a_link_wakes_both_ends():
    ours, theirs = map(Link, socket.socketpair())
    ours.send_frame(b"last frame")
    ours.shut_down()
    assert (list(ours.frames()), list(theirs.frames())) == ([], [b"last frame"])


@pytest.mark.parametrize(("stuck", "command"), [(True, False), (False, True), (False, False)])
def test_the_forced_exit_spares_a_program_that_can_go_on(monkeypatch, capsys, stuck, command):
    exits = []
    monkeypatch.setattr(forced_exit, "DELAY", 0)
    monkeypatch.setattr(os, "_exit", exits.append)
    with forced_exit.always() if command else nullcontext():
        forced_exit.schedule(EmuError("rank 1 died"), lambda: stuck).join()
    ended = ([1], "emu-gen: rank 1 died\n") if stuck or command else ([], "")
    assert (exits, capsys.readouterr().err) == ended
