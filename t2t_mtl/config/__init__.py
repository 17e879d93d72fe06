"""Typed settings and task definitions."""
