"""Rendering table rows as input text, and targets as label text."""
