"""What a run keeps in its output folder so that it can be resumed: a record, and one checkpoint."""

import contextlib
import json
import logging
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from filelock import FileLock, Timeout
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import Optimizer

from emu_gen.checkpoint.source import ModelSource, check_version, some
from emu_gen.errors import EmuError, InputError
from emu_gen.io.files import check_writable, write_whole, writing
from emu_gen.training import digests
from emu_gen.training.data import STATE_FOLDER
from emu_gen.training.history import Evaluation, History
from emu_gen.training.network import Network
from emu_gen.training.origin import Origin, read_origin
from emu_gen.training.processes import Processes

log = logging.getLogger("emu_gen")

FORMAT_VERSION = 2
_BEST = "best"
_RECORD = "run.json"
_RESULT_SUFFIXES = (".safetensors", ".json", ".tiktoken")
_NAMES = {
    "data": "other examples",
    "weights": "other weights",
    "model": "other weights",
    "vq": "another VQ network",
    "vocabulary": "another vocabulary",
    "areas": "pictures of another area",
    "lora": "another --lora",
    "split": "other examples held out",
}


class RunState:
    """The record names the checkpoint, and is replaced only once that checkpoint is whole."""

    def __init__(self, output: Path, processes: Processes) -> None:
        self.output, self.folder, self._processes = output, output / STATE_FOLDER, processes
        self.best_folder = output / _BEST
        self.history, self.is_finished = History(), False
        self.run_id = secrets.token_hex(8)
        self.origins: dict[Path, Origin] = {}  # of this run's results, by their folders
        self._identity: Mapping[str, Any] = {}
        self._stored_identity: Mapping[str, Any] = {}  # of the run that this one continues
        self._result: dict[str, str] = {}  # each file's digest, once the run is finished

    def check_output(self) -> None:
        """Creates nothing, since the run may yet be refused."""
        with writing(self.output):
            if os.path.lexists(self.output) and not self.output.is_dir():
                raise InputError(f"{self.output} is not a folder. Give -o a new or empty one.")
            names = sorted(path.name for path in self.output.glob("*"))
        if names and STATE_FOLDER not in names:
            raise InputError(
                f"{self.output} is not empty ({some(names)}). Give -o a new or empty folder."
            )
        check_writable(self.folder / _RECORD)

    @contextlib.contextmanager
    def opened(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Locks the folder and reads the record. `identity` is all that decides the weights."""
        self._identity, lock = identity, FileLock(self.folder / "lock", timeout=0)
        try:
            self.history, self.is_finished = self._processes.on_first(lambda: self._open(lock))
            self.run_id, self.origins = self._processes.gather((self.run_id, self.origins))[0]
            self._processes.together(self._check_shared)
            yield
        finally:
            lock.release()

    def _open(self, lock: FileLock | Any) -> tuple[History, bool]:
        with writing(self.output):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(f"another run is training in {self.output}.") from None
        source = ModelSource(self.folder)
        if _RECORD in source.files:
            record = source.read_json(_RECORD)
            check_version(source.where(_RECORD), record.get("format_version"), FORMAT_VERSION)
            try:
                evaluations = [Evaluation(*one) for one in record["evaluations"]]
                history = History(list(map(float, record["losses"])), evaluations)
                stored, is_finished = dict(record["identity"]), record["finished"]
                result = dict(record.get("result", {}))
                if record["format_version"] == 1:  # Its runs could not start from an adapter.
                    stored["lora"] = None
                else:
                    self.run_id = str(record["run"])
            except (KeyError, TypeError, ValueError):
                raise InputError(
                    f"{source.where(_RECORD)} is damaged. Give -o a new folder."
                ) from None
            folders = self.output, self.best_folder
            self.origins = {one: origin for one in folders if (origin := self._own_origin(one))}
            # A run that saved nothing may start again with other options.
            if history.losses or self.origins:
                self._stored_identity = stored
                self._check_same()
                if not is_finished or self._has_result(result):
                    return history, is_finished
                log.info("The result in %s is gone, so it is trained again.", self.output)
                self._stored_identity = {}
        self._write_record()
        return self.history, False

    def _own_origin(self, folder: Path) -> Origin | None:
        """None unless the folder holds weights that this run wrote."""
        origin = read_origin(ModelSource(folder)) if any(folder.glob("*.safetensors")) else None
        return origin if origin and origin.run == self.run_id else None

    def check_best_folder(self) -> None:
        """The best step replaces an earlier one of this run, and never a file of the user's."""
        best = self.best_folder
        origin = read_origin(ModelSource(best)) if best.is_dir() else None
        is_free = not os.path.lexists(best) or (best.is_dir() and not any(best.iterdir()))
        if not is_free and (origin is None or origin.run != self.run_id):
            raise InputError(
                f"the best step would go to {best}, which this run did not write. Move that away, "
                "and repeat the command."
            )

    def _has_result(self, recorded: Mapping[str, str]) -> bool:
        """Whether the weights are still there. If so, nothing of the result may have changed,
        though the best step may have been taken away."""
        if not any(self.output.glob("*.safetensors")):
            return False
        found = self._digest_result()
        if self.best_folder not in self.origins:
            recorded = {k: v for k, v in recorded.items() if not k.startswith(f"{_BEST}/")}
        if changed := [name for name, digest in recorded.items() if found.get(name) != digest]:
            raise InputError(
                f"the result in {self.output} has changed since its run ended ({some(changed)}). "
                "To train it again, give -o a new folder."
            )
        return True

    def extend_identity(self, more: Mapping[str, Any]) -> None:
        """For what is known only after a download. The first process calls it."""
        self._identity = {**self._identity, **more}
        self._check_same()
        if not self.is_finished:  # before any result bears the run's id
            self._write_record()

    def _check_same(self) -> None:
        stored = self._stored_identity  # an earlier release stored fewer keys
        differences = [
            _NAMES[key] if key in _NAMES and stored[key] is not None else _as_flag(key, stored[key])
            for key, value in self._identity.items()
            if stored.get(key, value) != value
        ]
        if differences:
            raise InputError(
                f"{self.output} holds a run with {some(differences)}. Repeat that run's command "
                "to resume it, or give -o a new folder."
            )

    def _check_shared(self) -> None:
        if _RECORD not in (ModelSource(self.folder).files if self.folder.is_dir() else ()):
            raise InputError(f"{self.output} is not shared. Give -o a folder that all nodes see.")

    def save(self, network: Network, optimiser: Optimizer) -> None:
        folder = self._checkpoint()
        self._processes.on_first(lambda: shutil.rmtree(folder, ignore_errors=True))
        with self._as_our_errors(f"cannot write {folder}"):
            dcp.save(_tensors(network, optimiser), checkpoint_id=folder)
        self._processes.on_first(self._write_record)

    def restore(self, network: Network, optimiser: Optimizer) -> None:
        """The checkpoint may be from another number of processes."""
        tensors = _tensors(network, optimiser)
        with self._as_our_errors(f"cannot read {self._checkpoint()}"):
            dcp.load(tensors, checkpoint_id=self._checkpoint())
        set_optimizer_state_dict(network, optimiser, tensors["optimiser"])

    def finish(self) -> None:
        """Once the result is written, the checkpoint is of no further use."""
        self.is_finished = True
        self._result = self._processes.on_first(self._digest_result)
        self._processes.on_first(self._write_record)

    def _digest_result(self) -> dict[str, str]:
        paths = [
            path
            for path in sorted(self.output.rglob("*"))
            if path.suffix in _RESULT_SUFFIXES and self.folder not in path.parents
        ]
        names = (path.relative_to(self.output).as_posix() for path in paths)
        return dict(zip(names, digests.of_files(paths), strict=True))

    def _checkpoint(self) -> Path:
        return self.folder / f"step-{self.history.step}"

    def _write_record(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "run": self.run_id,
            "identity": self._identity,
            "finished": self.is_finished,
            "result": self._result,
            "losses": self.history.losses,
            "evaluations": self.history.evaluations,
        }
        write_whole(self.folder / _RECORD, f"{json.dumps(record)}\n".encode())
        for folder in self.folder.glob("step-*"):
            if self.is_finished or folder != self._checkpoint():
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _as_our_errors(self, doing: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                yield
        except dcp.CheckpointException as error:  # which every process gets
            cause, _ = next(iter(error.failures.values()))
            self._processes.agreed_error = EmuError(f"{doing}: {cause}")
            raise self._processes.agreed_error from None


def _tensors(network: Network, optimiser: Optimizer) -> dict[str, Any]:
    weights = {name: parameter.detach() for name, parameter in network.trained().items()}
    return {"weights": weights, "optimiser": get_optimizer_state_dict(network, optimiser)}


def _as_flag(key: str, value: Any) -> str:
    if key == "rank" and value is None:
        return "--full"
    flag = f"--{key.replace('_', '-')}"
    return f"no {flag}" if value is None else f"{flag} {value}"
