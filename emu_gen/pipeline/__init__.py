"""The one door to generation. Every front end goes through `Pipeline`."""

from emu_gen.pipeline.events import Done, Event, Failed, Passage, Picture, Result, Rows, Text
from emu_gen.pipeline.pipeline import Pipeline
from emu_gen.pipeline.plan import Plan

__all__ = [
    "Done",
    "Event",
    "Failed",
    "Passage",
    "Picture",
    "Pipeline",
    "Plan",
    "Result",
    "Rows",
    "Text",
]
