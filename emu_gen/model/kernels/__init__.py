"""Triton kernels. Import these modules only where Triton is known to be present."""
