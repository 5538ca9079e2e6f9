"""Calibrating int4 on pictures that the model samples itself."""
