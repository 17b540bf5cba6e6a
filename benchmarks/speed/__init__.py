"""Measures speed, memory and storage against the Collector and a minimal pipeline: `make bench`."""
