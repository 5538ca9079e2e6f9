"""Sampling many requests at once, one forward pass a step."""
