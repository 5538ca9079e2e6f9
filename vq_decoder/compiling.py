"""`torch.compile` with a cache on disk, and eager code where compiling is impossible."""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# Dynamo's limit of 8 counts per function, over every width, precision and model in the process.
_GRAPHS_PER_FUNCTION = 128
_AUTOTUNE = {
    "max_autotune": True,
    "coordinate_descent_tuning": True,
    "autotune_num_choices_displayed": 0,
    "max_autotune_report_choices_stats": False,
}
_said: set[str] = set()


def cache_home() -> Path:
    """The folder of all that emu-gen caches. XDG_CACHE_HOME moves it, on any system."""
    chosen = os.environ.get("XDG_CACHE_HOME")
    if sys.platform == "win32" and not chosen:
        from platformdirs import user_cache_path

        return user_cache_path("emu-gen", appauthor=False)
    return Path(chosen or Path.home() / ".cache") / "emu-gen"


def use_disk_cache() -> Path:
    """Keep compiled code under `cache_home()`, unless the user has chosen a place.

    PyTorch's own default is under /tmp, which a reboot or a new container empties.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing torch._dynamo writes that default into the variable, so it counts as unset.
    default = default_cache_dir()
    if (os.environ.get(_CACHE_VARIABLE) or default) == default:
        try:
            folder = cache_home().absolute() / "compile"
            folder.mkdir(parents=True, exist_ok=True)
            writable = os.access(folder, os.W_OK)
        except (OSError, RuntimeError):
            writable = False
        if not writable:
            _say_once("vq_decoder", f"No writable cache folder; compiled code goes to {default}.")
        os.environ[_CACHE_VARIABLE] = str(folder) if writable else default
    return Path(os.environ[_CACHE_VARIABLE])


class Compiled:
    """`function`, compiled as one graph on first use, or run eagerly where that is impossible.

    A failure is announced once a process, on the named logger, and `failure` keeps its cause.
    Compiling fails before any of the function has run, so it may change its arguments in place.
    `dynamic` and `options` are those of `torch.compile`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        autotune: bool = False,
        dynamic: bool | None = None,
        options: dict[str, Any] | None = None,
        logger: str = "vq_decoder",
    ) -> None:
        self.eager = function
        self.failure: str | None = None
        self._logger = logger
        # PyTorch's keys leave out the CPU's vector width. A machine that shares a home folder with
        # another kind would take its kernels, and crash.
        self._tag = torch.compiler.config.cache_key_tag + torch.backends.cpu.get_cpu_capability()
        # Float32 products are exact on purpose.
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
        if autotune:
            # Each candidate that overruns shared memory is logged as an error, then skipped.
            logging.getLogger("torch._inductor.select_algorithm").setLevel(logging.CRITICAL)
        options = (_AUTOTUNE if autotune else {}) | (options or {})
        if sys.platform == "win32":  # A kernel's name is part of a path, which has 260 characters.
            options["triton.descriptive_names"] = False
        try:
            use_disk_cache()
            self._compiled = torch.compile(
                function, fullgraph=True, dynamic=dynamic, options=options
            )
        except (RuntimeError, OSError) as error:  # No torch.compile here, or no cache folder.
            self._give_up(error)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.failure is None:
            from torch._dynamo import config, exc

            try:
                # Set at each call, since newer releases of torch keep settings by thread.
                with (
                    config.patch(recompile_limit=_GRAPHS_PER_FUNCTION),
                    torch.compiler.config.patch(cache_key_tag=self._tag),  # type: ignore[attr-defined]
                ):
                    return self._compiled(*args, **kwargs)
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
                cause = getattr(error, "inner_exception", error)
                if isinstance(cause, torch.OutOfMemoryError):
                    raise cause from None
                self._give_up(cause)
        return self.eager(*args, **kwargs)

    def _give_up(self, error: BaseException) -> None:
        self.failure = first_line(error)
        _say_once(self._logger, f"Cannot compile ({self.failure}); running eagerly instead.")


def first_line(error: BaseException) -> str:
    """An error short enough for a note."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:200]


def _say_once(logger: str, message: str) -> None:
    if message not in _said:
        _said.add(message)
        logging.getLogger(logger).warning(message)
