"""Backbones, heads, and the families that combine them into a multi-task model."""
