"""Measures how often an explanation ranks the true cause first. See `docs/guides/explanations.md`."""
