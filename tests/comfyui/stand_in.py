"""A stand-in for the parts of ComfyUI that the nodes use, since ComfyUI is not on PyPI."""

import asyncio
import importlib.util
import sys
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch


class Interrupted(Exception):
    pass


class ExecutionBlocker:
    def __init__(self, message):
        self.message = message


class ModelPatcher:
    def __init__(self, model, load_device, offload_device, size=0):
        self.model, self.size = model, size
        self.load_device, self.offload_device = load_device, offload_device


def _input(kind, id, *, optional=False, default=None, options=(), **widget):
    default = options[0] if options else default
    return SimpleNamespace(kind=kind, id=id, optional=optional, default=default, widget=widget)


def _socket_type(kind):
    return SimpleNamespace(Input=partial(_input, kind), Output=lambda display_name=None: kind)


_TYPES = ("Boolean", "Combo", "Float", "Image", "Int", "Mask", "String")
io = SimpleNamespace(
    ComfyNode=object,
    Schema=SimpleNamespace,
    NodeOutput=lambda *values: values,
    Custom=_socket_type,
    **{name: _socket_type(name.upper()) for name in _TYPES},
)


class Comfy:
    """Serves as `comfy.model_management`, runs nodes, and records what they report."""

    def __init__(self):
        self.nodes = {}
        self.updates = []  # (done, total, preview)
        self.is_interrupted = lambda: False
        self._loaded = weakref.WeakSet()

    def get_torch_device(self):
        return torch.device("cpu")

    def get_total_memory(self, device):
        return 2**30

    def soft_empty_cache(self):
        pass

    def throw_exception_if_processing_interrupted(self):
        if self.is_interrupted():
            raise Interrupted

    def load_models_gpu(self, models):
        for model in models:
            if model in self._loaded:
                model.detach(unpatch_all=False)
            model.partially_load(model.load_device, 1e32, force_patch_weights=False)
            self._loaded.add(model)

    def free_memory(self, wanted):
        for model in list(self._loaded):
            if model.partially_unload(model.offload_device, wanted) < wanted:
                model.detach(True)
                self._loaded.remove(model)

    def progress_bar(self, total):
        def update_absolute(value, total=None, preview=None):
            bar.total = total or bar.total
            self.updates.append((value, bar.total, preview))

        return (bar := SimpleNamespace(total=total, update_absolute=update_absolute))

    def run(self, name, /, **given):
        """As ComfyUI does: in inference mode, by keyword, and with a value for every widget."""
        node = self.nodes[name]
        inputs = node.define_schema().inputs
        values = {one.id: one.default for one in inputs if one.default is not None} | given
        assert {one.id for one in inputs if not one.optional} <= set(values)
        assert set(values) <= {one.id for one in inputs}
        with torch.inference_mode():
            outputs = node.execute(**values)
        assert len(outputs) == len(node.define_schema().outputs)
        return outputs


@contextmanager
def installed(folder):
    """Imports the nodes in `folder` as ComfyUI does, under a name made from the path."""
    comfy, name = Comfy(), str(folder).replace(".", "_x_")
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    modules = {
        "comfy": SimpleNamespace(model_management=comfy),
        "comfy.cli_args": SimpleNamespace(args=SimpleNamespace(preview_size=512)),
        "comfy.model_patcher": SimpleNamespace(ModelPatcher=ModelPatcher),
        "comfy.utils": SimpleNamespace(ProgressBar=comfy.progress_bar),
        "comfy_api.latest": SimpleNamespace(ComfyExtension=object, io=io),
        "comfy_execution.graph_utils": SimpleNamespace(ExecutionBlocker=ExecutionBlocker),
        name: importlib.util.module_from_spec(spec),
    }
    sys.modules.update(modules)
    try:
        spec.loader.exec_module(modules[name])
        extension = asyncio.run(modules[name].comfy_entrypoint())
        nodes = asyncio.run(extension.get_node_list())
        comfy.nodes = {node.define_schema().node_id: node for node in nodes}
        yield comfy
    finally:
        for key in [key for key in sys.modules if key in modules or key.startswith(name)]:
            del sys.modules[key]
