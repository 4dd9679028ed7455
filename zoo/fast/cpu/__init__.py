"""The CPU's kernels, in numba, and the fused step that is made of them."""
