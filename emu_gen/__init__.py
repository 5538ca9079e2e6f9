"""Make and edit pictures with BAAI's Emu3.5."""

__version__ = "0.1.0"
