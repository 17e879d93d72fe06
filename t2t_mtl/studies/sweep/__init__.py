"""The `sweep` command, which trains all runs of a study file."""
