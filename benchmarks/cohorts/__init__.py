"""Benchmarks of the cohort scan and the release gate. `docs/reference/statistics.md` has the results."""
