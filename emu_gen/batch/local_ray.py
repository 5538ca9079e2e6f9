"""Ray on this machine alone: it listens on loopback, and contacts nothing."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from emu_gen.errors import EmuError

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Whatever its name says, on Linux too this is the switch that makes loopback the node's
    # address. Without it Ray finds its address by the route to 8.8.8.8 and binds every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_OBJECT_STORE = 100 * 2**20  # only rows pass through it. The default is 30% of the memory


@contextlib.contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[None]:
    import ray

    with mock.patch.dict(os.environ, _ENVIRONMENT), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # Ray runs this server even with no dashboard, only for usage statistics. With those
            # off it still asks the cloud metadata addresses where it is, and no option stops that.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server", _nothing))
        except (AttributeError, ImportError):
            raise EmuError(
                f"--ray local cannot keep Ray {ray.__version__} to this machine. Install "
                "ray==2.61.*, or start Ray yourself and give its address."
            ) from None
        stack.callback(ray.shutdown)
        try:
            ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},  # finding a TPU leads to Google's metadata server
                object_store_memory=_OBJECT_STORE,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except Exception as error:  # Ray raises the base class itself
            raise EmuError(f"Ray did not start: {' '.join(str(error).split())}") from error
        yield


def _nothing(*arguments: Any, **options: Any) -> None:
    pass
