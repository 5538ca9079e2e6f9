"""Trains the demo model: `python -m emu_gen.demo.train`."""
