"""ComfyUI nodes for emu-gen. Link this folder into ComfyUI's `custom_nodes`."""

import importlib.util
import sys
from pathlib import Path

from comfy_api.latest import ComfyExtension, io

if importlib.util.find_spec("emu_gen") is None:
    raise ImportError(
        "These nodes need emu-gen in ComfyUI's own Python. It upgrades huggingface_hub, which "
        "transformers 4 cannot use, so this command upgrades transformers too: "
        f'"{sys.executable}" -m pip install "{Path(__file__).resolve().parents[1]}" '
        '"transformers>=5"\n'
        "In the portable build, install hatchling first, and add --no-build-isolation."
    )

from .nodes import NODES


class EmuExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


async def comfy_entrypoint() -> EmuExtension:
    return EmuExtension()
