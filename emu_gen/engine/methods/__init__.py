"""Decoding methods: the orders in which an image's codes can be sampled."""
