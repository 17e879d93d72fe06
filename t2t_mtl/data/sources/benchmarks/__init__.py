"""Parsers of the benchmarks' original files, and converters of their copies on the Hub."""
