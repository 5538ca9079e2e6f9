"""Kernels. Import `attention`, `matmul` and `candidates` only where Triton is present."""
