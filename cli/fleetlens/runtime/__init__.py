"""Runs the roles on the wall clock: `fleetlens serve` and `fleetlens demo`."""
