"""Data sources: where the rows of a task are read from."""
