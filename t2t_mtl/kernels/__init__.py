"""Tensor operations that differ by device or by engine. No other package tests the device type."""
