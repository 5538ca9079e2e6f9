"""With this folder on PYTHONPATH, Python lacks what a rented GPU machine is likely to lack."""

import builtins
import sys
from importlib.machinery import PathFinder

HIDDEN = {
    *("chardet", "omegaconf", "openpyxl", "pillow_heif", "platformdirs"),
    *("accelerate", "bitsandbytes", "diffusers", "matplotlib", "peft", "ray"),
    *("fastapi", "prometheus_client", "pydantic", "python_multipart", "starlette", "uvicorn"),
    *("hypothesis", "jsonschema", "openai", "playwright", "scipy"),
}
OURS = {"__main__", "emu_gen", "tests", "vq_decoder"}


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in HIDDEN else super().find_spec(name, path, target)


def import_without_httpx2(name, globals=None, *rest, **more):
    """huggingface_hub 2 may use it. We may not count on it, since version 1 does not bring it."""
    importer = (globals or {}).get("__name__", "")
    if name.partition(".")[0] == "httpx2" and importer.partition(".")[0] in OURS:
        raise ModuleNotFoundError("No module named 'httpx2'", name="httpx2")
    return plain_import(name, globals, *rest, **more)


sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
plain_import, builtins.__import__ = builtins.__import__, import_without_httpx2
