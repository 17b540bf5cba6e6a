"""Detectors that look at one run at a time."""
