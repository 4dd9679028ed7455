"""The fused decode step: a model translated into one program of the CPU kernels."""
