"""The transformer, its cache and its kernels."""
