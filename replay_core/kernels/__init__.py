"""The hot loops, compiled by numba on first use and cached on disk.

Kernels work on raw addresses and check no bounds: callers hold the memory, and have validated what they pass.
"""
