"""Printing of the commands' results on standard output."""
