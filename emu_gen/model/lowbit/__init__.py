"""Quantised matrices: how they are made and stored, and the products that read them."""
