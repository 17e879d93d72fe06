"""The built-in tasks and suites, as YAML."""
