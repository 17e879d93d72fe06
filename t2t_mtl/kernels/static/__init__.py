"""Kernels whose shapes depend on capacities alone: row lengths are tensor data."""
