"""Kernels. Import `attention` and `matmul` only where Triton is known to be present."""
