"""The hot loops, compiled on first use and cached on disk. docs/kernels.md says how to write and debug them.

They normally check no bounds, so callers validate whatever comes from outside first.
"""
