"""Kernels for x86 processors, which LLVM compiles in memory when they are first used."""
