"""The names of the things that a model can be asked to do."""

SINGLE_IMAGE = ("t2i", "x2i")
INTERLEAVED = ("story", "howto", "explore", "vla")
TASKS = (*SINGLE_IMAGE, *INTERLEAVED, "ask")
