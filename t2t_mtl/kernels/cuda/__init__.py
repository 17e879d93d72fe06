"""Triton implementations of the static kernels, and CUDA graphs."""
