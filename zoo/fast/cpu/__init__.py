"""The CPU's kernels, in numba."""
