"""Readers that turn tables of any format into string columns with line numbers."""
