"""Optimizations of the dynamic kernels for CPUs."""
