"""A client of `emu-gen serve` that stands in for a `Pipeline`. It loads no torch."""

from emu_gen.client.remote import RemotePipeline

__all__ = ["RemotePipeline"]
