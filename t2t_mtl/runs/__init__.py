"""The run directory format, and the comparison of stored runs."""
