"""Splitting a batch by row among processes that never talk to each other."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from emu_gen.errors import OptionError
from emu_gen.io import torchrun

T = TypeVar("T")

_NO_STEP = 0xFFFFFFF0  # Slurm's step ids from here up stand for the script or the shell itself


@dataclass(frozen=True)
class BatchShard:
    index: int
    count: int
    local_rank: int | None = None  # among the shards on this machine, if a launcher says

    def of(self, rows: Sequence[T]) -> Sequence[T]:
        """Splits by position in the file, because what is missing changes as others work."""
        return rows[self.index :: self.count]

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


ALL_ROWS = BatchShard(0, 1)


def read_shard(value: Any, tensor_parallel: int = 1) -> BatchShard:
    text = str(value).strip().lower()
    if text == "auto":
        return _from_launcher(tensor_parallel)
    found = re.fullmatch(r"(\d{1,9})\s*/\s*(\d{1,9})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise OptionError(
            "shard", f"must be auto, or I/N counted from 0 (0/4 to 3/4), not {value!r}"
        )
    return BatchShard(int(found[1]), int(found[2]))


def _from_launcher(tensor_parallel: int) -> BatchShard:
    """There is a shard for each process of each job in a Slurm array."""
    environment = os.environ

    def number(*names: str, default: int | None = None) -> int:
        name = next((name for name in names if name in environment), None)
        if name is None and default is not None:
            return default
        if name is None or not environment[name].strip().isdecimal():
            raise OptionError("shard", f"auto needs a number in {name or names[-1]}. Or give I/N.")
        return int(environment[name])

    process = job = None
    if launch := torchrun.launch():  # it also decides each process's GPU
        process = BatchShard(*launch.replica(tensor_parallel))
    elif "RANK" in environment and "WORLD_SIZE" in environment:
        process = BatchShard(number("RANK"), number("WORLD_SIZE"), number("LOCAL_RANK", default=0))
    elif "SLURM_PROCID" in environment:
        tasks = number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
        process = BatchShard(number("SLURM_PROCID"), tasks, number("SLURM_LOCALID", default=0))
        # A job's script, and salloc's shell, look like task 0 too. Only srun starts the others.
        in_step = number("SLURM_STEP_ID", "SLURM_STEPID", default=_NO_STEP) < _NO_STEP
        if (
            process.index == 0
            and tasks > 1
            and not (in_step or number("SLURM_STEP_NUM_TASKS", default=0))
        ):
            raise OptionError(
                "shard",
                f"this job has {tasks} tasks, but the command was not started by srun, so it "
                f"would make 1/{tasks} of the rows. Put srun before it, or leave --shard out.",
            )
    if "SLURM_ARRAY_TASK_ID" in environment:
        count, first = number("SLURM_ARRAY_TASK_COUNT"), number("SLURM_ARRAY_TASK_MIN", default=0)
        step = max(number("SLURM_ARRAY_TASK_STEP", default=1), 1)
        last = first + step * (count - 1)
        if number("SLURM_ARRAY_TASK_MAX", default=last) != last:
            raise OptionError("shard", "auto needs a job array with no gaps. Or give I/N.")
        job = BatchShard((number("SLURM_ARRAY_TASK_ID") - first) // step, count)
    if process is None and job is None:
        raise OptionError("shard", "auto finds neither Slurm's variables nor torchrun's. Give I/N.")
    process, job = process or ALL_ROWS, job or ALL_ROWS
    for part in (process, job):
        if not 0 <= part.index < part.count:
            raise OptionError("shard", f"the launcher's variables give {part}, which is no shard")
    index = job.index * process.count + process.index
    return BatchShard(index, job.count * process.count, process.local_rank)
