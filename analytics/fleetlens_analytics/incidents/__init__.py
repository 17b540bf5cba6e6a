"""Findings grouped by cause, from the first sign to the resolution."""
